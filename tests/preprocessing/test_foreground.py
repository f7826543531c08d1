"""Separation of the foreground from air."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.geometry import Grid
from cvunet.morphology.masks import find_points, get_values_at
from cvunet.preprocessing.foreground import find_foreground_blocks
from cvunet.synthesis.simple_phantom import make_phantom


def make_head_in_air(side=96):
    rng = np.random.default_rng(0)
    signal = np.zeros((side,) * 3)
    signal[4:54, 4:54, 4:54] = 200
    return np.hypot(signal + rng.normal(0, 8, signal.shape), rng.normal(0, 8, signal.shape))


def measure_foreground(channel, mask, grid=None):
    """Return whether all of `mask` is foreground, and the foreground fraction of the scan."""
    grid = grid or Grid.from_spacing(channel.shape, (1, 1, 1))
    foreground = find_foreground_blocks([channel], grid, [False])
    blocks = np.rint(foreground.grid.map_indices_from(grid, find_points(mask))).astype(int)
    return get_values_at(foreground.array, blocks).all(), foreground.array.mean()


def test_foreground_excludes_air_but_includes_isolated_and_dark_structures():
    channel, structures = make_head_in_air(), np.zeros((96,) * 3, bool)
    for box, value in [
        (np.s_[90, 90, 80:90], 90),
        (np.s_[60:75, 10:40, 10:40], 30),
        (np.s_[4:54, 20:40, 20:40], 5),
    ]:
        channel[box], structures[box] = value, True
    is_covered, fraction = measure_foreground(channel, structures)
    assert is_covered
    assert fraction < 0.4


@given(st.integers(0, 1000), st.booleans())
def test_foreground_includes_all_phantom_vessels(seed, black_blood):
    phantom = make_phantom(seed, shape=(32, 40, 36), black_blood=black_blood)
    assert measure_foreground(
        phantom.image.array, phantom.vessels.radius_mm > 0, phantom.image.grid
    )[0]


def test_foreground_covers_scan_without_air():
    channel = np.random.default_rng(0).normal(100, 5, (24, 24, 24))
    channel[:6, :6] = 900
    assert measure_foreground(channel, channel > 0) == (True, 1.0)
