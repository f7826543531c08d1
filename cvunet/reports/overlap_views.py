"""3D views of a prediction's true positive, false positive and false negative voxels."""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cvunet.evaluation.overlap import Overlap

# Okabe and Ito's palette, which is distinguishable with color vision deficiency.
OUTCOME_COLORS = {
    "true positive": "#d8d8d8",
    "false positive": "#e69f00",
    "false negative": "#56b4e9",
}
# Each view's title, and the LPS directions that point right and up in it.
VIEWS = {
    "Inferior": ((1, 0, 0), (0, -1, 0)),
    "Anterior": ((1, 0, 0), (0, 0, 1)),
    "Left anterosuperior": ((0.707, 0.707, 0), (-0.354, 0.354, 0.866)),
}
MAX_PIXELS = 500


def make_overlap_figure(overlap: Overlap, title: str) -> Figure:
    """Draw three depth-shaded 3D views."""
    grid = overlap.grid
    points = np.column_stack(np.unravel_index(overlap.indices, grid.shape))
    colors = np.array([to_rgb(color) for color in OUTCOME_COLORS.values()])[overlap.outcomes]
    figure = Figure(figsize=(12, 4.8), facecolor="black", layout="constrained")
    for axes, (name, directions) in zip(figure.subplots(1, 3), VIEWS.items(), strict=True):
        if len(points):
            image = _render_view(grid.to_world_mm(points), colors, directions, grid.spacing_mm)
            axes.imshow(image, origin="lower")
        axes.set_title(name, color="white", fontsize=10)
        axes.set_axis_off()
        axes.set_anchor("N")
    figure.suptitle(title, color="white", parse_math=False)
    handles = [Patch(color=color, label=name) for name, color in OUTCOME_COLORS.items()]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=3, frameon=False, labelcolor="white"
    )
    return figure


def _render_view(
    points_mm: np.ndarray, colors: np.ndarray, directions: tuple, spacing_mm: np.ndarray
) -> np.ndarray:
    """Project each voxel as a square with a depth buffer. Nearer voxels are brighter."""
    right, up = np.array(directions)
    plane, proximity = points_mm @ np.column_stack([up, right]), points_mm @ np.cross(right, up)
    pixel_mm = max(np.ptp(plane, axis=0).max() / MAX_PIXELS, spacing_mm.min() / 3)
    square_size = int(np.ceil(1.1 * spacing_mm.max() / pixel_mm))
    order = np.argsort(proximity)
    pixels = np.rint((plane - plane.min(axis=0)) / pixel_mm).astype(int)[order]
    depth_buffer = np.full(pixels.max(axis=0) + square_size, -1)
    for shift in np.ndindex(square_size, square_size):
        np.maximum.at(depth_buffer, tuple((pixels + shift).T), np.arange(len(order)))
    brightness = 0.4 + 0.6 * (proximity - proximity.min()) / (np.ptp(proximity) or 1)
    return np.vstack([(colors * brightness[:, None])[order], np.zeros(3)])[depth_buffer]


def write_overlap_figure(path: Path, overlap: Overlap, title: str) -> None:
    """Write the figure of `make_overlap_figure` to `path`."""
    make_overlap_figure(overlap, title).savefig(path, dpi=100)
