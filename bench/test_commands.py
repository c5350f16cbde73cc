"""Each command as a whole process, against a process that only imports torch."""

import re
import subprocess
import sys

import numpy as np
import pytest

from mmreg.core.grid import Grid
from mmreg.core.image import Image
from mmreg.io.writers import write_cine, write_image
from mmreg.phantom import Phantom

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from Linux's /proc")

MMREG_SCRIPT = "from mmreg.cli import main; main()"
PAIR_2D = "2d/fixed.nii.gz 2d/moving.nii.gz"
PAIR_3D = "p/p_frame01.nii.gz p/p_frame02.nii.gz"
COMMAND_LINES = {
    "--help": "--help",
    "demo": "demo {device}",
    "register, 2D, no picture": f"register {PAIR_2D} --no-picture {{out}} {{device}}",
    "register, 2D": f"register {PAIR_2D} {{out}} {{device}}",
    "register, 3D": f"register {PAIR_3D} --labels p/p_frame02_gt.nii.gz {{out}} {{device}}",
    "apply, 3D": "apply result p/p_frame02.nii.gz --out warped.nii.gz --overwrite",
    "evaluate, one patient": "evaluate p {device}",
    "cine, 3D": "cine cine.nii.gz --labels p/p_frame01_gt.nii.gz --frame 0 --out beat --overwrite {device}",
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with the input files of `COMMAND_LINES`."""
    pytest.importorskip("nibabel", reason="the commands' files need nibabel")
    directory = tmp_path_factory.mktemp("commands")
    phantom_2d = Phantom((128, 128))
    phantom_3d = Phantom((10, 128, 128))
    grid_2d = Grid(phantom_2d.shape, phantom_2d.spacing)
    grid_3d = Grid(phantom_3d.shape, phantom_3d.spacing)

    (directory / "2d").mkdir()
    for name, frame in {"fixed": 0, "moving": phantom_2d.es_frame}.items():
        write_image(directory / f"2d/{name}.nii.gz", Image(phantom_2d.image(frame), grid_2d))
    (directory / "p").mkdir()
    (directory / "p/Info.cfg").write_text("ED: 1\nES: 2\n")
    for name, frame in {"p_frame01": 0, "p_frame02": phantom_3d.es_frame}.items():
        write_image(directory / f"p/{name}.nii.gz", Image(phantom_3d.image(frame), grid_3d))
        write_image(directory / f"p/{name}_gt.nii.gz", Image(phantom_3d.labels(frame), grid_3d))
    frames = np.stack([phantom_3d.image(frame) for frame in range(phantom_3d.frames)])
    write_cine(directory / "cine.nii.gz", frames, grid_3d, None)
    run_script(directory, MMREG_SCRIPT, "register", *PAIR_3D.split(), "--out", "result")
    return directory


def run_script(directory, script, *arguments):
    """Run `script` in a new Python process, and return that process's peak resident megabytes."""
    # The process reports its own peak, because a child's rusage includes its parent's memory at the fork.
    prologue = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [sys.executable, "-c", f"{prologue}; {script}", *arguments]
    stdout = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout
    return int(re.search(r"VmHWM:\s*(\d+)", stdout)[1]) / 1e3


@pytest.mark.parametrize("name", COMMAND_LINES)
def test_command(harness, working_directory, name):
    command_line = COMMAND_LINES[name].format(
        device=f"--device {harness.device}", out="--out out --overwrite"
    )
    our_peaks_mb = []
    baseline_peaks_mb = []
    row = harness.time_repeatedly(
        f"mmreg {name}, against import torch",
        lambda: our_peaks_mb.append(run_script(working_directory, MMREG_SCRIPT, *command_line.split())),
        lambda: baseline_peaks_mb.append(run_script(working_directory, "import torch")),
    )
    row.note = f"peak {max(our_peaks_mb):.0f} / {max(baseline_peaks_mb):.0f} MB"
