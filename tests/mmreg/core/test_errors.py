import errno

import pytest

import mmreg
from mmreg.core.errors import USER_ERRORS, format_error, prefix_errors, prefix_read_errors


def test_input_error_is_a_value_error_but_a_value_error_is_not_a_user_error():
    assert issubclass(mmreg.InputError, ValueError)
    assert issubclass(mmreg.InputError, USER_ERRORS)
    assert not issubclass(ValueError, USER_ERRORS)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (mmreg.InputError("first line\nsecond line"), "first line second line"),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.nii"), "a.nii: No such file"),
        (OSError("the disk is full"), "the disk is full"),
        (MemoryError(), "out of memory"),
        (ValueError("shape mismatch"), "ValueError: shape mismatch"),
    ],
)
def test_format_error_gives_one_line_and_names_only_unexpected_types(error, expected):
    assert format_error(error) == expected


def test_prefix_errors_nests_and_keeps_the_cause():
    error = mmreg.InputError("it is empty")
    with pytest.raises(mmreg.InputError) as raised, prefix_errors("pair 1"), prefix_errors("mask"):
        raise error
    assert str(raised.value) == "pair 1: mask: it is empty"
    assert raised.value.__cause__.__cause__ is error


def test_prefix_errors_leaves_other_types_unchanged():
    error = ValueError("shape mismatch")
    with pytest.raises(ValueError, match="shape mismatch") as raised, prefix_errors("mask"):
        raise error
    assert raised.value is error


def test_prefix_read_errors_converts_the_value_error_of_a_parser():
    with (
        pytest.raises(mmreg.InputError, match=r"^cannot read a\.csv: could not convert"),
        prefix_read_errors("a.csv"),
    ):
        float("text")
