"""Valid patient, study and reference attributes, which DICOM results copy from their source."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from highdicom.sr import CodedConcept
from pydicom import uid
from pydicom.sr.codedict import codes
from pydicom.valuerep import DSfloat

from cvunet.core.console import log
from cvunet.core.geometry import SAME_GRID_TOLERANCE_VOXELS
from cvunet.io.dicom.frames import read_dataset
from cvunet.io.dicom.stack import Stack

MAX_TEXT_BYTES = 64
_DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_SHORT_TEXT, _LONG_TEXT = r"[^\\\x00-\x1f]{1,16}", r"[^\\\x00-\x1f]{1,64}"
_NAME_GROUP = r"(?![^=]{65})[^\\^=\x00-\x1f]*(\^[^\\^=\x00-\x1f]*){0,4}"
_NAME = rf"{_NAME_GROUP}(={_NAME_GROUP}){{0,2}}"
_POSITIVE_NUMBER = r"(?=.*[1-9])\d{1,4}(\.\d{0,11})?"
# Type 2 attributes, which must be present and valid or empty. Anonymizers may corrupt them.
_REQUIRED_PATTERNS = {
    "PatientName": _NAME,
    "PatientID": _LONG_TEXT,
    "PatientBirthDate": _DATE,
    "PatientSex": "[MFO]",
    "StudyDate": _DATE,
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "StudyID": _SHORT_TEXT,
    "AccessionNumber": _SHORT_TEXT,
    "ReferringPhysicianName": _NAME,
}
_OPTIONAL_PATTERNS = {
    "IssuerOfPatientID": _LONG_TEXT,
    "StudyDescription": _LONG_TEXT,
    "PatientAge": r"\d{3}[DWMY]",
    "PatientSize": _POSITIVE_NUMBER,
    "PatientWeight": _POSITIVE_NUMBER,
    "PatientIdentityRemoved": "YES|NO",
    "DeidentificationMethod": _LONG_TEXT,
    "LossyImageCompression": "0[01]",
}


@dataclass(frozen=True, eq=False)
class SourceReferences:
    """The attributes that link a result to the source series `stack`.

    `template` is a classic header on the stack's grid. `instances` has the UIDs of each file.
    """

    stack: Stack
    template: pydicom.Dataset
    instances: dict[Path, pydicom.Dataset]

    @classmethod
    def from_stack(cls, stack: Stack) -> "SourceReferences":
        """Copy the valid attributes of `stack`, and replace its missing or invalid UIDs."""
        first = stack.frames[0].header
        source = read_dataset(first.path)
        common = _copy_valid_attributes(source)
        if not all(map(_is_valid_uid, (first.study_uid, first.series_uid, first.instance_uid))):
            log.warning(
                "%s has missing or invalid UIDs. The DICOM results use substitutes, so an archive "
                "cannot link them to it.",
                stack.title,
            )
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
            common[keyword] = _repair_uid(str(source.get(keyword) or ""), keyword, first.series_uid)
        instances = {
            header.path: _create_dataset(
                **common,
                SOPClassUID=header.class_uid,
                SOPInstanceUID=_repair_uid(header.instance_uid, first.series_uid, str(index)),
                SeriesInstanceUID=_repair_uid(header.series_uid, first.study_uid),
            )
            for index, header in enumerate({frame.header: None for frame in stack.frames})
        }
        affine, spacing = stack.grid.affine, stack.grid.spacing_mm
        step = DSfloat(stack.grid.voxel_mm3 / spacing[1:].prod(), auto_format=True)
        template = _create_dataset(
            **common,
            SOPClassUID=uid.MRImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            SeriesInstanceUID=uid.generate_uid(),
            Modality="MR",
            Rows=stack.grid.shape[1],
            Columns=stack.grid.shape[2],
            ImagePositionPatient=_format_decimals(affine[:3, 3]),
            ImageOrientationPatient=_format_decimals((affine[:3, 1:3] / spacing[1:]).T[::-1]),
            PixelSpacing=_format_decimals(spacing[1:]),
            SliceThickness=step,
            SpacingBetweenSlices=step,
        )
        return cls(stack, template, instances)

    def add_references(self, segmentation: pydicom.Dataset) -> None:
        """Add to `segmentation` each source file's UIDs, and each frame's nearest source frame."""
        by_series = defaultdict(list)
        for instance in {item.SOPInstanceUID: item for item in self.instances.values()}.values():
            by_series[instance.SeriesInstanceUID].append(_create_reference(instance))
        segmentation.SourceImageSequence = [item for items in by_series.values() for item in items]
        segmentation.ReferencedSeriesSequence = [
            _create_dataset(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=items)
            for series_uid, items in by_series.items()
        ]
        positions = np.array([frame.position_mm for frame in self.stack.frames])
        tolerance_mm = SAME_GRID_TOLERANCE_VOXELS * self.stack.grid.spacing_mm[0]
        for group in segmentation.PerFrameFunctionalGroupsSequence:
            position = np.array(group.PlanePositionSequence[0].ImagePositionPatient, float)
            distances_mm = np.linalg.norm(positions - position, axis=1)
            frame = self.stack.frames[distances_mm.argmin()]
            reference = _create_reference(self.instances[frame.header.path])
            if frame.index is not None:
                reference.ReferencedFrameNumber = frame.index + 1
            is_preserved = distances_mm.min() <= tolerance_mm
            reference.SpatialLocationsPreserved = "YES" if is_preserved else "NO"
            purpose = codes.DCM.SourceImageForImageProcessingOperation
            reference.PurposeOfReferenceCodeSequence = [CodedConcept.from_code(purpose)]
            derivation = _create_dataset(SourceImageSequence=[reference])
            derivation.DerivationCodeSequence = [CodedConcept("113076", "DCM", "Segmentation")]
            group.DerivationImageSequence = [derivation]


def truncate_text(text: str) -> str:
    """Return `text` as a valid DICOM Long String of at most `MAX_TEXT_BYTES` bytes."""
    encoded = "".join(filter(str.isprintable, text)).replace("\\", "/").encode()
    return encoded[:MAX_TEXT_BYTES].decode(errors="ignore")


def _copy_valid_attributes(source: pydicom.Dataset) -> dict[str, str]:
    values = dict.fromkeys(_REQUIRED_PATTERNS, "")
    for keyword, pattern in (_REQUIRED_PATTERNS | _OPTIONAL_PATTERNS).items():
        value = source.get(keyword)
        text = "" if value is None or isinstance(value, pydicom.multival.MultiValue) else str(value)
        if keyword.endswith(("Date", "Time")):
            text = re.sub("[-.]" if keyword.endswith("Date") else ":", "", text)
        if re.fullmatch(pattern, text):
            values[keyword] = text
    if values.get("PatientIdentityRemoved") == "YES":
        values.setdefault("DeidentificationMethod", "As in the source images")
    return values


def _is_valid_uid(value: str) -> bool:
    return uid.UID(value).is_valid and value.startswith(("1.", "2."))


def _repair_uid(value: str, *seeds: str) -> str:
    """Return `value` if it is valid, else a UID that depends only on it and `seeds`."""
    return value if _is_valid_uid(value) else uid.generate_uid(entropy_srcs=[value, *seeds])


def _format_decimals(values: np.ndarray) -> list[DSfloat]:
    return [DSfloat(value, auto_format=True) for value in values.round(10).ravel().tolist()]


def _create_dataset(**values: Any) -> pydicom.Dataset:
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def _create_reference(instance: pydicom.Dataset) -> pydicom.Dataset:
    return _create_dataset(
        ReferencedSOPClassUID=instance.SOPClassUID, ReferencedSOPInstanceUID=instance.SOPInstanceUID
    )
