"""`mmreg check`: the self-check of the operators on this machine."""

import sys

from mmreg.cli.common import Device


def check(device: Device = "auto") -> None:
    """Check and time the fused operators on this machine."""
    from mmreg.diagnostics.self_check import run_self_check

    if not run_self_check(device):
        sys.exit(1)
