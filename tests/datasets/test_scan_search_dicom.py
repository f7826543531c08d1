"""Discovery and import of DICOM cases."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from dicom_files import (
    OTHER_VOLUME,
    PATIENT_ID,
    VOLUME,
    assert_reads_as,
    edit_dicom,
    truncate_file,
    write_classic_series,
    write_enhanced_file,
    write_numbered_series,
)
from helpers import AXIS_ORDERS, make_oblique_grid, make_tube_case, reorient_volume, save_array

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.datasets.dataset import open_dataset
from cvunet.datasets.scan_search import find_cases, list_scans, read_subject_key
from cvunet.io.images import write_volume


def test_find_cases_names_study_after_its_directory():
    write_classic_series(Path("all/p.1/DICOM/SE1"), VOLUME)
    write_classic_series(Path("all/p.1/DICOM/SE2"), OTHER_VOLUME, 6, SeriesDescription="MIP")
    assert list(find_cases(Path("all/p.1"))) == ["p.1"]
    write_classic_series(Path("all/p.2"), VOLUME, patient="B2")
    write_enhanced_file(Path("all/p3.dcm"), VOLUME, patient="C3")
    save_array(Path("all/p4.nii"), VOLUME.array.astype(np.int16))
    save_array(Path("all/earlier_masks/p4.nii.gz"), VOLUME.array.astype(np.int16))
    assert list(find_cases(Path("all"))) == ["p.1", "p.2", "p3", "p4"]
    assert_reads_as(Path("all/p3.dcm"))


def test_dicom_dataset_is_imported_or_planned_in_place():
    for number in range(2):
        image, label = (
            Volume(array, make_oblique_grid(array.shape)) for array in make_tube_case(number)
        )
        write_classic_series(Path(f"scans/s{number}/tof"), image, patient=f"{PATIENT_ID}{number}")
        write_volume(Path(f"masks/s{number}_seg.nii.gz"), reorient_volume(label, *AXIS_ORDERS[21]))
    directory = cvunet.import_dataset("Mine", "scans", "masks")
    shutil.rmtree(shutil.copytree(directory, directory.with_name("InPlace")) / "imagesTr")
    shutil.copytree("scans", directory.with_name("InPlace") / "imagesTr")
    for name in ("Mine", "InPlace"):
        dataset = open_dataset(name)
        assert [case.name for case in dataset.training] == ["s0", "s1"]
        for case in dataset.training:
            scan, classes = case.read(dataset.labels)
            np.testing.assert_array_equal(scan.channels[0] > 200, classes == 1)
    assert cvunet.plan_and_preprocess("InPlace").channels == ("MRA",)


def test_find_cases_keeps_corrupt_study_as_separate_case():
    write_classic_series(Path("all/a"), VOLUME)
    for path in write_classic_series(Path("all/b"), VOLUME, patient="B2"):
        truncate_file(path, 300)
    assert list(find_cases(Path("all"))) == ["a", "b"]


def test_read_subject_key_depends_only_on_valid_patient_id():
    for name, patient in {"a": "P1", "b": "P1", "c": "P2", "d": "Anonymous", "e": ""}.items():
        write_numbered_series(Path(name), VOLUME, [0], PatientID=patient, PatientName=name)
    keys = [read_subject_key(Path(name)) for name in "abcde"]
    assert keys[0] == keys[1] != keys[2]
    assert keys[3:] == [None, None]


def test_find_cases_reports_every_skipped_volume(caplog):
    write_numbered_series(Path("all/a"), VOLUME)
    for path in write_numbered_series(Path("all/b"), VOLUME, PatientID="B", ImageType=["DERIVED"]):
        edit_dicom(path, PixelSpacing=None)
    save_array(Path("all/c/tof.nii"), VOLUME.array.astype(np.int16))
    for name in ("a.zip", "d.zip", "e.mnc", "f.dcm", "a.seg.nrrd", "notes.txt"):
        Path("all", name).touch()
    assert list(find_cases(Path("all"))) == ["a", "b", "d.zip", "e.mnc", "f"]
    assert "only for DICOM: c." in caplog.text
    assert [path.name for path in list_scans(Path("all"))] == ["a", "b", "f.dcm"]
    assert "d.zip, e.mnc" in caplog.text
    Path("all/a/SECRET.zip").touch()
    assert list(find_cases(Path("all/a"))) == ["a"]
    assert "1 item that cvunet did not read" in caplog.text
    assert "SECRET" not in caplog.text
    Path("nested").mkdir()
    Path("all/c").rename("nested/c")
    with pytest.raises(CVUNetError, match="in subdirectories"):
        find_cases(Path("nested"))
