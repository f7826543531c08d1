"""Ordering of a series' slices by position, and fitting of a regular grid to them."""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import SAME_GRID_TOLERANCE_VOXELS, Grid
from cvunet.io.dicom.frames import Frame

SAME_POSITION_MM = 0.01
# A step that exceeds the typical step by this factor indicates a missing slice.
GAP_RATIO = 1.5
# Repeated acquisitions of one region overlap more than this fraction; slabs overlap up to half.
MAX_SLAB_OVERLAP = 0.7
MIN_SLAB_SLICE_COUNT = 3


@dataclass(frozen=True, eq=False)
class SliceLayout:
    """The slices of one volume, in ascending order along the first axis of `grid`.

    `plane_coordinates` are their fractional indices on that axis, or None if frame N is plane N.
    """

    frames: Sequence[Frame]
    grid: Grid
    plane_coordinates: np.ndarray | None


def compute_layout(frames: Sequence[Frame], has_complete_numbering: bool) -> SliceLayout:
    """Sort `frames`, join overlapping slabs, and fit a grid.

    Raise `CVUNetError` if `frames` are not one complete volume. The caller prefixes the message
    with a description of the series.
    """
    if "MOSAIC" in frames[0].image_type:
        raise CVUNetError("it is a mosaic of a time series. Export the angiogram.")
    _check_uniformity(frames)
    if not np.cross(*frames[0].steps_mm).any():
        raise CVUNetError(
            "PixelSpacing or ImageOrientationPatient is zero, so the geometry is unknown. Export "
            "it again, with an anonymizer that keeps the geometry."
        )
    frames = _remove_copies(_sort_by_depth(frames))
    if len(frames) == 1:
        raise CVUNetError("one slice is not a 3D scan. Give the directory with the whole series.")
    slabs = [] if _is_regular(frames) else _find_slabs(frames)
    if slabs:
        frames = _join_slabs(slabs)
    _check_duplicates(frames)
    depths = _compute_depths(frames)
    # Slabs that are offset by a fraction of a slice must not stretch the grid.
    is_offset = bool(slabs) and np.ptp(np.diff(depths)) >= 2 * SAME_POSITION_MM
    is_regular = _is_regular(frames) and not is_offset
    positions = np.array([frame.position_mm for frame in frames])
    # The axis follows the positions, not the normal, to preserve the shear of a gantry tilt.
    axis = (positions[-1] - positions[0]) / (depths[-1] - depths[0])
    if is_regular:
        coordinates, step_mm = np.arange(len(frames)), np.ptp(depths) / (len(frames) - 1)
    else:
        _check_gaps(frames, has_complete_numbering, is_joined=bool(slabs))
        coordinates, step_mm = _fit_finest_spacing(depths)
    affine = np.eye(4)
    origin = positions[0] - coordinates[0] * step_mm * axis
    affine[:3] = np.column_stack([step_mm * axis, *frames[0].steps_mm, origin])
    grid = Grid((round(coordinates[-1]) + 1, *frames[0].shape), affine)
    offsets = np.abs(grid.to_indices(positions)[:, 1:]).max(axis=1)
    if offsets.max() > SAME_GRID_TOLERANCE_VOXELS:
        raise CVUNetError(
            f"the slices are not aligned; {frames[offsets.argmax()].name} is shifted by "
            f"{offsets.max():.2f} voxels within its plane. Export the series as one volume."
        )
    return SliceLayout(frames, grid, None if is_regular else coordinates)


def _compute_depths(frames: Sequence[Frame]) -> np.ndarray:
    """Return each frame's position along the slice normal, in mm."""
    normal = np.cross(*frames[0].steps_mm[::-1])
    return np.array([frame.position_mm for frame in frames]) @ normal / np.linalg.norm(normal)


def _sort_by_depth(frames: Sequence[Frame]) -> list[Frame]:
    return [frames[index] for index in np.argsort(_compute_depths(frames), kind="stable")]


def _is_regular(frames: Sequence[Frame]) -> bool:
    """Return whether the sorted `frames` are uniformly spaced."""
    depths = _compute_depths(frames)
    expected, step_mm = np.linspace(depths[0], depths[-1], len(depths), retstep=True)
    steps_mm, tolerance_mm = np.diff(depths), SAME_GRID_TOLERANCE_VOXELS * step_mm
    has_gap = steps_mm.max() > GAP_RATIO * _get_typical_step(steps_mm)
    is_uniform = np.abs(depths - expected).max() <= tolerance_mm
    return bool(step_mm > SAME_POSITION_MM and is_uniform and not has_gap)


def _get_typical_step(steps_mm: np.ndarray) -> float:
    return float(np.percentile(steps_mm, 25, method="lower"))


def _check_uniformity(frames: Sequence[Frame]) -> None:
    """Raise `CVUNetError` if `frames` differ in shape, orientation or pixel spacing."""
    first = frames[0]
    spacing = np.linalg.norm(first.steps_mm, axis=1)
    tolerance = SAME_GRID_TOLERANCE_VOXELS * spacing.min() / max(first.shape)
    for frame in frames:
        if frame.shape != first.shape:
            attribute = "size"
        elif np.abs(frame.steps_mm - first.steps_mm).max() <= tolerance:
            continue
        elif np.abs(np.linalg.norm(frame.steps_mm, axis=1) - spacing).max() > tolerance:
            attribute = "orientation or pixel spacing"
        else:
            attribute = "orientation"
        raise CVUNetError(
            f"its slices are of mixed {attribute}, as {first.name} and {frame.name} are. Keep the "
            "slices of one volume in the directory."
        )


def _remove_copies(frames: Sequence[Frame]) -> list[Frame]:
    """Return `frames` with only one frame from each set of byte-identical files."""
    originals: dict[object, Frame] = {}
    unique = []
    for frame in frames:
        original = originals.setdefault((frame.index, *frame.position_mm), frame)
        paths = original.header.path, frame.header.path
        if original is frame or not filecmp.cmp(*paths, shallow=False):
            unique.append(frame)
    return unique


def _find_slabs(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return regular slabs that each extend the previous one, in ascending order, or []."""
    if len({frame.echo_time for frame in frames}) > 1:
        return []
    by_key, by_file = defaultdict(list), defaultdict(list)
    for frame in frames:
        by_key[frame.header.series_number, frame.slab_key].append(frame)
        by_file[frame.header.path].append(frame)
    for groups in (by_key.values(), by_file.values(), _split_at_reversals(frames)):
        if len(groups) < 2 or min(map(len, groups)) < MIN_SLAB_SLICE_COUNT:
            continue
        slabs = sorted(map(_sort_by_depth, groups), key=lambda slab: _compute_depths(slab)[0])
        if all(map(_is_regular, slabs)) and all(
            lower[-1] - upper[0] <= MAX_SLAB_OVERLAP * min(np.ptp(lower), np.ptp(upper))
            for lower, upper in pairwise(map(_compute_depths, slabs))
        ):
            return slabs
    return []


def _split_at_reversals(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Split frames in stored order where the slice step reverses or far exceeds the typical one."""
    ordered = sorted(frames, key=lambda item: (item.header.instance_number or 0, item.index or 0))
    steps_mm = np.diff(_compute_depths(ordered))
    ratios = steps_mm / (np.median(steps_mm) or 1)
    starts = np.flatnonzero((ratios < 1 / GAP_RATIO) | (ratios > MIN_SLAB_SLICE_COUNT)) + 1
    return [ordered[start:stop] for start, stop in pairwise([0, *starts, len(ordered)])]


def _join_slabs(slabs: Sequence[list[Frame]]) -> list[Frame]:
    """Concatenate `slabs` at the middle of each overlap, as the signal decays at a slab's edge."""
    frames = slabs[0]
    for slab in slabs[1:]:
        lower, upper = _compute_depths(frames), _compute_depths(slab)
        count = np.count_nonzero(lower <= (lower[-1] + upper[0]) / 2 + SAME_POSITION_MM)
        start = np.searchsorted(upper, lower[count - 1] + (upper[1] - upper[0]) * 0.45)
        frames = frames[:count] + slab[start:]
    return frames


def _check_duplicates(frames: Sequence[Frame]) -> None:
    """Raise `CVUNetError` if two of the sorted `frames` have the same position."""
    if len(indices := np.flatnonzero(np.diff(_compute_depths(frames)) < SAME_POSITION_MM)):
        lower, upper = frames[int(indices[0]) :][:2]
        cause = "echoes" if lower.echo_time != upper.echo_time else "time points or acquisitions"
        raise CVUNetError(
            f"{lower.name} and {upper.name} are duplicate slices at one position "
            f"({len(indices)} in total), so the series contains several {cause}. Export only one."
        )


def _check_gaps(frames: Sequence[Frame], has_complete_numbering: bool, is_joined: bool) -> None:
    """Raise `CVUNetError` for uneven steps that neither slabs nor slice thicknesses explain."""
    steps_mm = np.diff(_compute_depths(frames))
    typical_mm = _get_typical_step(steps_mm)
    widths_mm = np.array([max(frame.thickness_mm, frame.stated_step_mm) for frame in frames])
    is_variable = np.ptp(widths_mm) > SAME_POSITION_MM
    is_explained = widths_mm.all() and (is_variable or has_complete_numbering)
    neighbors = np.pad(steps_mm, 1)
    is_gap = steps_mm > GAP_RATIO * np.maximum(neighbors[:-2], neighbors[2:])
    if is_explained:
        max_ratio = GAP_RATIO if is_joined else 1 + SAME_GRID_TOLERANCE_VOXELS
        is_gap |= steps_mm > max_ratio * np.maximum(widths_mm[:-1], widths_mm[1:])
        numbers = np.array([frame.header.instance_number or 0 for frame in frames])
        increments = np.abs(np.diff(numbers))
        if not has_complete_numbering and np.median(increments) == 1 and not is_joined:
            is_gap |= increments > 1
    else:
        is_gap |= steps_mm > GAP_RATIO * typical_mm
    if not is_gap.any() and (is_explained or is_joined):
        return
    index = int((is_gap if is_gap.any() else np.abs(steps_mm - typical_mm)).argmax())
    interval = (
        f"between {frames[index].name} and {frames[index + 1].name}, which are "
        f"{steps_mm[index]:.3g} mm apart and not {typical_mm:.3g}"
    )
    is_short = steps_mm[index] <= GAP_RATIO * typical_mm
    if not is_gap.any() or (is_short and has_complete_numbering):
        raise CVUNetError(
            f"the slices are unevenly spaced {interval}, and SliceThickness does not account for "
            "it. Export the series as one volume."
        )
    alternative = ", or the acquisition has a gap," * has_complete_numbering
    raise CVUNetError(
        f"a slice is missing{alternative} {interval} ({is_gap.sum()} in total). Export the "
        "whole series again, or only one contiguous part."
    )


def _fit_finest_spacing(depths: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the plane coordinates and step of a grid aligned with the finest-spaced slices."""
    steps_mm = np.diff(depths)
    # Ignore a single short step, which is the junction of two slabs.
    repeated_mm = np.maximum(steps_mm[:-1], steps_mm[1:])
    is_finest = repeated_mm < repeated_mm.min() + SAME_POSITION_MM
    step_mm = float(repeated_mm[is_finest].mean())
    coordinates = (depths - depths[is_finest.argmax() + 1]) / step_mm
    return (coordinates - round(coordinates[0])).round(3), step_mm
