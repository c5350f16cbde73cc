"""The residual and the time of the Poisson solver, for the thesis's three right-hand sides."""

import math
from collections import defaultdict

import torch

import mmkernels

GRID_SIZES = 64, 128, 256
TIMED_SOLVE_COUNT = 500


def measure_poisson_solver(device, clock):
    """Return the mean of |f − Δu| and the time of one solve, by right-hand side, for each of `GRID_SIZES`."""
    errors = defaultdict(list)
    milliseconds = defaultdict(list)
    for size in GRID_SIZES:
        for name, f in _make_right_hand_sides(size, device).items():
            u = torch.nn.functional.pad(mmkernels.solve_poisson(f[None, None])[0, 0], [1] * 4)
            laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            errors[name].append((f - laplacian).abs().mean().item())
            start_time = clock()
            for _ in range(TIMED_SOLVE_COUNT):
                mmkernels.solve_poisson(f[None, None])[0, 0, 0, 0].item()  # `item` synchronises a GPU
            milliseconds[name].append(1e3 * (clock() - start_time) / TIMED_SOLVE_COUNT)
    return {"errors": errors, "milliseconds": milliseconds}


def _make_right_hand_sides(size, device):
    x = torch.arange(1.0, size + 1, device=device)
    sine = torch.sin(math.pi * x / size)
    step = (x > size / 2).float()
    return {
        "constant": torch.ones(size, size, device=device),
        "sine": -2 * (math.pi / size) ** 2 * sine.outer(sine),
        "step": step.outer(step),
    }
