"""Statistical tests for one metric across models.

A test whose preconditions fail returns null statistics and the reason under `note`.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.anova import AnovaRM
from statsmodels.stats.multitest import multipletests

from cvunet.evaluation.metrics import summarize_sample

StatisticalResult = dict[str, Any]
ALPHA = 0.05
MIN_CASE_COUNT = 3
_TOO_FEW_NOTE = f"Not tested: fewer than {MIN_CASE_COUNT} cases."
_CONSTANT_NOTE = "Not tested: the values do not vary."
_ONE_MODEL_NOTE = "Not tested: there is only one model."


def is_constant(values: np.ndarray) -> bool:
    """Return True if `values` differ only by rounding error, which would inflate a statistic."""
    return bool(np.ptp(values) <= 1e-12 * max(np.abs(values).max(), 1))


def describe_sample(
    values: np.ndarray, minimum: float = -np.inf, maximum: float = np.inf
) -> StatisticalResult:
    """Return the count, mean, median, SD and 95% t interval, clipped to [`minimum`, `maximum`]."""
    result: StatisticalResult = {**summarize_sample(values), "median": None, "ci95": None}
    if count := len(values):
        result["median"] = float(np.median(values))
    if count > 1:
        mean = result["mean"]
        half_width = float(stats.t.ppf(1 - ALPHA / 2, count - 1) * result["sd"] / np.sqrt(count))
        result["ci95"] = [max(mean - half_width, minimum), min(mean + half_width, maximum)]
    return result


def run_shapiro_wilk(values: np.ndarray) -> StatisticalResult:
    """Test `values` for normality."""
    if (is_small := len(values) < MIN_CASE_COUNT) or is_constant(values):
        return {"W": None, "p": None, "note": _TOO_FEW_NOTE if is_small else _CONSTANT_NOTE}
    test = stats.shapiro(values)
    return {"W": float(test.statistic), "p": float(test.pvalue), "note": None}


def run_one_way_anova(groups: Sequence[np.ndarray]) -> StatisticalResult:
    """Test whether the means of `groups` differ, treating the groups as independent."""
    untested: StatisticalResult = {"F": None, "p": None, "df": None}
    if len(groups) < 2:
        return untested | {"note": _ONE_MODEL_NOTE}
    if min(map(len, groups)) < 2:
        return untested | {"note": "Not tested: fewer than 2 cases."}
    if all(map(is_constant, groups)):
        return untested | {"note": _CONSTANT_NOTE}
    test = stats.f_oneway(*groups)
    degrees = [len(groups) - 1, sum(map(len, groups)) - len(groups)]
    statistic = max(float(test.statistic), 0.0)
    return {"F": statistic, "p": _clean_p_value(test.pvalue), "df": degrees, "note": None}


def run_paired_tests(table: np.ndarray) -> StatisticalResult:
    """Run the paired omnibus tests on `table`, of shape (cases, models).

    The result's `read` names the test whose assumptions hold, and `p` is that test's p-value.
    """
    case_count, model_count = table.shape
    result: StatisticalResult = {"n": case_count, "repeated_measures_anova": None, "friedman": None}
    result |= {"residuals_normal_p": None, "read": None, "p": None}
    if model_count < 2 or case_count < MIN_CASE_COUNT:
        return result | {"note": _ONE_MODEL_NOTE if model_count < 2 else _TOO_FEW_NOTE}
    centered = table - table.mean(axis=1, keepdims=True)
    if is_constant(centered):
        return result | {"note": "Not tested: the models agree on every case."}
    if model_count > 2:
        chi2, p_value = map(float, stats.friedmanchisquare(*table.T))
        kendall_w = chi2 / (case_count * (model_count - 1))
        result["friedman"] = {"chi2": chi2, "p": _clean_p_value(p_value), "kendall_w": kendall_w}
    residuals = centered - centered.mean(axis=0)
    if not is_constant(residuals):
        result["repeated_measures_anova"] = _run_repeated_measures_anova(table, residuals)
        # With two models, one column of residuals is the negative of the other.
        sample = residuals[:, 0] if model_count == 2 else residuals.ravel()
        result["residuals_normal_p"] = run_shapiro_wilk(sample)["p"]
    if (result["residuals_normal_p"] or 0) > ALPHA:
        name, p_value = "repeated_measures_anova", result["repeated_measures_anova"]["p_corrected"]
    elif model_count > 2:
        name, p_value = "friedman", result["friedman"]["p"]
    else:
        name, p_value = "wilcoxon", _clean_p_value(stats.wilcoxon(*table.T).pvalue)
    return result | {"read": name, "p": p_value, "note": None}


def _run_repeated_measures_anova(table: np.ndarray, residuals: np.ndarray) -> StatisticalResult:
    """Run repeated-measures ANOVA. `p_corrected` has the Greenhouse–Geisser correction."""
    case, model = np.indices(table.shape).reshape(2, -1)
    frame = pd.DataFrame({"case": case, "model": model, "value": table.ravel()})
    anova = AnovaRM(frame, "value", "case", ["model"]).fit().anova_table
    statistic, model_df, error_df, p_value = anova.iloc[0]
    statistic = max(float(statistic), 0.0)
    covariance = np.cov(residuals.T)
    epsilon = float(np.trace(covariance) ** 2 / (model_df * np.sum(covariance**2)))
    p_corrected = stats.f.sf(statistic, epsilon * model_df, epsilon * error_df)
    return {
        "F": statistic,
        "df": [int(model_df), int(error_df)],
        "p": _clean_p_value(p_value),
        "epsilon": epsilon,
        "p_corrected": _clean_p_value(p_corrected),
        "partial_eta_squared": float(statistic * model_df / (statistic * model_df + error_df)),
    }


def run_pairwise_tests(
    columns: Mapping[str, np.ndarray], maximum: float = np.inf
) -> list[StatisticalResult]:
    """Test the difference (first − second) of each pair of `columns`, with Holm's correction.

    `maximum` is the metric's upper bound, and clips the interval of a difference.
    """
    results: list[StatisticalResult] = []
    for first, second in combinations(columns, 2):
        result = _test_differences(columns[first] - columns[second], maximum)
        results.append({"first": first, "second": second, **result})
    for test in ("t", "wilcoxon"):
        tested = [result for result in results if result[f"{test}_p"] is not None]
        # Untestable pairs still count toward the family size in Holm's correction.
        family = [each[f"{test}_p"] for each in tested] + [1.0] * (len(results) - len(tested))
        corrected = multipletests(family, method="holm")[1] if tested else []
        for result, p_value in zip(tested, corrected, strict=False):
            result[f"{test}_p_holm"] = float(p_value)
    return results


def _test_differences(differences: np.ndarray, maximum: float) -> StatisticalResult:
    summary = describe_sample(differences, -maximum, maximum)
    result: StatisticalResult = {
        "difference": summary["mean"],
        "ci95": summary["ci95"],
        "note": None,
    }
    result |= dict.fromkeys(["t_p", "t_p_holm", "cohens_dz"])
    result |= dict.fromkeys(["wilcoxon_p", "wilcoxon_p_holm", "rank_biserial"])
    if len(differences) < MIN_CASE_COUNT:
        return result | {"note": _TOO_FEW_NOTE}
    nonzero = differences[differences != 0]
    if not len(nonzero):
        return result | {"note": "Not tested: both models agree on every case."}
    ranks = stats.rankdata(np.abs(nonzero))
    result["wilcoxon_p"] = _clean_p_value(stats.wilcoxon(differences).pvalue)
    result["rank_biserial"] = float(np.sum(ranks * np.sign(nonzero)) / ranks.sum())
    if is_constant(differences):
        return result | {"note": "No t test: the difference is the same on every case."}
    t_p = _clean_p_value(stats.ttest_1samp(differences, 0).pvalue)
    return result | {"t_p": t_p, "cohens_dz": summary["mean"] / summary["sd"]}


def _clean_p_value(value: float) -> float:
    """Replace NaN by 1. Equal means can round to a negative statistic, whose p-value is NaN."""
    return 1.0 if np.isnan(value) else float(value)
