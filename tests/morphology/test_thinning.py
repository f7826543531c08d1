import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import euler_number

from cvunet.morphology.masks import find_points, label_components
from cvunet.morphology.thinning import thin_mask

SEEDS = st.integers(0, 10_000)


@given(SEEDS)
def test_thin_mask_preserves_components_and_euler_number(seed):
    mask = np.pad(np.random.default_rng(seed).random((7, 8, 9)) < 0.2 + seed % 7 / 10, 1)
    points = find_points(mask)
    line = np.zeros_like(mask)
    line[tuple(points[thin_mask(points, points[:, 0] % 3)].T)] = True
    assert line.sum() < mask.sum()
    assert label_components(line)[1] == label_components(mask)[1]
    assert euler_number(line, 3) == euler_number(mask, 3)
