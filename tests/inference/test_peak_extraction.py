"""Candidates and VOI centers from synthetic probability maps."""

import numpy as np

from cvunet.core.geometry import Grid, Volume
from cvunet.inference.detection.localization import extract_candidates
from cvunet.inference.detection.screening import rank_voxels, suppress_non_maxima

SHAPE = (56, 72, 64)


def test_extract_candidates_merges_shoulder_into_peak():
    grid = Grid.from_spacing((40, 40, 120), (0.5,) * 3)
    x = np.arange(120)
    profile = sum(
        height * np.exp(-(((x - center) / width) ** 2))
        for center, height, width in [(20, 0.9, 8), (33, 0.7, 4), (90, 0.3, 3)]
    )
    values = np.zeros(grid.shape, np.float32)
    values[18:22, 18:22] = profile
    candidates = extract_candidates(Volume(values, grid))
    assert [round(candidate.score, 1) for candidate in candidates] == [0.9, 0.3]
    assert candidates[1].to_finding(16).center_lps_mm == (45, 9.75, 9.75)


def test_extract_candidates_separates_peaks_with_local_minimum():
    values = np.zeros((9, 9, 60), np.float32)
    values[4, 4, 10:33] = 0.36
    values[3:6, 3:6, 8:13], values[3:6, 3:6, 30:35] = 0.98, 0.7
    candidates = extract_candidates(Volume(values, Grid.from_spacing(values.shape, (0.5,) * 3)))
    assert [round(candidate.score, 2) for candidate in candidates] == [0.98, 0.7]


def test_suppress_non_maxima_keeps_small_peak_beside_large_lesion():
    grid = Grid.from_spacing((50, 50, 90), (0.6,) * 3)
    values = 0.99 * (np.linalg.norm(np.indices(grid.shape) - 25, axis=0) < 15)
    values[25, 25, 80] = 0.9
    assert [25, 25, 80] in suppress_non_maxima(
        rank_voxels(values, 0.1), Volume(values, grid), 30
    ).tolist()
