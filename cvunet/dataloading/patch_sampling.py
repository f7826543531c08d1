"""Segmentation training patches, each a pure function of the seed and the sample index."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cvunet.core.labels import IGNORED, LabelSet
from cvunet.core.plans import Configuration
from cvunet.dataloading import augmentation

# As fractions of the patch size: the offset of the sampled voxel from the patch center, and the
# extent of the patch outside the scan.
MAX_JITTER, MAX_OVERHANG = 0.4, 0.125


class CaseArrays(Protocol):
    """A case with the cache arrays `image`, `classes`, `centrelines` and `lookalikes`."""

    def load_array(self, name: str) -> np.ndarray: ...


class PatchSampler:
    """Samples augmented patches on centerlines, on hard negatives and at uniform positions."""

    def __init__(
        self, cases: Sequence[CaseArrays], configuration: Configuration, labels: LabelSet, seed: int
    ) -> None:
        self._cases, self._configuration, self._seed = cases, configuration, seed
        class_map = np.arange(IGNORED + 1, dtype=np.uint8)
        class_map[: labels.class_count] = labels.compute_mirror_permutation()
        self._mirror_class_map = class_map if (class_map != np.arange(IGNORED + 1)).any() else None
        self._cases_by_class: dict[int, list[int]] = {}
        for case_index, case in enumerate(cases):
            for class_index in np.unique(case.load_array("centrelines")[:, 3]).tolist():
                self._cases_by_class.setdefault(class_index, []).append(case_index)

    def __call__(self, index: int) -> tuple[np.ndarray, ...]:
        """Return the image, the class map and the centerline class map of sample `index`."""
        rng = np.random.default_rng([self._seed, index])
        settings, size = self._configuration.augmentation, np.array(self._configuration.patch_size)
        case, center = self._sample_center(index, rng)
        image, classes, centerlines = map(case.load_array, ("image", "classes", "centrelines"))
        start = center - size // 2 + np.rint(rng.uniform(-MAX_JITTER, MAX_JITTER, 3) * size)
        margin, overhang = image.shape[1:] - size, np.round(MAX_OVERHANG * size)
        start = np.clip(start, np.minimum(margin, 0) - overhang, np.maximum(margin, 0) + overhang)
        spacing_mm = self._configuration.preprocessing.spacing_mm
        start, affine = start.astype(int), augmentation.sample_affine(settings, spacing_mm, rng)
        patch = augmentation.extract_patch(image, classes, centerlines, start, size, affine)
        patch = augmentation.mirror_patch(patch, settings, rng, self._mirror_class_map)
        image = augmentation.augment_intensity(patch.image, settings, rng)
        return image, patch.classes, patch.centerlines

    def _sample_center(self, index: int, rng: np.random.Generator) -> tuple[CaseArrays, np.ndarray]:
        sampling, quantile = self._configuration.sampling, compute_low_discrepancy_value(index)
        if quantile < sampling.foreground_share and self._cases_by_class:
            class_index = int(rng.choice(sorted(self._cases_by_class)))
            case = self._cases[int(rng.choice(self._cases_by_class[class_index]))]
            return case, _sample_centerline_point(case.load_array("centrelines"), class_index, rng)
        case = self._cases[int(rng.integers(len(self._cases)))]
        is_hard_negative = quantile < sampling.foreground_share + sampling.lookalike_share
        if is_hard_negative and len(hard_negatives := case.load_array("lookalikes")):
            return case, choose_item(hard_negatives, rng)
        return case, rng.integers(case.load_array("classes").shape)


def choose_item[Item](items: Sequence[Item] | np.ndarray, rng: np.random.Generator) -> Item:
    """Return a uniformly random element of `items`, without converting them to an array."""
    return items[int(rng.integers(len(items)))]


def compute_low_discrepancy_value(index: int) -> float:
    """Return the golden-ratio sequence in [0, 1), which stratifies sample types in each batch."""
    return (index * 0.6180339887498949) % 1


def _sample_centerline_point(
    centerlines: np.ndarray, class_index: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample a centerline voxel of `class_index`, so that vessel radius does not bias the choice.

    Components are weighted by the square root of their length, which oversamples small ones.
    """
    rows = centerlines[centerlines[:, 3] == class_index]
    weights = np.bincount(rows[:, 4])[rows[:, 4]] ** -0.5
    return rows[rng.choice(len(rows), p=weights / weights.sum()), :3]
