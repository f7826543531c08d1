import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from cvunet.morphology import operations
from cvunet.morphology.masks import label_components


def make_random_mask(seed, fraction, shape=(14, 16, 18)):
    return np.random.default_rng(seed).random(shape) < fraction


@given(st.integers(0, 1000), st.sampled_from([3, 5, 7]))
def test_smooth_mask_equals_thresholded_mean_filter(seed, size):
    mask = make_random_mask(seed, 0.5)
    expected = ndimage.uniform_filter(mask.astype(float), size, mode="nearest") > 0.5
    np.testing.assert_array_equal(operations.smooth_mask(mask, size), expected)


def test_remove_small_components_uses_26_connectivity_and_inclusive_size():
    mask = np.zeros((52, 52, 52), bool)
    mask[tuple([np.arange(50)] * 3)] = mask[51, 0, :49] = True
    assert operations.remove_small_components(mask, 50).sum() == 50


@given(st.integers(0, 1000), st.integers(2, 6))
def test_join_components_connects_components_within_max_gap(seed, max_gap):
    mask = make_random_mask(seed, 0.004, (20, 20, 20))
    points, joined = np.argwhere(mask), operations.join_components(mask, max_gap)
    _, groups = connected_components(cdist(points, points) <= max_gap)
    component_ids = label_components(joined)[0][mask]
    assert component_ids.all()
    assert all(len(set(component_ids[groups == group])) == 1 for group in groups)


@pytest.mark.parametrize(("distance", "component_count"), [(10, 1), (11, 2)])
def test_join_components_ignores_gaps_above_size(distance, component_count):
    mask = np.zeros((5, 5, 40), bool)
    mask[2, 2, :10] = mask[2, 2, 9 + distance :] = True
    joined = operations.join_components(mask, 10)
    assert label_components(joined)[1] == component_count
    assert joined.sum() == (40 if component_count == 1 else mask.sum())


def test_fill_cavities_fills_only_small_enclosed_cavities():
    mask = np.ones((12, 12, 12), bool)
    mask[2, 2, 2] = mask[5:9, 5:9, 5:9] = mask[0, 6, 6] = False
    assert np.argwhere(operations.fill_cavities(mask, 10) & ~mask).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(("neck_length", "component_count"), [(1, 2), (12, 1)])
def test_split_components_cuts_short_neck_and_keeps_thin_branch(neck_length, component_count):
    mask = np.zeros((9, 30, 20), bool)
    mask[2:7, 2:7] = mask[2:7, 7 + neck_length : 12 + neck_length] = mask[
        4, 7 : 7 + neck_length, 10
    ] = True
    result = operations.split_components(mask, 1)
    assert label_components(result)[1] == component_count
    assert result.sum() >= mask.sum() - 10
