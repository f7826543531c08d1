"""Files written by release 0.4.0 load with every field and reproduce its results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import RELEASE_DIRECTORY, compute_max_difference, read_mask, read_weights

import cvunet
from cvunet.datasets.splits import load_splits
from cvunet.datasets.workspace import Workspace
from cvunet.io.findings import DetectionResult
from cvunet.io.tables import read_table

OPTIONS = {"device": "cpu", "float32": True}


@pytest.fixture(autouse=True)
def _copy_release(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def read_stored_json(relative_path):
    return json.loads((RELEASE_DIRECTORY / relative_path).read_text("utf-8"))


def assert_contains(actual, stored, location="root"):
    """Assert that every stored value is present and equal. A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(actual[key], value, f"{location}.{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(actual, stored, strict=True)):
            assert_contains(*pair, f"{location}[{index}]")
    else:
        assert actual == pytest.approx(stored, abs=1e-4), location


@pytest.mark.parametrize("name", ["default", "paper", "compact", "residual"])
def test_plans_keep_every_setting(name):
    plans = Workspace.open("Vessels").load_plans(name)
    stored = read_stored_json(f"preprocessed/Vessels/{name}.json")
    assert_contains(plans.model_dump(mode="json"), stored)


def test_splits_keep_their_cases():
    stored = read_stored_json("preprocessed/Vessels/splits_final.json")
    expected = [{side: fold[side] for side in ("train", "val")} for fold in stored]
    assert load_splits(Workspace.open("Vessels")) == expected


@pytest.mark.parametrize(
    ("name", "configuration"), [("compact", "3d_fast"), ("residual", "3d_fullres")]
)
def test_vessel_model_gives_the_same_mask_and_probabilities(name, configuration):
    model = f"results/Vessels/CVUNetTrainer__{name}__{configuration}"
    scan = "raw/Vessels/imagesTs/phantom_004_0000.nii.gz"
    prediction = cvunet.Predictor(model, **OPTIONS).predict(scan, probabilities=True)
    expected_mask = read_mask(Path(name, "phantom_004.nii.gz"))
    assert expected_mask.sum() > 30
    np.testing.assert_array_equal(prediction.label_map.array, expected_mask)
    with np.load(f"{name}/phantom_004.npz") as stored:
        np.testing.assert_allclose(prediction.probabilities, stored["probabilities"], atol=1e-3)


def test_validation_masks_give_the_same_ranking():
    selection = cvunet.find_best_configuration("Vessels", device="cpu")
    assert_contains(
        selection.model_dump(mode="json"), read_stored_json("results/Vessels/best.json")
    )


def test_cascade_gives_the_same_findings_and_mask():
    cvunet.predict_folder(cvunet.Predictor("cascade", **OPTIONS), "raw/Sacs/imagesTs", "output")
    stored = read_stored_json("findings/phantom_010.findings.json")
    actual = json.loads(Path("output/phantom_010.findings.json").read_text("utf-8"))
    assert len(stored["findings"]) == 1
    assert_contains(actual, stored)
    masks = [read_mask(Path(name, "phantom_010.nii.gz")) for name in ("output", "findings")]
    np.testing.assert_array_equal(*masks)


def test_findings_load_every_field_and_reproduce_scores():
    path = "findings/phantom_010.findings.json"
    assert_contains(
        DetectionResult.load(Path(path)).model_dump(mode="json"), read_stored_json(path)
    )
    summary = cvunet.evaluate_detection("raw/Sacs/labelsTs", "findings", "output")
    stored = read_stored_json("detection/summary.json")
    for key in ("lesion_sensitivity", "false_positives_per_case", "froc", "by_location"):
        assert_contains(summary[key], stored[key], key)


def test_masks_and_evaluation_remain_usable_as_inputs():
    expected = read_stored_json("evaluation/summary.json")["mean"]["dice"]
    summary = cvunet.evaluate("raw/Vessels/labelsTs", "compact", "output")
    assert summary["mean"]["dice"] == pytest.approx(expected)
    statistics = cvunet.compare(["evaluation", "output"], "comparison")
    means = [entry["mean"] for entry in statistics["descriptive"] if entry["metric"] == "dice"]
    assert means == pytest.approx([expected] * 2)
    assert cvunet.ensemble(["compact", "residual"], "ensemble") == ["phantom_004"]


def test_checkpoint_resumes_to_the_uninterrupted_result():
    models = [Path("interrupted"), Path("uninterrupted")]
    cvunet.train("Vessels", "3d_fast", 0, plans="compact", resume=True, output=models[0], **OPTIONS)
    actual, expected = (
        [float(row["loss"]) for row in read_table(model / "fold_0" / "log.csv", key="epoch")]
        for model in models
    )
    assert len(expected) == 3
    assert actual == pytest.approx(expected, rel=1e-3)
    assert compute_max_difference(*map(read_weights, models)) < 2e-3
