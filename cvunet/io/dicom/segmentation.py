"""Reading of a binary, fractional or label map DICOM Segmentation as one mask per segment."""

from pathlib import Path

import numpy as np
import pydicom

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import SAME_GRID_TOLERANCE_VOXELS, Grid
from cvunet.io.dicom.frames import FrameAttributes, iterate_frame_attributes, read_dataset
from cvunet.io.dicom.layout import SAME_POSITION_MM
from cvunet.io.dicom.pixels import decode_pixels
from cvunet.io.dicom.privacy import Identifiers, disable_validation
from cvunet.io.segments import Segment, Segmentation


def read_segmentation(path: Path, reference_grid: Grid | None = None) -> Segmentation:
    """Read all segments onto a grid that spans the stored frames, thresholding fractions at 0.5.

    Writers omit empty frames, so the file alone may not determine the slice step. `reference_grid`,
    the grid of the segmented scan, supplies it.
    """
    try:
        with disable_validation():
            return _decode_segmentation(read_dataset(path, with_pixels=True), reference_grid)
    except CVUNetError as error:
        raise CVUNetError(f"{path} {error}") from None
    except MemoryError:
        raise
    except Exception:  # pydicom raises many types, whose messages may quote the header
        raise CVUNetError(
            f"{path} is not a complete DICOM SEG with a position for each frame. Export it again."
        ) from None


def _decode_segmentation(dataset: pydicom.Dataset, reference_grid: Grid | None) -> Segmentation:
    frames = list(iterate_frame_attributes(dataset))
    grid, frame_planes = _compute_grid(frames, (dataset.Rows, dataset.Columns), reference_grid)
    is_label_map = dataset.SegmentationType == "LABELMAP"
    background = dataset.get("PixelPaddingValue", 0) if is_label_map else None
    identifiers, segments = Identifiers.from_dataset(dataset), {}
    for item in dataset.SegmentSequence:
        if (number := item.SegmentNumber) != background:
            name = identifiers.redact(str(item.get("SegmentLabel") or ""), single_words=False)
            name = name or item.SegmentedPropertyTypeCodeSequence[0].CodeMeaning
            segments[number] = Segment(name, number)
    masks = {number: np.zeros(grid.shape, bool) for number in segments}
    threshold = dataset.get("MaximumFractionalValue", 0) / 2
    for frame, values, planes in zip(frames, decode_pixels(dataset), frame_planes, strict=True):
        if is_label_map:
            for number, mask in masks.items():
                mask[planes] |= values == number
        else:
            number = frame.get_value("SegmentIdentificationSequence", "ReferencedSegmentNumber")
            masks[number][planes] |= values > threshold
    return Segmentation(list(segments.values()), masks.values(), grid)


def _compute_grid(
    frames: list[FrameAttributes], shape: tuple[int, int], reference_grid: Grid | None
) -> tuple[Grid, list[np.ndarray]]:
    """Return the grid, and the plane indices that each frame covers."""
    pixel_steps = frames[0].get_pixel_steps_mm()
    normal = np.cross(*pixel_steps[::-1])
    normal /= np.linalg.norm(normal)
    positions = np.array([frame.get_position_mm() for frame in frames])
    depths = positions @ normal
    origin, depths = positions[depths.argmin()], depths - depths.min()
    thicknesses = np.array([frame.get_measure_mm("SliceThickness") for frame in frames])
    gaps = np.diff(np.sort(depths))
    gaps = gaps[gaps > SAME_POSITION_MM]
    step_mm = frames[0].get_measure_mm("SpacingBetweenSlices")
    is_variable = thicknesses.all() and np.ptp(thicknesses) > SAME_POSITION_MM
    # The file's slice step is confirmed if the smallest frame distance equals the stated step.
    is_step_known = len(gaps) and np.isclose(gaps.min(), step_mm or thicknesses[0], rtol=0.01)
    if reference_grid and (is_variable or not is_step_known):
        axes = reference_grid.affine[:3, :3]
        step = axes[:, np.abs(normal @ axes).argmax()]
        step, step_mm = step * np.sign(step @ normal), abs(step @ normal)
        indices = depths / step_mm
    else:
        if is_step_known:
            # Rounding in the stated step would accumulate over many frames.
            step_mm = gaps.sum() / np.rint(gaps / gaps.min()).sum()
        elif not step_mm or not _are_integers(depths / step_mm):
            step_mm = gaps.min() if len(gaps) else thicknesses[0] or 1
        indices = depths / step_mm
        last_index, extent = round(indices.max()), positions[depths.argmax()] - origin
        step = extent / last_index if last_index else normal * step_mm
    if reference_grid and is_variable:
        # The scan had a variable slice thickness, and was resampled to `reference_grid`.
        corners = reference_grid.to_world_mm(np.outer((0, 1), np.array(reference_grid.shape) - 1))
        first, last = np.sort((corners - origin) @ normal / step_mm)
        origin, radii = origin + first * step, thicknesses / step_mm / 2
        bounds = np.ceil(np.round([indices - radii - first, indices + radii - first], 2))
        bounds = bounds.clip(0, round(last - first) + 1).astype(int)
        planes = [np.arange(start, stop) for start, stop in bounds.T]
    elif _are_integers(indices):
        planes = [np.array([round(index)]) for index in indices]
    else:
        raise CVUNetError(
            f"has frames that are not multiples of {step_mm:.3g} mm apart. Check that it belongs "
            "to this scan, or export it on the scan's slices."
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([step, *pixel_steps, origin])
    return Grid((int(np.concatenate(planes).max()) + 1, *shape), affine), planes


def _are_integers(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() <= SAME_GRID_TOLERANCE_VOXELS)
