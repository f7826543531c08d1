"""Import of scans and labels as a raw dataset."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    AXIS_ORDERS,
    make_oblique_grid,
    make_tube_case,
    read_mask,
    reorient_volume,
    save_array,
)

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.datasets.dataset import open_dataset
from cvunet.datasets.scan_search import find_cases
from cvunet.io.images import write_volume
from cvunet.io.itk import to_image


def test_import_pairs_by_case_id_and_aligns_labels(tmp_path):
    (tmp_path / "scans").mkdir()
    for number in (2, 10, 1):
        image, label = (
            Volume(array, make_oblique_grid(array.shape))
            for array in make_tube_case(number, values=(255,))
        )
        sitk.WriteImage(to_image(image), tmp_path / "scans" / f"Sub-{number}_TOF.nrrd")
        write_volume(
            tmp_path / "masks" / f"seg_sub{number}.nii", reorient_volume(label, *AXIS_ORDERS[13])
        )
    dataset = open_dataset(cvunet.import_dataset("Mine", "scans", "masks"))
    assert dataset.labels.values == [0, 255]
    assert len(dataset.training) == 3
    for case in dataset.training:
        scan, classes = case.read(dataset.labels)
        np.testing.assert_array_equal(scan.channels[0] > 200, classes == 1)


def test_failed_import_lists_all_errors_and_writes_no_files(tmp_path):
    for name in "abc":
        image, label = make_tube_case(0)
        save_array(tmp_path / "scans" / f"{name}.nii", image)
        save_array(tmp_path / "masks" / f"{name}.nii", label, (1, 1, 1 if name == "a" else 2))
    with pytest.raises(CVUNetError, match=r"(?s)b.nii is offset.*c.nii is offset"):
        cvunet.import_dataset("Mine", "scans", "masks")
    assert not list((tmp_path / "raw").iterdir())
    (tmp_path / "masks" / "c.nii").unlink()
    with pytest.raises(CVUNetError, match=r"c\.nii has no label"):
        cvunet.import_dataset("Mine", "scans", "masks")


def test_import_requires_binarize_for_inconsistent_label_values(tmp_path):
    for value in (1, 255):
        for directory, array in zip(
            ("scans", "masks"), make_tube_case(0, values=(value,)), strict=True
        ):
            save_array(tmp_path / directory / f"{value}.nii", array)
    with pytest.raises(CVUNetError, match="--binarize"):
        cvunet.import_dataset("Mine", "scans", "masks")
    assert open_dataset(
        cvunet.import_dataset("Mine", "scans", "masks", binarize=True)
    ).labels.values == [0, 1]


def test_import_maps_labels_by_segment_name(tmp_path):
    image, label = make_tube_case(0, values=(1, 2))
    (tmp_path / "masks").mkdir()
    for case, names in {"a": ("R-ICA", "L-ICA"), "b": ("L-ICA", "R-ICA")}.items():
        save_array(tmp_path / "scans" / f"{case}.nii", image)
        stored = np.array([0, 1, 2] if case == "a" else [0, 2, 1], np.uint8)[label]
        segmentation = to_image(Volume(stored, Grid.from_spacing(label.shape, (1, 1, 1))))[
            1:, 5:, 2:
        ]
        for index, name in enumerate(names):
            for key, value in {"Name": name, "LabelValue": index + 1, "Layer": 0}.items():
                segmentation.SetMetaData(f"Segment{index}_{key}", str(value))
        sitk.WriteImage(segmentation, tmp_path / "masks" / f"{case}.seg.nrrd")
    directory = cvunet.import_dataset("Mine", "scans", "masks")
    assert open_dataset(directory).labels.names == ["background", "R-ICA", "L-ICA"]
    for case in "ab":
        np.testing.assert_array_equal(read_mask(directory / "labelsTr" / f"{case}.nii.gz"), label)
    (directory / "labelsTr" / "b.nii.gz").unlink()
    (tmp_path / "masks" / "b.seg.nrrd").rename(directory / "labelsTr" / "b.seg.nrrd")
    dataset = open_dataset(directory)
    np.testing.assert_array_equal(*(case.read(dataset.labels)[1] for case in dataset.training))


def test_import_ignores_sidecars_and_documentation_files(tmp_path, caplog):
    for name, array in zip(("scans", "masks"), make_tube_case(0), strict=True):
        directory = save_array(tmp_path / name / "sub-01_angio.nii.gz", array).parent
        (directory / "docs").mkdir()
        for stray in ("README", "docs/README.md", "sub-01_angio.json", "Thumbs.db", "qc.png"):
            (directory / stray).write_text("{}")
    dataset = open_dataset(cvunet.import_dataset("Mine", "scans", "masks"))
    assert [case.name for case in dataset.training] == ["sub-01_angio"]
    assert list(find_cases(Path("scans"))) == ["sub-01_angio"]
    assert "WARNING" not in caplog.text
