from pathlib import Path

import numpy as np

import mmreg


def test_template_of_volumes_lies_on_their_grid(run_command, assert_rejected, volume_pair):
    output = run_command("build-template fixed.nii.gz moving.nii.gz --out out --rounds 1").out
    assert "Built a template of 2 images" in output
    template, fixed = map(mmreg.read_image, ["out/template.nii.gz", "fixed.nii.gz"])
    assert np.allclose(template.grid.affine, fixed.grid.affine, atol=1e-4)
    first, second = (mmreg.read_image(f"out/warped_00{index}.nii.gz").data for index in range(2))
    assert np.abs(first - second).mean() < 0.6 * np.abs(volume_pair.fixed - volume_pair.moving).mean()
    assert np.allclose(mmreg.load("out").results[1].warp("moving.nii.gz"), second, atol=1e-3)
    assert ".nii.gz" not in Path("out/template.json").read_text().partition('"files"')[0]

    assert_rejected("build-template fixed.nii.gz moving.nii.gz --out out", "already exists")
    assert_rejected("build-template fixed.nii.gz --out other", "at least 2 images")
    assert_rejected("build-template fixed.nii.gz cine.nii.gz --out other", "image 1: cannot read cine.nii.gz")
