"""The case table (cases.csv): each case's subject, exclusion and attributes."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError, raise_errors
from cvunet.datasets.case_columns import ColumnRole, classify_column
from cvunet.datasets.case_files import get_stem, normalize_case_name
from cvunet.datasets.subjects import SubjectKey, get_name_keys, group_by_keys, normalize_identifier
from cvunet.io.images import get_extension
from cvunet.io.tables import TableRow, read_table

FILE_NAME = "cases.csv"
_TRUE_VALUES = {"1", "1.0", "true", "yes", "y", "x", "✓", "✔"}
_FALSE_VALUES = {"0", "0.0", "false", "no", "n"}
_EXCLUDED, _INCLUDED = {"exclude", "excluded"}, {"include", "included"}
_EXCLUDED_STATUS = re.compile(r"(excluded?|withdrawn)\s*($|[-(:,;]|due\b|because\b|for\b)")
_FAILED = {"fail", "failed", "bad", "reject", "rejected", "unusable"}
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "?"}
_PLACEHOLDER = re.compile(
    r"(anon(ym(ous|i[sz]ed))?[\W_]*(patient|subject)?|redacted|removed|missing|tbd|x+)\^*|#\w+[!?]"
)
_CATEGORIES = {"yes", "no", "true", "false", "patient", "control"}
_IDENTIFYING = (ColumnRole.SUBJECT, ColumnRole.PERSON_NAME, ColumnRole.BIRTH_DATE)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_OR_ID = re.compile(
    r"\d{6}|\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}"
    rf"|\d(st|nd|rd|th)?\W*(of )?{_MONTH}\W*\d\d|\b{_MONTH}\W*\d\d?(st|nd|rd|th)?\W+\d\d"
)
_IGNORE_HINT = "or start its name with 'note' to have it ignored"


class CaseRecord(NamedTuple):
    """One row. `metadata` has `exclude` and the displayable attributes, but no identifier."""

    metadata: dict[str, str]
    subject_keys: frozenset[SubjectKey]


def make_case_matcher(cases: Collection[str]) -> Callable[[str], str | None]:
    """Return a function that maps a table's case name or file name to one of `cases`, or None."""
    by_spelling = {normalize_case_name(case): case for case in cases}
    by_number = defaultdict(list)
    for case in filter(str.isdecimal, cases):
        by_number[normalize_identifier(case)].append(case)

    def find_case(name: str) -> str | None:
        if get_extension(Path(name)):
            name = get_stem(Path(name)).removesuffix("_0000")
        if name in cases:
            return name
        # Spreadsheets store the case 007 as the number 7.
        numeric_matches = by_number.get(normalize_identifier(name), [])
        fallback = numeric_matches[0] if len(numeric_matches) == 1 else None
        return by_spelling.get(normalize_case_name(name), fallback)

    return find_case


def get_patient_keys(value: str) -> set[SubjectKey]:
    """Return the subject keys of a `patient` cell, which is an ID or another case's name."""
    return {("patient", normalize_identifier(value)), ("case", normalize_case_name(value))}


def read_case_table(path: Path, cases: Collection[str]) -> dict[str, CaseRecord]:
    """Return a record for each of `cases` that has a row in the table at `path`.

    Raises:
        CVUNetError: If a row is ambiguous, or a column that is not applied would change a split.
    """
    if not (rows := _match_rows(path, cases)):
        return {}
    headers = next(iter(rows.values())).headers
    columns = [_Column(path.name, name, headers[name], rows) for name in headers if name != "case"]
    errors: list[object] = []
    keys = _read_subject_keys(columns, errors)
    excluded = _read_exclusions(columns, cases, errors)
    subjects = group_by_keys({case: keys[case] | get_name_keys(case) for case in rows})
    for column in columns:
        _check_unapplied_column(column, subjects, excluded, errors)
    raise_errors(path.name, errors)
    metadata = _read_attributes(columns)
    for case in excluded:
        metadata[case]["exclude"] = "yes"
    return {case: CaseRecord(metadata[case], frozenset(keys[case])) for case in rows}


class _Column:
    """A table column. `cells` has the text, and `values` the normalized text, of each case."""

    def __init__(self, file: str, name: str, header: str, rows: Mapping[str, TableRow]) -> None:
        self.file_name, self.name, self.header, self.rows = file, name, header, rows
        self.role = classify_column(header)
        cells = {case: row[name] for case, row in rows.items()}
        self.cells = {case: cell for case, cell in cells.items() if cell.casefold() not in _MISSING}
        self.values = {
            case: cell.casefold()
            for case, cell in self.cells.items()
            if not (self.role in _IDENTIFYING and _PLACEHOLDER.fullmatch(cell.casefold()))
        }

    def format_error(self, case: str, cause: str) -> str:
        """Return a message that names the file, the line of `case`, the column and `cause`."""
        line = f", line {self.rows[case].line}" if case in self.rows else ""
        return f"{self.file_name}{line}: the column '{self.header}' {cause}."


def _match_rows(path: Path, cases: Collection[str]) -> dict[str, TableRow]:
    find_case = make_case_matcher(cases)
    rows: dict[str, TableRow] = {}
    errors, unmatched_lines = [], []
    for row in read_table(path):
        if (case := find_case(row.pop("case"))) is None:
            unmatched_lines.append(row.line)
        elif rows.setdefault(case, row) != row:
            lines = f"lines {rows[case].line} and {row.line}"
            errors.append(f"{path.name}, {lines}: two different rows for '{case}'. Keep one.")
    raise_errors(path.name, errors)
    if unmatched_lines:
        message = f"{path.name}: the 'case' on lines {unmatched_lines[:5]} matches no scan."
        if unlisted := sorted(set(cases) - set(rows)):
            raise CVUNetError(f"{message} {unlisted[:5]} have no row. Use the files' case names.")
        log.warning("%s", message)
    return rows


def _read_subject_keys(columns: list[_Column], errors: list[object]) -> dict[str, set[SubjectKey]]:
    """Return a key per identifier column, and a name and birth date key for cases without ID."""
    keys: dict[str, set[SubjectKey]] = defaultdict(set)
    names: dict[str, list[str]] = defaultdict(list)
    birth_dates: dict[str, str] = {}
    id_columns = [col for col in columns if col.role is ColumnRole.SUBJECT and col.values]
    id_columns.sort(key=lambda column: column.name != "patient")
    for column in id_columns:
        if {*column.values.values()} <= _CATEGORIES:
            cause = f"contains categories, not IDs. Rename it 'group', {_IGNORE_HINT}"
            errors.append(column.format_error(next(iter(column.values)), cause))
        for case, value in column.values.items():
            if re.fullmatch(r"\d[.,]\d+e\+\d+", value):
                cause = "contains an ID that a spreadsheet rounded. Format the column as text"
                errors.append(column.format_error(case, cause))
            other_keys = {(column.name, normalize_identifier(value))}
            keys[case] |= get_patient_keys(value) if column is id_columns[0] else other_keys
    for column in columns:
        for case, value in column.values.items():
            if column.role is ColumnRole.PERSON_NAME:
                names[case] += normalize_identifier(value).split()
            elif column.role is ColumnRole.BIRTH_DATE:
                birth_dates[case] = " ".join(sorted(normalize_identifier(value).split()))
    full_names = {case: " ".join(sorted(words)) for case, words in names.items()}
    # A missing birth date cannot distinguish two people with one name.
    undated = {name for case, name in full_names.items() if case not in birth_dates}
    name_keys = {
        case: ("person", name if name in undated else f"{name} {birth_dates[case]}")
        for case, name in full_names.items()
    }
    unidentified_keys = {key for case, key in name_keys.items() if not keys[case]}
    for case, key in name_keys.items():
        keys[case] |= {key} & unidentified_keys
    return keys


def _read_exclusions(
    columns: list[_Column], cases: Collection[str], errors: list[object]
) -> set[str]:
    excluded = set()
    for column in (col for col in columns if col.role in (ColumnRole.EXCLUDE, ColumnRole.INCLUDE)):
        exclusion_values = (
            _TRUE_VALUES if column.role is ColumnRole.EXCLUDE else _FALSE_VALUES
        ) | _EXCLUDED
        for case, value in column.values.items():
            if value in exclusion_values:
                excluded.add(case)
            elif value not in _TRUE_VALUES | _FALSE_VALUES | _INCLUDED:
                cause = f"is neither yes nor no for {case}. Use yes or no, {_IGNORE_HINT}"
                errors.append(column.format_error(case, cause))
        # An empty `include` cell is ambiguous if other cells are true.
        is_ambiguous = column.role is ColumnRole.INCLUDE and _TRUE_VALUES & {
            *column.values.values()
        }
        if is_ambiguous and (blank_cases := sorted(set(cases) - set(column.values))):
            cause = f"is empty for {blank_cases[:5]}. Use yes or no"
            errors.append(column.format_error(blank_cases[0], cause))
    return excluded


def _check_unapplied_column(
    column: _Column, subjects: Mapping[str, str], excluded: Collection[str], errors: list[object]
) -> None:
    """Add an error if applying `column` would group or exclude additional cases."""
    first_cases: dict[str, str] = {}
    for case, value in column.values.items():
        first_case = first_cases.setdefault(normalize_identifier(value), case)
        if column.role is ColumnRole.POSSIBLE_IDENTIFIER and subjects[first_case] != subjects[case]:
            cause = (
                f"looks like an identifier and is equal for {first_case} and {case}, but is not "
                "applied. Rename it 'subject ID' to keep such cases together"
            )
        elif case not in excluded and (
            (column.role is ColumnRole.POSSIBLE_EXCLUDE and value not in _FALSE_VALUES | _INCLUDED)
            or (column.role is ColumnRole.POSSIBLE_INCLUDE and value in _FALSE_VALUES | _FAILED)
            or (_EXCLUDED_STATUS.match(value) and not column.name.startswith("note"))
        ):
            cause = (
                f"looks like an exclusion of {case}, but is not applied. Write yes in a column "
                "'exclude' to exclude the case"
            )
        else:
            continue
        errors.append(column.format_error(case, f"{cause}, {_IGNORE_HINT}"))
        return


def _split_tokens(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+|[^\W\d_]+", text))


def _read_attributes(columns: list[_Column]) -> dict[str, dict[str, str]]:
    """Return the allow-listed and boolean columns, omitting cells with an identifier or date."""
    identifiers = set[tuple[str, ...]]()
    for column in (col for col in columns if col.role in _IDENTIFYING):
        for value in set(column.values.values()) - _CATEGORIES:
            if column.role is ColumnRole.PERSON_NAME:
                identifiers |= {(word,) for word in _split_tokens(value) if len(word) > 1}
            if len(value) > 3:
                identifiers.add(_split_tokens(value))
    identifiers -= {(word,) for word in _CATEGORIES}
    lengths = set(map(len, identifiers)) - {0}
    attributes: dict[str, dict[str, str]] = defaultdict(dict)
    for column in columns:
        is_flag = (
            column.role is ColumnRole.OTHER
            and {*column.values.values()} <= _TRUE_VALUES | _FALSE_VALUES
        )
        if column.role is not ColumnRole.ATTRIBUTE and not is_flag:
            continue
        for case, value in column.values.items():
            tokens = _split_tokens(value)
            ngrams = (tokens[start : start + n] for n in lengths for start in range(len(tokens)))
            is_private = not identifiers.isdisjoint(ngrams)
            is_decimal = re.fullmatch(r"\d{1,3}[.,]\d+", value)
            if is_decimal or not (is_private or _DATE_OR_ID.search(value)):
                attributes[case][column.name] = column.cells[case]
    return attributes
