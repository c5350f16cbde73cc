"""Registers a pair of the phantom's frames and measures its cine, and compares both with the exact values."""

import time
from pathlib import Path

import numpy as np
import torch

from mmreg.cine.result import REPORT_NAME
from mmreg.cine.summary import MYOCARDIAL_DENSITY
from mmreg.cine.tracking import track
from mmreg.core.labels import LV, MYOCARDIUM
from mmreg.core.text_table import format_table
from mmreg.core.validators import validate_dimension
from mmreg.evaluation import score_pair, summarize_scores
from mmreg.io.atomic import write_file_atomically
from mmreg.io.datasets import LabeledPair
from mmreg.io.figure_digest import add_figure_digest, check_figure_replaceable
from mmreg.io.layouts import CINE_LAYOUT
from mmreg.io.output_lock import lock_output
from mmreg.io.result_store import check_output_directory
from mmreg.metrics import endpoint_error
from mmreg.phantom import Phantom
from mmreg.registration import plotting
from mmreg.registration.api import register

PHANTOM_SHAPES = {2: (128, 128), 3: (12, 128, 128)}  # by dimension
CINE_SHAPE = 12, 96, 96
CINE_FRAME_COUNT = 14
CINE_SEED = 2027  # the shipped weights were trained on phantoms with lower seeds


def run_demo(output_directory: Path, dimension: int = 2, device: str | torch.device = "auto") -> str:
    """Run `run_pair_demo`, then `run_cine_demo` in the subdirectory `cine`, and return their reports."""
    cine_directory = output_directory / "cine"
    with lock_output(cine_directory):
        check_output_directory(cine_directory, CINE_LAYOUT, overwrite=True, outputs=CINE_LAYOUT.outputs)
        pair_report = run_pair_demo(output_directory, dimension, device)
        return f"{pair_report}\n\n{run_cine_demo(cine_directory, device)}"


def run_pair_demo(output_directory: Path, dimension: int = 2, device: str | torch.device = "auto") -> str:
    """Register the phantom and write the overview figure `demo.png`.

    Args:
        output_directory: Created if it does not exist. An earlier, unmodified `demo.png` is replaced.
        dimension: 2 for a slice, 3 for a volume.
        device: As for `register`.

    Returns:
        A report of several lines, with the accuracy before and after registration.

    Raises:
        InputError: `dimension` or `device` is invalid, or another command is writing the figure.
        OSError: The figure cannot be written, or would replace a file of the user.
    """
    validate_dimension(dimension)
    phantom = Phantom(PHANTOM_SHAPES[dimension], noise=0.02)
    pair = make_phantom_pair(phantom)
    figure_path = output_directory / "demo.png"
    with write_file_atomically(figure_path, overwrite=True) as staged_path:
        check_figure_replaceable(figure_path)
        start_time = time.perf_counter()
        result = register(pair.fixed, pair.moving, spacing=pair.spacing, device=device)
        forward = result.forward.cpu().numpy()
        seconds = time.perf_counter() - start_time

        warped = result.warp(pair.moving)
        jacobian = result.jacobian_determinant().cpu().numpy()
        figure = plotting.draw_overview(pair.fixed, pair.moving, warped, forward, jacobian, pair.spacing)
        figure.save(staged_path, "PNG")
        add_figure_digest(staged_path)

    shape = " × ".join(map(str, phantom.shape))
    spacing = " × ".join(f"{length:g}" for length in phantom.spacing)
    return "\n".join(
        [
            f"Registered a phantom's end systole to its end diastole: {shape} voxels of {spacing} mm.",
            "",
            *(f"  {line}" for line in _format_accuracy_table(phantom, pair, forward)),
            "",
            f"It took {seconds:.2f} s on {result.device}, warm-up included. The figure is {figure_path}",
        ]
    )


def run_cine_demo(output_directory: Path, device: str | torch.device = "auto") -> str:
    """Segment, track and measure the phantom's cine, which is given no labels, and save the result.

    Args:
        output_directory: The result's directory. An earlier, unmodified result is replaced.
        device: As for `track`.

    Returns:
        A report of several lines, which compares the measures with their exact values.
    """
    phantom = Phantom(CINE_SHAPE, frames=CINE_FRAME_COUNT, noise=0.02, seed=CINE_SEED)
    frames = [phantom.image(frame) for frame in range(phantom.frames)]
    start_time = time.perf_counter()
    tracking = track(frames, spacing=phantom.spacing, device=device)
    tracking.save(output_directory, overwrite=True)
    seconds = time.perf_counter() - start_time

    summary = tracking.summary()
    ed_volumes, es_volumes = phantom.volumes(0), phantom.volumes(phantom.es_frame)
    strain = phantom.strains(phantom.es_frame)["circumferential"]
    measures = [
        ("end-diastolic volume, mL", "edv_ml", ed_volumes[LV]),
        ("end-systolic volume, mL", "esv_ml", es_volumes[LV]),
        ("ejection fraction, %", "ef_percent", 100 * phantom.heart.ejection_fraction),
        ("myocardial mass, g", "mass_g", MYOCARDIAL_DENSITY * ed_volumes[MYOCARDIUM]),
        ("circumferential strain, %", "circumferential_strain_percent", strain),
    ]
    rows = [
        ("", "measured", "exact"),
        *((name, f"{summary[key]:.1f}", f"{x:.1f}") for name, key, x in measures),
    ]
    return "\n".join(
        [
            f"Segmented and tracked a phantom's cine without labels: {phantom.frames} frames of "
            f"{' × '.join(map(str, phantom.shape))} voxels.",
            "",
            *(f"  {line}" for line in format_table(rows, "<>>")),
            "",
            f"It took {seconds:.1f} s. The report is {output_directory / REPORT_NAME}",
        ]
    )


def make_phantom_pair(phantom: Phantom) -> LabeledPair:
    """Return the end diastole of `phantom` as fixed and its end systole as moving, with their labels."""
    return LabeledPair(
        fixed=phantom.image(0),
        moving=phantom.image(phantom.es_frame),
        fixed_labels=phantom.labels(0),
        moving_labels=phantom.labels(phantom.es_frame),
        spacing=phantom.spacing,
        patient="phantom",
    )


def _format_accuracy_table(phantom: Phantom, pair: LabeledPair, forward: np.ndarray) -> list[str]:
    """Return the lines of a table that compares the identity with the displacement `forward`."""
    true_displacement = phantom.displacement(0, phantom.es_frame)
    myocardium = pair.fixed_labels == MYOCARDIUM
    columns = [["", "motion error in myocardium, mm", "Dice, mean of 3 structures", "folded cells"]]
    for heading, displacement in {"before": np.zeros_like(forward), "after": forward}.items():
        error_mm = endpoint_error(displacement, true_displacement, pair.spacing)[myocardium].mean()
        scores = score_pair(pair, displacement)
        mean_dice = summarize_scores([scores])["dice"]
        columns.append([heading, f"{error_mm:.2f}", f"{mean_dice:.3f}", str(scores["folds"])])
    return format_table(zip(*columns, strict=True), "<>>")
