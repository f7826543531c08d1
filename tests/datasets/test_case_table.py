"""Subjects, exclusions and attributes from the case table."""

from pathlib import Path

import pytest
from workbook_files import write_workbook

from cvunet.core.errors import CVUNetError
from cvunet.datasets.case_table import read_case_table
from cvunet.datasets.subjects import group_by_keys

CASES = ["a", "b", "c"]


def write_csv(text):
    Path("cases.csv").write_text(text, encoding="utf-8")
    return Path("cases.csv")


def read_column(header, *cells):
    rows = "".join(f"{case},{cell}\n" for case, cell in zip(CASES, cells, strict=True))
    return read_case_table(write_csv(f"case,{header}\n{rows}"), CASES)


def get_subjects(table):
    return list(group_by_keys({case: row.subject_keys for case, row in table.items()}).values())


def get_excluded_cases(table):
    return [case for case, row in table.items() if "exclude" in row.metadata]


@pytest.mark.parametrize(
    "text",
    [
        "case,patient\na,P1\nb,P1\n",
        "\ufeffCase;Patient\r\na;P1\r\n;\r\nB ;P1\r\n",
        "Our cohort, 2020\n\nPATIENT\tCASE\t\nP1\ta_0000.nii.gz\t\nP1\tb\t\n",
        'sep=;\n"case";"Patient ID"\n"a";"P1"\n"b";"P1"',
    ],
)
def test_read_case_table_accepts_csv_dialects(tmp_path, text):
    (tmp_path / "cases.csv").write_bytes(text.encode())
    table = read_case_table(tmp_path / "cases.csv", ["a", "b"])
    assert all(("patient", "p 1") in table[case].subject_keys for case in "ab")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("case,site\n01,Zürich".encode("cp1252"), "UTF-8"),
        ("case,site\n01,x".encode("utf-16"), "UTF-8"),
        (b"name,age\n01,5", "no 'case' column"),
        (b"case,patient\n01,p\n3,p", r"lines \[3\] matches no scan"),
        (b"case,exclude\n01,maybe", "yes or no"),
        (b"case,age\n01,5\n01,6", "two different rows"),
        (b"case,age\n01,5,5", "more cells"),
    ],
)
def test_read_case_table_rejects_ambiguous_csv(tmp_path, content, cause):
    (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(CVUNetError, match=cause):
        read_case_table(tmp_path / "cases.csv", ["01", "02"])


def test_read_case_table_accepts_title_floats_and_merged_cells():
    rows = [["Cohort"], [], [None, "Case", "MRN", "Age"], [None, 7.0, 1234.0, 61.0], []]
    rows += [[None, 8.0, "001234", 54.5], [None, 9.0, 5.0], [None, 10.0]]
    path = write_workbook("cases.xlsx", [["Legend"]], rows, merged_range="C7:C8")
    table = read_case_table(path, ["007", "008", "009", "010"])
    assert get_subjects(table) == ["007", "007", "009", "009"]
    assert [row.metadata.get("age") for row in table.values()] == ["61", "54.5", None, None]


@pytest.mark.parametrize(
    "header",
    [
        *("Patient No", "Patient No.", "Patient #", "MRN", "participant", "participant_id", "ID"),
        *("subject", "pat_id", "PatientID", "Medical Record Number", "Patient's Name", "患者编号"),
    ],
)
def test_subject_column_spellings_group_cases(header):
    table = read_column(header, "P-17", "P2", "p17")
    assert get_subjects(table) == ["a", "b", "a"]
    assert not any(row.metadata for row in table.values())


def test_subject_columns_combine_in_separate_namespaces():
    assert get_subjects(read_column("patient,MRN", "1,", "1,9", ",9")) == ["a", "a", "a"]
    assert get_subjects(read_column("patient,MRN", "1,2", "2,3", "3,1")) == CASES
    assert get_subjects(read_column("patient", "anonymous", "n/a", "anonymous")) == CASES
    assert get_subjects(read_column("MRN,name", "1,Li Wei", "2,Li Wei", "3,Li Wei")) == CASES
    namesakes = read_column("name,DOB", "Li Wei,1.2.60", "Li Wei,3.4.70", "Wei Li,1.2.60")
    assert get_subjects(namesakes) == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("excluded", ("no", "yes", "")),
        ("Exclude?", ("", "x", "")),
        ("is_excluded", ("FALSE", "TRUE", "FALSE")),
        ("include", ("1", "0", "1")),
        ("Included", ("", "no", "")),
        ("use", ("include", "exclude", "include")),
        ("exclude,exclusion reason", (",", "yes,motion", ",")),
    ],
)
def test_exclusion_column_spellings_exclude_cases(header, cells):
    assert get_excluded_cases(read_column(header, *cells)) == ["b"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Study ID", ("Zq1", "Zq2", "Zq1")),
        ("pateint", ("Zq1", "Zq2", "Zq1")),
        ("Hospital No", ("Zq1", "Zq2", "Zq1")),
        ("Reason for exclusion", ("", "Zq moved", "")),
        ("QC", ("pass", "fail", "pass")),
        ("status", ("ok", "excluded", "ok")),
        ("include", ("yes", "", "yes")),
        ("exclude", ("Zq", "", "")),
        ("patient", ("yes", "no", "yes")),
        ("MRN", ("1.23E+11", "1.23E+11", "7")),
    ],
)
def test_unapplied_column_error_names_header_and_omits_cells(header, cells):
    with pytest.raises(CVUNetError, match=f"line .: the column '{header}'") as error:
        read_column(header, *cells)
    assert "Zq" not in str(error.value)
    assert not get_excluded_cases(read_column(f"note {header}", *cells))


@pytest.mark.parametrize(
    "header",
    [
        "scanner_id",
        "carotid",
        "Patient Age",
        "aneurysm no",
        "inclusion date",
        "part",
        "series no",
        "dataset_id",
        "participant type",
    ],
)
def test_ordinary_columns_neither_group_cases_nor_raise(header):
    assert get_subjects(read_column(header, "5", "5", "6")) == CASES


def test_read_case_table_keeps_only_allow_listed_attributes():
    row = "Jane Doe,54,Doe's sister has one,1960-01-02,yes,Prisma,Main Street 5"
    table = read_column("patient name,age,diagnosis,visit,diabetic,scanner,Adresse", *[row] * 3)
    assert table["a"].metadata == {"age": "54", "diabetic": "yes", "scanner": "Prisma"}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("group", ("patient", "control", "patient")),
        ("diagnosis", ("aneurysm", "healthy", "aneurysm")),
        ("hospital", ("Guys", "IOP", "Guys")),
        ("inpatient", ("yes", "no", "yes")),
        ("patent", ("yes", "no", "yes")),
    ],
)
def test_category_columns_are_kept_as_attributes(header, cells):
    rows = [f"Patient {index},{cell}" for index, cell in enumerate(cells)]
    table = read_column(f"name,{header}", *rows)
    assert get_subjects(table) == CASES
    assert tuple(record.metadata[header] for record in table.values()) == cells


@pytest.mark.parametrize("name", ["Anonymous Patient", "ANONYMIZED^^^^"])
def test_placeholder_names_do_not_group_cases(name):
    assert get_subjects(read_column("patient name", *[name] * 3)) == CASES


@pytest.mark.parametrize("header", ["Patient (anonymized)", "patient_hash", "hashed subject ID"])
def test_qualified_subject_header_groups_cases(header):
    assert get_subjects(read_column(header, "P1", "P1", "P2")) == ["a", "a", "c"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Failed QC", ("no", "yes", "no")),
        ("remove from analysis", ("no", "yes", "no")),
        ("status", ("ok", "Excluded (motion)", "ok")),
        ("status", ("ok", "withdrawn", "ok")),
    ],
)
def test_unapplied_exclusion_is_an_error(header, cells):
    with pytest.raises(CVUNetError, match="exclusion of b"):
        read_column(header, *cells)


def test_name_groups_cases_if_a_birth_date_is_missing():
    table = read_column("name,dob", "Name A,1961-03-03", "Name A,", "Name B,")
    assert get_subjects(table) == ["a", "a", "c"]


@pytest.mark.parametrize(
    "cell", ["sister of ab 12345", "see Wu", "born 3 March 1961", "since Mar 3rd 1961"]
)
def test_attribute_with_identifier_or_date_is_omitted(cell):
    rows = "AB-12345,Li Wu,SAH grade 2", f"AB-22222,Name B,{cell}", "AB-3,Name C,"
    table = read_column("MRN,patient name,diagnosis", *rows)
    assert [table[case].metadata for case in "ab"] == [{"diagnosis": "SAH grade 2"}, {}]
