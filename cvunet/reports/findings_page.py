"""The HTML report of one case's findings, with their boxes on slices and projections."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cvunet.core.geometry import Volume, grow_box, make_box
from cvunet.io.findings import DetectionResult, Finding
from cvunet.reports import projections
from cvunet.reports.pages import create_panels, embed_figure, use_figure_style, write_page

CLOSE_UP_MM, SLAB_MM = 36.0, 12.0
MAX_CLOSE_UPS = 20


def write_findings_page(
    path: Path, case: str, image: Volume, result: DetectionResult, warnings: Sequence[str]
) -> None:
    """Write the report. `image` is the searched region of the scan, in canonical orientation."""
    image = Volume(image.array.astype(np.float32), image.grid)
    planes, window = projections.compute_projections(image.array)
    findings = result.findings
    with use_figure_style():
        figure, views = create_panels(3, 3, (4, 4.8))
        for axis, axes in enumerate(views):
            projections.draw_plane(axes, planes[axis], axis, image.grid, window, "projection")
            projections.draw_numbered_boxes(axes, axis, image.grid, findings)
        overview = embed_figure(figure)
        close_ups = [_draw_close_up(image, each, window) for each in findings[:MAX_CLOSE_UPS]]
    figures = {"overview": overview, "close_ups": close_ups}
    write_page(path, "findings.html", case=case, result=result, warnings=warnings, **figures)


def _draw_close_up(image: Volume, finding: Finding, window: tuple[float, float]) -> str:
    """Draw three slices and three slab projections through `finding`, and return a data URL."""
    grid = image.grid
    center = np.rint(grid.to_indices(np.array(finding.center_lps_mm))).astype(int)
    center = np.clip(center, 0, np.array(grid.shape) - 1)
    radius = np.ceil(CLOSE_UP_MM / 2 / grid.spacing_mm)
    box = grow_box(make_box(center, center + 1), radius, grid.shape)
    crop = image.crop(box)
    figure, views = create_panels(6, 6, (2, 2.2))
    for axis in projections.VIEWS:
        planes, middle = np.moveaxis(crop.array, axis, 0), center[axis] - box[axis].start
        half_slab = round(SLAB_MM / 2 / grid.spacing_mm[axis])
        slab = planes[max(middle - half_slab, 0) : middle + half_slab + 1].max(axis=0)
        panels = {"slice": planes[middle], f"{SLAB_MM:g} mm slab": slab}
        for axes, (title, plane) in zip(views[axis::3], panels.items(), strict=True):
            projections.draw_plane(axes, plane, axis, crop.grid, window, title)
            projections.draw_box(axes, axis, crop.grid, finding)
    return embed_figure(figure)
