"""Finds the frame on which labels were drawn, from the edges of the blood pool.

A contour fits best where the blood pool has its size. That happens once in a beat for the largest and the
smallest size, but twice for any other. And a manual contour of end systole includes the trabeculae, so it
often fits two frames on either side of its own. Such labels do not determine their frame.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mmreg.cine.stack_geometry import IN_PLANE_NEIGHBORS
from mmreg.core.errors import InputError

# Both lengths are in pixels, for a mask of up to this radius, and grow in proportion for a larger one.
REFERENCE_RADIUS_PIXELS = 25
GRADIENT_SIGMA_PIXELS = 0.7
BAND_WIDTH_PIXELS = 3  # on each side of the contour
MAX_BAND_RADIUS_FRACTION = 0.25  # so that the band stays within the myocardium of a coarse image
MYOCARDIUM_PERCENTILE = 15  # of the intensities in and around the mask
MIN_SCORE = 0.15  # under which labels fit a frame only by chance
# These four are fractions of the best frame's score.
MAX_SCORE_RATIO = 0.65  # of a frame that is ruled out
MAX_SECOND_PEAK_RATIO = 0.85
MIN_PEAK_PROMINENCE_RATIO = 0.1  # a less prominent peak is noise
MIN_TIED_SCORE_RATIO = 0.95
# These four are on the scale of `FrameFit.sizes`.
MIN_DIASTOLIC_SIZE = 0.8
MAX_SYSTOLIC_SIZE = 0.05
MAX_TIED_SIZE_DIFFERENCE = 0.03
MIN_PHASE_SIZE_DIFFERENCE = 0.6  # between two frames that are in different phases
SPECIFY_FRAME = "specify their frame with --frame (frame= in Python)"


@dataclass(frozen=True, eq=False)
class FrameFit:
    """How well a mask fits each frame of a cine. Both arrays are `(frames,)`.

    Attributes:
        scores: r / √(1 − r²), where r is the cosine between the gradients of the mask and of the frame.
        sizes: The size of the blood pool, from 0 for the smallest to 1 for the largest. NaN if blank.
    """

    scores: np.ndarray
    sizes: np.ndarray

    def select_frame(self) -> int:
        """Return the frame that the mask fits, or raise `InputError` if the evidence is ambiguous."""
        best_frame = int(self.scores.argmax())
        if self.scores[best_frame] < MIN_SCORE:
            raise InputError(f"the labels follow the edges of no frame; check them, or {SPECIFY_FRAME}")
        ratios = self.scores / self.scores[best_frame]
        if (other_frame := self._find_alternative_frame(best_frame, ratios)) is not None:
            raise InputError(
                f"the frame of the labels is ambiguous: they fit frame {best_frame} best, but also frame "
                f"{other_frame}; {SPECIFY_FRAME}. The blood pool seems largest on frame "
                f"{np.nanargmax(self.sizes)} and smallest on frame {np.nanargmin(self.sizes)}"
            )
        # The last frames of a beat can differ from the first only by noise.
        has_tied_size = abs(self.sizes[0] - self.sizes[best_frame]) < MAX_TIED_SIZE_DIFFERENCE
        return 0 if has_tied_size and ratios[0] >= MIN_TIED_SCORE_RATIO else best_frame

    def find_better_frame(self, frame: int) -> int | None:
        """Return a frame of another phase that the mask fits much better than `frame`, or None."""
        scores = np.where(np.abs(self.sizes - self.sizes[frame]) > MIN_PHASE_SIZE_DIFFERENCE, self.scores, 0)
        is_better = scores.max() >= MIN_SCORE and self.scores[frame] < MAX_SCORE_RATIO * scores.max()
        return int(scores.argmax()) if is_better else None

    def _find_alternative_frame(self, best_frame: int, ratios: np.ndarray) -> int | None:
        """Return a frame that cannot be ruled out. The neighbours of an extreme phase need not be."""
        if np.nanmax(self.sizes) == 0:  # nothing moves, so every frame gives the same measures
            return None
        if self.sizes[best_frame] >= MIN_DIASTOLIC_SIZE:
            other_frame = np.nanargmin(self.sizes)
        elif self.sizes[best_frame] <= MAX_SYSTOLIC_SIZE:
            other_frame = np.nanargmax(self.sizes)
        else:
            other_frame = ratios.argsort()[-2]
        if ratios[other_frame] > MAX_SCORE_RATIO:
            return int(other_frame)
        cycle = np.arange(best_frame, best_frame + len(ratios) + 1) % len(ratios)
        curve = ratios[cycle]  # from the best frame around the beat and back to it
        valleys = np.maximum(np.minimum.accumulate(curve), np.minimum.accumulate(curve[::-1])[::-1])
        is_peak = (curve > MAX_SECOND_PEAK_RATIO) & (curve - valleys > MIN_PEAK_PROMINENCE_RATIO)
        return int(cycle[np.argmax(curve * is_peak)]) if is_peak.any() else None


def measure_frame_fit(mask: np.ndarray, frames: np.ndarray) -> FrameFit:
    """Compare a non-empty binary mask of the blood pool, (slices, rows, columns), with each of `frames`.

    The result does not depend on the gain and offset of a frame, or on whether blood is bright or dark.
    """
    radius = math.sqrt(mask.sum((1, 2)).max() / math.pi)
    scale = max(radius / REFERENCE_RADIUS_PIXELS, 1)
    sigma = scale * GRADIENT_SIGMA_PIXELS
    band_width = math.ceil(min(scale * BAND_WIDTH_PIXELS, MAX_BAND_RADIUS_FRACTION * radius))
    slices, *plane_bounds = ndimage.find_objects(mask.astype(np.uint8))[0]
    box = slices, *(slice(max(x.start - 2 * band_width, 0), x.stop + 2 * band_width) for x in plane_bounds)
    mask = mask[box]
    images = _standardize_frames(frames[:, slices], plane_bounds=box[1:])
    region = ndimage.maximum_filter(mask, 2 * band_width + 1, axes=(1, 2))
    band = region & ~ndimage.minimum_filter(mask, 2 * band_width + 1, axes=(1, 2))

    mask_gradient = _compute_unit_gradient(mask.astype(float), band, sigma)
    cosines = np.array([_compute_unit_gradient(image, band, sigma) @ mask_gradient for image in images])
    best_frame = int(np.abs(cosines).argmax())
    polarity = np.sign(cosines[best_frame])
    sizes = np.where(cosines != 0, _count_blood_voxels(polarity * images, best_frame, mask, region), np.nan)
    sizes -= np.fmin.reduce(sizes)
    return FrameFit(
        scores=polarity * cosines / np.sqrt(np.maximum(1 - cosines**2, 1e-6)),
        sizes=sizes / (np.fmax.reduce(sizes) or 1),
    )


def _count_blood_voxels(
    images: np.ndarray, best_frame: int, mask: np.ndarray, region: np.ndarray
) -> np.ndarray:
    """Return for each image the number of bright voxels in `region` that are connected to `mask`."""
    blood = np.median(images[best_frame][mask])
    myocardium = np.percentile(images[best_frame][region], MYOCARDIUM_PERCENTILE)
    is_bright = (images > (blood + myocardium) / 2) & region
    return ndimage.binary_propagation(is_bright & mask, IN_PLANE_NEIGHBORS[None], is_bright).sum((1, 2, 3))


def _standardize_frames(frames: np.ndarray, plane_bounds: Sequence[slice]) -> np.ndarray:
    """Return `frames` within `plane_bounds`, in standard deviations from the mean of each whole frame."""
    images = []
    for frame in frames:
        image = np.nan_to_num(frame.astype(float), posinf=0, neginf=0)
        images.append((image[:, *plane_bounds] - image.mean()) / (image.std() or 1))
    return np.array(images)


def _compute_unit_gradient(image: np.ndarray, band: np.ndarray, sigma: float) -> np.ndarray:
    """Return the in-plane gradient within `band` as one vector of length 1, or 0 for a constant image."""
    derivatives = [ndimage.gaussian_filter(image, sigma, order, axes=(1, 2)) for order in ((1, 0), (0, 1))]
    gradient = np.concatenate([derivative[band] for derivative in derivatives])
    return gradient / (np.linalg.norm(gradient) or 1)
