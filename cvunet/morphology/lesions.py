"""Aneurysms as connected components of a mask, and the volumes of interest (VOIs) around them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Box, Grid, find_bounding_box, get_box_start, is_inside, make_box
from cvunet.core.labels import LabelSet
from cvunet.morphology.masks import find_points, label_components

# The detection paper's thresholds on the fraction of an aneurysm that lies inside a VOI.
POSITIVE_FRACTION, NEGATIVE_FRACTION = 0.8, 0.2
MAX_POINTS_WITHOUT_HULL = 500


@dataclass(frozen=True, eq=False)
class Lesion:
    """One aneurysm. `points` holds the indices of its voxels on `grid`."""

    points: np.ndarray
    grid: Grid

    @cached_property
    def center(self) -> np.ndarray:
        """The center of mass, in voxel indices."""
        return self.points.mean(axis=0)

    @property
    def center_lps_mm(self) -> np.ndarray:
        return self.grid.to_world_mm(self.center)

    @property
    def volume_mm3(self) -> float:
        return len(self.points) * self.grid.voxel_mm3

    @cached_property
    def diameter_mm(self) -> float:
        """The maximum diameter. The outermost voxel centers lie about 0.25 voxels from the wall."""
        voxel_mm, points = self.grid.voxel_mm3 ** (1 / 3), self.grid.to_world_mm(self.points)
        if len(points) > MAX_POINTS_WITHOUT_HULL:
            points = points[ConvexHull(points, qhull_options="QJ").vertices]
        return float(max(pdist(points).max(initial=0) + voxel_mm / 2, voxel_mm))

    @cached_property
    def max_radius_mm(self) -> float:
        """The largest distance from the center of mass to a voxel; at least half a voxel."""
        distances = np.linalg.norm(self.grid.to_world_mm(self.points) - self.center_lps_mm, axis=1)
        return float(max(distances.max(), self.grid.voxel_mm3 ** (1 / 3) / 2))

    def contains_point(self, point_lps_mm: Sequence[float]) -> bool:
        """Return whether the voxel nearest to `point_lps_mm` belongs to this lesion."""
        index = np.rint(self.grid.to_indices(np.array(point_lps_mm)))
        return bool((self.points == index).all(axis=1).any())

    def compute_voi_fractions(self, centers: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Return the fraction of this lesion inside the VOI of `size` at each of `centers`.

        The denominator is the voxel count inside a VOI centered on the lesion, so that a lesion
        larger than a VOI still has positive VOIs.
        """

        def count_voxels(center: np.ndarray) -> int:
            return int(is_inside(self.points - (center - size // 2), size).sum())

        max_offset, counts = size / 2 + np.ptp(self.points, axis=0), np.zeros(len(centers))
        is_near = (np.abs(centers - self.center) <= max_offset).all(axis=1)
        counts[is_near] = [count_voxels(center) for center in centers[is_near]]
        return np.minimum(counts / max(count_voxels(np.rint(self.center)), 1), 1)


def find_lesion_values(labels: LabelSet, ignored_values: Collection[int] = ()) -> list[int]:
    """Return the class values with the role `lesion`, else that of the only remaining label.

    A label remains if it is neither ignored nor treated. It must have no declared role.
    """
    labels.check_roles()
    if labels.aneurysm_values:
        return labels.aneurysm_values
    excluded = {*ignored_values, *labels.treated_values}
    remaining = [label for label in labels.foreground if label.values[0] not in excluded]
    # After `check_roles`, any remaining name with "aneurysm" is a negation, like "no aneurysm".
    if len(remaining) != 1 or remaining[0].role or "aneurysm" in remaining[0].name.casefold():
        raise CVUNetError(
            f"None of the labels {labels.names[1:]} is an untreated aneurysm. Name that label "
            '"aneurysm", or add "roles": {"NAME": "lesion"} to dataset.json. '
            "cvunet_evaluate_detection also takes its value with -l."
        )
    return [remaining[0].values[0]]


def extract_lesions(mask: np.ndarray, grid: Grid) -> list[Lesion]:
    """Return one lesion per 26-connected component of `mask`."""
    if (box := find_bounding_box(mask)) is None:
        return []
    component_map, origin = label_components(mask[box])[0], get_box_start(box)
    return [
        Lesion(find_points(component_map[part] == index) + get_box_start(part) + origin, grid)
        for index, part in enumerate(ndimage.find_objects(component_map), start=1)
    ]


def sample_voi_centers(skeleton: np.ndarray, max_count: int) -> np.ndarray:
    """Subsample `skeleton` to at most `max_count` points, keeping the thickest per grid cell."""
    points = skeleton[np.argsort(-skeleton[:, 3], kind="stable"), :3].astype(int)
    centers, cell_size = points, 1.0
    while len(centers) > max_count:
        cell_size *= 1.1
        centers = points[np.unique(points // cell_size, axis=0, return_index=True)[1]]
    return centers


def make_voi_box(center: np.ndarray, size: np.ndarray) -> Box:
    return make_box(center - size // 2, center - size // 2 + size)
