"""Reading of CSV files and workbooks, and writing of CSV files without formula injection.

Errors give a line number and quote no cell, because cells may contain names and IDs.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import write_text

Row = Mapping[str, Any]
WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls")
TABLE_EXTENSIONS = (".csv", ".tsv", *WORKBOOK_EXTENSIONS)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# The cells of each record, keyed by the line number at which the record starts.
_Records = dict[int, list[str]]


class TableRow(dict[str, str]):
    """The cells of the row at `line`, by lowercase column name.

    `headers` maps those names to their spelling in the file.
    """

    def __init__(self, cells: Mapping[str, str], line: int, headers: Mapping[str, str]) -> None:
        super().__init__(cells)
        self.line, self.headers = line, headers


def write_table(path: Path, rows: Sequence[Row], columns: Iterable[str] | None = None) -> None:
    """Write `rows` as CSV, with `columns` or else all keys as the header.

    None becomes an empty cell. Text that a spreadsheet would evaluate as a formula is escaped with
    a leading apostrophe.
    """
    columns = list(columns or dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in chain([columns], (map(row.get, columns) for row in rows)):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
            for cell in cells
        )
    write_text(path, text.getvalue())


def find_table(directory: Path, stem: str) -> Path | None:
    """Return the table named `stem` in `directory`, in any format and letter case, or None.

    Raise `CVUNetError` if there are several with different content.
    """
    names = {stem + extension for extension in TABLE_EXTENSIONS}
    paths = sorted(path for path in directory.iterdir() if path.name.lower() in names)
    if len(paths) > 1 and any(read_table(path) != read_table(paths[0]) for path in paths[1:]):
        raise CVUNetError(f"{' and '.join(path.name for path in paths)} differ. Keep one.")
    return next(iter(paths), None)


def read_table(path: Path, key: str = "case") -> list[TableRow]:
    """Read the rows below the first line that has a `key` column, from CSV or a workbook.

    Raise `CVUNetError` with the line number if the table is malformed.
    """
    is_workbook = path.suffix.lower() in WORKBOOK_EXTENSIONS
    try:
        records = _read_workbook(path, key) if is_workbook else _read_csv(path, key)
    except OSError as error:
        raise CVUNetError(f"{path.name} cannot be read: {error.strerror}.") from error
    if not records:
        raise CVUNetError(
            f"{path.name} has no '{key}' column. It needs a header row, and must be .xlsx, or "
            "UTF-8 text separated by commas, semicolons or tabs."
        )
    (header_line, header), *body = records.items()
    columns = [" ".join(cell.casefold().split()) for cell in header]
    columns[_find_key_column(header, key) or 0] = key
    if duplicates := [name for name in columns if name and columns.count(name) > 1]:
        raise CVUNetError(
            f"{path.name}, line {header_line}: the column '{duplicates[0]}' occurs twice. Keep one."
        )
    headers = {name: cell for name, cell in zip(columns, header, strict=True) if name}
    column_count = max(map(columns.index, headers)) + 1
    rows = []
    for line, cells in body:
        if not any(cells) or cells == header:
            continue
        if any(cells[len(columns) :]):
            raise CVUNetError(
                f"{path.name}, line {line}: the row has more cells than the header's "
                f"{len(columns)}. Put quotes around text that contains the separator."
            )
        if len(cells) < column_count:
            raise CVUNetError(
                f"{path.name}, line {line}: the row has {len(cells)} of the header's "
                f"{column_count} cells. Add a separator for each empty cell, or delete the line."
            )
        named = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
        rows.append(TableRow(named, line, headers))
    return rows


def _find_key_column(cells: Sequence[str], key: str) -> int | None:
    """Return the index of the column `key`, or else of a variant such as 'Case ID' for 'case'."""
    matches = (
        index
        for pattern in (key, rf"{key}[\W_]*(id|name|no|number)?[\W_]*")
        for index, cell in enumerate(cells)
        if re.fullmatch(pattern, cell, re.IGNORECASE)
    )
    return next(matches, None)


def _skip_title_rows(records: _Records, key: str) -> _Records:
    headers = (line for line, cells in records.items() if _find_key_column(cells, key) is not None)
    start = next(headers, None)
    return {line: cells for line, cells in records.items() if start and line >= start}


def _read_csv(path: Path, key: str) -> _Records:
    try:
        # Append a line, so that an unclosed quote on the last line also yields a multiline record.
        lines = [*io.StringIO(path.read_text(encoding="utf-8-sig")), "\n"]
    except UnicodeDecodeError as error:
        raise CVUNetError(f"{path.name} is not UTF-8. Save it as 'CSV UTF-8'.") from error
    parsed = {
        separator: _skip_title_rows(dict(_parse_records(path, lines, separator)), key)
        for separator in ",;\t"
    }
    separator = max(parsed, key=lambda option: len(next(iter(parsed[option].values()), [])))
    # An unclosed quote can hide the header row. If no header is found, check every line.
    starts = list(parsed[separator] or dict(_parse_records(path, lines, separator)))
    for start, end in zip(starts, [*starts[1:], len(lines) + 1], strict=False):
        if end - start > 1 and _has_unclosed_quote(lines[start - 1 : end - 1], separator):
            raise CVUNetError(
                f"{path.name}, line {start}: a quote is not closed on this line, so the rows "
                "after it would be read as one cell. Close or remove the quote."
            )
    return parsed[separator]


def _parse_records(path: Path, lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, list(map(_format_cell, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise CVUNetError(f"{path.name}, line {line}: {error}. Check its quotes.") from error


def _has_unclosed_quote(lines: list[str], separator: str) -> bool:
    """Return whether a multiline record results from stray quotes, not from a multiline cell."""
    try:
        cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return len(cells) > 1 and all(
        line.count(separator) == len(cells) - 1 for line in lines if line.strip()
    )


def _read_workbook(path: Path, key: str) -> _Records:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        sheets = {
            index: workbook.get_sheet_by_name(sheet.name, load_merged_cells=True)
            for index, sheet in enumerate(workbook.sheets_metadata, start=1)
            if sheet.visible == SheetVisibleEnum.Visible
        }
    except CalamineError as error:
        raise CVUNetError(
            f"{path.name} is not a readable workbook ({error}). Save it as .xlsx with no password."
        ) from error
    tables = {}
    for index, sheet in sheets.items():
        rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
        # Copy a vertically merged cell, such as one patient ID for several scans, to each row.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
        if records := _skip_title_rows(dict(enumerate(rows, start=1)), key):
            tables[index] = records
    if len(tables) > 1:
        raise CVUNetError(
            f"{path.name}: the sheets {list(tables)} each have a '{key}' column. Merge them, or "
            "hide all but one."
        )
    return next(iter(tables.values()), {})


def _format_cell(value: object) -> str:
    """Return `value` as text, without formula escaping and with a workbook's 7.0 as '7'."""
    cell = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell
