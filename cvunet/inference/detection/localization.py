"""The second stage: a probability map from the screened VOIs, and one candidate per aneurysm."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from cvunet.core.geometry import Volume, clip_box, get_box_start, grow_box, make_box, make_full_box
from cvunet.inference.aggregation import WindowAggregator, compute_gaussian_weights
from cvunet.inference.detection.screening import VOI_BATCH_SIZE, rank_voxels
from cvunet.inference.windows import WindowFunction, run_windows
from cvunet.io.findings import Finding
from cvunet.morphology.lesions import Lesion, make_voi_box
from cvunet.morphology.masks import find_points, label_components

# Gaussian blending: sigma is a fraction of the VOI size. A voxel with less than the minimum total
# weight lies only near the edges of VOIs, and its probability is attenuated.
WEIGHT_SIGMA, MIN_TOTAL_WEIGHT = 0.2, 0.3
MIN_SCORE = 0.005
MAX_CANDIDATES = 100
MAX_ANEURYSM_MM = 25.0
# A lower peak within this distance of a candidate's voxels belongs to that candidate.
MERGE_DISTANCE_MM = 2.5


@dataclass(frozen=True)
class Candidate:
    """An aneurysm candidate, scored by its peak probability."""

    lesion: Lesion
    score: float

    def to_finding(self, box_mm: float) -> Finding:
        return Finding(
            center_lps_mm=self.lesion.center_lps_mm.round(2).tolist(),
            box_size_mm=[box_mm] * 3,
            score=self.score,
            diameter_mm=round(self.lesion.diameter_mm, 2),
            volume_mm3=round(self.lesion.volume_mm3, 2),
        )


def predict_probability(
    function: WindowFunction, image: Volume, centers: np.ndarray, voi_size: np.ndarray
) -> Volume:
    """Blend the results of `function` for the VOIs at `centers`. Voxels in no VOI are 0."""
    shape, boxes = image.grid.shape, [make_voi_box(center, voi_size) for center in centers]
    weights = compute_gaussian_weights(voi_size, WEIGHT_SIGMA * (voi_size - 1))
    aggregator = WindowAggregator(make_full_box(shape))
    results = run_windows(function, image.array, boxes, VOI_BATCH_SIZE)
    for box, values in zip(boxes, results, strict=True):
        aggregator.add_window(box, values.cpu(), weights)
    for box in boxes:
        aggregator.normalize_box(clip_box(box, shape), MIN_TOTAL_WEIGHT).clamp_max_(1)
    sums = aggregator.sums
    probability = np.zeros(shape, np.float32) if sums is None else sums[1].numpy()
    return Volume(probability, image.grid)


def extract_candidates(probability: Volume) -> list[Candidate]:
    """Return the peaks by descending score, each with its connected voxels above half maximum."""
    values, grid = probability.array, probability.grid
    points, radius = rank_voxels(values, MIN_SCORE), np.ceil(MAX_ANEURYSM_MM / grid.spacing_mm)
    candidates: list[Candidate] = []
    while len(points) and len(candidates) < MAX_CANDIDATES:
        peak, score = points[0], float(values[tuple(points[0])])
        box = grow_box(make_box(peak, peak + 1), radius, grid.shape)
        start = get_box_start(box)
        # A region with a higher value overlaps an earlier candidate. If a higher threshold
        # separates the two, this peak is a neighboring aneurysm, else part of that candidate.
        for fraction in (0.5, 0.75):
            component_map, _ = label_components(values[box] >= fraction * score)
            region = find_points(component_map == component_map[tuple(peak - start)]) + start
            if values[tuple(region.T)].max() <= score:
                candidates.append(Candidate(Lesion(region, grid), round(score, 6)))
                break
        distances, _ = cKDTree(region * grid.spacing_mm).query(
            points * grid.spacing_mm, distance_upper_bound=MERGE_DISTANCE_MM
        )
        points = points[np.isinf(distances)]
    return candidates
