import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import metrics as monai
from scipy import ndimage

from cvunet.core.geometry import Grid
from cvunet.evaluation.metrics import score_masks
from cvunet.morphology.masks import extract_centerline


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.integers(0, 1000), st.tuples(*[st.floats(0.2, 3)] * 3))
def test_score_masks_matches_monai(seed, spacing):
    fields = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, 14, 17, 20)), (0.7, 1.5, 1.5, 1.5)
    )
    reference, prediction = fields > np.percentile(
        fields, 75, axis=(1, 2, 3), keepdims=True
    ) * np.reshape([1, 0.7], (2, 1, 1, 1))
    scores = score_masks(reference, prediction, Grid.from_spacing(reference.shape, spacing))
    pair = [torch.from_numpy(mask)[None, None].float() for mask in (prediction, reference)]
    matrix = monai.get_confusion_matrix(*pair)
    expected = {
        name: monai.compute_confusion_matrix_metric(name, matrix)
        for name in ("precision", "sensitivity", "specificity")
    }
    expected["dice"] = monai.compute_dice(*pair)
    expected["asd_mm"] = monai.compute_average_surface_distance(
        *pair, True, symmetric=True, spacing=spacing
    )
    expected["hd95_mm"] = monai.compute_hausdorff_distance(
        *pair, True, percentile=95, spacing=spacing
    )
    for name, value in expected.items():
        assert scores[name] == pytest.approx(value.item(), rel=1e-4), name


def test_score_masks_measures_gap_in_line():
    reference = np.zeros((5, 5, 24), bool)
    reference[2, 2, 2:22] = True
    prediction = reference.copy()
    prediction[2, 2, 10:15] = False
    scores = score_masks(reference, prediction, Grid.from_spacing(reference.shape, (1, 1, 0.5)))
    assert scores["cldice"] == pytest.approx(2 * 0.75 / 1.75)
    assert scores["component_error"] == 1
    assert scores["asd_mm"] == pytest.approx(0.5 * (1 + 2 + 3 + 2 + 1) / 35)


@pytest.mark.parametrize("width", [1, 2, 4, 6])
def test_extract_centerline_preserves_tubes_of_any_width(width):
    mask = np.zeros((10, 10, 30), bool)
    mask[2 : 2 + width, 2 : 2 + width, 3:27] = True
    points, _ = extract_centerline(mask)
    assert np.ptp(points[:, 2]) >= 23 - width - 2
    assert mask[tuple(points.T)].all()
