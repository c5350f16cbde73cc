"""Identifies the pulse sequence of an image, to distinguish a cine from tagging or flow at its position."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from mmreg.io.dicom.attributes import FrameAttributes, PrivateTag

VENDOR_NAME_TAGS = (
    PrivateTag(0x0019, 0x9C, "GEMS_ACQU_01"),
    PrivateTag(0x2001, 0x20, "Philips Imaging DD 001"),
)
IGNORED_VARIANTS = {"NONE", "OSP"}  # phase oversampling may be enabled for single slices
MIN_BALANCED_FLIP_ANGLE = 28  # degrees; spoiled gradient echo uses 10 to 25
BALANCED_NAME_PATTERN = re.compile(r"tfi|trufi|fiesta|ssfp|^b-?[tf]fe")
ENCODING_NAME_PATTERN = re.compile(r"tag|spamm|dense|flow|pc|_v\d")
ENCODING_CODE_PATTERN = re.compile(r"TAG|PCA|VASCPC|FLOW_ENCODED")


class Tolerance(NamedTuple):
    """The largest ratios between the parameters of matching pulse sequences."""

    repetition_time: float
    flip_angle: float  # a scanner lowers the angle to limit the absorbed power


STACK_TOLERANCE = Tolerance(repetition_time=1.25, flip_angle=1.4)  # between slices at different positions
REPEAT_TOLERANCE = Tolerance(repetition_time=1.1, flip_angle=1.2)  # between a stack and a repeated slice


@dataclass(frozen=True)
class PulseSequence:
    """What a header says about the contrast of an image.

    Attributes:
        name: The standard or the vendor's private name, in lower case. The standard one lacks its digits and
            underscores, which vary within a stack.
        codes: The values of ScanningSequence and SequenceVariant.
        repetition_time: Milliseconds, or 0 if it is unknown or the header has a SequenceName. Siemens, which
            writes that name, stores the duration of a frame here, and that varies within a stack.
        flip_angle: Degrees, or 0 if it is unknown.
        encodes_motion: Whether the header declares tagging or phase contrast.
    """

    name: str
    codes: frozenset[str]
    repetition_time: float
    flip_angle: float
    encodes_motion: bool

    @property
    def is_balanced(self) -> bool:
        """Whether it is named as balanced steady-state free precession, the usual sequence of a cine."""
        return BALANCED_NAME_PATTERN.search(self.name) is not None

    @property
    def is_spoiled(self) -> bool:
        """Whether it is a spoiled gradient echo, as tagging and flow are."""
        return not self.is_balanced and ("SP" in self.codes or 0 < self.flip_angle < MIN_BALANCED_FLIP_ANGLE)

    def is_compatible_with(self, other: "PulseSequence", tolerance: Tolerance = STACK_TOLERANCE) -> bool:
        """Return whether slices of both sequences can belong to one stack."""
        return (
            (self.name, self.codes, self.encodes_motion) == (other.name, other.codes, other.encodes_motion)
            and compute_ratio(self.repetition_time, other.repetition_time) <= tolerance.repetition_time
            and compute_ratio(self.flip_angle, other.flip_angle) <= tolerance.flip_angle
        )


def parse_pulse_sequence(attributes: FrameAttributes) -> PulseSequence:
    """Return the pulse sequence of one frame."""
    get_value = attributes.get_value
    standard_name = get_value("SequenceName")
    public_name = str(standard_name or get_value("PulseSequenceName", default="")).lower()
    name = public_name or _get_vendor_name(attributes).lower()
    codes = {*attributes.get_codes("ScanningSequence"), *attributes.get_codes("SequenceVariant")}
    options = [*attributes.get_codes("ScanOptions"), *attributes.get_codes("FrameType", "ImageType")]
    return PulseSequence(
        name=re.sub(r"[\d_]", "", name) if public_name else name,
        codes=frozenset(codes - IGNORED_VARIANTS),
        repetition_time=0 if standard_name else attributes.get_number("RepetitionTime"),
        flip_angle=attributes.get_number("FlipAngle"),
        encodes_motion=bool(
            get_value("Tagging", default="NONE") != "NONE"
            or get_value("PhaseContrast") == "YES"
            or ENCODING_NAME_PATTERN.search(name)
            or ENCODING_CODE_PATTERN.search(" ".join(options))
        ),
    )


def compute_ratio(first: float, second: float) -> float:
    """Return the larger value divided by the smaller, or 1 if either is 0, which means unknown."""
    return max(first / second, second / first) if first > 0 and second > 0 else 1.0


def _get_vendor_name(attributes: FrameAttributes) -> str:
    for tag in VENDOR_NAME_TAGS:
        if value := attributes.get_private(tag):
            return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip(" \0")
    return ""
