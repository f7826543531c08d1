"""The vessel tree, candidate VOIs and aneurysms of each training case, and candidate recall."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvunet.core.console import log
from cvunet.core.labels import LabelSet
from cvunet.core.parallel import map_cases
from cvunet.core.plans import Configuration
from cvunet.datasets.cache import CachedCase
from cvunet.io.arrays import load_or_compute_archive
from cvunet.morphology import lesions as lesion_morphology
from cvunet.morphology.lesions import NEGATIVE_FRACTION, POSITIVE_FRACTION, Lesion, extract_lesions
from cvunet.vessels.arteries import extract_artery_skeleton

# Increment the suffix when `extract_artery_skeleton` changes, to invalidate the cached trees.
CLASSICAL_KEY = "classical2"


@dataclass(frozen=True, eq=False)
class CandidateCase:
    """A cached case with its skeleton voxels (`tree`) and candidate VOI `centers`.

    All coordinates are on the planned grid. `cropped_count` counts the lesions outside the crop.
    """

    cached: CachedCase
    tree: np.ndarray
    centers: np.ndarray
    lesions: list[Lesion]
    cropped_count: int
    voi_size: np.ndarray
    treated: Sequence[Lesion] = ()

    @cached_property
    def lesion_fractions(self) -> np.ndarray:
        """The fraction of each lesion (rows) that each candidate VOI (columns) contains."""
        return self._compute_fractions(self.lesions, self.centers)

    def overlaps_treated(self, centers: np.ndarray) -> np.ndarray:
        """Return which VOIs overlap a treated aneurysm too much to be sampled as negatives."""
        return (self._compute_fractions(self.treated, centers) > NEGATIVE_FRACTION).any(axis=0)

    @cached_property
    def negative_centers(self) -> np.ndarray:
        """The centers of candidate VOIs that overlap no lesion beyond `NEGATIVE_FRACTION`."""
        is_negative = (self.lesion_fractions <= NEGATIVE_FRACTION).all(axis=0)
        return self.centers[is_negative & ~self.overlaps_treated(self.centers)]

    def _compute_fractions(self, lesions: Sequence[Lesion], centers: np.ndarray) -> np.ndarray:
        fractions = [lesion.compute_voi_fractions(centers, self.voi_size) for lesion in lesions]
        return np.reshape(fractions, (len(lesions), len(centers)))


def _extract_classical_tree(cached: CachedCase) -> np.ndarray:
    return extract_artery_skeleton(cached.load_preprocessed().image)


def ensure_candidates(
    cases: Sequence[CachedCase],
    configuration: Configuration,
    labels: LabelSet,
    workers: int | None = None,
    extract_tree: Callable[[CachedCase], np.ndarray] = _extract_classical_tree,
    cache_key: str = CLASSICAL_KEY,
) -> list[CandidateCase]:
    """Return the candidates of `cases`, caching each `extract_tree` result under `cache_key`."""
    cascade, size = configuration.cascade, np.array(configuration.patch_size)
    assert cascade
    indices = [labels.values.index(value) for value in cascade.labels]
    treated_values = [value for value in labels.treated_values if value not in cascade.labels]
    treated_indices = [labels.values.index(value) for value in treated_values]

    def load_case(cached: CachedCase) -> CandidateCase:
        path, classes = cached.directory / f"tree_{cache_key}.npz", cached.load_array("classes")
        tree = load_or_compute_archive(path, lambda: {"tree": extract_tree(cached)})["tree"]
        grid = cached.load_preprocessed().image.grid
        lesions = extract_lesions(np.isin(classes, indices, kind="sort"), grid)
        treated = extract_lesions(np.isin(classes, treated_indices), grid) if treated_values else []
        cropped_count = int(cached.load_array("pieces_cropped")[indices].sum())
        centers = lesion_morphology.sample_voi_centers(tree, cascade.most_candidates)
        return CandidateCase(cached, tree, centers, lesions, cropped_count, size, treated)

    results = map_cases(load_case, cases, "Candidates", workers)
    if names := [case.cached.case.name for case in results if not len(case.tree)]:
        log.warning(
            "No vessel tree was found in %s, and prediction rejects such scans. If their arteries "
            "are not bright, train with --vessel-model.",
            names[:10],
        )
    return results


def compute_candidate_recall(cases: Sequence[CandidateCase]) -> dict[str, int]:
    """Count all lesions, those with a positive VOI (`reached`), and those outside the crop."""
    cropped_count = sum(case.cropped_count for case in cases)
    is_covered = [(case.lesion_fractions >= POSITIVE_FRACTION).any(axis=1) for case in cases]
    return {
        "lesions": sum(len(case.lesions) for case in cases) + cropped_count,
        "reached": sum(int(mask.sum()) for mask in is_covered),
        "lost_to_the_crop": cropped_count,
    }


def log_candidate_recall(cases: Sequence[CandidateCase]) -> None:
    recall = compute_candidate_recall(cases)
    log.info(
        "Candidate recall, the upper bound of sensitivity: %d of %d aneurysms (%d outside the "
        "crop), with a median of %d VOIs per scan.",
        recall["reached"],
        recall["lesions"],
        recall["lost_to_the_crop"],
        np.median([len(case.centers) for case in cases]),
    )
