"""Voxel grids, volumes and boxes. The only module that converts zyx/xyz and RAS/LPS.

Arrays are indexed slowest axis first. An affine maps such an index to LPS millimeters. In the
canonical orientation the three axes point superior, posterior and left.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

import numpy as np

from cvunet.core.errors import CVUNetError

Box = tuple[slice, ...]
Shape = tuple[int, ...]
Integers = Sequence[int] | np.ndarray

LEFT_RIGHT_AXIS = 2
# Exceeds the rounding error of float32 headers on a 1024-voxel axis, but not half a voxel.
SAME_GRID_TOLERANCE_VOXELS = 0.25
ROUNDING_VOXELS = 1e-3

_FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_REVERSE_AXES = np.eye(4)[:, [2, 1, 0, 3]]
# A slight skew breaks the tie of a grid at exactly 45°, identically for every storage order.
_CANONICAL_AXES = _REVERSE_AXES[:3, :3] + 1e-4 * np.array([[1, 2, 0], [-3, 0, 5], [0, -7, -11]])


@dataclass(frozen=True, eq=False)
class Grid:
    """An array shape and its affine.

    `to_alternate` maps world positions to a second space that the header also describes.
    """

    shape: Shape
    affine: np.ndarray
    to_alternate: np.ndarray | None = None

    @classmethod
    def from_spacing(cls, shape: Sequence[int], spacing_mm: Sequence[float]) -> "Grid":
        """Return a canonical grid with its first voxel at the origin."""
        return cls(tuple(shape), _REVERSE_AXES @ np.diag([*spacing_mm, 1.0]))

    @classmethod
    def from_nifti(cls, size_xyz: Sequence[int], ras_affine: np.ndarray) -> "Grid":
        return cls(tuple(size_xyz)[::-1], _FLIP_RAS_LPS @ ras_affine @ _REVERSE_AXES)

    @classmethod
    def from_itk(
        cls,
        size_xyz: Sequence[int],
        spacing_xyz: Sequence[float],
        origin: Sequence[float],
        direction: Sequence[float],
    ) -> "Grid":
        affine = np.eye(4)
        affine[:3, :3] = np.reshape(direction, (3, 3)) * np.asarray(spacing_xyz)
        affine[:3, 3] = origin
        return cls(tuple(size_xyz)[::-1], affine @ _REVERSE_AXES)

    def add_alternate_space(self, alternate: "Grid") -> "Grid":
        """Return this grid with `alternate` as its transform to a second space, such as MNI."""
        return replace(self, to_alternate=alternate.affine @ np.linalg.inv(self.affine))

    def list_placements(self) -> list["Grid"]:
        """Return this grid, followed by the same voxels in the alternate space if there is one."""
        if self.to_alternate is None:
            return [self]
        return [self, Grid(self.shape, self.to_alternate @ self.affine)]

    def to_nifti_affine(self) -> np.ndarray:
        return _FLIP_RAS_LPS @ self.affine @ _REVERSE_AXES

    def to_itk_geometry(self) -> tuple[list[float], list[float], list[float]]:
        """Return the spacing, origin and direction in SimpleITK's convention."""
        spacing = self.spacing_mm[::-1]
        direction = self.affine[:3, 2::-1] / spacing
        return spacing.tolist(), self.affine[:3, 3].tolist(), direction.ravel().tolist()

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def extent_mm(self) -> np.ndarray:
        return self.spacing_mm * self.shape

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    @property
    def is_sheared(self) -> bool:
        """Return True if assuming orthogonal axes would displace a corner beyond the tolerance."""
        axes = self.affine[:3, :3] / self.spacing_mm
        drift_mm = np.abs(axes.T @ axes - np.eye(3)).max() * self.extent_mm.max()
        return bool(drift_mm > SAME_GRID_TOLERANCE_VOXELS * self.spacing_mm.min())

    def to_world_mm(self, indices: np.ndarray) -> np.ndarray:
        """Convert voxel `indices` to LPS positions."""
        return indices @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_indices(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert the LPS positions `points_mm` to fractional voxel indices."""
        to_index = np.linalg.inv(self.affine)
        return points_mm @ to_index[:3, :3].T + to_index[:3, 3]

    def map_indices_from(self, other: "Grid", indices: np.ndarray) -> np.ndarray:
        """Convert `indices` on the grid `other` to fractional indices on this grid."""
        return self.to_indices(other.to_world_mm(indices))

    def contains_point(self, point_mm: np.ndarray, margin_voxels: float = 0.0) -> bool:
        """Return True if `point_mm` is in the field of view, extended by `margin_voxels`."""
        center_offset = np.abs(self.to_indices(point_mm) - (np.array(self.shape) - 1) / 2)
        return bool((center_offset <= np.array(self.shape) / 2 + margin_voxels).all())

    def map_axis_coordinates(self, axis: int, other: "Grid") -> np.ndarray:
        """Return the indices along `axis` of the planes of `other`, whose axes are parallel."""
        planes = np.outer(np.arange(other.shape[axis]), np.eye(3)[axis])
        return self.map_indices_from(other, planes)[:, axis].round(6)

    def crop(self, box: Box) -> "Grid":
        return self._derive_grid(get_box_shape(box), np.ones(3), get_box_start(box))

    def resize(self, shape: Sequence[int]) -> "Grid":
        """Return a grid of `shape` with the same field of view."""
        step = np.divide(self.shape, shape)
        return self._derive_grid(shape, step, (step - 1) / 2)

    def to_block_grid(self, block: np.ndarray) -> "Grid":
        """Return a grid with one voxel at the center of each `block` of voxels."""
        return self._derive_grid(ceil_divide(np.array(self.shape), block), block, (block - 1) / 2)

    def subsample_grid(self, step: np.ndarray) -> "Grid":
        """Return the grid of every `step`-th voxel, starting with the first."""
        return self._derive_grid(ceil_divide(np.array(self.shape), step), step, np.zeros(3))

    def find_covering_box(self, other: "Grid") -> Box:
        """Return the box of this grid's voxels that overlap the field of view of `other`."""
        corners = self.map_indices_from(other, _list_corners(other.shape, margin=0.5)) + 0.5
        start = np.floor(corners.min(axis=0) + ROUNDING_VOXELS)
        stop = np.ceil(corners.max(axis=0) - ROUNDING_VOXELS)
        return clip_box(make_box(start, stop), self.shape)

    def _derive_grid(self, shape: Integers, step: np.ndarray, start: np.ndarray) -> "Grid":
        """Return a grid of `shape` whose voxel `i` is at this grid's index `start + step * i`."""
        to_parent = np.diag([*step, 1.0])
        to_parent[:3, 3] = start
        return Grid(tuple(int(side) for side in shape), self.affine @ to_parent, self.to_alternate)


@dataclass(frozen=True, eq=False)
class Volume:
    """An array whose last three axes lie on `grid`."""

    array: np.ndarray
    grid: Grid

    def crop(self, box: Box) -> "Volume":
        return Volume(self.array[make_spatial_index(box)], self.grid.crop(box))

    def to_canonical(self) -> "Volume":
        """Return a view whose axes are permuted and flipped to the canonical orientation."""
        return self._reorient_axes(_CANONICAL_AXES)

    def align_to(self, grid: Grid, name: str = "The volume", other: str = "the grid") -> "Volume":
        """Return a view of this volume in `grid`'s axis order.

        Raise `CVUNetError` if the voxel positions differ; its message calls this volume `name` and
        the grid `other`. Editors copy only one of a NIfTI scan's two transforms to a label map, so
        either may match.
        """
        for source, target in product(self.grid.list_placements(), grid.list_placements()):
            reoriented = Volume(self.array, source)._reorient_axes(target.affine[:3, :3])
            if not (mismatch := _describe_mismatch(reoriented.grid, target, other)):
                return Volume(reoriented.array, grid)
        remedy = "Check that both are of the same scan, or resample one onto the other."
        raise CVUNetError(f"{name} {mismatch}. {remedy}")

    def find_box_on_grid(self, grid: Grid, name: str, other: str) -> tuple["Volume", Box]:
        """Return this volume in `grid`'s axis order, and the box that it covers on `grid`.

        The box may extend past `grid`. Raises `CVUNetError` if the voxel centers do not coincide.
        """
        reoriented = self._reorient_axes(grid.affine[:3, :3])
        start = np.rint(grid.map_indices_from(reoriented.grid, np.zeros(3)))
        box = make_box(start, start + reoriented.grid.shape)
        return reoriented.align_to(grid.crop(box), name, other), box

    def _reorient_axes(self, axes: np.ndarray) -> "Volume":
        """Return a view, permuted and flipped so that its axes best match the columns of `axes`."""
        directions = self.grid.affine[:3, :3] / self.grid.spacing_mm
        cosines = directions.T @ (axes / np.linalg.norm(axes, axis=0))
        order = max(permutations(range(3)), key=lambda rows: abs(cosines[rows, range(3)]).sum())
        flipped = cosines[order, range(3)] < 0
        shape = np.array(self.grid.shape)[list(order)]
        permuted = Grid(tuple(shape), self.grid.affine[:, [*order, 3]], self.grid.to_alternate)
        step, start = np.where(flipped, -1, 1), np.where(flipped, shape - 1, 0)
        grid = permuted._derive_grid(shape, step, start)
        array = np.moveaxis(self.array, [axis - 3 for axis in order], [-3, -2, -1])
        return Volume(np.flip(array, tuple(np.flatnonzero(flipped) - 3)), grid)


def _describe_mismatch(grid: Grid, expected: Grid, other: str) -> str | None:
    """Describe how `grid` differs from `expected` (named `other`), or return None if equal."""
    if grid.shape != expected.shape:
        return f"has size {grid.shape[::-1]}, but {other} has size {expected.shape[::-1]}"
    corners = _list_corners(expected.shape)
    offset = np.abs(expected.map_indices_from(grid, corners) - corners).max()
    cause = "their origin, spacing or direction differ"
    is_offset = offset > SAME_GRID_TOLERANCE_VOXELS
    return f"is offset from {other} by up to {offset:.2f} voxels: {cause}" if is_offset else None


def _list_corners(shape: Shape, margin: float = 0.0) -> np.ndarray:
    return np.array(list(product(*[(-margin, side - 1 + margin) for side in shape])))


def make_box(start: Integers, stop: Integers) -> Box:
    return tuple(slice(int(low), int(high)) for low, high in zip(start, stop, strict=True))


def make_spatial_index(box: Box) -> Any:
    """Return an index that applies `box` to the last three axes of an array."""
    return (..., *box)


def make_full_box(shape: Shape) -> Box:
    return tuple(slice(0, side) for side in shape)


def get_box_start(box: Box) -> np.ndarray:
    return np.array([side.start for side in box])


def get_box_stop(box: Box) -> np.ndarray:
    return np.array([side.stop for side in box])


def get_box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def clip_box(box: Box, shape: Integers) -> Box:
    return tuple(
        slice(min(max(side.start, 0), int(size)), min(max(side.stop, 0), int(size)))
        for side, size in zip(box, shape, strict=True)
    )


def shift_box(box: Box, offset: np.ndarray) -> Box:
    return make_box(get_box_start(box) + offset, get_box_stop(box) + offset)


def grow_box(box: Box, margin: int | np.ndarray, shape: Integers) -> Box:
    """Extend `box` by `margin` on every side, and clip it to `shape`."""
    return clip_box(make_box(get_box_start(box) - margin, get_box_stop(box) + margin), shape)


def align_box(box: Box, step: np.ndarray) -> Box:
    """Extend `box` outward to multiples of `step`."""
    return make_box(get_box_start(box) // step * step, round_up(get_box_stop(box), step))


def flip_box(box: Box, axes: Sequence[int], shape: Sequence[int]) -> Box:
    """Return the position of `box` after an array of `shape` is flipped along `axes`."""
    return tuple(
        slice(shape[axis] - side.stop, shape[axis] - side.start) if axis in axes else side
        for axis, side in enumerate(box)
    )


def find_bounding_box(mask: np.ndarray) -> Box | None:
    """Return the smallest box around the nonzero voxels of `mask`, or None if there are none."""
    planes = np.flatnonzero(mask.any(axis=(1, 2)))
    if not planes.size:
        return None
    projection = np.asarray(mask[planes[0] : planes[-1] + 1].any(axis=0))
    rows, columns = np.flatnonzero(projection.any(axis=1)), np.flatnonzero(projection.any(axis=0))
    return tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in (planes, rows, columns))


def crop_with_padding(array: np.ndarray, box: Box, dtype: type | None = None) -> np.ndarray:
    """Copy `box` from the last three axes of `array`, padding with zeros outside it."""
    inside = clip_box(box, array.shape[-3:])
    patch = np.zeros(array.shape[:-3] + get_box_shape(box), dtype or array.dtype)
    if min(get_box_shape(inside)) > 0:
        target = shift_box(inside, -get_box_start(box))
        patch[make_spatial_index(target)] = array[make_spatial_index(inside)]
    return patch


def find_slice_axis(spacing_mm: np.ndarray) -> int:
    """Return the through-plane axis: the coarsest one, or the axial one for isotropic voxels."""
    return int(np.argmax(spacing_mm > 0.98 * spacing_mm.max()))


def round_up(size: Integers, multiple: Integers) -> np.ndarray:
    """Round each element of `size` up to a multiple of `multiple`."""
    return ceil_divide(np.asarray(size), multiple) * multiple


def ceil_divide(dividend: Any, divisor: Any) -> Any:
    """Divide integers or integer arrays, rounding up."""
    return -(-dividend // divisor)


def is_inside(indices: np.ndarray, shape: Integers) -> np.ndarray:
    """Return for each row of `indices` whether it lies in an array of `shape`."""
    return ((indices >= 0) & (indices < shape)).all(axis=-1)
