import json
import re

import numpy as np
import pytest
from scipy import stats

import cvunet
from cvunet.io.tables import read_table, write_table


def write_evaluations(tmp_path, table, shuffle=False):
    directories = []
    for model, column in enumerate(np.transpose(table)):
        rows = [
            {"case": f"c{index}", "label": 1, "dice": value} for index, value in enumerate(column)
        ]
        directories.append(tmp_path / f"model{model}")
        write_table(directories[-1] / "metrics.csv", rows[::-1] if shuffle and model else rows)
    return directories


def test_compare_matches_scipy_and_pairs_by_case_name(tmp_path):
    rng = np.random.default_rng(0)
    table = rng.normal(0.8, 0.05, (9, 1)) + rng.normal([0, 0.01, 0.03], 0.005, (9, 3))
    cvunet.compare(write_evaluations(tmp_path, table, shuffle=True), "out")
    results = json.loads((tmp_path / "out" / "statistics.json").read_text())
    (anova,), (paired,) = results["anova"], results["paired"]
    assert (anova["metric"], anova["label"]) == ("dice", 1)
    assert (anova["F"], anova["p"]) == pytest.approx(tuple(stats.f_oneway(*table.T)))
    assert results["shapiro_wilk"][1]["p"] == pytest.approx(stats.shapiro(table[:, 1]).pvalue)
    assert results["descriptive"][2]["ci95"] == pytest.approx(
        stats.ttest_1samp(table[:, 2], 0).confidence_interval()
    )
    assert paired["friedman"]["p"] == pytest.approx(stats.friedmanchisquare(*table.T).pvalue)
    assert paired["read"] == "repeated_measures_anova"
    assert paired["p"] < 0.001 < 0.05 < anova["p"]
    uncorrected = np.array(
        [
            stats.ttest_rel(table[:, first], table[:, second]).pvalue
            for first, second in [(0, 1), (0, 2), (1, 2)]
        ]
    )
    assert [pair["t_p"] for pair in results["pairwise"]] == pytest.approx(uncorrected)
    holm = np.maximum.accumulate(np.sort(uncorrected) * [3, 2, 1])
    assert sorted(pair["t_p_holm"] for pair in results["pairwise"]) == pytest.approx(holm)
    assert float(
        read_table(tmp_path / "out" / "table.csv", key="model")[0]["dice_sd"]
    ) == pytest.approx(table[:, 0].std(ddof=1))


@pytest.mark.parametrize(
    ("table", "statement"), [([[0.5, 0.6]], "fewer than 3 cases"), ([[1, 1]] * 4, "do not vary")]
)
def test_report_explains_skipped_tests_and_escapes_model_names(tmp_path, table, statement):
    cvunet.compare(
        write_evaluations(tmp_path, table), "out", names=["<b>x</b> $\\oops$", "=A1 & 5%"]
    )
    page, latex, csv_text = (
        (tmp_path / "out" / name).read_text("utf-8")
        for name in ("report.html", "table.tex", "table.csv")
    )
    text = re.sub('src="[^"]*"', "", page)
    assert statement in text
    assert not re.search(r"\bnan\b|<b>x", text, re.IGNORECASE)
    assert r"\$\textbackslash{}oops\$ & =A1 \& 5\%" in latex
    assert "'=A1" in csv_text


@pytest.mark.parametrize(
    "table", [[[0.2, 0.99], [0.99, 0.1]], [[0.5, 0.5], [0.7, 0.7], [1, 1]], [[0.5, 0.9]] * 4]
)
def test_untested_rows_have_no_p_value_and_intervals_stay_in_range(tmp_path, table):
    results = cvunet.compare(write_evaluations(tmp_path, table), "out")
    assert all(0 <= bound <= 1 for entry in results["descriptive"] for bound in entry["ci95"])
    assert all(-1 <= bound <= 1 for entry in results["pairwise"] for bound in entry["ci95"])
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    sections = page[page.index("Omnibus tests") : page.index("Pairwise tests")]
    rows = [row for row in re.findall("(?s)<tr>.*?</tr>", sections) if "Not tested" in row]
    assert rows
    assert not any(re.search(r"\d\.\d{3}", row) for row in rows)
