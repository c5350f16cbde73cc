"""The container of weights and checkpoints: safetensors with a versioned JSON header and a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mmreg.core.errors import InputError, prefix_errors, prefix_read_errors
from mmreg.io import ownership
from mmreg.io.atomic import write_file_atomically

FORMAT_VERSION = 1
METADATA_KEY = "mmreg"


def compute_checksum(tensors: dict[str, Tensor]) -> int:
    """Return the CRC-32 of contiguous CPU tensors, in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def write_tensors(path: Path, format_name: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write `tensors` and `header` atomically, replacing any file at `path`."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    checksum = compute_checksum(tensors)
    header = {"format": format_name, "version": FORMAT_VERSION, **header, "checksum": checksum}
    header["digest"] = ownership.DIGEST_PLACEHOLDER
    with write_file_atomically(path, overwrite=True, durable=True) as staged_path:
        staged_path.write_bytes(ownership.embed_digest(save(tensors, {METADATA_KEY: json.dumps(header)})))


def read_tensors(path: Path, format_name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header that `write_tensors` wrote.

    Raises:
        InputError: The file is damaged, or has another format or version.
    """
    with (
        prefix_read_errors(path),
        prefix_errors("it is damaged, or not a safetensors file", SafetensorError),
        safe_open(path, "pt") as file,
    ):
        header = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
        if not isinstance(header, dict) or header.get("format") != format_name:
            raise InputError(f"it is not an {format_name} file, which mmreg train writes")
        if header.get("version") != FORMAT_VERSION:
            raise InputError(
                f"its format has version {header.get('version')!r}, and this mmreg reads {FORMAT_VERSION}"
            )
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header.get("checksum") != compute_checksum(tensors):
            raise InputError("it is damaged: the checksum of its tensors differs from that in its header")
    return tensors, header


def read_owned_header(path: Path, format_name: str) -> dict[str, Any]:
    """Return the header of an output that is about to be replaced, or `{}` if there is none.

    Raises:
        FileExistsError: The file is not as `write_tensors` wrote it.
    """
    if not ownership.has_content(path):
        return {}
    try:
        _, header = read_tensors(path, format_name)
    except (InputError, OSError) as error:
        raise ownership.make_unlisted_error(path) from error
    if "digest" in header and not ownership.matches_embedded_digest(path.read_bytes(), header["digest"]):
        raise ownership.make_modified_error(path)
    return header
