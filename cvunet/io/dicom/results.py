"""Encoding of a mask as a DICOM Segmentation, and of findings as a Structured Report."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from cvunet import __version__
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import Label, LabelSet
from cvunet.io.dicom.privacy import disable_validation
from cvunet.io.dicom.references import SourceReferences, truncate_text
from cvunet.io.dicom.stack import Stack
from cvunet.io.findings import DetectionResult, Finding

NOTICE = "Research software, not a medical device"
SEGMENTATION_SERIES_NUMBER, REPORT_SERIES_NUMBER = 9001, 9002
_ANEURYSM = Code("85659009", "SCT", "Aneurysm")
_BLOOD_VESSEL = Code("59820001", "SCT", "Blood Vessel")
# Labels of non-vascular anatomy are coded as generic tissue.
_VESSEL_NAME = re.compile(
    r"(?<![a-z])(vessels?|vascula\w+|arter\w+|veins?|venous|carotids?|basilar|cow|willis"
    r"|[lr]?(ica|mca|aca|pca|ba|va|oa|[ap]comm?|[amp][1-4]))(?![a-z])"
)
_SCORE = Code("SCORE", "99CVUNET", "Detection score")
_CUTOFF = Code("CUTOFF", "99CVUNET", "Detection cutoff")
_COUNT = Code("COUNT", "99CVUNET", "Number of findings")


def encode_segmentation(
    stack: Stack, mask: Volume, labels: LabelSet, warnings: Sequence[str] = ()
) -> bytes:
    """Return `mask` as a binary Segmentation in the study of `stack`.

    Segment N is the Nth foreground label of `labels`. `warnings` are stored as ImageComments.
    """
    classes = labels.to_classes(mask.align_to(stack.grid).array, "The mask")
    lesion_values = [*labels.aneurysm_values, *labels.treated_values]
    positions = stack.grid.to_world_mm(np.outer(range(len(classes)), (1, 0, 0))).tolist()
    with _open_sources(stack) as sources:
        segmentation = hd.seg.Segmentation(
            # highdicom references the frames of only one enhanced file, so `sources` adds them.
            source_images=[sources.template],
            pixel_array=classes,
            segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
            segment_descriptions=[
                _describe_segment(number, label, label.values[0] in lesion_values)
                for number, label in enumerate(labels.foreground, start=1)
            ],
            plane_positions=[hd.PlanePositionSequence("PATIENT", xyz) for xyz in positions],
            omit_empty_frames=len(labels.foreground) > 1,
            content_description=NOTICE,
            **_make_series_attributes(SEGMENTATION_SERIES_NUMBER, "segmentation"),
        )
        sources.add_references(segmentation)
        segmentation.ImageComments = " ".join(warnings)
        return _serialize_dataset(segmentation)


def encode_report(stack: Stack, detection: DetectionResult, warnings: Sequence[str]) -> bytes:
    """Return `detection` as a TID 1500 measurement report in the study of `stack`.

    The report has a summary group, which includes `warnings`, and one group per finding.
    """
    with _open_sources(stack) as sources:
        summary = hd.sr.MeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(hd.UID(), "Summary"),
            measurements=[
                hd.sr.Measurement(_COUNT, len(detection.findings), codes.UCUM.NoUnits),
                hd.sr.Measurement(_CUTOFF, detection.cutoff or 0.0, codes.UCUM.NoUnits),
            ],
        )
        for comment in (NOTICE, *warnings):
            item = hd.sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS")
            summary[0].ContentSequence.append(item)
        groups = [
            _make_finding_group(number, finding, sources.template.FrameOfReferenceUID)
            for number, finding in enumerate(detection.findings, start=1)
        ]
        device = hd.sr.DeviceObserverIdentifyingAttributes(uid=hd.UID(), name="cvunet")
        observer = hd.sr.ObserverContext(codes.DCM.Device, device)
        content = hd.sr.MeasurementReport(
            observation_context=hd.sr.ObservationContext(observer_device_context=observer),
            procedure_reported=codes.cid100.ImagingProcedure,
            imaging_measurements=[summary, *groups],
        )
        report = hd.sr.Comprehensive3DSR(
            evidence=list(sources.instances.values()),
            content=content,
            is_complete=True,
            **_make_series_attributes(REPORT_SERIES_NUMBER, "aneurysm findings"),
        )
        scheme = hd.coding_schemes.CodingSchemeIdentificationItem("99CVUNET", name="cvunet")
        report.CodingSchemeIdentificationSequence = [scheme]
        return _serialize_dataset(report)


@contextmanager
def _open_sources(stack: Stack) -> Iterator[SourceReferences]:
    """Yield the references to `stack`. Remove patient identifiers from errors in the context."""
    try:
        with disable_validation():
            yield SourceReferences.from_stack(stack)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = stack.frames[0].header.identifiers.redact(str(error))
        raise CVUNetError(
            f"The source headers give no valid DICOM result ({cause}). Predict without --dicom."
        ) from None


def _make_series_attributes(number: int, content: str) -> dict[str, Any]:
    return {
        "series_instance_uid": hd.UID(),
        "series_number": number,
        "series_description": f"cvunet {content} (research only)",
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": "cvunet",
        "manufacturer_model_name": "cvunet",
        "software_versions": __version__,
        "device_serial_number": "0",
    }


def _describe_segment(number: int, label: Label, is_aneurysm: bool) -> hd.seg.SegmentDescription:
    category = codes.SCT.MorphologicallyAbnormalStructure if is_aneurysm else codes.SCT.Tissue
    tissue_type = _BLOOD_VESSEL if _VESSEL_NAME.search(label.name.casefold()) else codes.SCT.Tissue
    family = codes.cid7162.ArtificialIntelligence
    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=truncate_text(label.name),
        segmented_property_category=category,
        segmented_property_type=_ANEURYSM if is_aneurysm else tissue_type,
        algorithm_type=hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=hd.AlgorithmIdentificationSequence("cvunet", family, __version__),
    )


def _make_finding_group(number: int, finding: Finding, frame_of_reference: str) -> Any:
    values = (
        (codes.SCT.Diameter, finding.diameter_mm, codes.UCUM.Millimeter),
        (codes.SCT.Volume, finding.volume_mm3, codes.UCUM.CubicMillimeter),
        (_SCORE, finding.score, codes.UCUM.NoUnits),
    )
    center = hd.sr.ImageRegion3D("POINT", np.array([finding.center_lps_mm]), frame_of_reference)
    return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(hd.UID(), f"Finding {number}"),
        referenced_region=center,
        finding_type=_ANEURYSM,
        measurements=[hd.sr.Measurement(*entry) for entry in values if entry[1] is not None],
    )


def _serialize_dataset(dataset: pydicom.Dataset) -> bytes:
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.save_as(content := io.BytesIO())
    return content.getvalue()
