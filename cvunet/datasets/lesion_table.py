"""The lesion table (aneurysms.csv): each aneurysm's location name and position."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.datasets.case_table import make_case_matcher
from cvunet.io.tables import TableRow, read_table

FILE_NAME = "aneurysms.csv"
POSITION_COLUMNS = ("x_lps_mm", "y_lps_mm", "z_lps_mm")


@dataclass(frozen=True)
class Location:
    """One row of the lesion table. `line` is its line number, for error messages."""

    name: str
    position_lps_mm: np.ndarray | None
    line: int


def make_location_row(position_lps_mm: np.ndarray, location: str) -> dict[str, object]:
    """Return the position and location cells of a lesion table row."""
    position = dict(zip(POSITION_COLUMNS, position_lps_mm.round(2).tolist(), strict=True))
    return {**position, "location": location}


def read_locations(path: Path, cases: Collection[str]) -> dict[str, list[Location]]:
    """Return the locations of `cases`, ignoring other rows and the letter case of names."""
    locations: dict[str, list[Location]] = {}
    spellings: dict[str, str] = {}
    find_case = make_case_matcher(cases)
    for row in read_table(path):
        if "location" not in row:
            raise CVUNetError(f"{path.name} has no 'location' column.")
        if row["location"] and not row["case"]:
            raise CVUNetError(f"{path.name}, line {row.line}: the row has no 'case'. Fill it in.")
        if (case := find_case(row["case"])) and (name := " ".join(row["location"].split())):
            name = spellings.setdefault(name.casefold(), name)
            locations.setdefault(case, []).append(
                Location(name, _parse_position(path, row), row.line)
            )
    return locations


def _parse_position(path: Path, row: TableRow) -> np.ndarray | None:
    by_name = {"_".join(re.findall("[a-z]+", column)): cell for column, cell in row.items()}
    cells = [by_name.get(column, "") for column in POSITION_COLUMNS]
    if not any(cells):
        return None
    with suppress(ValueError):
        numbers = [float(cell.replace(",", ".").replace("\u2212", "-")) for cell in cells]
        if np.isfinite(numbers).all():
            return np.array(numbers)
    columns = ", ".join(POSITION_COLUMNS)
    raise CVUNetError(f"{path.name}, line {row.line}: {columns} must be all numbers or all empty.")
