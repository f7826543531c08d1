import json
import shutil
import sys

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from dicom_files import write_classic_series
from helpers import (
    compute_max_difference,
    edit_plans,
    kill_and_compare,
    read_mask,
    read_weights,
    reorient_volume,
    save_array,
    set_data_directories,
)

import cvunet
from cvunet.cli import prediction as prediction_commands
from cvunet.cli import training as training_commands
from cvunet.core.geometry import Volume
from cvunet.core.labels import IGNORED
from cvunet.datasets.dataset import open_dataset
from cvunet.datasets.splits import select_cutoff_cases
from cvunet.datasets.workspace import Workspace
from cvunet.inference.detection.vessel_model import VesselModel
from cvunet.inference.model_directory import ModelDirectory
from cvunet.inference.validation_directory import read_recorded_cases
from cvunet.io.findings import DetectionResult
from cvunet.io.images import read_volume, write_volume
from cvunet.runtime.devices import DeviceContext
from cvunet.training.cascade.candidate_source import select_vessel_folds
from cvunet.training.cascade.voi_task import VoiTask
from cvunet.training.loop import TrainingLoop
from cvunet.training.run_directory import read_last_state

SHAPE = (56, 72, 64)


def write_short_plans(name, source, steps, **changes):
    """Write the plans `name`: `source` with small batches and two epochs of `steps` per stage."""
    schedule = {"steps_per_epoch": steps, "epochs": 2}
    workspace = Workspace.open("Aneurysms")
    plans = json.loads(workspace.get_plans_path(source).read_text("utf-8"))
    screening = plans["configurations"]["3d_cascade"]["cascade"]["screening"]
    screening["schedule"] |= schedule
    return edit_plans(
        "Aneurysms",
        name,
        "3d_cascade",
        source,
        batch_size=8,
        schedule=schedule,
        cascade={"screening": screening | {"batch_size": 8, "most_kept": 8}},
        **changes,
    )


@pytest.fixture(scope="module")
def _trained_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("aneurysm_dataset")
    with pytest.MonkeyPatch.context() as patch:
        set_data_directories(root, patch)
        cvunet.make_phantom_dataset("Aneurysms", 10, test_cases=12, shape=SHAPE, aneurysms=True)
        for recipe in ("default", "paper"):
            cvunet.plan_and_preprocess("Aneurysms", plans=recipe, configurations=["3d_cascade"])
            write_short_plans(f"tiny_{recipe}", recipe, 2)
        plans = write_short_plans("short", "default", 110)
        cvunet.train("Aneurysms", "3d_cascade", "all", plans=plans, output=root / "model")
    return root


@pytest.fixture
def aneurysm_dataset(_trained_root, tmp_path):
    """Copy the planned dataset, and a cascade trained on it as `model`. Return the raw dataset."""
    shutil.copytree(_trained_root, tmp_path, dirs_exist_ok=True)
    return tmp_path / "raw" / "Aneurysms"


def test_cascade_learns_and_writes_every_output(aneurysm_dataset, tmp_path):
    assert (
        prediction_commands.run_predict(
            ["-i", str(aneurysm_dataset / "imagesTs"), "-o", "out", "-m", "model"]
        )
        == 0
    )
    summary = cvunet.evaluate_detection(aneurysm_dataset / "labelsTs", "out", "scores")
    assert summary["froc"]["sensitivity_at"]["1"] >= 0.7
    assert summary["lesion_sensitivity"]["count"] >= 2
    assert set(summary["by_location"]) <= {"fork", "side wall"}
    located_count = sum(group["total"] for group in summary["by_location"].values())
    assert located_count == summary["lesion_sensitivity"]["total"]
    for case in open_dataset("Aneurysms").test:
        result = DetectionResult.load(tmp_path / "out" / f"{case.name}.findings.json")
        assert all(finding.score >= result.cutoff for finding in result.findings)
        assert all(finding.score < result.cutoff for finding in result.below_cutoff)
        volume = read_mask(tmp_path / "out" / f"{case.name}.nii.gz").sum() * 0.5**3
        assert volume == pytest.approx(
            sum(finding.volume_mm3 for finding in result.findings), abs=0.1
        )
        markups = json.loads((tmp_path / "out" / f"{case.name}.mrk.json").read_text())["markups"]
        centers = [list(finding.center_lps_mm) for finding in result.findings]
        assert [box["center"] for box in markups[1:]] == centers
        page = (tmp_path / "out" / f"{case.name}.html").read_text("utf-8")
        assert page.count("<img") == 1 + len(centers)
        assert "under 25 mm" in page
    assert len(read_recorded_cases(tmp_path / "model" / "fold_all" / "validation")) == 2
    model = ModelDirectory.open(tmp_path / "model")
    network = model.load_network(model.find_weights()["all"])
    screening, localization = network.screening.state_dict(), network.localisation.state_dict()
    assert screening
    torch.testing.assert_close(screening, localization, rtol=0, atol=0)


def test_findings_are_invariant_to_axis_order_and_spacing(aneurysm_dataset, tmp_path):
    predictor, path = (
        cvunet.Predictor("model", cutoff=0.01),
        open_dataset("Aneurysms").test[0].images[0],
    )
    plain = predictor.predict(path, probabilities=True)
    assert plain.probabilities[1].max() == pytest.approx(plain.findings[0].score, abs=0.05)
    write_volume(
        tmp_path / "reoriented.nii",
        reorient_volume(read_volume(path), (2, 0, 1), (True, True, False)),
    )
    assert predictor.predict("reoriented.nii").findings == plain.findings
    image = sitk.ReadImage(path, sitk.sitkFloat32)
    finer = sitk.Resample(
        image,
        [88, 99, 60],
        sitk.Transform(),
        sitk.sitkBSpline,
        image.GetOrigin(),
        [0.36, 0.36, 0.46],
    )
    resampled = predictor.predict(finer)
    best = np.array(plain.findings[0].center_lps_mm)
    near = min(resampled.findings, key=lambda finding: np.linalg.norm(best - finding.center_lps_mm))
    np.testing.assert_allclose(near.center_lps_mm, best, atol=1)
    assert resampled.mask[finer.TransformPhysicalPointToIndex(near.center_lps_mm)] == 1


def test_scan_without_vessel_tree_is_an_error(aneurysm_dataset, tmp_path, capsys):
    noise = np.random.default_rng(0).normal(300, 30, SHAPE).astype(np.float32)
    save_array(tmp_path / "in" / "noise.nii.gz", noise, (0.5,) * 3)
    shutil.copy(open_dataset("Aneurysms").test[0].images[0], tmp_path / "in" / "valid.nii.gz")
    assert prediction_commands.run_predict(["-i", "in", "-o", "out", "-m", "model"]) == 1
    assert "No vessel tree" in capsys.readouterr().err
    assert {path.name.split(".")[0] for path in (tmp_path / "out").glob("[!.]*")} == {"valid"}
    shutil.copy(tmp_path / "in" / "noise.nii.gz", tmp_path / "in" / "valid.nii.gz")
    arguments = ["-i", "in", "-o", "out", "-m", "model", "--overwrite"]
    assert prediction_commands.run_predict(arguments) == 1
    assert not list(tmp_path.glob("out/*.findings.json"))


@pytest.mark.parametrize(("recipe", "interrupt_step"), [("default", 7), ("paper", 3)])
def test_resuming_either_stage_equals_uninterrupted_training(
    aneurysm_dataset, monkeypatch, recipe, interrupt_step
):
    options = {"plans": f"tiny_{recipe}", "epochs": 2}
    uninterrupted = cvunet.train("Aneurysms", "3d_cascade", 0, output="uninterrupted", **options)
    steps, take_step = [], TrainingLoop._take_step

    def take_step_or_interrupt(*arguments):
        steps.append(1)
        if len(steps) == interrupt_step:
            raise KeyboardInterrupt
        take_step(*arguments)

    monkeypatch.setattr(TrainingLoop, "_take_step", take_step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        cvunet.train("Aneurysms", "3d_cascade", 0, output="resumed", **options)
    with pytest.raises(cvunet.CVUNetError, match="unfinished"):
        cvunet.Predictor("resumed", checkpoint="latest")
    resumed = cvunet.train("Aneurysms", "3d_cascade", 0, output="resumed", resume=True, **options)
    assert len(steps) == 9
    assert compute_max_difference(read_weights(uninterrupted), read_weights(resumed)) == 0


def test_paper_recipe_uses_rmsprop_and_reports_crop(aneurysm_dataset, caplog, monkeypatch):
    optimizers, step = set(), torch.optim.RMSprop.step

    def record_step(optimizer, *arguments, **options):
        optimizers.add(optimizer)
        assert {group["lr"] for group in optimizer.param_groups} == {1e-3}
        return step(optimizer, *arguments, **options)

    monkeypatch.setattr(torch.optim.RMSprop, "step", record_step)
    plans = write_short_plans("cropped", "paper", 1, preprocessing={"crop_voxels": [20, 72, 64]})
    model = cvunet.train("Aneurysms", "3d_cascade", "all", plans=plans)
    assert len(optimizers) == 2
    grid = (
        cvunet.Predictor(model)
        .prepare(open_dataset("Aneurysms").test[0].images)
        .inputs[0]
        .image.grid
    )
    np.testing.assert_allclose(grid.extent_mm, [10, 36, 32])
    cvunet.predict_folder(cvunet.Predictor(model), aneurysm_dataset / "imagesTs", "out")
    assert "fixed crop" in caplog.text
    summary = cvunet.evaluate_detection(
        aneurysm_dataset / "labelsTs", "out", "scores", predicted_only=True
    )
    assert 0 < summary["lesions_not_searched"] < summary["lesion_sensitivity"]["total"]


def test_minutes_cover_both_stages_and_two_ranks_validate_all_cases(aneurysm_dataset, tmp_path):
    model = cvunet.train("Aneurysms", "3d_cascade", 0, minutes=0.2)
    first, second = (
        read_last_state(model / "fold_0" / name) for name in ("screening", "localisation")
    )
    assert first.minutes == pytest.approx(0.1)
    assert 0 < second.minutes < 0.2 - 0.5 * first.minutes
    assert model.name == "AneurysmCascadeTrainer__default__3d_cascade"
    with pytest.raises(cvunet.CVUNetError, match="divided among"):
        cvunet.train("Aneurysms", "3d_cascade", 0, minutes=1, resume=True)
    line = "Aneurysms 3d_cascade 0 -p tiny_default -num_gpus 2 -device cpu -o ranks"
    assert training_commands.run_train(line.split()) == 0
    validation = tmp_path / "ranks" / "fold_0" / "validation"
    assert (
        len(list(validation.glob("*.findings.json"))) == len(read_recorded_cases(validation)) == 3
    )


def test_vessel_model_predicts_out_of_fold_and_is_copied(aneurysm_dataset, trained_model, tmp_path):
    description = shutil.copytree(trained_model, tmp_path / "vessels") / "model.json"
    # These phantoms have the same vessels in voxels, at a finer spacing.
    description.write_text(description.read_text().replace("[0.8, 0.8, 0.8]", "[0.5, 0.5, 0.5]"))
    cases = open_dataset("Aneurysms").training
    folds = select_vessel_folds(VesselModel("vessels", 1, DeviceContext.select("cpu")), cases)
    held_out = read_recorded_cases(trained_model / "fold_0" / "validation")
    assert {name: used for name, used in folds.items() if used} == {
        name: ["0"] for name in held_out
    }
    model = cvunet.train("Aneurysms", "3d_cascade", 0, plans="tiny_default", vessel_model="vessels")
    with pytest.raises(cvunet.CVUNetError, match="vessel_model"):
        cvunet.train("Aneurysms", "3d_cascade", 1, plans="tiny_default")
    shutil.rmtree("vessels")
    scan = open_dataset("Aneurysms").test[0].images[0]
    learned, classical = (
        cvunet.Predictor(path).prepare(scan).candidates for path in (model, "model")
    )
    assert len(learned) > 50
    assert not np.array_equal(learned, classical)


def test_bundled_model_supplies_candidates_and_cascade_exports(aneurysm_dataset):
    model = cvunet.train(
        "Aneurysms", "3d_cascade", "all", plans="tiny_paper", vessel_model="bundled"
    )
    assert (
        len(cvunet.Predictor(model).prepare(open_dataset("Aneurysms").test[0].images).candidates)
        > 50
    )
    assert list(cvunet.export_onnx(model, "both.onnx")["outputs"]) == ["screening", "probabilities"]


def test_cutoff_cases_are_stratified_and_grouped_by_patient():
    patients = {f"scan{index}": f"patient{index // 2}" for index in range(80)}
    held_out = select_cutoff_cases(patients, [f"scan{index}" for index in range(0, 20, 2)])
    assert sorted(int(case[4:]) < 20 for case in held_out) == [False] * 6 + [True] * 2
    assert len({patients[case] for case in held_out}) == 4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cvunet.train("Aneurysms", "3d_cascade", 0, trainer="UNetTrainer"), "cannot train"),
        (
            lambda: cvunet.train("Aneurysms", "3d_fast", 0, vessel_model="model"),
            "requires a cascade",
        ),
        (
            lambda: cvunet.train("Aneurysms", "3d_cascade", 0, vessel_model="model"),
            "segments vessels",
        ),
        (lambda: cvunet.Predictor(["model", "model"]), "used alone"),
        (lambda: cvunet.Predictor("model", step_size=0.5), "step_size=0.5 does not apply"),
    ],
)
def test_incompatible_arguments_are_rejected(aneurysm_dataset, call, cause):
    with pytest.raises(cvunet.CVUNetError, match=cause):
        call()


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork and signals")
def test_killed_cascade_resumes_to_same_weights(aneurysm_dataset, tmp_path):
    kill_and_compare(
        tmp_path, "cvunet_train Aneurysms 3d_cascade all -p tiny_default --c", trials=3
    )


def test_dicom_findings_are_written_to_structured_report(aneurysm_dataset, tmp_path):
    scan = read_volume(open_dataset("Aneurysms").test[0].images[0])
    write_classic_series(tmp_path / "=a&<b>", Volume(np.rint(scan.array).clip(0), scan.grid))
    options = ["-i", "=a&<b>", "-o", "out", "-m", "model", "--dicom", "--cutoff", "0.01"]
    assert prediction_commands.run_predict(options) == 0
    findings = DetectionResult.load(tmp_path / "out" / "=a&<b>.findings.json").findings
    report = pydicom.dcmread(tmp_path / "out" / "=a&<b>.sr.dcm")
    points = [element.value for element in report.iterall() if element.keyword == "GraphicData"]
    assert points
    np.testing.assert_allclose(points, [finding.center_lps_mm for finding in findings], atol=1e-3)
    assert "=a&amp;&lt;b&gt;" in (tmp_path / "out" / "=a&<b>.html").read_text("utf-8")


def test_ignore_label_is_excluded_from_loss_and_evaluation(aneurysm_dataset, monkeypatch):
    cvunet.predict_folder(
        cvunet.Predictor("model", cutoff=0.01), aneurysm_dataset / "imagesTs", "out"
    )
    description = json.loads((aneurysm_dataset / "dataset.json").read_text())
    description["labels"]["ignore"] = 2
    (aneurysm_dataset / "dataset.json").write_text(json.dumps(description))
    assert (
        cvunet.evaluate_detection(aneurysm_dataset / "labelsTs", "out", "a")[
            "false_positives_per_case"
        ]
        > 0
    )
    for path in aneurysm_dataset.glob("labels*/*"):
        label = read_volume(path)
        write_volume(path, Volume(2 - label.array, label.grid))
    assert (
        cvunet.evaluate_detection(aneurysm_dataset / "labelsTs", "out", "b")[
            "false_positives_per_case"
        ]
        < 0.2
    )
    for path in aneurysm_dataset.glob("labelsTr/*"):
        label = read_volume(path)
        label.array[0] = 0
        write_volume(path, label)
    cvunet.plan_and_preprocess("Aneurysms", configurations=["3d_cascade"])
    gradients, compute_loss = set(), VoiTask.compute_loss

    def record_gradient(self, output, target):
        if (is_ignored := target == IGNORED).any():
            (gradient,) = torch.autograd.grad(
                compute_loss(self, output, target), output, retain_graph=True
            )
            gradients.add(gradient.movedim(1, -1)[is_ignored].abs().max().item())
        return compute_loss(self, output, target)

    monkeypatch.setattr(VoiTask, "compute_loss", record_gradient)
    cvunet.train(
        "Aneurysms",
        "3d_cascade",
        "all",
        plans=write_short_plans("partial", "default", 2),
        output="partial",
    )
    assert gradients == {0}


def test_tta_makes_detector_invariant_to_mirroring(aneurysm_dataset):
    plain, mirroring = (
        cvunet.Predictor("model", device="cpu", tta=tta).load().detector for tta in (False, True)
    )
    batch = torch.randn(1, 1, 24, 24, 24, generator=torch.Generator().manual_seed(0))

    def compute_asymmetry(detector):
        function = detector.screener.function
        with torch.inference_mode():
            output = function(batch)
            return (function(batch.flip(4)).flip(4) - output).abs().max() / output.max()

    assert compute_asymmetry(mirroring) < 1e-3 < compute_asymmetry(plain)


def test_validation_findings_equal_prediction_on_resampled_grid(aneurysm_dataset, tmp_path):
    predictor, directory = cvunet.Predictor("model"), tmp_path / "model" / "fold_all" / "validation"
    recorded = read_recorded_cases(directory)
    results = []
    for case in open_dataset("Aneurysms").training:
        if case.name in recorded:
            scan = predictor.prepare(case.images)
            assert scan.inputs[0].is_resampled
            results.append(DetectionResult.load(directory / f"{case.name}.findings.json"))
            assert predictor.segment(scan).detection == results[-1]
    assert any(result.findings for result in results)
