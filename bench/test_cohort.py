"""End-to-end benchmarks of `mmreg batch`. Times include start-up, file I/O and the summary."""

import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from subprocess import DEVNULL

import pytest

from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.diagnostics.demo import make_phantom_pair
from mmreg.io.datasets import find_patients
from mmreg.io.writers import write_image
from mmreg.phantom import Phantom

pytest.importorskip("distributed", reason="mmreg batch needs Dask")
pytest.importorskip("nibabel", reason="NIfTI files need nibabel")
psutil = pytest.importorskip("psutil")
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity and PSS need Linux"),
]
FIELDS_ONLY = "--outputs", "fields"
RATE_NOTE = "{0.rate:.1f} / {1.rate:.1f} pairs a second"


@dataclass(frozen=True)
class Measurement:
    """One run of a command. Its memory is the summed PSS of its processes."""

    case_count: int
    seconds: float
    peak_memory_mb: float
    output_mb: float

    @property
    def rate(self):
        return self.case_count / self.seconds


class CohortBenchmark:
    """Writes manifests that cycle through a set of cases, and measures commands on them."""

    def __init__(self, directory, harness, max_case_count):
        self.directory = directory
        self.harness = harness
        self.max_case_count = max_case_count
        self.manifest_path = directory / "cases.csv"
        self.cases = []  # For each case, its paths by column.

    def add_pairs(self, pairs):
        for pair in pairs:
            images = {"fixed": pair.fixed, "moving": pair.moving, "labels": pair.moving_labels}
            paths = {column: self.directory / f"{len(self.cases)}-{column}.nii.gz" for column in images}
            for column, data in images.items():
                write_image(paths[column], Image(data, Grid(data.shape, pair.spacing)))
            self.cases.append(paths)

    def write_manifest(self, case_count, *, with_labels=False):
        """Write `case_count` rows, or as many as --pairs allows, and return their number."""
        case_count = min(case_count, self.max_case_count or case_count)
        columns = [column for column in self.cases[0] if with_labels or column != "labels"]
        rows = [["id", *columns]]
        for index, paths in enumerate(islice(cycle(self.cases), case_count)):
            rows.append([str(index), *(str(paths[column]) for column in columns)])
        self.manifest_path.write_text("\n".join(map(",".join, rows)))
        return case_count

    def measure_batch(self, case_count, *options, core_count=2, with_labels=False, device=None):
        case_count = self.write_manifest(case_count, with_labels=with_labels)
        device = device or self.harness.device
        arguments = "-m", "mmreg", "batch", self.manifest_path, "--device", device, *options, "--out"
        return self.measure_command(arguments, case_count, core_count)

    def measure_command(self, arguments, case_count, core_count):
        """Run Python with `arguments` and then an output directory, pinned to `core_count` cores."""
        cores = sorted(os.sched_getaffinity(0))[:core_count]
        if len(cores) < core_count:
            pytest.skip(f"needs {core_count} cores")
        output_directory = self.directory / "out"
        peak_bytes = 0
        start_time = time.perf_counter()
        command = psutil.Popen(
            [sys.executable, *arguments, output_directory],
            stdout=DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        while command.returncode is None:
            with suppress(psutil.Error):  # A process may exit while it is sampled.
                processes = [command, *command.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in processes))
            with suppress(psutil.TimeoutExpired):
                command.wait(1)
        seconds = time.perf_counter() - start_time
        assert command.returncode == 0
        output_bytes = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
        shutil.rmtree(output_directory)
        return Measurement(case_count, seconds, peak_bytes / 1e6, output_bytes / 1e6)

    def record_comparison(self, name_template, measure_candidate, measure_baseline, note_template):
        """Add a row to the table. Template fields 0 and 1 are the candidate and the baseline."""
        candidate = self.harness.benchmark.pedantic(measure_candidate)
        baseline = measure_baseline()
        self.harness.record_row(
            name_template.format(candidate, baseline),
            "s",
            candidate.seconds,
            baseline.seconds,
            baseline.seconds / candidate.seconds,
            note=note_template.format(candidate, baseline),
        )

    def record_marginal_cost(self, name, case_count, options):
        """Add a row with the core-seconds of one more case on two cores, which excludes start-up."""
        measure_cases = partial(self.measure_batch, with_labels=True)
        large = self.harness.benchmark.pedantic(lambda: measure_cases(case_count, *options))
        small = measure_cases(2, *options)
        core_seconds = 2 * (large.seconds - small.seconds) / max(large.case_count - small.case_count, 1)
        note = (
            f"{large.output_mb / large.case_count:.2f} MB on disk, peak memory {large.peak_memory_mb:.0f} MB"
        )
        outputs = " ".join(options) or "all outputs"
        self.harness.record_row(f"batch, {name}, {outputs}", "core s", core_seconds, note=note)


@pytest.fixture
def cohort(tmp_path, harness, pytestconfig):
    return CohortBenchmark(tmp_path, harness, pytestconfig.getoption("--pairs", None))


@pytest.fixture
def load_acdc_pairs(data_directory, pytestconfig):
    patients = find_patients(data_directory / "acdc" / pytestconfig.getoption("--split", "validation"))
    return lambda dimension: [pair for patient in patients for pair in patient.read_pairs(dimension)]


def test_batch_against_demons(cohort, load_acdc_pairs):
    pytest.importorskip("SimpleITK", reason="the baseline needs SimpleITK")
    cohort.add_pairs(load_acdc_pairs(2))
    script = Path(__file__).with_name("demons_loop.py")
    case_count = cohort.write_manifest(500)
    cohort.record_comparison(
        "batch against a two-process loop over demons, {0.case_count} ACDC slices",
        lambda: cohort.measure_batch(case_count, *FIELDS_ONLY),
        lambda: cohort.measure_command([script, cohort.manifest_path], case_count, core_count=2),
        RATE_NOTE,
    )


def test_two_cores_against_one(cohort, load_acdc_pairs):
    cohort.add_pairs(load_acdc_pairs(2))
    cohort.record_comparison(
        "batch on two cores against one, {0.case_count} ACDC slices",
        lambda: cohort.measure_batch(1200, *FIELDS_ONLY),
        lambda: cohort.measure_batch(1200, *FIELDS_ONLY, core_count=1),
        RATE_NOTE,
    )


@pytest.mark.parametrize("case_count", [20, 200])
def test_default_command_against_the_cpu(cohort, load_acdc_pairs, case_count):
    """Every output, on all cores."""
    cohort.add_pairs(load_acdc_pairs(3))
    core_count = len(os.sched_getaffinity(0))
    measure_batch = partial(cohort.measure_batch, case_count, core_count=core_count, with_labels=True)
    cohort.record_comparison(
        "batch against --device cpu, {0.case_count} ACDC volumes",
        measure_batch,
        partial(measure_batch, device="cpu"),
        RATE_NOTE,
    )


def test_scaling_with_case_count(cohort):
    cohort.add_pairs(make_phantom_pair(Phantom((64, 64), noise=0.02, seed=seed)) for seed in range(100))
    cohort.record_comparison(
        "batch of {0.case_count} against {1.case_count} phantom pairs of 64²",
        lambda: cohort.measure_batch(500, *FIELDS_ONLY),
        lambda: cohort.measure_batch(5000, *FIELDS_ONLY),
        "peak memory {0.peak_memory_mb:.0f} / {1.peak_memory_mb:.0f} MB",
    )


@pytest.mark.parametrize(
    ("dimension", "case_count", "options"),
    [(2, 60, ()), (2, 300, ("--no-picture",)), (2, 300, FIELDS_ONLY), (3, 20, ()), (3, 40, FIELDS_ONLY)],
)
def test_marginal_cost_per_pair(cohort, load_acdc_pairs, dimension, case_count, options):
    cohort.add_pairs(load_acdc_pairs(dimension))
    cohort.record_marginal_cost(f"ACDC {dimension}D pair", case_count, options)


@pytest.mark.parametrize("options", [(), ("--outputs", "tables,labels")])
def test_marginal_cost_per_cine(cohort, data_directory, options):
    for archive in sorted((data_directory / "sunnybrook_dicom").glob("*.tar.xz")):
        directory = cohort.directory / archive.name
        shutil.unpack_archive(archive, directory, filter="data")
        cohort.cases.append({"study": next(directory.glob("SCD*")), "labels": next(directory.glob("SC-*"))})
    cohort.record_marginal_cost("Sunnybrook DICOM study", 6, options)
