"""Files from real scanners and tools, if CVUNET_TEST_DATA provides them."""

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import find_validation_errors

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet
from cvunet.io.dicom.results import encode_report, encode_segmentation
from cvunet.io.dicom.stack import Stack
from cvunet.io.findings import DetectionResult
from cvunet.io.images import read_scan, read_volume
from cvunet.io.itk import from_image


@pytest.fixture
def formats_directory(shared_data):
    return shared_data / "formats"


def assert_same_scan(paths):
    """Compare voxel values. `read_scan` itself rejects offsets above a quarter of a voxel."""
    first, *others = read_scan(paths).channels
    assert others
    for other in others:
        np.testing.assert_allclose(other, first, rtol=1e-4)


@pytest.mark.parametrize("name", ["ge", "siemens", "philips_enhanced", "jpeg2000", "jpeg_lossless"])
def test_vendor_series_is_read_and_encoded_as_valid_results(formats_directory, name, tmp_path):
    assert_same_scan(
        [
            formats_directory / "dicom" / name,
            formats_directory / "dicom" / f"{name}.expected.nii.gz",
        ]
    )
    stack = Stack.open(formats_directory / "dicom" / name)
    array = stack.read_array()
    mask = Volume((array > np.median(array)).view(np.uint8), stack.grid)
    (tmp_path / "a.dcm").write_bytes(
        encode_segmentation(stack, mask, LabelSet.from_names({"vessel": 1}))
    )
    written = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "a.dcm"))
    assert np.count_nonzero(written) == mask.array.sum() > 0
    (tmp_path / "b.dcm").write_bytes(encode_report(stack, DetectionResult(findings=[]), []))
    assert find_validation_errors(tmp_path / "a.dcm") == []
    assert find_validation_errors(tmp_path / "b.dcm") == []


def test_read_scan_is_invariant_to_axis_order_and_format(formats_directory):
    assert_same_scan(sorted((formats_directory / "orientations").iterdir()))
    assert_same_scan(
        [formats_directory / "same_scan" / name for name in ("DICOM", "mha.mha", "nrrd.nhdr")]
    )


@pytest.mark.parametrize("name", ["anatomical.nii", "standard.nii.gz"])
def test_nifti_matches_simpleitk(formats_directory, name):
    actual = read_volume(formats_directory / "nifti" / name)
    expected = from_image(sitk.ReadImage(formats_directory / "nifti" / name), name)
    np.testing.assert_array_equal(actual.array, expected.array)
    np.testing.assert_allclose(actual.grid.affine, expected.grid.affine, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dicom/mixed_orientation_must_be_refused", "mixed orientation"),
        ("nifti/example4d.nii.gz", "time series"),
        ("nifti/example_nifti2.nii.gz", "time series"),
    ],
)
def test_read_scan_rejects_invalid_sample_file(formats_directory, name, cause):
    with pytest.raises(CVUNetError, match=cause):
        read_scan([formats_directory / name])
