"""The backend of meta and fake tensors, which have shapes and no values."""

from mmkernels.backends.kernel_arguments import Launch


def launch_kernel(launch: Launch) -> None:
    """Leave the results as they were allocated."""
