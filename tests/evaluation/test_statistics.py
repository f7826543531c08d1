import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cvunet.evaluation import statistics


def test_repeated_measures_anova_equals_paired_t_test_for_two_models():
    table = np.random.default_rng(1).normal(size=(12, 2))
    result, expected = (
        statistics.run_paired_tests(table)["repeated_measures_anova"],
        stats.ttest_rel(*table.T),
    )
    assert (result["F"], result["p_corrected"]) == pytest.approx(
        (expected.statistic**2, expected.pvalue)
    )


def test_run_paired_tests_selects_friedman_for_outlier():
    table = np.random.default_rng(1).normal(0.8, 0.01, (12, 3))
    table[0, 0] = 0
    assert statistics.run_paired_tests(table)["read"] == "friedman"


@given(st.integers(0, 5), st.integers(1, 3), st.integers(0, 99), st.integers(1, 3))
def test_small_or_tied_samples_produce_no_nan(cases, models, seed, levels):
    table = np.random.default_rng(seed).integers(levels, size=(cases, models)) / 10 + 0.7
    results = [
        statistics.run_one_way_anova(list(table.T)),
        statistics.run_paired_tests(table),
        statistics.run_shapiro_wilk(table[:, 0]),
    ]
    assert all((result["p"] is None) == bool(result["note"]) for result in results)
    text = json.dumps(
        [
            results,
            statistics.describe_sample(table[:, 0]),
            statistics.run_pairwise_tests(dict(enumerate(table.T))),
        ]
    )
    assert not re.search("NaN|Infinity", text)
