"""Parsing of classic and enhanced DICOM headers into per-slice attributes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import compute_digest
from cvunet.io.dicom.privacy import Identifiers, disable_validation

MAX_CACHED_HEADERS = 16_384
_SCAN_CLASSES = {
    *(uid.MRImageStorage, uid.EnhancedMRImageStorage),
    *(uid.CTImageStorage, uid.EnhancedCTImageStorage),
}
# Image type values for projections in the standard and from Siemens, GE and Philips.
_PROJECTION_TYPES = {
    *("LOCALIZER", "PROJECTION IMAGE", "PROJECTION", "PJN", "COLLAPSE", "SCREEN SAVE"),
    *("MIP", "MINIP", "MAX_IP", "MIN_IP", "MIP_SAG", "MIP_COR", "MIP_TRA", "CSA MIP", "VRT"),
    *("VOLUME_RENDER", "SURFACE_RENDER"),
}
_NON_MAGNITUDE_TYPES = {"P", "PHASE", "PHASE MAP", "VELOCITY MAP", "R", "REAL", "I", "IMAGINARY"}
_GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_GEOMETRY_ATTRIBUTES = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
}


class HeaderError(CVUNetError):
    """An error in one file. The caller prefixes the message with a description of the file."""


@dataclass(frozen=True, eq=False, repr=False)
class Header:
    """The attributes of one image file. `exclusion_reason` explains why frames were excluded.

    `stated_image_count` is the number of images in the series, and `stated_file_count` the number
    of files in the concatenation. Both are 0 if unknown.
    """

    path: Path
    identifiers: Identifiers
    patient_digest: str
    study_uid: str
    series_uid: str
    class_uid: str
    instance_uid: str
    series_number: str
    instance_number: int | None
    description: str
    acquisition_type: str
    is_monochrome: bool
    frame_count: int
    stated_image_count: int
    stated_file_count: int
    frames: tuple["Frame", ...] = ()
    exclusion_reason: str = ""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Frame:
    """The attributes of one slice.

    `index` is None in a classic file. `steps_mm` has the vectors to the next row and to the next
    column. `rescale` is the slope and the intercept.
    """

    header: Header
    index: int | None
    modality: str
    image_type: frozenset[str]
    slab_key: tuple[str, str]
    echo_time: str
    shape: tuple[int, int]
    position_mm: np.ndarray
    steps_mm: np.ndarray
    stated_step_mm: float
    thickness_mm: float
    rescale: tuple[float, float]

    @property
    def name(self) -> str:
        """An identifier for messages. It omits the path, which may identify the patient."""
        if (number := self.header.instance_number) is None:
            return f"the slice at {self.position_mm.round(1).tolist()} mm"
        return f"instance {number}" + ("" if self.index is None else f" frame {self.index + 1}")

    @property
    def is_projection(self) -> bool:
        return bool(self.image_type & _PROJECTION_TYPES)

    @property
    def is_magnitude(self) -> bool:
        return self.modality != "MR" or not self.image_type & _NON_MAGNITUDE_TYPES


@dataclass(frozen=True)
class FrameAttributes:
    """Attribute lookup in a frame's functional groups, then the shared groups, then `dataset`."""

    groups: list[pydicom.Dataset]
    dataset: pydicom.Dataset

    def get_value(self, sequence: str, keyword: str) -> Any:
        """Return the attribute `keyword` of the functional group `sequence`, or None."""
        items = [item for group in self.groups for item in group.get(sequence) or ()]
        return next((item.get(keyword) for item in [*items, self.dataset] if keyword in item), None)

    def get_measure_mm(self, keyword: str) -> float:
        """Return the pixel measure `keyword`, or 0 if it is absent or malformed."""
        return abs(_parse_number(self.get_value("PixelMeasuresSequence", keyword)) or 0)

    def get_position_mm(self) -> np.ndarray:
        position = self.get_value("PlanePositionSequence", "ImagePositionPatient")
        return np.array(position, float).reshape(3)

    def get_pixel_steps_mm(self) -> np.ndarray:
        """Return the vectors to the next row and to the next column."""
        cosines = self.get_value("PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = self.get_value("PixelMeasuresSequence", "PixelSpacing")
        return np.array(cosines, float).reshape(2, 3)[::-1] * np.array(spacing, float).reshape(2, 1)

    def get_image_type(self) -> frozenset[str]:
        """Return the values of all attributes that classify the frame."""
        sequence = f"{'CT' if self.dataset.get('Modality') == 'CT' else 'MR'}ImageFrameTypeSequence"
        types = self.get_value(sequence, "FrameType") or self.dataset.get("ImageType") or ()
        values = [
            *([types] if isinstance(types, str) else types),
            self.get_value(sequence, "VolumeBasedCalculationTechnique"),
            self.get_value(sequence, "ComplexImageComponent"),
            _GE_COMPONENTS.get(_get_private_integer(self.dataset, 0x43, "GEMS_PARM_01", 0x2F)),
        ]
        return frozenset(str(value).upper() for value in values if value)


def iterate_frame_attributes(dataset: pydicom.Dataset) -> Iterator[FrameAttributes]:
    """Yield the attributes of each frame. A classic file yields one item."""
    shared = list(dataset.get("SharedFunctionalGroupsSequence") or ())
    for group in dataset.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()]:
        yield FrameAttributes([group, *shared], dataset)


def read_dataset(path: Path, *, with_pixels: bool = False) -> pydicom.Dataset:
    """Read a DICOM file, and infer its transfer syntax if the file meta information lacks it."""
    dataset = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        syntax = uid.ImplicitVRLittleEndian if is_implicit else explicit
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def read_header(path: Path) -> Header | None:
    """Parse `path`, or return None for a report, segmentation, spectrum or DICOMDIR.

    The result is cached until the file changes. Raise `HeaderError` if the header is invalid.
    """
    try:
        status = path.stat()
        return _read_header(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    except (CVUNetError, MemoryError):
        raise
    except Exception as error:  # pydicom raises many types, whose messages may quote the header
        if isinstance(error, OSError) and error.errno:
            raise HeaderError(f"cannot be read: {error.strerror}.") from None
        raise HeaderError("has a damaged or truncated DICOM header. Export it again.") from None


@lru_cache(MAX_CACHED_HEADERS)
def _read_header(path: Path, _version: tuple[int, ...]) -> Header | None:
    """Parse `path`. `_version` is only part of the cache key."""
    with disable_validation():
        dataset = read_dataset(path)
        class_uid = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
        if not _is_image(dataset, class_uid):
            return None
        image_counts = (
            int(_parse_number(dataset.get("ImagesInAcquisition")) or 0),
            _get_private_integer(dataset, 0x25, "GEMS_SERS_01", 0x07),
            _get_private_integer(dataset, 0x2001, "Philips Imaging DD 001", 0x18),
        )
        instance_number = _parse_number(dataset.get("InstanceNumber"))
        # Workstations that add series to a study may change the case and padding of the name.
        patient_name = str(dataset.get("PatientName")).rstrip("^ ").casefold()
        header = Header(
            path=path,
            identifiers=Identifiers.from_dataset(dataset),
            patient_digest=compute_digest(patient_name, str(dataset.get("PatientID"))),
            study_uid=str(dataset.get("StudyInstanceUID", "")),
            series_uid=str(dataset.get("SeriesInstanceUID", "")),
            class_uid=str(class_uid),
            instance_uid=str(dataset.get("SOPInstanceUID", "")),
            series_number=str(dataset.get("SeriesNumber") or ""),
            instance_number=None if instance_number is None else int(instance_number),
            description=str(dataset.get("SeriesDescription") or ""),
            acquisition_type=str(dataset.get("MRAcquisitionType") or ""),
            is_monochrome=dataset.PhotometricInterpretation.startswith("MONOCHROME"),
            frame_count=int(dataset.get("NumberOfFrames") or 1),
            stated_image_count=min((count for count in image_counts if count > 0), default=0),
            stated_file_count=int(dataset.get("InConcatenationTotalNumber") or 0),
        )
        frames, exclusion_reason = _parse_frames(dataset, header)
        return replace(header, frames=tuple(frames), exclusion_reason=exclusion_reason)


def _is_image(dataset: pydicom.Dataset, class_uid: uid.UID) -> bool:
    """Return whether `dataset` is an image. Raise `EOFError` if its header is truncated."""
    is_directory = class_uid == uid.MediaStorageDirectoryStorage
    if is_directory or dataset.get("Modality") in ("SEG", "RTDOSE"):
        return False
    if "PhotometricInterpretation" in dataset:
        return True
    # A header is truncated if it lacks the series attributes, or an image's pixel format.
    if class_uid in _SCAN_CLASSES or "SeriesInstanceUID" not in dataset:
        raise EOFError
    return False


def _parse_frames(dataset: pydicom.Dataset, header: Header) -> tuple[list[Frame], str]:
    """Return the frames that can be slices, and the reason for excluding any other."""
    if not header.is_monochrome:
        return [], "are color images"
    is_enhanced = bool(dataset.get("PerFrameFunctionalGroupsSequence"))
    all_attributes = list(iterate_frame_attributes(dataset))
    if len(all_attributes) != header.frame_count:
        if is_enhanced:
            raise EOFError
        return [], "have several frames but no per-frame positions"
    frames, exclusion_reason = [], ""
    for index, attributes in enumerate(all_attributes):
        image_type = attributes.get_image_type()
        if missing := " and ".join(
            keyword
            for keyword, sequence in _GEOMETRY_ATTRIBUTES.items()
            if not attributes.get_value(sequence, keyword)
        ):
            is_derived = "DERIVED" in image_type or image_type & _PROJECTION_TYPES
            if header.class_uid in _SCAN_CLASSES and not is_derived:
                raise HeaderError(
                    f"lacks {missing}, so its geometry is unknown. Export it again, with an "
                    "anonymizer that keeps the geometry."
                )
            exclusion_reason = f"lack {missing}"
            continue
        slope = attributes.get_value("PixelValueTransformationSequence", "RescaleSlope")
        intercept = attributes.get_value("PixelValueTransformationSequence", "RescaleIntercept")
        echo_time = attributes.get_value("MREchoSequence", "EffectiveEchoTime")
        stack_id = attributes.get_value("FrameContentSequence", "StackID")
        frames.append(
            Frame(
                header=header,
                index=index if is_enhanced else None,
                modality=str(dataset.get("Modality", "")),
                image_type=image_type,
                slab_key=(str(dataset.get("AcquisitionNumber")), str(stack_id)),
                echo_time=str(_parse_number(echo_time or dataset.get("EchoTime"))),
                shape=(int(dataset.Rows), int(dataset.Columns)),
                position_mm=attributes.get_position_mm(),
                steps_mm=attributes.get_pixel_steps_mm(),
                stated_step_mm=attributes.get_measure_mm("SpacingBetweenSlices"),
                thickness_mm=attributes.get_measure_mm("SliceThickness"),
                rescale=(float(slope or 1), float(intercept or 0)),
            )
        )
    return frames, exclusion_reason


def _parse_number(value: Any) -> float | None:
    """Return `value` as a float, or None if it is absent or malformed."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _get_private_integer(dataset: pydicom.Dataset, group: int, creator: str, offset: int) -> int:
    """Return a private element, or 0 if it is absent or an anonymizer has corrupted it."""
    try:
        return int(dataset.private_block(group, creator)[offset].value)
    except (KeyError, TypeError, ValueError, pydicom.errors.BytesLengthException):
        return 0
