import pytest
import torch

from mmreg.models.weights import load_weights


@pytest.fixture(scope="session")
def make_train_arguments(acdc_directory, fast_training_options):
    """A function that returns the arguments of a short `mmreg train` on the phantoms."""

    def make_arguments(weights_path, **options):
        arguments = ["train", str(acdc_directory), "--out", str(weights_path)]
        for name, value in (fast_training_options | options).items():
            arguments += [f"--{name.replace('_', '-')}", str(value)]
        return arguments

    return make_arguments


@pytest.fixture(scope="session")
def assert_same_weights():
    """A function that asserts that two weights files hold exactly the same tensors."""

    def assert_same(actual_path, expected_path):
        actual = load_weights(actual_path).network.state_dict()
        expected = load_weights(expected_path).network.state_dict()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    return assert_same
