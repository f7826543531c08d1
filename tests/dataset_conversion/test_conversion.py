"""The converter scripts, on mocks of the public datasets' layouts."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import make_tube_case, save_array

from cvunet.datasets.dataset import open_dataset
from cvunet.datasets.splits import load_splits
from cvunet.datasets.workspace import Workspace
from cvunet.morphology.masks import label_components

SCRIPTS = Path(__file__).parents[2] / "dataset_conversion"


def convert_directories(script, *options):
    subprocess.run(
        [sys.executable, SCRIPTS / script, "--images", "in", "--labels", "gt", *options], check=True
    )


def test_csd_splits_into_27_9_9(tmp_path):
    for index in range(47):
        image, label = make_tube_case(index, values=(255 if index % 2 else 1,))
        save_array(
            tmp_path / "in" / f"IXI{index:03}-IOP-1158-MRA.nii.gz", image, (0.8, 0.264, 0.264)
        )
        if index < 45:
            save_array(
                tmp_path / "gt" / f"IXI{index:03}-IOP-1158-MRA_GT.nii.gz",
                label,
                (0.8, 0.264, 0.264),
            )
    convert_directories("convert_csd.py")
    workspace = Workspace.open("CSD")
    assert [(len(split["train"]), len(split["val"])) for split in load_splits(workspace)] == [
        (27, 9)
    ] * 4
    assert len(workspace.dataset.test) == 9
    for case in workspace.dataset.test:
        scan, classes = case.read(workspace.dataset.labels)
        np.testing.assert_array_equal(scan.channels[0] > 200, classes == 1)
        assert case.metadata["site"] == "IOP"


def test_mld_splits_into_85_and_22(tmp_path):
    for index in range(107):
        image, label = make_tube_case(index, values=(1, 2))
        save_array(tmp_path / "in" / f"p{index}.nii.gz", 400 - image)
        save_array(tmp_path / "gt" / f"p{index}_seg.nii.gz", label)
    convert_directories("convert_mld.py")
    dataset = open_dataset("MLD")
    assert (len(dataset.training), len(dataset.test)) == (85, 22)
    assert dataset.labels.names == ["background", "MCA", "LSA"]


def convert_download(script, *arguments):
    return subprocess.run(
        [sys.executable, SCRIPTS / script, *arguments], capture_output=True, text=True
    )


def test_adam_groups_baseline_and_follow_up(tmp_path):
    for index, name in enumerate(["10001", "10002", "10021B", "10021F", "10022B", "10022F"]):
        image, label = make_tube_case(index, values=(1, 2))
        save_array(tmp_path / "adam" / name / "pre" / "TOF.nii.gz", image)
        save_array(tmp_path / "adam" / name / "aneurysms.nii.gz", label * (index > 1))
    assert convert_download("convert_adam.py", "adam").returncode == 0
    dataset = open_dataset("ADAM")
    assert dataset.labels.aneurysm_values == [1]
    assert dataset.labels.treated_values == [2]
    assert len({case.patient for case in dataset.training + dataset.test}) == 4
    assert dataset.test
    assert not {case.patient for case in dataset.training} & {case.patient for case in dataset.test}


def test_lausanne_merges_lesions_and_ignores_brain_mask(tmp_path):
    masks = tmp_path / "bids" / "derivatives" / "manual_masks"
    sessions = {"sub-001_ses-1": 0, "sub-013_ses-1": 2, "sub-013_ses-2": 1, "sub-450_ses-1": 1}
    for name, lesions in {**sessions, "sub-470_ses-1": 0, "sub-482_ses-1": 0}.items():
        image, label = make_tube_case(0, values=(1, 2))
        directory = Path(*name.split("_"), "anat")
        save_array(tmp_path / "bids" / directory / f"{name}_angio.nii.gz", image)
        save_array(masks / directory / f"{name}_desc-brain_mask.nii.gz", image)
        for value in range(1, lesions + 1):
            save_array(
                masks / directory / f"{name}_desc-Lesion_{value}_mask.nii.gz",
                label * (label == value),
            )
    (masks / "sub-450").rename(tmp_path / "aside")
    assert "sub-450" in convert_download("convert_lausanne.py", "bids").stderr
    (tmp_path / "aside").rename(masks / "sub-450")
    participants = "participant_id\tgroup\nsub-001\tcontrol\nsub-470\tpatient\n"
    (tmp_path / "bids" / "participants.tsv").write_text(participants)
    result = convert_download("convert_lausanne.py", "bids")
    assert result.returncode == 0
    assert "sub-482_ses-1 is excluded" in result.stdout + result.stderr
    dataset = open_dataset("Lausanne")
    cases = {case.name: case for case in dataset.training + dataset.test}
    assert {
        key: label_components(case.read(dataset.labels)[1])[1] for key, case in cases.items()
    } == sessions
    kinds = [cases[name].metadata["masks"] for name in sessions]
    assert kinds == ["empty", "spheres", "spheres", "voxelwise"]


@pytest.mark.parametrize("layout", ["4D", "one file per channel"])
def test_decathlon_converts_4d_and_per_channel_layouts(tmp_path, layout):
    task = tmp_path / "Task01_Old"
    for part, name in [("Tr", "old_001"), ("Tr", "old_002"), ("Ts", "old_003")]:
        image, label = make_tube_case(0, values=(1, 2))
        paths = [
            save_array(task / f"images{part}/{name}_000{index}.nii.gz", image + 500 * index)
            for index in (0, 1)
        ]
        (task / f"images{part}" / f"._{name}.nii.gz").write_text("resource fork")
        if layout == "4D":
            nib.concat_images(list(map(nib.load, paths))).to_filename(
                paths[0].with_name(f"{name}.nii.gz")
            )
            for path in paths:
                path.unlink()
        if part == "Tr":
            save_array(task / "labelsTr" / f"{name}.nii.gz", label)
    description = {
        "modality": {"0": "T1", "1": "T2"},
        "labels": {"0": "background", "1": "a", "2": "b"},
    }
    (task / "dataset.json").write_text(json.dumps(description))
    assert convert_download("convert_decathlon.py", task).returncode == 0
    dataset = open_dataset("Decathlon")
    assert (dataset.channels, dataset.labels.names) == (("T1", "T2"), ["background", "a", "b"])
    assert [(case.name, case.label) for case in dataset.test] == [("old_003", None)]
    scan, classes = dataset.training[1].read(dataset.labels)
    np.testing.assert_array_equal(scan.channels, [image, image + 500])
    np.testing.assert_array_equal(classes, label)


@pytest.mark.parametrize("layout", ["{center}/{kind}", "{kind}/{center}"])
def test_costa_preserves_centers_and_test_split(tmp_path, layout):
    for center, part, name in [
        ("LocH1", "Tr", "01"),
        ("IXI-Guys", "Tr", "01"),
        ("LocH1", "Ts", "02"),
    ]:
        for kind, array in zip(("images", "labels"), make_tube_case(0), strict=True):
            directory = tmp_path / "costa" / layout.format(center=center, kind=kind + part)
            save_array(directory / f"{name}.nii.gz", array)
    assert convert_download("convert_costa.py", "costa").returncode == 0
    dataset = open_dataset("COSTA")
    centers = {case.name: case.metadata["centre"] for case in dataset.training}
    assert centers == {"IXI-Guys_01": "IXI-Guys", "LocH1_01": "LocH1"}
    assert [case.name for case in dataset.test] == ["02"]


def test_topcow_remaps_label_15_pairs_sides_and_shares_test_patients(tmp_path):
    test_subjects = []
    for modality, flags, last_value in (("mr", [], 13), ("ct", ["--original-values"], 15)):
        for index in range(10):
            image, label = make_tube_case(index, values=(2, 3, 15))
            save_array(tmp_path / f"cow/imagesTr/topcow_{modality}_{index:03}_0000.nii.gz", image)
            save_array(
                tmp_path / f"cow/cow_seg_labelsTr/topcow_{modality}_{index:03}.nii.gz", label
            )
        options = "--modality", modality, "--name", modality, *flags
        assert convert_download("convert_topcow.py", "cow", *options).returncode == 0
        dataset = open_dataset(modality)
        test_subjects.append([case.name[-3:] for case in dataset.test])
        assert (len(dataset.training), dataset.labels.values[-2:]) == (8, [12, last_value])
        assert dataset.test[0].read(dataset.labels)[1].max() == 13
    assert test_subjects[0] == test_subjects[1] != []
    expected_permutation = [0, 1, 3, 2, 6, 7, 4, 5, 9, 8, 10, 12, 11, 13]
    assert dataset.labels.compute_mirror_permutation() == expected_permutation
