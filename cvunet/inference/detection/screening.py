"""The first stage: selection of the VOIs that may contain an aneurysm."""

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from cvunet.core.geometry import Volume, ceil_divide
from cvunet.core.plans import Screening
from cvunet.inference.segmenter import Segmenter
from cvunet.inference.windows import run_windows
from cvunet.morphology.lesions import make_voi_box
from cvunet.preprocessing.pipeline import PreprocessedImage

VOI_BATCH_SIZE = 32
BLOCK_VOXELS = 8
MIN_PEAK_DISTANCE_MM = 4.0
# An upper limit that only an untrained network reaches.
MAX_RANKED_VOXELS = 100_000
MAX_VOIS_PER_PEAK = 5


def screen_centers(
    screener: Segmenter, image: Volume, centers: np.ndarray, size: np.ndarray, settings: Screening
) -> np.ndarray:
    """Return the centers of the VOIs of shape `size` that pass screening, by descending score."""
    if not len(centers):
        return centers
    if settings.network == "dense":
        return _find_peaks(screener, image, centers, int(size.min()) // 2, settings)
    boxes = [make_voi_box(center, size) for center in centers]
    results = run_windows(screener.function, image.array, boxes, VOI_BATCH_SIZE)
    scores = np.array([result.item() for result in results])
    order = np.argsort(-scores, kind="stable")[: settings.most_kept]
    return centers[order[scores[order] >= settings.cutoff]]


def _find_peaks(
    screener: Segmenter, image: Volume, centers: np.ndarray, radius: int, settings: Screening
) -> np.ndarray:
    """Return the peaks within `radius` voxels of `centers`, from one pass over all their VOIs."""
    block_grid = image.grid.to_block_grid(np.full(3, BLOCK_VOXELS))
    searched = np.zeros(block_grid.shape, bool)
    searched[tuple((centers // BLOCK_VOXELS).T)] = True
    searched = ndimage.maximum_filter(searched, 2 * ceil_divide(radius, BLOCK_VOXELS) + 1)
    region = PreprocessedImage(image, Volume(searched, block_grid), image.grid)
    probability = Volume(screener.predict_foreground(region)[0], image.grid)
    points = rank_voxels(probability.array, settings.cutoff)
    distances, _ = cKDTree(centers).query(points, p=np.inf, distance_upper_bound=radius)
    return suppress_non_maxima(points[np.isfinite(distances)], probability, settings.most_kept)


def rank_voxels(probability: np.ndarray, min_probability: float) -> np.ndarray:
    """Return the indices of the voxels of at least `min_probability`, by descending value."""
    indices = np.flatnonzero(probability >= min_probability)
    values = probability.ravel()[indices]
    if len(indices) > MAX_RANKED_VOXELS:
        top = np.argpartition(-values, MAX_RANKED_VOXELS)[:MAX_RANKED_VOXELS]
        indices, values = indices[top], values[top]
    ranked = indices[np.argsort(-values, kind="stable")]
    return np.column_stack(np.unravel_index(ranked, probability.shape))


def suppress_non_maxima(points: np.ndarray, probability: Volume, max_peaks: int) -> np.ndarray:
    """Thin the ranked `points` to at most `max_peaks` peaks, `MIN_PEAK_DISTANCE_MM` apart.

    Further points on one large aneurysm are kept but not counted, so that they displace no others.
    """
    spacing_mm, kept, peak_count = probability.grid.spacing_mm, np.zeros((0, 3), int), 0
    while len(points) and peak_count < max_peaks and len(kept) < MAX_VOIS_PER_PEAK * max_peaks:
        point = points[0]
        near = kept[np.linalg.norm((kept - point) * spacing_mm, axis=1) < 2 * MIN_PEAK_DISTANCE_MM]
        peak_count += not (probability.array[tuple(((near + point) // 2).T)] >= 0.5).any()
        kept = np.vstack([kept, point])
        distances_mm = np.linalg.norm((points - point) * spacing_mm, axis=1)
        points = points[distances_mm > MIN_PEAK_DISTANCE_MM]
    return kept
