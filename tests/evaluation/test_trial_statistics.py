import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

import cvunet
from cvunet.cli import detection as commands
from cvunet.evaluation.trial_statistics import estimate_proportion


def test_sample_size_reproduces_the_trial_enrollment(capsys):
    assert commands.run_sample_size(["--dropout", "0.1"]) == 0
    sizes = [int(word) for word in capsys.readouterr().out.split() if word.isdigit()]
    assert sizes == [135, 197, 134, 196, 149, 218]
    assert cvunet.sample_size(0.87, 0.06) == 121
    with pytest.raises(cvunet.CVUNetError, match="fractions"):
        cvunet.sample_size(87, 6)


@given(st.integers(1, 400), st.floats(0, 1))
def test_estimate_proportion_matches_statsmodels(total, fraction):
    count = round(fraction * total)
    expected = proportion_confint(count, total, method="beta")
    assert estimate_proportion(count, total)["ci95"] == pytest.approx(expected, abs=1e-9)


@given(st.floats(0.5, 0.98), st.floats(0.02, 0.1))
def test_exact_sample_size_is_smallest_within_margin(target, margin):
    def compute_half_width(size):
        return np.ptp(proportion_confint(np.ceil(round(target * size, 9)), size, method="beta")) / 2

    size = cvunet.sample_size(target, margin, exact=True)
    assert compute_half_width(size) <= margin
    # The search starts at Wald's size.
    assert size == cvunet.sample_size(target, margin) or margin < compute_half_width(size - 1)
