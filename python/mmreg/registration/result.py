"""The result of a registration: its deformation and its statistics."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mmkernels
from mmreg.config.resolved import ThickSliceConfig
from mmreg.config.settings import Schedule, Settings, TransformType
from mmreg.core.interpolation import (
    is_inside,
    make_grid_points,
    warp_on_grid,
)
from mmreg.core.slices import find_stack_axis, split_field
from mmreg.core.transforms import split_affine
from mmreg.io.layouts import PAIR_LAYOUT
from mmreg.io.readers import read_cine
from mmreg.io.sources import Source, read_source
from mmreg.registration.deformation import Deformation
from mmreg.registration.inputs import Pair
from mmreg.registration.quality import describe_flags
from mmreg.registration.result_directory import ResultContents, read_result, write_result
from mmreg.solver.fold_repair import Repair


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Deformation):
    """A deformation between a fixed and a moving image, as `register` and `load` return it.

    Attributes:
        transform: The map from points of the fixed image to their matches in the moving one, in voxels of
            the fixed grid, with a batch size of 1.
        fixed_grid: The shape, spacing and world position of the fixed image.
        moving_grid: Those of the moving image.
        settings: The settings used, with every default filled in.
        alignment: The type of map that the global stage fitted: "none", "translation", "rigid" or "affine".
        schedules: The schedule that gave the deformation: "cardiac" for that of `settings`, "scale-free", or
            "none" where no deformation was fitted or kept. It has one entry, or with `slices=True` one for
            each slice. It is empty in a result that version 0.1.0 stored.
        thick_slices: The parameters with which a stack of thick slices was fitted in 3D, or None for any
            other registration.
        has_penalty: Whether a `penalty` was added to the loss.
        loss_before: The loss of the unregistered pair, with any penalty. With `slices=True`, the mean over
            the slices.
        loss_after: The same loss under `transform`.
        similarity_before: How well the unregistered images match: their local correlation, from 0 for none
            to 1 for equal images, whatever the loss. It is None in a result that version 0.1.0 stored.
        similarity_after: The same under `transform`.
        contrast_evidence: The evidence on which `loss=None` chose `settings.loss`: above 0, a loss for
            different contrasts was tried too. It is None if the loss was not chosen.
        flags: The names of the failed quality checks, among "poor_match" and "no_improvement".
        repairs: What was done to remove folds, or None where there were none. It has one entry, or with
            `slices=True` one for each slice.
        non_finite_voxels: The number of NaN and infinite voxels in the two images, which the loss ignored.
        seconds: The duration of the fit, divided by the number of pairs that were fitted together.
        device: The device on which the fit ran.
        pair: The input images, which `save` uses. It is None for a loaded result.
        warped_path: The stored warped image of a loaded result, against which labels with a blank header are
            checked.
    """

    settings: Settings
    alignment: TransformType = "none"
    schedules: tuple[Schedule, ...] = ()
    thick_slices: ThickSliceConfig | None = None
    has_penalty: bool = False
    loss_before: float
    loss_after: float
    similarity_before: float | None = None
    similarity_after: float | None = None
    contrast_evidence: float | None = None
    flags: tuple[str, ...] = ()
    repairs: tuple[Repair | None, ...]
    non_finite_voxels: int
    seconds: float
    device: str
    pair: Pair | None = field(default=None, repr=False)
    warped_path: Path | None = field(default=None, repr=False)

    @property
    def repair(self) -> Repair | None:
        """The entry of `repairs` with the smallest scale, then the widest blur, or None if nothing folded."""
        applied_repairs = [repair for repair in self.repairs if repair is not None]
        return max(applied_repairs, key=lambda repair: (-repair.scale, repair.blur_mm), default=None)

    def jacobian_determinant(self, *, inverse: bool = False) -> Tensor:
        """Compute the local volume in the moving image divided by that in the fixed one.

        Args:
            inverse: Compute the determinant of `inverse`, not of `forward`.

        Returns:
            A tensor of the fixed grid's shape. In 2D and with `slices=True` it is a ratio of areas.
        """
        displacement = self._get_displacement(inverse=inverse)
        stack_axis = find_stack_axis(self.fixed_grid, self.settings.slices)
        if stack_axis is None:
            return mmkernels.jacobian_determinant(displacement[None]).reshape(self.fixed_grid.shape)
        slices = split_field(displacement, stack_axis)
        return mmkernels.jacobian_determinant(slices).reshape(slices[:, 0].shape).movedim(0, stack_axis)

    def inverse_consistency(self) -> Tensor:
        """Compute how far each voxel is from its start after `forward` and then `inverse`.

        Returns:
            Millimetres, as a tensor of the fixed grid's shape. It is NaN where the deformation leaves the
                grid, as through the end of a stack, because its inverse has no value there.
        """
        deformation, _ = split_affine(self.transform)  # the affine map cancels exactly
        forward, inverse = (deformation.compute_displacement(inverse=x)[0] for x in (False, True))
        points = make_grid_points(self.fixed_grid.shape, forward.device) + forward
        residual = (forward + warp_on_grid(inverse, forward)).movedim(0, -1)
        distance = (residual * residual.new_tensor(self.fixed_grid.spacing)).norm(dim=-1)
        return distance.where(is_inside(points, self.fixed_grid.shape, margin=1e-3), torch.nan)

    def describe_flags(self) -> str:
        """Return what `flags` mean for this result and what to check, or an empty string without any."""
        return describe_flags(self.flags, self.similarity_before, self.similarity_after)

    def summary(self) -> dict[str, Any]:
        """Return the record that `save` writes to result.json.

        Returns:
            The attributes other than the images and `transform` as plain Python values, the range of
                `jacobian_determinant`, and the mean and maximum of `inverse_consistency`.
        """
        jacobian = self.jacobian_determinant()
        distances = self.inverse_consistency()
        distances = distances[~distances.isnan()]
        return {
            "settings": asdict(self.settings),
            "alignment": self.alignment,
            "affine": self.affine.tolist(),
            "schedules": list(self.schedules),
            "thick_slices": None if self.thick_slices is None else asdict(self.thick_slices),
            "has_penalty": self.has_penalty,
            "loss_before": self.loss_before,
            "loss_after": self.loss_after,
            "similarity_before": self.similarity_before,
            "similarity_after": self.similarity_after,
            "contrast_evidence": self.contrast_evidence,
            "flags": list(self.flags),
            "jacobian_min": jacobian.min().item(),
            "jacobian_max": jacobian.max().item(),
            "inverse_consistency_mean_mm": distances.mean().item(),
            "inverse_consistency_max_mm": distances.max().item(),
            "repairs": [
                {"slice": index if self.settings.slices else None, **asdict(repair)}
                for index, repair in enumerate(self.repairs)
                if repair is not None
            ],
            "non_finite_voxels": self.non_finite_voxels,
            "seconds": self.seconds,
            "device": self.device,
            "fixed_grid": asdict(self.fixed_grid),
            "moving_grid": asdict(self.moving_grid),
        }

    def save(
        self,
        folder: str | os.PathLike,
        *,
        labels: Source | None = None,
        outputs: Iterable[str] | None = None,
        picture: bool = True,
        compress: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Write a result directory atomically. `transform` is stored as the fields `forward` and `inverse`.

        With a global alignment, its affine map and its deformation are also stored separately. A loaded
        result has no images, so it writes neither the warped image nor the overview figure.

        Args:
            folder: The output directory, which is created if necessary.
            labels: Labels of the moving image, as for `warp_labels`, to be warped and saved.
            outputs: Which of "fields", "warped", "jacobian", "labels" and "picture" to write besides
                result.json. The default is all. `load` needs "fields".
            picture: False omits the overview figure, whatever `outputs` is.
            compress: False writes .nii instead of .nii.gz.
            overwrite: Whether to replace the files of an earlier result in `folder`.

        Raises:
            InputError: `outputs` has an unknown name, or `labels` is invalid.
            OSError: `folder` cannot be written, or holds a result file and `overwrite` is False.
        """
        selected_outputs = PAIR_LAYOUT.select_outputs(outputs)
        if not picture:
            selected_outputs.discard("picture")
        warped_labels = None
        if labels is not None and "labels" in selected_outputs:
            warped_labels = self.warp_labels(read_source(labels, "labels", labels=True)).numpy(force=True)
        warped = None
        if self.pair is not None and selected_outputs & {"warped", "picture"}:
            warped = self.warp(self.pair.moving).numpy(force=True)
        warped_channels = None
        if self.pair and self.pair.guides and self.pair.guides.channels and "warped" in selected_outputs:
            warped_channels = self.warp(self.pair.guides.channels[1]).numpy(force=True)
        contents = ResultContents(
            record=self.summary(),
            grid=self.fixed_grid,
            transform=self.transform,
            jacobian=self.jacobian_determinant().numpy(force=True),
            labels=warped_labels,
            warped=warped,
            warped_channels=warped_channels,
            pair=self.pair,
        )
        write_result(folder, contents, selected_outputs, compress=compress, overwrite=overwrite)

    def _get_image(self, *, is_fixed: bool) -> Tensor | None:
        if self.pair is not None:
            return (self.pair.fixed if is_fixed else self.pair.moving).data
        if self.warped_path is None or not self.warped_path.is_file():
            return None
        channels = torch.from_numpy(read_cine(self.warped_path).data)
        warped = channels.reshape(-1, *self.fixed_grid.shape).squeeze(0)
        return warped if is_fixed else self.warp(warped, inverse=True)


def load_result(directory: str | os.PathLike) -> Result:
    """Read the result directory of a pair, as `load` describes."""
    return Result(**read_result(directory))
