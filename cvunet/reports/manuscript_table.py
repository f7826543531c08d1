"""Write a comparison's table of means as CSV and as LaTeX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cvunet.core.storage import write_text
from cvunet.evaluation.metrics import METRICS
from cvunet.io.tables import Row, write_table
from cvunet.reports.pages import format_p_value

# pandas' Styler leaves < > | [ ] * and newlines unescaped, which corrupts model names.
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}
)


def select_entries(entries: Sequence[Row], label: int, metric: str) -> list[Row]:
    """Return the results in `entries` that belong to `label` and `metric`."""
    return [entry for entry in entries if (entry["label"], entry["metric"]) == (label, metric)]


def format_mean_and_sd(entry: Mapping[str, Any]) -> str:
    """Format a descriptive `entry` as 'mean ± SD' with its metric's precision."""
    decimals = METRICS[entry["metric"]].decimals
    parts = [f"{entry[key]:.{decimals}f}" for key in ("mean", "sd") if entry[key] is not None]
    return " ± ".join(parts) or "–"


def write_tables(directory: Path, results: Mapping[str, Any], titles: Mapping[int, str]) -> None:
    """Write table.csv and table.tex to `directory`. `titles` maps labels to captions."""
    rows: dict[tuple[int, str], dict[str, Any]] = {}
    for entry in results["descriptive"]:
        label, model, metric = entry["label"], entry["model"], entry["metric"]
        low, high = entry["ci95"] or (None, None)
        numbers = {key: entry[key] for key in ("n", "mean", "sd")}
        numbers |= {"ci95_low": low, "ci95_high": high}
        row = rows.setdefault((label, model), {"label": label, "model": model})
        row |= {f"{metric}_{key}": value for key, value in numbers.items()}
    write_table(directory / "table.csv", list(rows.values()))
    tables = [_format_latex_table(results, label, title) for label, title in titles.items()]
    write_text(directory / "table.tex", "% Needs \\usepackage{booktabs}.\n" + "\n".join(tables))


def _format_latex_table(results: Mapping[str, Any], label: int, title: str) -> str:
    """Format one label's table: a row per metric and a column per model, to fit a page."""
    rows = [["Metric", *results["models"], "p (ANOVA)", "p (paired)"]]
    for anova, paired in zip(results["anova"], results["paired"], strict=True):
        if anova["label"] == label:
            entries = select_entries(results["descriptive"], label, anova["metric"])
            cells = map(format_mean_and_sd, entries)
            tests = [format_p_value(test["p"]) for test in (anova, paired)]
            rows.append([METRICS[anova["metric"]].title, *cells, *tests])
    escaped = [[cell.translate(_LATEX_ESCAPES) for cell in row] for row in rows]
    header, *body = (" & ".join(row) + r" \\" for row in escaped)
    lines = [
        r"\begin{table*}",
        r"\centering\footnotesize",
        rf"\caption{{{f'{title}: mean ± SD over cases.'.translate(_LATEX_ESCAPES)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        *(r"\end{tabular}", r"\end{table*}", ""),
    ]
    return "\n".join(lines)
