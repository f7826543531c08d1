import pickle
import re
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from helpers import (
    compute_max_difference,
    edit_plans,
    make_tube_case,
    raise_at_sample,
    read_mask,
    read_weights,
    save_array,
    write_dataset,
)

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.dataloading.patch_sampling import PatchSampler
from cvunet.datasets.workspace import Workspace
from cvunet.evaluation.metrics import compute_dice
from cvunet.inference.model_directory import ModelDirectory
from cvunet.io.tables import read_table
from cvunet.networks.trainers import BUILT_IN_TRAINERS, CVUNetTrainer
from cvunet.training import run_directory


def train_small_model(fold=0, **options):
    return cvunet.train("Small", "3d_fast", fold, **{"plans": "tiny", "device": "cpu", **options})


def test_train_learns_and_logs_dice_of_validation_masks(trained_model, small_dataset):
    fold = trained_model / "fold_0"
    rows = read_table(fold / "log.csv", key="epoch")
    (mask,) = (fold / "validation").glob("*.nii.gz")
    score = compute_dice(read_mask(small_dataset / "labelsTr" / mask.name) > 0, read_mask(mask) > 0)
    assert score > 0.7
    assert float(rows[-1]["validation_dice"]) == pytest.approx(score)
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert (fold / "progress.png").read_bytes().startswith(b"\x89PNG")


class DropoutTrainer(cvunet.Trainer):
    side_multiple = smallest_side = 4

    def build_network(self):
        layers = torch.nn.Conv3d(1, 8, 3, padding=1), torch.nn.Dropout(), torch.nn.Conv3d(8, 2, 1)
        return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("trainer", ["CVUNetTrainer", "DropoutTrainer"])
def test_resumed_run_equals_uninterrupted_run(small_dataset, monkeypatch, trainer):
    monkeypatch.setitem(BUILT_IN_TRAINERS, "DropoutTrainer", DropoutTrainer)
    plans = edit_plans("Small", "two", source="tiny", batch_size=2, schedule={"steps_per_epoch": 1})
    options = {"trainer": trainer, "plans": plans}
    uninterrupted = train_small_model(epochs=3, seed=5, output="uninterrupted", **options)
    with monkeypatch.context() as patch:
        raise_at_sample(patch, 5, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            train_small_model(epochs=3, seed=5, output="resumed", **options)
    with pytest.raises(CVUNetError, match="unfinished"):
        cvunet.Predictor("resumed")
    resumed = train_small_model(resume=True, output="resumed", **options)
    for checkpoint in ("final", "best"):
        assert (
            compute_max_difference(
                read_weights(uninterrupted, 0, checkpoint), read_weights(resumed, 0, checkpoint)
            )
            == 0
        )
    logs = [
        [row["loss"] for row in read_table(model / "fold_0" / "log.csv", key="epoch")]
        for model in (uninterrupted, resumed)
    ]
    assert logs[0] == logs[1]


def test_train_replaces_model_only_with_overwrite(small_dataset):
    model = train_small_model(epochs=1)
    first = read_weights(model)
    with pytest.raises(CVUNetError, match="--overwrite"):
        train_small_model(epochs=1, seed=1)
    with pytest.raises(CVUNetError, match="does not exist"):
        train_small_model(epochs=1, overwrite=True, pretrained_weights="missing.pt")
    train_small_model(resume=True)
    assert compute_max_difference(first, read_weights(model)) == 0
    train_small_model(epochs=1, seed=1, overwrite=True)
    assert compute_max_difference(first, read_weights(model)) > 0


def test_train_rejects_changed_cases_or_plans_for_existing_model(small_dataset):
    train_small_model(epochs=1)
    save_array(
        small_dataset / "labelsTr" / "phantom_001.nii.gz",
        read_mask(small_dataset / "labelsTr" / "phantom_002.nii.gz"),
        (0.8,) * 3,
    )
    with pytest.raises(CVUNetError, match="have changed"):
        train_small_model(epochs=2, resume=True)
    edit_plans("Small", "tiny", source="tiny", preprocessing={"spacing_mm": [1, 1, 1]})
    with pytest.raises(CVUNetError, match=r"fold_0.*preprocessing"):
        train_small_model(1, epochs=1)


def test_train_preserves_checkpoints_that_cannot_be_resumed(small_dataset, trained_model, tmp_path):
    foreign = tmp_path / "external" / "fold_0" / "checkpoint_final.pth"
    foreign.parent.mkdir(parents=True)
    foreign.write_text("weights")
    with pytest.raises(CVUNetError, match="not cvunet's"):
        train_small_model(epochs=1, output="external", overwrite=True)
    shutil.copytree(
        trained_model, "best", ignore=shutil.ignore_patterns("*final*", "*latest*", "*previous*")
    )
    with pytest.raises(CVUNetError, match="no latest checkpoint"):
        train_small_model(plans="short", output="best", resume=True)
    assert foreign.exists()
    assert read_weights(tmp_path / "best", 0, "best")


def test_resume_extends_finished_fold(small_dataset):
    train_small_model(epochs=1)
    rows = read_table(train_small_model(epochs=2, resume=True) / "fold_0" / "log.csv", key="epoch")
    assert [row["step"] for row in rows] == ["3", "6"]


def test_train_rejects_locked_fold(small_dataset, tmp_path):
    with (
        run_directory.lock_fold(tmp_path / "model" / "fold_0"),
        pytest.raises(CVUNetError, match="Another process"),
    ):
        train_small_model(epochs=1, output="model")


def test_divergence_error_names_learning_rate(small_dataset, tmp_path):
    plans = edit_plans("Small", "divergent", source="tiny", schedule={"learning_rate": 1e30})
    with pytest.raises(CVUNetError, match=r"not finite.*learning rate"):
        train_small_model(plans=plans, epochs=3, output="model")
    assert not list((tmp_path / "model").glob("*/checkpoint_final*"))


def test_divergence_error_identifies_non_finite_input(small_dataset, monkeypatch):
    get_sample = PatchSampler.__call__

    def get_corrupt_sample(sampler, index):
        image, *targets = get_sample(sampler, index)
        return image * (np.nan if index == 4 else 1), *targets

    monkeypatch.setattr(PatchSampler, "__call__", get_corrupt_sample)
    with pytest.raises(CVUNetError, match="at step 2: a patch contains NaN"):
        train_small_model(epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1, "minutes": 1}, "not both"),
        ({"resume": True, "overwrite": True}, "not both"),
        ({"epochs": 0}, "`epochs` must be finite and above 0, got 0"),
        ({"minutes": float("nan")}, "`minutes` must be finite and above 0, got nan"),
        ({"seed": -1}, "`seed` must be at least 0, got -1"),
    ],
)
def test_train_rejects_invalid_options(options, message):
    with pytest.raises(CVUNetError, match=message):
        train_small_model(**options)


def test_time_limited_run_writes_validated_model(small_dataset):
    model = train_small_model(minutes=0.02)
    assert read_table(model / "fold_0" / "log.csv", key="epoch")[-1]["validation_dice"]
    assert ModelDirectory.open(model).list_folds() == ["0"]


@pytest.mark.parametrize("configuration", ["3d_fast", "3d_fullres"])
def test_every_planned_parameter_receives_gradient(small_dataset, configuration):
    network = CVUNetTrainer(
        Workspace.open("Small").load_plans("default").get_configuration(configuration), 2, 3
    ).build_network()
    outputs = network.train()(torch.randn(2, 2, 16, 16, 16))
    sum(output.sum() for output in outputs).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize(
    ("trainer", "recipe"),
    [(name, "paper") for name in BUILT_IN_TRAINERS if "Cascade" not in name]
    + [("CVUNetTrainer", "default"), ("UNetTrainer", "default")],
)
def test_trainer_supports_odd_shapes_multiple_channels_and_label_gaps(trainer, recipe):
    cases = [make_tube_case(seed, shape=(13, 21, 27), values=(2, 300)) for seed in range(2)]
    cases = [(image[None].repeat(3, axis=0), label) for image, label in cases]
    directory = write_dataset(
        "Odd", cases, {"a": 2, "b": 300}, ("x", "y", "z"), [(2, 0.7, 0.7)] * 2
    )
    cvunet.plan_and_preprocess("Odd", plans=recipe)
    edit_plans("Odd", recipe, "3d_fullres", recipe, schedule={"steps_per_epoch": 1})
    model = cvunet.train("Odd", "3d_fullres", "all", trainer=trainer, plans=recipe, epochs=1)
    prediction = cvunet.Predictor(model, postprocessing=()).predict(
        sorted((directory / "imagesTr").glob("case_0_*")), probabilities=True
    )
    assert prediction.probabilities.shape == (3, 13, 21, 27)
    expected = np.array([0, 2, 300])[prediction.probabilities.argmax(axis=0)]
    np.testing.assert_array_equal(prediction.label_map.array, expected)


def test_trained_model_writes_the_dataset_label_values():
    cases = [make_tube_case(seed, values=(2, 300)) for seed in range(2)]
    cases = [(image + 200 * (label == 300), label) for image, label in cases]
    directory = write_dataset("Gaps", cases, {"a": 2, "b": 300})
    cvunet.plan_and_preprocess("Gaps", configurations=["3d_fast"])
    schedule = {"steps_per_epoch": 60}
    edit_plans("Gaps", "short", patch_size=[16, 16, 16], batch_size=2, schedule=schedule)
    model = cvunet.train("Gaps", "3d_fast", "all", plans="short", epochs=1)
    mask = cvunet.Predictor(model).predict(directory / "imagesTr" / "case_0_0000.nii.gz").label_map
    assert min(compute_dice(mask.array == value, cases[0][1] == value) for value in (2, 300)) > 0.5


def test_resume_without_checkpoint_warns_that_it_starts_from_step_zero(small_dataset, caplog):
    train_small_model(epochs=1, resume=True)
    assert "starts from step 0" in caplog.text


def test_partial_pretrained_weights_log_unused_fraction(small_dataset, caplog):
    train_small_model(epochs=1, pretrained_weights="bundled")
    percentage = re.search(r"pretrained tensors \(([\d.]+)%", caplog.text)[1]
    assert float(percentage) < 50
    assert "spacing_mm, spacing_tolerance, normalization" in caplog.text


def test_quiet_training_prints_nothing(small_dataset):
    arguments = "-m cvunet Small 3d_fast 0 -p tiny --epochs 1 --quiet --val_best"
    process = subprocess.run([sys.executable, *arguments.split()], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_fine_tuning_starts_from_pretrained_weights(small_dataset, trained_model, tmp_path):
    plans = edit_plans("Small", "frozen", source="tiny", schedule={"learning_rate": 1e-9})
    source, key = read_weights(trained_model, 0, "best"), "network.stem.0.weight"
    torch.save(
        {"state_dict": {name.replace("network.", "module."): source[name] for name in source}},
        "external.pt",
    )
    for weights in (trained_model, trained_model / "fold_0", "external.pt"):
        tuned = train_small_model(plans=plans, epochs=1, pretrained_weights=weights, overwrite=True)
        torch.testing.assert_close(read_weights(tuned)[key], source[key])
    with pytest.raises(CVUNetError, match="fold 1 validates on"):
        train_small_model(1, epochs=1, pretrained_weights=trained_model)
    with pytest.raises(CVUNetError, match="matches only"):
        train_small_model(trainer="UNetTrainer", epochs=1, pretrained_weights=trained_model)
    (tmp_path / "object.pt").write_bytes(pickle.dumps(tmp_path, protocol=2))
    with pytest.raises(CVUNetError, match="pickled objects"):
        train_small_model(epochs=1, pretrained_weights="object.pt")


def test_entry_point_registers_trainer(small_dataset, tmp_path, monkeypatch):
    (tmp_path / "plain_nets.py").write_text(
        textwrap.dedent("""
            import cvunet, torch

            class PlainTrainer(cvunet.Trainer):
                def build_network(self):
                    return torch.nn.Conv3d(self.channels, self.classes, 3, padding=1)
        """)
    )
    (metadata := tmp_path / "plain_nets-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plain-nets\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[cvunet.trainers]\nPlainTrainer = plain_nets:PlainTrainer\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        model = train_small_model(trainer="PlainTrainer", epochs=1)
        assert read_weights(model)["network.weight"].shape == (2, 1, 3, 3, 3)
        assert cvunet.Predictor(model).predict(
            next((small_dataset / "imagesTs").iterdir())
        ).mask.GetSize() == (46, 52, 40)
    del sys.modules["plain_nets"]
    with pytest.raises(CVUNetError, match="no trainer 'PlainTrainer'"):
        cvunet.Predictor(model)
