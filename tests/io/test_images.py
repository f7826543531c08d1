"""Validation of scans and label maps in every format."""

import gzip
import re
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from header_files import MHA_AXES, NRRD_AXES, save_with_fields
from helpers import AXIS_ORDERS, reorient_volume, save_array

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.io.images import (
    compute_image_digest,
    read_label_map,
    read_scan,
    write_volume,
)
from cvunet.io.itk import to_image


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_read_scan_is_invariant_to_file_format(tmp_path, volume, extension):
    path = tmp_path / f"scan{extension}"
    sitk.WriteImage(to_image(reorient_volume(volume, *AXIS_ORDERS[29])), path)
    scan = read_scan([path])
    np.testing.assert_array_equal(scan.channels[0], volume.array)
    np.testing.assert_allclose(scan.grid.affine, volume.grid.affine, atol=1e-4)


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha", ".gipl"])
def test_read_scan_rejects_truncated_file(tmp_path, extension):
    path = tmp_path / f"a{extension}"
    sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(0).random((20, 20, 20))), path)
    path.write_bytes(path.read_bytes()[:30000])
    with pytest.raises(CVUNetError, match="cannot be read; it may be damaged"):
        read_scan([path])


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((4, 4, 4)), "same value"),
        (np.ones((4, 4, 4, 2)), "not one 3D"),
        (np.eye(4), "not one 3D"),
        (np.eye(4)[..., None], "2D"),
    ],
)
def test_read_scan_rejects_constant_and_non_3d_images(tmp_path, array, cause):
    nib.Nifti1Image(array, np.eye(4)).to_filename(tmp_path / "a.nii")
    with pytest.raises(CVUNetError, match=cause):
        read_scan([tmp_path / "a.nii"])


def test_read_scan_rejects_size_above_max_voxels(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(CVUNetError, match="limit"):
        read_scan([tmp_path / "a.nii"])


def test_read_scan_replaces_and_reports_nan_voxels(tmp_path):
    array = np.arange(3.0, 30).reshape(3, 3, 3)
    array[1, 1, 1] = np.nan
    scan = read_scan([save_array(tmp_path / "a.nii", array)])
    assert scan.channels[0][1, 1, 1] == 3
    assert "1 NaN" in scan.warnings[0]


def test_read_label_map_rounds_or_rejects_float_values(tmp_path):
    array = np.full((2, 2, 2), 1.988)
    assert (read_label_map(save_array(tmp_path / "a.nii", array)).array == 2).all()
    with pytest.raises(CVUNetError, match="non-integer"):
        read_label_map(save_array(tmp_path / "b.nii", array / 4))


def test_image_digest_includes_detached_voxels(tmp_path, volume):
    digests = set()
    for shift in (0, 1):
        sitk.WriteImage(to_image(Volume(volume.array + shift, volume.grid)), tmp_path / "a.nhdr")
        digests.add(compute_image_digest(tmp_path / "a.nhdr"))
    assert len(digests) == 2


def test_read_scan_rejects_color_image(tmp_path):
    for extension in (".nii", ".mha"):
        sitk.WriteImage(sitk.Image((4, 4, 4), sitk.sitkVectorUInt8, 3), tmp_path / f"a{extension}")
        with pytest.raises(CVUNetError, match="grayscale"):
            read_scan([tmp_path / f"a{extension}"])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_small_file_with_large_header_is_reported_as_truncated(tmp_path, name):
    header = nib.Nifti1Header()
    header.set_data_shape((1500, 1500, 1500))
    content = header.binaryblock + bytes(1000)
    path = tmp_path / name
    if ".nii" in name:
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    else:
        save_with_fields(path, NRRD_AXES if name == "a.nrrd" else MHA_AXES)
        path.write_bytes(re.sub(b"2 2 2", b"1500 1500 1500", path.read_bytes()))
    with pytest.raises(CVUNetError, match="truncated: it"):
        read_scan([path])


def test_warnings_contain_no_path(tmp_path):
    array = np.arange(27.0).reshape(3, 3, 3)
    array[1, 1, 1] = np.inf
    nib.Nifti1Image(array, None).to_filename(tmp_path / "Doe.nii")
    warnings = read_scan([tmp_path / "Doe.nii"]).warnings
    assert len(warnings) == 2
    assert "Doe" not in " ".join(warnings)


def test_read_scan_imports_no_library_of_another_format(tmp_path, volume):
    write_volume(path := tmp_path / "a.nii.gz", volume)
    code = (
        f"import sys; from cvunet.io.images import read_scan; read_scan([{str(path)!r}]); "
        "assert not {'SimpleITK', 'tifffile', 'cvunet.io.dicom.stack'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
