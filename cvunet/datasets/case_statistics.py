"""Per-case measurements for the dataset fingerprint, cached on disk."""

from typing import Any

import numpy as np

from cvunet.core.fingerprint import DistributionSummary
from cvunet.core.geometry import LEFT_RIGHT_AXIS, make_full_box
from cvunet.core.labels import compute_foreground_mask
from cvunet.core.plans import NAMED_SCHEMES, Normalization
from cvunet.core.storage import FrozenModel, compute_digest
from cvunet.datasets.dataset import Case, RawDataset
from cvunet.datasets.workspace import Workspace
from cvunet.io.arrays import load_or_compute_archive
from cvunet.morphology.masks import (
    FACE_STEPS,
    extract_centerline,
    find_points,
    get_values_at,
    measure_diameters_mm,
)
from cvunet.preprocessing.foreground import find_foreground_blocks, find_foreground_box
from cvunet.preprocessing.hounsfield import has_hounsfield_scale
from cvunet.preprocessing.intensity import (
    compute_tissue_fraction,
    is_ct_channel,
    sample_voxels,
    split_tissue_and_air,
)
from cvunet.preprocessing.restoration import restore_channels
from cvunet.preprocessing.ridge_contrast import RidgeContrast, measure_ridge_contrast
from cvunet.preprocessing.voxel_sample import VoxelSample

# Increment when a measurement changes, to invalidate stored statistics.
STATISTICS_VERSION = 3
SURROUNDINGS_MM = 3.0
MAX_POINTS = 50_000


class ChannelMeasurements(FrozenModel):
    """Modality evidence and intensity distributions of one channel."""

    is_ct: bool
    has_hounsfield_scale: bool
    tissue_share: float
    spots: RidgeContrast
    background: DistributionSummary | None
    foreground: DistributionSummary | None
    surroundings: DistributionSummary | None


class ClassMeasurements(FrozenModel):
    """Size, component count, diameter and laterality of one foreground class."""

    voxels: int
    components: int
    thickness_mm: DistributionSummary | None
    share_on_the_left: float | None


class CaseStatistics(FrozenModel):
    """The measurements of one case. `occupied_shape` is the shape of the foreground box."""

    shape: tuple[int, ...]
    occupied_shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    labelled_voxels_in_air: int
    channels: tuple[ChannelMeasurements, ...]
    classes: tuple[ClassMeasurements, ...]
    warnings: tuple[str, ...]


def load_case_statistics(workspace: Workspace, case: Case) -> tuple[CaseStatistics, np.ndarray]:
    """Return the statistics of `case`, and its centerlines as rows of z, y, x, class, component."""
    dataset = workspace.dataset
    labels = dataset.labels.model_dump(mode="json")
    key = compute_digest(STATISTICS_VERSION, case.digest, dataset.channels, labels)

    def compute_archive() -> dict[str, Any]:
        statistics, centerlines = _measure_case(case, dataset)
        return {"survey": statistics.model_dump_json(), "centrelines": centerlines}

    stored = load_or_compute_archive(
        workspace.directory / "surveys" / f"{key}.npz", compute_archive
    )
    return CaseStatistics.model_validate_json(str(stored["survey"])), stored["centrelines"]


def _measure_case(case: Case, dataset: RawDataset) -> tuple[CaseStatistics, np.ndarray]:
    scan, classes = case.read(dataset.labels)
    spacing = scan.grid.spacing_mm
    is_ct = list(map(is_ct_channel, dataset.channels, scan.channels))
    normalizations = [
        NAMED_SCHEMES.get(name.casefold(), Normalization(scheme="ct" if channel_is_ct else "mr"))
        for name, channel_is_ct in zip(dataset.channels, is_ct, strict=True)
    ]
    restored = restore_channels(scan.channels, spacing, normalizations)
    foreground = find_foreground_blocks(restored, scan.grid, is_ct)
    head_box = find_foreground_box(foreground, scan.grid) or make_full_box(scan.grid.shape)
    midline = (head_box[LEFT_RIGHT_AXIS].start + head_box[LEFT_RIGHT_AXIS].stop - 1) / 2

    labeled_points = find_points(compute_foreground_mask(classes))
    blocks = np.rint(foreground.grid.map_indices_from(scan.grid, labeled_points)).astype(int)
    point_classes = get_values_at(classes, labeled_points)
    class_measurements, centerlines = [], []
    for index in range(1, dataset.labels.class_count):
        points = labeled_points[point_classes == index]
        start = points.min(axis=0) if len(points) else np.zeros(3, int)
        mask = np.zeros((points - start).max(axis=0, initial=0) + 1, bool)
        mask[tuple((points - start).T)] = True
        centerline, component_ids = extract_centerline(mask)
        class_column = np.full(len(centerline), index)
        centerlines.append(np.column_stack([centerline + start, class_column, component_ids]))
        diameters_mm = measure_diameters_mm(mask, centerline, spacing)
        is_left = points[:, LEFT_RIGHT_AXIS] > midline
        measurements = ClassMeasurements(
            voxels=len(points),
            components=int(component_ids.max(initial=0)),
            thickness_mm=DistributionSummary.from_values(diameters_mm),
            share_on_the_left=float(is_left.mean()) if len(points) else None,
        )
        class_measurements.append(measurements)

    label_sample = labeled_points[:: len(labeled_points) // MAX_POINTS + 1]
    surroundings = sample_surrounding_points(label_sample, classes, spacing)
    if len(label_sample) and not len(surroundings):  # sparse labels inside the ignore label
        surroundings = find_points(classes == 0)
        surroundings = surroundings[:: len(surroundings) // MAX_POINTS + 1]
    is_background = sample_voxels(classes) == 0
    channels = [
        ChannelMeasurements(
            is_ct=channel_is_ct,
            has_hounsfield_scale=has_hounsfield_scale(VoxelSample.from_channel(channel), spacing),
            tissue_share=compute_tissue_fraction(*split_tissue_and_air(channel)),
            spots=measure_ridge_contrast(channel, spacing),
            background=DistributionSummary.from_values(sample_voxels(channel)[is_background]),
            foreground=DistributionSummary.from_values(get_values_at(channel, label_sample)),
            surroundings=DistributionSummary.from_values(get_values_at(channel, surroundings)),
        )
        for channel, channel_is_ct in zip(restored, is_ct, strict=True)
    ]
    statistics = CaseStatistics(
        shape=scan.grid.shape,
        occupied_shape=scan.grid.crop(head_box).shape,
        spacing_mm=tuple(spacing.round(6)),
        labelled_voxels_in_air=int(np.sum(~get_values_at(foreground.array, blocks))),
        channels=tuple(channels),
        classes=tuple(class_measurements),
        warnings=scan.warnings,
    )
    return statistics, np.concatenate(centerlines).astype(np.int32)


def sample_surrounding_points(
    points: np.ndarray, classes: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Return background voxels `SURROUNDINGS_MM` from `points`, to measure local contrast."""
    offset = np.maximum(np.round(SURROUNDINGS_MM / spacing_mm), 1).astype(int)
    surroundings = np.concatenate([points + step * offset for step in FACE_STEPS])
    surroundings = np.clip(surroundings, 0, np.array(classes.shape) - 1)
    return surroundings[get_values_at(classes, surroundings) == 0]
