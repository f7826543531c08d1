"""Lookup of a dataset's trained models, and best.json, which records the selected ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.paths import find_results, format_model_name, parse_model_name
from cvunet.core.plans import PostprocessingStep
from cvunet.core.storage import FrozenModel, VersionedModel, compute_digest, compute_file_digest
from cvunet.datasets.dataset import DatasetName
from cvunet.datasets.workspace import get_plans_name
from cvunet.inference.tasks import DETECTION, SEGMENTATION

SELECTION_FILE = "best.json"


class RankedEnsemble(FrozenModel):
    """The directory names of one or more `models`, and their mean out-of-fold `dice`."""

    models: tuple[str, ...]
    dice: float


class ModelSelection(VersionedModel):
    """The content of best.json.

    Attributes:
        models: Names of the selected model directories, which are siblings of the file.
        folds: The numbered folds that every selected model has finished.
        postprocessing: The steps to apply to the predicted masks.
        dice: Mean out-of-fold Dice after postprocessing.
        cases: Number of cases in that mean.
        weights_digest: Digest of the selected models' final checkpoints.
        ranking: Every candidate, best first.
    """

    models: tuple[str, ...]
    folds: tuple[str, ...]
    postprocessing: tuple[PostprocessingStep, ...]
    dice: float
    cases: int
    weights_digest: str
    ranking: tuple[RankedEnsemble, ...]


def compute_weights_digest(models: Iterable[Path]) -> str:
    """Return a digest of the final checkpoints in the `models` directories, in any order."""
    files = [file for model in models for file in model.glob("fold_*/checkpoint_final.*")]
    return compute_digest(sorted(map(compute_file_digest, files)))


def list_trained_models(
    results: Path,
    trainers: Sequence[str] | None = None,
    plans: Sequence[str] | None = None,
    configurations: Sequence[str] | None = None,
) -> list[Path]:
    """Return the model directories in `results` that have a checkpoint and match each filter.

    Raise `CVUNetError` if there is none.
    """
    filters = trainers, plans and list(map(get_plans_name, plans)), configurations
    models = sorted({file.parents[1] for file in results.glob("*__*__*/fold_*/checkpoint_*")})

    def is_match(model: Path) -> bool:
        pairs = zip(parse_model_name(model.name), filters, strict=True)
        return all(not accepted or name in accepted for name, accepted in pairs)

    if matches := list(filter(is_match, models)):
        return matches
    raise CVUNetError(
        f"{results} has no matching trained model. Available:{_format_models(models) or ' none'}\n"
        "Train one with cvunet_train."
    )


def select_models(
    dataset: DatasetName,
    trainer: str | None = None,
    plans: str | None = None,
    configuration: str | None = None,
) -> tuple[list[Path], ModelSelection | None]:
    """Return the model directories to predict with, and best.json's content if it selected them.

    best.json applies only if no filter is given. Otherwise the result is the model with the
    default trainer and plans for `configuration`, or the only match. Raise `CVUNetError` if no
    model or several models match.
    """
    results, filters = find_results(dataset), (trainer, plans, configuration)
    if not any(filters) and (results / SELECTION_FILE).is_file():
        selection = ModelSelection.load(results / SELECTION_FILE)
        models = [results / Path(name).name for name in selection.models]
        if compute_weights_digest(models) != selection.weights_digest:
            log.warning(
                "The models in best.json have been trained since they were selected. Run "
                "cvunet_find_best_configuration again."
            )
        return models, selection
    models = list_trained_models(results, *([name] if name else None for name in filters))
    if len(models) == 1:
        return models, None
    for task in (SEGMENTATION, DETECTION):
        parts = trainer or task.default_trainer, plans or "default", configuration or ""
        if (model := results / format_model_name(*parts)) in models:
            return [model], None
    raise CVUNetError(
        f"{results} has several models:{_format_models(models)}\nSelect one with -c, -tr and -p, "
        "or run cvunet_find_best_configuration."
    )


def _format_models(models: Iterable[Path]) -> str:
    return "".join(f"\n  {model.name}" for model in models)
