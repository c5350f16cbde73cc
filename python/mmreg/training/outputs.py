"""The three files of a training: which existing ones may be replaced, and how they are written together.

The weights file holds its own digest. The curve must equal that in the checkpoint or, once the run has
finished, have the digest that the weights file records.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmreg.core.errors import InputError
from mmreg.io import ownership
from mmreg.io.atomic import check_inputs_not_overwritten, make_staging_directory
from mmreg.io.output_lock import attribute_write_errors, check_directory_writable, lock_output
from mmreg.models.tensor_file import read_owned_header, read_tensors, write_tensors
from mmreg.models.weights import WEIGHTS_FORMAT, Weights, save_weights
from mmreg.training.checkpoint import CHECKPOINT_FORMAT, save_checkpoint
from mmreg.training.curve import ValidationRecord, encode_curve, is_encoded_curve
from mmreg.training.trainer import BaseTrainer


class OutputPaths(NamedTuple):
    """The files that a training writes."""

    weights: Path
    curve: Path
    checkpoint: Path


def get_output_paths(weights_path: str | os.PathLike) -> OutputPaths:
    """Return the path of a weights file with those of its curve and its checkpoint."""
    path = Path(weights_path)
    return OutputPaths(path, Path(f"{path}.csv"), Path(f"{path}.checkpoint"))


@contextmanager
def lock_outputs(paths: OutputPaths) -> Iterator[None]:
    """Hold `lock_output` on each of `paths`."""
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(lock_output(path, is_run=True))
        yield


def check_outputs(paths: OutputPaths, sources: Sequence[Path], *, may_exist: bool) -> None:
    """Check that a training on `sources` may write `paths`.

    Raises:
        InputError: An output is a directory or an input, or exists without `may_exist`.
        OSError: An output cannot be written, was modified, or was not written by a training.
    """
    if paths.weights.is_dir():
        raise InputError(f"{paths.weights} is a directory; --out must name the weights file")
    check_directory_writable(paths.weights.parent)
    check_inputs_not_overwritten([*sources], [*paths])
    for path in paths.weights, paths.curve:
        if path.exists() and not may_exist:
            raise InputError(f"{path} exists; choose another --out, or replace it with --overwrite")
    _check_replaceable(paths)


def write_outputs(
    paths: OutputPaths,
    trainer: BaseTrainer,
    run: dict[str, Any],
    curve: Sequence[ValidationRecord],
    best_weights: Weights | None,
) -> None:
    """Write the checkpoint, the curve and any `best_weights`. If a write fails, no file is replaced."""
    with make_staging_directory(paths.weights.parent, paths.weights) as staging_directory:
        staged_paths = get_output_paths(staging_directory / paths.weights.name)
        if best_weights:
            save_weights(staged_paths.weights, best_weights)
        with attribute_write_errors(paths.checkpoint):
            save_checkpoint(staged_paths.checkpoint, trainer, run, curve)
        with attribute_write_errors(paths.curve):
            staged_paths.curve.write_bytes(encode_curve(curve))
        _check_replaceable(paths)
        # In this order, a kill at any step leaves files that belong to one run.
        paths.curve.unlink(missing_ok=True)
        if len(curve) == 1:
            paths.checkpoint.unlink(missing_ok=True)
        if best_weights:
            staged_paths.weights.replace(paths.weights)
        staged_paths.checkpoint.replace(paths.checkpoint)
        staged_paths.curve.replace(paths.curve)


def finish_outputs(paths: OutputPaths, curve: Sequence[ValidationRecord]) -> None:
    """Record the digest of the complete `curve` in the weights file, and delete the checkpoint."""
    if read_owned_header(paths.weights, WEIGHTS_FORMAT):  # The user may have moved the file during the run.
        tensors, header = read_tensors(paths.weights, WEIGHTS_FORMAT)
        header["curve_digest"] = ownership.compute_digest(encode_curve(curve))
        write_tensors(paths.weights, WEIGHTS_FORMAT, tensors, header)
    paths.checkpoint.unlink()


def _check_replaceable(paths: OutputPaths) -> None:
    """Raise `FileExistsError` if one of `paths` was modified, or was not written by a training."""
    weights_header = read_owned_header(paths.weights, WEIGHTS_FORMAT)
    curve_digests = [weights_header["curve_digest"]] if "curve_digest" in weights_header else []
    is_unfinished = bool(weights_header) and not curve_digests
    # A checkpoint beside the weights of an unfinished run is that run's, even if it is damaged.
    with suppress(FileExistsError) if is_unfinished else nullcontext():
        if checkpoint_header := read_owned_header(paths.checkpoint, CHECKPOINT_FORMAT):
            curve = [ValidationRecord(*row) for row in checkpoint_header["curve"]]
            # Without a digest in its header, a checkpoint may be one validation ahead of the curve's file.
            curves = [curve] if "digest" in checkpoint_header else [curve, curve[:-1]]
            curve_digests += [ownership.compute_digest(encode_curve(records)) for records in curves]
    if curve_digests:
        ownership.check_replaceable(paths.curve.parent, {paths.curve.name: curve_digests})
    elif ownership.has_content(paths.curve) and not is_encoded_curve(paths.curve.read_bytes()):
        raise ownership.make_unlisted_error(paths.curve)
