"""Fixtures that create small images, files and results for the tests of mmreg."""

import os
import resource
import sys
import time
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import mmreg
from mmkernels.backends import cuda_support
from mmreg.core import device
from mmreg.core.grid import Grid
from mmreg.core.transforms import DisplacementTransform
from mmreg.phantom import Heart, Phantom
from mmreg.solver.resolve import resolve_settings


@pytest.fixture(scope="session")
def make_heart_pair():
    """A function that returns the phantom at end diastole (fixed) and end systole (moving), read-only."""

    @cache
    def make_pair(shape=(48, 56), spacing=(3.0, 3.0)):
        phantom = Phantom(shape, spacing, noise=0.02)
        arrays = {
            "fixed": phantom.image(0),
            "moving": phantom.image(phantom.es_frame),
            "fixed_labels": phantom.labels(0),
            "moving_labels": phantom.labels(phantom.es_frame),
        }
        for array in arrays.values():
            array.flags.writeable = False
        return SimpleNamespace(**arrays, spacing=spacing)

    return make_pair


@pytest.fixture(params=["meta device", "float64"])
def change_default(request):
    """A function that changes torch's default device or type until the test ends. meta stands for CUDA."""
    if request.param == "float64":
        yield lambda: torch.set_default_dtype(torch.float64)
    else:
        yield lambda: torch.set_default_device("meta")
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)


@pytest.fixture
def mock_gpus(monkeypatch):
    """A function that makes torch report GPUs of these compute capabilities, with working CuPy and Triton."""

    def clear_caches():
        cuda_support.find_supported_gpus.cache_clear()
        device._probe_gpus.cache_clear()

    def install_mocks(*capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Mock GPU")
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for package in "cupy", "triton":
            monkeypatch.setitem(sys.modules, package, MagicMock())
        clear_caches()

    yield install_mocks
    clear_caches()


@pytest.fixture(scope="session")
def make_oblique_affine():
    """A function that returns a rotated NIfTI affine for a spacing in array order.

    `angles` are Euler angles in degrees, and `flip=-1` reverses the x axis.
    """

    def make_affine(spacing, angles=(25, -15, 40), flip=1):
        affine = np.eye(4)
        affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        spacing_xyz = [*spacing[::-1], 7.0][:3]  # a 2D image is 7 mm thick
        affine[:3, :3] *= np.multiply(spacing_xyz, [flip, 1, 1])
        affine[:3, 3] = [31.5, -72.25, 12.0]
        return affine

    return make_affine


@pytest.fixture
def write_nifti(tmp_path):
    """A function that writes `(t, z, y, x)` data in `tmp_path` without mmreg, and returns the path.

    Further keywords are raw header fields, which are not validated. `pixdim` is its three spatial values.
    """
    nibabel = pytest.importorskip("nibabel")

    def write_file(name, data, sform=None, qform=None, **header_fields):
        header = nibabel.Nifti1Header(endianness=data.dtype.byteorder.replace("|", "="))
        header.set_data_shape(data.T.shape)
        header.set_data_dtype(data.dtype)
        if sform is not None:
            header.set_sform(sform, code=1)
            header["pixdim"][1:4] = np.linalg.norm(sform[:3, :3], axis=0)
        if qform is not None:
            header.set_qform(qform, code=1)
        header["pixdim"][1:4] = header_fields.pop("pixdim", header["pixdim"][1:4])
        for field, value in header_fields.items():
            header[field] = value
        with nibabel.openers.Opener(tmp_path / name, "wb") as stream:
            header.write_to(stream)
            stream.write(data.tobytes())
        return tmp_path / name

    return write_file


@pytest.fixture(scope="session")
def make_shift_result():
    """A function that returns a `Result` whose `forward` is `shift` voxels, on a `Grid` or a shape."""

    def make_result(shift, grid, moving_grid=None):
        grid = grid if isinstance(grid, Grid) else Grid(grid, (1.0,) * len(grid))
        forward = torch.tensor(shift).float().reshape(-1, *[1] * len(shift)).repeat(1, *grid.shape)
        return mmreg.Result(
            transform=DisplacementTransform(forward[None], -forward[None]),
            fixed_grid=grid,
            moving_grid=moving_grid or grid,
            settings=resolve_settings(mmreg.Settings(), len(shift)).settings,
            loss_before=1.0,
            loss_after=0.5,
            repairs=(None,),
            non_finite_voxels=0,
            seconds=0.1,
            device="cpu",
        )

    return make_result


@pytest.fixture(scope="session")
def make_phantom_cine():
    """A function that returns a `Phantom` and its read-only frames, `(frames, *shape)`."""

    @cache
    def make_cine(shape=(64, 64), spacing=(2.0, 2.0), frames=10, **heart_options):
        phantom = Phantom(shape, spacing, frames=frames, noise=0.03, heart=Heart(**heart_options))
        images = np.stack([phantom.image(frame) for frame in range(frames)])
        images.flags.writeable = False
        return phantom, images

    return make_cine


@pytest.fixture
def scanner(tmp_path):
    """A `Scanner` whose directory is named after the patient, as an export's often is."""
    pytest.importorskip("pydicom")
    return Scanner(tmp_path / "Doe^Jane 1961")


class Scanner:
    """Creates DICOM data sets, and saves them in `directory` under random names."""

    SHORT_AXIS = (0.6, 0.8, 0.0, 0.48, -0.36, 0.8)  # values of ImageOrientationPatient
    LONG_AXIS = (0.6, 0.8, 0.0, 0.64, -0.48, -0.6)
    ORIGIN = np.array([-30.0, 20.0, 55.0])
    PATIENT_IDENTIFIERS = (
        "Doe",
        "Jane",
        "PID4711",
        "19610203",
        "20240506",
    )  # patient data that no output may contain

    def __init__(self, directory):
        self.directory = directory
        self.rng = np.random.default_rng(0)

    def make_series(
        self,
        data,
        series=5,
        *,
        first_slice=0,
        gap=10.0,
        axes=SHORT_AXIS,
        pixel_spacing=(1.5, 1.25),
        **attributes,
    ):
        """Return a data set for each image of one series, ordered by slice and then by frame.

        Args:
            data: `(frames, slices, rows, columns)`.
            series: The series number.
            first_slice: The position of the first slice, in multiples of `gap` from `ORIGIN`.
            gap: The distance between slices in millimetres.
            axes: The value of ImageOrientationPatient.
            pixel_spacing: The value of PixelSpacing.
            **attributes: DICOM attributes to add or override, by keyword.
        """
        import pydicom

        frame_count, slice_count = data.shape[:2]
        normal = np.cross(axes[:3], axes[3:])
        datasets = []
        for slice_index, frame_index in np.ndindex(slice_count, frame_count):
            slice_offset = first_slice + slice_index
            heartbeat_ms = 700 + 90 * (slice_offset % 3)  # the heart rate varies between breath-holds
            dataset = pydicom.Dataset()
            dataset.file_meta = pydicom.dataset.FileMetaDataset()
            dataset.set_pixel_data(data[frame_index, slice_index].astype(np.uint16), "MONOCHROME2", 12)
            dataset.SOPClassUID = pydicom.uid.MRImageStorage
            dataset.Modality = "MR"
            dataset.PatientName = "Doe^Jane"
            dataset.PatientID = "PID4711"
            dataset.PatientBirthDate = "19610203"
            dataset.StudyInstanceUID = "1.2.3"
            dataset.SeriesInstanceUID = f"1.2.3.{series}"
            dataset.SeriesNumber = series
            dataset.SeriesDate = "20240506"
            dataset.SeriesDescription = "Jane's cine"
            dataset.InstanceNumber = len(datasets) + 1
            dataset.ImageType = ["ORIGINAL", "PRIMARY", "M", "RETRO"]
            dataset.ImageOrientationPatient = list(axes)
            dataset.ImagePositionPatient = list((self.ORIGIN + slice_offset * gap * normal).round(4))
            dataset.PixelSpacing = list(pixel_spacing)
            dataset.SliceThickness = 8
            dataset.TriggerTime = round(frame_index * heartbeat_ms / frame_count, 2)
            dataset.update(attributes)
            datasets.append(dataset)
        return datasets

    def make_series_per_slice(self, data):
        """Return a list of data sets for each slice, in series from 10, as Siemens writes a stack."""
        return [
            self.make_series(data[:, [index]], 10 + index, first_slice=index)
            for index in range(data.shape[1])
        ]

    def save(self, datasets):
        """Write each data set to a random subdirectory, and return `directory`."""
        for dataset in datasets:
            path = self.directory / f"sub{self.rng.integers(3)}" / f"{self.rng.integers(2**40):X}"
            path.parent.mkdir(parents=True, exist_ok=True)
            dataset.save_as(path, enforce_file_format=True)
        return self.directory


@pytest.fixture(scope="session")
def acdc_directory(tmp_path_factory):
    """A directory of three small phantoms in ACDC's layout, `heart0` to `heart2`, with frames from 0."""
    nibabel = pytest.importorskip("nibabel")
    directory = tmp_path_factory.mktemp("acdc")
    spacing = (20.0, 5.0, 5.0)
    affine = np.diag([*spacing[::-1], 1])
    for index in range(3):
        phantom = Phantom((5, 32, 32), spacing, noise=0.02, seed=index)
        patient_directory = directory / f"heart{index}"
        patient_directory.mkdir()
        (patient_directory / "Info.cfg").write_text(f"ED: 0\nES: {phantom.es_frame}\n")
        for frame in 0, phantom.es_frame:
            for suffix, data in {"": phantom.image(frame), "_gt": phantom.labels(frame)}.items():
                path = patient_directory / f"heart{index}_frame{frame:02d}{suffix}.nii.gz"
                nibabel.save(nibabel.Nifti1Image(data.T, affine), path)
    return directory


@pytest.fixture(scope="session")
def limit_file_size():
    """A context manager in which a write past `byte_count` fails, as on a full disk."""

    @contextmanager
    def set_limit(byte_count):
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    return set_limit


@pytest.fixture(scope="session")
def edit_in_place():
    """A function that replaces bytes of a file, and keeps its size and modification time."""

    def replace_bytes(path, original, replacement):
        status = path.stat()
        content = path.read_bytes()
        assert original in content
        assert len(original) == len(replacement)
        time.sleep(0.02)  # longer than a tick of the file system's clock
        path.write_bytes(content.replace(original, replacement))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    return replace_bytes


@pytest.fixture(scope="session")
def fast_training_options():
    """Keywords of `train` with which an update takes milliseconds."""
    return {"device": "cpu", "voxel": 5.0, "crop": 120.0, "filters": 0.25, "batch": 2, "learning_rate": 0.01}


@pytest.fixture(scope="session")
def make_moved_pair():
    """A function that returns two views of one texture, and the voxel map from fixed to moving."""

    @cache
    def make_pair(shape=(56, 64), shift=(4, -5), degrees=12, stretch=1.0):
        dimension = len(shape)
        margin = 32
        noise = np.random.default_rng(0).normal(size=np.add(shape, 2 * margin))
        texture = ndimage.gaussian_filter(noise, 2.5)
        cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        matrix = np.eye(dimension + 1)
        matrix[-3:-1, -3:-1] = [[stretch * cosine, -sine], [stretch * sine, cosine]]
        center = np.subtract(shape, 1) / 2
        matrix[:-1, -1] = center + shift - matrix[:-1, :-1] @ center
        inverse = np.linalg.inv(matrix)
        moving = ndimage.affine_transform(
            texture, inverse[:-1, :-1], inverse[:-1, -1] + margin, shape, order=1
        )
        nodes = np.indices(shape)
        forward = np.tensordot(matrix[:-1] - np.eye(dimension, dimension + 1), [*nodes, np.ones(shape)], 1)
        fixed = texture[(slice(margin, -margin),) * dimension]
        return SimpleNamespace(fixed=fixed, moving=moving, matrix=matrix, forward=forward)

    return make_pair
