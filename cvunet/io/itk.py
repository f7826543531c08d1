"""Reading of NRRD, MetaImage and GIPL files, and conversion of `SimpleITK.Image` objects."""

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.io.header_geometry import NO_ORIENTATION_WARNING, check_spacing, get_unit_mm
from cvunet.io.text_header import METAIMAGE_EXTENSIONS, NRRD_EXTENSIONS, read_header_fields

_GIPL_HEADER_BYTES = 256
_MAX_DEFLATE_RATIO = 1032
# The values of NRRD's `space` that ITK converts to LPS.
_ANATOMICAL_SPACES = re.compile(
    r"(?i)ras|las|lps|(right|left)\W?anterior\W?superior|left\W?posterior\W?superior"
)


class ItkReader:
    """The `ImageReader` for NRRD, MetaImage and GIPL files."""

    def __init__(self, path: Path) -> None:
        header = _read_header(path)
        _check_scalar_3d(header.GetSize(), header.GetNumberOfComponents(), path)
        self.path = path
        self.grid, self.warnings = _apply_header_fields(_get_grid(header), path)

    def read_array(self) -> np.ndarray:
        return read_voxels(self.path)


def read_voxels(path: Path) -> np.ndarray:
    """Return the voxels in z, y, x order. Raise `EOFError` if the file is truncated."""
    fields, file_bytes = read_header_fields(path), path.stat().st_size
    data_file = fields.get("data file", fields.get("datafile", fields.get("elementdatafile")))
    is_compressed = (
        fields.get("encoding", "raw").lower() != "raw"
        or fields.get("compresseddata", "false").lower() != "false"
    )
    voxel_count = math.prod(_read_header(path).GetSize())
    max_voxel_count = file_bytes * (_MAX_DEFLATE_RATIO if is_compressed else 1)
    # ITK allocates the size in the header before it detects a truncated file.
    if (data_file or "LOCAL").upper() == "LOCAL" and voxel_count > max_voxel_count:
        raise EOFError(f"truncated: it is too small for {voxel_count:,} voxels")
    array = sitk.GetArrayFromImage(sitk.ReadImage(path))
    if path.suffix.lower() == ".gipl" and file_bytes < _GIPL_HEADER_BYTES + array.nbytes:
        raise EOFError("voxels are missing")
    return array


def read_layers(path: Path) -> tuple[np.ndarray, Grid]:
    """Return a Slicer segmentation's array, of shape (layers, z, y, x), and its grid."""
    grid, _ = _apply_header_fields(_get_grid(_read_header(path)), path)
    return np.moveaxis(read_voxels(path).reshape(*grid.shape, -1), -1, 0), grid


def from_image(image: object, name: str) -> Volume:
    """Convert a 3D scalar `SimpleITK.Image` to a volume. `name` appears in errors."""
    if not isinstance(image, sitk.Image):
        raise TypeError(f"A scan must be a path or a SimpleITK.Image, got {type(image).__name__}.")
    _check_scalar_3d(image.GetSize(), image.GetNumberOfComponentsPerPixel(), name)
    return Volume(sitk.GetArrayFromImage(image), _get_grid(image))


def to_image(volume: Volume) -> sitk.Image:
    """Convert `volume` to a `SimpleITK.Image` with the same geometry."""
    image = sitk.GetImageFromArray(volume.array)
    spacing, origin, direction = volume.grid.to_itk_geometry()
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction)
    return image


def _read_header(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _check_scalar_3d(size: tuple[int, ...], component_count: int, name: object) -> None:
    if len(size) != 3 or component_count != 1:
        raise CVUNetError(
            f"{name} has size {size} with {component_count} values per voxel, not one 3D "
            "grayscale volume. Save each channel or time point as a 3D file."
        )


def _get_grid(image: sitk.Image | sitk.ImageFileReader) -> Grid:
    geometry = image.GetSpacing(), image.GetOrigin(), image.GetDirection()
    return Grid.from_itk(image.GetSize(), *geometry)


def _apply_header_fields(grid: Grid, path: Path) -> tuple[Grid, list[str]]:
    """Return `grid` in mm, and warnings. ITK ignores units and defaults a missing spacing to 1."""
    fields = read_header_fields(path)
    units = [fields.get("distanceunits", "")]
    has_matrix = bool(fields.keys() & {"transformmatrix", "rotation", "orientation"})
    is_oriented = has_matrix or fields.get("anatomicalorientation") == "RAI"
    if path.suffix.lower() in METAIMAGE_EXTENSIONS:
        spacing = fields.get("elementspacing", fields.get("elementsize", "")).split()
        check_spacing(path, np.array(spacing, float), "ElementSpacing")
    elif path.suffix.lower() in NRRD_EXTENSIONS:
        directions = fields.get("space directions", "")
        is_oriented = bool(directions and _ANATOMICAL_SPACES.fullmatch(fields.get("space", "")))
        if is_per_axis := directions.count("(") < 3:
            check_spacing(
                path, np.array(fields.get("spacings", "").split()[-3:], float), "spacings"
            )
        unit_text = fields.get("units" if is_per_axis else "space units", "")
        units = re.findall(r'"([^"]*)"', unit_text)[-3:] or [""]
    scales = np.broadcast_to([get_unit_mm(path, unit) for unit in units], 3)
    # Without space directions, voxel axes equal world axes, so both unit fields scale alike.
    affine = np.diag([*scales, 1.0]) @ grid.affine
    return Grid(grid.shape, affine), [] if is_oriented else [NO_ORIENTATION_WARNING]
