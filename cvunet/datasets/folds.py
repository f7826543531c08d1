"""Selection of a fold's training and validation cases."""

from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Cascade, Fold
from cvunet.datasets.case_statistics import load_case_statistics
from cvunet.datasets.dataset import Case
from cvunet.datasets.splits import load_splits, select_cutoff_cases
from cvunet.datasets.workspace import Workspace


def parse_fold(fold: Fold) -> Fold:
    """Return `fold` as an integer index or a lowercase name."""
    return int(fold) if str(fold).isdecimal() else str(fold).lower()


def get_fold_cases(workspace: Workspace, fold: Fold) -> tuple[list[Case], list[Case]]:
    """Return the training cases and the validation cases of `fold`."""
    cases = {case.name: case for case in workspace.dataset.training}
    if fold == "all":
        return list(cases.values()), []
    splits = load_splits(workspace)
    if not isinstance(fold, int) or fold >= len(splits):
        choices = ", ".join([*map(str, range(len(splits))), "all"])
        raise CVUNetError(f"{workspace.dataset.name} has no fold '{fold}'. Choose from: {choices}.")
    training, validation = ([cases[name] for name in splits[fold][key]] for key in ("train", "val"))
    if not training:
        raise CVUNetError(f"Fold {fold} has no training cases. Edit or delete splits_final.json.")
    return training, validation


def split_cutoff_cases(workspace: Workspace, cascade: Cascade) -> tuple[list[Case], list[Case]]:
    """Return a cascade's training cases, and the holdout cases for choosing its cutoff."""
    cases, values = workspace.dataset.training, workspace.dataset.labels.values[1:]
    statistics = {case.name: load_case_statistics(workspace, case)[0] for case in cases}
    positive_cases = [
        name
        for name in statistics
        for value, measurements in zip(values, statistics[name].classes, strict=True)
        if measurements.voxels and value in cascade.labels
    ]
    holdout = select_cutoff_cases({case.name: case.patient for case in cases}, positive_cases)
    training = [case for case in cases if case.name not in holdout]
    return training, [case for case in cases if case.name in holdout]
