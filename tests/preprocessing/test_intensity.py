"""Intensity normalization."""

import numpy as np

from cvunet.core.geometry import Grid
from cvunet.core.plans import Normalization, Preprocessing
from cvunet.preprocessing.pipeline import preprocess_scan

MR_PREPROCESSING = Preprocessing(
    spacing_mm=(1, 1, 1), skip_air=True, normalization=[Normalization(scheme="mr")]
)


def make_head_in_air(side=96):
    rng = np.random.default_rng(0)
    signal = np.zeros((side,) * 3)
    signal[4:54, 4:54, 4:54] = 200
    return np.hypot(signal + rng.normal(0, 8, signal.shape), rng.normal(0, 8, signal.shape))


def test_mr_normalization_is_invariant_to_gain_and_air_fraction():
    channel = make_head_in_air()
    images = [
        preprocess_scan(
            [array],
            Grid.from_spacing(array.shape, (1, 1, 1)),
            MR_PREPROCESSING.copy_with(skip_air=False),
        ).image.array[0, 10:50, 10:50, 10:50]
        for array in (channel, channel * 37.5, channel[:60, :60, :60])
    ]
    np.testing.assert_allclose(images[1], images[0], atol=0.01)
    np.testing.assert_allclose(images[2], images[0], atol=0.05)
