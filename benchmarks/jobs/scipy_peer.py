"""Direct SciPy and scikit-image implementations of the paper's pre- and postprocessing."""

from itertools import combinations

import nibabel as nib
import numpy as np
from job_runner import dispatch_job, time_call
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import cKDTree
from skimage import draw, exposure, measure, morphology

TILES_PER_AXIS, CLIP_LIMIT, MIN_COMPONENT_VOXELS, MAX_GAP_VOXELS = 8, 0.1, 50, 10


def _preprocess_scan(scan: np.ndarray) -> np.ndarray:
    scan = ndimage.uniform_filter(scan.astype(np.float32), (1, 3, 3))
    scan = ndimage.gaussian_filter(scan, (0, 1, 1), radius=(0, 1, 1))
    tile = -(-np.array(scan.shape[1:]) // TILES_PER_AXIS)
    for plane in scan:
        if np.ptp(plane):
            scaled = (plane - plane.min()) / np.ptp(plane)
            plane[...] = exposure.equalize_adapthist(scaled, tile, CLIP_LIMIT)
    return (scan - scan.mean()) / scan.std()


def _postprocess_mask(mask: np.ndarray) -> np.ndarray:
    mask = ndimage.uniform_filter(mask.astype(np.float32), 3, mode="nearest") > 0.5
    mask = morphology.remove_small_objects(mask, max_size=MIN_COMPONENT_VOXELS - 1, connectivity=3)
    regions = [region.coords for region in measure.regionprops(measure.label(mask))]
    trees, gaps = list(map(cKDTree, regions)), []
    for pair in combinations(range(len(regions)), 2):
        small, large = sorted(pair, key=lambda index: len(regions[index]))
        lengths, ends = trees[large].query(
            regions[small], distance_upper_bound=MAX_GAP_VOXELS + 1e-6
        )
        if np.isfinite(lengths[nearest := lengths.argmin()]):
            gaps.append(
                (lengths[nearest], pair, regions[small][nearest], regions[large][ends[nearest]])
            )
    joined = DisjointSet(range(len(regions)))
    for _, pair, start, end in sorted(gaps, key=lambda gap: gap[:2]):
        if joined.merge(*pair):
            mask[draw.line_nd(start, end, endpoint=True)] = True
    return mask


def time_preprocessing(scan: str, result: str) -> dict[str, float]:
    voxels = np.ascontiguousarray(np.asarray(nib.load(scan).dataobj).T)
    array, seconds = time_call(lambda: _preprocess_scan(voxels))
    np.save(result, array)
    return {"seconds": seconds}


def time_postprocessing(mask: str, result: str) -> dict[str, float]:
    voxels = np.ascontiguousarray(np.asarray(nib.load(mask).dataobj).T)
    array, seconds = time_call(lambda: _postprocess_mask(voxels))
    np.save(result, array)
    return {"seconds": seconds}


if __name__ == "__main__":
    dispatch_job(time_preprocessing, time_postprocessing)
