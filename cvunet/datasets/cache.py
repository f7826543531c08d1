"""Preprocessed cases as memory-mapped arrays, keyed by the content of their files and settings.

A changed file or setting changes the key, so a stale entry is never found.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from cvunet.core.console import log
from cvunet.core.geometry import Grid, Volume, is_inside
from cvunet.core.parallel import map_cases
from cvunet.core.plans import Preprocessing
from cvunet.core.storage import compute_digest, remove_path, write_atomically
from cvunet.datasets.case_statistics import load_case_statistics
from cvunet.datasets.checksums import verify_checksums, write_checksums
from cvunet.datasets.dataset import Case
from cvunet.datasets.workspace import Workspace
from cvunet.io.arrays import map_array, read_archive
from cvunet.morphology.masks import find_points, get_values_at
from cvunet.preprocessing.pipeline import PreprocessedImage, preprocess_scan
from cvunet.preprocessing.resampling import resample_classes

# Increment when preprocessing changes, to invalidate stored entries.
CACHE_VERSION = 3
MAX_HARD_NEGATIVES = 5000


@dataclass(frozen=True)
class CachedCase:
    """A case's cache entry. Arrays are mapped per use, to bound the number of open files."""

    case: Case
    directory: Path

    def load_array(self, name: str) -> np.ndarray:
        """Memory-map the array `name`.

        The names are `image`, `classes`, `centrelines` (rows of z, y, x, class, component),
        `lookalikes` (hard negative points) and `pieces_cropped` (per class, the number of
        components that the crop removed).
        """
        return map_array(self.directory / f"{name}.npy")

    def load_preprocessed(self) -> PreprocessedImage:
        """Return the cached image with its foreground mask and source grid."""
        image = self.load_array("image")
        stored = read_archive(self.directory / "geometry.npz")
        affines, foreground = stored["affines"], stored["occupied"]
        return PreprocessedImage(
            Volume(image, Grid(image.shape[1:], affines[0])),
            Volume(foreground, Grid(foreground.shape, affines[1])),
            Grid(tuple(stored["source_shape"].tolist()), affines[2]),
        )


def ensure_cache(
    workspace: Workspace, cases: Sequence[Case], settings: Preprocessing, workers: int | None = None
) -> list[CachedCase]:
    """Return the cache entries of `cases`, preprocessing those that are missing or outdated."""
    parts = settings, workspace.dataset.labels
    key = compute_digest(CACHE_VERSION, *(part.model_dump(mode="json") for part in parts))
    cache_directory = workspace.directory / "cache" / key
    return map_cases(
        partial(_ensure_case, workspace, settings, cache_directory), cases, "Preprocessing", workers
    )


def _ensure_case(
    workspace: Workspace, settings: Preprocessing, cache_directory: Path, case: Case
) -> CachedCase:
    entry = cache_directory / case.name / case.digest
    if not verify_checksums(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.parent / ".lock"):
            if not verify_checksums(entry):
                if entry.exists():
                    log.warning("The cache of %s is damaged and will be rebuilt.", case.name)
                for outdated in set(entry.parent.iterdir()) - {entry.parent / ".lock"}:
                    with contextlib.suppress(PermissionError):  # mapped files on Windows
                        remove_path(outdated)
                _write_entry(workspace, settings, case, entry)
    return CachedCase(case, entry)


def _write_entry(workspace: Workspace, settings: Preprocessing, case: Case, entry: Path) -> None:
    _, centerlines = load_case_statistics(workspace, case)
    labels = workspace.dataset.labels
    scan, source_classes = case.read(labels)
    preprocessed = preprocess_scan(scan.channels, scan.grid, settings)
    grid = preprocessed.image.grid
    classes = resample_classes(Volume(source_classes, scan.grid), grid)
    centerlines[:, :3] = np.rint(grid.map_indices_from(scan.grid, centerlines[:, :3]))
    inside = is_inside(centerlines[:, :3], grid.shape)
    source_counts, cropped_counts = (
        np.bincount(np.unique(rows[:, 3:], axis=0)[:, 0], minlength=labels.class_count)
        for rows in (centerlines, centerlines[inside])
    )
    centerlines = centerlines[inside]
    # Resampling can erase vessels thinner than a voxel; the centerline keeps them connected.
    classes[tuple(centerlines[:, :3].T)] = centerlines[:, 3]
    arrays = {
        "image": preprocessed.image.array,
        "classes": classes,
        "centrelines": centerlines,
        "pieces_cropped": source_counts - cropped_counts,
        "lookalikes": _find_hard_negatives(
            preprocessed.image.array[0], classes, centerlines[:, :3]
        ),
    }
    with write_atomically(entry) as staging:
        staging.mkdir()
        for name, array in arrays.items():
            np.save(staging / f"{name}.npy", array)
        np.savez(
            staging / "geometry.npz",
            affines=[grid.affine, preprocessed.foreground_mask.grid.affine, scan.grid.affine],
            occupied=preprocessed.foreground_mask.array,
            source_shape=scan.grid.shape,
        )
        write_checksums(staging)


def _find_hard_negatives(
    channel: np.ndarray, classes: np.ndarray, centerline_points: np.ndarray
) -> np.ndarray:
    """Sample background voxels with the labels' intensity, such as scalp fat."""
    if not len(centerline_points):
        return np.zeros((0, 3), int)
    low, high = np.percentile(get_values_at(channel, centerline_points).astype(np.float32), [5, 95])
    sparse = (slice(None, None, 3),) * 3
    values = channel[sparse].astype(np.float32)
    points = 3 * find_points((values >= low) & (values <= high) & (classes[sparse] == 0))
    return points[:: len(points) // MAX_HARD_NEGATIVES + 1]
