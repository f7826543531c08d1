"""Reading of a DICOM series: defects, completeness, pixel values and warnings."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from dicom_files import (
    NAME,
    OTHER_VOLUME,
    PATIENT_ID,
    STUDY,
    VOLUME,
    assert_reads_as,
    edit_dicom,
    truncate_file,
    write_classic_series,
    write_numbered_series,
)

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.datasets.scan_search import find_cases
from cvunet.io.dicom import frames
from cvunet.io.images import read_scan


def test_read_scan_finds_nested_slices_among_other_files():
    for number, path in enumerate(write_classic_series(STUDY / "a", VOLUME)[::2]):
        (target := STUDY / "b" / f"é {number}" / "slice.IMA").parent.mkdir(parents=True)
        path.rename(target)
    for name in ("._1.3.5.0", "README.txt", "empty"):
        (STUDY / "a" / name).write_text(name * (name != "empty"))
    (STUDY / "b" / "loop").symlink_to(STUDY.resolve())
    assert_reads_as(STUDY)


def test_read_scan_accepts_slices_without_preamble():
    for path in write_classic_series(STUDY, VOLUME):
        dataset = pydicom.dcmread(path)
        dataset.preamble, dataset.file_meta = None, pydicom.FileMetaDataset()
        dataset.save_as(path, implicit_vr=True, little_endian=True)
    assert_reads_as(STUDY)


def move_slice(path, index):
    edit_dicom(path, ImagePositionPatient=list(VOLUME.grid.to_world_mm(np.array(index)).round(4)))


DEFECTS = {
    "missing between instance 3 and instance 5": lambda paths: paths[3].unlink(),
    "instance 4 and instance 13 are duplicate.*time points": lambda paths: write_numbered_series(
        paths[0].parent, OTHER_VOLUME, range(3, 9), first_number=13
    ),
    "several echoes": lambda paths: write_numbered_series(
        paths[0].parent, OTHER_VOLUME, first_number=13, EchoTime=20
    ),
    "mixed orientation.*instance 4": lambda paths: edit_dicom(
        paths[3], ImageOrientationPatient=[0, 1, 0, 0, 0, -1]
    ),
    "mixed size.*instance 4": lambda paths: edit_dicom(paths[3], Rows=8),
    "instance 4 is shifted by 2.00 voxels": lambda paths: move_slice(paths[3], [3, 2, 0]),
    "unevenly spaced between instance [34]": lambda paths: move_slice(paths[3], [2.7, 0, 0]),
    "instance 1 has damaged or truncated pixel data": lambda paths: truncate_file(paths[0], -40),
    "file 12 of 12 .* truncated DICOM header": lambda paths: truncate_file(paths[11], 420),
    "file 1 of 12 .* lacks ImagePositionPatient": lambda paths: edit_dicom(
        paths[0], ImagePositionPatient=None
    ),
    "lacks PixelSpacing": lambda paths: [edit_dicom(path, PixelSpacing=None) for path in paths],
    "PixelSpacing .* is zero": lambda paths: [
        edit_dicom(path, PixelSpacing=[0, 0]) for path in paths
    ],
    "images lack PixelSpacing": lambda paths: [
        edit_dicom(path, PixelSpacing=None, ImageType=["DERIVED", "PRIMARY"]) for path in paths
    ],
    "one slice": lambda paths: [path.unlink() for path in paths[1:]],
    "exceeds the limit": lambda paths: [
        edit_dicom(path, Rows=60000, Columns=60000) for path in paths
    ],
    "only projections": lambda paths: [
        edit_dicom(path, ImageType=["DERIVED", "MIP"]) for path in paths
    ],
    "several patients": lambda _: write_classic_series(STUDY / "x", OTHER_VOLUME, patient="B2"),
    "1 empty or unreadable file named like its slices": lambda paths: truncate_file(paths[11], 0),
    r"state 20 images, and 12 are present \(instances 1 to 12": lambda paths: [
        edit_dicom(path, ImagesInAcquisition=20) for path in paths
    ],
    "missing throughout: the others are 1.6 mm apart": lambda paths: [
        path.unlink() if index % 2 else edit_dicom(path, SliceThickness=0.8)
        for index, path in enumerate(paths)
    ],
    "only 12 of the 13 files": lambda paths: [
        edit_dicom(path, InConcatenationTotalNumber=13) for path in paths
    ],
    "in 2 studies": lambda _: write_classic_series(
        STUDY / "x", OTHER_VOLUME, 6, StudyInstanceUID="1.2.3"
    ),
}


@pytest.mark.parametrize("cause", DEFECTS)
def test_read_scan_reports_series_defect_without_paths(cause):
    DEFECTS[cause](write_numbered_series(STUDY / "SECRET", VOLUME))
    with pytest.raises(CVUNetError, match=cause) as error:
        read_scan([STUDY])
    assert "SECRET" not in str(error.value)
    assert "IM5" not in str(error.value)


def test_stated_image_count_confirms_completeness():
    paths = write_numbered_series(STUDY, VOLUME, first_number=13)
    assert "starts at 13" in assert_reads_as(STUDY).warnings[0]
    for path in paths:
        edit_dicom(path, ImagesInAcquisition=12)
    assert not assert_reads_as(STUDY).warnings
    (STUDY / "IM5-099.dcm").touch()
    assert "Skipped 1 empty" in assert_reads_as(STUDY).warnings[0]


def test_stated_image_count_may_include_phase_series():
    write_numbered_series(STUDY, VOLUME, ImagesInAcquisition=24)
    phase = ["ORIGINAL", "PRIMARY", "P"]
    write_numbered_series(STUDY, OTHER_VOLUME, number=6, ImagesInAcquisition=24, ImageType=phase)
    assert not assert_reads_as(STUDY).warnings
    assert "phase" in assert_reads_as(STUDY, OTHER_VOLUME, series="6").warnings[0]


def write_stored_values(array, **changes):
    for path, plane in zip(write_numbered_series(STUDY, VOLUME), array, strict=True):
        edit_dicom(path, PixelData=plane.astype("<i2").tobytes(), **changes)


def test_monochrome1_is_inverted():
    monochrome1 = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
    write_stored_values(4095 - VOLUME.array, **monochrome1)
    assert_reads_as(STUDY)
    write_stored_values(-1 - VOLUME.array // 2, **monochrome1, PixelRepresentation=1)
    assert_reads_as(STUDY, Volume(VOLUME.array // 2, VOLUME.grid))
    for stored in (VOLUME.array // 3, 4095 - VOLUME.array // 3):
        write_stored_values(stored, **monochrome1, Modality="CT", RescaleIntercept=-1024)
        assert_reads_as(STUDY, Volume(VOLUME.array // 3 - 1024, VOLUME.grid))


@pytest.mark.parametrize(
    ("stored_value", "is_signed", "limits"),
    [(-2000, 1, [-2000]), (-2000, 1, [63536]), (-2000, 1, [-1500, -3000]), (65535, 0, [65535])],
)
def test_padding_is_read_as_zero_signal(stored_value, is_signed, limits):
    expected, stored = VOLUME.array.copy(), VOLUME.array.copy()
    expected[:, :2], stored[:, :2] = 0, stored_value
    write_stored_values(stored, PixelRepresentation=is_signed)
    for path in STUDY.iterdir():
        dataset = pydicom.dcmread(path)
        for tag, limit in zip((0x00280120, 0x00280121), limits, strict=False):
            dataset.add_new(tag, "SS" if limit < 0 else "US", limit)
        dataset.save_as(path)
    assert_reads_as(STUDY, Volume(expected, VOLUME.grid))


@pytest.mark.parametrize(
    ("name", "is_reported"),
    [("ZZYZX_Q", True), (f"x{PATIENT_ID}", True), ("02.01.1970", True), ("case_02", False)],
)
def test_identifier_in_case_name_is_reported_without_quoting_it(name, is_reported):
    write_numbered_series(Path(name, NAME), VOLUME, PatientBirthDate="19700102")
    warnings = read_scan([Path(name)]).warnings
    assert len(warnings) == is_reported
    assert all("patient's name" in warning and name not in warning for warning in warnings)


def test_each_header_is_parsed_once(monkeypatch):
    paths, parsed, read_dataset = write_numbered_series(STUDY, VOLUME), [], frames.read_dataset
    monkeypatch.setattr(
        frames, "read_dataset", lambda path: parsed.append(path) or read_dataset(path)
    )
    for _ in range(2):
        read_scan(find_cases(STUDY)["study"])
    assert parsed == paths
