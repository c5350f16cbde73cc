import warnings

import numpy as np
import pytest

import mmreg


@pytest.fixture
def voxels():
    """Random 12-bit values of 6 frames, 5 slices, 8 rows and 10 columns."""
    return np.random.default_rng(1).integers(1, 4000, (6, 5, 8, 10))


@pytest.fixture
def get_pydicom_sample():
    """A function that returns the path of a sample file that is installed with pydicom."""
    pydicom_data = pytest.importorskip("pydicom.data")
    return lambda name: pydicom_data.get_testdata_file(name, download=False)


@pytest.fixture
def make_stack(scanner):
    """A function that returns the data sets of a stack of 4 frames, in one series or in one for each slice.

    Every voxel of a slice has the value `label`, plus its column index. `positions` are in gaps of 10 mm, in
    order of acquisition, and `heartbeats` in milliseconds, one for all slices or one for each.
    """

    def make_datasets(label, positions, series, heartbeats=900, *, per_slice=True, **attributes):
        data = np.broadcast_to(label + np.arange(4), (4, 1, 4, 4))
        datasets = []
        for index, (position, heartbeat) in enumerate(np.broadcast(positions, heartbeats)):
            number = series + index * per_slice
            for frame, dataset in enumerate(scanner.make_series(data, number, first_slice=position)):
                dataset.TriggerTime = frame * heartbeat / 4
                dataset.InstanceNumber = 100 * label + len(datasets)
                dataset.update(attributes)
                datasets.append(dataset)
        return datasets

    return make_datasets


@pytest.fixture
def read_labels():
    """A function that returns the `label` of `make_stack` for each slice of a stack, and its notes."""

    def read_stack_labels(directory, series=None):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            cine = mmreg.read_cine(directory, series=series)
        return cine.data[0, :, 0, 0].round().astype(int).tolist(), " ".join(cine.notes)

    return read_stack_labels
