import numpy as np
import pytest

from cvunet.evaluation.quality.image_quality import assess_quality


def test_noise_score_equals_noise_to_signal_ratio():
    channel = np.random.default_rng(0).normal(1000, 50, (30, 64, 64))
    assert assess_quality(channel, 0).noise == pytest.approx(0.05, rel=0.06)
