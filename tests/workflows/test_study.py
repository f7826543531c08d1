import shutil

import numpy as np
import pytest
from helpers import edit_plans, read_mask

import cvunet
from cvunet.cli import prediction as commands
from cvunet.cli.training import run_study_command, run_train
from cvunet.core.errors import CVUNetError
from cvunet.evaluation.metrics import compute_dice
from cvunet.io.probabilities import read_probabilities
from cvunet.io.tables import read_table
from cvunet.training.run_directory import read_last_state

CONVERGED_MODEL, UNDERTRAINED_MODEL = (
    "CVUNetTrainer__short__3d_fast",
    "CVUNetTrainer__tiny__3d_fast",
)


@pytest.fixture
def results(small_dataset, trained_model, tmp_path):
    """Return a results directory with a converged model and a barely trained one."""
    directory = tmp_path / "results" / small_dataset.name
    shutil.copytree(trained_model, directory / CONVERGED_MODEL)
    cvunet.train("Small", "3d_fast", 0, plans="tiny", epochs=1)
    return directory


def test_find_best_configuration_selects_model_and_prints_valid_command(
    results, small_dataset, tmp_path, capsys
):
    scans = str(small_dataset / "imagesTs")
    assert commands.run_predict(["-d", "Small", "-i", scans, "-o", "out"]) == 1
    assert UNDERTRAINED_MODEL in capsys.readouterr().err
    assert commands.run_find_best_configuration(["Small"]) == 0
    printed = capsys.readouterr().out.splitlines()[-1].replace("SCANS", scans).split()
    assert commands.run_predict(printed[1:]) == 0
    selection = cvunet.find_best_configuration("Small")
    assert selection.models == (CONVERGED_MODEL,)
    assert [candidate.models for candidate in selection.ranking[1:]] == [
        (CONVERGED_MODEL, UNDERTRAINED_MODEL),
        (UNDERTRAINED_MODEL,),
    ]
    logged = read_table(results / CONVERGED_MODEL / "fold_0" / "log.csv", key="epoch")[-1][
        "validation_dice"
    ]
    assert selection.dice >= selection.ranking[0].dice == pytest.approx(float(logged))
    assert commands.run_predict(["-d", "Small", "-p", "short", "-i", scans, "-o", "plain"]) == 0
    assert commands.run_postprocess(["-d", "Small", "-i", "plain", "-o", "cleaned"]) == 0
    np.testing.assert_array_equal(
        *(read_mask(tmp_path / name / "phantom_004.nii.gz") for name in ("MASKS", "cleaned"))
    )


def test_ensemble_matches_multi_model_predictor(results, small_dataset, tmp_path):
    for name in (CONVERGED_MODEL, UNDERTRAINED_MODEL):
        cvunet.predict_folder(
            cvunet.Predictor(results / name),
            small_dataset / "imagesTs",
            name,
            save_probabilities=True,
        )
    assert (
        commands.run_ensemble(
            ["-i", CONVERGED_MODEL, UNDERTRAINED_MODEL, "-o", "both", "--save_probabilities"]
        )
        == 0
    )
    expected = cvunet.Predictor([results / CONVERGED_MODEL, results / UNDERTRAINED_MODEL]).predict(
        small_dataset / "imagesTs" / "phantom_005_0000.nii.gz", probabilities=True
    )
    np.testing.assert_allclose(
        read_probabilities(tmp_path / "both" / "phantom_005.npz")[0],
        expected.probabilities,
        atol=1e-3,
    )
    mask = read_mask(tmp_path / "both" / "phantom_005.nii.gz")
    assert compute_dice(mask > 0, expected.label_map.array > 0) > 0.97
    (tmp_path / UNDERTRAINED_MODEL / "phantom_004.npz").unlink()
    with pytest.raises(CVUNetError, match="--save_probabilities"):
        cvunet.ensemble([CONVERGED_MODEL, UNDERTRAINED_MODEL], "both")


def test_val_flag_scores_finished_fold(results):
    assert run_train(["Small", "3d_fast", "0", "-p", "short", "--val", "--npz"]) == 0
    directory = results / CONVERGED_MODEL / "fold_0" / "validation"
    (row,) = read_table(directory / "metrics.csv")
    assert float(row["dice"]) > 0.7
    assert (directory / f"{row['case']}.npz").is_file()


def test_study_trains_folds_on_two_devices(small_dataset, tmp_path):
    command_line = "Small -tr CVUNetTrainer -c 3d_fast -p tiny -f 0 1 --epochs 1 --seed 3 -o study"
    assert run_study_command([*command_line.split(), "-device", "cpu", "cpu"]) == 0
    folds = sorted((tmp_path / "results" / small_dataset.name / UNDERTRAINED_MODEL).glob("fold_*"))
    assert [(state.epochs, state.seed) for state in map(read_last_state, folds)] == [(1, 3)] * 2
    assert len(read_table(tmp_path / "study/evaluations/CVUNetTrainer/metrics.csv")) == 3


def test_repeated_study_recomputes_only_missing_results(small_dataset, tmp_path):
    def run_study():
        return cvunet.run_study(
            "Small",
            ["CVUNetTrainer", "UNetTrainer"],
            "study",
            configuration="3d_fast",
            plans="tiny",
            folds=[0, 1],
            epochs=1,
            devices=["cpu"],
        )

    def get_modification_times():
        files = [
            *tmp_path.glob("results/*/*/*/checkpoint_final*"),
            *tmp_path.glob("study/predictions/*/*.gz"),
        ]
        return {path: path.stat().st_mtime_ns for path in files}

    assert run_study()["models"] == ["CVUNet", "UNet"]
    before = get_modification_times()
    assert len(before) == 4 + 6
    shutil.rmtree(
        tmp_path / "results" / small_dataset.name / "UNetTrainer__tiny__3d_fast" / "fold_1"
    )
    assert run_study()["descriptive"][0]["n"] == 3
    rewritten = [path for path, mtime in get_modification_times().items() if mtime != before[path]]
    assert len(rewritten) == 1 + 3
    assert all("CVUNet" not in str(path) for path in rewritten)
    assert "UNet, best case" in (tmp_path / "study" / "report.html").read_text("utf-8")


def test_study_without_test_cases_reports_out_of_fold_scores(small_dataset):
    for name in ("imagesTs", "labelsTs"):
        shutil.rmtree(small_dataset / name)
    plans = edit_plans("Small", "cleaned", source="tiny", postprocessing=[{"name": "remove_small"}])
    results = cvunet.run_study(
        "Small", ["CVUNetTrainer"], "study", configuration="3d_fast", plans=plans, epochs=1
    )
    assert "out-of-fold" in results["notes"][0]
    assert results["descriptive"][0]["n"] == 4
    with pytest.raises(CVUNetError, match="--epochs 1"):
        cvunet.run_study("Small", ["CVUNetTrainer"], "real", configuration="3d_fast", plans=plans)
