"""Divides the myocardium of a named long-axis view into its six AHA segments."""

import numpy as np

from mmreg.cine.aha_segments import VIEW_SEGMENTS
from mmreg.cine.long_axis.result import ViewName
from mmreg.cine.strain import Curves, Strain


def measure_segments(name: ViewName, strain: Strain, wall_ends: np.ndarray) -> dict[int, Curves]:
    """Return the mean local strain in each sixth of the endocardium, which starts at `wall_ends[0]`."""
    if name not in VIEW_SEGMENTS or strain.local is None:
        return {}
    (contour,) = strain.local.contours
    local_curves = {component: curves[:, 0] for component, curves in strain.local.curves.items()}
    points = contour.compute_points()[0, :, 1:]
    # Element i is between spokes i and i + 1. Start at the middle of the valve.
    valve_index = np.linalg.norm(points - wall_ends.mean(0), axis=1).argmin()
    order = np.roll(np.arange(len(points)), -valve_index)
    order = order[np.isfinite(next(iter(local_curves.values()))[0, order])]
    first_distance, last_distance = np.linalg.norm(points[order[[0, -1]]] - wall_ends[0], axis=1)
    order = order if first_distance < last_distance else order[::-1]
    lengths = np.linalg.norm((np.roll(points, -1, 0) - points) * contour.spacing, axis=1)[order]
    sixths = (6 * (np.cumsum(lengths) - lengths / 2) / lengths.sum()).astype(int)
    segments = {
        VIEW_SEGMENTS[name][sixth]: {
            component: np.average(curves[:, order], 1, weights=lengths * (sixths == sixth))
            for component, curves in local_curves.items()
        }
        for sixth in np.unique(sixths)
    }
    return dict(sorted(segments.items()))
