"""Parses the headers of classic and enhanced DICOM files into planes, one for each 2D image."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom

from mmreg.core.errors import InputError
from mmreg.io.dicom.attributes import FrameAttributes, PrivateTag
from mmreg.io.dicom.sequences import PulseSequence, parse_pulse_sequence

# Values of ImageType, FrameType and ComplexImageComponent.
REAL_TYPES = {"R", "REAL", "CR"}  # CR is Philips's phase-corrected real image
PHASE_TYPES = {"P", "PHASE"}
OTHER_NON_MAGNITUDE_TYPES = {"PHASE MAP", "I", "IMAGINARY", "VELOCITY", "VELOCITY MAP"}
GE_COMPONENT_TAG = PrivateTag(0x0043, 0x2F, "GEMS_PARM_01")
GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
MAX_FRAMES_PER_FILE = 2**15
MAX_POSITION_TOLERANCE_MM = 0.25


class FrameKey(NamedTuple):
    """Sorts the frames of a slice. A value that the header lacks is 0 or empty, so the next one decides."""

    trigger_time: float  # milliseconds after the R wave
    phase_percentage: float
    temporal_position: int
    acquisition_datetime: str
    acquisition_number: int
    instance_number: int
    index_in_file: int


@dataclass(frozen=True, eq=False)
class Plane:
    """The header of one greyscale image. Positions and vectors are in LPS millimetres.

    Attributes:
        path: Its file.
        instance_uid: The SOP instance UID, which copies of a file have in common, or else the path.
        instance_number: The instance number, if any.
        study_key: The patient ID and the study UID. It must not be logged or written.
        series_uid: The series UID.
        series_number: The series number, or 0.
        series_datetime: The date and time of the series, as sortable text.
        description: The series description. It never selects a stack.
        sequence: Its pulse sequence.
        inversion_time: Milliseconds, or 0 if the header has none.
        vendor_types: The values of ImageType after the first two.
        is_derived: Whether the image was computed from other images.
        is_magnitude: False for the signed image of phase-sensitive inversion recovery.
        is_mosaic: Whether it is a Siemens mosaic, which tiles several slices.
        frame_key: Its order among the frames of its slice.
        echo_number: The echo number, as text.
        declared_frame_count: The number of frames per heartbeat according to the header, or 0.
        declared_heartbeat: The R-R interval in milliseconds according to the header, or 0.
        shape: The number of rows and columns.
        origin: `(3,)`, the position of the first pixel.
        steps: `(2, 3)`, the vectors from one row to the next and from one column to the next.
        thickness: The slice thickness, if any.
        rescale_slope: The factor from stored values to intensities.
        rescale_intercept: The offset that is added after that factor.
    """

    path: Path
    instance_uid: str
    instance_number: int | None
    study_key: tuple[str, str]
    series_uid: str
    series_number: int
    series_datetime: str
    description: str
    sequence: PulseSequence
    inversion_time: float
    vendor_types: tuple[str, ...]
    is_derived: bool
    is_magnitude: bool
    is_mosaic: bool
    frame_key: FrameKey
    echo_number: str
    declared_frame_count: int
    declared_heartbeat: float
    shape: tuple[int, int]
    origin: np.ndarray
    steps: np.ndarray
    thickness: float | None
    rescale_slope: float
    rescale_intercept: float

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit normal, `(3,)`."""
        normal = np.cross(self.steps[1], self.steps[0])
        return normal / np.linalg.norm(normal)

    @property
    def spacing(self) -> np.ndarray:
        """The distance between rows and between columns, `(2,)`."""
        return np.linalg.norm(self.steps, axis=1)

    @property
    def center(self) -> np.ndarray:
        """The position of the centre of the image, `(3,)`."""
        return self.origin + np.divide(self.shape, 2) @ self.steps

    @cached_property
    def position_tolerance(self) -> float:
        """The distance along the normal, in millimetres, within which another is at the same position."""
        return min(MAX_POSITION_TOLERANCE_MM, float(self.thickness or self.spacing.min()) / 4)

    def compute_tilt(self, normal: np.ndarray) -> float:
        """Return the angle in degrees to the planes with the unit `normal`."""
        return float(np.degrees(np.arccos(min(abs(self.normal @ normal), 1))))


def parse_planes(path: Path, dataset: pydicom.Dataset) -> list[Plane]:
    """Return a plane for each usable frame of one file, or none if it is another type of object.

    Raises:
        InputError: It is an image with an incomplete header.
    """
    sop_class = pydicom.uid.UID(
        dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or ""
    )
    is_mr_image = "MR Image Storage" in sop_class.name
    if "Rows" not in dataset or not dataset.get("PhotometricInterpretation"):
        if is_mr_image or not (dataset and sop_class):
            raise InputError("its header is incomplete")
        return []
    if not dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        return []
    if dataset.get("Modality") in ("SEG", "RTDOSE"):
        return []
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count > MAX_FRAMES_PER_FILE:
        raise InputError(f"it declares {frame_count:,} frames")
    planes = []
    for index in range(frame_count):
        attributes = FrameAttributes(dataset, index)
        # The values are ORIGINAL or DERIVED, PRIMARY or SECONDARY, and then the vendor's.
        image_type = attributes.get_codes("FrameType", "ImageType")
        components = {*image_type[2:], *_get_components(attributes)}
        is_magnitude = not components & (REAL_TYPES | PHASE_TYPES | OTHER_NON_MAGNITUDE_TYPES)
        if not is_magnitude and not _is_phase_sensitive(attributes, components):
            continue
        if geometry := _parse_geometry(attributes):
            planes.append(_parse_plane(path, index, attributes, image_type, is_magnitude, *geometry))
        elif is_mr_image and not {"DERIVED", "SECONDARY"} & {*image_type}:
            raise InputError("it has no valid position, orientation or pixel size")
    return planes


def _get_components(attributes: FrameAttributes) -> list[str]:
    """Return the complex component from the standard attribute, and from GE's private element."""
    value = attributes.get_private(GE_COMPONENT_TAG)
    ge_code = int.from_bytes(value, "little") if isinstance(value, bytes) else int(value or 0)
    return [*attributes.get_codes("ComplexImageComponent"), GE_COMPONENTS.get(ge_code, "")]


def _is_phase_sensitive(attributes: FrameAttributes, components: set[str]) -> bool:
    """Return whether an image is signed anatomy. Siemens labels it as phase, and other vendors as real."""
    if components & OTHER_NON_MAGNITUDE_TYPES:
        return False
    names = [
        attributes.get_value(keyword) for keyword in ("SequenceName", "ProtocolName", "SeriesDescription")
    ]
    return bool(
        components & {*REAL_TYPES, "PSIR"}
        or any("PSIR" in str(name).upper() for name in names)
        or "IR" in attributes.get_codes("ScanningSequence")
        or attributes.get_value("InversionRecovery") == "YES"
        or attributes.get_number("InversionTime") > 0
    )


def _parse_plane(
    path: Path,
    index_in_file: int,
    attributes: FrameAttributes,
    image_type: list[str],
    is_magnitude: bool,
    origin: np.ndarray,
    steps: np.ndarray,
) -> Plane:
    get_value = attributes.get_value
    instance_number = get_value("InstanceNumber")
    return Plane(
        path=path,
        instance_uid=str(get_value("SOPInstanceUID", default=path)),
        instance_number=None if instance_number is None else int(instance_number),
        study_key=(str(get_value("PatientID")), str(get_value("StudyInstanceUID"))),
        series_uid=str(get_value("SeriesInstanceUID")),
        series_number=int(get_value("SeriesNumber", default=0)),
        series_datetime=f"{get_value('SeriesDate', default='')} {get_value('SeriesTime', default='')}",
        description=str(get_value("SeriesDescription", default="")),
        sequence=parse_pulse_sequence(attributes),
        inversion_time=attributes.get_number("InversionTime", "InversionTimes"),
        vendor_types=tuple(image_type[2:]),
        is_derived=image_type[:1] == ["DERIVED"],
        is_magnitude=is_magnitude,
        is_mosaic="MOSAIC" in image_type,
        frame_key=FrameKey(
            trigger_time=float(get_value("TriggerTime", "NominalCardiacTriggerDelayTime", default=0)),
            phase_percentage=attributes.get_number("NominalPercentageOfCardiacPhase"),
            temporal_position=int(
                get_value("TemporalPositionIndex", "TemporalPositionIdentifier", default=0)
            ),
            acquisition_datetime=_parse_acquisition_datetime(attributes),
            acquisition_number=int(get_value("AcquisitionNumber", default=0)),
            instance_number=int(instance_number or 0),
            index_in_file=index_in_file,
        ),
        echo_number=str(get_value("EchoNumbers", "EffectiveEchoTime")),
        declared_frame_count=int(get_value("CardiacNumberOfImages", default=0)),
        declared_heartbeat=_parse_heartbeat(attributes),
        shape=(int(get_value("Rows")), int(get_value("Columns"))),
        origin=origin,
        steps=steps,
        thickness=float(get_value("SliceThickness", default=0)) or None,
        rescale_slope=float(get_value("RescaleSlope", default=1)),
        rescale_intercept=float(get_value("RescaleIntercept", default=0)),
    )


def _parse_acquisition_datetime(attributes: FrameAttributes) -> str:
    """Return the time of the frame's acquisition, or else of the image's creation, as sortable text."""
    get_value = attributes.get_value
    if datetime := get_value("FrameReferenceDateTime", "FrameAcquisitionDateTime"):
        return str(datetime)
    if time := get_value("AcquisitionTime"):
        return f"{get_value('AcquisitionDate', default='')}{time}"
    if datetime := get_value("AcquisitionDateTime"):
        return str(datetime)
    return f"{get_value('ContentDate', default='')}{get_value('ContentTime', default='')}"


def _parse_heartbeat(attributes: FrameAttributes) -> float:
    if interval := attributes.get_number("RRIntervalTimeNominal", "NominalInterval"):
        return interval
    heart_rate = attributes.get_number("HeartRate")
    return 60_000 / heart_rate if heart_rate else 0.0


def _parse_geometry(attributes: FrameAttributes) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `Plane.origin` and `Plane.steps`, or None if they are missing or degenerate."""
    position = attributes.get_value("ImagePositionPatient")
    orientation = attributes.get_value("ImageOrientationPatient")
    spacing = attributes.get_value("PixelSpacing")
    if position is None or orientation is None or spacing is None:
        return None
    origin = np.array(position, dtype=float)
    # The orientation lists the direction along a row first, but the spacing the distance between rows.
    directions = np.array(orientation, dtype=float).reshape(2, 3)[::-1]
    steps = directions * np.array(spacing, dtype=float).reshape(2, 1)
    if np.isfinite(origin).all() and np.linalg.norm(np.cross(*steps)) > 0:
        return origin.reshape(3), steps
    return None
