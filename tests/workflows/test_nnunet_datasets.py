"""nnU-Net's dataset conventions, from planning to evaluation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    edit_plans,
    make_tube_case,
    read_mask,
    save_array,
    write_dataset,
)

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.labels import IGNORED
from cvunet.core.plans import Loss
from cvunet.io.tables import read_table
from cvunet.training.losses import compute_segmentation_loss


def train_small_model(name):
    cvunet.plan_and_preprocess(name, configurations=["3d_fast"])
    plans = edit_plans(
        name, "few", patch_size=[16] * 3, batch_size=4, schedule={"steps_per_epoch": 90}
    )
    return cvunet.train(name, "3d_fast", 0, plans=plans, epochs=1)


def update_description(directory, **entries):
    path = directory / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_ignored_voxels_affect_neither_loss_nor_gradient():
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 4, 4, 8, requires_grad=True)
    classes = torch.randint(3, (2, 4, 4, 8), dtype=torch.uint8)
    classes[..., 4:] = IGNORED
    settings = Loss(focal_gamma=1, peak_weight=1)
    loss = compute_segmentation_loss(logits, classes, None, settings, has_ignored=True)
    loss.backward()
    torch.testing.assert_close(
        loss, compute_segmentation_loss(logits[..., :4], classes[..., :4], None, settings)
    )
    assert not logits.grad[..., 4:].any()
    all_ignored = torch.full_like(classes, IGNORED)
    assert (
        compute_segmentation_loss(logits, all_ignored, None, settings, has_ignored=True).abs()
        < 1e-6
    )


def test_regions_and_ignore_label_apply_from_planning_to_evaluation():
    cases = []
    for seed in range(4):
        image, label = make_tube_case(seed, values=(1, 2))
        image += 300 * (label == 2)
        label[:, :, 16:] = 3
        cases.append((image, label))
    directory = write_dataset("Partly", cases)
    labels = {"background": 0, "vessels": [1, 2], "bright": 2, "ignore": 3}
    update_description(directory, labels=labels, regions_class_order=[1, 2])
    model = train_small_model("Partly")
    cvunet.predict_folder(cvunet.Predictor(model), directory / "imagesTr", "masks")
    # If `ignore` were learned as a class or background, tubes would be missed in that region.
    full_label, mask = make_tube_case(0, values=(1, 2))[1], read_mask(Path("masks/case_0.nii.gz"))
    assert (mask == full_label)[:, :, 16:][full_label[:, :, 16:] > 0].mean() > 0.9
    assert set(np.unique(mask)) == {0, 1, 2}
    summary = cvunet.evaluate(directory / "labelsTr", "masks", "scores")
    assert [entry["name"] for entry in summary["labels"].values()] == ["vessels", "bright"]
    assert summary["mean"]["dice"] > 0.9
    rows = read_table(Path("scores/metrics.csv"))
    assert [row["reference_voxels"] for row in rows[:2]] == ["112", "56"]
    assert cvunet.find_best_configuration("Partly").dice > 0.9
    cvunet.inspect_dataset("Partly", "page")
    assert read_table(Path("page/inspection.csv"))[0]["components"] == "2"


def test_evaluate_rejects_disjoint_label_values():
    save_array(Path("truth/a.nii"), 255 * make_tube_case(0)[1])
    save_array(Path("masks/a.nii"), make_tube_case(0)[1])
    with pytest.raises(CVUNetError, match="Use one value"):
        cvunet.evaluate("truth", "masks", "scores")


def test_commands_do_not_write_to_nnunet_raw_directory(tmp_path, monkeypatch):
    write_dataset("Dataset003_Theirs", [make_tube_case(seed) for seed in range(2)])
    nnunet_raw = (tmp_path / "raw").rename(tmp_path / "theirs")
    monkeypatch.setenv("nnUNet_raw", str(nnunet_raw))

    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in [nnunet_raw, *nnunet_raw.rglob("*")]}

    before = list_modification_times()
    cvunet.plan_and_preprocess(3, configurations=["3d_fast"])
    cvunet.train(3, "3d_fast", 0, minutes=0.01)
    cvunet.inspect_dataset(3, "page")
    assert list_modification_times() == before
