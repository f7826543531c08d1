"""Validated reading of scans and label maps in every format, and the registry of readers."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, Union

import numpy as np

from cvunet.core.errors import CVUNetError, make_corrupt_file_error
from cvunet.core.geometry import Grid, Volume
from cvunet.core.labels import find_min_integer_type
from cvunet.core.storage import PathLike, compute_digest, compute_file_digest, write_atomically
from cvunet.io import nifti
from cvunet.io.dicom.files import is_dicom, is_segmentation
from cvunet.io.text_header import read_header_fields
from cvunet.io.tiff import TiffReader

if TYPE_CHECKING:
    import SimpleITK as sitk

    from cvunet.io.dicom.stack import Stack

ImageSource = Union[PathLike, "sitk.Image"]

DETACHED_EXTENSIONS = (".nhdr", ".mhd")
TIFF_EXTENSIONS = (".tif", ".tiff")
ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
UNSUPPORTED_EXTENSIONS = (
    *(".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar", ".iso"),
    *(".dcm.gz", ".nii.bz2", ".nii.zst", ".nrrd.gz", ".mha.gz", ".gipl.gz", ".mnc", ".mnc.gz"),
    *(".par", ".head", ".mif", ".mif.gz", ".vtk", ".vti", ".v", ".mrc"),
)
MAX_VOXELS = 4_000_000_000
# In a label map saved with a scale factor, the value 2 may be read as 1.988.
LABEL_ROUNDING_TOLERANCE = 0.05


@dataclass(frozen=True)
class Scan:
    """The channels of one case on one canonical `grid`.

    `stored_grid` and `dicom` are the first channel's grid as stored, and its DICOM series.
    """

    name: str
    channels: tuple[np.ndarray, ...]
    grid: Grid
    stored_grid: Grid
    warnings: tuple[str, ...] = ()
    dicom: "Stack | None" = None


class ImageReader(Protocol):
    """An opened image: its header is parsed, and its voxels are read on request."""

    @property
    def grid(self) -> Grid:
        """The grid in the stored axis order, in mm."""

    @property
    def warnings(self) -> Sequence[str]:
        """The assumptions made about the image. They contain no path."""

    def read_array(self) -> np.ndarray:
        """Return the voxels on `grid`."""


def _open_itk(path: Path) -> ImageReader:
    from cvunet.io.itk import ItkReader  # SimpleITK is slow to import, and NIfTI does not need it

    return ItkReader(path)


_READERS: dict[str, Callable[[Path], ImageReader]] = {
    **dict.fromkeys(nifti.EXTENSIONS, nifti.NiftiReader),
    **dict.fromkeys((".nrrd", ".mha", ".gipl", *DETACHED_EXTENSIONS), _open_itk),
    **dict.fromkeys(TIFF_EXTENSIONS, TiffReader),
}
EXTENSIONS = tuple(_READERS)


def get_extension(path: Path) -> str | None:
    """Return the member of `EXTENSIONS` that `path` has, or None for DICOM and other files."""
    extension = next(filter(path.name.lower().endswith, EXTENSIONS), None)
    # Some scanners name their DICOM slices *.img.
    return None if extension == ".img" and is_dicom(path) else extension


def is_dicom_segmentation(path: Path) -> bool:
    return get_extension(path) is None and is_segmentation(path)


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Raise `CVUNetError` if `path` is missing, and convert library errors in the block to it."""
    if not path.exists():
        raise CVUNetError(f"{path} does not exist, or is a broken link.")
    try:
        yield
    except (CVUNetError, MemoryError):
        raise
    except Exception as error:  # the libraries raise many unrelated types for a corrupt file
        raise make_corrupt_file_error(path, error) from error


def _open_dicom(path: Path, series: str | None = None) -> "Stack | None":
    """Return the `ImageReader` of a directory or a DICOM file, and None for any other `path`."""
    if not (path.is_dir() or (get_extension(path) is None and is_dicom(path))):
        return None
    from cvunet.io.dicom.stack import Stack  # pydicom is slow to import

    return _check_grid(Stack.open(path, series), path)


def check_series_selector(paths: Iterable[Path], series: str) -> None:
    """Raise the first error if `series` opens none of the DICOM scans among `paths`."""
    errors = []
    for path in paths:
        try:
            if _open_dicom(path, series):
                return
        except CVUNetError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _open_file(path: Path) -> ImageReader:
    """Return the reader that `_READERS` registers for the extension of `path`."""
    with report_read_errors(path):
        if extension := get_extension(path):
            return _check_grid(_READERS[extension](path), path)
    is_archive = path.suffix.lower() in ARCHIVE_EXTENSIONS
    raise CVUNetError(
        f"{path} is not in a format that cvunet reads: DICOM, {', '.join(EXTENSIONS)}. "
        + ("Extract it first." if is_archive else "Convert it to NIfTI.")
    )


def _check_grid[Reader: ImageReader](reader: Reader, path: Path) -> Reader:
    """Return `reader`, or raise `CVUNetError` if its grid is too large or degenerate."""
    grid = reader.grid
    if math.prod(grid.shape) > MAX_VOXELS:
        raise CVUNetError(
            f"{path} has size {grid.shape[::-1]}, which exceeds the limit of {MAX_VOXELS:,} "
            "voxels. Crop it, or export it again if the header is corrupt."
        )
    if min(grid.shape) < 1 or not np.isfinite(grid.affine).all() or grid.voxel_mm3 < 1e-12:
        raise CVUNetError(f"{path} has an invalid size, spacing or orientation. Export it again.")
    return reader


def read_grid(path: Path) -> Grid:
    """Return the grid in the stored axis order, without reading the voxels."""
    return (_open_dicom(path) or _open_file(path)).grid


def read_header_warnings(path: Path) -> list[str]:
    """Return the assumptions made about an image file's geometry. They contain no path."""
    return list(_open_file(path).warnings) if get_extension(path) else []


def read_volume(path: Path) -> Volume:
    """Read an image file or a DICOM series in the stored axis order."""
    return _read_channel(path, None).volume


def read_scan(sources: Sequence[ImageSource], series: str | None = None) -> Scan:
    """Read one channel per source onto the first one's canonical grid.

    `series` selects a series of a DICOM study. NaN and infinite voxels are set to the channel's
    minimum. Raise `CVUNetError` if the scan is 2D or constant, or its channels are not aligned.
    """
    inputs = [_read_channel(source, series) for source in sources]
    first, grid = inputs[0], inputs[0].volume.to_canonical().grid
    if min(grid.shape) == 1:
        raise CVUNetError(f"{first.name} is one 2D slice, and cvunet works only on 3D scans.")
    channels, warnings = [], [warning for channel in inputs for warning in channel.warnings]
    for index, (name, volume, *_) in enumerate(inputs):
        array = volume.align_to(grid, name, first.name).array
        if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
            array = np.where(is_finite, array, array[is_finite].min() if is_finite.any() else 0)
            subject = f"Channel {index}" if len(inputs) > 1 else "The scan"
            warnings.append(
                f"{subject} has {np.count_nonzero(~is_finite):,} NaN or infinite voxels; they were "
                "set to its lowest value."
            )
        channels.append(np.ascontiguousarray(array))
    if all(channel.min() == channel.max() for channel in channels):
        raise CVUNetError(f"{first.name} has the same value in every voxel. Export it again.")
    unique_warnings = tuple(dict.fromkeys(warnings))
    return Scan(first.name, tuple(channels), grid, first.volume.grid, unique_warnings, first.dicom)


class _Channel(NamedTuple):
    """One input image in its stored axis order. `name` identifies it in errors."""

    name: str
    volume: Volume
    warnings: Sequence[str] = ()
    dicom: "Stack | None" = None


def _read_channel(source: ImageSource, series: str | None) -> _Channel:
    if not isinstance(source, str | os.PathLike):
        from cvunet.io import itk

        return _Channel("The image", itk.from_image(source, "The image"))
    stack = _open_dicom(path := Path(source), series)
    reader = stack or _open_file(path)
    with report_read_errors(path):
        return _Channel(str(path), Volume(reader.read_array(), reader.grid), reader.warnings, stack)


def read_label_map(path: Path) -> Volume:
    """Read an image as integers in the stored axis order. Raise if it has non-integer values."""
    volume = read_volume(path)
    if volume.array.dtype.kind != "f" and volume.array.itemsize < 8:
        return volume
    rounded = np.rint(volume.array)
    if not np.abs(volume.array - rounded).max() <= LABEL_ROUNDING_TOLERANCE:
        raise CVUNetError(
            f"{path} contains non-integer values, so it is not a label map. If it was "
            "interpolated or contains probabilities, threshold it first."
        )
    dtype = find_min_integer_type(int(rounded.min()), int(rounded.max()))
    return Volume(rounded.astype(dtype), volume.grid)


def write_volume(path: Path, volume: Volume, *, geometry_from: Path | None = None) -> None:
    """Write NIfTI atomically, with the transforms of `geometry_from`, a file on the same grid."""
    with write_atomically(path) as partial:
        nifti.write_nifti(partial, volume, geometry_from)


def compute_image_digest(path: Path) -> str:
    """Return a digest that changes whenever the voxels or the geometry of `path` change."""
    if is_dicom_segmentation(path):
        return compute_file_digest(path)
    if stack := _open_dicom(path):
        return compute_digest(*map(compute_file_digest, stack.frame_indices_by_path))
    if (extension := get_extension(path)) is None:
        _open_file(path)  # raises the error for a missing file or an unsupported format
    with report_read_errors(path):
        if extension in nifti.PAIR_EXTENSIONS:
            parts = (nifti.HEADER_EXTENSIONS, nifti.DATA_EXTENSIONS, (".mat",))
            files = filter(None, (nifti.find_companion(path, part) for part in parts))
            return compute_digest(*map(compute_file_digest, files))
        digest, fields = compute_file_digest(path), read_header_fields(path)
        if extension in DETACHED_EXTENSIONS:
            from cvunet.io import itk

            digest = compute_digest(digest, hashlib.sha256(itk.read_voxels(path).data).hexdigest())
    # 0.4.0 ignored segment names, units and a second space, so its caches of such files are stale.
    if "segment0_name" in fields:
        return compute_digest(digest, "segments")
    units = " ".join(fields.get(key, "") for key in ("space units", "units", "distanceunits"))
    has_other_unit = bool({*units.replace('"', " ").split()} - {"mm"})
    with suppress(CVUNetError):  # reported when the case is read, so that other cases continue
        grid = read_grid(path)
        if extension in TIFF_EXTENSIONS or grid.to_alternate is not None or has_other_unit:
            return compute_digest(digest, grid.affine.tolist())
    return digest
