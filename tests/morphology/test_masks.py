import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.geometry import Grid
from cvunet.evaluation.metrics import score_masks
from cvunet.morphology.masks import extract_centerline


@given(st.floats(1, 5), st.sampled_from([0, 0.5]), st.permutations(range(3)), st.booleans())
def test_centerline_recall_equals_length_fraction_at_any_width(radius, offset, axes, is_flipped):
    z, y, x = np.ogrid[:100, -7:8, -7:40]
    trunk = np.hypot(y - offset, x - 0.5) <= radius
    reference = trunk | ((np.hypot(y, z - 90) <= 1) & (x >= 0))
    prediction = reference & (z >= 70)
    step = -1 if is_flipped else 1
    masks = [mask[::step].transpose(axes) for mask in (reference, prediction)]
    scores = score_masks(*masks, Grid.from_spacing(masks[0].shape, (0.5,) * 3))
    assert scores["centreline_recall"] == pytest.approx(70 / 140, abs=0.06)


def test_extract_centerline_covers_every_component_one_voxel_wide():
    mask = np.zeros((60, 12, 12), bool)
    mask[:, :4, :4] = mask[:2, 8:10, 8:10] = mask[30, 6, 6] = True
    points, component_ids = extract_centerline(mask)
    assert set(component_ids) == {1, 2, 3}
    assert 55 <= np.count_nonzero(component_ids == 1) <= 60
    assert mask[tuple(points.T)].all()
