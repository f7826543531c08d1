"""Match the findings of one scan to its reference lesions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet, list_label_values
from cvunet.io.findings import DetectionResult, Finding
from cvunet.morphology.lesions import Lesion, extract_lesions, find_lesion_values
from cvunet.morphology.masks import get_values_at

HitTest = Callable[[Finding, Lesion], bool]


@dataclass(frozen=True)
class HitRule:
    """The criterion by which a finding detects a lesion.

    Attributes:
        hits: Whether a finding detects an untreated lesion.
        hits_treated: Whether a finding lies on a treated aneurysm, and is therefore ignored.
        penalizes_duplicates: A second finding on one lesion is a false positive.
        averages_per_scan: Lesion sensitivity is the mean over scans, not pooled over lesions.
        treated_value: The label value that marks treated aneurysms by convention.
    """

    description: str
    hits: HitTest
    hits_treated: HitTest
    penalizes_duplicates: bool = True
    averages_per_scan: bool = False
    treated_value: int | None = None


def _contains_center(finding: Finding, lesion: Lesion) -> bool:
    return finding.contains_point(lesion.center_lps_mm)


def _is_within_radius(finding: Finding, lesion: Lesion) -> bool:
    distance = np.linalg.norm(lesion.center_lps_mm - finding.center_lps_mm)
    return bool(distance <= lesion.max_radius_mm)


def _is_on_lesion(finding: Finding, lesion: Lesion) -> bool:
    return lesion.contains_point(finding.center_lps_mm)


HIT_RULES = {
    "box": HitRule(
        "a lesion is found when a box contains its center; a second such box is a false positive",
        _contains_center,
        lambda *pair: _contains_center(*pair) or _is_on_lesion(*pair),
    ),
    "adam": HitRule(
        "as in ADAM, a lesion is found when a finding's center lies within its maximum radius, a "
        "second finding on it is not penalized, and sensitivity is averaged per scan",
        _is_within_radius,
        _is_on_lesion,
        penalizes_duplicates=False,
        averages_per_scan=True,
        treated_value=2,
    ),
}


@dataclass(frozen=True)
class LabelRoles:
    """Reference label values by role. If `lesion` is None, every untreated value is a lesion."""

    lesion: Sequence[int] | None = None
    treated: Sequence[int] = ()
    unlabeled: int | None = None

    @classmethod
    def from_labels(
        cls,
        labels: LabelSet | None,
        lesion_values: Sequence[int] | None = None,
        ignored_value: int | None = None,
        rule: HitRule = HIT_RULES["box"],
    ) -> "LabelRoles":
        """Assign a role to each label value.

        `lesion_values` and `ignored_value` override `labels`, and all three override `rule`.
        """
        if lesion_values and ignored_value in lesion_values:
            raise CVUNetError(f"`ignore_label` {ignored_value} must not be among `labels`.")
        treated = {value for value in (ignored_value, rule.treated_value) if value is not None}
        if labels and not lesion_values:
            values = labels.expand_values(find_lesion_values(labels, treated))
            lesion_values = [value for value in values if value != ignored_value]
        elif not lesion_values:
            return cls(None, sorted(treated))
        treated.update(labels.expand_values(labels.treated_values) if labels else ())
        unlabeled = labels.ignore_value if labels else None
        return cls(list(lesion_values), sorted(treated - {*lesion_values}), unlabeled)

    def find_lesions(self, reference: Volume) -> list[Lesion]:
        """Return the connected components of the lesion values in `reference`."""
        values = self.lesion
        if values is None:
            values = list({*list_label_values(reference.array)} - {*self.treated})
        return extract_lesions(np.isin(reference.array, values), reference.grid)

    def find_treated_lesions(self, reference: Volume) -> list[Lesion]:
        """Return the connected components of the treated values in `reference`."""
        if not self.treated:
            return []
        return extract_lesions(np.isin(reference.array, self.treated), reference.grid)


@dataclass(frozen=True, eq=False)
class LesionOutcome:
    """The result for one lesion.

    `score` is the highest score of any candidate that hits it, including those below the cutoff.
    `searched` is False if it lies outside the detector's search region.
    """

    center_lps_mm: np.ndarray
    diameter_mm: float
    found: bool
    score: float | None
    searched: bool


@dataclass(frozen=True)
class CaseOutcome:
    """The result for one scan. `false_positive_scores` includes those below the cutoff."""

    lesions: list[LesionOutcome]
    false_positives: int
    false_positive_scores: list[float]
    treated: Sequence[Lesion] = ()

    @property
    def verdict(self) -> str:
        """The patient-level class. A true positive requires that every lesion is found."""
        if self.lesions:
            return "true positive" if all(each.found for each in self.lesions) else "false negative"
        return "false positive" if self.false_positives else "true negative"


def drop_unlabeled_findings(
    result: DetectionResult, reference: Volume, unlabeled_value: int | None
) -> DetectionResult:
    """Remove the findings centered on `unlabeled_value`, nnU-Net's ignore label."""
    if unlabeled_value is None:
        return result

    def is_labeled(finding: Finding) -> bool:
        index = np.rint(reference.grid.to_indices(np.array([finding.center_lps_mm]))).astype(int)
        return bool(get_values_at(reference.array, index)[0] != unlabeled_value)

    return result.copy_with(
        findings=list(filter(is_labeled, result.findings)),
        below_cutoff=list(filter(is_labeled, result.below_cutoff)),
    )


def match_case(
    result: DetectionResult,
    lesions: Sequence[Lesion],
    rule: HitRule = HIT_RULES["box"],
    ignored: Sequence[Lesion] = (),
) -> CaseOutcome:
    """Match the candidates in `result` to `lesions`, in order of descending score.

    One finding may hit several lesions. A finding on an `ignored` lesion is never a false positive.
    """
    groups = result.findings, result.below_cutoff
    candidates = [each for group in groups for each in sorted(group, key=lambda each: -each.score)]
    finding_count, scores = len(groups[0]), np.array([each.score for each in candidates])
    hits = _compute_hit_matrix(rule.hits, candidates, lesions)
    is_counted = ~_compute_hit_matrix(rule.hits_treated, candidates, ignored).any(axis=1)
    is_false = is_counted & ~hits.any(axis=1)
    if rule.penalizes_duplicates:
        valid_hits = hits & is_counted[:, None]
        match_counts = [_count_matches(valid_hits[:count]) for count in range(len(candidates) + 1)]
        is_false = is_counted & (np.diff(match_counts) == 0)
    outcomes = [
        LesionOutcome(
            lesion.center_lps_mm,
            lesion.diameter_mm,
            found=bool(is_hit[:finding_count].any()),
            score=float(scores[is_hit].max()) if is_hit.any() else None,
            searched=not result.searched or result.searched.contains_point(lesion.center_lps_mm),
        )
        for lesion, is_hit in zip(lesions, hits.T, strict=True)
    ]
    false_positive_count = int(is_false[:finding_count].sum())
    return CaseOutcome(outcomes, false_positive_count, scores[is_false].tolist(), ignored)


def _compute_hit_matrix(
    is_hit: HitTest, candidates: Sequence[Finding], lesions: Sequence[Lesion]
) -> np.ndarray:
    hits = [[is_hit(candidate, lesion) for lesion in lesions] for candidate in candidates]
    return np.array(hits, bool).reshape(len(candidates), len(lesions))


def _count_matches(hits: np.ndarray) -> int:
    """Return the size of a maximum bipartite matching of candidates and lesions."""
    return int(hits[linear_sum_assignment(hits, maximize=True)].sum())


def collect_scores(outcomes: Sequence[CaseOutcome]) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the detected lesions and of the false-positive candidates."""
    scores = [each.score for case in outcomes for each in case.lesions if each.score is not None]
    return np.array(scores), np.array(
        [score for case in outcomes for score in case.false_positive_scores]
    )
