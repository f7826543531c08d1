"""Morphometry table rows per case, per label and per branch."""

import numpy as np

from cvunet.core.geometry import Volume, find_bounding_box
from cvunet.io.tables import Row
from cvunet.morphology.masks import label_components
from cvunet.vessels.graph import Branch, VesselGraph

TOTAL_COLUMNS = (
    *("volume_mm3", "total_length_mm", "mean_radius_mm"),
    *("bifurcations", "components", "branches", "mean_tortuosity"),
)
BRANCH_COLUMNS = (
    *("branch", "label", "from_node", "to_node", "length_mm", "mean_radius_mm", "tortuosity"),
    *("narrowest_radius_mm", "neighbourhood_radius_mm", "narrowing"),
    *("narrowest_l_mm", "narrowest_p_mm", "narrowest_s_mm"),
)
DECIMALS = 4


def compute_totals(graph: VesselGraph, label_map: Volume, label: int | None = None) -> Row:
    """Compute `TOTAL_COLUMNS` for `label`, or all labels if None. Means are length-weighted."""
    mask = label_map.array != 0 if label is None else label_map.array == label
    box = find_bounding_box(mask)
    lengths, radii, tortuosities = np.zeros((3, len(graph.branches)))
    for index, branch in enumerate(graph.branches):
        weights = branch.point_lengths_mm * (label is None or branch.labels == label)
        lengths[index], radii[index] = weights.sum(), weights @ branch.radii_mm
        tortuosities[index] = branch.tortuosity or 0
    length, open_length = lengths.sum(), lengths[tortuosities > 0].sum()
    values = (
        np.count_nonzero(mask) * label_map.grid.voxel_mm3,
        length,
        radii.sum() / length if length else None,
        sum(node.is_bifurcation and label in (None, node.label) for node in graph.nodes),
        label_components(mask[box])[1] if box else 0,
        int(np.count_nonzero(lengths)),
        lengths @ tortuosities / open_length if open_length else None,
    )
    return _make_row(TOTAL_COLUMNS, values)


def make_branch_row(index: int, branch: Branch) -> Row:
    """Return `BRANCH_COLUMNS` for `branch`, with the most frequent label along it."""
    narrowing = branch.narrowing
    labels, label_indices = np.unique(branch.labels, return_inverse=True)
    values = (
        *(index, int(labels[np.bincount(label_indices).argmax()]), *branch.ends),
        *(branch.length_mm, branch.mean_radius_mm, branch.tortuosity),
        *(narrowing.radius_mm, narrowing.neighborhood_radius_mm, narrowing.fraction),
        *narrowing.point_mm,
    )
    return _make_row(BRANCH_COLUMNS, values)


def _make_row(columns: tuple[str, ...], values: tuple) -> Row:
    return {
        column: round(float(value), DECIMALS) if isinstance(value, float) else value
        for column, value in zip(columns, values, strict=True)
    }
