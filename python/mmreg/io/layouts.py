"""The file names of each type of result directory."""

from collections.abc import Iterable
from dataclasses import dataclass

from mmreg.core.errors import InputError

PAIR_RECORD = "result.json"
OVERVIEW_FIGURE = "overview.png"
FIELD_NAMES = "forward", "inverse"
# A result with an affine map also stores its two parts, since `inverse` covers only the fixed grid.
AFFINE_FILE = "affine.mat"
DEFORMATION_NAMES = "forward_deformation", "inverse_deformation"
MAX_FRAMES = 200  # of a cine
SURFACE_COLLECTION = "surfaces.pvd"
SURFACE_NAMES = "endocardium", "epicardium", "right_ventricle"
MAX_GROUP_SIZE = 1000  # frames of a series, or images of a template
PROFILE_FIGURE = "profiles.png"


@dataclass(frozen=True)
class Layout:
    """The files that one type of result directory can contain.

    Attributes:
        record_name: The name of the JSON file that lists the other files, and marks the result as finished.
        outputs: The file names of each output that a user can select. A .nii is a .nii.gz if compressed.
    """

    record_name: str
    outputs: dict[str, tuple[str, ...]]

    @property
    def file_names(self) -> list[str]:
        """Every possible file name, compressed or not."""
        file_names = [name for names in self.outputs.values() for name in names]
        compressed_names = [name + ".gz" for name in file_names if name.endswith(".nii")]
        return [self.record_name, *file_names, *compressed_names]

    def list_output_files(self, outputs: Iterable[str]) -> list[str]:
        """Return the names of the record and of the files of `outputs`, compressed."""
        file_names = [name for output in outputs for name in self.outputs[output]]
        return [self.record_name, *(name + ".gz" if name.endswith(".nii") else name for name in file_names)]

    def select_outputs(self, outputs: Iterable[str] | None) -> set[str]:
        """Validate the names of outputs, and return them as a set.

        Args:
            outputs: One name, several, or None for all.

        Raises:
            InputError: A name is not an output of this layout.
        """
        if outputs is None:
            return set(self.outputs)
        selected_outputs = {outputs} if isinstance(outputs, str) else set(outputs)
        if unknown_outputs := selected_outputs - self.outputs.keys():
            raise InputError(f"outputs must be among {', '.join(self.outputs)}, not {min(unknown_outputs)!r}")
        return selected_outputs


PAIR_LAYOUT = Layout(
    record_name=PAIR_RECORD,
    outputs={
        "fields": (*(f"{name}.nii" for name in FIELD_NAMES + DEFORMATION_NAMES), AFFINE_FILE),
        "warped": ("warped.nii",),
        "jacobian": ("jacobian.nii",),
        "labels": ("labels.nii",),
        "picture": (OVERVIEW_FIGURE,),
    },
)

CINE_LAYOUT = Layout(
    record_name="summary.json",
    outputs={
        "cine": ("cine.nii",),
        "labels": ("labels.nii",),
        "fields": tuple(f"{name}_{frame:03d}.nii" for name in FIELD_NAMES for frame in range(MAX_FRAMES)),
        "tables": ("volumes.csv", "strain.csv", "long_axis.csv"),
        "surfaces": (
            SURFACE_COLLECTION,
            *(f"{name}_{frame:03d}.vtu" for name in SURFACE_NAMES for frame in range(MAX_FRAMES)),
        ),
        "report": ("report.html",),
    },
)


def add_index(name: str, index: int) -> str:
    """Return the name of a file of one frame or image of a group, such as forward_003.nii."""
    stem, dot, suffix = name.partition(".")
    return f"{stem}_{index:03d}{dot}{suffix}"


def _list_indexed_names(*names: str) -> tuple[str, ...]:
    return tuple(add_index(name, index) for name in names for index in range(MAX_GROUP_SIZE))


SERIES_LAYOUT = Layout(
    record_name="correction.json",
    outputs={
        "corrected": ("corrected.nii",),
        "fields": _list_indexed_names(*(f"{name}.nii" for name in FIELD_NAMES)),
        "picture": (PROFILE_FIGURE,),
    },
)

TEMPLATE_LAYOUT = Layout(
    record_name="template.json",
    outputs={
        "template": ("template.nii",),
        "fields": _list_indexed_names(*PAIR_LAYOUT.outputs["fields"]),
        "warped": _list_indexed_names("warped.nii"),
    },
)
