"""Grouping and selection of DICOM series."""

import shutil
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
    write_classic_series,
    write_enhanced_file,
    write_numbered_series,
)
from pydicom import uid
from pydicom.fileset import FileSet

from cvunet.core.errors import CVUNetError
from cvunet.datasets.scan_search import find_cases
from cvunet.io.images import read_scan


def test_select_series_finds_source_series_in_study():
    write_classic_series(STUDY, VOLUME, 5, SeriesDescription="TOF_3D_multi-slab")
    write_classic_series(STUDY, OTHER_VOLUME, 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_classic_series(STUDY, OTHER_VOLUME, 2, SeriesDescription="AAHead_Scout")
    write_classic_series(STUDY, OTHER_VOLUME, 3, MRAcquisitionType="2D")
    write_classic_series(
        STUDY, OTHER_VOLUME, 6, ImageType=["DERIVED", "PRIMARY", "PROJECTION IMAGE"]
    )
    write_classic_series(STUDY, OTHER_VOLUME, 7, ImageType=["DERIVED", "SECONDARY", "REFORMATTED"])
    write_classic_series(STUDY, OTHER_VOLUME.crop(np.s_[0:3, 0:9, 0:14]), 8)
    collapsed = OTHER_VOLUME.crop(np.s_[0:1, 0:9, 0:14])
    write_classic_series(
        STUDY / "x", collapsed, 5, ImageType=["DERIVED", "PRIMARY", "PJN", "COLLAPSE"]
    )
    assert_reads_as(STUDY)
    assert_reads_as(STUDY, OTHER_VOLUME, series="3")


def test_select_series_lists_candidates_without_identifiers():
    write_classic_series(STUDY, VOLUME, 5, SeriesDescription=f"TOF zzyzx QUINTILLA_{PATIENT_ID}")
    write_classic_series(STUDY, OTHER_VOLUME, 15, SeriesDescription="T1 MPRAGE")
    with pytest.raises(CVUNetError, match=r"(?s)--series.*5 'TOF …_…'.*15 'T1 MPRAGE'"):
        read_scan([STUDY])
    assert_reads_as(STUDY, series="5")
    assert_reads_as(STUDY, OTHER_VOLUME, series="mprage")
    with pytest.raises(CVUNetError, match="no series matches '1'"):
        read_scan([STUDY], "1")


@pytest.mark.parametrize(
    "angiogram",
    [
        {"SeriesDescription": "3D TOF PURE", "ImageType": ["DERIVED", "SECONDARY", "PROCESSED"]},
        {"SeriesDescription": "2D TOF", "MRAcquisitionType": "2D"},
        {"SeriesDescription": "TOF_3D + MIP"},
    ],
)
def test_select_series_does_not_prefer_t1_by_one_criterion(angiogram):
    write_classic_series(STUDY, VOLUME, 5, **angiogram)
    write_classic_series(STUDY, OTHER_VOLUME, 6, SeriesDescription="T1 MPRAGE")
    with pytest.raises(CVUNetError, match="several series could be"):
        read_scan([STUDY])


@pytest.mark.parametrize("vendor", ["Siemens", "Philips", "GE", "standard"])
def test_series_excludes_phase_frames(vendor):
    write_numbered_series(STUDY, VOLUME)
    for path in write_numbered_series(STUDY, OTHER_VOLUME, first_number=13):
        dataset = pydicom.dcmread(path)
        if vendor == "GE":
            dataset.private_block(0x43, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", 1)
        elif vendor == "standard":
            dataset.ComplexImageComponent = "PHASE"
        else:
            dataset.ImageType[2] = "P" if vendor == "Siemens" else "PHASE MAP"
        dataset.save_as(path)
    assert_reads_as(STUDY)


@pytest.mark.parametrize(
    "marker", [{"VolumeBasedCalculationTechnique": "MAX_IP"}, {"ComplexImageComponent": "PHASE"}]
)
def test_series_excludes_enhanced_projection_and_phase_frames(marker):
    path = write_enhanced_file(STUDY / "a", VOLUME, [*range(12), 6])
    dataset = pydicom.dcmread(path)
    index = list(np.random.default_rng(0).permutation([*range(12), 6])).index(6)
    frame_type = pydicom.Dataset()
    frame_type.update({"FrameType": ["DERIVED", "PRIMARY", "ANGIO", "NONE"], **marker})
    dataset.PerFrameFunctionalGroupsSequence[index].MRImageFrameTypeSequence = [frame_type]
    dataset.save_as(path)
    assert_reads_as(STUDY)


def test_read_series_ignores_spectroscopy_and_copied_files():
    shutil.copytree(write_numbered_series(STUDY, VOLUME)[0].parent, "copy")
    Path("copy").rename(STUDY / "copy")
    (path,) = write_numbered_series(STUDY, OTHER_VOLUME, [0], number=9)
    dataset = pydicom.dcmread(path)
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = uid.MRSpectroscopyStorage
    del dataset.PixelData, dataset.PhotometricInterpretation
    dataset.save_as(path)
    assert not assert_reads_as(STUDY).warnings


@pytest.mark.parametrize("description", ["3D TOF aneurysm survey", "Head survey"])
def test_select_series_accepts_volume_described_as_survey(description):
    write_numbered_series(STUDY, VOLUME, SeriesDescription=description)
    write_numbered_series(STUDY, OTHER_VOLUME, range(3), number=1, SeriesDescription="MRA survey")
    assert_reads_as(STUDY)


@pytest.mark.parametrize("get_uid", [uid.generate_uid, str])
def test_series_are_grouped_by_number_without_usable_uids(get_uid):
    paths = write_numbered_series(STUDY, VOLUME)
    for path in paths + write_numbered_series(
        STUDY, OTHER_VOLUME, number=3, MRAcquisitionType="2D"
    ):
        edit_dicom(path, SeriesInstanceUID=get_uid())
    assert_reads_as(STUDY)
    assert_reads_as(STUDY, OTHER_VOLUME, series="3")


def test_select_series_reports_second_study():
    write_numbered_series(STUDY, VOLUME, SeriesDescription="TOF")
    other = {"number": 6, "StudyInstanceUID": "1.2.3", "MRAcquisitionType": "2D"}
    write_numbered_series(STUDY, OTHER_VOLUME, **other, SeriesDescription="T2")
    assert "2 studies" in assert_reads_as(STUDY).warnings[0]
    write_numbered_series(STUDY, OTHER_VOLUME, **other, SeriesDescription="TOF")
    with pytest.raises(CVUNetError, match="in 2 studies"):
        read_scan([STUDY])


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_read_series_accepts_media_export_with_dicomdir_and_viewer_files():
    file_set = FileSet()
    study = {"StudyDate": "20200102", "StudyTime": "101112", "StudyID": "1"}
    for path in write_numbered_series(Path("slices"), VOLUME, **study):
        file_set.add(path)
    file_set.write(STUDY)
    directory = next(STUDY.rglob("IM000000")).parent
    for name in ("AUTORUN.INF", "INDEX.HTM", "VIEWER.EXE", "VERSION", "Thumbs.db", "IM000000.jpg"):
        (STUDY / name).write_text(name)
        (directory / name).write_text(name)
    (directory / "LOCKFILE").touch()
    assert list(find_cases(STUDY)) == ["study"]
    assert not assert_reads_as(STUDY).warnings
    with pytest.raises(CVUNetError, match="DICOMDIR is not a scan"):
        read_scan([STUDY / "DICOMDIR"])


@pytest.mark.parametrize("name", [f"{NAME}^^^", NAME.upper()])
def test_read_series_ignores_case_and_padding_of_patient_name(name):
    write_numbered_series(STUDY, VOLUME)
    write_numbered_series(
        STUDY, OTHER_VOLUME, number=6, ImageType=["DERIVED", "MIP"], PatientName=name
    )
    assert list(find_cases(STUDY)) == ["study"]
    assert_reads_as(STUDY)
