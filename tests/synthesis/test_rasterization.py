import numpy as np
import pytest

from cvunet.synthesis.rasterization import rasterize_tree
from cvunet.synthesis.simple_tree import VesselTree


def test_rasterized_tube_has_analytic_volume():
    tree = VesselTree(
        np.array([[4.1, 5.2, 6.3], [16.1, 14.2, 6.3]]), np.array([-1, 0]), np.full(2, 2.0)
    )
    rasterized = rasterize_tree(tree, (30, 50, 30), np.array([0.8, 0.4, 0.4]))
    volume = np.pi * 4 * 15 + 4 / 3 * np.pi * 8
    assert np.count_nonzero(rasterized.radius_mm) * 0.128 == pytest.approx(volume, rel=0.04)
    assert rasterized.fill.sum() * 0.128 == pytest.approx(volume, rel=0.04)
