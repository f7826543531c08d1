"""Reading and writing of CSV files and workbooks."""

from pathlib import Path

import pytest
from workbook_files import write_workbook

from cvunet.core.errors import CVUNetError
from cvunet.io.tables import find_table, read_table, write_table


def write_csv(text):
    Path("cases.csv").write_text(text, encoding="utf-8")
    return Path("cases.csv")


def test_write_table_escapes_formulas(tmp_path):
    write_table(tmp_path / "t.csv", [{"case": "=1+1", "value": -2.5}])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-2.5"
    assert read_table(tmp_path / "t.csv") == [{"case": "=1+1", "value": "-2.5"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('case,note\na,x\nb,"open\nc,x\n', "line 3: a quote"),
        ('case,note\na,x\nb,"open', "line 3: a quote"),
        ('case,note\na,"open\nb,x\nc,5"\n', "line 2: a quote"),
        ('case,note\na,"open\nb,"closed"\n', "line 2: a quote"),
        ('"Title\ncase,note\na,x\n', "line 1: a quote"),
        ("Title\n\ncase,patient,exclude\na,p,no\nb,yes\n", "line 5: the row has 2 of"),
        ('case,note\na,"two\nlines"\nb,x,y\n', "line 4: the row has more"),
        ("Title\ncase,Age,age \na,1,2\n", "line 2: the column 'age' occurs twice"),
    ],
)
def test_read_table_reports_line_of_malformed_csv(text, message):
    with pytest.raises(CVUNetError, match=message):
        read_table(write_csv(text))


def test_read_table_accepts_quoted_newlines_and_trailing_separators():
    rows = read_table(write_csv('Case ID,note,\na,"two\nlines"\n"b" ,5" coil,\n'))
    assert rows == [{"case": "a", "note": "two\nlines"}, {"case": "b", "note": '5" coil'}]
    assert [row.line for row in rows] == [2, 4]


def test_read_table_rejects_ambiguous_or_corrupt_workbooks():
    with pytest.raises(CVUNetError, match=r"sheets \[1, 2\]"):
        read_table(write_workbook("cases.xlsx", [["case"], ["a"]], [["case"], ["b"]]))
    write_workbook("cases.xlsx", [["case"], ["a"]])
    write_csv("case\na\n")
    assert find_table(Path(), "cases") == Path("cases.csv")
    write_csv("case\nb\n")
    with pytest.raises(CVUNetError, match=r"cases\.csv and cases\.xlsx differ"):
        find_table(Path(), "cases")
    Path("cases.xlsx").write_text("case\na\n")
    with pytest.raises(CVUNetError, match="not a readable workbook"):
        read_table(Path("cases.xlsx"))
