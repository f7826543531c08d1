"""Cross-validation folds and holdout sets."""

import json

import pytest
from helpers import make_tube_case, write_dataset
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.errors import CVUNetError
from cvunet.datasets.splits import assign_group_folds, load_splits, select_holdout_cases
from cvunet.datasets.workspace import Workspace

COHORTS = st.lists(st.integers(0, 12), min_size=2, max_size=40).filter(
    lambda ids: len(set(ids)) > 1
)


@given(COHORTS)
def test_folds_and_holdout_never_split_a_patient(ids):
    patients = {f"case{index}": str(patient) for index, patient in enumerate(ids)}
    folds = assign_group_folds(patients)
    assert len(folds) == min(4, len(set(ids)))
    assert sorted(case for fold in folds for case in fold["val"]) == sorted(patients)
    for holdout in [*(fold["val"] for fold in folds), select_holdout_cases(patients, 0.2)]:
        remaining = patients.keys() - set(holdout)
        assert holdout
        assert remaining
        assert not {patients[case] for case in holdout} & {patients[case] for case in remaining}
    assert assign_group_folds(dict(reversed(patients.items()))) == folds


def test_stored_folds_persist_when_cases_are_added():
    write_dataset("Growing", [make_tube_case(0)] * 6)
    before = load_splits(Workspace.open("Growing"))
    write_dataset("Growing", [make_tube_case(0)] * 8)
    after = load_splits(Workspace.open("Growing"))
    assert all(set(old["val"]) <= set(new["val"]) for old, new in zip(before, after, strict=True))
    assert [len(fold["val"]) for fold in after] == [2] * 4


@pytest.mark.parametrize("location", ["raw", "preprocessed"])
def test_load_splits_validates_and_returns_user_splits(small_dataset, tmp_path, location):
    splits = [{"train": ["phantom_003"], "val": ["phantom_000"]}]
    path = tmp_path / location / small_dataset.name / "splits_final.json"
    path.write_text(json.dumps(splits))
    assert load_splits(Workspace.open("Small")) == splits
    assert json.loads(path.read_text()) == splits
    path.write_text(
        json.dumps([{"train": ["phantom_000", "unknown_case"], "val": ["phantom_000"]}])
    )
    with pytest.raises(CVUNetError, match=r"(?s)both train and val.*unknown_case"):
        load_splits(Workspace.open("Small"))


def test_load_splits_rejects_stored_folds_with_patient_leakage(small_dataset):
    (small_dataset / "cases.csv").write_text("case,patient\nphantom_000,A\nphantom_001,a\n")
    with pytest.raises(CVUNetError, match="Delete it"):
        load_splits(Workspace.open("Small"))
