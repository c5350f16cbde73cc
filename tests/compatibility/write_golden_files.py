"""Write `golden/`: a sample of every stored format, version 1, from the phantom.

Run it with the interpreter of a checkout of the release, commit 7c495d5:

    OMP_NUM_THREADS=1 RELEASE/.venv/bin/python -P tests/compatibility/write_golden_files.py

Never run it on later code to make a test pass: the files stand for those that users already have.

`golden/commands.json` maps each output to the command that wrote it, relative to `golden/`.
"""

import json
import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import mmreg
from mmreg.phantom import Heart, Phantom

GOLDEN_DIRECTORY = Path(__file__).resolve().with_name("golden")
COMMAND_NAMES = ["demo", "register", "apply", "cine", "batch", "evaluate", "train", "check"]

# A network of about 3,000 parameters, at a learning rate that changes it measurably in a few updates.
TRAINING_OPTIONS = {
    "updates": 12,
    "validate_every": 8,
    "batch": 2,
    "learning_rate": 0.08,
    "label_weight": 0.4,
    "filters": 0.07,
    "voxel": 4.0,
    "crop": 96.0,
    "refine": 0,
}
TRAINING_FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TRAINING_OPTIONS.items())

# Output: (input directory, file extension, flags).
PAIRS = {
    "pairs/plane": ("inputs/plane", "nii.gz", ""),
    "pairs/oblique_stack": ("inputs/stack", "nii.gz", "--steps 2 --integrator euler --rate 40"),
    "pairs/slices": ("inputs/stack", "nii.gz", "--slices --rate 17"),
    "pairs/raster": ("inputs/raster", "png", "--spacing 6,5 --rate 40"),
    "pairs/unet": ("inputs/plane", "nii.gz", "--method unet --weights weights/2d.safetensors"),
    "pairs/siren": ("inputs/plane", "nii.gz", "--method siren --preset paper --width 8 --levels 8,5,2,6"),
}
COMMANDS = {
    "weights/2d.safetensors": f"train inputs/patients {TRAINING_FLAGS}",
    "weights/3d.safetensors": f"train inputs/training.csv --dimension 3 {TRAINING_FLAGS}",
    **{
        output: f"register {inputs}/fixed.{extension} {inputs}/moving.{extension} "
        f"--labels {inputs}/moving_labels.{extension} --no-picture {flags}"
        for output, (inputs, extension, flags) in PAIRS.items()
    },
    "pairs/unet_3d": "register inputs/stack/fixed.nii.gz inputs/stack/moving.nii.gz --no-picture "
    "--method unet --weights weights/3d.safetensors",
    "cines/stack": "cine inputs/cines/stack.nii.gz --labels inputs/cines/stack_labels.nii.gz --frame 0",
    # The check `jump` needs 10 frames.
    "cines/ten_frames": "cine inputs/cines/ten_frames.nii.gz --labels inputs/cines/slice_labels.nii.gz "
    "--outputs tables",
    "cohorts/default_pairs": "batch inputs/default_pairs.csv --workers 1",
    # Only options that are given enter a case's digest, so these two give as many as they can.
    "cohorts/pairs": "batch inputs/pairs.csv --workers 1 --outputs fields,labels --uncompressed "
    "--spacing 6,5 --method unet --weights weights/2d.safetensors --refine 2 --slices --loss lncc "
    "--window 8 --smoothness 7 --wavelength 14 --rotation 0.3 --rate 2 --levels 6,4,2,6 --steps 5 "
    "--integrator euler --bounds 0.08 4 --activation sigmoid --scaling once --boundary slide "
    "--output mu+velocity --limit 0 --smoothing 2",
    "cohorts/cines": "batch inputs/cines.csv --workers 1 --frame 0 --structures lv=3,myocardium=2,rv=1 "
    "--view short --whole-image --smoothness 8",
}
EVALUATE_COMMAND = "evaluate inputs/patients --json --device cpu"

MANIFESTS = {
    "default_pairs.csv": [
        "id,fixed,moving,labels",
        "plane,plane/fixed.nii.gz,plane/moving.nii.gz,plane/moving_labels.nii.gz",
    ],
    "pairs.csv": [
        "id,fixed,moving,labels,mask",
        "masked,raster/fixed.png,raster/moving.png,raster/moving_labels.png,raster/fixed_labels.png",
        "reversed,raster/moving.png,raster/fixed.png,,",
    ],
    "cines.csv": [
        "id,study,labels,frame,series",
        "labelled,cines/slice.nii.gz,cines/slice_labels.nii.gz,0,",
        "unlabelled,cines/slice.nii.gz,,1,",
    ],
    "training.csv": [
        "fixed,moving,fixed_labels,moving_labels,patient",
        *(
            f"{stem}01.nii.gz,{stem}08.nii.gz,{stem}01_gt.nii.gz,{stem}08_gt.nii.gz,{index}"
            for index, stem in enumerate(["patients/first/first_frame", "patients/second/second_frame"])
        ),
    ],
}


def run_command(arguments: list[str]) -> str:
    """Run `mmreg` in the working directory, and return its standard output."""
    command = [sys.executable, "-P", "-m", "mmreg", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def make_affine(spacing: tuple[float, ...], degrees: tuple[float, float, float] = (0, 0, 0)) -> np.ndarray:
    """Return the RAS affine of a grid with `spacing` in array order, rotated about x, y and z."""
    affine = np.eye(4)
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    affine[:3, :3] = rotation * (*spacing[::-1], 1.0)[:3]
    affine[:3, 3] = -40, 25, 10
    return affine


def write_nifti(path: Path, array: np.ndarray, affine: np.ndarray) -> None:
    image = nibabel.Nifti1Image(array.T, affine)
    image.set_sform(affine, code=1)
    image.set_qform(affine, code=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)


def render_frame(phantom: Phantom, frame: int) -> np.ndarray:
    """Return a frame as uint8, which keeps the files small."""
    return (200 * phantom.image(frame)).clip(0, 255).round().astype(np.uint8)


def write_points(path: Path, voxels: np.ndarray, affine: np.ndarray | None) -> None:
    """Write `voxels` `(N, D)`, in array order, as LPS millimetres, or as indices without an `affine`."""
    dimension = voxels.shape[1]
    coordinates = voxels[:, ::-1]
    if affine is not None:
        padded = np.pad(coordinates, [(0, 0), (0, 3 - dimension)])
        coordinates = (nibabel.affines.apply_affine(affine, padded) * (-1, -1, 1))[:, :dimension]
    unit = "voxel" if affine is None else "mm"
    header = ",".join(["name", *(f"{axis}_{unit}" for axis in "xyz"[:dimension])])
    rows = [",".join([f"p{index}", *(f"{x:.3f}" for x in row)]) for index, row in enumerate(coordinates)]
    write_lines(path, [header, *rows])


def make_points(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.25, 0.75, (4, len(shape))) * (np.array(shape) - 1)


def write_pair_inputs() -> None:
    plane = Phantom((16, 20), (6, 5), noise=0.02)
    affine = make_affine(plane.spacing, (0, 0, 20))
    Path("inputs/raster").mkdir(parents=True)
    for role, frame in {"fixed": 0, "moving": plane.es_frame}.items():
        for name, array in {role: render_frame(plane, frame), f"{role}_labels": plane.labels(frame)}.items():
            write_nifti(Path(f"inputs/plane/{name}.nii.gz"), array, affine)
            Image.fromarray(array).save(f"inputs/raster/{name}.png")
        write_points(Path(f"inputs/plane/{role}_points.csv"), make_points(plane.shape), affine)
        write_points(Path(f"inputs/raster/{role}_points.csv"), make_points(plane.shape), None)

    # The moving stack has a grid of its own: the same centre, with more and narrower columns.
    fixed = Phantom((4, 10, 12), (22, 9, 8), noise=0.02)
    moving = Phantom((4, 10, 14), (22, 9, 7), noise=0.02)
    for role, phantom, frame in ("fixed", fixed, 0), ("moving", moving, moving.es_frame):
        affine = make_affine(phantom.spacing, (25, -15, 40))
        affine[:3, 3] -= affine[:3, :3] @ (np.array(phantom.shape[::-1]) - 1) / 2
        write_nifti(Path(f"inputs/stack/{role}.nii.gz"), render_frame(phantom, frame), affine)
        write_nifti(Path(f"inputs/stack/{role}_labels.nii.gz"), phantom.labels(frame), affine)
        write_points(Path(f"inputs/stack/{role}_points.csv"), make_points(phantom.shape), affine)


def write_cine_inputs() -> None:
    phantoms = {
        "stack": Phantom((4, 14, 14), (20, 7, 7), frames=2),
        "slice": Phantom((1, 14, 14), (8, 7, 7), frames=2),
        "ten_frames": Phantom((1, 14, 14), (8, 7, 7), frames=10),
    }
    for name, phantom in phantoms.items():
        frames = np.stack([render_frame(phantom, frame) for frame in range(phantom.frames)])
        affine = make_affine(phantom.spacing, (25, -15, 40))
        write_nifti(Path(f"inputs/cines/{name}.nii.gz"), frames, affine)
        if name != "ten_frames":
            write_nifti(Path(f"inputs/cines/{name}_labels.nii.gz"), phantom.labels(0), affine)


def write_patient_inputs() -> None:
    for name, ejection_fraction in {"first": 0.6, "second": 0.5}.items():
        phantom = Phantom((4, 16, 16), (20, 7, 7), heart=Heart(ejection_fraction=ejection_fraction))
        directory = Path("inputs/patients", name)
        write_lines(directory / "Info.cfg", ["ED: 1", f"ES: {phantom.es_frame + 1}"])
        affine = make_affine(phantom.spacing)
        for frame in 0, phantom.es_frame:
            stem = f"{name}_frame{frame + 1:02d}"
            write_nifti(directory / f"{stem}.nii.gz", render_frame(phantom, frame), affine)
            write_nifti(directory / f"{stem}_gt.nii.gz", phantom.labels(frame), affine)


def write_unfinished_training() -> None:
    """Repeat the run of `weights/2d.safetensors`, and interrupt it after its first checkpoint."""

    def interrupt_training(_: object) -> None:
        raise KeyboardInterrupt

    output = "unfinished/2d.safetensors"
    with suppress(KeyboardInterrupt):
        mmreg.train("inputs/patients", output, device="cpu", report=interrupt_training, **TRAINING_OPTIONS)


def write_expected_values(output: str, inputs: str, extension: str) -> None:
    """Store what the release computes from the pair directory `output`."""
    result = mmreg.load(output)
    directory = Path("expected", Path(output).name)
    directory.mkdir(parents=True)
    arrays = {"forward": result.forward, "inverse": result.inverse}
    for role, inverse in {"moving": False, "fixed": True}.items():
        image = f"{inputs}/{role}.{extension}"
        labels = f"{inputs}/{role}_labels.{extension}"
        points = make_points(mmreg.read_image(image).data.shape)
        arrays[f"warped_{role}"] = result.warp(image, inverse=inverse)
        arrays[f"warped_{role}_labels"] = result.warp_labels(labels, inverse=inverse)
        arrays[f"{role}_points"] = points
        arrays[f"warped_{role}_points"] = result.warp_points(points, inverse=inverse)
        table = f"{role}_points.csv"
        flags = ["--inverse"] if inverse else []
        run_command(["apply", output, f"{inputs}/{table}", "--out", str(directory / table), *flags])
    np.savez_compressed(directory / "arrays.npz", **{name: np.asarray(x) for name, x in arrays.items()})


def write_golden_files() -> None:
    write_pair_inputs()
    write_cine_inputs()
    write_patient_inputs()
    for name, lines in MANIFESTS.items():
        write_lines(Path("inputs", name), lines)

    commands = {
        output: f"{command.strip()} --device cpu --out {output}" for output, command in COMMANDS.items()
    }
    for command in commands.values():
        run_command(command.split())
    Path("evaluation.json").write_text(run_command(EVALUATE_COMMAND.split()), encoding="utf-8")
    write_lines(
        Path("commands.json"), [json.dumps(commands | {"evaluation.json": EVALUATE_COMMAND}, indent=2)]
    )

    write_unfinished_training()
    for output, (inputs, extension, _) in PAIRS.items():
        write_expected_values(output, inputs, extension)

    write_lines(Path("help/mmreg.txt"), run_command(["--help"]).splitlines())
    for name in COMMAND_NAMES:
        write_lines(Path(f"help/{name}.txt"), run_command([name, "--help"]).splitlines())


if __name__ == "__main__":
    shutil.rmtree(GOLDEN_DIRECTORY, ignore_errors=True)
    GOLDEN_DIRECTORY.mkdir()
    with chdir(GOLDEN_DIRECTORY):
        write_golden_files()
