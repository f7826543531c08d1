"""Reading and writing of NIfTI, Analyze and MGH files."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from cvunet.core.errors import CVUNetError
from cvunet.datasets.case_files import group_channels, list_image_files
from cvunet.io.images import (
    compute_image_digest,
    read_scan,
    read_volume,
    write_volume,
)


def test_write_nifti_geometry_matches_simpleitk(tmp_path, volume):
    write_volume(tmp_path / "a.nii.gz", volume)
    image = sitk.ReadImage(tmp_path / "a.nii.gz")
    assert image[3, 2, 1] == volume.array[1, 2, 3]
    position = volume.grid.to_world_mm(np.array([1, 2, 3]))
    np.testing.assert_allclose(image.TransformIndexToPhysicalPoint((3, 2, 1)), position, atol=1e-4)


@pytest.mark.parametrize("codes", [(1, 0), (0, 2), (1, 4), (0, 0)])
def test_write_nifti_copies_qform_and_sform(tmp_path, volume, codes):
    source = nib.Nifti1Image(volume.array.T, None)
    source.set_qform(volume.grid.to_nifti_affine(), codes[0])
    source.set_sform(volume.grid.to_nifti_affine() + 20 * np.eye(4, k=3), codes[1])
    source.to_filename(tmp_path / "in.nii")
    write_volume(
        tmp_path / "out.nii.gz", read_volume(tmp_path / "in.nii"), geometry_from=tmp_path / "in.nii"
    )
    before, after = (nib.load(tmp_path / name) for name in ("in.nii", "out.nii.gz"))
    np.testing.assert_array_equal(after.affine, before.affine)
    np.testing.assert_array_equal(after.get_qform(), before.get_qform())
    assert (after.header["qform_code"], after.header["sform_code"]) == codes


def test_nifti_reader_converts_meters_and_drops_trailing_axis(tmp_path):
    image = nib.Nifti1Image(
        np.arange(24, dtype=np.int16).reshape(2, 3, 4, 1), np.diag([5e-4, 5e-4, 1e-3, 1])
    )
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.NII")
    loaded = read_volume(tmp_path / "a.NII")
    assert loaded.array[3, 2, 1] == 23
    np.testing.assert_allclose(loaded.grid.spacing_mm, (1, 0.5, 0.5), rtol=1e-6)


def test_nifti_reader_verifies_gzip_checksum(tmp_path, volume):
    write_volume(tmp_path / "a.nii", volume)
    content = bytearray(gzip.compress((tmp_path / "a.nii").read_bytes(), compresslevel=0))
    content[-50] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(CVUNetError, match="damaged"):
        read_scan([tmp_path / "a.nii.gz"])


def test_nifti_without_orientation_is_reported(tmp_path, volume):
    nib.Nifti1Image(volume.array, None).to_filename(tmp_path / "a.nii")
    assert "left and right may be swapped" in read_scan([tmp_path / "a.nii"]).warnings[0]


SCANNER_AFFINE = np.array([[0.5, 0, 0, -10], [0, 0.5, 0, 4], [0, 0, 0.8, 7], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("image_class", "name"),
    [
        (nib.Nifti1Pair, "a.img"),
        (nib.Nifti2Pair, "a.img.gz"),
        (nib.Spm2AnalyzeImage, "a.hdr"),
        (nib.MGHImage, "a.mgz"),
        (nib.MGHImage, "a.mgh"),
    ],
)
def test_nifti_reader_reads_pairs_and_mgh_as_one_case(tmp_path, volume, image_class, name):
    digests = set()
    for offset in (1, 0):
        array = (volume.array + offset).T
        image_class(array, volume.grid.to_nifti_affine()).to_filename(tmp_path / name)
        ((path,),) = group_channels(list_image_files(tmp_path)).values()
        digests.add(compute_image_digest(path))
    assert len(digests) == 2
    scan = read_scan([path])
    assert scan.warnings == ()
    np.testing.assert_array_equal(scan.channels[0], volume.array)
    write_volume(tmp_path / "mask.nii.gz", read_volume(path), geometry_from=path)
    mask_affine = nib.load(tmp_path / "mask.nii.gz").affine
    np.testing.assert_allclose(mask_affine, volume.grid.to_nifti_affine(), atol=1e-4)


def test_nifti_reader_warns_of_analyze_orientation_and_requires_both_files(tmp_path, volume):
    nib.AnalyzeImage(volume.array.T, SCANNER_AFFINE).to_filename(tmp_path / "a.img")
    scan = read_scan([tmp_path / "a.hdr"])
    np.testing.assert_allclose(scan.grid.spacing_mm, (0.8, 0.5, 0.5))
    assert "left and right may be swapped" in scan.warnings[0]
    (tmp_path / "a.hdr").unlink()
    with pytest.raises(CVUNetError, match=r"needs a \.hdr file"):
        read_scan(list_image_files(tmp_path))


def test_nifti_reader_accepts_multi_member_gzip(tmp_path, volume):
    write_volume(tmp_path / "a.nii", volume)
    content = (tmp_path / "a.nii").read_bytes()
    (tmp_path / "b.nii.gz").write_bytes(gzip.compress(content[:400]) + gzip.compress(content[400:]))
    np.testing.assert_array_equal(read_volume(tmp_path / "b.nii.gz").array, volume.array)
