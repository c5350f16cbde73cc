import pickle

import pytest
import safetensors.torch
import torch

import mmreg
from mmreg.core.errors import InputError
from mmreg.models.tensor_file import read_tensors, write_tensors
from mmreg.models.weights import SHIPPED_WEIGHTS, WEIGHTS_FORMAT, load_weights


def write_with_flipped_bit(path):
    content = bytearray(SHIPPED_WEIGHTS.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)


# Each is a function that writes the file, and the expected cause in the error message.
INVALID_FILES = {
    "missing": (lambda path: None, "not a file"),
    "empty": (lambda path: path.touch(), "damaged"),
    "truncated": (lambda path: path.write_bytes(SHIPPED_WEIGHTS.read_bytes()[:-100]), "damaged"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps({"weight": [1.0]})), "not a safetensors file"),
    "other format": (
        lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path),
        "not an mmreg-unet",
    ),
    "flipped bit": (write_with_flipped_bit, "checksum"),
}
# Each is a function that modifies the tensors or the header of the shipped weights, and the expected cause.
INVALID_CONTENTS = {
    "later version": (lambda _, header: header.update(version=2), "version 2"),
    "missing tensor": (lambda tensors, _: tensors.pop("last.bias"), "not those of the architecture"),
    "NaN": (lambda tensors, _: tensors["last.bias"].fill_(torch.nan), "not finite"),
    "missing architecture": (lambda _, header: header.pop("architecture"), "does not describe"),
    "oversized architecture": (
        lambda _, header: header["architecture"].update(encoder=[[10**7]] * 5),
        "not those of the architecture",
    ),
    "zero voxel size": (lambda _, header: header["architecture"].update(voxel=[0, 1.5]), "voxel size"),
    "invalid setting": (lambda _, header: header["settings"].update(bounds=[3, 2]), "bounds"),
    "missing setting": (lambda _, header: header["settings"].pop("scaling"), "lacks the settings.*scaling"),
}


def assert_weights_rejected(pair, path, cause):
    with pytest.raises(InputError, match=cause) as error_info:
        mmreg.register(pair.fixed, pair.moving, method="unet", weights=path)
    assert path.name in str(error_info.value)


@pytest.mark.parametrize(("write_file", "cause"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_is_rejected_with_name_and_cause(make_heart_pair, tmp_path, write_file, cause):
    path = tmp_path / "net.safetensors"
    write_file(path)
    assert_weights_rejected(make_heart_pair(), path, cause)


@pytest.mark.parametrize(("modify_content", "cause"), INVALID_CONTENTS.values(), ids=INVALID_CONTENTS)
def test_invalid_content_is_rejected_with_name_and_cause(make_heart_pair, tmp_path, modify_content, cause):
    path = tmp_path / "net.safetensors"
    tensors, header = read_tensors(SHIPPED_WEIGHTS, WEIGHTS_FORMAT)
    modify_content(tensors, header)
    write_tensors(path, WEIGHTS_FORMAT, tensors, header)
    assert_weights_rejected(make_heart_pair(), path, cause)


def test_weights_are_rejected_for_other_dimension_or_boundary(make_heart_pair):
    volume_pair = make_heart_pair((6, 40, 36), (18.0, 4.0, 4.5))
    with pytest.raises(InputError, match=r"for 2D images, not 3D.*--slices"):
        mmreg.register(volume_pair.fixed, volume_pair.moving, volume_pair.spacing, method="unet")
    slice_pair = make_heart_pair()
    with pytest.raises(InputError, match="trained with boundary='slide', not 'dirichlet'"):
        mmreg.register(slice_pair.fixed, slice_pair.moving, method="unet", boundary="dirichlet")


def test_shipped_weights_are_under_2_megabytes():
    assert SHIPPED_WEIGHTS.stat().st_size < 2e6


def test_load_weights_reads_changed_file_again(tmp_path):
    tensors, header = read_tensors(SHIPPED_WEIGHTS, WEIGHTS_FORMAT)
    for bias in 1.0, 2.0:
        tensors["last.bias"].fill_(bias)
        write_tensors(tmp_path / "weights", WEIGHTS_FORMAT, tensors, header)
        assert load_weights(tmp_path / "weights").network.last.bias[0] == bias
