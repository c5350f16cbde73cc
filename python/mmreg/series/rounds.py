"""Aligns the frames of one slice or volume with each other, in rounds of pairwise registrations.

Each round makes a fixed image for every frame from the previous round's alignment, moved to the group's
position, and fits every frame again from its original voxels. The first round of each kind of motion uses the
most typical frame and a loss that ignores contrast. The others use `synthesize_references`. The deformations
are kept only if they align the frames better than translations do.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import batched, chain

import torch
from torch import Tensor

from mmkernels.lowlevel import resample, sample_image
from mmreg.config.length_scale import estimate_length_scale
from mmreg.config.settings import Level, Settings
from mmreg.core.grid import Grid
from mmreg.core.interpolation import is_inside, make_grid_points, warp_on_grid
from mmreg.core.lattice import Lattice, find_slice_axis
from mmreg.core.transforms import DisplacementTransform
from mmreg.io.sources import TensorImage
from mmreg.registration.inputs import Pair, read_pair
from mmreg.registration.quality import MIN_SIMILARITY
from mmreg.registration.result import Result
from mmreg.series.evidence import is_deformation_supported
from mmreg.series.group import (
    BATCH_VOXELS,
    GroupSolver,
    invert_displacement,
    make_thumbnails,
    standardize_images,
)
from mmreg.series.references import synthesize_references
from mmreg.series.spool import Spool


@dataclass(frozen=True)
class Round:
    """The settings of a deformable round. Lengths are millimetres at a human's scale.

    Attributes:
        loss: The name of the loss.
        stiffness: A factor on the smoothness.
        step: The rms displacement of one iteration.
        details: The voxel size of the images on each level.
    """

    loss: str
    stiffness: float
    step: float
    details: tuple[float, ...]


SMOOTHNESS_MM = 20.0
ITERATIONS_PER_LEVEL = 15
LOSS_WINDOW_MM = 8.0
FIRST_ROUND = Round("mi+mind", stiffness=1.9, step=1.5, details=(6, 3))
SYNTHETIC_ROUNDS = (Round("mse+lncc", stiffness=1.0, step=1.0, details=(4, 2)),) * 3
# The blur of the frames that are fitted, in voxels. Without it, a shift by half a voxel lowers the loss by
# averaging the noise.
FRAME_SIGMA = 0.5
TRANSLATION_ROUND_COUNT = 2
MAX_SHIFT_MM = 50.0  # from the median; a frame that is said to move further has nothing to match

_TRANSLATION = Settings(alignment="translation", deformable=False, loss=SYNTHETIC_ROUNDS[-1].loss)


def count_rounds(*, deformable: bool) -> int:
    """Return how often `FrameGroup.align_frames` registers each frame."""
    return TRANSLATION_ROUND_COUNT + deformable * (1 + len(SYNTHETIC_ROUNDS))


class FrameGroup:
    """The frames of one slice or volume. Only a batch of them is in memory at a time.

    Args:
        frames: Float32 images on `grid`.
        grid: Their grid.
        reference_frame: The frame whose position the others take, or None for the mean position.
        solver: Registers the pairs.
    """

    def __init__(
        self, frames: Iterable[Tensor], grid: Grid, reference_frame: int | None, solver: GroupSolver
    ) -> None:
        self.grid = grid
        self.reference_frame = reference_frame
        self.solver = solver
        self.batch_size = max(BATCH_VOXELS // math.prod(grid.shape), 1)
        self.frames = Spool(frames)
        extent = max(n * h for n, h in zip(grid.shape, grid.spacing, strict=True))
        self.length_scale = estimate_length_scale(grid.spacing, extent)
        spacing = tuple(h / self.length_scale for h in grid.spacing)
        self.lattice = Lattice(grid.shape, spacing, find_slice_axis(spacing))
        sigma = [FRAME_SIGMA * (axis != self.lattice.slice_axis) for axis in range(len(spacing))]
        batches = self._stack_batches(map(_fill_non_finite, self.frames))
        self.batches = Spool(resample(batch[:, None], grid.shape, sigma)[:, 0] for batch in batches)

    def align_frames(self, *, deformable: bool, smoothness: float | None) -> Iterator[Result]:
        """Yield the result of each frame, with its synthetic reference as the fixed image."""
        shifts = self.frames[0].new_zeros(len(self.frames), len(self.grid.shape))
        for index in range(TRANSLATION_ROUND_COUNT):
            fields = self._expand_shifts(shifts)
            references = self._synthesize_references(fields) if index else self._repeat_medoid(fields)
            results = self._fit_translations(references)
            shifts = self._center_shifts(results)
        translations = fields = self._expand_shifts(shifts)
        if deformable:
            for settings in FIRST_ROUND, *SYNTHETIC_ROUNDS:
                is_first = settings is FIRST_ROUND
                references = self._repeat_medoid(fields) if is_first else self._synthesize_references(fields)
                deformations = self._fit_deformations(
                    references, fields, self._make_settings(settings, smoothness)
                )
                fields = self._center_fields(deformations)
            if self._is_deformation_supported(translations, fields):
                return self._finish_results(deformations)
        translated = Spool(
            replace(result, transform=DisplacementTransform(field[None], -field[None]))
            for result, field in zip(results, chain.from_iterable(translations), strict=True)
        )
        return self._finish_results(translated)

    @cached_property
    def _medoid_index(self) -> int:
        """The frame whose edges are most like those of the others. One near an inversion null is not."""
        thumbnails = torch.cat([make_thumbnails(batch, self.grid.spacing) for batch in self.batches])
        gradients = torch.gradient(thumbnails, dim=tuple(range(1, thumbnails.ndim)))
        edges = standardize_images(torch.stack(gradients).norm(dim=0).sqrt().flatten(1))
        return int((edges @ edges.sum(0)).argmax())

    def _stack_batches(self, items: Iterable[Tensor]) -> Iterator[Tensor]:
        return map(torch.stack, batched(items, self.batch_size))

    def _warp_batches(self, fields: Iterable[Tensor]) -> Spool[Tensor]:
        return Spool(sample_image(x[:, None], u)[:, 0] for x, u in zip(self.batches, fields, strict=True))

    def _repeat_medoid(self, fields: Sequence[Tensor]) -> list[Tensor]:
        batch_index, index = divmod(self._medoid_index, self.batch_size)
        return [warp_on_grid(self.batches[batch_index][index], fields[batch_index][index])] * len(self.frames)

    def _synthesize_references(self, fields: Iterable[Tensor]) -> Iterator[Tensor]:
        for batch in synthesize_references(self._warp_batches(fields), self.lattice, self.solver.device):
            yield from batch.cpu()

    def _make_pair(self, reference: Tensor, frame: Tensor) -> Pair:
        return read_pair(TensorImage(reference, self.grid), TensorImage(frame, self.grid), None, None)

    def _fit_translations(self, references: Iterable[Tensor]) -> Spool[Result]:
        pairs = map(self._make_pair, references, chain.from_iterable(self.batches))
        return Spool(self.solver.register_pairs(pairs, _TRANSLATION))

    def _center_shifts(self, results: Iterable[Result]) -> Tensor:
        """Return `(frames, D)`: the translations of `results` in voxels, from the group's position."""
        origin = self.frames[0].new_zeros(1, len(self.grid.shape), 1)
        shifts = torch.cat([result.transform.map_points(origin)[..., 0] for result in results])
        shifts -= shifts.median(0).values
        shifts[(shifts * shifts.new_tensor(self.lattice.spacing)).norm(dim=1) > MAX_SHIFT_MM] = 0
        return shifts - (shifts.mean(0) if self.reference_frame is None else shifts[self.reference_frame])

    def _expand_shifts(self, shifts: Tensor) -> Spool[Tensor]:
        fields = shifts.view(*shifts.shape, *[1] * shifts.shape[1]).expand(-1, -1, *self.grid.shape)
        return Spool(batch.contiguous() for batch in fields.split(self.batch_size))

    def _make_settings(self, settings: Round, smoothness: float | None) -> Settings:
        scale = self.length_scale
        length = settings.stiffness * (SMOOTHNESS_MM if smoothness is None else smoothness / scale)
        patch_count = math.prod(extent / length for extent in self.lattice.lengths)
        return Settings(
            alignment="none",
            refit="never",
            loss=settings.loss,
            window=scale * LOSS_WINDOW_MM,
            smoothness=scale * length,
            wavelength=scale * 2 * length,
            rotation=1.0,
            rate=settings.step / length * math.sqrt(patch_count),
            levels=tuple(
                Level(scale * length / 2, ITERATIONS_PER_LEVEL, 1, scale * x) for x in settings.details
            ),
        )

    def _fit_deformations(
        self, references: Iterable[Tensor], fields: Iterable[Tensor], settings: Settings
    ) -> Spool[Result]:
        """Fit each frame after the mean of its field, since a deformation cannot move the image's border.

        That shift is rounded to whole voxels, so it neither blurs the frame nor can make a field fold.
        """
        shifts = torch.cat([batch.flatten(2).mean(2).round() for batch in fields])
        nodes = make_grid_points(self.grid.shape, shifts.device)
        offsets = shifts.view(*shifts.shape, *[1] * shifts.shape[1])

        def shift_image(image: Tensor, offset: Tensor) -> Tensor:
            return warp_on_grid(image, offset.expand_as(nodes).contiguous())

        def make_pair(reference: Tensor, frame: Tensor, offset: Tensor) -> Pair:
            pair = self._make_pair(reference, shift_image(frame, offset))
            return replace(pair, mask=is_inside(nodes + offset, self.grid.shape))

        def add_shift(result: Result, offset: Tensor) -> Result:
            inverse = shift_image(result.inverse, -offset) - offset
            return replace(
                result, transform=DisplacementTransform((result.forward + offset)[None], inverse[None])
            )

        pairs = map(make_pair, references, chain.from_iterable(self.batches), offsets)
        return Spool(map(add_shift, self.solver.register_pairs(pairs, settings), offsets))

    def _center_fields(self, results: Sequence[Result]) -> Spool[Tensor]:
        """Return the forward displacements of `results`, from the group's position."""
        if self.reference_frame is None:
            mean = reduce(torch.add, (result.forward for result in results)) / len(results)
            offset = invert_displacement(mean)
        else:
            offset = results[self.reference_frame].inverse
        return Spool(self._stack_batches(offset + warp_on_grid(result.forward, offset) for result in results))

    def _is_deformation_supported(
        self, translations: Sequence[Tensor], deformations: Sequence[Tensor]
    ) -> bool:
        nodes = make_grid_points(self.grid.shape, torch.device("cpu"))
        has_data = torch.ones_like(nodes[0], dtype=torch.bool)
        for field in chain.from_iterable(translations):
            has_data &= is_inside(nodes + field, self.grid.shape)
        translated, deformed = map(self._warp_batches, (translations, deformations))
        return is_deformation_supported(translated, deformed, has_data, self.lattice, self.solver.device)

    def _finish_results(self, results: Sequence[Result]) -> Iterator[Result]:
        """Give each result its original frame, and that frame's loss and similarity before any shift."""
        settings = replace(results[0].settings, alignment="none", deformable=False)
        references = (result.pair.fixed.data for result in results if result.pair is not None)
        pairs = map(self._make_pair, references, chain.from_iterable(self.batches))
        identities = replace(self.solver, report_pair=lambda: None).register_pairs(pairs, settings)
        for index, (result, frame, unaligned) in enumerate(
            zip(results, self.frames, identities, strict=True)
        ):
            pair = unaligned.pair
            assert pair is not None
            assert result.similarity_after is not None
            yield replace(
                unaligned if index == self.reference_frame else result,
                settings=result.settings,
                alignment="none",
                loss_before=unaligned.loss_before,
                similarity_before=unaligned.similarity_before,
                flags=("poor_match",) * (result.similarity_after < MIN_SIMILARITY),
                non_finite_voxels=int((~frame.isfinite()).sum()),
                pair=replace(pair, moving=TensorImage(frame, self.grid), moving_on_fixed_grid=frame),
            )


def _fill_non_finite(frame: Tensor) -> Tensor:
    is_finite = frame.isfinite()
    if is_finite.all():
        return frame
    return frame.where(is_finite, frame[is_finite].min() if is_finite.any() else 0)
