import numpy as np
import pytest
from helpers import make_oblique_grid
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import cvunet
from cvunet.core.geometry import Grid
from cvunet.core.labels import LabelSet
from cvunet.evaluation.detection_summary import summarize_outcomes
from cvunet.evaluation.matching import HIT_RULES, LabelRoles, match_case
from cvunet.io.findings import DetectionResult, Finding, SearchRegion
from cvunet.morphology.lesions import Lesion, extract_lesions
from cvunet.training.cascade.cutoff import choose_cutoff

GRID = Grid.from_spacing((60, 60, 200), (1, 1, 1))


def make_lesion(x, length=1):
    return Lesion(np.array([[30, 30, x + step] for step in range(length)]), GRID)


def make_finding(x, score=0.9):
    return Finding(center_lps_mm=(x, 30, 30), score=score)


def match_positions(lesions, boxes, below_cutoff=(), **options):
    detection = DetectionResult(findings=boxes, below_cutoff=below_cutoff)
    return match_case(detection, [make_lesion(x) for x in lesions], **options)


def test_summarize_outcomes_reproduces_the_trial_results():
    # 135 patients with 168 aneurysms, 13 of them missed in 12 patients; 197 healthy scans.
    patients = [(1, 0)] * 96 + [(1, 1)] * 11 + [(2, 2)] + [(2, 0)] * 23 + [(3, 0)] * 3 + [(4, 0)]
    false_counts = [2] * 5 + [1] * 17 + [0] * 113 + [2] * 2 + [1] * 10 + [0] * 185
    outcomes = [
        match_positions(
            [20 * index for index in range(count)],
            [make_finding(20 * index) for index in range(count - missed)]
            + [make_finding(150)] * false_count,
        )
        for (count, missed), false_count in zip(
            patients + [(0, 0)] * 197, false_counts, strict=True
        )
    ]
    summary = summarize_outcomes(outcomes)

    def get_percentages(key):
        return [round(100 * x, 2) for x in (summary[key]["value"], *summary[key]["ci95"])]

    assert get_percentages("patient_sensitivity") == [91.11, 84.99, 95.32]
    assert get_percentages("patient_specificity") == [93.91, 89.60, 96.81]
    assert get_percentages("lesion_sensitivity")[0] == 92.26
    assert round(summary["false_positives_per_case"], 3) == 0.123
    assert summary["false_positives"] == {"on_healthy": 14, "on_diseased": 27}
    endpoints = [summary["verdict"][f"patient_{name}"] for name in ("sensitivity", "specificity")]
    assert [100 * endpoint["half_width"] for endpoint in endpoints] == pytest.approx(
        [5.17, 3.61], abs=0.01
    )
    assert summary["verdict"]["met"]
    assert not any(endpoint["lower_bound_above_target"] for endpoint in endpoints)


def test_verdict_fails_if_interval_exceeds_margin():
    summary = summarize_outcomes(
        [match_positions([10], [make_finding(10)]), match_positions([], [])] * 10
    )
    assert summary["verdict"]["patient_sensitivity"]["above_target"]
    assert summary["verdict"]["met"] is False


@pytest.mark.parametrize(
    ("lesions", "boxes", "found", "false_count", "verdict"),
    [
        ([50], [58], [True], 0, "true positive"),
        ([50], [58.1], [False], 1, "false negative"),
        ([50], [49, 52], [True], 1, "true positive"),
        ([50, 56], [53], [True, True], 0, "true positive"),
        ([50, 60], [55, 45], [True, True], 0, "true positive"),
        ([50, 90], [50, 120], [True, False], 1, "false negative"),
        ([], [50], [], 1, "false positive"),
        ([], [], [], 0, "true negative"),
    ],
)
def test_match_case_applies_box_rule(lesions, boxes, found, false_count, verdict):
    result = match_positions(lesions, [make_finding(x) for x in boxes])
    assert [lesion.found for lesion in result.lesions] == found
    assert (result.false_positives, result.verdict) == (false_count, verdict)


def test_adam_rule_is_stricter_and_ignores_treated_aneurysms():
    detection, lesions = (
        DetectionResult(findings=[make_finding(56), make_finding(100)]),
        [make_lesion(48, 5)],
    )
    assert match_case(detection, lesions).lesions[0].found
    strict = match_case(detection, lesions, HIT_RULES["adam"], ignored=[make_lesion(100)])
    assert (strict.lesions[0].found, strict.false_positives) == (False, 1)


def test_candidates_below_cutoff_affect_only_froc():
    summary = summarize_outcomes(
        [
            match_positions(
                [10, 50], [make_finding(10)], [make_finding(100, 0.4), make_finding(50, 0.2)]
            )
        ]
    )
    assert (summary["lesion_sensitivity"]["value"], summary["false_positives_per_case"]) == (0.5, 0)
    assert [summary["froc"]["sensitivity_at"][level] for level in ("0.5", "1")] == [0.5, 1]
    assert summary["patient_specificity"]["value"] is None
    assert "no specificity" in summary["patient_specificity"]["note"]


def test_summary_groups_by_size_and_search_region():
    lesions = [make_lesion(20 * index, length) for index, length in enumerate([2, 3, 4, 5, 7, 8])]
    searched = SearchRegion.from_grid(GRID.crop((slice(0, 60), slice(0, 60), slice(10, 200))))
    detection = DetectionResult(
        findings=[make_finding(20 * index) for index in (2, 3, 4, 5)], searched=searched
    )
    summary = summarize_outcomes([match_case(detection, lesions)])
    assert [(entry["count"], entry["total"]) for entry in summary["by_size"].values()] == [
        (0, 2),
        (2, 2),
        (2, 2),
    ]
    assert summary["size_test"]["p"] == stats.mannwhitneyu([4, 5, 7, 8], [2, 3]).pvalue
    assert summary["lesions_not_searched"] == 1
    assert summary["lesion_sensitivity_where_searched"]["value"] == 4 / 5


@given(st.floats(2, 12), st.integers(0, 100))
def test_extract_lesions_measures_sphere_on_oblique_grid(diameter, seed):
    grid = make_oblique_grid((24, 36, 44), (0.6, 0.4, 0.35))
    center = grid.to_world_mm(np.array(grid.shape) / 2 + np.random.default_rng(seed).random(3) - 1)
    positions = grid.to_world_mm(np.moveaxis(np.indices(grid.shape), 0, -1))
    (lesion,) = extract_lesions(np.linalg.norm(positions - center, axis=-1) <= diameter / 2, grid)
    assert lesion.diameter_mm == pytest.approx(diameter, abs=0.3)
    np.testing.assert_allclose(lesion.center_lps_mm, center, atol=0.2)


def test_choose_cutoff_separates_scores_and_defaults_to_prior():
    def make_outcomes(true_score, false_score, count):
        return [
            match_positions([10], [make_finding(10, true_score), make_finding(100, false_score)])
        ] * count

    assert 0.8 < choose_cutoff(make_outcomes(0.999, 0.8, 30)) < 0.999
    assert 0.01 < choose_cutoff(make_outcomes(0.3, 0.01, 30)) < 0.3
    assert choose_cutoff(make_outcomes(0.999, 0.001, 2)) == pytest.approx(0.5, abs=0.05)


def test_adam_rule_uses_maximum_radius_and_allows_duplicates():
    points = [[30, y, x] for y in (29, 30, 31) for x in (49, 50, 51)] + [[30, 30, 49]]
    lesion = Lesion(np.array(points + [[30, 30, x] for x in (52, 54, 56)]), GRID)
    center_x = lesion.center_lps_mm[0]
    radius = 56 - center_x
    assert radius > lesion.diameter_mm / 2 + 1
    findings = [
        make_finding(center_x + offset) for offset in (radius - 0.1, 0.1 - radius, radius + 0.1)
    ]
    result = match_case(DetectionResult(findings=findings), [lesion], HIT_RULES["adam"])
    assert (result.lesions[0].found, result.false_positives) == (True, 1)


@pytest.mark.parametrize(
    ("names", "lesion_values", "rule", "expected"),
    [
        (["aneurysm", "coiled aneurysm"], None, "box", ([1], [2])),
        (["aneurysm", "coiled aneurysm"], [1, 2], "box", ([1, 2], [])),
        (["treated aneurysm", "IA"], None, "box", ([2], [1])),
        (["IA", "other"], None, "adam", ([1], [2])),
        (["vessel", "aneurysm"], None, "adam", ([2], [])),
    ],
)
def test_label_roles_separate_lesions_from_treated_aneurysms(names, lesion_values, rule, expected):
    labels = LabelSet.from_names(dict(zip(names, (1, 2), strict=True)))
    roles = LabelRoles.from_labels(labels, lesion_values, rule=HIT_RULES[rule])
    assert (roles.lesion, roles.treated) == expected


@pytest.mark.parametrize("names", [["treated aneurysm"], ["non-aneurysm vessel"], ["ICA", "MCA"]])
def test_label_roles_reject_labels_without_lesion(names):
    labels = LabelSet.from_names({name: value for value, name in enumerate(names, start=1)})
    with pytest.raises(cvunet.CVUNetError, match="is an untreated aneurysm"):
        LabelRoles.from_labels(labels)


def test_findings_anywhere_on_a_treated_aneurysm_are_ignored():
    findings = [make_finding(100), make_finding(120), make_finding(160)]
    result = match_case(DetectionResult(findings=findings), [], ignored=[make_lesion(100, 40)])
    assert result.false_positive_scores == [0.9]
