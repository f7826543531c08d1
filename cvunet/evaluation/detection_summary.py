"""Summarize matched findings with the aneurysm trial's endpoints, subgroups and FROC curve."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
from scipy import stats

from cvunet.core.storage import FORMAT_VERSION
from cvunet.evaluation import trial_statistics
from cvunet.evaluation.matching import CaseOutcome, LesionOutcome, collect_scores
from cvunet.evaluation.targets import SENSITIVITY_TARGET, SPECIFICITY_TARGET, Target
from cvunet.evaluation.trial_statistics import Estimate, estimate_proportion

SIZE_GROUPS_MM = {"≤3 mm": (0, 3), "3–5 mm": (3, 5), ">5 mm": (5, np.inf)}
FROC_LEVELS = (0.125, 0.25, 0.5, 1, 2, 4)


class DetectionSummary(TypedDict):
    """The content of a detection evaluation's summary.json. `froc` is None without lesions."""

    format_version: int
    cases: int
    patient_sensitivity: Estimate
    patient_specificity: Estimate
    lesion_sensitivity: Estimate
    pooled_lesion_sensitivity: Estimate
    false_positives_per_case: float
    false_positives: dict[str, int]
    lesions_not_searched: int
    lesion_sensitivity_where_searched: Estimate
    verdict: dict[str, Any]
    by_size: dict[str, Estimate]
    by_location: dict[str, Estimate]
    size_test: dict[str, Any]
    froc: dict[str, Any] | None
    cases_left_out: NotRequired[list[str]]
    rule: NotRequired[dict[str, Any]]


def summarize_outcomes(
    outcomes: Sequence[CaseOutcome],
    locations: Mapping[LesionOutcome, str] | None = None,
    sensitivity: Target = SENSITIVITY_TARGET,
    specificity: Target = SPECIFICITY_TARGET,
    *,
    averages_per_scan: bool = False,
) -> DetectionSummary:
    """Compute patient- and lesion-level statistics, and assess them against the two targets.

    With `averages_per_scan`, lesion sensitivity is the mean over scans instead of pooled.
    """
    verdicts = Counter(case.verdict for case in outcomes)
    by_scan = [case.lesions for case in outcomes if case.lesions]
    lesions = [lesion for scan in by_scan for lesion in scan]
    diseased = estimate_proportion(verdicts["true positive"], len(by_scan))
    healthy = estimate_proportion(verdicts["true negative"], len(outcomes) - len(by_scan))
    if not healthy["total"]:
        healthy["note"] = "No scan is healthy, so there is no specificity."
    if not diseased["total"]:
        diseased["note"] = "No scan has an aneurysm, so there is no sensitivity."
    endpoints = {
        "patient_sensitivity": trial_statistics.assess_endpoint(diseased, sensitivity),
        "patient_specificity": trial_statistics.assess_endpoint(healthy, specificity),
    }
    is_met = [endpoint["met"] for endpoint in endpoints.values()]
    on_healthy = sum(case.false_positives for case in outcomes if not case.lesions)
    on_diseased = sum(case.false_positives for case in outcomes if case.lesions)
    by_location = defaultdict(list)
    if locations:
        for lesion in lesions:
            by_location[locations.get(lesion, "not given")].append(lesion)
    estimate = pooled = _estimate_recall(lesions)
    if averages_per_scan:
        fractions = [sum(lesion.found for lesion in scan) / len(scan) for scan in by_scan]
        estimate = trial_statistics.average_proportions(pooled, fractions)
    # Each lesion's contribution to the sensitivity, in the order of `collect_scores`.
    weights = [
        1 / (len(scan) * len(by_scan) if averages_per_scan else len(lesions))
        for scan in by_scan
        for lesion in scan
        if lesion.score is not None
    ]
    by_size = {
        name: [lesion for lesion in lesions if low < round(lesion.diameter_mm, 2) <= high]
        for name, (low, high) in SIZE_GROUPS_MM.items()
    }
    searched = [lesion for lesion in lesions if lesion.searched]
    return {
        "format_version": FORMAT_VERSION,
        "cases": len(outcomes),
        "patient_sensitivity": diseased,
        "patient_specificity": healthy,
        "lesion_sensitivity": estimate,
        "pooled_lesion_sensitivity": pooled,
        "false_positives_per_case": (on_healthy + on_diseased) / len(outcomes),
        "false_positives": {"on_healthy": on_healthy, "on_diseased": on_diseased},
        "lesions_not_searched": len(lesions) - len(searched),
        "lesion_sensitivity_where_searched": _estimate_recall(searched),
        "verdict": {"met": None if None in is_met else all(is_met), **endpoints},
        "by_size": {name: _estimate_recall(group) for name, group in by_size.items()},
        "by_location": {name: _estimate_recall(by_location[name]) for name in sorted(by_location)},
        "size_test": _compare_sizes(lesions),
        "froc": _compute_froc(outcomes, np.array(weights)) if lesions else None,
    }


def _estimate_recall(lesions: Sequence[LesionOutcome]) -> Estimate:
    return estimate_proportion(sum(lesion.found for lesion in lesions), len(lesions))


def _compare_sizes(lesions: Sequence[LesionOutcome]) -> dict[str, Any]:
    """Compare the diameters of found and missed lesions with the Mann–Whitney U test."""
    found = [lesion.diameter_mm for lesion in lesions if lesion.found]
    missed = [lesion.diameter_mm for lesion in lesions if not lesion.found]
    medians = {
        "median_found_mm": float(np.median(found)) if found else None,
        "median_missed_mm": float(np.median(missed)) if missed else None,
    }
    if not (found and missed and np.ptp(found + missed)):
        note = "The test needs both found and missed aneurysms, of differing sizes."
        return {**medians, "U": None, "p": None, "note": note}
    test = stats.mannwhitneyu(found, missed)
    return {**medians, "U": float(test.statistic), "p": float(test.pvalue)}


def _compute_froc(outcomes: Sequence[CaseOutcome], weights: np.ndarray) -> dict[str, Any]:
    """Return sensitivity and false positives per case at each cutoff, and at `FROC_LEVELS`."""
    true_scores, false_positive_scores = collect_scores(outcomes)
    cutoffs = np.unique(np.r_[true_scores, false_positive_scores])[::-1]
    true_counts = np.searchsorted(np.sort(-true_scores), -cutoffs, side="right")
    rate = np.searchsorted(np.sort(-false_positive_scores), -cutoffs, side="right") / len(outcomes)
    sensitivity = np.r_[0, weights[np.argsort(-true_scores)].cumsum()][true_counts].round(12)
    maxima = {
        f"{level:g}": float(sensitivity[rate <= level].max(initial=0)) for level in FROC_LEVELS
    }
    curve = np.c_[cutoffs, rate, sensitivity].round(6).tolist()
    return {"sensitivity_at": maxima, "cutoff_false_positives_sensitivity": curve}
