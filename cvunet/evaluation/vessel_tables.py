"""Compute the morphometry rows of a case, and merge them into the cohort's tables."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import MAX_CLASSES, LabelSet, list_label_values
from cvunet.datasets.manifest import Claim, OutputDirectory
from cvunet.io.tables import Row, read_table, write_table
from cvunet.vessels.graph import VesselGraph
from cvunet.vessels.measurements import TOTAL_COLUMNS, compute_totals, make_branch_row

COHORT_TABLES = Claim(["vessels_by_label.csv", "vessels.csv"])


class Morphometry(NamedTuple):
    """A case's vessel graph, and its table rows for the whole mask, per label and per branch."""

    graph: VesselGraph
    totals: Row
    by_label: list[Row]
    branches: list[Row]


def measure_vessels(
    case: str, label_map: Volume, path: Path, label_set: LabelSet | None = None
) -> Morphometry:
    """Build the graph of `label_map` and measure it. `path` names the mask in error messages."""
    if len(labels := list_label_values(label_map.array)) > MAX_CLASSES:
        raise CVUNetError(f"{path} has {len(labels)} distinct values. Pass a mask, not a scan.")
    try:
        graph = VesselGraph.from_label_map(label_map)
    except CVUNetError as error:
        raise CVUNetError(f"{path}: {error}") from None
    totals, by_label = compute_totals(graph, label_map), list[Row]()
    named = label_set.foreground if label_set else ()
    names = {value: label.name for label in named for value in label.values}
    for label in labels:
        row = compute_totals(graph, label_map, label) if len(labels) > 1 else totals
        by_label.append({"case": case, "label": label, **row, "label_name": names.get(label)})
    branches = [make_branch_row(index, each) for index, each in enumerate(graph.branches, start=1)]
    return Morphometry(graph, totals, by_label, branches)


def update_cohort_tables(
    outputs: OutputDirectory, cases: Collection[str], rows: list[Row], by_label: list[Row]
) -> None:
    """Replace the rows of `cases`, and remove the stale rows of cases that failed."""
    headers = ["case", "label", *TOTAL_COLUMNS, "label_name"], ["case", *TOTAL_COLUMNS, "warnings"]
    # Hold the lock from read to write, because a concurrent run may add its own cases.
    with outputs.lock:
        outputs.reload()
        outputs.check_claims([COHORT_TABLES])
        for name, added, header in zip(COHORT_TABLES.names, (by_label, rows), headers, strict=True):
            kept = [row for row in _read_rows(outputs.directory / name) if row["case"] not in cases]
            merged = sorted([*kept, *added], key=lambda row: row["case"])
            write_table(outputs.staging / name, merged, header)
        outputs.commit(COHORT_TABLES)


def _read_rows(path: Path) -> list[Row]:
    """Read a cohort table. Return [] if the file is missing or is not a cohort table."""
    try:
        return [row for row in read_table(path) if "total_length_mm" in row]
    except CVUNetError:
        return []
