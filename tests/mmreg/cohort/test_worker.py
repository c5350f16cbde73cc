import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmreg import read_image
from mmreg.cohort import handlers, worker
from mmreg.cohort.job import Job
from mmreg.cohort.output_directory import RunEndedError, lock_output_directory
from mmreg.core.errors import InputError
from mmreg.io import result_store
from mmreg.io.itk_transform import write_affine
from mmreg.io.manifest import PAIR, read_manifest

JOB = Job(case_type=PAIR, options={}, outputs=["fields"], compress=False, device="cpu")


@pytest.fixture
def output_directory(write_cohort):
    write_cohort(4)
    with lock_output_directory(Path("out").absolute(), PAIR.layout) as locked_directory:
        yield locked_directory


@pytest.fixture
def cases(output_directory):
    return read_manifest("cases.csv").cases


@pytest.fixture
def add_fit_callback(monkeypatch):
    """A function that registers a callback, which gets the fixed images before each `register_pairs`."""

    def register_callback(callback):
        original_register_pairs = handlers.register_pairs

        def register_pairs(pairs, **options):
            callback([pair.fixed for pair in pairs])
            return original_register_pairs(pairs, **options)

        monkeypatch.setattr(handlers, "register_pairs", register_pairs)

    return register_callback


@pytest.fixture
def batch_sizes(add_fit_callback):
    """The number of pairs in each call of `register_pairs`."""
    sizes = []
    add_fit_callback(lambda fixed: sizes.append(len(fixed)))
    return sizes


def warn_from_handlers(message):
    warnings.warn_explicit(message, UserWarning, handlers.__file__, 1, handlers.__name__)


def contains_fixed_image(images, case):
    expected = read_image(case.files["fixed"])
    return any((image.data.numpy() == expected.data).all() for image in images)


def test_cases_are_fitted_together_and_only_once(cases, output_directory, batch_sizes):
    first_result = worker.process_cases(cases, JOB, output_directory)
    assert worker.process_cases(cases, JOB, output_directory) == first_result
    assert batch_sizes == [4]


def test_batch_size_is_bounded_in_voxels(cases, output_directory, batch_sizes, monkeypatch):
    monkeypatch.setattr(worker, "BATCH_VOXELS", 3 * 3 * 48 * 56)  # 3 cases of 3 images
    worker.process_cases(cases, JOB, output_directory)
    assert batch_sizes == [3, 1]


@pytest.mark.parametrize(
    ("error_type", "expected_errors"),
    [(IndexError, ["IndexError: injected"]), (InputError, ["injected"]), (MemoryError, [])],
)
def test_batch_only_exception_is_reported_unless_out_of_memory(
    cases, output_directory, add_fit_callback, error_type, expected_errors
):
    def fail_on_batch(fixed):
        if len(fixed) > 1:
            raise error_type("injected")

    add_fit_callback(fail_on_batch)
    result = worker.process_cases(cases[:2], JOB, output_directory)
    assert [outcome.error for outcome in result.outcomes] == ["", ""]
    assert [failure.error for failure in result.batch_failures] == expected_errors
    assert all("in fail_on_batch" in failure.traceback for failure in result.batch_failures)


@pytest.mark.parametrize("error_type", [InputError, MemoryError, IndexError])
def test_fit_exception_is_attributed_to_its_case(cases, output_directory, add_fit_callback, error_type):
    def fail_on_second_case(fixed):
        if contains_fixed_image(fixed, cases[1]):
            raise error_type("injected")

    add_fit_callback(fail_on_second_case)
    result = worker.process_cases(cases[:2], JOB, output_directory)
    assert result.outcomes[0].error == ""
    assert result.outcomes[1].error.endswith("injected")
    assert "in fail_on_second_case" in result.outcomes[1].traceback
    assert result.batch_failures == []


def test_invalid_case_does_not_hide_a_batch_only_exception(cases, output_directory, add_fit_callback):
    def fail_on_batch_and_second_case(fixed):
        if len(fixed) > 1:
            raise IndexError("batch")
        if contains_fixed_image(fixed, cases[1]):
            raise InputError("case")

    add_fit_callback(fail_on_batch_and_second_case)
    result = worker.process_cases(cases[:2], JOB, output_directory)
    assert [outcome.error for outcome in result.outcomes] == ["", "case"]
    assert [failure.error for failure in result.batch_failures] == ["IndexError: batch"]


def test_fit_warning_is_attributed_to_its_case(cases, output_directory, add_fit_callback):
    def warn_on_second_case(fixed):
        if contains_fixed_image(fixed, cases[1]):
            warn_from_handlers("injected")

    add_fit_callback(warn_on_second_case)
    result = worker.process_cases(cases[:2], JOB, output_directory)
    assert [outcome.measures["warnings"] for outcome in result.outcomes] == ["", "injected"]
    assert result.batch_failures == []


def test_writing_overlaps_fitting_and_warnings_stay_separate(
    cases, output_directory, add_fit_callback, monkeypatch
):
    barrier = threading.Barrier(2, timeout=60)
    writing_started = threading.Event()
    original_add_record = result_store.StagedDirectory.add_record

    def warn_during_overlap(message):
        barrier.wait()
        warn_from_handlers(message)
        barrier.wait()

    def add_record(*arguments):
        if not writing_started.is_set():
            writing_started.set()
            warn_during_overlap("writing")
        original_add_record(*arguments)

    def wait_for_writer(fixed):
        if writing_started.is_set():
            warn_during_overlap("fitting")

    monkeypatch.setattr(result_store.StagedDirectory, "add_record", add_record)
    add_fit_callback(wait_for_writer)
    with ThreadPoolExecutor(1) as pool:
        first_task = pool.submit(worker.process_cases, cases[:1], JOB, output_directory)
        assert writing_started.wait(60)
        second_result = worker.process_cases(cases[1:2], JOB, output_directory)
        outcomes = first_task.result().outcomes + second_result.outcomes
    assert [outcome.error for outcome in outcomes] == ["", ""]
    assert [outcome.measures["warnings"] for outcome in outcomes] == ["writing", "fitting"]


def test_worker_writes_nothing_after_the_run_has_ended(cases, output_directory):
    output_directory.end_run()
    with pytest.raises(RunEndedError):
        worker.process_cases(cases, JOB, output_directory)
    assert not list(Path("out").glob("c*"))


def test_inspection_rejects_another_version_or_file_system(output_directory):
    with pytest.raises(InputError, match="but this command has old"):
        worker.inspect_worker(replace(JOB, version="old"), output_directory)
    with pytest.raises(InputError, match="shared file system"):
        worker.inspect_worker(JOB, replace(output_directory, scratch_directory=Path("absent")))


@pytest.mark.parametrize(
    ("worker_name", "job_device", "expected"),
    [(3, "auto", "cuda:2"), (3, "cuda:0", "cuda:0"), ("node-3", "auto", "cuda:0")],
)
def test_supported_gpus_are_assigned_round_robin(mock_gpus, monkeypatch, worker_name, job_device, expected):
    mock_gpus((9, 0), (7, 5), (8, 0))
    monkeypatch.setattr(worker, "get_worker", lambda: SimpleNamespace(name=worker_name))
    assert worker._choose_worker_device(replace(JOB, device=job_device)) == torch.device(expected)


def test_failed_write_names_the_case_directory(cases, output_directory, limit_file_size):
    with limit_file_size(1000):
        (outcome,) = worker.process_cases(cases[:1], JOB, output_directory).outcomes
    assert outcome.error == f"{output_directory.path / 'c0'}: File too large"


@pytest.mark.parametrize("name", ["register_pairs", "_save_pair"])
def test_gpu_out_of_memory_gives_the_remedy(cases, output_directory, monkeypatch, name):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("mmreg.core.device._is_gpu", lambda _: True)
    monkeypatch.setattr(handlers, name, raise_out_of_memory)
    result = worker.process_cases(cases[:2], JOB, output_directory)
    expected = "cpu is out of memory for this case: lower --workers, or use --device cpu"
    assert [outcome.error for outcome in result.outcomes] == [expected] * 2
    assert result.batch_failures == []


def test_initial_transform_of_a_case_replaces_that_of_the_job(cases):
    pytest.importorskip("SimpleITK")
    for name, shift in ("shared.mat", 1), ("own.mat", 2):
        write_affine(Path(name), np.eye(4) + shift * np.eye(4, k=3))
    options = {"alignment": "none", "deformable": False}
    job = replace(JOB, options=options, shared_files={"initial_transform": "shared.mat"})
    batch = [cases[0], replace(cases[1], files=cases[1].files | {"initial_transform": "own.mat"})]
    handler = handlers.HANDLERS[PAIR.name]
    writers = handler.fit_cases([handler.read_case(case, job) for case in batch], job, torch.device("cpu"))
    lengths = [np.linalg.norm(writer.args[0].affine[:3, 3]) for writer in writers]
    assert lengths[0] > 0
    assert lengths[1] == pytest.approx(2 * lengths[0])
