import numpy as np
import pytest

from cvunet.core.geometry import Grid
from cvunet.morphology.lesions import Lesion, sample_voi_centers
from cvunet.morphology.masks import trace_tree

VOI_SIZE = np.full(3, 32)


def test_sample_voi_centers_covers_even_width_vessel():
    mask = np.zeros((20, 20, 80), bool)
    mask[8:12, 8:12, 5:75] = True
    tree = trace_tree(mask, Grid.from_spacing(mask.shape, (0.5,) * 3))
    centers = sample_voi_centers(tree, 12)
    assert 6 <= len(centers) <= 12
    assert np.ptp(centers[:, 2]) > 50


@pytest.mark.parametrize("side", [4, 44])
def test_voi_fraction_reaches_one_for_lesion_larger_than_voi(side):
    grid = Grid.from_spacing((100,) * 3, (0.5,) * 3)
    lesion = Lesion(np.argwhere(np.ones((side,) * 3)) + 50 - side // 2, grid)
    centers = np.array([[50, 50, 50], [50, 50, 50 + max(16, side // 2)], [50, 50, 90]])
    assert lesion.compute_voi_fractions(centers, VOI_SIZE).tolist() == [1, 0.5, 0]
