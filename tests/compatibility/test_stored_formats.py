"""The current code reads the files of the release, and writes at least their file names, keys and columns."""

import csv
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy.ndimage import map_coordinates

import mmreg
from mmreg.cine.loading import load_tracking

nibabel = pytest.importorskip("nibabel")

# Pair directory: (input directory, file extension). Each has its expected values under `expected/`.
PAIR_INPUTS = {
    "plane": ("plane", "nii.gz"),
    "oblique_stack": ("stack", "nii.gz"),
    "slices": ("stack", "nii.gz"),
    "raster": ("raster", "png"),
    "unet": ("plane", "nii.gz"),
    "siren": ("plane", "nii.gz"),
}
PAIR_DIRECTORIES = [
    *(f"pairs/{name}" for name in PAIR_INPUTS),
    "pairs/unet_3d",
    "cohorts/default_pairs/plane",
    "cohorts/pairs/masked",
]
CINE_DIRECTORIES = ["cines/stack", "cines/ten_frames"]
WEIGHTS_FILES = ["weights/2d.safetensors", "weights/3d.safetensors"]

VOXEL_TOLERANCE = 1e-4  # for displacements and points, in voxels
INTENSITY_TOLERANCE = 0.02  # for warped images, whose range is 0 to 255
WEIGHT_TOLERANCE = 1e-5  # the 4 resumed updates change weights by up to 5e-2, and rounding by 1e-7


def read_json(path: Path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def read_header(path: Path) -> dict:
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["mmreg"])


def read_voxels(path: Path) -> np.ndarray:
    """Return a NIfTI file's array in the axis order of `mmreg`, without using the reader under test."""
    return np.asarray(nibabel.load(path).dataobj).T


def get_command(output: str) -> list[str]:
    """Return the arguments with which the release wrote `output`. The working directory is `golden_copy`."""
    return read_json(Path("commands.json"))[output].split()


def list_key_paths(value, prefix: str = "") -> Iterator[str]:
    """Yield the path of every key in a JSON value, such as `.repairs[].blur_mm`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from list_key_paths(item, f"{prefix}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, f"{prefix}[]")


def read_schema(path: Path) -> set[str]:
    """Return the file names, keys, columns, tensor shapes and NIfTI layouts of a file or directory."""
    if path.is_dir():
        return {f"{child.name}: {entry}" for child in path.iterdir() for entry in read_schema(child)}
    schema = {"exists"}
    if path.suffix == ".json":
        schema.update(list_key_paths(read_json(path)))
    elif path.suffix == ".csv":
        schema.update(f"column {name}" for name in read_rows(path)[0])
    elif path.suffix in (".safetensors", ".checkpoint"):
        schema.update(list_key_paths(read_header(path), "header"))
        schema.update(f"tensor {name} {tensor.shape}" for name, tensor in load_file(path).items())
    elif ".nii" in path.suffixes:
        header = nibabel.load(path).header
        schema.add(f"shape {header.get_data_shape()}")
        schema.update(
            f"{key} {header[key]}" for key in ("datatype", "intent_code", "sform_code", "qform_code")
        )
    return schema


def assert_schema_is_kept(actual_path: Path, golden_path: Path) -> None:
    missing = sorted(read_schema(golden_path) - read_schema(actual_path))
    assert not missing, f"{actual_path.name} lacks what the release wrote: {missing}"


def assert_contains(actual, expected, path: str = "", *, tolerance: float = 1e-6) -> None:
    """Assert that `actual` has the JSON value `expected`. It may have additional keys at any depth."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], item, f"{path}.{key}", tolerance=tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_contains(actual[index], item, f"{path}[{index}]", tolerance=tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path


def select_keys(record: dict, *keys: str) -> dict:
    return {key: record[key] for key in keys}


def assert_labels_match(actual: np.ndarray, expected: np.ndarray) -> None:
    """One voxel may differ, since rounding decides between two labels of equal weight."""
    assert actual.shape == expected.shape
    assert np.count_nonzero(actual != expected) <= 1


def assert_nifti_matches(actual_path: Path, golden_path: Path, tolerance: float) -> None:
    assert_allclose(read_voxels(actual_path), read_voxels(golden_path), rtol=0, atol=tolerance)
    assert_allclose(nibabel.load(actual_path).affine, nibabel.load(golden_path).affine, rtol=0, atol=1e-4)


def read_expected_arrays(golden_directory: Path, name: str) -> dict[str, np.ndarray]:
    with np.load(golden_directory / "expected" / name / "arrays.npz") as archive:
        return dict(archive)


# Pair and cine directories


@pytest.mark.parametrize("directory", PAIR_DIRECTORIES)
def test_load_restores_record(golden_directory, directory):
    record = read_json(golden_directory / directory / "result.json")
    result = mmreg.load(golden_directory / directory)

    summary = result.summary()
    assert_contains(summary, select_keys(record, "settings", "fixed_grid", "moving_grid", "repairs"))
    computed = {key: value for key, value in record.items() if key.startswith(("jacobian", "inverse"))}
    assert_contains(summary, computed, tolerance=1e-3)
    for key in "loss_before", "loss_after", "seconds", "device", "non_finite_voxels":
        assert getattr(result, key) == summary[key] == record[key]
    assert_contains({key: getattr(result.settings, key) for key in record["settings"]}, record["settings"])

    repaired_indices = [index for index, repair in enumerate(result.repairs) if repair is not None]
    assert repaired_indices == [entry["slice"] or 0 for entry in record["repairs"]]
    assert (result.repair is not None) == bool(record["repairs"])


@pytest.mark.parametrize("name", PAIR_INPUTS)
def test_load_restores_fields(golden_directory, name):
    expected = read_expected_arrays(golden_directory, name)
    result = mmreg.load(golden_directory / "pairs" / name)
    assert_allclose(result.forward, expected["forward"], rtol=0, atol=VOXEL_TOLERANCE)
    assert_allclose(result.inverse, expected["inverse"], rtol=0, atol=VOXEL_TOLERANCE)
    jacobian = read_voxels(golden_directory / "pairs" / name / "jacobian.nii.gz")
    assert_allclose(result.jacobian_determinant(), jacobian, rtol=0, atol=1e-4)


@pytest.mark.parametrize("role", ["moving", "fixed"])
@pytest.mark.parametrize("name", PAIR_INPUTS)
def test_loaded_result_warps_to_expected_values(golden_directory, name, role):
    expected = read_expected_arrays(golden_directory, name)
    input_name, extension = PAIR_INPUTS[name]
    inputs = golden_directory / "inputs" / input_name
    result = mmreg.load(golden_directory / "pairs" / name)
    inverse = role == "fixed"

    image = result.warp(inputs / f"{role}.{extension}", inverse=inverse)
    assert_allclose(image, expected[f"warped_{role}"], rtol=0, atol=INTENSITY_TOLERANCE)
    labels = result.warp_labels(inputs / f"{role}_labels.{extension}", inverse=inverse)
    assert_labels_match(labels, expected[f"warped_{role}_labels"])
    points = result.warp_points(expected[f"{role}_points"], inverse=inverse)
    assert_allclose(points, expected[f"warped_{role}_points"], rtol=0, atol=VOXEL_TOLERANCE)


@pytest.mark.parametrize("role", ["moving", "fixed"])
@pytest.mark.parametrize("name", PAIR_INPUTS)
def test_apply_command_writes_expected_values(golden_directory, run_mmreg, tmp_path, name, role):
    expected = read_expected_arrays(golden_directory, name)
    input_name, extension = PAIR_INPUTS[name]
    inputs = golden_directory / "inputs" / input_name
    command = ["apply", golden_directory / "pairs" / name, *(["--inverse"] if role == "fixed" else [])]

    run_mmreg(*command, inputs / f"{role}.{extension}", "--out", tmp_path / "image.nii.gz")
    image = read_voxels(tmp_path / "image.nii.gz")
    assert_allclose(image, expected[f"warped_{role}"], rtol=0, atol=INTENSITY_TOLERANCE)
    if extension == "nii.gz":
        target = nibabel.load(inputs / ("moving.nii.gz" if role == "fixed" else "fixed.nii.gz"))
        assert_allclose(nibabel.load(tmp_path / "image.nii.gz").affine, target.affine, rtol=0, atol=1e-4)

    run_mmreg(*command, inputs / f"{role}_labels.{extension}", "--labels", "--out", tmp_path / "labels.nii")
    assert_labels_match(read_voxels(tmp_path / "labels.nii"), expected[f"warped_{role}_labels"])

    run_mmreg(*command, inputs / f"{role}_points.csv", "--out", tmp_path / "points.csv")
    expected_rows = read_rows(golden_directory / "expected" / name / f"{role}_points.csv")
    for row, expected_row in zip(read_rows(tmp_path / "points.csv"), expected_rows, strict=True):
        assert list(row) == list(expected_row)
        assert row.pop("name") == expected_row.pop("name")
        assert_allclose([*map(float, row.values())], [*map(float, expected_row.values())], rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", PAIR_INPUTS)
def test_saving_loaded_result_reproduces_fields_and_record(golden_directory, tmp_path, name):
    source = golden_directory / "pairs" / name
    mmreg.load(source).save(tmp_path / name)
    for file_name in "forward.nii.gz", "inverse.nii.gz", "jacobian.nii.gz":
        assert_nifti_matches(tmp_path / name / file_name, source / file_name, tolerance=1e-3)
    expected = select_keys(
        read_json(source / "result.json"), "settings", "fixed_grid", "moving_grid", "repairs"
    )
    assert_contains(read_json(tmp_path / name / "result.json"), expected)


@pytest.mark.parametrize("output", [*(f"pairs/{name}" for name in PAIR_INPUTS), *CINE_DIRECTORIES])
def test_released_command_writes_released_schema(golden_directory, golden_copy, run_mmreg, output):
    shutil.rmtree(output)
    # The release repaired a fold here. With one Euler step, `repairs` still has an entry.
    options = ["--steps", "1", "--integrator", "euler"] if output == "pairs/slices" else []
    run_mmreg(*get_command(output), *options)
    assert_schema_is_kept(golden_copy / output, golden_directory / output)


@pytest.mark.parametrize(
    ("output", "command", "record_name"),
    [
        (
            "pairs/plane",
            "register inputs/plane/moving.nii.gz inputs/plane/fixed.nii.gz --no-picture",
            "result.json",
        ),
        ("cines/stack", "cine inputs/cines/slice.nii.gz --outputs fields", "summary.json"),
    ],
)
def test_overwrite_replaces_only_recorded_files(golden_copy, run_mmreg, output, command, record_name):
    directory = golden_copy / output
    (directory / "notes.txt").write_text("a file of the user")
    golden_record = read_json(directory / record_name)
    arguments = [*command.split(), "--out", output, "--device", "cpu"]

    run_mmreg(*arguments, expected_status=1)
    assert read_json(directory / record_name) == golden_record

    run_mmreg(*arguments, "--overwrite")
    record = read_json(directory / record_name)
    # The new run has no labels, so the release's labels must be removed rather than overwritten.
    assert "labels.nii.gz" in set(golden_record["files"]) - set(record["files"])
    assert {path.name for path in directory.iterdir()} == {*record["files"], record_name, "notes.txt"}


@pytest.mark.parametrize("name", [*CINE_DIRECTORIES, "cohorts/cines/labelled", "cohorts/cines/unlabelled"])
def test_load_restores_tracking(golden_directory, name):
    directory = golden_directory / name
    record = read_json(directory / "summary.json")
    tracking = load_tracking(directory)
    stored_summary = dict(list(record.items())[2 : list(record).index("checks")])
    assert tracking.summary() == dict.fromkeys(tracking.summary()) | stored_summary
    assert tracking.long_axis_curves == {}
    assert [check.text for check in tracking.checks] == [check["text"] for check in record["checks"]]
    assert tracking.times is None
    if "volumes.csv" in record["files"]:
        assert tracking.volumes["lv"][record["es_frame"]] == record["esv_ml"]
        assert tracking.strain.curves["radial"].max() == record["radial_strain_percent"]
    if "labels.nii.gz" in record["files"]:
        assert np.array_equal(tracking.labels, read_voxels(directory / "labels.nii.gz"))
    if "cine.nii.gz" in record["files"]:
        frames = read_voxels(directory / "cine.nii.gz").astype(float)
        reference, moving = frames[record["reference_frame"]], frames[1 - record["reference_frame"]]
        assert np.array_equal(tracking.get_reference_image(), reference)
        forward, _ = tracking.get_displacements(1 - record["reference_frame"])
        warped = map_coordinates(moving, np.indices(moving.shape) + forward.numpy(), order=1, mode="nearest")
        assert np.square(warped - reference).mean() < 0.5 * np.square(moving - reference).mean()


def test_cine_directory_is_valid_input_for_tracking(golden_directory):
    directory = golden_directory / "cines/stack"
    record = read_json(directory / "summary.json")
    cine = mmreg.read_cine(directory / "cine.nii.gz")
    assert np.array_equal(cine.data, read_voxels(golden_directory / "inputs/cines/stack.nii.gz"))
    assert_allclose(cine.grid.spacing, record["grid"]["spacing"], rtol=1e-6)

    tracking = mmreg.track(directory / "cine.nii.gz", directory / "labels.nii.gz", frame=0, device="cpu")
    measures = select_keys(record, "ed_frame", "es_frame", "edv_ml", "rv_edv_ml", "mass_g")
    assert_contains(tracking.summary(), measures, tolerance=1e-3)
    # The tracked frame depends on the motion model, which is not part of the format.
    assert np.mean(tracking.labels == read_voxels(directory / "labels.nii.gz")) > 0.95


@pytest.mark.parametrize("output", CINE_DIRECTORIES)
def test_cine_command_keeps_check_names_and_geometry(golden_directory, golden_copy, run_mmreg, output):
    run_mmreg(*get_command(output), "--overwrite")
    record = read_json(golden_copy / output / "summary.json")
    expected = read_json(golden_directory / output / "summary.json")
    assert {check["name"] for check in record["checks"]} >= {check["name"] for check in expected["checks"]}
    assert_contains(record, select_keys(expected, "grid", "field_grid", "structures", "view"), tolerance=1e-4)


# Cohort directories


def run_batch_as_release_version(arguments: list[str], version: str, metadata_directory: Path) -> str:
    """Run `mmreg batch` with the package's version set to `version`, and return its standard output.

    The version enters a case's digest by design. Pinning it exposes changes to the digest's other parts.
    """
    metadata = metadata_directory / f"mmreg-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True, exist_ok=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: mmreg\nVersion: {version}\n")
    search_path = os.pathsep.join(filter(None, [str(metadata_directory), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-P", "-m", "mmreg", *arguments],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("name", ["default_pairs", "pairs", "cines"])
def test_batch_skips_released_cases_and_writes_released_schema(golden_directory, golden_copy, tmp_path, name):
    """One test covers both directions, because each start of a Dask cluster takes seconds."""
    pytest.importorskip("distributed")
    golden_cohort = golden_directory / "cohorts" / name
    cohort = golden_copy / "cohorts" / name
    case_ids = [row["id"] for row in read_rows(golden_cohort / "summary.csv")]
    record_name = "summary.json" if name == "cines" else "result.json"
    version = read_json(golden_cohort / case_ids[0] / record_name)["version"]
    command = get_command(f"cohorts/{name}")
    if name == "cines":  # The default now includes the surfaces, and a case without them is rerun by design.
        command += ["--outputs", "cine,labels,fields,tables,report"]

    # Append a copy of the first case under a new id, which is the only case left to compute.
    manifest = golden_copy / "inputs" / f"{name}.csv"
    golden_manifest = manifest.read_text()
    manifest.write_text(golden_manifest + golden_manifest.splitlines()[1].replace(case_ids[0], "new", 1))
    run_batch_as_release_version(command, version, tmp_path / "metadata")

    assert read_json(cohort / "new" / record_name)["version"] == version, "the version was not pinned"
    assert_schema_is_kept(cohort / "new", golden_cohort / case_ids[0])
    digests = select_keys(read_json(golden_cohort / case_ids[0] / "batch.json"), "recipe", "contents")
    assert_contains(read_json(cohort / "new" / "batch.json"), digests)
    # A recomputed case would have another `seconds` in its record. batch.json has the inputs' new dates.
    for path in golden_cohort.glob("*/*"):
        if path.name != "batch.json":
            assert (cohort / path.relative_to(golden_cohort)).read_bytes() == path.read_bytes(), path.name

    manifest.write_text(golden_manifest)
    (cohort / "summary.csv").unlink()
    stdout = run_batch_as_release_version(command, version, tmp_path / "metadata")
    assert f"({len(case_ids)} skipped)" in stdout
    assert_contains(read_rows(cohort / "summary.csv"), read_rows(golden_cohort / "summary.csv"))


# Weights and checkpoints


@pytest.mark.parametrize("output", ["pairs/unet", "pairs/unet_3d"])
def test_released_weights_reproduce_stored_fields(golden_directory, golden_copy, run_mmreg, output):
    run_mmreg(*get_command(output), "--overwrite")
    for file_name in "forward.nii.gz", "inverse.nii.gz":
        golden_path = golden_directory / output / file_name
        assert_nifti_matches(golden_copy / output / file_name, golden_path, tolerance=1e-3)  # millimetres
    expected = read_json(golden_directory / output / "result.json")
    actual = read_json(golden_copy / output / "result.json")
    assert_contains(actual, select_keys(expected, "settings", "loss_before", "loss_after"), tolerance=1e-4)


@pytest.mark.parametrize("output", WEIGHTS_FILES)
def test_train_overwrites_weights_with_released_schema(golden_directory, golden_copy, run_mmreg, output):
    run_mmreg(*get_command(output), expected_status=1)
    run_mmreg(*get_command(output), "--overwrite")
    for name in output, f"{output}.csv":
        assert (golden_copy / name).read_bytes() != (
            golden_directory / name
        ).read_bytes()  # `seconds` differs
        assert_schema_is_kept(golden_copy / name, golden_directory / name)
    expected = select_keys(read_header(golden_directory / output), "format", "architecture", "settings")
    assert_contains(read_header(golden_copy / output), expected)


def test_train_resumes_released_checkpoint(golden_directory, golden_copy, run_mmreg):
    output = "weights/2d.safetensors"
    shutil.rmtree("weights")
    Path("unfinished").rename("weights")
    run_mmreg(*get_command(output))

    assert not Path(f"{output}.checkpoint").exists()
    curve = read_rows(golden_copy / f"{output}.csv")
    # A restarted run would reach the same weights, but with other `seconds` in the first row.
    assert_contains(curve[:1], read_rows(golden_directory / "unfinished/2d.safetensors.csv"))
    for row, expected_row in zip(curve, read_rows(golden_directory / f"{output}.csv"), strict=True):
        for column in "update", "training_loss", "validation_loss":
            assert float(row[column]) == pytest.approx(float(expected_row[column]), abs=1e-4)
    weights = load_file(golden_copy / output)
    expected_weights = load_file(golden_directory / output)
    # A constant output does not change the deformation. The gradient of this bias is therefore rounding
    # error, which Adam scales up to a step that depends on the CPU.
    del expected_weights["last.bias"]
    for name, expected in expected_weights.items():
        assert_allclose(weights[name], expected, rtol=0, atol=WEIGHT_TOLERANCE, err_msg=name)


def test_interrupted_training_writes_released_schema(golden_directory, tmp_path):
    def interrupt_training(_):
        raise InterruptedError

    run = read_header(golden_directory / "unfinished/2d.safetensors.checkpoint")["run"]
    with pytest.raises(InterruptedError):
        mmreg.train(
            golden_directory / "inputs/patients",
            tmp_path / "2d.safetensors",
            device="cpu",
            report=interrupt_training,
            refine=run["settings"]["refine"],
            **run["recipe"],
        )
    assert_schema_is_kept(tmp_path, golden_directory / "unfinished")
    assert_contains(read_header(tmp_path / "2d.safetensors.checkpoint")["run"], run)


# Evaluation


def test_evaluate_json_has_released_schema_and_scores(golden_directory, golden_copy, run_mmreg):
    output = golden_copy / "evaluation.json"
    output.write_text(run_mmreg(*get_command(output.name)).stdout, encoding="utf-8")
    assert_schema_is_kept(output, golden_directory / output.name)
    # The scores before registration depend on the definitions of the measures alone.
    expected = select_keys(read_json(golden_directory / output.name)["total"], "pairs", "before")
    assert_contains(read_json(output)["total"], expected)
