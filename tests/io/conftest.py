import numpy as np
import pytest
from helpers import make_oblique_grid

from cvunet.core.geometry import Volume


@pytest.fixture
def volume():
    return Volume(
        np.random.default_rng(0).integers(0, 999, (5, 6, 7), np.int16), make_oblique_grid((5, 6, 7))
    )
