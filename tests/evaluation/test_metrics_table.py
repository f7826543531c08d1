import pytest

import cvunet
from cvunet.evaluation.comparison import read_evaluations

HEADER, CASE_ROWS = "case,label,dice,hd95_mm,reference_voxels", "a,1,0.5,2,9\nmean_2,1,0.75,4,9"


def read_scores(directory, text):
    (directory / "metrics.csv").write_text(text, "utf-8")
    return read_evaluations([directory])[0].scores


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n{CASE_ROWS}\nTotal,2,1.25,6,18",
        f"{HEADER}\n{CASE_ROWS}\nMean (n=2),1,0.625,3,9\nStd. Dev.,,0.18,1.4,0\n,,0.6,3,9",
        f"Case ID,Label,Dice score,HD95 (mm),Reference voxels\n{CASE_ROWS}",
        "case;label;DSC (%);HD 95;ASD\na;1.0;50;2 mm;NA\nmean_2;1;75,0;4;NA",
    ],
)
def test_read_metrics_accepts_reformatted_table(tmp_path, text):
    assert read_scores(tmp_path, text) == {
        (1, "dice"): {"a": 0.5, "mean_2": 0.75},
        (1, "hd95_mm"): {"a": 2, "mean_2": 4},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER.replace('dice', 'Overlap')}\n{CASE_ROWS}", r"unknown columns \['Overlap'\]"),
        (f"{HEADER}\n{CASE_ROWS}\nMittelwert,1,0.625,3,9", "3 cases, but summary.json"),
        (f"{HEADER}\na,1,85,2,9", "line 2: 'dice' must be .* from 0 to 1"),
    ],
)
def test_read_metrics_rejects_ambiguous_table(tmp_path, text, cause):
    (tmp_path / "summary.json").write_text('{"cases": 2}')
    with pytest.raises(cvunet.CVUNetError, match=cause):
        read_scores(tmp_path, text)
