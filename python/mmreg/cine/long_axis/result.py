"""What is tracked and measured in the long-axis views of a study."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mmreg.cine.motion import Motion
from mmreg.cine.strain import Strain
from mmreg.cine.study import Study
from mmreg.cine.volumes import PropagatedMasks

ViewName = Literal["two_chamber", "three_chamber", "four_chamber", "long_axis"]


@dataclass(frozen=True, eq=False, kw_only=True)
class LongAxisView:
    """One tracked long-axis cine. Its arrays have that cine's own frames.

    Attributes:
        name: The view according to its geometry, or "long_axis" if that is undetermined.
        study: The cine, a stack of one slice.
        motion: Its deformation.
        masks: Its labels in every frame, on `motion.grid`.
        strain: The left ventricle's strain, or None if it has no measurable contour.
        annulus_points: The two ends of the mitral annulus, `(frames, 2, 2)` in pixels (row, column) of
            `motion.grid`.
        shift_mm: The length of the estimated shift between its breath-hold and the short-axis stack's.
    """

    name: ViewName
    study: Study
    motion: Motion
    masks: PropagatedMasks
    strain: Strain | None
    annulus_points: np.ndarray
    shift_mm: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LongAxisMeasures:
    """The measures over all long-axis views. Each curve is `(frames,)`, on the frames of the main study.

    Attributes:
        views: The views that were used. If the main study is a long-axis view, it is the only one.
        strain: The global curves, averaged over the views, and the AHA segments of the named views.
        mitral_excursion_mm: The mitral annulus's displacement toward the apex since end diastole.
        tricuspid_excursion_mm: The same for the lateral tricuspid annulus in the four-chamber view.
        biplane_volumes_ml: The left ventricle's volume from two views.
        notes: Why a view was not used, and what was assumed about one that was.
    """

    views: tuple[LongAxisView, ...]
    strain: Strain | None
    mitral_excursion_mm: np.ndarray | None
    tricuspid_excursion_mm: np.ndarray | None
    biplane_volumes_ml: np.ndarray | None
    notes: tuple[str, ...]
