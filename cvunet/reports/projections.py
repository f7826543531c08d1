"""Slices and projections of a canonical volume, in radiological orientation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from cvunet.core.geometry import Grid
from cvunet.io.findings import Finding

# Per projection axis: the view's name, and the anatomical directions at its left and right edges.
VIEWS = {0: ("Axial", "R", "L"), 1: ("Coronal", "R", "L"), 2: ("Sagittal", "A", "P")}
BOX_COLOR = "#ffb000"


def compute_projections(array: np.ndarray) -> tuple[list[np.ndarray], tuple[float, float]]:
    """Return the maximum intensity projection along each axis, and a display window for them."""
    planes = [array.max(axis=axis) for axis in VIEWS]
    return planes, (np.percentile(array[::4, ::4, ::4], 1), np.percentile(planes[0], 99.8))


def draw_plane(
    axes: Any, plane: np.ndarray, axis: int, grid: Grid, window: tuple, kind: str
) -> None:
    """Draw a grayscale or RGB `plane`, normal to `axis`, with its title and orientation labels."""
    name, left, right = VIEWS[axis]
    rows_mm, columns_mm = np.delete(grid.spacing_mm, axis)
    origin = "upper" if axis == 0 else "lower"
    axes.imshow(plane, "gray", origin=origin, aspect=rows_mm / columns_mm, clim=window)
    axes.set(title=f"{name} {kind}", autoscale_on=False)
    axes.set_axis_off()
    for position, side in ((0.04, left), (0.96, right)):
        axes.text(position, 0.5, side, color="#56b4e9", ha="center", transform=axes.transAxes)


def draw_box(axes: Any, axis: int, grid: Grid, finding: Finding, label: str = "") -> None:
    """Draw the box of `finding` on the plane normal to `axis`, with `label` beside it."""
    row, column = np.delete(grid.to_indices(np.array(finding.center_lps_mm)), axis)
    height, width = np.delete(finding.box_size_mm[::-1] / grid.spacing_mm, axis)
    corner = column - width / 2, row - height / 2
    axes.add_patch(Rectangle(corner, width, height, fill=False, color=BOX_COLOR))
    axes.text(column + 0.55 * width, row, label, color=BOX_COLOR, weight="bold", va="center")


def draw_numbered_boxes(axes: Any, axis: int, grid: Grid, findings: Sequence[Finding]) -> None:
    """Draw the boxes of `findings`, numbered from 1."""
    for index, finding in enumerate(findings, start=1):
        draw_box(axes, axis, grid, finding, str(index))
