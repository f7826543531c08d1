"""Writers for the vessel graph (GraphML) and the surface mesh (PLY)."""

from collections.abc import Sequence
from pathlib import Path

import networkx as nx
import numpy as np

from cvunet.core.storage import FORMAT_VERSION, write_atomically, write_bytes
from cvunet.io.tables import Row
from cvunet.vessels.graph import VesselGraph
from cvunet.vessels.surface import Surface

# 3D Slicer reads the coordinate system from this comment.
_PLY_HEADER = """ply
format binary_little_endian 1.0
comment SPACE=LPS
element vertex {vertex_count}
property float x
property float y
property float z
element face {face_count}
property list uchar int vertex_indices
end_header
"""


def write_graph(path: Path, vessels: VesselGraph, rows: Sequence[Row]) -> None:
    """Write `vessels` as GraphML, with `rows` as the attributes of its branches.

    GraphML has no list type, so the points and radii of a branch are space-separated numbers.
    """

    def format_array(values: np.ndarray) -> str:
        return " ".join(map(str, values.round(3).ravel().tolist()))

    graph = nx.MultiGraph(format_version=FORMAT_VERSION, space="LPS", unit="mm")
    for index, node in enumerate(vessels.nodes):
        x, y, z = node.point_mm.round(3).tolist()
        graph.add_node(index, x=x, y=y, z=z, label=node.label)
    for branch, row in zip(vessels.branches, rows, strict=True):
        fields = {name: value for name, value in row.items() if value is not None}
        points, radii = format_array(branch.points_mm), format_array(branch.radii_mm)
        graph.add_edge(*branch.ends, key=row["branch"], **fields, points_mm=points, radii_mm=radii)
    with write_atomically(path) as temporary_path:
        nx.write_graphml(graph, temporary_path, named_key_ids=True)


def write_surface(path: Path, surface: Surface) -> None:
    """Write `surface` as binary PLY in LPS millimeters."""
    faces = np.empty(len(surface.faces), [("count", "u1"), ("indices", "<i4", 3)])
    faces["count"], faces["indices"] = 3, surface.faces
    header = _PLY_HEADER.format(vertex_count=len(surface.vertices_mm), face_count=len(faces))
    vertices = surface.vertices_mm.astype("<f4")
    write_bytes(path, header.encode() + vertices.tobytes() + faces.tobytes())
