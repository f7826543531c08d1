import numpy as np
import pytest

from cvunet.core.geometry import Volume
from cvunet.evaluation.metrics import compute_dice
from cvunet.morphology.masks import label_components
from cvunet.synthesis.simple_phantom import make_phantom
from cvunet.vessels.graph import count_bifurcations


def test_make_phantom_is_deterministic_per_seed():
    first, repeated, other = (
        make_phantom(seed, shape=(24, 24, 24)).image.array for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("black_blood", [False, True])
def test_phantom_tree_is_connected_tapered_and_not_separable_by_threshold(black_blood):
    phantom = make_phantom(3, black_blood=black_blood)
    image, radii = phantom.image.array, phantom.vessels.centerline_radius_mm
    label = phantom.vessels.radius_mm > 0
    assert label_components(label)[1] <= 3
    assert count_bifurcations(Volume(label, phantom.image.grid)) > 30
    assert radii.min() == pytest.approx(0.4, abs=0.01)
    assert radii.max() > 1.6
    assert (image[label].mean() < np.median(image[30:50, 30:80, 30:70])) == black_blood
    levels = np.percentile(image, np.r_[0:100:4, 99:100:0.1])
    assert (
        max(
            compute_dice(label, (image >= low) & (image <= high))
            for low in levels
            for high in levels
        )
        < 0.5
    )
