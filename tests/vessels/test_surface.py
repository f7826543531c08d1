import numpy as np
import pytest
from tubes import make_tubes

from cvunet.core.geometry import Grid, Volume
from cvunet.vessels.surface import Surface

SPACINGS = [(0.5, 0.5, 0.5), (0.8, 0.4, 0.4), (0.3, 0.7, 0.45)]


@pytest.mark.parametrize("mirrored", [False, True])
def test_surface_is_closed_oriented_outward_and_on_wall(mirrored):
    sphere = make_tubes([([5, -7, 9], [5, -7, 9.01], 6)], SPACINGS[1], seed=3)
    if mirrored:
        sphere = Volume(
            sphere.array.T, Grid(sphere.array.T.shape, sphere.grid.affine[:, [2, 1, 0, 3]])
        )
    full_surface = Surface.from_label_map(sphere)
    for surface in (full_surface, full_surface.simplify(1500)):
        volume = np.linalg.det(surface.vertices_mm[surface.faces]).sum() / 6
        assert volume == pytest.approx(4 / 3 * np.pi * 6**3, rel=0.06)
        assert np.linalg.norm(surface.vertices_mm - [5, -7, 9], axis=1) == pytest.approx(6, abs=0.4)
    assert len(surface.faces) <= 1500 < len(full_surface.faces)
