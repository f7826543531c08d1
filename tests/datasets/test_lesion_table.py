"""Aneurysm locations from the lesion table."""

import pytest
from workbook_files import write_workbook

from cvunet.core.errors import CVUNetError
from cvunet.datasets.lesion_table import read_locations

CASES = ["a", "b", "c"]


def test_read_locations_parses_workbook():
    header = ["Case", "Location", "x_lps_mm", "y_lps_mm", "z_lps_mm"]
    path = write_workbook("aneurysms.xlsx", [header, ["a", "MCA", 1.0, -2.5, 3.0]])
    (location,) = read_locations(path, CASES)["a"]
    assert (location.name, location.position_lps_mm.tolist()) == ("MCA", [1, -2.5, 3])
    with pytest.raises(CVUNetError, match="line 2"):
        read_locations(write_workbook(path, [header, ["a", "MCA", 1, "nan", 3]]), CASES)
