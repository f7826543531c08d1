"""Segmentation metrics, shared by validation, model selection and reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy.spatial import cKDTree

from cvunet.core.geometry import Grid, find_bounding_box
from cvunet.core.labels import LabelSet, clear_ignored_voxels
from cvunet.core.parallel import map_with_prefetch
from cvunet.morphology.masks import extract_centerline, find_surface_points, get_values_at

EMPTY_MASK_RULE = (
    "A label missing from exactly one mask scores 0 in Dice, precision and clDice, and the scan's "
    "diagonal in ASD and HD95. A label missing from both is excluded and counted separately."
)
Scores = dict[str, float | None]


@dataclass(frozen=True)
class Metric:
    """A metric's display format and range [0, `maximum`].

    Bounded metrics are overlaps, where higher is better. Unbounded metrics are errors.
    """

    title: str
    decimals: int = 3
    maximum: float = 1.0


class SampleSummary(TypedDict):
    """Mean, sample standard deviation and count. A statistic is None if `n` is too small."""

    mean: float | None
    sd: float | None
    n: int


METRICS = {
    "dice": Metric("Dice"),
    "precision": Metric("Precision"),
    "sensitivity": Metric("Sensitivity"),
    "specificity": Metric("Specificity", decimals=5),
    "asd_mm": Metric("ASD (mm)", decimals=2, maximum=np.inf),
    "hd95_mm": Metric("HD95 (mm)", decimals=2, maximum=np.inf),
    "cldice": Metric("clDice"),
    "component_error": Metric("Component error", decimals=1, maximum=np.inf),
}

# Written to metrics.csv, but neither summarized nor compared.
AUXILIARY_COLUMNS = ("centreline_recall", "reference_voxels", "predicted_voxels")


def compute_dice(reference: np.ndarray, prediction: np.ndarray) -> float | None:
    """Return the Dice coefficient of two binary masks, or None if both are empty."""
    size_sum = np.count_nonzero(reference) + np.count_nonzero(prediction)
    return 2 * np.count_nonzero(reference & prediction) / size_sum if size_sum else None


def compute_mean_dice(
    reference: np.ndarray, prediction: np.ndarray, labels: LabelSet
) -> float | None:
    """Return the mean Dice over the labels or regions that occur in either label map."""
    maps = clear_ignored_voxels(reference, prediction, labels.ignore_value)
    regions = labels.scored_regions
    return average_defined_scores(
        compute_dice(*map(region.compute_mask, maps)) for region in regions
    )


def summarize_sample(sample: Iterable[float | None]) -> SampleSummary:
    """Return the mean, SD and count of the values in `sample` that are not None."""
    values = [value for value in sample if value is not None]
    sd = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)) if values else None, "sd": sd, "n": len(values)}


def average_defined_scores(scores: Iterable[float | None]) -> float | None:
    """Return the mean of the `scores` that are not None, or None if there are none."""
    return summarize_sample(scores)["mean"]


def score_masks(
    reference: np.ndarray, prediction: np.ndarray, grid: Grid, ignored_voxels: int = 0
) -> Scores:
    """Compute every metric for two binary masks. All are None if both masks are empty.

    If exactly one is empty, the overlap metrics are 0 and the distances are the scan's diagonal.
    `ignored_voxels` is subtracted from the negatives for specificity.
    """
    voxel_count = reference.size - ignored_voxels
    box = find_bounding_box(reference | prediction)
    if box is None:
        return {**dict.fromkeys(METRICS), "reference_voxels": 0, "predicted_voxels": 0}
    masks = reference, prediction = reference[box].copy(), prediction[box].copy()
    positives, predicted = (int(np.count_nonzero(mask)) for mask in masks)
    true_positives = int(np.count_nonzero(reference & prediction))
    negatives = voxel_count - positives
    results = map_with_prefetch(extract_centerline, masks, workers=2)
    centerlines, component_maps = zip(*results, strict=True)
    if positives and predicted:
        asd, hd95 = compute_surface_distances_mm(reference, prediction, grid)
    else:
        asd = hd95 = float(np.linalg.norm(grid.extent_mm))
    line_recall = _compute_covered_fraction(centerlines[0], prediction)
    line_precision = _compute_covered_fraction(centerlines[1], reference)
    component_counts = [int(component_ids.max(initial=0)) for component_ids in component_maps]
    return {
        "dice": compute_dice(reference, prediction),
        "precision": true_positives / predicted if predicted else 0.0,
        "sensitivity": true_positives / positives if positives else None,
        "specificity": 1 - (predicted - true_positives) / negatives if negatives > 0 else None,
        "asd_mm": asd,
        "hd95_mm": hd95,
        # Shit et al. 2021
        "cldice": 2 * line_recall * line_precision / (line_recall + line_precision or 1),
        "component_error": abs(component_counts[1] - component_counts[0]),
        "centreline_recall": line_recall if positives else None,
        "reference_voxels": positives,
        "predicted_voxels": predicted,
    }


def compute_surface_distances_mm(
    reference: np.ndarray, prediction: np.ndarray, grid: Grid
) -> tuple[float, float]:
    """Return ASD (both directions pooled) and HD95 (the larger directed 95th percentile)."""
    surfaces = [grid.to_world_mm(find_surface_points(mask)) for mask in (reference, prediction)]
    distances = [
        cKDTree(target, balanced_tree=False).query(source, workers=-1)[0]
        for source, target in (surfaces, surfaces[::-1])
    ]
    hd95 = max(np.percentile(direction, 95) for direction in distances)
    return float(np.concatenate(distances).mean()), float(hd95)


def _compute_covered_fraction(points: np.ndarray, mask: np.ndarray) -> float:
    return float(get_values_at(mask, points).mean()) if len(points) else 0.0
