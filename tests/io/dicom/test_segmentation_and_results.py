"""Encoding of DICOM results, and reading of DICOM Segmentations."""

import copy
import gzip
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import (
    NAME,
    PATIENT_ID,
    edit_dicom,
    find_validation_errors,
    write_classic_series,
    write_enhanced_file,
)
from helpers import AXIS_ORDERS, make_oblique_grid, reorient_volume

from cvunet.cli.prediction import run_predict
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet
from cvunet.datasets.scan_search import find_cases
from cvunet.io.dicom.results import encode_report, encode_segmentation
from cvunet.io.dicom.segmentation import read_segmentation
from cvunet.io.dicom.stack import Stack
from cvunet.io.findings import DetectionResult, Finding
from cvunet.io.images import read_label_map, read_volume

GRID = make_oblique_grid((6, 16, 24))
SCAN = reorient_volume(Volume(np.arange(6 * 16 * 24).reshape(GRID.shape), GRID), *AXIS_ORDERS[4])
LAYOUTS = {
    "classic": lambda: write_classic_series(Path("study"), SCAN),
    "enhanced": lambda: [write_enhanced_file(Path("study/a"), SCAN)],
    "enhanced in parts": lambda: [
        write_enhanced_file(Path(f"study/{first}"), SCAN, [first, first + 2, first + 4])
        for first in (0, 1)
    ],
}


def write_invalid_attributes():
    corrupted = {
        "PatientName": "x" * 70,
        "PatientID": "a\\b",
        "PatientSex": "U",
        "PatientAge": "0Y",
        "PatientWeight": "0",
        "PatientBirthDate": "00000000",
        "PatientIdentityRemoved": "YES",
        "StudyDate": "2020-01-02",
        "StudyTime": "10:11:12",
        "StudyID": "an identifier that is too long",
        "StudyDescription": "é" * 70,
        "StudyInstanceUID": "",
        "FrameOfReferenceUID": "1.02.anonymous",
        "SOPInstanceUID": "0",
        "LossyImageCompression": "01",
    }
    with pydicom.config.disable_value_validation():
        for path in (paths := LAYOUTS["classic"]()):
            edit_dicom(path, **corrupted)
    return paths


def write_variable_thickness():
    paths = LAYOUTS["classic"]()
    step_mm = SCAN.grid.spacing_mm[0]
    for index, path in enumerate(paths):
        is_thick = index >= len(paths) // 2
        plane = index + is_thick * (index - len(paths) // 2 + 0.5)
        position = SCAN.grid.to_world_mm(np.array([plane, 0, 0])).round(5).tolist()
        thickness_mm = round(step_mm * (1 + is_thick), 5)
        edit_dicom(
            path, ImagePositionPatient=position, SliceThickness=thickness_mm, InstanceNumber=index
        )
    return paths


def read_segments_on_grid(grid, path):
    """Return the segment numbers on `grid`, decoded with GDCM and pydicom but not highdicom."""
    planes = sitk.GetArrayFromImage(sitk.ReadImage(path))
    dataset, segments = pydicom.dcmread(path), np.zeros(grid.shape, int)
    shared = dataset.SharedFunctionalGroupsSequence[0]
    row_direction, column_direction = np.reshape(
        shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3)
    )
    steps = np.c_[shared.PixelMeasuresSequence[0].PixelSpacing] * [column_direction, row_direction]
    for plane, frame in zip(planes, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        points = np.argwhere(plane) @ steps + frame.PlanePositionSequence[0].ImagePositionPatient
        indices = grid.to_indices(points)
        np.testing.assert_allclose(indices, np.rint(indices), atol=0.01)
        (segment,) = (
            frame.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
        )
        number = segment.ReferencedSegmentNumber
        segments[tuple(np.rint(indices).astype(int).T)] = number
    return segments


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("class_fractions", [(0.8, 0.1, 0.1), (1, 0, 0)])
def test_encode_segmentation_matches_source_geometry(layout, class_fractions):
    source = pydicom.dcmread(LAYOUTS[layout]()[0])
    classes = np.random.default_rng(0).choice(3, GRID.shape, p=class_fractions)
    labels = LabelSet.from_names({"artère 脳": 3, "aneurysm": 15})
    mask = Volume(labels.to_values(classes), GRID)
    Path("seg.dcm").write_bytes(encode_segmentation(Stack.open(Path("study")), mask, labels))
    np.testing.assert_array_equal(read_segments_on_grid(GRID, "seg.dcm"), classes)
    written = pydicom.dcmread("seg.dcm")
    assert [segment.SegmentLabel for segment in written.SegmentSequence] == labels.names[1:]
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID", "PatientName", "PatientID"):
        assert written[keyword].value == source[keyword].value
    assert written.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    sources = {item.SOPInstanceUID: item for item in map(pydicom.dcmread, Path("study").iterdir())}
    for group in written.PerFrameFunctionalGroupsSequence:
        (reference,) = group.DerivationImageSequence[0].SourceImageSequence
        frame = sources[reference.ReferencedSOPInstanceUID]
        if layout != "classic":
            frame = frame.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
            frame = frame.PlanePositionSequence[0]
        position = group.PlanePositionSequence[0].ImagePositionPatient
        np.testing.assert_allclose(frame.ImagePositionPatient, position, atol=1e-4)


@pytest.mark.parametrize("finding_count", [0, 2])
def test_encode_report_contains_findings_and_warnings(finding_count):
    source = pydicom.dcmread(LAYOUTS["classic"]()[0])
    findings = [
        Finding(center_lps_mm=(index, -2.5, 70), score=0.75, diameter_mm=3 + index, volume_mm3=9)
        for index in range(finding_count)
    ]
    detection = DetectionResult(findings=findings, cutoff=0.5)
    Path("sr.dcm").write_bytes(
        encode_report(Stack.open(Path("study")), detection, ["Odd spacing."])
    )
    report = pydicom.dcmread("sr.dcm")
    items = [
        item
        for element in report.iterall()
        if element.keyword == "ContentSequence"
        for item in element.value
    ]

    def get_numeric_values(meaning):
        return [
            item.MeasuredValueSequence[0].NumericValue
            for item in items
            if item.ConceptNameCodeSequence[0].CodeMeaning == meaning
        ]

    points = [item for item in items if item.ValueType == "SCOORD3D"]
    assert [tuple(point.GraphicData) for point in points] == [
        finding.center_lps_mm for finding in findings
    ]
    assert all(
        point.ReferencedFrameOfReferenceUID == source.FrameOfReferenceUID for point in points
    )
    assert get_numeric_values("Diameter") == [finding.diameter_mm for finding in findings]
    assert get_numeric_values("Number of findings") == [finding_count]
    assert "Odd spacing." in [item.get("TextValue") for item in items]
    assert report.StudyInstanceUID == source.StudyInstanceUID


def test_patient_identifiers_appear_only_in_dicom_results(
    trained_model, small_dataset, capfd, recwarn
):
    scan = read_volume(small_dataset / "imagesTs" / "phantom_004_0000.nii.gz")
    scan = Volume(np.rint(scan.array).clip(0), scan.grid)
    write_classic_series(Path("in/good"), scan, SeriesDescription=f"TOF {NAME}")
    broken = write_classic_series(
        Path("in/broken"), scan, patient=f"{PATIENT_ID}B", SeriesDescription=NAME
    )
    broken[7].unlink()
    for path in write_classic_series(Path("in/ct"), scan, patient=f"{PATIENT_ID}C", Modality="CT"):
        with pydicom.config.disable_value_validation():
            edit_dicom(path, PatientName=NAME.replace("^", " ") * 9)
    assert run_predict(["-i", "in", "-o", "out", "-m", str(trained_model), "--dicom"]) == 1
    mask = read_label_map(Path("out/good.nii.gz"))
    assert mask.array.any()
    np.testing.assert_array_equal(read_segments_on_grid(mask.grid, "out/good.seg.dcm"), mask.array)
    assert pydicom.dcmread("out/good.seg.dcm").PatientName == NAME
    assert "looks like CT" in Path("out/ct.warnings.txt").read_text()
    output = "".join([*capfd.readouterr(), *(str(warning.message) for warning in recwarn)])
    assert "slice is missing" in output
    contents = [output.encode()] + [
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for path in Path("out").iterdir()
        if path.suffix != ".dcm"
    ]
    assert not [text for text in contents if b"Zzyzx" in text or PATIENT_ID.encode() in text]


def test_dicom_output_requires_dicom_input(trained_model, small_dataset, capsys):
    assert (
        run_predict(
            [
                "-i",
                str(small_dataset / "imagesTs"),
                "-o",
                "out",
                "-m",
                str(trained_model),
                "--dicom",
            ]
        )
        == 1
    )
    assert "no scan here is DICOM" in capsys.readouterr().err


@pytest.mark.parametrize(
    "write_source", [*LAYOUTS.values(), write_invalid_attributes, write_variable_thickness]
)
def test_results_conform_to_dicom_standard(write_source):
    write_source()
    stack = Stack.open(Path("study"))
    labels = LabelSet.from_names({"R-ICA": 1, "aneurysm": 2, "脳" * 30: 3})
    classes = np.random.default_rng(0).choice(4, stack.grid.shape).astype(np.uint8)
    Path("seg.dcm").write_bytes(
        encode_segmentation(stack, Volume(classes, stack.grid), labels, ["é"])
    )
    finding = Finding(center_lps_mm=(1, 2, 3), score=1 / 3, diameter_mm=1 / 7)
    Path("sr.dcm").write_bytes(encode_report(stack, DetectionResult(findings=[finding]), ["é"]))
    np.testing.assert_array_equal(read_segments_on_grid(stack.grid, "seg.dcm"), classes)
    segments = pydicom.dcmread("seg.dcm").SegmentSequence
    types = [segment.SegmentedPropertyTypeCodeSequence[0].CodeValue for segment in segments]
    assert types == ["59820001", "85659009", "85756007"]
    assert b"85659009" in Path("sr.dcm").read_bytes()
    assert find_validation_errors("seg.dcm") == find_validation_errors("sr.dcm") == []


def write_external_segmentation(paths, pixels, kind):
    """Write the segments 'left' and 'right' without empty frames, as other tools do."""
    sources = [pydicom.dcmread(path) for path in paths]
    for source in sources:
        source.update(dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber"), ""))
        source.update(dict.fromkeys(("StudyID", "StudyDate", "StudyTime"), ""))
        source.SliceThickness = source.get("SliceThickness", 5)
    tissue = hd.sr.CodedConcept("85756007", "SCT", "Tissue")
    descriptions = [
        hd.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
        for number, name in enumerate(["left", "right"], start=1)
    ]
    identity = hd.UID(), 9, hd.UID(), 1, "a", "b", "c", "d"
    dataset = hd.seg.Segmentation(sources, pixels, kind, descriptions, *identity)
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = None
    dataset.save_as("seg.dcm")


def read_masks_on_grid(grid):
    segmentation = read_segmentation(Path("seg.dcm"), grid)
    assert [segment.name for segment in segmentation.segments] == ["left", "right"]
    masks = np.zeros((2, *grid.shape), bool)
    for mask, stored_mask in zip(masks, segmentation.masks, strict=True):
        indices = grid.map_indices_from(segmentation.grid, np.argwhere(stored_mask))
        np.testing.assert_allclose(indices, np.rint(indices), atol=0.01)
        mask[tuple(np.rint(indices).astype(int).T)] = True
    return masks


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("planes", [[2], [1, 3, 5]])
def test_read_segmentation_aligns_external_file_with_scan(kind, planes):
    # 7×9 pixels do not fill whole bytes in a binary frame.
    scan = SCAN.crop(np.s_[0:6, 0:7, 0:9])
    classes = np.zeros(scan.grid.shape, np.uint8)
    classes[planes] = np.random.default_rng(0).choice(3, classes[planes].shape)
    expected = np.stack([classes == 1, classes == 2])
    probabilities = np.moveaxis(expected * 0.2 + 0.4 * (classes > 0), 0, -1)
    paths = write_classic_series(Path("study"), scan)
    write_external_segmentation(paths, probabilities if kind == "FRACTIONAL" else classes, kind)
    np.testing.assert_array_equal(read_masks_on_grid(scan.grid), expected)


def test_read_segmentation_aligns_variable_slices_with_resampled_scan():
    paths = write_variable_thickness()
    classes = np.ones(SCAN.grid.shape, np.uint8)
    classes[len(paths) // 2 :] = 2
    write_external_segmentation(paths, classes, "BINARY")
    dataset = pydicom.dcmread("seg.dcm")
    (measures,) = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    for group in dataset.PerFrameFunctionalGroupsSequence:
        group.PixelMeasuresSequence = [copy.deepcopy(measures)]
        number = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        group.PixelMeasuresSequence[0].SliceThickness = round(number * SCAN.grid.spacing_mm[0], 5)
    dataset.save_as("seg.dcm")
    masks = read_masks_on_grid(Stack.open(Path("study")).grid)
    assert masks[0].all(axis=(1, 2)).sum() == len(paths) // 2
    assert masks[1].all(axis=(1, 2)).sum() == masks.shape[1] - len(paths) // 2


def test_find_cases_ignores_segmentation():
    write_external_segmentation(LAYOUTS["classic"](), np.ones(SCAN.grid.shape, np.uint8), "BINARY")
    Path("seg.dcm").rename("study.seg.dcm")
    Path("mask.nii").touch()
    assert list(find_cases(Path())) == ["mask", "study"]
