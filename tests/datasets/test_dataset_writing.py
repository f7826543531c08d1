"""Creation and replacement of raw datasets."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    make_tube_case,
    read_mask,
    save_array,
    write_dataset,
)

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.datasets.dataset import open_dataset


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_existing_dataset_is_rejected_without_overwrite(tmp_path):
    directory = write_dataset("Mine", [make_tube_case(0)])
    with pytest.raises(CVUNetError, match="exists already"):
        cvunet.import_dataset("Mine", directory / "imagesTr", directory / "labelsTr")
    with pytest.raises(CVUNetError, match="exists already"):
        cvunet.make_phantom_dataset("Mine")


def test_overwrite_replaces_dataset_and_deletes_only_recorded_files():
    options = {"test_cases": 0, "shape": (16, 16, 16)}
    directory = cvunet.make_phantom_dataset("Mine", 3, **options)
    (directory / "notes.csv").write_text("mine")
    edited = save_array(
        directory / "labelsTr" / "phantom_002.nii.gz", np.ones((16, 16, 16), np.uint8)
    )
    before = read_files(directory)
    with pytest.raises(CVUNetError, match=r"labelsTr/phantom_002\.nii\.gz"):
        cvunet.make_phantom_dataset("Mine", 1, overwrite=True, **options)
    with pytest.raises(CVUNetError, match="contains an input"):
        cvunet.import_dataset("Mine", directory / "imagesTr", "labels", overwrite=True)
    assert read_files(directory) == before
    edited.unlink()
    cvunet.make_phantom_dataset("Mine", 1, seed=1, overwrite=True, **options)
    expected = cvunet.make_phantom_dataset("Expected", 1, seed=1, **options)
    assert sorted(read_files(directory).values()) == sorted(
        [*read_files(expected).values(), b"mine"]
    )


def test_import_rejects_user_case_before_reading_any_scan(monkeypatch):
    directory = write_dataset("Mine", [make_tube_case(0)] * 2)
    for name, array in zip(("scans", "labels"), make_tube_case(1), strict=True):
        save_array(Path(name, "case_0.nii"), array)
    with monkeypatch.context() as patch:
        patch.setattr("cvunet.workflows.import_dataset.read_scan", None)
        with pytest.raises(CVUNetError, match=r"\['imagesTr/case_1_0000\.nii\.gz', 'labelsTr"):
            cvunet.import_dataset("Mine", "scans", "labels", overwrite=True)
    for path in directory.glob("*/case_1*"):
        path.unlink()
    (case,) = open_dataset(
        cvunet.import_dataset("Mine", "scans", "labels", overwrite=True)
    ).training
    np.testing.assert_array_equal(read_mask(case.label), make_tube_case(1)[1])
