"""DICOM test series, written without cvunet's DICOM code, and assertions about them."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
from helpers import make_oblique_grid
from pydicom import uid
from pydicom.valuerep import DSfloat

from cvunet.core.geometry import Volume
from cvunet.io.images import read_scan

NAME, PATIENT_ID = "Zzyzx^Quíntilla", "QX7734190"
SOURCE_IMAGE_TYPE = ["ORIGINAL", "PRIMARY", "M"]
VOLUME = Volume(
    np.random.default_rng(0).integers(0, 4000, (12, 9, 14)), make_oblique_grid((12, 9, 14))
)
OTHER_VOLUME = Volume(VOLUME.array[::-1], VOLUME.grid)
STUDY = Path("study")


def assert_reads_as(location, volume=VOLUME, series=None):
    scan = read_scan([location], series)
    np.testing.assert_array_equal(scan.channels[0], volume.array)
    np.testing.assert_allclose(scan.grid.affine, volume.grid.affine, atol=1e-4)
    return scan


def truncate_file(path, end):
    path.write_bytes(path.read_bytes()[:end])


def _format_decimals(values):
    return [DSfloat(float(value), auto_format=True) for value in values]


def _make_sequence(**values):
    item = pydicom.Dataset()
    item.update(values)
    return [item]


def _make_header(class_uid, number, patient, changes):
    dataset = _make_sequence(
        SpecificCharacterSet="ISO_IR 100",
        SOPClassUID=class_uid,
        SOPInstanceUID=uid.generate_uid(),
        PatientName=NAME,
        PatientID=patient,
        StudyInstanceUID=uid.generate_uid(entropy_srcs=[patient]),
        FrameOfReferenceUID=uid.generate_uid(entropy_srcs=[patient, "frame"]),
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=[patient, str(number)]),
        SeriesNumber=number,
        Modality="MR",
        MRAcquisitionType="3D",
        ImageType=SOURCE_IMAGE_TYPE,
    )[0]
    dataset.update(changes)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def _make_geometry(grid, plane):
    steps, spacing = grid.affine[:3, 1:3], grid.spacing_mm[1:]
    return (
        {"ImagePositionPatient": _format_decimals(grid.to_world_mm(np.array([plane, 0, 0])))},
        {"ImageOrientationPatient": _format_decimals((steps / spacing).T[::-1].ravel())},
        {"PixelSpacing": _format_decimals(spacing)},
    )


def _save_dataset(dataset, pixels, path):
    dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_classic_series(directory, volume, number=5, *, patient=PATIENT_ID, **changes):
    """Write one file per plane, with shuffled names and instance numbers. Return the paths."""
    paths = []
    for plane, instance in enumerate(np.random.default_rng(number).permutation(len(volume.array))):
        dataset = _make_header(uid.MRImageStorage, number, patient, changes)
        dataset.InstanceNumber = int(instance)
        for part in _make_geometry(volume.grid, plane):
            dataset.update(part)
        paths.append(
            _save_dataset(dataset, volume.array[plane], directory / f"1.3.{number}.{instance}")
        )
    return paths


def write_numbered_series(directory, volume, planes=None, *, first_number=1, number=5, **changes):
    """Write `planes` in order, with consecutive instance numbers. Return a path per slice."""
    paths = []
    for index, plane in enumerate(planes or range(len(volume.array)), start=first_number):
        dataset = _make_header(uid.MRImageStorage, number, PATIENT_ID, changes)
        dataset.InstanceNumber = index
        for part in _make_geometry(volume.grid, plane):
            dataset.update(part)
        paths.append(
            _save_dataset(dataset, volume.array[plane], directory / f"IM{number}-{index:03}.dcm")
        )
    return paths


def write_enhanced_file(path, volume, planes=None, *, patient=PATIENT_ID):
    """Write one multi-frame file with shuffled frames and a different intercept per frame."""
    planes = np.random.default_rng(0).permutation(planes or len(volume.array))
    dataset = _make_header(uid.EnhancedMRImageStorage, 5, patient, {})
    _, orientation, spacing = _make_geometry(volume.grid, 0)
    dataset.SharedFunctionalGroupsSequence = _make_sequence(
        PlaneOrientationSequence=_make_sequence(**orientation),
        PixelMeasuresSequence=_make_sequence(**spacing),
    )
    dataset.PerFrameFunctionalGroupsSequence = [
        _make_sequence(
            PlanePositionSequence=_make_sequence(**_make_geometry(volume.grid, plane)[0]),
            PixelValueTransformationSequence=_make_sequence(
                RescaleSlope=0.5, RescaleIntercept=-int(plane)
            ),
        )[0]
        for plane in planes
    ]
    return _save_dataset(dataset, 2 * (volume.array[planes] + planes[:, None, None]), path)


def edit_dicom(path, **changes):
    """Set the attributes in `changes` in the file `path`."""
    dataset = pydicom.dcmread(path)
    dataset.update(changes)
    dataset.save_as(path)


def find_validation_errors(path):
    """Return dciodvfy's error lines, or skip the test if it is not installed."""
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy (dicom3tools) is not installed")
    output = subprocess.run(["dciodvfy", path], capture_output=True, check=False).stderr
    lines = output.decode(errors="replace").splitlines()
    assert {"Segmentation", "Comprehensive3DSR"} & set(lines)
    return [line for line in lines if line.startswith("Error")]
