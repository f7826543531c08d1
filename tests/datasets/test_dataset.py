"""Lookup and layout checks of raw datasets."""

import shutil

import pytest
from helpers import (
    make_tube_case,
    save_array,
    write_dataset,
)

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.datasets.dataset import open_dataset


def test_open_dataset_accepts_name_number_or_path(small_dataset, monkeypatch):
    assert {
        open_dataset(name).directory
        for name in ("small", 7, "007", small_dataset.name, small_dataset)
    } == {small_dataset}
    with pytest.raises(CVUNetError, match=r"raw.*Dataset007_Small"):
        open_dataset("Smal")
    monkeypatch.setenv("nnUNet_raw", str(small_dataset.parent))
    monkeypatch.setenv("cvunet_raw", "elsewhere")
    assert open_dataset("Small").directory == small_dataset


def test_open_dataset_lists_all_layout_errors_and_ignores_hidden_files(small_dataset):
    (small_dataset / "labelsTr" / "phantom_000.nii.gz").unlink()
    (small_dataset / "imagesTr" / "phantom_001_0000.nii.gz").unlink()
    (small_dataset / "imagesTr" / "._phantom_002_0000.nii.gz").write_text("resource fork")
    with pytest.raises(
        CVUNetError, match=r"(?s)has 2 \w+:.*phantom_000.*no label.*phantom_001.*no image"
    ):
        open_dataset(small_dataset)


def test_planning_lists_layout_table_and_voxel_errors_together():
    directory = write_dataset("Invalid", [make_tube_case(seed) for seed in range(4)])
    (directory / "labelsTr" / "case_0.nii.gz").unlink()
    (directory / "cases.csv").write_text("case,exclude\ncase_3,perhaps")
    save_array(directory / "labelsTr" / "case_1.nii.gz", 255 * make_tube_case(1)[1])
    (directory / "imagesTr" / "case_2_0000.nii.gz").write_bytes(b"")
    causes = r"(?s)has 4 \w+:.*case_0.*no label.*exclude.*case_1.*\[255\].*case_2.*cannot be read"
    with pytest.raises(CVUNetError, match=causes):
        cvunet.plan_and_preprocess("Invalid")


def test_open_dataset_ignores_unpaired_files_in_other_formats():
    directory = write_dataset("Mixed", [make_tube_case(0)])
    (directory / "imagesTr" / "preview.tif").touch()
    for name, array in zip(
        ("imagesTr/b_0000.nii", "labelsTr/b.nii"), make_tube_case(1), strict=True
    ):
        save_array(directory / name, array)
    shutil.copytree(directory / "labelsTr", directory / "labelsTs")
    assert [case.name for case in open_dataset("Mixed").training] == ["b", "case_0"]
