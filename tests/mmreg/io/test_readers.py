import subprocess
import sys

import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.io.readers import list_series, read_cine, read_image


def test_unknown_format_error_lists_supported_suffixes(tmp_path):
    with pytest.raises(InputError, match=r"scan\.bmp: .*\.nii, \.nii\.gz, \.png"):
        read_image(tmp_path / "scan.bmp")


@pytest.mark.parametrize("name", ["absent.nii.gz", "absent.png"])
def test_missing_file_raises_file_not_found_error(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=name):
        read_image(tmp_path / name)


def test_series_is_rejected_for_formats_other_than_dicom(write_nifti):
    path = write_nifti("in.nii", np.ones((3, 4)))
    for read in read_image, read_cine:
        with pytest.raises(InputError, match="only DICOM has series"):
            read(path, series=1)
    with pytest.raises(InputError, match="only DICOM has series"):
        list_series(path)


def test_importing_readers_imports_no_format_library():
    script = "import sys, mmreg.io.readers; print(*sys.modules)"
    module_names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "mmreg.io.readers" in module_names
    assert not module_names & {
        "imageio",
        "nibabel",
        "nrrd",
        "PIL",
        "tifffile",
        "pydicom",
        "SimpleITK",
        "torch",
    }
