"""Training, test prediction, evaluation and comparison of several trainers in one call."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Fold
from cvunet.core.storage import PathLike
from cvunet.datasets.dataset import Case, DatasetName, RawDataset
from cvunet.datasets.folds import get_fold_cases, parse_fold
from cvunet.datasets.manifest import PREDICTION_KIND, Claim, OutputDirectory, discard_outputs
from cvunet.datasets.provenance import CaseInput
from cvunet.datasets.splits import load_splits
from cvunet.datasets.workspace import Workspace
from cvunet.evaluation.comparison import ComparisonStatistics
from cvunet.inference.model_directory import ModelDirectory, get_fold_directory
from cvunet.inference.predictor import Predictor
from cvunet.inference.tasks import SEGMENTATION, get_task
from cvunet.networks.trainers import find_trainer
from cvunet.planning.recipes import RECIPES
from cvunet.runtime.launch import train_on_devices
from cvunet.training.run_directory import read_last_state
from cvunet.training.state import RunState
from cvunet.workflows.compare import COMPARISON_KIND, COMPARISON_REPORT, compare
from cvunet.workflows.evaluate import EVALUATION_KIND, EVALUATION_REPORT, evaluate
from cvunet.workflows.out_of_fold import predict_out_of_fold_cases
from cvunet.workflows.plan_and_preprocess import plan_and_preprocess
from cvunet.workflows.postprocess import postprocess
from cvunet.workflows.predict import predict_folder
from cvunet.workflows.prediction_files import PredictionFiles
from cvunet.workflows.train import resolve_model_directory, train


def run_study(
    dataset: DatasetName,
    trainers: Sequence[str],
    output: PathLike,
    *,
    configuration: str = "3d_fullres",
    plans: str = "default",
    folds: Sequence[Fold] | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    devices: Sequence[str] | None = None,
    overwrite: bool = False,
) -> ComparisonStatistics:
    """Train every fold of every trainer, predict the test cases, evaluate and compare.

    A dataset without labeled test cases is scored on its out-of-fold predictions. A repeated call
    skips the folds and predictions that are complete.

    Args:
        dataset: Name, number or path of the raw dataset. It is planned if necessary.
        trainers: Names of the trainers to compare.
        output: Directory for the comparison, `predictions/TRAINER` and `evaluations/TRAINER`.
        configuration: A segmentation configuration of the plans.
        plans: A recipe, or the name of an edited plans file.
        folds: Folds to train. None selects every numbered fold.
        epochs: Epoch count per fold. None takes it from the plans.
        minutes: Time budget per fold, instead of `epochs`.
        seed: Random seed of the weights and patches. None selects 0.
        devices: Devices that each train one fold at a time. None selects every GPU, else the CPU.
        overwrite: Replace files in `output` that are edited, of another scan, or not written by
            cvunet. Trained folds are never replaced.

    Returns:
        The content of statistics.json, as `compare` returns it.

    Raises:
        CVUNetError: If `configuration` is a detector's, no case can be evaluated, an existing fold
            has another budget, an output file conflicts with an existing one, or a step fails.
    """
    workspace, output = Workspace.open(dataset), Path(output)
    raw = workspace.dataset
    trainers = list(dict.fromkeys(trainers))
    for trainer in trainers:
        find_trainer(trainer)
    test_cases = [case for case in raw.test if case.label]
    _check_outputs(output, trainers, test_cases, raw.training, overwrite)
    if plans in RECIPES and not workspace.get_plans_path(plans).is_file():
        plan_and_preprocess(dataset, configurations=[configuration], plans=plans)
    planned = workspace.load_plans(plans).get_configuration(configuration)
    if get_task(planned) is not SEGMENTATION:
        raise CVUNetError(
            f"A study requires a segmentation configuration, got '{configuration}'. Train it with "
            "cvunet_train, and score it with cvunet_evaluate_detection."
        )
    epochs = None if minutes else epochs or planned.schedule.epochs
    folds = list(map(parse_fold, folds or range(len(load_splits(workspace))) or ["all"]))
    if not any([get_fold_cases(workspace, fold)[1] for fold in folds] + [test_cases]):
        raise CVUNetError(
            f"No case can be evaluated: the dataset has no labeled test cases, and folds={folds} "
            "hold out none. Add imagesTs and labelsTs, or select a numbered fold."
        )
    devices = devices or [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    options = {"plans": plans, "epochs": epochs, "minutes": minutes, "seed": seed}
    jobs = [(trainer, fold) for fold in folds for trainer in trainers]
    models = {
        trainer: resolve_model_directory(dataset, configuration, trainer=trainer, plans=plans)
        for trainer in trainers
    }
    started = set()
    for trainer, fold in jobs:
        fold_directory = get_fold_directory(models[trainer], fold)
        if state := read_last_state(fold_directory):
            _check_budget(fold_directory, state, epochs, minutes)
            started.add((trainer, fold))
    _train_folds(raw.directory, configuration, jobs, started, options, devices)

    evaluations = []
    for trainer, model in models.items():
        masks = output / "predictions" / trainer
        if test_cases:
            cases = _predict_test_cases(model, folds, test_cases, masks, devices[0], overwrite)
        else:
            cases = _collect_out_of_fold_masks(raw, model, folds, masks, devices[0], overwrite)
        evaluations.append(output / "evaluations" / trainer)
        references = {case.name: case.label for case in cases if case.label}
        discard_outputs(evaluations[-1], EVALUATION_KIND)
        evaluate(references, masks, evaluations[-1], label_set=raw.labels, overwrite=overwrite)
    names = [trainer.removesuffix("Trainer") or trainer for trainer in trainers]
    notes = _describe_score_bias(raw, test_cases)
    return compare(evaluations, output, names=names, notes=notes, overwrite=overwrite)


def _check_outputs(
    directory: Path,
    trainers: Sequence[str],
    test_cases: Sequence[Case],
    training: Sequence[Case],
    overwrite: bool,
) -> None:
    """Raise `CVUNetError` before training if a later step's output would conflict."""
    claims = [
        Claim(
            PredictionFiles.from_case(directory, case.name).list_names(),
            case.name,
            CaseInput(case.images) if test_cases else None,
        )
        for case in test_cases or training
    ]
    checks = [(directory, COMPARISON_KIND, [COMPARISON_REPORT])]
    for trainer in trainers:
        checks.append((directory / "predictions" / trainer, PREDICTION_KIND, claims))
        checks.append((directory / "evaluations" / trainer, EVALUATION_KIND, [EVALUATION_REPORT]))
    for path, kind, path_claims in checks:
        OutputDirectory(path, kind, overwrite=overwrite).check_claims(path_claims)


def _check_budget(fold: Path, state: RunState, epochs: int | None, minutes: float | None) -> None:
    """Raise `CVUNetError` if `fold` was trained with a different budget than requested."""
    if (state.epochs, state.minutes) != (epochs, minutes):
        raise CVUNetError(
            f"{fold} was trained with {state.budget}, and a study requires equal budgets. Pass "
            "that budget, delete the model, or copy the plans and select the copy with -p."
        )


def _train_folds(
    dataset: Path,
    configuration: str,
    jobs: Sequence[tuple[str, Fold]],
    started: Collection[tuple[str, Fold]],
    options: Mapping[str, Any],
    devices: Sequence[str],
) -> None:
    """Train each (trainer, fold) of `jobs`, in subprocesses if there are several devices."""
    if len(devices) == 1:
        for index, (trainer, fold) in enumerate(jobs, start=1):
            log.info("\nRun %d of %d: %s, fold %s", index, len(jobs), trainer, fold)
            train(
                dataset,
                configuration,
                fold,
                trainer=trainer,
                resume=(trainer, fold) in started,
                device=devices[0],
                **options,
            )
        return
    flags = {"plans": "-p", "epochs": "--epochs", "minutes": "--minutes", "seed": "--seed"}
    common_flags = [f"{flags[key]}={value}" for key, value in options.items() if value is not None]
    commands = [
        [str(dataset), configuration, str(fold), "-tr", name, *common_flags]
        + ["--c"] * ((name, fold) in started)
        for name, fold in jobs
    ]
    statuses = train_on_devices(commands, devices)
    if failed := ", ".join(f"{name} fold {fold}" for name, fold in compress(jobs, statuses)):
        raise CVUNetError(f"Training failed for {failed}. Fix the errors above and run it again.")


def _predict_test_cases(
    model: Path,
    folds: Sequence[Fold],
    cases: Sequence[Case],
    masks: Path,
    device: str,
    overwrite: bool,
) -> Sequence[Case]:
    predictor = Predictor(model, folds=folds, device=device)
    scans = {case.name: case.images for case in cases}
    result = predict_folder(predictor, scans, masks, continue_prediction=True, overwrite=overwrite)
    if failed := result.failed:
        raise CVUNetError(f"Some test cases cannot be predicted: {' '.join(failed.values())}")
    return cases


def _collect_out_of_fold_masks(
    dataset: RawDataset,
    model: Path,
    folds: Sequence[Fold],
    masks: Path,
    device: str,
    overwrite: bool,
) -> Sequence[Case]:
    """Postprocess the validation masks of `folds` into `masks`, and return their cases."""
    model_directory = ModelDirectory.open(model)
    directories = predict_out_of_fold_cases(dataset, model_directory, folds=folds, device=device)
    steps = model_directory.description.configuration.postprocessing
    discard_outputs(masks, PREDICTION_KIND, [case.name for case in dataset.training])
    for validation in sorted(set(directories.values())):
        postprocess(validation, masks, steps=steps, overwrite=overwrite)
    return [case for case in dataset.training if case.name in directories]


def _describe_score_bias(dataset: RawDataset, test_cases: Sequence[Case]) -> list[str]:
    """Return the notes for the report on why the scores are optimistic, if they are."""
    if not test_cases:
        return [
            "The dataset has no labeled test cases, so these are out-of-fold scores. They are "
            "slightly optimistic, because each fold's checkpoint was selected on the same cases."
        ]
    training_keys = {key for case in dataset.training for key in (case.patient, case.digest)}
    if leaked := [case.name for case in test_cases if training_keys & {case.patient, case.digest}]:
        return [
            f"The test cases {', '.join(leaked[:10])} share a patient with training, so their "
            "scores are optimistic."
        ]
    return []
