"""Slice ordering, slabs and variable slice spacing."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from dicom_files import (
    STUDY,
    VOLUME,
    assert_reads_as,
    edit_dicom,
    write_classic_series,
    write_enhanced_file,
    write_numbered_series,
)
from helpers import AXIS_ORDERS, reorient_volume
from hypothesis import given, settings
from hypothesis import strategies as st

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.io.images import read_scan, write_volume


@settings(max_examples=12)
@given(order=st.sampled_from(AXIS_ORDERS), is_enhanced=st.booleans())
def test_read_scan_is_invariant_to_slice_direction(tmp_path_factory, order, is_enhanced):
    directory, stored = tmp_path_factory.mktemp("series"), reorient_volume(VOLUME, *order)
    write_enhanced_file(directory / "IM1", stored) if is_enhanced else write_classic_series(
        directory, stored
    )
    assert_reads_as(directory)


def test_read_scan_preserves_gantry_tilt_shear():
    affine = Grid.from_spacing(VOLUME.grid.shape, (1, 0.5, 0.5)).affine
    affine[1, 0] = 0.3
    tilted = Volume(VOLUME.array, Grid(VOLUME.grid.shape, affine))
    write_classic_series(STUDY, tilted)
    assert_reads_as(STUDY, tilted)
    write_volume(Path("mask.nii"), Volume(tilted.array.astype(np.int16), tilted.grid))
    assert_reads_as(Path("mask.nii"), tilted)
    assert nib.load("mask.nii").header["qform_code"] == 0


@pytest.mark.parametrize("layout", ["ascending", "descending", "acquisitions", "series"])
def test_overlapping_slabs_are_joined_at_overlap_midpoint(layout):
    for index, planes in enumerate([range(8), range(4, 12)]):
        slab = Volume(VOLUME.array.copy(), VOLUME.grid)
        slab.array[[6, 7] if index == 0 else [4, 5]] = 0
        options = {
            "acquisitions": {"AcquisitionNumber": index},
            "series": {"number": 5 + index},
        }.get(layout, {"first_number": 1 + 8 * index})
        planes = planes[::-1] if layout == "descending" else planes
        write_numbered_series(STUDY / str(index), slab, planes, **options)
    assert not assert_reads_as(STUDY, series="5,6" if layout == "series" else None).warnings


def write_ramp(depths_mm, thicknesses_mm):
    """Write slices whose value is 100 times their depth."""
    ramp = np.broadcast_to(
        np.rint(100 * np.array(depths_mm))[:, None, None], (len(depths_mm), 4, 4)
    )
    paths = write_numbered_series(STUDY, Volume(ramp, Grid.from_spacing(ramp.shape, (1, 0.5, 0.5))))
    for path, depth_mm, thickness_mm in zip(paths, depths_mm, thicknesses_mm, strict=True):
        edit_dicom(
            path, ImagePositionPatient=[0, 0, round(depth_mm, 4)], SliceThickness=thickness_mm
        )
    return paths


def assert_reads_as_ramp(step_mm, depths_mm):
    scan = read_scan([STUDY])
    plane_depths_mm = scan.grid.affine[2, 3] + step_mm * np.arange(scan.grid.shape[0])
    assert scan.grid.spacing_mm[0] == pytest.approx(step_mm)
    extent_mm = min(depths_mm), max(depths_mm)
    np.testing.assert_allclose(plane_depths_mm[[0, -1]], extent_mm, atol=0.501 * step_mm)
    expected = 100 * plane_depths_mm.clip(*extent_mm)
    np.testing.assert_allclose(scan.channels[0][:, 0, 0], expected, atol=0.7)
    assert "resampled" in scan.warnings[0]


@pytest.mark.parametrize("sections_mm", [(0.5, 0.875), (2.5, 0.6), (1, 0.5, 2)])
def test_variable_slice_thickness_is_resampled_to_finest_spacing(sections_mm):
    thicknesses_mm = np.repeat(sections_mm, 5)
    depths_mm = (np.cumsum(thicknesses_mm) - thicknesses_mm / 2).tolist()
    paths = write_ramp(depths_mm, thicknesses_mm.tolist())
    assert_reads_as_ramp(min(sections_mm), depths_mm)
    for path in paths[1:-1]:
        path.rename("removed")
        with pytest.raises(CVUNetError, match="missing"):
            read_scan([STUDY])
        Path("removed").rename(path)


@pytest.mark.parametrize("start_mm", [5.5, 5.4, 4.65])
def test_slabs_with_fractional_offset_are_resampled(start_mm):
    depths_mm = [*range(8), *(start_mm + np.arange(8)).tolist()]
    write_ramp(depths_mm, [1] * 16)
    assert_reads_as_ramp(1, depths_mm)


def test_slabs_with_gap_are_rejected():
    write_ramp([*range(6), *range(10, 16)], [1] * 12)
    with pytest.raises(
        CVUNetError, match="acquisition has a gap, between instance 6 and instance 7"
    ):
        read_scan([STUDY])


def test_slab_without_every_second_slice_is_rejected():
    for index, path in enumerate(write_ramp(range(16), [1] * 16)):
        path.unlink() if index in (9, 11, 13, 15) else edit_dicom(
            path, AcquisitionNumber=index // 8
        )
    with pytest.raises(CVUNetError, match="missing between instance 9 and instance 11"):
        read_scan([STUDY])
