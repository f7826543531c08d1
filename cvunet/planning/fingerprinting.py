"""Aggregation of the training cases' statistics into the dataset's fingerprint."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.fingerprint import (
    ChannelFingerprint,
    ClassFingerprint,
    DistributionSummary,
    Fingerprint,
    RidgeContrastRange,
)
from cvunet.core.labels import Label
from cvunet.core.parallel import map_cases
from cvunet.datasets.case_statistics import CaseStatistics, load_case_statistics
from cvunet.datasets.dataset import RawDataset
from cvunet.datasets.workspace import Workspace
from cvunet.planning.decisions import choose_normalization

# The minimum contrast of a bright or dark foreground, in standard deviations of its surroundings.
MIN_CONTRAST = 0.5


def extract_fingerprint(workspace: Workspace, workers: int | None = None) -> Fingerprint:
    """Measure the training cases in `workers` threads, and summarize them.

    Raise `CVUNetError` if no case has a usable label map, or if CT cases differ in scale.
    """
    cases = workspace.dataset.training
    statistics = map_cases(
        lambda case: load_case_statistics(workspace, case)[0], cases, "Fingerprint", workers
    )
    named = [(case.name, measured) for case, measured in zip(cases, statistics, strict=True)]
    for name, case in named:
        for warning in case.warnings:
            log.warning("%s: %s", name, warning)
    fingerprint = _summarize_cases(workspace.dataset, statistics)
    for index, channel in enumerate(fingerprint.channels):
        rescaled = [name for name, case in named if not case.channels[index].has_hounsfield_scale]
        if choose_normalization(channel)[0].scheme == "ct" and 0 < len(rescaled) < len(cases):
            raise CVUNetError(
                f"Channel {channel.name} is CT, but cases {rescaled[:10]} are not in Hounsfield "
                "units, so no window fits all cases. Export them again without windowing or "
                "normalization, or exclude them."
            )
    for label in fingerprint.classes:
        if not label.cases:
            log.warning("No training case has the label '%s'; it cannot be learned.", label.name)
    return fingerprint


def _summarize_cases(dataset: RawDataset, cases: Sequence[CaseStatistics]) -> Fingerprint:
    if not any(case.channels[0].surroundings for case in cases):
        raise CVUNetError(
            "No label map in labelsTr has both foreground and background, so training is "
            "impossible. Check that the correct files were imported."
        )
    spacings = np.array([case.spacing_mm for case in cases])
    shapes = np.array([case.shape for case in cases])
    foreground_shapes = np.array([case.occupied_shape for case in cases])
    labels = dataset.labels
    return Fingerprint(
        dataset=dataset.name,
        cases=len(cases),
        labels=labels,
        median_spacing_mm=_compute_percentile(spacings, 50),
        fine_spacing_mm=_compute_percentile(spacings, 10),
        spacing_range_mm=(_compute_percentile(spacings, 0), _compute_percentile(spacings, 100)),
        median_shape=tuple(map(int, _compute_percentile(shapes, 50))),
        median_extent_mm=_compute_percentile(shapes * spacings, 50),
        median_occupied_extent_mm=_compute_percentile(foreground_shapes * spacings, 50),
        labelled_voxels_in_air=sum(case.labelled_voxels_in_air for case in cases),
        channels=tuple(_summarize_channel(*item, cases) for item in enumerate(dataset.channels)),
        classes=tuple(_summarize_class(*item, cases) for item in enumerate(labels.foreground)),
    )


def _summarize_channel(
    index: int, name: str, cases: Sequence[CaseStatistics]
) -> ChannelFingerprint:
    channels = [case.channels[index] for case in cases]
    foreground = _compute_median_summary(channel.foreground for channel in channels)
    surroundings = _compute_median_summary(channel.surroundings for channel in channels)
    background = _compute_median_summary(channel.background for channel in channels)
    assert foreground and surroundings
    difference = foreground.median - surroundings.median
    is_faint = abs(difference) <= MIN_CONTRAST * surroundings.std
    fractions = [round(channel.tissue_share, 3) for channel in channels]
    is_ct = bool(np.mean([channel.is_ct for channel in channels]) > 0.5)
    levels, ratios = zip(*(channel.spots for channel in channels), strict=True)
    ridges = RidgeContrastRange(least_brightness=min(levels), balance=(min(ratios), max(ratios)))
    return ChannelFingerprint(
        name=name,
        is_ct=is_ct,
        spots=None if is_ct else ridges,
        contrast="faint" if is_faint else "bright" if difference > 0 else "dark",
        tissue_share_range=(min(fractions), max(fractions)),
        foreground=foreground,
        surroundings=surroundings,
        background=background or surroundings,
    )


def _summarize_class(index: int, label: Label, cases: Sequence[CaseStatistics]) -> ClassFingerprint:
    present = [case.classes[index] for case in cases if case.classes[index].voxels]
    left_fractions = [entry.share_on_the_left or 0.0 for entry in present]
    voxel_count = sum(math.prod(case.shape) for case in cases)
    return ClassFingerprint(
        name=label.name,
        value=label.values[0],
        cases=len(present),
        voxel_share=sum(entry.voxels for entry in present) / voxel_count,
        components_per_case=float(np.median([entry.components for entry in present] or [0])),
        thickness_mm=_compute_median_summary(entry.thickness_mm for entry in present),
        share_on_the_left=round(float(np.mean(left_fractions)), 3) if present else None,
    )


def _compute_median_summary(
    summaries: Iterable[DistributionSummary | None],
) -> DistributionSummary | None:
    """Return the median of each field over `summaries`, or None if all of them are None."""
    rows = [dict(summary) for summary in summaries if summary]
    if not rows:
        return None
    return DistributionSummary(**{key: np.median([row[key] for row in rows]) for key in rows[0]})


def _compute_percentile(rows: np.ndarray, percent: float) -> tuple[float, ...]:
    """Return an observed value per column, so that at least one case needs no resampling."""
    return tuple(np.percentile(rows, percent, axis=0, method="lower").round(6).tolist())
