"""Load several evaluation directories and compare their models statistically."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import FORMAT_VERSION, check_format_version, read_json
from cvunet.evaluation import statistics
from cvunet.evaluation.metrics import METRICS
from cvunet.evaluation.metrics_table import read_metrics
from cvunet.evaluation.statistics import StatisticalResult


class ComparisonStatistics(TypedDict):
    """The content of statistics.json. Each result has the keys `metric` and `label`."""

    format_version: int
    models: list[str]
    notes: list[str]
    descriptive: list[StatisticalResult]
    shapiro_wilk: list[StatisticalResult]
    anova: list[StatisticalResult]
    paired: list[StatisticalResult]
    pairwise: list[StatisticalResult]


@dataclass(frozen=True)
class Evaluation:
    """One model's evaluation directory.

    `scores` maps (label, metric) to the value per case. `summary` is the content of summary.json,
    or empty if that file is missing.
    """

    name: str
    scores: Mapping[tuple[int, str], Mapping[str, float]]
    cases: frozenset[str]
    summary: Mapping[str, Any]
    directory: Path
    notes: Sequence[str]

    def get_values(self, label: int, metric: str, cases: Sequence[str] | None = None) -> np.ndarray:
        """Return the values of `metric` for `label`, for `cases` or for all scored cases."""
        by_case = self.scores.get((label, metric), {})
        return np.array([by_case[case] for case in (by_case if cases is None else cases)], float)


def read_evaluations(
    directories: Sequence[Path], names: Sequence[str] | None = None
) -> list[Evaluation]:
    """Read `directories`. Model `names` default to a path component that differs between them."""
    # Without `names`, reject a repeated directory, which numbered default names would hide.
    identifiers = names or [str(directory.resolve()) for directory in directories]
    names = names or _derive_model_names(directories)
    count = len(directories)
    if len(set(identifiers)) != count or len(names) != count:
        raise CVUNetError(f"Expected {count} distinct directories and names, got {names}.")
    return list(map(_read_evaluation, directories, names))


def _derive_model_names(directories: Sequence[Path]) -> list[str]:
    """Return the last path component that differs between all, else numbered directory names."""
    parts = [directory.resolve().parts for directory in directories]
    for names in zip(*map(reversed, parts), strict=False):
        if len(set(names)) == len(directories):
            return list(names)
    return [f"{components[-1]} ({index})" for index, components in enumerate(parts, start=1)]


def _read_evaluation(directory: Path, name: str) -> Evaluation:
    path, summary_path = directory / "metrics.csv", directory / "summary.json"
    if not path.is_file():
        raise CVUNetError(f"{directory} has no metrics.csv. Run cvunet_evaluate to create it.")
    summary = read_json(summary_path) if summary_path.is_file() else {}
    check_format_version(summary_path, summary.get("format_version"), FORMAT_VERSION)
    scores, cases, notes = read_metrics(path, summary.get("cases"))
    notes = [f"{name}: {note}" for note in notes]
    return Evaluation(name, scores, cases, summary, directory, notes)


def compute_statistics(evaluations: Sequence[Evaluation]) -> ComparisonStatistics:
    """Describe and test each metric of each label across `evaluations`."""
    tests: dict[str, list[StatisticalResult]] = defaultdict(list)
    scored = {key for evaluation in evaluations for key in evaluation.scores}
    for label, metric in sorted(scored, key=lambda key: (key[0], list(METRICS).index(key[1]))):
        key: StatisticalResult = {"metric": metric, "label": label}
        groups = {model.name: model.get_values(label, metric) for model in evaluations}
        maximum = METRICS[metric].maximum
        for name, values in groups.items():
            row = key | {"model": name}
            tests["descriptive"].append(row | statistics.describe_sample(values, 0.0, maximum))
            tests["shapiro_wilk"].append(row | statistics.run_shapiro_wilk(values))
        tests["anova"].append(key | statistics.run_one_way_anova(list(groups.values())))
        case_sets = [set(model.scores.get((label, metric), ())) for model in evaluations]
        common_cases = sorted(set.intersection(*case_sets))
        columns = {each.name: each.get_values(label, metric, common_cases) for each in evaluations}
        table = np.column_stack(list(columns.values()))
        tests["paired"].append(key | statistics.run_paired_tests(table))
        tests["pairwise"] += [key | row for row in statistics.run_pairwise_tests(columns, maximum)]
    header = {"format_version": FORMAT_VERSION, "models": [model.name for model in evaluations]}
    return cast(ComparisonStatistics, {**header, "notes": _collect_notes(evaluations), **tests})


def _collect_notes(evaluations: Sequence[Evaluation]) -> list[str]:
    notes = [note for evaluation in evaluations for note in evaluation.notes]
    common_cases = frozenset.intersection(*(evaluation.cases for evaluation in evaluations))
    if any(evaluation.cases != common_cases for evaluation in evaluations):
        notes.append(
            f"The models were scored on different cases ({len(common_cases)} in common). Paired "
            "tests use only the common cases, and the means are not directly comparable."
        )
    for evaluation in evaluations:
        for label, entry in evaluation.summary.get("labels", {}).items():
            if isinstance(entry, dict) and entry.get("missed"):
                notes.append(
                    f"{evaluation.name} missed label {label} entirely in {entry['missed']} "
                    "case(s). Each has Dice 0, and ASD and HD95 equal to the scan's diagonal."
                )
    return notes
