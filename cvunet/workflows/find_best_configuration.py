"""Selection of a model or ensemble, and its postprocessing, on out-of-fold predictions."""

import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import compute_argmax_class
from cvunet.core.parallel import map_cases
from cvunet.core.paths import find_results
from cvunet.core.plans import PostprocessingStep
from cvunet.datasets.case_files import get_mask_path
from cvunet.datasets.dataset import Case, DatasetName, RawDataset, open_dataset
from cvunet.datasets.manifest import Claim, OutputDirectory
from cvunet.evaluation.metrics import average_defined_scores, compute_mean_dice
from cvunet.evaluation.postprocessing_search import choose_steps
from cvunet.inference.ensembling import average_probabilities
from cvunet.inference.model_directory import ModelDirectory
from cvunet.inference.predictor import get_planned_postprocessing
from cvunet.inference.tasks import SEGMENTATION
from cvunet.io.images import read_grid, read_label_map, write_volume
from cvunet.io.label_maps import read_labels
from cvunet.morphology.postprocessing import apply_postprocessing, describe_steps
from cvunet.workflows.ensemble import load_saved_probabilities
from cvunet.workflows.model_selection import (
    SELECTION_FILE,
    ModelSelection,
    RankedEnsemble,
    compute_weights_digest,
    list_trained_models,
)
from cvunet.workflows.out_of_fold import list_validation_cases, predict_out_of_fold_cases

# A candidate: the indices of the models that it averages.
Members = tuple[int, ...]


@dataclass(frozen=True)
class _OutOfFoldPredictions:
    """Saved predictions. `directories[i]` maps each case to its directory for `models[i]`."""

    dataset: RawDataset
    models: Sequence[ModelDirectory]
    directories: Sequence[Mapping[str, Path]]

    def get_planned_steps(self, members: Members) -> tuple[PostprocessingStep, ...]:
        return get_planned_postprocessing([self.models[member] for member in members])

    def read_reference(self, case: Case) -> Volume:
        assert case.label is not None
        grid = read_grid(case.images[0])
        return read_labels(case.label, self.dataset.labels, grid).to_canonical()

    def score_candidates(self, candidates: Sequence[Members], case: Case) -> list[float | None]:
        """Return each candidate's mean Dice on `case`, after its planned postprocessing."""
        reference, cache = self.read_reference(case), dict[int, np.ndarray]()
        scores = []
        for members in candidates:
            mask = self.compute_mask(members, case, reference, cache)
            mask = apply_postprocessing(mask, self.get_planned_steps(members))
            scores.append(compute_mean_dice(reference.array, mask, self.dataset.labels))
        return scores

    def compute_mask(
        self, members: Members, case: Case, reference: Volume, cache: dict[int, np.ndarray]
    ) -> np.ndarray:
        """Return the mask of `members` on the grid of `reference`, caching arrays in `cache`."""
        if len(members) == 1:
            path = get_mask_path(self.directories[members[0]][case.name], case.name)
            return read_label_map(path).align_to(reference.grid).array
        for member in set(members) - set(cache):
            saved, _ = load_saved_probabilities(self.directories[member][case.name], case.name)
            cache[member] = saved.align_to(reference.grid).array[1:].copy()
        foreground = average_probabilities(cache[member] for member in members)
        return self.dataset.labels.to_values(compute_argmax_class(foreground))


def find_best_configuration(
    dataset: DatasetName,
    *,
    trainers: Sequence[str] | None = None,
    plans: Sequence[str] | None = None,
    configurations: Sequence[str] | None = None,
    ensembles: bool = True,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> ModelSelection:
    """Rank a dataset's models by mean out-of-fold Dice, and store the best in best.json.

    The candidates are each model, each pair, and all models together. If the best candidate's
    plans have no postprocessing, its steps are selected on the same cases.

    Args:
        dataset: Name, number or path of the raw dataset.
        trainers: Rank only models of these trainers. None accepts all.
        plans: Rank only models of these plans. None accepts all.
        configurations: Rank only models of these configurations. None accepts all.
        ensembles: Whether to rank ensembles as well as single models.
        device: Device that computes the out-of-fold probabilities that are not saved yet.
        workers: Thread count. None derives it from the core count.
        overwrite: Replace a best.json that was edited.

    Returns:
        The content of best.json.

    Raises:
        CVUNetError: If no trained model matches, the models share no labeled out-of-fold case, or
            best.json was edited and `overwrite` is False.
    """
    raw = open_dataset(dataset)
    results = find_results(raw.name)
    paths = list_trained_models(results, trainers, plans, configurations)
    models, cases = _open_comparable_models(raw, paths)
    claim, outputs = Claim([SELECTION_FILE]), OutputDirectory(results, "selection")
    # Replace a best.json without a manifest entry, which version 0.4.0 wrote.
    outputs.overwrite = overwrite or SELECTION_FILE not in outputs.files
    outputs.check_claims([claim])
    indices = tuple(range(len(models)))
    candidates: list[Members] = [(index,) for index in indices]
    if ensembles := ensembles and len(models) > 1:
        candidates += dict.fromkeys([*combinations(indices, 2), indices])
    directories = [
        predict_out_of_fold_cases(raw, model, probabilities=ensembles, device=device)
        for model in models
    ]
    predictions = _OutOfFoldPredictions(raw, models, directories)
    case_scores = map_cases(
        partial(predictions.score_candidates, candidates), cases, "Scoring", workers
    )
    scores = dict(
        zip(candidates, map(_average_scores, zip(*case_scores, strict=True)), strict=True)
    )
    ranked = sorted(candidates, key=lambda members: (-round(scores[members], 4), len(members)))
    ranking = [
        RankedEnsemble(models=[models[index].path.name for index in members], dice=scores[members])
        for members in ranked
    ]
    log.info("Mean Dice on %s:", format_count(len(cases), "out-of-fold case"))
    for candidate in ranking:
        log.info("  %.4f  %s", candidate.dice, " + ".join(candidate.models))
    steps, score = predictions.get_planned_steps(ranked[0]), ranking[0].dice
    if not steps:
        steps, score = _search_postprocessing(predictions, ranked[0], cases, workers)
    best_models = [models[index] for index in ranked[0]]
    common_folds = set.intersection(*(set(model.list_folds()) for model in best_models))
    selection = ModelSelection(
        models=ranking[0].models,
        folds=sorted(common_folds - {"all"}),
        postprocessing=steps,
        dice=score,
        cases=len(cases),
        weights_digest=compute_weights_digest(model.path for model in best_models),
        ranking=ranking,
    )
    with outputs.open():
        selection.save(outputs.staging / SELECTION_FILE)
        outputs.commit(claim)
    log.info("Best: %s", " + ".join(selection.models))
    log.info("Postprocessing: %s (Dice %.4f)", describe_steps(steps), score)
    log.info("To apply it:\n  cvunet_predict -d %s -i SCANS -o MASKS", shlex.quote(raw.name))
    return selection


def _average_scores(scores: Iterable[float | None]) -> float:
    if (mean := average_defined_scores(scores)) is None:
        raise CVUNetError(
            "No out-of-fold case has a label, so Dice is undefined and the models cannot be ranked."
        )
    return mean


def _open_comparable_models(
    dataset: RawDataset, paths: list[Path]
) -> tuple[list[ModelDirectory], list[Case]]:
    """Return the models that have validated folds, and the cases that all of them held out."""
    models, held_out = [], []
    for model in map(ModelDirectory.open, paths):
        if model.description.labels != dataset.labels:
            log.warning("%s is skipped: it was trained on other labels.", model.path.name)
        elif model.description.task is not SEGMENTATION:
            log.warning("%s is skipped: Dice does not rank detectors.", model.path.name)
        elif names := list_validation_cases(model):
            models.append(model)
            held_out.append(names)
        else:
            log.warning("%s is skipped: it has no finished numbered fold.", model.path.name)
    cases = [case for case in dataset.training if all(case.name in names for names in held_out)]
    if not (models and cases):
        raise CVUNetError(
            "The models share no out-of-fold predictions. Train the same numbered folds of each, "
            "or filter the models with -tr, -c and -p."
        )
    if len(cases) < len(dataset.training):
        log.warning(
            "Only %d of %d cases were held out by every model; more folds improve the ranking.",
            len(cases),
            len(dataset.training),
        )
    return models, cases


def _search_postprocessing(
    predictions: _OutOfFoldPredictions, members: Members, cases: Sequence[Case], workers: int | None
) -> tuple[tuple[PostprocessingStep, ...], float]:
    """Return the steps that improve the masks of `members`, and the mean Dice after them."""
    by_name, labels = {case.name: case for case in cases}, predictions.dataset.labels
    with tempfile.TemporaryDirectory() as cache_directory:

        def read_pair(name: str) -> tuple[np.ndarray, np.ndarray]:
            reference = predictions.read_reference(by_name[name])
            path = get_mask_path(Path(cache_directory), name)
            if not path.exists():
                mask = predictions.compute_mask(members, by_name[name], reference, {})
                write_volume(path, Volume(mask, reference.grid))
            return reference.array, read_label_map(path).array

        def score_case(name: str) -> float | None:
            reference, mask = read_pair(name)
            return compute_mean_dice(reference, apply_postprocessing(mask, steps), labels)

        steps = tuple(choose_steps(list(by_name), read_pair, labels, workers))
        return steps, _average_scores(map_cases(score_case, list(by_name), "Scoring", workers))
