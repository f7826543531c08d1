import numpy as np
import pytest
from helpers import AXIS_ORDERS, make_oblique_grid, reorient_volume
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume, crop_with_padding, find_bounding_box, make_box

angles = st.tuples(*[st.floats(-180, 180)] * 3)


def make_index_volume(grid):
    return Volume(np.arange(np.prod(grid.shape)).reshape(grid.shape), grid)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (12, -7, 20), (0, 0, 45), (45, 0, 0)])
def test_to_canonical_is_invariant_to_axis_order(degrees):
    volume = make_index_volume(make_oblique_grid((3, 4, 5), degrees=degrees))
    expected = volume.to_canonical()
    for order in AXIS_ORDERS:
        canonical = reorient_volume(volume, *order).to_canonical()
        np.testing.assert_array_equal(canonical.array, expected.array)
        np.testing.assert_allclose(canonical.grid.affine, expected.grid.affine, atol=1e-9)


@given(angles, st.sampled_from(AXIS_ORDERS))
def test_reorientation_preserves_world_position_and_is_invertible(degrees, order):
    stored = reorient_volume(
        make_index_volume(make_oblique_grid((3, 4, 5), degrees=degrees)), *order
    )
    canonical = stored.to_canonical()
    volumes = stored, canonical
    positions = [volume.grid.to_world_mm(np.argwhere(volume.array == 17)) for volume in volumes]
    np.testing.assert_allclose(*positions, atol=1e-9)
    np.testing.assert_array_equal(canonical.align_to(stored.grid).array, stored.array)


def test_canonical_axes_point_superior_posterior_left():
    ras = Volume(np.zeros((2, 3, 4)), Grid.from_nifti((4, 3, 2), np.eye(4)))
    np.testing.assert_array_equal(ras.to_canonical().grid.affine[:3, :3], np.eye(3)[::-1])


@pytest.mark.parametrize(
    ("shift_mm", "stretch", "is_accepted"),
    [(0.003, 1.00001, True), (0.2, 1, False), (0, 1.01, False)],
)
def test_align_to_accepts_rounding_error_and_rejects_offset(shift_mm, stretch, is_accepted):
    grid = Grid.from_spacing((4, 4, 200), (0.4, 0.4, 0.4))
    affine = grid.affine * [1, 1, stretch, 1]
    affine[0, 3] += shift_mm
    moved = make_index_volume(Grid(grid.shape, affine))
    if is_accepted:
        assert moved.align_to(grid).grid is grid
    else:
        with pytest.raises(CVUNetError, match="offset"):
            moved.align_to(grid)


def test_resize_preserves_field_of_view():
    grid = make_oblique_grid((6, 8, 10))
    resized = grid.resize((9, 3, 10))
    np.testing.assert_allclose(resized.extent_mm, grid.extent_mm)
    corner = np.full(3, -0.5)
    np.testing.assert_allclose(grid.to_world_mm(corner), resized.to_world_mm(corner))


@given(st.tuples(*[st.integers(-9, 9)] * 3))
def test_crop_with_padding_pads_with_zeros(start):
    array, start = np.arange(1, 61).reshape(3, 4, 5), np.array(start)
    expected = np.pad(array, 15)[make_box(start + 15, start + 19)]
    np.testing.assert_array_equal(crop_with_padding(array, make_box(start, start + 4)), expected)


def test_find_bounding_box_encloses_nonzero_voxels():
    mask = np.zeros((5, 6, 7), bool)
    assert find_bounding_box(mask) is None
    mask[1, 4, 2] = mask[3, 2, 2] = True
    assert find_bounding_box(mask) == make_box((1, 2, 2), (4, 5, 3))


def test_find_covering_box_of_single_voxel_grid_is_full_box():
    grid = Grid.from_spacing((3, 1024, 2000), (0.8, 0.264, 0.264))
    assert grid.crop(grid.find_covering_box(grid.resize((1, 1, 1)))).shape == grid.shape
