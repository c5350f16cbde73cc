from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from mmreg.cine.long_axis.stack_anatomy import measure_stack_anatomy
from mmreg.cine.segmentation import read_segmentation
from mmreg.cine.study import Study
from mmreg.core.image import Cine
from mmreg.phantom import LongAxisPhantom, Phantom


class PhantomStack(NamedTuple):
    """A short-axis phantom, its cine and its end-diastolic labels."""

    phantom: Phantom
    cine: Cine
    labels: np.ndarray

    def measure_anatomy(self, labels=None):
        study = Study(self.cine)
        segmentation = read_segmentation(self.labels if labels is None else labels, study, [0], None)
        return measure_stack_anatomy(study, segmentation)


@pytest.fixture(scope="session")
def stack():
    phantom = Phantom((10, 44, 48), (12.0, 2.5, 2.5), frames=6, noise=0.02)
    return PhantomStack(phantom, phantom.make_cine(), phantom.labels(0))


@pytest.fixture(scope="session")
def make_view(stack):
    """A function that returns a `LongAxisPhantom` of `stack` and its cine."""

    @cache
    def make_phantom_view(name, frames=None, shift=(0, 0, 0)):
        view = LongAxisPhantom(stack.phantom, name, 2.0, frames=frames, shift=shift)
        return view, view.make_cine()

    return make_phantom_view
