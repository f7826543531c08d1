"""Score label maps per case and label, and summarize the scores in metrics.csv and summary.json."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import (
    MAX_CLASSES,
    LabelSet,
    Region,
    clear_ignored_voxels,
    list_label_values,
)
from cvunet.core.storage import FORMAT_VERSION, compute_file_digest, write_json
from cvunet.datasets.manifest import OutputDirectory
from cvunet.datasets.provenance import Provenance
from cvunet.evaluation import metrics
from cvunet.evaluation.metrics import AUXILIARY_COLUMNS, METRICS, Scores
from cvunet.evaluation.overlap import Overlap, compute_overlap, get_overlap_name
from cvunet.io.label_maps import read_label_pair
from cvunet.io.tables import Row, read_table, write_table

COLUMNS = ("case", "label", *METRICS, *AUXILIARY_COLUMNS)
LabelScores = dict[int, Scores]
CaseScores = dict[str, LabelScores]


class EvaluationSummary(TypedDict):
    """The content of summary.json.

    `mean` maps each metric to its mean over labels. `labels` maps each label value to its `name`,
    the case counts `absent_from_both`, `missed` and `only_predicted`, and per metric the `mean`,
    `sd` and `n` over cases.
    """

    format_version: int
    cases: int
    mean: dict[str, float | None]
    labels: dict[str, dict[str, Any]]
    ignored_label: int | None
    empty_mask_rule: str


def score_case(
    paths: tuple[Path, Path], labels: Sequence[int] | None, label_set: LabelSet | None
) -> tuple[LabelScores, Overlap, Volume]:
    """Score the (reference, prediction) `paths`. Return the scores, overlap and reference."""
    reference, prediction = read_label_pair(*paths, label_set)
    ignore_value = label_set.ignore_value if label_set else None
    ignored = 0 if ignore_value is None else int(np.count_nonzero(reference.array == ignore_value))
    maps = clear_ignored_voxels(reference.array, prediction.array, ignore_value)
    expected, predicted = map(list_label_values, maps)
    files = f"{paths[0]} and {paths[1]}"
    if len(values := {*expected, *predicted}) > MAX_CLASSES:
        raise CVUNetError(f"{files} have {len(values)} distinct values. Pass only label maps.")
    declared = set(label_set.values if label_set else ())
    if sorted([expected, predicted]) == [[1], [255]] and not {1, 255} <= declared:
        raise CVUNetError(f"{files} use {expected} and {predicted} as foreground. Use one value.")
    regions = {value: Region(name="", values=(value,), number=value) for value in labels or values}
    if label_set and label_set.regions:
        selected = [each for each in label_set.regions if not labels or each.number in labels]
        regions = {region.number: region for region in selected}
    scores = {}
    for label, region in regions.items():
        masks = region.compute_mask(maps[0]), region.compute_mask(maps[1])
        scores[label] = metrics.score_masks(*masks, reference.grid, ignored)
    return scores, compute_overlap(*maps, reference.grid), reference


def read_previous_scores(
    outputs: OutputDirectory,
    provenances: Mapping[str, Provenance],
    predictions: Mapping[str, Path],
    settings: Provenance,
) -> CaseScores:
    """Return the scores in an existing metrics.csv of the cases that are not in `provenances`.

    Raise `CVUNetError` if they were computed with another model, prediction file or label set.
    """
    table = outputs.directory / "metrics.csv"
    previous: CaseScores = {}
    for row in read_table(table) if table.is_file() else ():
        if row["case"] not in provenances:
            scores = {key: json.loads(row.get(key) or "null") for key in COLUMNS[2:]}
            previous.setdefault(row["case"], {})[int(row["label"])] = scores
    methods = {each.method_digest for each in provenances.values()}

    def is_comparable(case: str) -> bool:
        if not (entry := outputs.files.get(get_overlap_name(case))):
            return False
        recorded, path = entry.provenance, predictions.get(case)
        return (
            recorded.model in methods
            and recorded.labels == settings.labels
            and recorded.options["labels"] == settings.options["labels"]
            and (not path or recorded.options["prediction"] == compute_file_digest(path))
        )

    if outdated := [case for case in previous if not is_comparable(case)]:
        raise CVUNetError(
            f"{table} has cases scored with other labels or predictions, and would lose them: "
            f"{', '.join(outdated[:10])}. Evaluate them too, use another -o, or pass --overwrite."
        )
    if previous:
        message = "The results include %d case(s) of an earlier run (%s). --overwrite drops them."
        log.warning(message, len(previous), ", ".join(list(previous)[:10]))
    return previous


def write_scores(
    directory: Path, cases: CaseScores, labels: Sequence[int] | None, label_set: LabelSet | None
) -> EvaluationSummary:
    """Write metrics.csv and summary.json to `directory`, and return the summary."""
    names = {region.number: region.name for region in label_set.scored_regions} if label_set else {}
    values = sorted(labels or set(names).union(*cases.values()))
    if not values:
        raise CVUNetError("Every reference and prediction is empty, so there is nothing to score.")
    absent = {"reference_voxels": 0, "predicted_voxels": 0}
    rows: list[Row] = [
        {**dict.fromkeys(COLUMNS), **scores.get(value, absent), "case": case, "label": value}
        for case, scores in cases.items()
        for value in values
    ]
    entries = {str(value): _summarize_label(value, names.get(value), rows) for value in values}
    label_means = {key: [entry[key]["mean"] for entry in entries.values()] for key in METRICS}
    summary: EvaluationSummary = {
        "format_version": FORMAT_VERSION,
        "cases": len(cases),
        "mean": {key: metrics.average_defined_scores(means) for key, means in label_means.items()},
        "labels": entries,
        "ignored_label": label_set.ignore_value if label_set else None,
        "empty_mask_rule": metrics.EMPTY_MASK_RULE,
    }
    write_table(directory / "metrics.csv", rows, COLUMNS)
    write_json(directory / "summary.json", summary)
    return summary


def _summarize_label(label: int, name: str | None, rows: Sequence[Row]) -> dict[str, Any]:
    rows = [row for row in rows if row["label"] == label]
    presence = [(bool(row["reference_voxels"]), bool(row["predicted_voxels"])) for row in rows]
    return {
        "name": name,
        "absent_from_both": presence.count((False, False)),
        "missed": presence.count((True, False)),
        "only_predicted": presence.count((False, True)),
        **{key: metrics.summarize_sample(row[key] for row in rows) for key in METRICS},
    }


def format_label_title(label: int | str, summary: Mapping[str, Any]) -> str:
    """Return 'Label 1 (vessel)', or 'Label 1' if `summary` has no name for `label`."""
    name = summary.get("labels", {}).get(str(label), {}).get("name")
    return f"Label {label}" + (f" ({name})" if name else "")


def log_summary(summary: EvaluationSummary) -> None:
    """Log the means per label, and warn about labels in only the references or the predictions."""
    for label, entry in summary["labels"].items():
        means = ", ".join(
            f"{metric.title} {entry[key]['mean']:.{metric.decimals}f}"
            for key, metric in METRICS.items()
            if entry[key]["n"]
        )
        title = format_label_title(label, summary)
        log.info("%s, mean of %d: %s", title, entry["dice"]["n"], means or "absent from all masks")
        if entry["missed"]:
            log.warning("%s is missing from the prediction in %d case(s).", title, entry["missed"])
        if entry["only_predicted"] and entry["only_predicted"] == entry["dice"]["n"]:
            log.warning("%s is in no reference. Check that the label values agree.", title)
