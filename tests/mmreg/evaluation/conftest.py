import pytest


@pytest.fixture(scope="session")
def patients_directory(tmp_path_factory, write_patient):
    """Two phantoms in ACDC's layout, with 7 pairs of slices each. The name of the second is rich markup."""
    directory = tmp_path_factory.mktemp("patients")
    for seed, name in enumerate(["p1", "[bold]p2"]):
        write_patient(directory / name, (10, 40, 44), (10.0, 4.0, 4.0), seed=seed)
    return directory


@pytest.fixture(scope="session")
def fast_options():
    """Settings under which a pair of `patients_directory` is registered in milliseconds."""
    return {"levels": [(8, 25, 2, 8), (4, 15, 2, 4)], "steps": 6}
