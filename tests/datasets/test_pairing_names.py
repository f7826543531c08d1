"""Pairing of label files with cases by name."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.errors import CVUNetError
from cvunet.datasets.case_files import find_label_files
from cvunet.datasets.pairing import pair_cases


def pair_stems(cases, stems):
    pairs = pair_cases(cases, {stem: Path(stem) for stem in stems}).pairs
    return {case: path.name for case, path in pairs.items()}


@pytest.mark.parametrize(
    "stem", ["p1", "P1", "p1_0000", "p1_seg", "p1-label", "Seg_P1", "p1_0000_seg", "p1_tof_gt"]
)
def test_pair_cases_accepts_spellings_of_one_case(stem):
    assert pair_stems(["p1", "p10", "p01"], [stem]) == {"p1": stem}


@pytest.mark.parametrize(
    ("case", "stem"),
    [("p1", "p2"), ("p1_mra", "p1_cta_seg"), ("p1_2", "p12"), ("p1", "p1_0001"), ("p1+", "p1")],
)
def test_pair_cases_does_not_pair_different_cases(case, stem):
    assert pair_cases([case], {stem: Path(stem)}) == ({}, [case], [Path(stem)])


@pytest.mark.parametrize(
    ("cases", "stems"),
    [(["p1"], ["p1_seg", "p1_mask"]), (["p1_mra", "p1_cta"], ["p1_seg"])],
)
def test_pair_cases_raises_on_ambiguity(cases, stems):
    with pytest.raises(CVUNetError, match="cannot be paired"):
        pair_stems(cases, stems)


@given(st.sets(st.integers(0, 30)), st.lists(st.integers(0, 30), unique=True))
def test_pair_cases_pairs_exactly_the_shared_numbers(case_numbers, file_numbers):
    pairs = pair_stems(
        [f"s_{index:04}" for index in case_numbers], [f"S_{index:04}_gt" for index in file_numbers]
    )
    assert pairs == {
        f"s_{index:04}": f"S_{index:04}_gt" for index in case_numbers & set(file_numbers)
    }


def test_find_label_files_reports_unsupported_format(tmp_path, caplog):
    for name in ("a.nii.gz", "b.mnc", "notes.txt"):
        (tmp_path / name).touch()
    assert list(find_label_files(tmp_path)) == ["a"]
    assert "Not read as labels: b.mnc." in caplog.text
