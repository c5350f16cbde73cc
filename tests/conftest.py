"""Fixtures for all tests."""

import sys
from importlib import import_module

import pytest

from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io.writers import write_image
from mmreg.phantom import Phantom


@pytest.fixture(scope="session")
def write_patient():
    """A function that writes a small phantom as a patient in ACDC's layout, and returns the phantom."""
    pytest.importorskip("nibabel", reason="NIfTI files need nibabel")

    def write_phantom(directory, shape=(5, 40, 44), spacing=(22.0, 4.0, 4.0), **phantom_options):
        phantom = Phantom(shape, spacing, **phantom_options)
        grid = Grid(shape, spacing)
        directory.mkdir(parents=True)
        info = f"ED: 1\nES: {phantom.es_frame + 1}\nGroup: NOR\nHeight: 184.0\nNbFrame: 20\nWeight: 95.0\n"
        (directory / "Info.cfg").write_text(info)
        for frame in (0, phantom.es_frame):
            stem = f"{directory.name}_frame{frame + 1:02d}"  # ACDC numbers its frames from 1
            write_image(directory / f"{stem}.nii.gz", Image(1000 * phantom.image(frame), grid))
            write_image(directory / f"{stem}_gt.nii.gz", Image(phantom.labels(frame), grid))
        return phantom

    return write_phantom


@pytest.fixture
def disable_numpy_formulas(monkeypatch):
    """A function that makes the formulas of `mmreg.core.arrays` run in torch, as they do on a GPU."""
    gauss_newton = import_module("mmreg.solver.alignment.gauss_newton")
    import_module("mmreg.registration.api")

    def use_torch():
        for name, module in list(sys.modules.items()):
            if name.startswith("mmreg.") and "view_as_array" in vars(module):
                monkeypatch.setattr(module, "view_as_array", lambda tensor: tensor)
        monkeypatch.setattr(gauss_newton, "_get_layout", gauss_newton._get_layout.__wrapped__)

    return use_torch
