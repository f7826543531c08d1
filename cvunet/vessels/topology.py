"""The graph of bifurcations and endpoints of a thinned mask, without spurs from a rough wall.

A node has a `point`: x, y, z and its distance to the wall (depth). An edge has a `path` of such
points, which begins at the node `start`.
"""

from collections.abc import Iterator
from itertools import combinations

import networkx as nx
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import cKDTree

from cvunet.morphology.thinning import thin_mask
from cvunet.vessels.lumen import Lumen

# A side branch must protrude from its parent by this many voxels and this many parent radii.
MIN_PROTRUSION_VOXELS, MIN_PROTRUSION_RADII = 2.0, 0.8
# A cycle around a hole with a smaller radius than this is a segmentation artifact.
MIN_HOLE_RADIUS_VOXELS = 1.0
# The wall of a tubular vessel lies within this many radii of its axis in every direction.
MAX_WALL_RADII = 2.2
_RAY_ANGLES = np.arange(16) * np.pi / 8
_UNIT_CIRCLE = np.column_stack([np.cos(_RAY_ANGLES), np.sin(_RAY_ANGLES)])

Edge = tuple[int, int, int]


def trace_graph(lumen: Lumen) -> nx.MultiGraph:
    """Thin `lumen`, and return its graph without spurs, pinhole cycles or split crossings."""
    depths = lumen.compute_depth_mm(lumen.interior.data)
    is_centerline = thin_mask(lumen.voxels, np.rint(2 * depths / lumen.min_spacing_mm))
    points = np.column_stack([lumen.interior.data, depths])
    graph = _build_graph(lumen.voxels[is_centerline], points[is_centerline])
    _simplify_graph(graph, lumen)
    _merge_close_bifurcations(graph, lumen.min_spacing_mm)
    _simplify_graph(graph, lumen)
    return graph


def list_incident_edges(graph: nx.MultiGraph, node: int) -> Iterator[tuple[Edge, np.ndarray]]:
    """Yield each edge of `node` with its path, oriented away from `node`."""
    for _, other, key, edge in list(graph.edges(node, keys=True, data=True)):
        yield (node, other, key), edge["path"] if edge["start"] == node else edge["path"][::-1]


def set_path(graph: nx.MultiGraph, edge: Edge, path: np.ndarray) -> None:
    """Replace the path of `edge` by `path`, which begins at `edge[0]`."""
    graph.edges[edge].update(path=path, start=edge[0])


def compute_arc_lengths(path: np.ndarray) -> np.ndarray:
    """Return the cumulative length at each point of `path`, starting at 0."""
    steps = path[1:, :3] - path[:-1, :3]
    return np.concatenate([[0], np.sqrt((steps * steps).sum(axis=1)).cumsum()])


def _build_graph(voxels: np.ndarray, points: np.ndarray) -> nx.MultiGraph:
    """Return a graph with one edge per chain of centerline `voxels`.

    Adjacent junction voxels are joined by a spanning forest that prefers short and deep links.
    """
    pairs = cKDTree(voxels).query_pairs(1, p=np.inf, output_type="ndarray")
    is_junction = np.bincount(pairs.ravel(), minlength=len(voxels))[pairs].min(axis=1) > 2
    links, forest = pairs[is_junction], DisjointSet(range(len(voxels)))
    lengths = np.abs(voxels[links[:, 0]] - voxels[links[:, 1]]).sum(axis=1)
    links = links[np.lexsort([-points[links, 3].sum(axis=1), lengths])]
    spanning_links = [link for link in links.tolist() if forest.merge(*link)]
    adjacency: list[list[int]] = [[] for _ in voxels]
    for first, second in [*pairs[~is_junction].tolist(), *spanning_links]:
        adjacency[first].append(second)
        adjacency[second].append(first)
    nodes = {voxel for voxel, neighbors in enumerate(adjacency) if len(neighbors) != 2}
    graph, visited = nx.MultiGraph(), set()
    # Voxels that no traversal from a node visits form closed cycles; any of them can be the node.
    for node in [*sorted(nodes), *range(len(voxels))]:
        if node in visited:
            continue
        nodes.add(node)
        graph.add_node(node, point=points[node])
        for voxel in adjacency[node]:
            if voxel not in visited:
                path = [node, voxel]
                while path[-1] not in nodes:
                    visited.add(path[-1])
                    path.append(sum(adjacency[path[-1]]) - path[-2])
                graph.add_edge(node, path[-1], path=points[path], start=node)
        visited.add(node)
    return graph


def _simplify_graph(graph: nx.MultiGraph, lumen: Lumen) -> None:
    """Remove pinhole cycles and spurs until the edge count stops changing."""
    edge_count = None
    while edge_count != (edge_count := graph.number_of_edges()):
        _remove_pinhole_cycles(graph, lumen.max_spacing_mm)
        _prune_spurs(graph, lumen)


def _contract_node(graph: nx.MultiGraph, node: int) -> None:
    """If `node` exists and has exactly two distinct edges, replace it and them by one edge."""
    if node in graph and graph.degree(node) == 2 and not graph.has_edge(node, node):
        ((_, start, _), first), ((_, end, _), second) = list_incident_edges(graph, node)
        graph.remove_node(node)
        graph.add_edge(start, end, path=np.vstack([first[:0:-1], second]), start=start)


def _remove_pinhole_cycles(graph: nx.MultiGraph, voxel_mm: float) -> None:
    """Remove the edge of lower depth from each one- or two-edge cycle around a pinhole."""

    def is_pinhole(*paths: np.ndarray) -> bool:
        radius = np.vstack(paths)[:, 3].mean() + MIN_HOLE_RADIUS_VOXELS * voxel_mm
        return sum(compute_arc_lengths(path)[-1] for path in paths) < 2 * np.pi * radius

    for ends in {edge[:2] for edge in graph.edges if edge[2] or edge[0] == edge[1]}:
        paths = {key: edge["path"] for key, edge in graph.get_edge_data(*ends, default={}).items()}
        shallowest_first = sorted(paths, key=lambda key: paths[key][:, 3].mean())
        for cycle in combinations(shallowest_first, len(set(ends))):
            if graph.has_edge(*ends, cycle[0]) and is_pinhole(*(paths[key] for key in cycle)):
                graph.remove_edge(*ends, cycle[0])
        for node in ends:
            _contract_node(graph, node)


def _prune_spurs(graph: nx.MultiGraph, lumen: Lumen) -> None:
    """At each bifurcation, remove the spur that protrudes least from the other branches."""
    min_protrusion_mm = MIN_PROTRUSION_VOXELS * lumen.max_spacing_mm
    for node in list(graph):
        if node not in graph or graph.degree(node) < 3:
            continue
        paths, spurs = dict(list_incident_edges(graph, node)), {}
        for edge in [edge for edge in paths if graph.degree(edge[1]) == 1]:
            branch, tip = paths[edge], paths[edge][-1]
            others = np.vstack([path for other, path in paths.items() if other != edge])
            gaps = np.linalg.norm(others[:, :3] - tip[:3], axis=1) - others[:, 3]
            threshold = max(min_protrusion_mm, MIN_PROTRUSION_RADII * others[gaps.argmin(), 3])
            protrusion = gaps.min() + tip[3]
            # Never prune a long branch, even if it ends next to another branch.
            is_short = compute_arc_lengths(branch)[-1] < 4 * (threshold + branch[0, 3])
            if is_short and (protrusion < threshold or _has_open_side(branch, lumen)):
                spurs[edge[1]] = protrusion
        if spurs:
            graph.remove_node(min(spurs, key=spurs.__getitem__))
            _contract_node(graph, node)


def _has_open_side(path: np.ndarray, lumen: Lumen) -> bool:
    """Return whether a radial ray from `path` meets no wall.

    This holds for a spur into the corner of a truncated end or into the edge of a flat vessel.
    """
    index = int(0.7 * (len(path) - 1))
    tangent = path[min(index + 3, len(path) - 1), :3] - path[max(index - 3, 0), :3]
    radial = _UNIT_CIRCLE @ np.linalg.svd(tangent[None])[2][1:]
    rays = np.vstack([radial, 0.8 * radial - 0.6 * tangent / np.linalg.norm(tangent)])
    length = MAX_WALL_RADII * path[index, 3] + 1.5 * lumen.max_spacing_mm
    distances = np.linspace(0, length, int(2 * length / lumen.min_spacing_mm))[:, None, None]
    return bool(lumen.contains_point(path[index, :3] + distances * rays).all(axis=0).any())


def _merge_close_bifurcations(graph: nx.MultiGraph, voxel_mm: float) -> None:
    """Merge bifurcations that lie within each other's lumen, an artifact of thinned crossings."""
    for node in sorted(graph, key=lambda node: -graph.nodes[node]["point"][3]):
        if node not in graph or graph.degree(node) < 3:
            continue
        center = graph.nodes[node]["point"]
        for (_, other, key), path in list_incident_edges(graph, node):
            is_close = compute_arc_lengths(path)[-1] <= center[3] + voxel_mm
            if is_close and other != node and other in graph and graph.degree(other) > 2:
                graph.remove_edge(node, other, key)
                for (_, end, _), branch in list_incident_edges(graph, other):
                    if end not in (node, other):
                        graph.add_edge(node, end, path=np.vstack([center, branch[1:]]), start=node)
                graph.remove_node(other)
        _contract_node(graph, node)
