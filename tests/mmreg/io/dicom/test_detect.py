import numpy as np

import mmreg


def test_file_without_preamble_or_suffix_is_read(scanner, voxels, tmp_path):
    (dataset,) = scanner.make_series(voxels[:1, :1])
    del dataset.file_meta
    dataset.save_as(tmp_path / "I0001", implicit_vr=True)
    assert np.array_equal(mmreg.read_image(tmp_path / "I0001").data, voxels[0, :1])
