"""Selection between a NIfTI header's qform and sform."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from cvunet.core.errors import CVUNetError
from cvunet.io.images import (
    read_grid,
    read_header_warnings,
    read_label_map,
    read_scan,
    read_volume,
    write_volume,
)

SCANNER_AFFINE = np.array([[0.5, 0, 0, -10], [0, 0.5, 0, 4], [0, 0, 0.8, 7], [0, 0, 0, 1]])
SHIFT, SCALE = np.eye(4) + 20 * np.eye(4, k=3), np.diag([1.15, 1.15, 1.15, 1])


def save_with_transforms(path, array, sform, qform_code, sform_code, qform=SCANNER_AFFINE):
    image = nib.Nifti1Image(array.T, None)
    image.set_qform(qform, qform_code)
    image.set_sform(sform, sform_code)
    image.to_filename(path)
    return path


@pytest.mark.parametrize(("registration", "code"), [(SHIFT, "aligned"), (SHIFT @ SCALE, "mni")])
def test_scanner_qform_takes_precedence_over_registered_sform(tmp_path, volume, registration, code):
    sform = registration @ SCANNER_AFFINE
    path = save_with_transforms(tmp_path / "scan.nii", volume.array, sform, "scanner", code)
    scan = read_scan([path])
    np.testing.assert_allclose(scan.stored_grid.to_nifti_affine(), SCANNER_AFFINE, atol=1e-5)
    np.testing.assert_allclose(scan.stored_grid.affine[:3, 3], sitk.ReadImage(path).GetOrigin())
    assert code in scan.warnings[0]
    # nibabel copies the sform to a label, and ITK the qform.
    for affine in (sform, SCANNER_AFFINE):
        nib.Nifti1Image(volume.array.T, affine).to_filename(tmp_path / "label.nii")
        label = read_label_map(tmp_path / "label.nii")
        np.testing.assert_array_equal(label.align_to(scan.grid).array, scan.channels[0])
        np.testing.assert_array_equal(read_volume(path).align_to(label.grid).array, label.array)
    nib.Nifti1Image(volume.array.T, SHIFT @ sform).to_filename(tmp_path / "label.nii")
    with pytest.raises(CVUNetError, match="offset"):
        read_label_map(tmp_path / "label.nii").align_to(scan.grid)


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (SHIFT, (1, 1)),
        (SCALE, (2, 2)),
        (SCALE, (0, 4)),
        (np.diag([-1, 1, 1, 1]), (1, 2)),
        (np.diag([-1, -1, 1, 1]), (1, 2)),
        (np.diag([2, 2, 2, 1]), (1, 2)),
    ],
)
def test_conflicting_qform_and_sform_are_rejected(tmp_path, volume, change, codes):
    path = save_with_transforms(tmp_path / "a.nii", volume.array, change @ SCANNER_AFFINE, *codes)
    with pytest.raises(CVUNetError, match="and an sform that conflict"):
        read_grid(path)


def test_sheared_sform_does_not_conflict_with_its_qform(tmp_path, volume):
    sform = SCANNER_AFFINE.copy()
    sform[1, 2] = 0.3
    grid = read_grid(save_with_transforms(tmp_path / "a.nii", volume.array, sform, 1, 1))
    np.testing.assert_allclose(grid.to_nifti_affine(), sform, atol=1e-6)


@pytest.mark.parametrize("sform_code", [0, 1])
def test_zero_pixdim_requires_sform(tmp_path, volume, sform_code):
    path = save_with_transforms(tmp_path / "a.nii", volume.array, SCANNER_AFFINE, 1, sform_code)
    content = bytearray(path.read_bytes())
    content[88:92] = bytes(4)  # pixdim[3]
    path.write_bytes(content)
    if not sform_code:
        with pytest.raises(CVUNetError, match="no voxel spacing"):
            read_grid(path)
        return
    write_volume(tmp_path / "mask.nii", read_volume(path), geometry_from=path)
    np.testing.assert_allclose(read_grid(tmp_path / "mask.nii").spacing_mm, (0.8, 0.5, 0.5))


@pytest.mark.parametrize("sform_code", [0, 1])
@pytest.mark.parametrize("decimal_count", [6, 8])
@pytest.mark.parametrize("axis_signs", [(-1, 1, 1), (-1, -1, 1), (1, -1, -1)])
def test_rounded_qform_near_180_degrees_is_accepted(
    tmp_path, volume, axis_signs, decimal_count, sform_code
):
    """Test LAS, LPS and RPI axis orders, with header values rounded to about six decimals."""
    for degrees in (
        [0, 0, 0],
        [0.02, 0, 0.01],
        [14, 0, 0],
        [23, 0, 0],
        [31, 0, 0],
        [-9, 1.5, 0.05],
    ):
        affine = SCANNER_AFFINE @ np.diag([*axis_signs, 1])
        affine[:3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ affine[:3]
        image = nib.Nifti1Image(volume.array.T, None)
        image.set_qform(affine, 1)
        image.set_sform(affine.round(decimal_count), sform_code)
        for field in ("quatern_b", "quatern_c", "quatern_d"):
            image.header[field] = round(float(image.header[field]), decimal_count)
        (path := tmp_path / "a.nii").write_bytes(
            image.header.binaryblock
            + bytes(4)
            + volume.array.astype(image.get_data_dtype()).tobytes()
        )
        np.testing.assert_allclose(read_grid(path).to_nifti_affine(), affine, atol=5e-3)
        assert not read_header_warnings(path)
