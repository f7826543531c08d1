"""Candidates for training: by thresholding, or from a vessel model's out-of-fold predictions."""

from collections.abc import Sequence

import numpy as np

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.labels import LabelSet
from cvunet.core.storage import compute_digest
from cvunet.dataloading.candidate_cache import CandidateCase, ensure_candidates
from cvunet.datasets.cache import CachedCase
from cvunet.datasets.case_files import normalize_case_name
from cvunet.datasets.dataset import Case, open_dataset
from cvunet.datasets.subjects import get_name_keys, group_by_keys
from cvunet.inference.detection.vessel_model import VesselModel
from cvunet.inference.validation_directory import get_validation_directory, read_recorded_cases
from cvunet.io.images import read_scan
from cvunet.networks.trainers import Trainer


def prepare_candidates(
    cases: Sequence[CachedCase],
    trainer: Trainer,
    labels: LabelSet,
    vessels: VesselModel | None,
    workers: int | None,
) -> list[CandidateCase]:
    """Return `cases` with their candidates, from the model `vessels` if it is given."""
    if not vessels:
        return ensure_candidates(cases, trainer.configuration, labels, workers)
    folds = select_vessel_folds(vessels, [cached.case for cached in cases])

    def predict_skeleton(cached: CachedCase) -> np.ndarray:
        scan, grid = read_scan(cached.case.images), cached.load_preprocessed().image.grid
        return vessels.predict_skeleton(scan, grid, folds[cached.case.name])

    cache_key = compute_digest(vessels.digest, folds)
    return ensure_candidates(cases, trainer.configuration, labels, 1, predict_skeleton, cache_key)


def select_vessel_folds(vessels: VesselModel, cases: Sequence[Case]) -> dict[str, list[str] | None]:
    """Map each case to the fold of `vessels` that held its subject out, or None (all folds)."""
    model = vessels.model
    try:
        trained = open_dataset(model.description.dataset).training
    except CVUNetError:
        trained = []
    validation_folds = {
        name: fold
        for fold in model.list_folds()
        for name in read_recorded_cases(get_validation_directory(model.path, fold))
    }
    keys = {
        name: {("case", normalize_case_name(name)), *get_name_keys(name)}
        for name in (*validation_folds, *(case.name for case in (*trained, *cases)))
    }
    for case in (*trained, *cases):
        keys[case.name] |= case.subject_keys
    subjects = group_by_keys(keys)
    subject_folds = {subjects[name]: fold for name, fold in validation_folds.items()}
    trained_subjects = {subjects[case.name] for case in trained}
    folds: dict[str, list[str] | None] = {}
    leaked_cases = []
    for case in cases:
        fold = validation_folds.get(case.name, subject_folds.get(subjects[case.name]))
        folds[case.name] = None if fold is None else [fold]
        if fold is None and subjects[case.name] in trained_subjects:
            leaked_cases.append(case.name)
    if leaked_cases:
        log.warning(
            "Every fold of %s was trained on the subjects of %s, so their candidate recall is "
            "overestimated. Train its numbered folds.",
            model.path.name,
            leaked_cases[:5],
        )
    return folds
