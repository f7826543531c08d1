"""Cross-validation folds and test splits, by patient."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cvunet.core import storage
from cvunet.core.console import log
from cvunet.core.errors import CVUNetError, raise_errors
from cvunet.core.paths import get_nnunet_roots
from cvunet.core.storage import FORMAT_VERSION, compute_digest
from cvunet.datasets.workspace import Workspace

FOLD_COUNT = 4
SPLIT_SEED = 0
CUTOFF_FRACTION = 0.1
FILE_NAME = "splits_final.json"

Split = dict[str, list[str]]


def _shuffle_groups(patients: Mapping[str, str], seed: int) -> list[list[str]]:
    """Group cases by patient, ordered by a hash so that no library's RNG affects the order."""
    groups = defaultdict(list)
    for case, patient in sorted(patients.items()):
        groups[patient].append(case)
    return sorted(groups.values(), key=lambda cases: compute_digest(seed, cases[0]))


def assign_group_folds(
    patients: Mapping[str, str], previous_folds: Sequence[Sequence[str]] = ()
) -> list[Split]:
    """Return cross-validation splits that keep each patient in one fold; none for one patient.

    Args:
        patients: The patient of each case.
        previous_folds: Existing validation sets, whose cases keep their fold.
    """
    groups = sorted(_shuffle_groups(patients, SPLIT_SEED), key=len, reverse=True)
    if len(groups) < 2:
        return []
    folds = [[case for case in fold if case in patients] for fold in previous_folds]
    folds += [[] for _ in range(min(FOLD_COUNT, len(groups)) - len(folds))]
    for group in groups:
        assigned_fold = next((fold for fold in folds if set(fold) & set(group)), None)
        assigned_cases = {case for fold in folds for case in fold}
        (assigned_fold or min(folds, key=len)).extend(
            case for case in group if case not in assigned_cases
        )
    return [{"train": sorted(set(patients) - set(fold)), "val": sorted(fold)} for fold in folds]


def select_holdout_cases(
    patients: Mapping[str, str], fraction: float, seed: int = SPLIT_SEED
) -> set[str]:
    """Select about `fraction` of the cases, rounded up, by patient. Never select all patients."""
    target_count = math.ceil(round(fraction * len(patients), 6))
    holdout: set[str] = set()
    groups = _shuffle_groups(patients, seed)
    for group in groups[:-1]:
        # Add the group unless that increases the difference from the target count.
        if len(group) <= 2 * (target_count - len(holdout)):
            holdout.update(group)
    if target_count and not holdout and len(groups) > 1:
        holdout.update(sorted(groups, key=len)[0])
    return holdout


def select_cutoff_cases(patients: Mapping[str, str], positive_cases: Collection[str]) -> set[str]:
    """Select `CUTOFF_FRACTION` of the cases by patient, stratified by `positive_cases`."""
    positive_patients = {patients[case] for case in positive_cases}
    strata: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for case, patient in patients.items():
        strata[patient in positive_patients][case] = patient
    return set().union(*(select_holdout_cases(cases, CUTOFF_FRACTION) for cases in strata.values()))


def load_splits(workspace: Workspace) -> list[Split]:
    """Return a user's splits if there are any, else generate, update and store cvunet's own."""
    dataset = workspace.dataset
    patients = {case.name: case.patient for case in dataset.training}
    stored_path = workspace.directory / FILE_NAME
    locations = {workspace.directory: "preprocessed", dataset.directory: "raw"}
    directories = [*locations, *(root / dataset.name for root in get_nnunet_roots("preprocessed"))]
    files = filter(Path.is_file, (directory / FILE_NAME for directory in directories))
    stored = {path: _read_splits(path) for path in files}
    known_cases = {case.name for case in dataset.listed_training}
    for path, (splits, is_unmodified) in stored.items():
        if path != stored_path or not is_unmodified:
            location = locations.get(path.parent, "nnUNet_preprocessed")
            source = f"{FILE_NAME} in the {location} directory"
            return _validate_splits(source, splits, patients, known_cases)
    previous_folds = stored[stored_path][0] if stored_path in stored else []
    splits = assign_group_folds(patients, [split["val"] for split in previous_folds])
    _check_subject_leakage(f"{FILE_NAME} in the preprocessed directory", splits, patients)
    if splits != previous_folds:
        # The extra keys are stored in each fold, because nnU-Net requires a top-level list.
        digest = compute_digest(splits)
        metadata = {"format_version": FORMAT_VERSION, "seed": SPLIT_SEED, "digest": digest}
        storage.write_json(stored_path, [{**split, **metadata} for split in splits])
    return splits


def _read_splits(path: Path) -> tuple[list[Split], bool]:
    """Return the splits, and whether the file is unmodified since cvunet wrote it."""
    content: Any = storage.read_json(path)
    try:
        splits = [{key: list(map(str, fold[key])) for key in ("train", "val")} for fold in content]
    except (KeyError, TypeError):
        expected = '[{"train": [cases], "val": [cases]}, …]'
        raise CVUNetError(f"{path.name} must be a list of folds: {expected}.") from None
    for fold in content:
        storage.check_format_version(path, fold.get("format_version"), FORMAT_VERSION)
    return splits, all(fold.get("digest") == compute_digest(splits) for fold in content)


def _validate_splits(
    source: str, splits: list[Split], patients: Mapping[str, str], known_cases: set[str]
) -> list[Split]:
    """Check a user's `splits`, and return them without excluded cases."""
    split_cases = {case for split in splits for side in split.values() for case in side}
    errors = [
        f"{source}: fold {index} has {sorted(overlap)[:5]} in both train and val. Remove one."
        for index, split in enumerate(splits)
        if (overlap := set(split["train"]) & set(split["val"]))
    ]
    if unknown := sorted(split_cases - known_cases):
        errors.append(f"{source} lists cases not in imagesTr: {unknown[:5]}. Edit or delete it.")
    raise_errors(source, errors)
    splits = [
        {side: [case for case in cases if case in patients] for side, cases in split.items()}
        for split in splits
    ]
    if unused := sorted(set(patients) - split_cases):
        log.warning("%s omits %s from every fold.", source, unused[:5])
    _check_subject_leakage(source, splits, patients)
    return splits


def _check_subject_leakage(source: str, splits: list[Split], patients: Mapping[str, str]) -> None:
    """Raise `CVUNetError` if a fold has one subject in both `train` and `val`."""
    for split in splits:
        training, validation = ({patients[case] for case in split[key]} for key in ("train", "val"))
        if subjects := training & validation:
            groups = _shuffle_groups(patients, SPLIT_SEED)
            leaked = sorted(group for group in groups if patients[group[0]] in subjects)
            raise CVUNetError(
                f"{source} puts scans of one subject in both train and val: {leaked[:5]}. "
                "Delete it to split by subject, or move them to one set. Then retrain the folds."
            )
