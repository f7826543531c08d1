"""Label values, regions and mirror partners of `LabelSet`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.errors import CVUNetError
from cvunet.core.labels import LabelSet

VALUE_SETS = st.lists(st.integers(1, 6), min_size=1, max_size=4, unique=True)


@given(st.sets(st.integers(-300, 70000).filter(bool), min_size=1, max_size=6))
def test_label_values_round_trip_through_classes(values):
    labels = LabelSet.from_names({f"name {value}": value for value in values})
    label_map = np.array([[[0, *values]]])
    classes = labels.to_classes(label_map, "file")
    assert sorted(classes.ravel()) == list(range(len(values) + 1))
    np.testing.assert_array_equal(labels.to_values(classes), label_map)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"vessel": 1, "ignore": 1}, "share a value"),
        ({"all": [0, 1], "core": 2}, "background"),
        ({"background": 1, "vessel": 0}, "background"),
        ({"a": 1, "b": 1}, "share a value"),
        ({"0": "background", "1": "vessel"}, "whole number"),
    ],
)
def test_from_names_rejects_invalid_labels(names, cause):
    with pytest.raises(CVUNetError, match=cause):
        LabelSet.from_names(names)


def test_find_mirror_partners_pairs_sides_by_name():
    names = [
        "BA",
        "R-PCA",
        "L-PCA",
        "leftICA",
        "rightICA",
        "LSA",
        "RMCA",
        "LMCA",
        "M1 left",
        "M2 right",
    ]
    labels = LabelSet.from_names({name: value for value, name in enumerate(names, start=1)})
    assert labels.find_mirror_partners() == {2: 3, 3: 2, 4: 5, 5: 4, 7: 8, 8: 7, 9: None, 10: None}


@given(st.lists(VALUE_SETS, min_size=1, max_size=4).filter(lambda sets: max(map(len, sets)) > 1))
def test_regions_are_reconstructed_from_classes(sets):
    labels = LabelSet.from_names({f"r{index}": values for index, values in enumerate(sets)})
    label_map = np.array([[[0, *{value for values in sets for value in values}]]])
    written = labels.to_values(labels.to_classes(label_map, "file"))
    for region, values in zip(labels.scored_regions, sets, strict=True):
        np.testing.assert_array_equal(region.compute_mask(written), np.isin(label_map, values))


def test_region_classes_follow_regions_class_order():
    kidney = LabelSet.from_names({"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, [1, 3, 2])
    assert dict(zip(kidney.names, kidney.values, strict=True)) == {
        "background": 0,
        "kidney": 1,
        "tumor": 2,
        "masses": 3,
    }
    assert LabelSet.from_names({"vessel": [1, 2]}, [2]).values == [0, 2]
