"""The HTML report and console summary of a detection evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cvunet.core.console import log
from cvunet.evaluation.detection_summary import FROC_LEVELS
from cvunet.io.tables import Row
from cvunet.reports import pages

ESTIMATE_TITLES = {
    "patient_sensitivity": "Patient sensitivity",
    "patient_specificity": "Patient specificity",
    "lesion_sensitivity": "Lesion sensitivity",
}


def write_detection_page(
    path: Path, summary: Mapping[str, Any], cases: Sequence[Row], lesions: Sequence[Row]
) -> None:
    """Write the report from `summary` and the rows of patients.csv and lesions.csv."""
    figure = _draw_figure(summary, lesions) if lesions else None
    errors = [row for row in cases if row["false_positives"] or row["outcome"] == "false negative"]
    content = {"summary": summary, "measures": ESTIMATE_TITLES, "figure": figure, "cases": errors}
    pages.write_page(path, "detection.html", format_estimate=format_estimate, **content)


def log_detection_summary(summary: Mapping[str, Any]) -> None:
    """Log the main estimates, and warn about lesions outside the search region."""
    for key, title in ESTIMATE_TITLES.items():
        log.info("%s: %s", title, summary[key].get("note") or format_estimate(summary[key]))
    log.info("False positives per case: %.3f", summary["false_positives_per_case"])
    if count := summary["lesions_not_searched"]:
        log.warning("%d lesion(s) lie outside the detector's search region.", count)


def format_estimate(estimate: Mapping[str, Any]) -> str:
    """Format `estimate` as a percentage, its 95% interval and its counts."""
    if estimate["value"] is None:
        return "no cases"
    low, high = (100 * bound for bound in estimate["ci95"])
    counts = f"{estimate['count']}/{estimate['total']}"
    if "scans" in estimate:
        counts = f"mean of {estimate['scans']} scan(s); {counts} pooled"
    return f"{estimate['value']:.2%} ({low:.2f}, {high:.2f}), {counts}"


def _draw_figure(summary: Mapping[str, Any], lesions: Sequence[Row]) -> str:
    """Draw the FROC curve and the histogram of lesion diameters, and return a data URL."""
    with pages.use_figure_style():
        figure, (froc, sizes) = pages.create_panels(2, 2, (5.5, 3.8))
        curve = np.array([[1, 0, 0], *summary["froc"]["cutoff_false_positives_sensitivity"]])
        point = summary["false_positives_per_case"], summary["lesion_sensitivity"]["value"]
        froc.step(curve[:, 1], curve[:, 2], where="post", color=pages.ACCENT_COLOR)
        froc.plot(*point, "o", color=pages.HIGHLIGHT_COLOR, label="operating point", clip_on=False)
        max_rate = max(min(curve[-1, 1], FROC_LEVELS[-1]), 1.1 * point[0], 0.5)
        froc.set(xlim=(-0.01 * max_rate, max_rate), ylim=(0, 1.02), title="FROC")
        froc.set(xlabel="False positives per case", ylabel="Lesion sensitivity")
        froc.legend(loc="lower right")
        groups = [[row["diameter_mm"] for row in lesions if row["found"] == hit] for hit in (1, 0)]
        colors = [pages.ACCENT_COLOR, pages.HIGHLIGHT_COLOR]
        sizes.hist(groups, 12, stacked=True, color=colors, label=["found", "missed"])
        sizes.set(xlabel="Largest diameter (mm)", ylabel="Aneurysms", title="Sizes")
        sizes.yaxis.get_major_locator().set_params(integer=True)
        sizes.legend()
        return pages.embed_figure(figure)
