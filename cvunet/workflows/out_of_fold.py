"""Prediction of each training case by the fold that held it out."""

from collections.abc import Sequence
from pathlib import Path

from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Fold
from cvunet.datasets.case_files import get_mask_path
from cvunet.datasets.dataset import DatasetName, RawDataset, open_dataset
from cvunet.datasets.manifest import PREDICTION_KIND, Manifest, claim_outputs, discard_outputs
from cvunet.inference.model_directory import ModelDirectory
from cvunet.inference.predictor import Predictor
from cvunet.inference.tasks import DETECTION
from cvunet.inference.validation_directory import (
    adopt_legacy_files,
    get_validation_directory,
    read_recorded_cases,
)
from cvunet.io.probabilities import get_probabilities_path
from cvunet.workflows.evaluate import EVALUATION_KIND, evaluate
from cvunet.workflows.evaluate_detection import evaluate_detection
from cvunet.workflows.predict import predict_folder


def list_validation_cases(model: ModelDirectory) -> set[str]:
    """Return the names of the cases that a finished fold of `model` held out."""
    directories = (get_validation_directory(model.path, fold) for fold in model.list_folds())
    return {case for directory in directories for case in read_recorded_cases(directory)}


def predict_out_of_fold_cases(
    dataset: RawDataset,
    model: ModelDirectory,
    *,
    folds: Sequence[Fold] | None = None,
    probabilities: bool = False,
    recompute: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Return the directory of each held-out case's mask, predicting missing or outdated ones."""
    directories: dict[str, Path] = {}
    for fold in folds or model.list_folds():
        directory = get_validation_directory(model.path, fold)
        recorded, manifest = read_recorded_cases(directory), Manifest(directory)
        cases = [case for case in dataset.training if case.name in recorded]
        changed = [case.name for case in cases if recorded[case.name] != case.digest]
        pending = {
            case.name: case.images
            for case in cases
            if recompute
            or case.name in changed
            or manifest.is_stale(get_mask_path(directory, case.name).name)
            or not get_mask_path(directory, case.name).is_file()
            or (probabilities and not get_probabilities_path(directory, case.name).is_file())
        }
        if pending:
            predictor = Predictor(model.path, folds=[fold], device=device, postprocessing=())
            adopt_legacy_files(directory)
            discard_outputs(directory, PREDICTION_KIND, changed)
            if failed := predict_folder(
                predictor, pending, directory, save_probabilities=probabilities, overwrite=overwrite
            ).failed:
                raise CVUNetError(f"{[*failed]} of {directory} could not be predicted; see above.")
            with claim_outputs(directory, PREDICTION_KIND, ()) as outputs:
                outputs.record_validation_cases({case.name: case.digest for case in cases})
        directories |= dict.fromkeys((case.name for case in cases), directory)
    return directories


def validate_fold(
    dataset: DatasetName,
    model: Path,
    fold: Fold,
    *,
    probabilities: bool,
    device: str | None,
    overwrite: bool = False,
) -> None:
    """Predict the validation cases of `fold` again, and write all metrics beside the masks."""
    raw, model_directory = open_dataset(dataset), ModelDirectory.open(model)
    model_directory.find_weights([fold])  # raises if the fold is unfinished
    predicted = predict_out_of_fold_cases(
        raw,
        model_directory,
        folds=[fold],
        probabilities=probabilities,
        recompute=True,
        device=device,
        overwrite=overwrite,
    )
    if not predicted:
        raise CVUNetError(f"Fold {fold} of {model} has no validation cases.")
    paths = {
        case.name: case.label for case in raw.training if case.label and case.name in predicted
    }
    directory, description = get_validation_directory(model, fold), model_directory.description
    if description.task is DETECTION:
        values = raw.labels.expand_values(description.lesion_values)
        evaluate_detection(
            paths, directory, directory, labels=values, label_set=raw.labels, overwrite=overwrite
        )
    else:
        discard_outputs(directory, EVALUATION_KIND)
        evaluate(paths, directory, directory, label_set=raw.labels, overwrite=overwrite)
