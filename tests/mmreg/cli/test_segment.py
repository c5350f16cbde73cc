import numpy as np

import mmreg
from mmreg.core.grid import Grid
from mmreg.io.writers import write_cine
from mmreg.phantom import Phantom


def test_segment_writes_the_labels_of_a_frame_on_its_grid(run_command, assert_rejected, tmp_path):
    phantom = Phantom((72, 72), (2.0, 2.0))
    grid = Grid((1, 72, 72), (8.0, 2.0, 2.0))
    write_cine(tmp_path / "cine.nii.gz", np.stack([phantom.image(7), phantom.image(0)]), grid, None)
    run_command("segment cine.nii.gz --frame 1 --out labels.nii.gz")

    labels = mmreg.read_image(tmp_path / "labels.nii.gz")
    assert labels.grid == mmreg.read_cine(tmp_path / "cine.nii.gz").grid
    assert mmreg.metrics.dice(labels.data[0] == 3, phantom.labels(0) == 3) > 0.95
    assert_rejected("segment cine.nii.gz --frame 1 --out labels.nii.gz", "already exists")
    assert_rejected("segment cine.nii.gz --frame 1 --out cine.nii.gz --overwrite", "is an input")
    assert_rejected("segment cine.nii.gz --out other.nii.gz", "2 frames")
