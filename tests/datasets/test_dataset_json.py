"""The entries of dataset.json."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from helpers import (
    make_tube_case,
    write_dataset,
)

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.datasets.dataset import open_dataset


def update_description(directory, **entries):
    path = directory / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_read_description_accepts_bom_and_crlf(small_dataset):
    expected, path = open_dataset(small_dataset), small_dataset / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert open_dataset(small_dataset) == expected


def test_open_dataset_resolves_and_validates_path_map(tmp_path, monkeypatch):
    source = write_dataset("Source", [make_tube_case(0), make_tube_case(1)])
    (mapped := tmp_path / "raw" / "Mapped").mkdir()
    shutil.copy(source / "dataset.json", mapped)
    monkeypatch.setenv("SCANS", str(source / "imagesTr"))
    cases = {
        name: {
            "images": [f"$SCANS/case_{index}_0000.nii.gz"],
            "label": f"../Source/labelsTr/case_{index}.nii.gz",
        }
        for index, name in enumerate("ba")
    }
    update_description(mapped, dataset=cases)
    dataset = open_dataset("Mapped")
    np.testing.assert_array_equal(dataset.training[0].read(dataset.labels)[1], make_tube_case(1)[1])
    update_description(mapped, dataset={"../up": cases["a"]})
    with pytest.raises(CVUNetError, match="not valid file names"):
        open_dataset("Mapped")
    update_description(mapped, dataset={"a": {"images": ["gone.nii"], "label": "lost.nii"}})
    with pytest.raises(CVUNetError, match=r"(?s)gone.nii.*lost.nii"):
        open_dataset("Mapped")


def test_open_dataset_reads_tiff_with_spacing_sidecar():
    directory = write_dataset("Tiff", [make_tube_case(0)])
    for name, array in zip(
        ("imagesTr/case_0_0000", "labelsTr/case_0"), make_tube_case(1), strict=True
    ):
        tifffile.imwrite(directory / f"{name}.tif", array)
        (directory / name).with_name("case_0.json").write_text('{"spacing": [2, 0.5, 0.4]}')
    update_description(directory, file_ending=".tif")
    dataset = open_dataset("Tiff")
    scan, classes = dataset.training[0].read(dataset.labels)
    np.testing.assert_array_equal(classes, make_tube_case(1)[1])
    np.testing.assert_allclose(scan.grid.spacing_mm, (2, 0.5, 0.4))


def test_planning_rejects_2d_dataset():
    directory = write_dataset("Flat", [tuple(array[4:5] for array in make_tube_case(0))])
    with pytest.raises(CVUNetError, match="2D slice"):
        cvunet.plan_and_preprocess("Flat")
    update_description(directory, file_ending=".png")
    with pytest.raises(CVUNetError, match="2D dataset"):
        cvunet.plan_and_preprocess("Flat")
