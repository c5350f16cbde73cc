import numpy as np
import pytest

from mmreg.core.errors import InputError
from mmreg.core.grid import Grid
from mmreg.core.image import Image


def test_image_rejects_data_with_other_shape_than_grid():
    with pytest.raises(InputError, match=r"data has the shape \(3, 4\), but grid\.shape is \(4, 3\)"):
        Image(np.ones((3, 4)), Grid((4, 3), (1, 1)))
