import shutil

import pytest

import mmreg
from mmreg.core.errors import InputError


def test_too_few_patients_are_rejected_without_output(acdc_directory, fast_training_options, tmp_path):
    weights_path = tmp_path / "output" / "weights"
    with pytest.raises(InputError, match="contains no patients"):
        mmreg.train(tmp_path, weights_path, **fast_training_options)
    with pytest.raises(InputError, match="needs two patients"):
        mmreg.train(acdc_directory / "heart0", weights_path, **fast_training_options)
    assert not any(tmp_path.iterdir())


def test_table_and_directory_give_same_weights_without_labels(
    acdc_directory, fast_training_options, assert_same_weights, tmp_path
):
    shutil.copytree(acdc_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*_gt*"))
    rows = [
        f"{name};data/{name}/{name}_frame00.nii.gz;data/{name}/{name}_frame07.nii.gz"
        for name in ("heart0", "heart1", "heart2")
    ]
    (tmp_path / "pairs.csv").write_text("\r\n".join(["Patient;Fixed;Moving", *rows]), encoding="utf-8-sig")
    mmreg.train(tmp_path / "data", tmp_path / "from_directory", updates=2, **fast_training_options)
    mmreg.train(tmp_path / "pairs.csv", tmp_path / "from_table", updates=2, **fast_training_options)
    assert_same_weights(tmp_path / "from_table", tmp_path / "from_directory")
