import numpy as np
import pytest

from cvunet.core.geometry import Grid, Volume
from cvunet.synthesis.simple_phantom import make_phantom
from cvunet.vessels.arteries import extract_artery_skeleton, find_arteries


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(3, spacing_mm=(0.5,) * 3, separate_spots=True)


@pytest.mark.parametrize("box", [np.s_[0:80, 0:112, 0:96], np.s_[15:45, 30:85, 25:72]])
@pytest.mark.parametrize("clipped", [False, True])
def test_find_arteries_segments_heads_and_slabs_with_or_without_clipping(phantom, box, clipped):
    image, radius = phantom.image.crop(box), phantom.vessels.radius_mm[box]
    clipping_value = np.median(image.array[radius > 0.7]) if clipped else np.inf
    found = find_arteries(0.01 * np.minimum(image.array, clipping_value) - 3, image.grid)
    assert found[radius > 0.7].mean() > 0.85
    # The mask includes the eyes and spots. A global Otsu threshold would select about 40%.
    assert found.mean() < 0.04


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("bias_field", [lambda x: 1 + 0.2 * x, lambda x: 1 - 0.5 * x**2])
def test_find_arteries_does_not_classify_dark_slab_side_as_air(axis, bias_field):
    grid = Grid.from_spacing((50, 100, 100), (0.6,) * 3)
    z, y, _ = indices = np.indices(grid.shape)
    tubes = (np.hypot(z - 8, y - 15) < 3) | (np.hypot(z - 35, y - 60) < 3)
    gain = bias_field(2 * indices[axis] / grid.shape[axis] - 1)
    image = (100 + 400 * tubes) * gain + np.random.default_rng(0).normal(0, 8, grid.shape)
    assert find_arteries(image, grid)[tubes].mean() > 0.95


def test_artery_skeleton_is_empty_for_noise_sphere_and_black_blood(phantom):
    grid = Grid.from_spacing((50, 60, 60), (0.6,) * 3)
    noise = np.random.default_rng(0).normal(100, 10, grid.shape)
    sphere = noise + 300 * (np.linalg.norm(np.indices(grid.shape) - 25, axis=0) < 5)
    black_blood_image = make_phantom(0, shape=(48, 64, 64), black_blood=True).image
    scans = Volume(noise, grid), Volume(sphere, grid), black_blood_image, phantom.image
    found = [
        len(extract_artery_skeleton(Volume(scan.array[None], scan.grid))) > 0 for scan in scans
    ]
    assert found == [False, False, False, True]
