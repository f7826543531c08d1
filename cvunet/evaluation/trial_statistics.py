"""Statistics for a diagnostic trial: exact intervals, endpoints and sample sizes."""

import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from scipy import stats
from scipy.special import betaincinv

from cvunet.core.errors import CVUNetError
from cvunet.evaluation.targets import Target


class Estimate(TypedDict):
    """A proportion with its 95% interval, both None if `total` is 0.

    With `scans`, `value` is the mean over that many scans, while `count` and `total` are pooled.
    """

    value: float | None
    ci95: list[float] | None
    count: int
    total: int
    scans: NotRequired[int]
    note: NotRequired[str]


def estimate_proportion(count: int, total: int) -> Estimate:
    """Return `count` / `total` with its exact 95% interval (Clopper and Pearson 1934)."""
    if not total:
        return {"value": None, "ci95": None, "count": 0, "total": 0}
    interval = _compute_exact_interval(count, total)
    return {"value": count / total, "ci95": interval, "count": count, "total": total}


def average_proportions(pooled: Estimate, fractions: Sequence[float]) -> Estimate:
    """Replace the value of `pooled` by the mean of the per-scan `fractions`.

    The interval treats each scan as one Bernoulli trial. It is conservative, because no variable
    in [0, 1] has a larger variance than a binary one with the same mean.
    """
    if not fractions:
        return pooled
    total, scan_count = math.fsum(fractions), len(fractions)
    interval = _compute_exact_interval(total, scan_count)
    return {**pooled, "value": total / scan_count, "ci95": interval, "scans": scan_count}


def _compute_exact_interval(count: float, total: int) -> list[float]:
    low = betaincinv(count, total - count + 1, 0.025) if count > 0 else 0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return [float(low), float(high)]


def assess_endpoint(estimate: Estimate, target: Target) -> dict[str, Any]:
    """Apply the trial's criterion: an estimate above `target`, and a half-width within its margin.

    The criterion does not constrain the lower bound, so that is reported separately.
    """
    criterion: dict[str, Any] = {"target": target.value, "margin": target.margin}
    if estimate["value"] is None or estimate["ci95"] is None:
        return {**criterion, "met": None}
    low, high = estimate["ci95"]
    half_width = (high - low) / 2
    is_above_target = estimate["value"] > target.value
    return criterion | {
        "met": is_above_target and half_width <= target.margin,
        "above_target": is_above_target,
        "half_width": half_width,
        "within_margin": half_width <= target.margin,
        "lower_bound": low,
        "lower_bound_above_target": low > target.value,
    }


def sample_size(target: float, margin: float, dropout: float = 0.0, *, exact: bool = False) -> int:
    """Compute the sample size for a 95% interval with a half-width of at most `margin`.

    Args:
        target: The expected sensitivity or specificity, in (0, 1).
        margin: The largest acceptable half-width of the interval, in (0, 1).
        dropout: The expected fraction of unusable examinations, in [0, 1).
        exact: Increase the size from Wald's normal approximation, which is the default, until the
            Clopper–Pearson interval that the verdict uses meets `margin` at `target`.

    Returns:
        The number of examinations, including dropouts.

    Raises:
        CVUNetError: If an argument is outside its range.
    """
    Target(target, margin)
    if not 0 <= dropout < 1:
        raise CVUNetError(f"`dropout` must be a fraction in [0, 1), got {dropout}.")
    size = math.ceil(stats.norm.ppf(0.975) ** 2 * target * (1 - target) / margin**2)
    while exact:
        low, high = _compute_exact_interval(math.ceil(round(target * size, 9)), size)
        if (high - low) / 2 <= margin:
            break
        size += 1
    return math.ceil(round(size / (1 - dropout), 9))
