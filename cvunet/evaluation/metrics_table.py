"""Parse metrics.csv, including tables that a spreadsheet reformatted or a user edited."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from cvunet.core.errors import CVUNetError
from cvunet.datasets.manifest import Manifest
from cvunet.evaluation.metrics import AUXILIARY_COLUMNS, METRICS
from cvunet.io.tables import TableRow, read_table

ScoreTable = dict[tuple[int, str], dict[str, float]]

# Matched against a header's letters and digits, in lowercase.
_HEADER_PATTERNS = {
    "case": "case",
    "label": "label(value|id|number|no)?",
    "dice": "dice(score|(similarity)?coefficient)?|dsc",
    "precision": "precision|ppv",
    "sensitivity": "sensitivity|recall",
    "specificity": "specificity",
    "asd_mm": "(ass?d|average(symmetric)?surfacedistance)((in)?mm)?",
    "hd95_mm": "((hd|hausdorff(distance)?)95|95(hd|hausdorff(distance)?))((in)?mm)?",
    "cldice": "(cl|cent(re|er)line)dice",
    "component_error": "componenterrors?",
    "centreline_recall": "cent(re|er)linerecall",
    "reference_voxels": "referencevoxels",
    "predicted_voxels": "predictedvoxels",
}
_AGGREGATE_WORDS = {
    *("total", "totals", "subtotal", "sum", "mean", "average", "avg", "median", "overall", "all"),
    *("sd", "std", "stdev", "stddev", "deviation", "min", "minimum", "max", "maximum", "count"),
}
_QUALIFIER_WORDS = {"grand", "standard", "dev", "of", "over", "cases", "label", "labels", "n"}


def read_metrics(
    path: Path, case_count: int | None
) -> tuple[ScoreTable, frozenset[str], list[str]]:
    """Return the scores by label and metric, the case names, and notes on what was skipped.

    `case_count` is the number of evaluated cases according to summary.json, if there is one.
    """
    rows = read_table(path)
    columns, notes = _map_columns(path, rows[0].headers) if rows else ({}, [])
    # In an unedited table, 'max' or 'all' is the name of a case.
    if not Manifest(path.parent).is_unmodified(path.name):
        if lines := [row.line for row in rows if _is_aggregate(row["case"])]:
            notes.append(f"Skipped the aggregate rows of metrics.csv in lines {lines}.")
        rows = [row for row in rows if row.line not in lines]
    scores: ScoreTable = {}
    lines_by_key: dict[tuple[str, int], int] = {}
    for row in rows:
        label, values = _parse_row(path, row, columns)
        if (line := lines_by_key.setdefault((row["case"], label), row.line)) != row.line:
            raise CVUNetError(f"{path}: lines {line} and {row.line} are duplicates. Delete one.")
        for metric, value in values.items():
            scores.setdefault((label, metric), {})[row["case"]] = value
    if not scores:
        raise CVUNetError(f"{path} contains no scores. Run cvunet_evaluate again.")
    cases = frozenset(case for case, _ in lines_by_key)
    if isinstance(case_count, int) and len(cases) > case_count:
        raise CVUNetError(
            f"{path} has {len(cases)} cases, but summary.json records {case_count}. Delete "
            "the rows that are not cases, or delete summary.json if you added cases."
        )
    return scores, cases, notes


def _map_columns(path: Path, headers: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the table's column for each known key, and a note on the columns that are not read."""
    columns: dict[str, str] = {}
    unknown = []
    for column, header in headers.items():
        letters = re.sub(r"[\W_]", "", column)
        matches = (key for key, regex in _HEADER_PATTERNS.items() if re.fullmatch(regex, letters))
        key = next(matches, None)
        if key is None:
            unknown.append(header)
        elif columns.setdefault(key, column) != column:
            raise CVUNetError(
                f"{path}: '{headers[columns[key]]}' and '{header}' are both {key}. Delete one."
            )
    missing = [key for key in ("label", *METRICS) if key not in columns]
    # In cvunet's own table, missing metrics together with unknown columns indicate renamed headers.
    is_cvunet_table = any(key in columns for key in AUXILIARY_COLUMNS)
    if "label" in missing or (missing and unknown and is_cvunet_table):
        raise CVUNetError(
            f"{path} lacks the columns {missing}, and has the unknown columns {unknown}. Restore "
            "the original headers, or delete the unknown columns."
        )
    note = f"{len(unknown)} column(s) of metrics.csv match none of {missing}, and are not compared."
    return columns, [note] if missing and unknown else []


def _is_aggregate(case: str) -> bool:
    """Match aggregate row names such as 'Mean ± SD', 'Total (n=12)' or '', but not 'mean_03'."""
    words = set(re.findall(r"\w+", re.sub(r"\(.*\)|(?<=label) \d+", "", case.casefold())))
    qualifiers = words - _AGGREGATE_WORDS
    return not case or (qualifiers != words and qualifiers <= _QUALIFIER_WORDS)


def _parse_row(
    path: Path, row: TableRow, columns: Mapping[str, str]
) -> tuple[int, dict[str, float]]:
    """Return the label and metric values of `row`. Raise `CVUNetError` for an invalid cell."""

    def create_error(key: str, expected: str) -> CVUNetError:
        return CVUNetError(
            f"{path}, line {row.line}: '{row.headers[columns[key]]}' must be {expected}. Correct "
            "or delete the row, or run cvunet_evaluate again."
        )

    if not (label := _parse_number(row[columns["label"]])).is_integer():
        raise create_error("label", "an integer")
    values = {}
    for key, metric in METRICS.items():
        # R writes a missing value as NA.
        if key not in columns or (cell := row[columns[key]]) in ("", "NA", "N/A"):
            continue
        is_fraction = metric.maximum == 1
        value = _parse_number(cell.removesuffix("%" if is_fraction else "mm"))
        values[key] = value / 100 if is_fraction and "%" in columns[key] + cell else value
        if not (math.isfinite(value) and 0 <= values[key] <= metric.maximum):
            expected = "from 0 to 1" if is_fraction else "of at least 0"
            raise create_error(key, f"blank or a finite number {expected}")
    return int(label), values


def _parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma. Return NaN for other text."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
