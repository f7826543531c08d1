"""Interpolation of images and class maps."""

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import make_oblique_grid
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.geometry import Grid, Volume
from cvunet.io.itk import to_image
from cvunet.preprocessing.resampling import resample, resample_classes


@given(st.tuples(*[st.integers(3, 20)] * 3))
def test_resample_linear_matches_simpleitk(shape):
    volume = Volume(
        np.random.default_rng(0).random((7, 9, 11), np.float32), make_oblique_grid((7, 9, 11))
    )
    grid = volume.grid.resize(shape)
    expected = sitk.Resample(to_image(volume), to_image(Volume(np.zeros(shape), grid)))
    np.testing.assert_allclose(
        resample(volume, grid, "linear").array, sitk.GetArrayFromImage(expected), atol=1e-4
    )


def test_resample_cubic_preserves_thin_line_when_downsampling():
    grid = Grid.from_spacing((4, 4, 64), (1, 1, 1))
    for index in range(24, 32):
        array = np.zeros(grid.shape)
        array[..., index] = 1
        assert resample(
            Volume(array, grid), grid.resize((4, 4, 8)), "cubic"
        ).array.sum() == pytest.approx(2, rel=0.01)


def test_resample_classes_creates_no_intermediate_class():
    classes = np.zeros((8, 8, 8), np.uint8)
    classes[2:6, 2:6, 1:4], classes[2:6, 2:6, 4:7] = 1, 3
    grid = Grid.from_spacing(classes.shape, (1, 1, 1))
    result = resample_classes(Volume(classes, grid), grid.resize((16, 16, 16)))
    assert set(np.unique(result)) == {0, 1, 3}
    assert np.count_nonzero(result) == pytest.approx(8 * np.count_nonzero(classes), rel=0.1)
