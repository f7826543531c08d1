"""Subvoxel refinement of a traced graph, which moves its nodes and paths onto the vessel axes."""

import networkx as nx
import numpy as np
from scipy import ndimage

from cvunet.vessels.lumen import Lumen
from cvunet.vessels.topology import compute_arc_lengths, list_incident_edges, set_path

# The Gaussian sigma along a path that removes the staircase artifact from its length.
SMOOTHING_VOXELS = 2.6
# Thinning distorts a centerline within this many radii of a bifurcation or an endpoint.
DISTORTED_RADII = 2.0
# The distance from a hemisphere's mean extent to its center, per unit of core minus rim extent.
ROUND_TIP_FACTOR = 3.0


def center_branches(graph: nx.MultiGraph, lumen: Lumen) -> None:
    """Refine the nodes of `graph` in place, then smooth and uniformly resample each path."""
    for node, degree in list(graph.degree):
        if degree and not graph.has_edge(node, node):
            (_refine_endpoint if degree == 1 else _refine_bifurcation)(graph, node, lumen)
    for _, _, edge in graph.edges(data=True):
        edge["path"] = _smooth_path(edge["path"], lumen)


def _fit_line(path: np.ndarray, start_mm: float, span_mm: float) -> np.ndarray | None:
    """Fit a point and a direction to `span_mm` of `path`, or return None for under 3 points."""
    arc_mm = compute_arc_lengths(path)
    is_fitted = (arc_mm >= start_mm) & (arc_mm <= start_mm + span_mm)
    if is_fitted.sum() < 3:
        return None
    points, arc_mm = path[is_fitted, :3], arc_mm[is_fitted]
    direction = (arc_mm - arc_mm.mean()) @ points
    return np.array([points.mean(axis=0), direction / (np.linalg.norm(direction) or 1)])


def _refine_bifurcation(graph: nx.MultiGraph, node: int, lumen: Lumen) -> None:
    """Move `node` to the least-squares intersection of its branch axes.

    Thinning separates the branches only where their walls separate.
    """
    point = graph.nodes[node]["point"]
    if point[3] < lumen.max_spacing_mm:
        return
    margin, edges = DISTORTED_RADII * point[3], list(list_incident_edges(graph, node))
    # Regularization toward the current position determines the unconstrained directions.
    matrix, vector = 0.02 * np.eye(3), np.zeros(3)
    for _, path in edges:
        if (line := _fit_line(path, margin / 2, margin + 3 * lumen.max_spacing_mm)) is not None:
            projection = np.eye(3) - np.outer(line[1], line[1])
            matrix, vector = matrix + projection, vector + projection @ (line[0] - point[:3])
    shift = np.linalg.solve(matrix, vector)
    center = point[:3] + shift
    is_central = (
        lumen.contains_point(center) and lumen.compute_depth_mm(center[None])[0] > point[3] / 2
    )
    if np.linalg.norm(shift) > 2 * margin or not is_central:
        return
    graph.nodes[node]["point"] = refined = np.r_[center, point[3]]
    for edge, path in edges:
        arc_mm, gaps = compute_arc_lengths(path), np.linalg.norm(path[:, :3] - center, axis=1)
        start = min(np.searchsorted(arc_mm, arc_mm[gaps.argmin()] + margin / 2), len(path) - 1)
        set_path(graph, edge, np.vstack([refined, path[start:]]))


def _refine_endpoint(graph: nx.MultiGraph, node: int, lumen: Lumen) -> None:
    """Extrapolate `node` to the face of a truncated vessel, or to the center of a round tip."""
    ((edge, path),) = list_incident_edges(graph, node)
    arc_mm, voxel_mm = compute_arc_lengths(path), lumen.max_spacing_mm
    # At a truncated end the centerline may follow the rim, so arc length overstates the distance.
    distances = np.maximum(np.linalg.norm(path[:, :3] - path[0, :3], axis=1), arc_mm / 2)
    is_distorted = (distances <= DISTORTED_RADII * path[:, 3]) & (arc_mm <= arc_mm[-1] / 2)
    start = np.flatnonzero(is_distorted)[-1]
    radius = path[start, 3] + lumen.min_spacing_mm / 2
    if (line := _fit_line(path, arc_mm[start], DISTORTED_RADII * radius + 3 * voxel_mm)) is None:
        return
    outward = -line[1]
    anchor = line[0] + outward * (outward @ (path[start, :3] - line[0]))
    width, backward = 1.3 * radius + voxel_mm / 2, radius + 2 * voxel_mm
    forward = arc_mm[start] + 2 * radius + voxel_mm
    neighbors = lumen.interior.query_ball_point(anchor, np.hypot(max(forward, backward), width))
    offsets = lumen.interior.data[neighbors] - anchor
    heights = offsets @ outward
    # A linear ramp at the rear makes the result independent of the voxel planes' positions.
    weights = np.clip((heights + backward) / voxel_mm + 0.5, 0, 1)
    weights *= ((offsets**2).sum(axis=1) - heights**2 < width**2) & (heights < forward)
    if not weights.any():
        return
    # Recenter: the fitted line may be half a voxel off the axis, which would mix core and rim.
    radial = offsets - heights[:, None] * outward
    squares = ((radial - np.average(radial, 0, weights)) ** 2).sum(axis=1)
    rim_weights = np.minimum(squares / (2 * np.average(squares, weights=weights) + 1e-9), 1)
    # The extents of the core and the rim: the mean height of a voxel column is half its length.
    core, rim = (
        2 * np.average(heights, weights=part if part.any() else weights) + backward
        for part in (weights * (1 - rim_weights), weights * rim_weights)
    )
    length = (core + rim) / 2 - np.clip(ROUND_TIP_FACTOR * (core - rim), 0, 0.8 * radius)
    graph.nodes[node]["point"] = tip = np.r_[anchor + max(length, 0) * outward, path[start, 3]]
    set_path(graph, edge, np.vstack([tip, path[start + 1 :]]))


def _smooth_path(path: np.ndarray, lumen: Lumen) -> np.ndarray:
    """Resample and smooth `path`. Adding back the smoothed residual keeps bends from shrinking."""
    arc_mm, step_mm = compute_arc_lengths(path), lumen.min_spacing_mm
    samples_mm = np.linspace(0, arc_mm[-1], int(arc_mm[-1] / step_mm) + 2)
    path = np.column_stack([np.interp(samples_mm, arc_mm, column) for column in path.T])
    sigma = SMOOTHING_VOXELS * lumen.grid.spacing_mm.mean() / max(samples_mm[1], step_mm / 2)
    chord = np.linspace(path[0, :3], path[-1, :3], len(path))
    deviation = path[:, :3] - chord
    # The odd periodic extension keeps both endpoints fixed.
    periodic = np.vstack([deviation, -deviation[-2:0:-1]])
    smoothed = ndimage.gaussian_filter1d(periodic, sigma, axis=0, mode="wrap")
    residual = ndimage.gaussian_filter1d(periodic - smoothed, sigma, axis=0, mode="wrap")
    path[:, :3] = chord + (smoothed + residual)[: len(path)]
    return path
