from mmreg.cohort.tasks import partition_cases
from mmreg.io.manifest import Case


def test_partition_keeps_order_and_groups_only_small_cases(tmp_path):
    small_file = tmp_path / "small"
    small_file.write_bytes(bytes(1000))
    large_file = tmp_path / "large"
    large_file.write_bytes(bytes(2**21))
    paths = [small_file] * 200 + [large_file, tmp_path] + [small_file] * 60
    cases = [Case(str(index), {"study": str(path)}) for index, path in enumerate(paths)]
    tasks = partition_cases(cases, task_capacity=16, worker_count=2)
    assert [case for task in tasks for case in task] == cases
    assert [len(task) for task in tasks[:15]] == [16] * 12 + [8, 1, 1]
    assert len(tasks[-1]) == 1
