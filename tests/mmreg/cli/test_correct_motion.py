import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mmreg


def test_dicom_is_corrected_into_a_protected_directory_that_loads(
    run_command, assert_rejected, scanner, make_heart_pair
):
    image = 2000 * make_heart_pair().fixed
    frames = np.stack([np.roll(image, 2, 0), 3000 - image, np.roll(image, -2, 0) / 2])[:, None]
    datasets = scanner.make_series(frames, pixel_spacing=(3, 3), TriggerTime=600)
    for index, dataset in enumerate(datasets):
        dataset.InversionTime = 100 + 900 * index
    os.symlink(scanner.save(datasets), "study")
    assert "default" in run_command("correct-motion study --list").out
    assert "Corrected 3 frames" in run_command("correct-motion study --out out --reference-frame 1").out

    corrected = mmreg.read_cine("out/corrected.nii.gz")
    assert np.allclose(corrected.grid.affine, mmreg.read_cine("study").grid.affine, atol=1e-4)
    assert np.abs(corrected.data[0, 0] - image)[4:-4].mean() < 10
    assert Image.open("out/profiles.png").width > 1000
    text = Path("out/correction.json").read_text()
    assert json.loads(text)["series"]["frame_attributes"]["inversion_times_ms"] == [[100], [1000], [1900]]
    assert not any(name in text for name in ("study", *scanner.PATIENT_IDENTIFIERS))

    loaded = mmreg.load("out")
    assert loaded.reference_frame == 1
    assert np.array_equal(loaded.corrected, corrected.data)
    assert np.allclose(loaded.results[2].warp(frames[2].astype(int)), loaded.corrected[2], atol=0.05)
    loaded.save("copy")
    assert sorted(os.listdir("copy")) == sorted(os.listdir("out"))

    assert_rejected("correct-motion study --out out", "already exists")
    assert_rejected("correct-motion out/corrected.nii.gz --out out --overwrite", "is an input")
    assert_rejected("correct-motion study --out other --reference-frame 3", "from 0 to 2, not 3")
    assert_rejected("apply out out/corrected.nii.gz --out x.nii", "holds a result for each frame")
    run_command("correct-motion study --out out --overwrite --outputs corrected --no-deformable")
    assert sorted(os.listdir("out")) == ["corrected.nii.gz", "correction.json"]
    with pytest.raises(mmreg.InputError, match="was overwritten"):
        loaded.results[0]
    with pytest.raises(mmreg.InputError, match=r"saved without forward_000\.nii"):
        mmreg.load("out").results[0]
