"""Decoding of a DICOM file's stored pixel values in any transfer syntax."""

import re
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array

from cvunet.io.dicom.frames import HeaderError, read_dataset
from cvunet.io.dicom.privacy import disable_validation

_ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES = "1.2.840.10008.1.2.1.98", "1.2.840.10008.1.2.8.1"
# The retired JPEG transfer syntaxes: spectral selection and full progression.
_PROGRESSIVE_JPEG = ("1.2.840.10008.1.2.4.53", "1.2.840.10008.1.2.4.55")
_JPEG_12_BIT_FRAME_HEADER = re.compile(rb"\xff[\xc1\xc2]\x00\x0b\x0c")
_PIXEL_KEYWORDS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated", "BitsStored"),
    *("HighBit", "PixelRepresentation", "PixelData"),
)


@dataclass(frozen=True, eq=False)
class StoredPixels:
    """The stored values of one file, in `array` of shape (frames, rows, columns).

    `inversion_sum` is the sum of the minimum and maximum storable values if the file is
    MONOCHROME1, else None. `padding_range` is inclusive.
    """

    array: np.ndarray
    inversion_sum: int | None
    padding_range: tuple[int, int] | None

    def find_padding(self, index: int) -> np.ndarray | None:
        """Return the mask of frame `index`'s padding, or None if there is none."""
        if self.padding_range is None:
            return None
        values, (low, high) = self.array[index], self.padding_range
        # Ignore a padding value inside the data range: some headers declare 0 HU as padding.
        if values.min() < low and high < values.max():
            return None
        return (low <= values) & (values <= high)


def read_pixels(path: Path) -> StoredPixels:
    """Decode the pixel data of `path`. Raise `HeaderError` if it is corrupt or unsupported."""
    try:
        with disable_validation():
            dataset = read_dataset(path, with_pixels=True)
            array = decode_pixels(dataset)
            inversion_sum = None
            if dataset.PhotometricInterpretation == "MONOCHROME1":
                inversion_sum = -1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1
            return StoredPixels(array, inversion_sum, _get_padding_range(dataset, array.dtype))
    except (HeaderError, MemoryError):
        raise
    except Exception:  # exception types vary by decoder, and may quote the path
        raise HeaderError("has damaged or truncated pixel data. Export it again.") from None


def decode_pixels(dataset: pydicom.Dataset) -> np.ndarray:
    """Return the stored values by frame, row and column. `dataset` may be modified."""
    syntax, shape = dataset.file_meta.TransferSyntaxUID, (-1, dataset.Rows, dataset.Columns)
    if syntax in _PROGRESSIVE_JPEG or (syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8):
        return _decode_with_itk(dataset).reshape(shape)
    if syntax in (_ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES):
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        frames = generate_frames(dataset.PixelData, number_of_frames=frame_count)
        if syntax == _DEFLATED_FRAMES:
            frames = (zlib.decompress(frame, -zlib.MAX_WBITS) for frame in frames)
        byte_count = dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
        dataset.PixelData = b"".join(frame[:byte_count] for frame in frames)
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    elif syntax in (uid.JPEG2000MCLossless, uid.JPEG2000MC):
        # JPEG 2000 Part 2 differs from Part 1 only for multi-component images.
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000
    try:
        return pixel_array(dataset).reshape(shape)
    except NotImplementedError:
        raise HeaderError(
            f"has the transfer syntax {syntax.name}, which cvunet cannot decode. Export the "
            "series uncompressed."
        ) from None


def _decode_with_itk(dataset: pydicom.Dataset) -> np.ndarray:
    """Decode the pixel data with ITK, through a temporary file.

    ITK reads only files. The file has only the pixel attributes, so that ITK does not rescale or
    invert the values.
    """
    import SimpleITK as sitk  # slow to import

    copy = pydicom.Dataset(
        {dataset[key].tag: dataset[key] for key in _PIXEL_KEYWORDS if key in dataset}
    )
    copy.PhotometricInterpretation = "MONOCHROME2"
    copy.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    copy.SOPInstanceUID = uid.generate_uid()
    copy.file_meta = pydicom.FileMetaDataset()
    copy.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    if _JPEG_12_BIT_FRAME_HEADER.search(copy.PixelData):
        # GDCM chooses its decoder by this value, and prints an error when it has to retry.
        copy.BitsAllocated, copy.BitsStored, copy.HighBit = 12, 12, 11
    with tempfile.TemporaryDirectory() as directory:
        copy.save_as(path := Path(directory, "pixels.dcm"), enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))


def _get_padding_range(dataset: pydicom.Dataset, dtype: np.dtype) -> tuple[int, int] | None:
    limits = [dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")]
    if not isinstance(limits[0], int):
        return None
    # The cast corrects a signed value that was written as unsigned, and the reverse.
    values = np.array([limit for limit in limits if limit is not None]).astype(dtype)
    return int(values.min()), int(values.max())
