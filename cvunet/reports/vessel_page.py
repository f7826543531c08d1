"""The HTML report of one vessel mask: projections, a 3D view and morphometry tables."""

import base64
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from cvunet.core.geometry import Volume
from cvunet.evaluation.vessel_tables import Morphometry
from cvunet.io.findings import DetectionResult, Finding
from cvunet.reports import projections
from cvunet.reports.pages import create_panels, embed_figure, use_figure_style, write_page
from cvunet.vessels.graph import VesselGraph
from cvunet.vessels.surface import Surface

# With plotly.js at 4.7 MB, these limits keep the page under 10 MB.
MAX_FACES, MAX_BRANCHES = 420_000, 300
MASK_COLOR, MASK_OPACITY = np.array([1.0, 0.25, 0.2]), 0.7
QUANTIZATION_MM = 0.02


def write_vessel_page(
    path: Path,
    case: str,
    image: Volume | None,
    label_map: Volume,
    morphometry: Morphometry,
    surface: Surface,
    detection: DetectionResult | None,
    warnings: Sequence[str],
) -> None:
    """Write the report. `image` and `label_map` are in canonical orientation."""
    findings = detection.findings if detection else ()
    write_page(
        path,
        "vessels.html",
        case=case,
        warnings=warnings,
        result=detection,
        projections=_draw_projections(image, label_map, findings),
        scene=_build_scene(morphometry.graph, surface, findings) if len(surface.faces) else None,
        viewer=get_plotlyjs(),
        max_branches=MAX_BRANCHES,
        **morphometry._asdict(),
    )


def _draw_projections(image: Volume | None, label_map: Volume, findings: Sequence[Finding]) -> str:
    """Draw the projections of `image`, if any, above the same with the mask overlaid."""
    grid = label_map.grid
    masks = [np.asarray(label_map.array.any(axis=axis)) for axis in projections.VIEWS]
    planes, (low, high) = projections.compute_projections(image.array) if image else (masks, (0, 1))
    with use_figure_style():
        figure, views = create_panels(6 if image else 3, 3, (4, 4))
        for axis, (plane, mask) in enumerate(zip(planes, masks, strict=True)):
            gray = np.atleast_3d(np.clip((plane - np.float32(low)) / (high - low or 1), 0, 1))
            if image:
                projections.draw_plane(views[axis], gray[..., 0], axis, grid, (0, 1), "projection")
            overlay = 0.7 * gray + MASK_OPACITY * mask[..., None] * (MASK_COLOR - 0.7 * gray)
            projections.draw_plane(views[axis - 3], overlay, axis, grid, (0, 1), "mask")
            projections.draw_numbered_boxes(views[axis - 3], axis, grid, findings)
        return embed_figure(figure)


def _build_scene(
    graph: VesselGraph, surface: Surface, findings: Sequence[Finding]
) -> dict[str, Any]:
    """Return the data for vessels.js, with lengths quantized to `QUANTIZATION_MM`."""
    mesh = surface.simplify(MAX_FACES)
    radii = graph.find_nearest_radii(mesh.vertices_mm)
    lengths = np.rint(np.vstack([mesh.vertices_mm.T, radii]) / QUANTIZATION_MM)
    return {
        "step": QUANTIZATION_MM,
        "lengths": list(map(_encode_integers, lengths)),
        "faces": list(map(_encode_integers, mesh.faces.T)),
        "max_radius": float(np.percentile(radii, 99)),
        "findings": [[each.center_lps_mm, each.box_size_mm] for each in findings],
        "color": projections.BOX_COLOR,
    }


def _encode_integers(numbers: np.ndarray) -> str:
    """Encode integers as base64 of their deflated deltas, which compress better than the values."""
    differences = np.diff(numbers, prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(differences.tobytes(), 3)).decode()
