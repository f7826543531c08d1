"""The centerline graph of a vessel mask, with a radius profile per branch, in LPS millimeters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import networkx as nx
import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.morphology.masks import find_points
from cvunet.vessels.centering import center_branches
from cvunet.vessels.lumen import Lumen
from cvunet.vessels.topology import compute_arc_lengths, trace_graph

# A narrowing is compared with the median radius within this distance on both sides of it.
NEIGHBORHOOD_MM = 20.0
# A branch with less than this fraction of its bifurcation's radius begins inside a wider vessel.
MAX_SIDE_BRANCH_FRACTION = 0.7
# An arc is nearly closed if its chord is below this fraction of its largest distance from an end.
MIN_CHORD_FRACTION = 0.5


@dataclass(frozen=True)
class Node:
    """An endpoint, a bifurcation, or (with degree 0) a component without length."""

    point_mm: np.ndarray
    degree: int
    label: int

    @property
    def is_bifurcation(self) -> bool:
        return self.degree > 2


@dataclass(frozen=True)
class Narrowing:
    """The point of a branch with the smallest radius relative to its neighborhood."""

    point_mm: np.ndarray
    radius_mm: float
    neighborhood_radius_mm: float

    @property
    def fraction(self) -> float:
        """The relative reduction in diameter."""
        return 1 - self.radius_mm / self.neighborhood_radius_mm


@dataclass(frozen=True)
class Branch:
    """A centerline from node `ends[0]` to node `ends[1]`, with a radius and a label per point."""

    ends: tuple[int, int]
    points_mm: np.ndarray
    radii_mm: np.ndarray
    labels: np.ndarray

    @cached_property
    def arc_lengths_mm(self) -> np.ndarray:
        return compute_arc_lengths(self.points_mm)

    @cached_property
    def point_lengths_mm(self) -> np.ndarray:
        """The trapezoidal integration weight of each point."""
        return np.convolve(np.diff(self.arc_lengths_mm), [0.5, 0.5])

    @property
    def length_mm(self) -> float:
        return float(self.arc_lengths_mm[-1])

    @property
    def mean_radius_mm(self) -> float:
        return float(self.point_lengths_mm @ self.radii_mm / self.length_mm)

    @property
    def tortuosity(self) -> float | None:
        """Length over chord. None for a closed or nearly closed arc, where the ratio diverges."""
        distances = np.linalg.norm(self.points_mm - self.points_mm[[0, -1], None], axis=-1)
        chord = float(distances[0, -1])
        return self.length_mm / chord if chord > MIN_CHORD_FRACTION * distances.max() else None

    @property
    def narrowing(self) -> Narrowing:
        """The most severe narrowing, relative to its narrower side to exclude tapering."""
        radii = self.radii_mm
        half_window = min(round(NEIGHBORHOOD_MM / self.length_mm * len(radii)), len(radii)) // 2
        before, after = (
            ndimage.median_filter(radii, 2 * half_window + 1, mode="nearest", origin=shift)
            for shift in (half_window, -half_window)
        )
        reference = np.maximum(np.minimum(before, after), radii)
        index = np.lexsort([radii, radii / reference])[0]
        return Narrowing(self.points_mm[index], float(radii[index]), float(reference[index]))


@dataclass(frozen=True)
class VesselGraph:
    """The nodes and branches of a vessel tree. Branches are sorted by descending length."""

    nodes: list[Node]
    branches: list[Branch]

    @classmethod
    def from_label_map(cls, label_map: Volume) -> Self:
        """Build the graph of all labels. Raise `CVUNetError` if the mask is too large or thick."""
        if not label_map.array.any():
            return cls([], [])
        lumen = Lumen.from_mask(label_map.array != 0, label_map.grid)
        graph = trace_graph(lumen)
        center_branches(graph, lumen)
        voxels = find_points(label_map.array)
        voxel_tree = cKDTree(label_map.grid.to_world_mm(voxels), balanced_tree=False)

        def find_labels(points_mm: np.ndarray) -> np.ndarray:
            return label_map.array[tuple(voxels[voxel_tree.query(points_mm)[1]].T)].astype(int)

        node_indices = {node: index for index, node in enumerate(graph)}
        points_mm = np.array([graph.nodes[node]["point"][:3] for node in graph])
        degrees = [degree for _, degree in graph.degree]
        nodes = list(map(Node, points_mm, degrees, find_labels(points_mm).tolist()))
        edges = [
            (node_indices[edge["start"]], node_indices[sum(ends) - edge["start"]], edge["path"])
            for *ends, edge in graph.edges(data=True)
            if compute_arc_lengths(edge["path"])[-1] > 0
        ]
        if not edges:
            return cls(nodes, [])
        line_mm = np.vstack([path[:, :3] for *_, path in edges])
        columns = np.column_stack([*_sum_wall_faces(line_mm, graph, lumen), find_labels(line_mm)])
        parts, branches = np.split(columns, np.cumsum([len(path) for *_, path in edges])[:-1]), []
        for (start, end, path), part in zip(edges, parts, strict=True):
            radii = _estimate_radii(path, part[:, :2], [degrees[start], degrees[end]], lumen)
            branches.append(Branch((start, end), path[:, :3], radii, part[:, 2].astype(int)))
        return cls(nodes, sorted(branches, key=lambda branch: -branch.length_mm))

    def find_nearest_radii(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the radius at the centerline point nearest to each of `points_mm`, or 0."""
        if not self.branches:
            return np.zeros(len(points_mm))
        line_mm = np.vstack([branch.points_mm for branch in self.branches])
        radii = np.concatenate([branch.radii_mm for branch in self.branches])
        return radii[cKDTree(line_mm).query(points_mm, workers=-1)[1]]


def count_bifurcations(label_map: Volume) -> int | None:
    """Return the bifurcation count of `label_map`, or None if the mask is too large or thick."""
    if not label_map.array.any():
        return 0
    try:
        lumen = Lumen.from_mask(label_map.array != 0, label_map.grid)
    except CVUNetError:
        return None
    return sum(degree > 2 for _, degree in trace_graph(lumen).degree)


def _sum_wall_faces(line_mm: np.ndarray, graph: nx.MultiGraph, lumen: Lumen) -> list[np.ndarray]:
    """Sum area, and area × distance, over the wall faces nearest to each point of `line_mm`.

    Faces lie on both sides of the true wall, so their mean distance is unbiased on any grid.
    """
    isolated = [graph.nodes[node]["point"][:3] for node in nx.isolates(graph)]
    distances, nearest = cKDTree(np.vstack([line_mm, *isolated])).query(lumen.wall.data, workers=-1)
    weights = lumen.wall_areas_mm2, distances * lumen.wall_areas_mm2
    return [np.bincount(nearest, weight, len(line_mm))[: len(line_mm)] for weight in weights]


def _estimate_radii(
    path: np.ndarray, wall_sums: np.ndarray, degrees: list[int], lumen: Lumen
) -> np.ndarray:
    """Return the mean wall distance at each point of `path`, whose end nodes have `degrees`.

    Where the nearest wall is an end cap or belongs to a wider vessel, the radius is interpolated.
    """
    arc_mm, depths = compute_arc_lengths(path), path[:, 3]
    median_depth, is_valid = np.median(depths), np.ones(len(path), bool)
    ends = zip(degrees, (arc_mm, arc_mm[-1] - arc_mm), depths[[0, -1]], strict=True)
    for degree, distances, depth in ends:
        if degree == 1:
            is_valid &= distances > depth
        elif median_depth < MAX_SIDE_BRANCH_FRACTION * depth:
            is_valid &= distances > depth + 1.5 * lumen.max_spacing_mm
    if not wall_sums[is_valid, 0].any():
        return np.full(len(path), median_depth)
    sigma = lumen.max_spacing_mm / max(arc_mm[1], lumen.min_spacing_mm / 2)
    areas, moments = ndimage.gaussian_filter1d(wall_sums * is_valid[:, None], sigma, axis=0).T
    is_valid &= areas > 0.2 * areas.max()
    is_valid[areas.argmax()] = True
    return np.interp(arc_mm, arc_mm[is_valid], moments[is_valid] / areas[is_valid])
