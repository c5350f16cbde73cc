import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io.readers import read_image
from mmreg.io.writers import write_image


def test_image_without_affine_is_written_with_its_spacing(tmp_path):
    write_image(tmp_path / "out.nii.gz", Image(np.ones((2, 3, 4)), Grid((2, 3, 4), (8, 2, 1.5))))
    assert read_image(tmp_path / "out.nii.gz").grid.spacing == (8, 2, 1.5)


def test_write_image_rejects_suffix_other_than_nifti(tmp_path):
    with pytest.raises(InputError, match=r"must end in \.nii or \.nii\.gz"):
        write_image(tmp_path / "out.png", Image(np.ones((3, 3)), Grid((3, 3), (1, 1))))
