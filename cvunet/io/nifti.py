"""Reading of NIfTI, Analyze and MGH files with nibabel, and writing of NIfTI-1.

nibabel returns values and affines as stored. ISA-L decompresses two to three times as fast as zlib,
and decompression dominates the time to read a scan.
"""

import io
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.io import header_geometry

HEADER_EXTENSIONS = (".hdr", ".hdr.gz")
DATA_EXTENSIONS = (".img", ".img.gz")
PAIR_EXTENSIONS = (*HEADER_EXTENSIONS, *DATA_EXTENSIONS)
_MGH_EXTENSIONS = (".mgz", ".mgh")
EXTENSIONS = (".nii.gz", ".nii", *PAIR_EXTENSIONS, *_MGH_EXTENSIONS)
# Keyed by NIfTI's unit codes for meters and micrometers.
_MILLIMETERS_PER_UNIT = {1: 1000.0, 3: 0.001}
# The NIfTI-2 `sizeof_hdr` field, in both byte orders.
_NIFTI_2_SIZES = (540, int.from_bytes((540).to_bytes(4, "big"), "little"))
_NIFTI_1_MAGIC = slice(344, 347)
_MGH_GEOMETRY_FLAG = slice(28, 30)
_MAX_SQUARED_QUATERNION_NORM = 1.001
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


class _Nifti1Header(nib.Nifti1Header):
    """Accepts a 180-degree quaternion whose norm exceeds 1 by rounding, which nibabel rejects."""

    def get_qform_quaternion(self) -> np.ndarray:
        vector = np.array([self[f"quatern_{axis}"] for axis in "bcd"], np.longdouble)
        is_rounded = 1 < vector @ vector < _MAX_SQUARED_QUATERNION_NORM
        return np.append(0, vector) if is_rounded else super().get_qform_quaternion()


class _Nifti1Image(nib.Nifti1Image):
    """A single-file NIfTI-1 image that is read with `_Nifti1Header`."""

    header_class = _Nifti1Header


class NiftiReader:
    """The `ImageReader` for NIfTI, Analyze and MGH files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.grid, self.warnings = _read_geometry(path)

    def read_array(self) -> np.ndarray:
        with _open_image(self.path) as (image, _):
            proxy = image.dataobj
            voxel_bytes = math.prod(self.grid.shape) * proxy.dtype.itemsize
            _check_size(_locate_files(self.path)["image"], proxy.offset + voxel_bytes)
            array = np.asarray(proxy).reshape(image.shape[:3], order="F").T
            # gzip verifies its checksum only at the end, and nibabel stops at the last voxel.
            image.file_map["image"].fileobj.read(1)
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_gzipped(path: Path) -> bool:
    return path.name.lower().endswith((".gz", ".mgz"))


def find_companion(path: Path, extensions: tuple[str, ...]) -> Path | None:
    """Return the file with the stem of the .hdr or .img `path` and one of `extensions`."""
    stem = path.name[: len(path.name.lower().removesuffix(".gz")) - len(".hdr")]
    names = (stem + suffix for lower in extensions for suffix in (lower, lower.upper()))
    candidates = (path,) if path.name.lower().endswith(extensions) else map(path.with_name, names)
    return next(filter(Path.is_file, candidates), None)


def _locate_files(path: Path) -> dict[str, Path]:
    """Return the files of one image, keyed as in nibabel's file map."""
    if not path.name.lower().endswith(PAIR_EXTENSIONS):
        return {"image": path}
    header, data = find_companion(path, HEADER_EXTENSIONS), find_companion(path, DATA_EXTENSIONS)
    if not (header and data):
        missing = ".img" if header else ".hdr"
        raise CVUNetError(f"{path} needs a {missing} file of the same name in its directory.")
    return {"header": header, "image": data}


@contextmanager
def _open_image(path: Path) -> Iterator[tuple[Any, bytes]]:
    """Yield the image and its raw header bytes, which lack nibabel's defaults.

    The image is opened from streams, because nibabel would change the letter case of a file name
    such as A.Nii.Gz.
    """
    with ExitStack() as stack:
        files: dict[str, Any] = {
            key: stack.enter_context(igzip.open(part) if _is_gzipped(part) else part.open("rb"))
            for key, part in _locate_files(path).items()
        }
        header_file = files.get("header", files["image"])
        raw_header = header_file.read(540)
        header_file.seek(0)
        is_nifti_2 = int.from_bytes(raw_header[:4], "little") in _NIFTI_2_SIZES
        image_class: Any
        if path.name.lower().endswith(_MGH_EXTENSIONS):
            image_class = nib.MGHImage
        elif "header" not in files:
            image_class = nib.Nifti2Image if is_nifti_2 else _Nifti1Image
        elif is_nifti_2 or raw_header[_NIFTI_1_MAGIC] in (b"ni1", b"n+1"):
            image_class = nib.Nifti2Pair if is_nifti_2 else nib.Nifti1Pair
        else:
            # SPM stores an Analyze image's orientation in a .mat file.
            image_class, matrix_path = nib.Spm2AnalyzeImage, find_companion(path, (".mat",))
            files["mat"] = io.BytesIO(matrix_path.read_bytes() if matrix_path else b"")
        yield image_class.from_file_map(image_class.make_file_map(files), mmap=False), raw_header


def _get_stored_pixdim(header: Any, raw_header: bytes) -> np.ndarray:
    """Return the spacing in `raw_header`. The parsed `header` has 1 in place of a spacing of 0."""
    return np.abs(type(header)(raw_header[: header.sizeof_hdr], check=False)["pixdim"][1:4])


def _read_geometry(path: Path) -> tuple[Grid, list[str]]:
    """Return the grid in mm, and warnings. Raise unless `path` is one 3D grayscale volume."""
    with _open_image(path) as (image, raw_header):
        shape, header = tuple(map(int, image.shape)), image.header
    if len(shape) < 3 or max(shape[3:], default=1) > 1:
        content = "2D" if len(shape) < 3 else "a time series, multichannel or color"
        raise CVUNetError(
            f"{path} has size {shape}: it is {content}, not one 3D volume. Save each volume as a "
            "3D grayscale file."
        )
    if header.get_data_dtype().kind not in "uif":
        raise CVUNetError(f"{path} has color or complex voxels. Save it as grayscale.")
    if isinstance(image, nib.MGHImage):
        if not any(raw_header[_MGH_GEOMETRY_FLAG]):
            raise header_geometry.make_spacing_error(path, "goodRASFlag is 0")
        return Grid.from_nifti(shape[:3], image.affine.astype(np.float64)), []
    pixdim = _get_stored_pixdim(header, raw_header)
    if not isinstance(header, nib.Nifti1Header):
        if find_companion(path, (".mat",)):
            return Grid.from_nifti(shape[:3], image.affine), []
        header_geometry.check_spacing(path, pixdim, "pixdim")
        return Grid.from_nifti(shape[:3], image.affine), [header_geometry.NO_ORIENTATION_WARNING]
    affine, alternate, warnings = header_geometry.select_nifti_affine(path, header, pixdim)
    to_mm = np.diag([*[_MILLIMETERS_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)] * 3, 1.0])
    grid = Grid.from_nifti(shape[:3], to_mm @ affine)
    if alternate is not None:
        grid = grid.add_alternate_space(Grid.from_nifti(shape[:3], to_mm @ alternate))
    return grid, warnings


def _check_size(path: Path, expected_bytes: int) -> None:
    """Raise `EOFError` if the decompressed size of `path` is below `expected_bytes`.

    nibabel allocates the size in the header before it detects a truncated file.
    """
    size = path.stat().st_size
    if _is_gzipped(path):
        with path.open("rb") as file:
            # The trailer holds the last gzip member's size modulo 2**32.
            file.seek(-4, io.SEEK_END)
            if int.from_bytes(file.read(), "little") == expected_bytes % 2**32:
                return
        with igzip.open(path) as stream:
            size = sum(map(len, iter(lambda: stream.read(2**22), b"")))
    if size < expected_bytes:
        raise EOFError(f"truncated: it has {size:,} of {expected_bytes:,} bytes")


def write_nifti(path: Path, volume: Volume, geometry_from: Path | None) -> None:
    """Write `volume` as NIfTI-1, which all viewers read.

    If `geometry_from` is a NIfTI file, its qform and sform are copied, so that a viewer overlays
    the two files whichever transform it prefers.
    """
    header = None
    if (
        geometry_from
        and geometry_from.is_file()
        and geometry_from.name.lower().endswith(EXTENSIONS)
    ):
        with _open_image(geometry_from) as (source, raw_header):
            header = source.header
    if isinstance(header, nib.Nifti1Header) and _get_stored_pixdim(header, raw_header).all():
        image = nib.Nifti1Image(volume.array.T, None)
        for field in _GEOMETRY_FIELDS:
            image.header[field] = header[field]
    else:
        affine = volume.grid.to_nifti_affine()
        image = nib.Nifti1Image(volume.array.T, affine)
        # A qform cannot represent the shear of a gantry tilt, and ITK would prefer it to the sform.
        image.set_qform(affine, code="unknown" if volume.grid.is_sheared else "scanner")
        image.set_sform(affine, code="scanner")
        image.header.set_xyzt_units("mm")
    # Without a file name and a timestamp in the gzip header, the output is reproducible.
    with (
        path.open("wb") as file,
        igzip.IGzipFile("", "wb", 1, file, mtime=0) if _is_gzipped(path) else file as stream,
    ):
        image.to_stream(stream)
