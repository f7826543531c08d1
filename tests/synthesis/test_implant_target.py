import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cvunet.core.geometry import Grid, Volume
from cvunet.morphology.lesions import extract_lesions
from cvunet.synthesis import aneurysm_shapes
from cvunet.synthesis.implant_target import ImplantTarget
from cvunet.synthesis.simple_phantom import make_phantom


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(3, spacing_mm=(0.5,) * 3, separate_spots=True)


@pytest.fixture(scope="module")
def target(phantom):
    return ImplantTarget.from_mask(phantom.image, phantom.vessels.radius_mm > 0, "phantom")


def test_sample_size_mm_matches_trial_distribution():
    rng = np.random.default_rng(0)
    sizes = np.array([aneurysm_shapes.sample_size_mm(rng) for _ in range(3000)])
    assert (sizes.mean(), sizes.std()) == pytest.approx((3.24, 1.12), abs=0.1)
    assert 1.5 <= sizes.min() < sizes.max() <= 10


@given(seed=st.integers(0, 10**6), is_test_split=st.booleans())
def test_implants_are_bright_disjoint_and_adjacent_to_vessel(phantom, target, seed, is_test_split):
    sacs = aneurysm_shapes.TEST_SACS if is_test_split else aneurysm_shapes.TRAINING_SACS
    image, mask, aneurysms = target.implant_aneurysms(2, sacs, np.random.default_rng(seed))
    lesions = extract_lesions(mask.array, mask.grid)
    assert len(lesions) == len(aneurysms) >= 1
    near_vessel = ndimage.maximum_filter(phantom.vessels.radius_mm > 0, 5)
    for index in (tuple(lesion.points.T) for lesion in lesions):
        assert near_vessel[index].any()
        assert image.array[index].mean() > 1.2 * phantom.image.array[index].mean()
    assert np.mean(image.array != phantom.image.array) < 0.03


def test_implant_matches_scan_noise_blur_and_clipping_value():
    grid, rng = Grid.from_spacing((60, 70, 70), (0.5,) * 3), np.random.default_rng(0)
    z, y, _ = np.indices(grid.shape)
    tube = np.hypot(z - 30, y - 35) < 4
    clean = 100 + 400 * ndimage.gaussian_filter(tube.astype(float), 1.0)
    scan = Volume(clean + rng.normal(0, 12, grid.shape), grid)
    sphere = {"sphere": lambda _: np.array([[0.5, 0, 0, 1.0]])}

    def implant_sphere(array, seed):
        image, mask, _ = ImplantTarget.from_mask(Volume(array, grid), tube, "").implant_aneurysms(
            1, sphere, np.random.default_rng(seed)
        )
        return image.array, mask.array > 0

    for seed in range(3):
        image, mask = implant_sphere(scan.array, seed)
        residual = image - ndimage.uniform_filter(image, 3)
        assert residual[ndimage.binary_erosion(mask, iterations=3)].std() == pytest.approx(
            12, rel=0.3
        )
        slope = ndimage.gaussian_gradient_magnitude(image, 0.7)
        rims = [part & ~ndimage.binary_erosion(part) for part in (mask, tube)]
        assert 0.5 < np.median(slope[rims[0]]) / np.median(slope[rims[1]]) < 1.15
    assert implant_sphere(np.minimum(scan.array, 350), 0)[0].max() == 350
