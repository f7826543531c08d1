"""Ownership of output files: which files commands replace, reject or mark as stale."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_classic_series
from helpers import COMMANDS, RELEASE_DIRECTORY, make_tube_case, read_mask, save_array
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.core.plans import PostprocessingStep
from cvunet.datasets.case_files import MANIFEST_NAME
from cvunet.datasets.manifest import PREDICTION_KIND, Claim, Manifest, claim_outputs
from cvunet.evaluation.overlap import read_overlap
from cvunet.inference.predictor import Prediction
from cvunet.inference.validation_directory import read_recorded_cases
from cvunet.io.images import read_label_map
from cvunet.io.itk import to_image
from cvunet.io.tables import read_table

MODEL_NAME = "results/Vessels/CVUNetTrainer__compact__3d_fast"
MODEL = RELEASE_DIRECTORY / MODEL_NAME
STEPS = [PostprocessingStep(name="remove_small", size=2)]


@pytest.fixture(autouse=True)
def _stub_slow_steps(monkeypatch):
    """Replace the network by a threshold, and the pages by a line of text."""

    def segment(_, scan, *, probabilities=False):
        image = scan.inputs[0].image.array[0]
        mask = np.zeros(scan.stored_grid.shape, np.uint8)
        row = int(image.max(axis=(1, 2)).argmax() * len(mask) / len(image))
        mask[row : row + 2, 10:12, 2:-2] = 1
        classes = np.stack([1 - mask, mask]).astype(np.float32) if probabilities else None
        return Prediction(Volume(mask, scan.stored_grid), [], classes)

    def write_page(path, *_):
        path.write_text("page")

    monkeypatch.setattr(cvunet.Predictor, "segment", segment)
    monkeypatch.setattr(cvunet.Predictor, "load", lambda _: None)
    monkeypatch.setattr("cvunet.workflows.analyze.write_vessel_page", write_page)
    monkeypatch.setattr("cvunet.workflows.compare.write_comparison_page", write_page)
    monkeypatch.setattr("cvunet.reports.overlap_views.write_overlap_figure", write_page)


def write_case(case, shift=0, root=Path()):
    image, label = (np.roll(array, shift, axis=0) for array in make_tube_case(0))
    save_array(root / "scans" / f"{case}.nii.gz", image)
    save_array(root / "labels" / f"{case}.nii.gz", label)


@pytest.fixture
def cases():
    write_case("a")
    write_case("b", shift=4)


def predict_masks(source="scans", output="masks", steps=(), **options):
    predictor = cvunet.Predictor(MODEL, postprocessing=steps, lazy=True)
    return cvunet.predict_folder(predictor, source, output, **options)


def run_command(line):
    name, *arguments = line.split()
    return COMMANDS[f"cvunet_{name}"].load()(arguments)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def edit_mask(path):
    mask = read_mask(Path(path)).copy()
    mask[15:17, 4:6, 3:20] = 1
    return save_array(Path(path), mask).read_bytes()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"predict -i scans -m {MODEL} -o out", "b.nii.gz"),
        (f"predict -i scans -m {MODEL} --continue_prediction -o out", "b.nii.gz"),
        (f"predict -i scans -m {MODEL} -o out", "b.warnings.txt"),
        ("postprocess -i masks -o out", "b.nii.gz"),
        ("ensemble -i masks masks --save_probabilities -o out", "b.npz"),
        ("analyze -seg masks -o out", "b.ply"),
        ("analyze -seg masks -o out", "vessels.csv"),
        ("evaluate -ref labels -pred masks -o out", "summary.json"),
        ("evaluate -ref labels -pred masks --pictures -o out", "b.png"),
        (f"compare {RELEASE_DIRECTORY}/evaluation -o out", "table.tex"),
    ],
)
def test_user_file_is_rejected_before_any_work_and_replaced_with_overwrite(
    cases, capsys, line, name
):
    predict_masks(save_probabilities=True)
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert run_command(line) == 1
    assert f"{name} was not written by cvunet" in capsys.readouterr().err
    assert read_files("out") == {Path("out", name): b"mine"}
    Path("out", f".partial-0123abcd-{name}").write_text("truncated")
    assert run_command(f"{line} --overwrite --quiet") == run_command(f"{line} --quiet") == 0
    assert capsys.readouterr() == ("", "")
    assert b"mine" not in read_files("out").values()
    assert not list(Path("out").glob(".partial-*"))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"export -m {MODEL} -o out/model.onnx", "model.onnx.json"),
        (f"inspect {RELEASE_DIRECTORY}/raw/Vessels -o out", "report.html"),
        (f"study {RELEASE_DIRECTORY}/raw/Vessels -tr UNetTrainer -o out", "table.csv"),
        (
            f"study {RELEASE_DIRECTORY}/raw/Vessels -tr UNetTrainer -o out",
            "predictions/UNetTrainer/phantom_004.nii.gz",
        ),
    ],
)
def test_slow_command_rejects_user_file(capsys, line, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert run_command(line) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert read_files("out") == {Path("out", name): b"mine"}


def test_input_is_not_replaced_with_overwrite(cases):
    Path("link").symlink_to("scans")
    with pytest.raises(CVUNetError, match="is an input"):
        predict_masks(output="link", overwrite=True)
    with pytest.raises(CVUNetError, match="is an input"):
        cvunet.postprocess("labels", "labels", steps=STEPS, overwrite=True)


def test_continue_prediction_skips_only_current_cases(cases):
    predict_masks()
    shutil.move("masks", "moved")
    options = {"output": "moved", "continue_prediction": True}
    assert predict_masks(**options).skipped == ["a", "b"]
    assert predict_masks(steps=STEPS, **options).written == ["a", "b"]
    assert predict_masks(steps=STEPS, save_probabilities=True, **options).written == ["a", "b"]
    Path("moved/b.npz").unlink()
    assert predict_masks(steps=STEPS, save_probabilities=True, **options).written == ["b"]
    other_model = RELEASE_DIRECTORY / "results/Vessels/CVUNetTrainer__residual__3d_fullres"
    predictor = cvunet.Predictor(other_model, postprocessing=STEPS, lazy=True)
    assert cvunet.predict_folder(predictor, "scans", **options).written == ["a", "b"]
    assert not list(Path("moved").glob("*.npz"))


def test_scan_is_identified_by_voxels(cases):
    predict_masks()
    Path("scans/a.nii").write_bytes(gzip.decompress(Path("scans/a.nii.gz").read_bytes()))
    Path("scans/a.nii.gz").unlink()
    cvunet.analyze("scans", "masks", "analysis")
    assert predict_masks().written == ["a", "b"]
    write_case("b", shift=8)
    before = read_files("masks")
    with pytest.raises(CVUNetError, match=r"b\.nii\.gz is the result of another scan"):
        predict_masks(continue_prediction=True)
    with pytest.raises(CVUNetError, match=r"b\.nii\.gz is the result of another scan"):
        cvunet.analyze("scans", "masks", "other")
    assert read_files("masks") == before
    assert predict_masks(continue_prediction=True, overwrite=True).written == ["b"]
    with pytest.raises(CVUNetError, match="another scan"):
        cvunet.analyze(None, "masks", "analysis")


def test_dicom_results_are_identified_by_study():
    image = make_tube_case(0)[0]
    scan = Volume(image, Grid.from_spacing(image.shape, (1, 1, 1)))
    write_classic_series(Path("study"), scan)
    Path("masks").mkdir()
    Path("masks/study.seg.dcm").write_text("mine")
    assert predict_masks("study").written == predict_masks("study").written == ["study"]
    with pytest.raises(CVUNetError, match=r"study\.seg\.dcm was not written"):
        predict_masks("study", dicom=True)
    write_classic_series(Path("study"), scan, patient="B2")
    with pytest.raises(CVUNetError, match="another study"):
        predict_masks("study", continue_prediction=True)
    with pytest.raises(CVUNetError, match="another study"):
        cvunet.analyze("study", "masks", "analysis")
    assert Path("masks/study.seg.dcm").read_text() == "mine"


def test_corrected_mask_is_kept_evaluated_and_analyzed(cases):
    predict_masks()
    before = cvunet.analyze("scans", "masks", "analysis")[0]["volume_mm3"]
    dice = cvunet.evaluate("labels", "masks", "evaluation")["mean"]["dice"]
    corrected = edit_mask("masks/a.nii.gz")
    with pytest.raises(CVUNetError, match=r"a\.nii\.gz was edited"):
        predict_masks()
    assert predict_masks(continue_prediction=True).skipped == ["a", "b"]
    assert Path("masks/a.nii.gz").read_bytes() == corrected
    assert cvunet.analyze("scans", "masks", "analysis")[0]["volume_mm3"] == before + 2 * 2 * 17
    assert cvunet.evaluate("labels", "masks", "evaluation")["mean"]["dice"] < dice


def test_stale_mask_is_rejected_until_edited(cases):
    predict_masks(save_probabilities=True)
    cvunet.analyze(None, "masks", "analysis")
    Path("scans/a.nii.gz").write_text("truncated")
    assert list(predict_masks(save_probabilities=True).failed) == ["a"]
    for read_masks in (
        lambda: cvunet.evaluate("labels", "masks", "evaluation"),
        lambda: cvunet.analyze(None, "masks", "analysis"),
        lambda: cvunet.postprocess("masks", "cleaned", steps=STEPS),
        lambda: cvunet.ensemble(["masks", "masks"], "ensemble"),
    ):
        with pytest.raises(CVUNetError, match=r"a\.nii\.gz is stale"):
            read_masks()
    assert [row["case"] for row in read_table(Path("analysis/vessels.csv"))] == ["b"]
    edit_mask("masks/a.nii.gz")
    assert cvunet.evaluate("labels", "masks", "evaluation")["cases"] == 2


def test_failed_rerun_renames_findings_and_the_next_run_removes_them(cases):
    claim = Claim(["a.findings.json"], "a")
    with claim_outputs(Path("masks"), PREDICTION_KIND, [claim]) as outputs:
        (outputs.staging / "a.findings.json").write_text('{"findings": []}')
        outputs.commit(claim)
    Path("scans/a.nii.gz").write_text("truncated")
    predict_masks()
    assert [path.name for path in Path("masks").glob("a.*")] == ["a.earlier-findings.json"]
    write_case("a")
    predict_masks()
    assert [path.name for path in Path("masks").glob("a.*")] == ["a.nii.gz"]


def test_ensemble_rejects_members_of_different_scans(cases):
    predict_masks(save_probabilities=True)
    write_case("a", shift=8)
    predict_masks(output="other", save_probabilities=True)
    with pytest.raises(CVUNetError, match="different scans"):
        cvunet.ensemble(["masks", "other"], "ensemble")
    assert [path.name for path in Path("ensemble").glob("*.gz")] == ["b.nii.gz"]


def test_analysis_tables_keep_other_cases(cases):
    first, second = cvunet.analyze(None, "labels", "out")
    edit_mask("labels/a.nii.gz")
    cvunet.analyze(None, "labels/a.nii.gz", "out")
    for name in ("vessels.csv", "vessels_by_label.csv"):
        volumes = {row["case"]: float(row["volume_mm3"]) for row in read_table(Path("out", name))}
        assert volumes == {"a": first["volume_mm3"] + 68, "b": second["volume_mm3"]}
    write_case("a", shift=8)
    with pytest.raises(CVUNetError, match="another scan"):
        cvunet.analyze(None, "labels", "out")


def test_evaluation_keeps_other_cases_only_while_they_are_current(cases):
    predict_masks()
    summary = cvunet.evaluate("labels", "masks", "out")
    table = Path("out/metrics.csv").read_text()
    assert cvunet.evaluate("labels/a.nii.gz", "masks", "out") == summary
    assert Path("out/metrics.csv").read_text() == table
    edit_mask("masks/b.nii.gz")
    with pytest.raises(CVUNetError, match="would lose them: b"):
        cvunet.evaluate("labels/a.nii.gz", "masks", "out")
    assert cvunet.evaluate("labels/a.nii.gz", "masks", "out", overwrite=True)["cases"] == 1


def test_overlap_is_stored_without_input_paths():
    reference, prediction = np.zeros((2, 4, 5, 6), np.uint8)
    reference[1, 2, :4], prediction[1, 2, 1:] = 1, 1
    save_array(Path("DOE_JANE/ref/a.nii.gz"), reference)
    save_array(Path("DOE_JANE/pred/a.seg.nii.gz"), prediction)
    summary = cvunet.evaluate("DOE_JANE/ref", "DOE_JANE/pred", "out")
    shutil.rmtree("DOE_JANE")
    assert not any(b"DOE_JANE" in content for content in read_files("out").values())
    overlap = read_overlap(Path("out"), summary, "a")
    assert np.bincount(overlap.outcomes).tolist() == [3, 2, 1]
    points = overlap.grid.to_world_mm(np.c_[np.unravel_index(overlap.indices, overlap.grid.shape)])
    expected = Grid.from_spacing(reference.shape, (1, 1, 1)).to_world_mm(
        np.argwhere(reference | prediction)
    )
    assert sorted(points.tolist()) == sorted(expected.tolist())


def test_validation_directory_of_release_0_4_0_is_updated_without_flag(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    directory = Path(MODEL_NAME, "fold_0", "validation")
    validation_cases = read_recorded_cases(directory)
    for _ in range(2):
        assert run_command("train Vessels 3d_fast 0 -p compact --val --npz") == 0
    assert Manifest(directory).validation_cases == validation_cases
    assert [row["case"] for row in read_table(directory / "metrics.csv")] == list(validation_cases)
    for kind, suffix in (("images", "_0000"), ("labels", "")):
        shutil.copy(*(f"raw/Vessels/{kind}Tr/phantom_00{index}{suffix}.nii.gz" for index in (1, 0)))
    assert run_command("train Vessels 3d_fast 0 -p compact --val") == 0
    assert read_recorded_cases(directory) != validation_cases


def test_evaluation_warns_of_changed_dataset_scan_and_mixed_options(tmp_path, caplog):
    dataset = shutil.copytree(RELEASE_DIRECTORY / "raw/Vessels", tmp_path / "Vessels")
    predict_masks(dataset / "imagesTr")
    cvunet.evaluate(dataset / "labelsTr", "masks", "out")
    assert "other scans" not in caplog.text
    assert "different models" not in caplog.text
    first, second = sorted(dataset.glob("imagesTr/*"))[:2]
    predict_masks(second, steps=STEPS)
    shutil.copy(second, first)
    cvunet.evaluate(dataset / "labelsTr", "masks", "out")
    assert "may be stale: phantom_000." in caplog.text
    assert "2 different models or options" in caplog.text


def test_edited_model_selection_is_not_replaced(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    line = "find_best_configuration Vessels -p compact"
    assert run_command(line) == 0
    with Path("results/Vessels/best.json").open("a") as file:
        file.write("\n")
    assert [run_command(line), run_command(f"{line} --overwrite")] == [1, 0]


def test_slicer_reference_is_scored_by_the_label_names_of_the_model(cases):
    predict_masks("scans/a.nii.gz")
    image = to_image(read_label_map(Path("masks/a.nii.gz"))) * 7
    name = Manifest(Path("masks")).get_provenance("a.nii.gz").labels.names[1]
    for key, value in {"ID": "S", "Name": name, "LabelValue": "7", "Layer": "0"}.items():
        image.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(image, "a.seg.nrrd")
    assert cvunet.evaluate("a.seg.nrrd", "masks", "out")["labels"]["1"]["dice"]["mean"] == 1


def test_nnunet_prediction_flags_are_accepted(cases, capsys):
    flags = "-npp 0 -nps 2 --verbose --disable_progress_bar -p nnUNetPlans"
    assert run_command(f"predict -i scans -o masks -m {MODEL} {flags}") == 0
    printed = capsys.readouterr()
    assert "Wrote 2 masks" in printed.out
    assert "Predicting" not in printed.err


def write_files(directory, case, text, before_commit=lambda: None):
    claim = Claim([f"{case}.1", f"{case}.2"], case)
    with claim_outputs(Path(directory), "test", [claim]) as outputs:
        for name in claim.names:
            (outputs.staging / name).write_text(text)
        before_commit()
        outputs.commit(claim)


def test_concurrent_runs_record_every_file():
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: write_files("out", str(index), "text"), range(12)))
    assert len(json.loads(Path("out", MANIFEST_NAME).read_text())["files"]) == 24


def test_file_saved_during_a_run_is_not_replaced():
    with pytest.raises(CVUNetError, match="changed during this run"):
        write_files("out", "a", "text", before_commit=lambda: Path("out/a.2").write_text("mine"))
    assert Path("out/a.2").read_text() == "mine"


@pytest.mark.parametrize("name", ["a.1", "a.2"])
def test_rerun_replaces_stale_files_of_killed_commit(monkeypatch, name):
    write_files("out", "a", "old")
    replace = Path.replace

    def copy_and_replace(path, target):
        if target == Path("out", name):
            shutil.copytree("out", "killed")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", copy_and_replace)
    write_files("out", "a", "new")
    with Path("killed", MANIFEST_NAME).open("a") as journal:
        journal.write('\n{"format_version": 1, "fil')
    assert all(map(Manifest(Path("killed")).is_stale, ["a.1", "a.2"]))
    write_files("killed", "a", "new")
    killed, complete = (
        {path.name: content for path, content in read_files(directory).items()}
        for directory in ("killed", "out")
    )
    assert killed == complete


@pytest.mark.parametrize("name", ["../outside", "{}/outside"])
def test_manifest_ignores_entries_outside_its_directory(tmp_path, name):
    write_files("out", "a", "text")
    path = Path("out", MANIFEST_NAME)
    path.write_text(path.read_text().replace("a.1", name.format(tmp_path.as_posix())))
    assert list(Manifest(Path("out")).files) == ["a.2"]


def test_newer_manifest_is_rejected():
    Path(MANIFEST_NAME).write_text('{"format_version": 2}')
    with pytest.raises(CVUNetError, match="Upgrade cvunet"):
        write_files(".", "a", "text")


DIRECTORIES = st.sampled_from(["x", "y", "labels"])
CASE_ENDINGS = ["nii.gz", "npz", "warnings.txt", "html", "ply", "graphml", "png", "findings.json"]
FILE_NAMES = st.sampled_from(
    [f"{case}.{ending}" for case in "ab" for ending in CASE_ENDINGS]
    + ["vessels.csv", "metrics.csv", "summary.json", "report.html", "table.csv", "patients.csv"]
)
COMMAND_LINES = st.sampled_from(
    [
        f"predict -i scans -m {MODEL}",
        f"predict -i scans -m {MODEL} --save_probabilities",
        f"predict -i scans/a.nii.gz -m {MODEL} --continue_prediction --steps remove_small",
        "postprocess -i {} --steps remove_small:2",
        "ensemble -i {} x",
        "analyze -seg {}",
        "analyze -i scans/b.nii.gz -seg {}",
        "evaluate -ref labels -pred {} --pictures",
        "evaluate -ref labels/a.nii.gz -pred {}",
        "evaluate_detection -ref labels -pred {} --predicted-only",
        "compare {}",
    ]
)
COMMAND_STEPS = st.tuples(st.just("run"), DIRECTORIES, COMMAND_LINES, DIRECTORIES)
USER_STEPS = st.one_of(
    st.tuples(st.just("create"), DIRECTORIES, FILE_NAMES),
    st.tuples(st.sampled_from(["edit", "rescan"]), DIRECTORIES, st.integers(0, 20)),
)


# Hypothesis's shrinking phase would rerun the commands for minutes.
@settings(
    max_examples=15,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(USER_STEPS, COMMAND_STEPS, COMMAND_STEPS), min_size=3, max_size=5))
def test_no_command_sequence_changes_a_user_file(tmp_path, monkeypatch, rounds):
    monkeypatch.chdir(mkdtemp(dir=tmp_path))
    write_case("a")
    write_case("b", shift=4)
    user_files = read_files(".")
    predict_masks(output="x", save_probabilities=True)
    Path("y").mkdir()
    for action, directory, argument, *sources in (step for steps in rounds for step in steps):
        if action == "run":
            run_command(f"{argument.format(*sources)} -o {directory} --quiet")
            assert {path: path.read_bytes() for path in user_files} == user_files
            assert not list(Path().glob("*/.partial-*"))
            continue
        existing = sorted(Path(directory).glob("[!.]*")) or [Path(directory, "notes.txt")]
        if action == "rescan":
            path = save_array(Path("scans/a.nii.gz"), make_tube_case(argument)[0])
        elif action == "edit":
            path = existing[argument % len(existing)]
        else:
            path = Path(directory, argument)
        if action != "rescan" and path.suffix == ".gz":
            save_array(path, make_tube_case(len(user_files), values=(1, 2))[1])
        elif action != "rescan":
            path.write_text('{"findings": []}')
        user_files[path] = path.read_bytes()
