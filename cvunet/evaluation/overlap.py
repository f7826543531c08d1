"""The true positive, false positive and false negative voxels of a case.

They are stored with the evaluation, so that figures need no input path.
"""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid
from cvunet.core.labels import clear_ignored_voxels
from cvunet.io.arrays import read_archive
from cvunet.io.label_maps import read_label_pair


class Overlap(NamedTuple):
    """The foreground voxels of either mask, as ascending flat `indices`.

    `outcomes` is 0 (true positive), 1 (false positive) or 2 (false negative) per index.
    """

    grid: Grid
    indices: np.ndarray
    outcomes: np.ndarray


def compute_overlap(reference: np.ndarray, prediction: np.ndarray, grid: Grid) -> Overlap:
    """Classify the foreground voxels. A voxel with the wrong label is a false positive."""
    indices = np.flatnonzero(np.logical_or(reference, prediction))
    voxels = np.unravel_index(indices, grid.shape)
    expected, predicted = reference[voxels], prediction[voxels]
    outcomes = np.select([expected == predicted, predicted != 0], [0, 1], 2).astype(np.uint8)
    return Overlap(grid, indices, outcomes)


def get_overlap_name(case: str) -> str:
    return f".{case}.overlap.npz"


def write_overlap(path: Path, overlap: Overlap) -> None:
    """Write `overlap` as an archive. The indices are delta-encoded, which compresses well."""
    deltas = np.diff(overlap.indices, prepend=0)
    deltas = deltas.astype(np.min_scalar_type(deltas.max(initial=0)))
    shape, affine = overlap.grid.shape, overlap.grid.affine
    np.savez_compressed(path, shape=shape, affine=affine, steps=deltas, outcomes=overlap.outcomes)


def read_overlap(directory: Path, summary: Mapping[str, Any], case: str) -> Overlap | None:
    """Return a case's overlap from an evaluation directory, or None if it is unavailable."""
    with suppress(CVUNetError, OSError, KeyError, ValueError, zipfile.BadZipFile):
        if "files" in summary:  # version 0.4.0 stored mask paths instead of overlaps
            reference_path, prediction_path = map(Path, summary["files"][case])
            reference, prediction = read_label_pair(reference_path, prediction_path)
            maps = clear_ignored_voxels(
                reference.array, prediction.array, summary.get("ignored_label")
            )
            return compute_overlap(*maps, reference.grid)
        archive = read_archive(directory / get_overlap_name(case))
        grid = Grid(tuple(archive["shape"].tolist()), archive["affine"])
        return Overlap(grid, archive["steps"].cumsum(dtype=np.int64), archive["outcomes"])
    return None
