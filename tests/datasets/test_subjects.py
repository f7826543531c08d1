"""Grouping of cases by subject, from names, DICOM headers and tables."""

import json
from pathlib import Path

import numpy as np
import pytest
from dicom_files import write_classic_series
from helpers import make_tube_case, save_array, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from workbook_files import write_workbook

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.datasets.dataset import Case, assign_subjects, open_dataset
from cvunet.datasets.splits import load_splits
from cvunet.datasets.subjects import group_by_keys, select_dicom_keys
from cvunet.datasets.workspace import Workspace


def write_pairs(patient_ids):
    """Write scans/ and labels/. A case with a PatientID is DICOM, and the others are NIfTI."""
    for case, patient_id in patient_ids.items():
        image, label = (array[3:7, 8:14, :6] for array in make_tube_case(0))
        save_array(Path("labels", f"{case}.nii"), label)
        if patient_id is None:
            save_array(Path("scans", f"{case}.nii"), image)
        else:
            volume = Volume(image, Grid.from_spacing(image.shape, (1, 1, 1)))
            write_classic_series(Path("scans", case), volume, patient=patient_id)


def get_subjects(dataset):
    return {case.name: case.patient for case in (*dataset.training, *dataset.test)}


@pytest.mark.parametrize(
    ("first", "second", "is_one_subject"),
    [
        ("sub-01_ses-1", "sub-01_ses-2", True),
        ("sub-01", "Sub-01_ses-pre_acq-tof_run-2_angio", True),
        ("sub-CTRL_ses-a", "sub-CTRL_run-1", True),
        ("siteA_sub-7_run-1", "siteA_sub-7_run-2", True),
        ("P7_session1", "P7_session2", True),
        ("mra_session1_p01", "mra_session2_p01", True),
        ("mra_session1_p01", "mra_session1_p02", False),
        ("ses1_007", "ses2_007", True),
        ("anna_ses1_run1", "anna_ses2_run2", True),
        ("anna_ses1_3T", "anna_ses2_7T", True),
        ("sub-01-tof1", "sub-01-tof2", True),
        ("sub02_run-1", "sub02_run-2", True),
        ("sub-AB_TOF", "sub-AB_MRA", True),
        ("sub-01-001", "sub-01-002", False),
        ("sub02_run-1", "sub03_run-1", False),
        ("sub-01_ses-1", "sub-010_ses-1", False),
        ("siteA_sub-7", "siteB_sub-7", False),
        ("sub-stroke_001", "sub-stroke_002", False),
        ("case_1", "case_2", False),
    ],
)
def test_names_group_cases(first, second, is_one_subject):
    cases = assign_subjects([Case(name, (Path("a.nii"),), None, {}) for name in (first, second)])
    assert (cases[0].patient == cases[1].patient) == is_one_subject


def test_import_applies_split_column():
    write_pairs(dict.fromkeys("abc"))
    table = Path("table.csv")
    table.write_text("case,Split,patient\na,train,P1\nb,Test,P2\nc,val,P1\n")
    directory = cvunet.import_dataset("./valid", "scans", "labels", metadata=table)
    assert [case.name for case in open_dataset(directory).test] == ["b"]
    with pytest.raises(CVUNetError, match="Omit --test-share"):
        cvunet.import_dataset("./twice", "scans", "labels", metadata=table, test_share=0.5)
    table.write_text(table.read_text().replace("P2", "P1"))
    with pytest.raises(CVUNetError, match="same subject"):
        cvunet.import_dataset("./leak", "scans", "labels", metadata=table)


@given(st.lists(st.sets(st.sampled_from("abcdefghijkl"), max_size=2), min_size=1, max_size=12))
def test_groups_are_the_connected_components(key_sets):
    roots = group_by_keys(
        {str(index): {("id", key) for key in keys} for index, keys in enumerate(key_sets)}
    )
    _, components = connected_components(
        np.array([[bool(first & second) for first in key_sets] for second in key_sets])
    )
    assert list(roots.values()) == [
        str(list(components).index(component)) for component in components
    ]


def test_import_and_splits_group_by_dicom_name_and_table():
    write_pairs(
        {"a": "MRN4711", "sub-1_ses-1": "MRN4711", "sub-1_ses-2": None, "z": None}
        | {"b": "MRN0815", "c": "", "d": "", "e": "anonymous", "f": "anonymous"}
    )
    table = write_workbook("t.xlsx", [["case", "Patient No"], ["sub-1_ses-2", 9042], ["z", 9042]])
    directory = cvunet.import_dataset("Study", "scans", "labels", metadata=table, test_share=0.3)
    dataset = open_dataset(directory)
    linked = {"a", "sub-1_ses-1", "sub-1_ses-2", "z"}
    assert get_subjects(dataset) == dict.fromkeys(linked, "a") | {name: name for name in "bcdef"}
    held_out_sets = [split["val"] for split in load_splits(Workspace.open("Study"))]
    for held_out in (*held_out_sets, [case.name for case in dataset.test]):
        assert linked.isdisjoint(held_out) or linked <= set(held_out)
    assert "9042" not in (directory / "cases.csv").read_text()


def test_constant_patient_id_warns_and_groups_no_cases(caplog):
    write_pairs(dict.fromkeys("abc", "TRIAL-7"))
    dataset = open_dataset(cvunet.import_dataset("Study", "scans", "labels"))
    assert get_subjects(dataset) == {name: name for name in "abc"}
    assert "3 cases (a, …) have the same DICOM PatientID" in caplog.text


def test_frequent_patient_id_is_ignored_if_other_identifiers_exist(caplog):
    dicom_keys = {f"case{index}": "constant" for index in range(9)} | {"other": "real"}
    assert not select_dicom_keys(dicom_keys, identified=dicom_keys)["case0"]
    assert not caplog.text
    assert select_dicom_keys(dicom_keys, identified=())["case0"]
    assert "count as one subject" in caplog.text


def test_load_splits_applies_workbook_and_rejects_subject_leakage():
    directory = write_dataset("Study", [make_tube_case(0)] * 4)
    rows = [["case_0", 77123, 1], ["case_1", 77123, 1], ["case_2", 2, 0], ["case_3", 3, 1]]
    write_workbook(directory / "Cases.xlsx", [["Case", "MRN", "include"], *rows])
    folds = [split["val"] for split in load_splits(Workspace.open("Study"))]
    assert folds == [["case_0", "case_1"], ["case_3"]]
    leaking = [{"train": ["case_0", "case_3"], "val": ["case_1"]}]
    (directory / "splits_final.json").write_text(json.dumps(leaking))
    with pytest.raises(CVUNetError, match=r"one subject .* \[\['case_0', 'case_1'\]\]"):
        load_splits(Workspace.open("Study"))
