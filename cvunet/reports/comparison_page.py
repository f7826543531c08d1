"""The HTML report of a model comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from cvunet.evaluation.comparison import Evaluation
from cvunet.evaluation.metrics import EMPTY_MASK_RULE, METRICS
from cvunet.evaluation.overlap import read_overlap
from cvunet.evaluation.statistics import ALPHA, MIN_CASE_COUNT, is_constant
from cvunet.reports import pages
from cvunet.reports.manuscript_table import format_mean_and_sd, select_entries
from cvunet.reports.overlap_views import make_overlap_figure

TEST_TITLES = {
    "repeated_measures_anova": "Repeated-measures ANOVA",
    "friedman": "Friedman",
    "wilcoxon": "Wilcoxon",
}


def write_comparison_page(
    path: Path, results: Mapping[str, Any], titles: Mapping[int, str], models: Sequence[Evaluation]
) -> None:
    """Write the report for the statistics in `results`. `titles` maps labels to headings."""
    with pages.use_figure_style():
        sections = {titles[label]: _build_section(label, results, models) for label in titles}
        views = {model.name: _render_views(model) for model in models}
    pages.write_page(
        path,
        "comparison.html",
        results=results,
        sections=sections,
        views=views,
        alpha=ALPHA,
        test_titles=TEST_TITLES,
        format_mean_and_sd=format_mean_and_sd,
        empty_mask_rule=EMPTY_MASK_RULE,
    )


def format_headline(results: Mapping[str, Any], label: int) -> str:
    """Return one line with the means and the paired test of the first metric of `label`."""
    test = next(entry for entry in results["paired"] if entry["label"] == label)
    entries = select_entries(results["descriptive"], label, test["metric"])
    means = "; ".join(f"{entry['model']} {format_mean_and_sd(entry)}" for entry in entries)
    verdict = test["note"] or f"{TEST_TITLES[test['read']]}: p {pages.format_p_value(test['p'])}"
    return f"{METRICS[test['metric']].title}: {means}. {verdict}"


def _build_section(
    label: int, results: Mapping[str, Any], models: Sequence[Evaluation]
) -> dict[str, Any]:
    """Return the template variables for one label."""
    keys = [key for key in METRICS if select_entries(results["anova"], label, key)]
    kinds = "descriptive", "shapiro_wilk", "pairwise", "anova", "paired"
    metrics = [
        {"title": METRICS[key].title, "format_spec": f".{METRICS[key].decimals}f"}
        | {"higher_is_better": np.isfinite(METRICS[key].maximum)}
        | {kind: select_entries(results[kind], label, key) for kind in kinds}
        for key in keys
    ]
    box_plots, qq_plots = _draw_box_plots(label, keys, models), _draw_qq_plots(label, keys, models)
    return {"metrics": metrics, "box_plots": box_plots, "qq_plots": qq_plots}


def _draw_box_plots(label: int, metrics: Sequence[str], models: Sequence[Evaluation]) -> str:
    figure, all_axes = pages.create_panels(len(metrics), 4, (3.1, 2.8))
    for axes, metric in zip(all_axes, metrics, strict=True):
        groups = [model.get_values(label, metric) for model in models]
        axes.boxplot(groups, showfliers=False, widths=0.55, medianprops={"color": "black"})
        for index, values in enumerate(groups, start=1):
            offsets = np.linspace(-0.15, 0.15, len(values) + 2)[1:-1]
            axes.plot(index + offsets, values, ".", color=pages.ACCENT_COLOR, alpha=0.6)
        names = [model.name[:22] for model in models]
        axes.set_xticks(range(1, len(models) + 1), names, rotation=25, ha="right")
        axes.set_title(METRICS[metric].title)
        axes.ticklabel_format(axis="y", useOffset=False)
    return pages.embed_figure(figure)


def _draw_qq_plots(label: int, metrics: Sequence[str], models: Sequence[Evaluation]) -> str:
    """Draw Q–Q plots of z-scores, so that a normal sample of any model lies on the diagonal."""
    figure, all_axes = pages.create_panels(len(metrics), 4, (3.1, 2.6))
    for axes, metric in zip(all_axes, metrics, strict=True):
        for index, model in enumerate(models):
            values = model.get_values(label, metric)
            if len(values) >= MIN_CASE_COUNT and not is_constant(values):
                expected, observed = stats.probplot(stats.zscore(values, ddof=1), fit=False)
                axes.plot(expected, observed, ".", color=f"C{index}", label=f" {model.name[:22]}")
        if axes.lines:
            axes.legend(fontsize=7, frameon=False, handletextpad=0, borderaxespad=0)
            axes.axline((0, 0), slope=1, color="gray", linewidth=0.8)
        else:
            axes.text(0.5, 0.5, "Too few or constant values", ha="center")
        axes.set(title=METRICS[metric].title, xlabel="Normal quantile", ylabel="Standardized value")
    return pages.embed_figure(figure)


def _render_views(model: Evaluation) -> list[dict[str, str]]:
    """Render the best, median and worst case of `model` by mean Dice over labels."""
    by_case: dict[str, list[float]] = {}
    for (_, metric), scores in model.scores.items():
        for case, value in scores.items() if metric == "dice" else ():
            by_case.setdefault(case, []).append(value)
    ranked = sorted(by_case, key=lambda case: -np.mean(by_case[case]))
    roles: dict[str, list[str]] = {}
    for role, index in (("best", 0), ("median", len(ranked) // 2), ("worst", -1)) if ranked else ():
        roles.setdefault(ranked[index], []).append(role)
    views = []
    for case, names in roles.items():
        dice = np.mean(by_case[case])
        title = f"{model.name}, {' and '.join(names)} case: {case}, Dice {dice:.3f}"
        overlap = read_overlap(model.directory, model.summary, case)
        image = pages.embed_figure(make_overlap_figure(overlap, title)) if overlap else ""
        views.append({"title": title, "image": image})
    return views
