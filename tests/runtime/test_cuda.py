"""Training and prediction on a CUDA GPU. Every test is skipped without one."""

import numpy as np
import pytest
import torch
from helpers import compute_max_difference, edit_plans, raise_at_sample, read_mask, read_weights

import cvunet
from cvunet.evaluation.metrics import compute_dice
from cvunet.io.tables import read_table
from cvunet.networks.trainers import BUILT_IN_TRAINERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


def predict_probabilities(model, scan, **options):
    return cvunet.Predictor(model, **options).predict(scan, probabilities=True).probabilities


def read_log(model):
    return read_table(model / "fold_0" / "log.csv", key="epoch")


@pytest.mark.parametrize(
    ("trainer", "configuration"),
    [("CVUNetTrainer", "3d_fast")]
    + [(name, "3d_fullres") for name in BUILT_IN_TRAINERS if "Cascade" not in name],
)
def test_trainer_learns_on_cuda_and_agrees_with_cpu(small_dataset, trainer, configuration):
    changes = {"patch_size": [32, 32, 32], "schedule": {"steps_per_epoch": 100}}
    plans = edit_plans("Small", "cuda", configuration, **changes)
    model = cvunet.train("Small", configuration, 0, trainer=trainer, plans=plans, epochs=3)
    assert float(read_log(model)[-1]["validation_dice"]) > 0.6
    scan = min(small_dataset.glob("imagesTs/*"))
    expected = predict_probabilities(model, scan, device="cpu", float32=True)
    full_precision = predict_probabilities(model, scan, device="cuda", float32=True)
    mixed = predict_probabilities(model, scan, device="cuda")
    # TF32 would cause errors above this tolerance.
    assert np.abs(full_precision - expected).max() < 3e-4
    assert compute_dice(mixed[1] > 0.5, expected[1] > 0.5) > 0.99


def test_bundled_model_agrees_with_cpu_under_mirroring(small_dataset):
    scan = min(small_dataset.glob("imagesTs/*"))
    masks = [
        predict_probabilities("bundled", scan, device=device, tta=True)[1] > 0.5
        for device in ("cpu", "cuda")
    ]
    assert compute_dice(*masks) > 0.99


@pytest.mark.parametrize("resume_device", ["cuda", "cpu"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "soap"])
def test_cuda_checkpoint_resumes_with_the_same_losses(
    small_dataset, monkeypatch, optimizer, resume_device
):
    plans = edit_plans("Small", "resumed", source="tiny", schedule={"optimizer": optimizer})
    options = {"plans": plans, "epochs": 2, "float32": True}
    expected = cvunet.train("Small", "3d_fast", 0, output="uninterrupted", **options)
    with monkeypatch.context() as patch:
        raise_at_sample(patch, 13, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            cvunet.train("Small", "3d_fast", 0, output="resumed", **options)
    actual = cvunet.train(
        "Small", "3d_fast", 0, output="resumed", resume=True, device=resume_device, **options
    )
    losses = [[float(row["loss"]) for row in read_log(model)] for model in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert compute_max_difference(read_weights(actual), read_weights(expected)) < 0.1


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_cascade_trains_on_cuda_and_agrees_with_cpu(tmp_path, recipe):
    dataset = cvunet.make_phantom_dataset("Sacs", 10, shape=(56, 72, 64), aneurysms=True)
    cvunet.plan_and_preprocess("Sacs", plans=recipe, configurations=["3d_cascade"])
    model = cvunet.train("Sacs", "3d_cascade", "all", plans=recipe, minutes=0.5)
    scan = dataset / "imagesTr" / "phantom_000_0000.nii.gz"
    expected, actual = (
        predict_probabilities(model, scan, device=device, float32=True)[1]
        for device in ("cpu", "cuda")
    )
    assert np.abs(actual - expected).max() < 0.01
    if recipe == "default":
        assert actual[read_mask(dataset / "labelsTr" / "phantom_000.nii.gz") > 0].max() > 0.5
