"""Slice filters, against their reference implementations."""

import numpy as np
from scipy import ndimage
from skimage.exposure import equalize_adapthist

from cvunet.core.plans import SliceFilter
from cvunet.planning.paper_recipe import FILTERS
from cvunet.preprocessing.filters import filter_slices


def test_paper_filters_match_scipy_and_scikit_image():
    channel = np.random.default_rng(0).integers(0, 900, (32, 3, 48)).astype(np.int16)
    plane = ndimage.uniform_filter(channel[:, 1].astype(np.float32), 3)
    plane = ndimage.gaussian_filter(plane, 1, radius=1)
    expected = equalize_adapthist((plane - plane.min()) / np.ptp(plane), (4, 6), clip_limit=0.1)
    np.testing.assert_allclose(filter_slices(channel, FILTERS, 1)[:, 1], expected, atol=0.05)
    median = filter_slices(channel, [SliceFilter(name="median")], 0)
    np.testing.assert_array_equal(median, ndimage.median_filter(channel, (1, 3, 3)))
