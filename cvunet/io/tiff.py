"""Reading of 3D TIFF files, with the spacing from nnU-Net's CASE.json or ImageJ's metadata."""

import re
from pathlib import Path

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid
from cvunet.core.storage import read_json
from cvunet.io.header_geometry import NO_ORIENTATION_WARNING, get_unit_mm


class TiffReader:
    """The `ImageReader` for TIFF files. Its methods import tifffile, which is slow to import."""

    def __init__(self, path: Path) -> None:
        import tifffile

        with tifffile.TiffFile(path) as file:
            shape, axes = file.series[0].shape, file.series[0].axes
            imagej, resolution = file.imagej_metadata or {}, file.pages.first.resolution
            # tifffile raises no error for an offset to a missing page.
            file.filehandle.seek(file.pages.next_page_offset)
            if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
                raise EOFError("pages are missing")
        if len(shape) != 3 or {"S", "T"} & set(axes):
            raise CVUNetError(f"{path} has size {shape}: it is 2D, color or a time series, not 3D.")
        if not (sidecar := path.with_suffix(".json")).is_file():
            sidecar = path.with_name(re.sub(r"_\d{4}$", "", path.stem) + ".json")
        self.path, self.warnings, spacing = path, [NO_ORIENTATION_WARNING], []
        if sidecar.is_file():
            spacing = read_json(sidecar).get("spacing", ())
        elif "spacing" in imagej and imagej.get("unit", "pixel") != "pixel":
            steps = imagej["spacing"], 1 / resolution[1], 1 / resolution[0]
            spacing = [step * get_unit_mm(path, imagej["unit"]) for step in steps]
        elif (path.absolute().parent.parent / "dataset.json").is_file():
            # nnU-Net defines this default for its raw datasets.
            self.warnings.append("The TIFF file has no spacing, so 1 mm voxels are assumed.")
            spacing = [1.0, 1.0, 1.0]
        if len(spacing) != 3:
            raise CVUNetError(
                f"{path} has no voxel spacing. Give it in mm in {sidecar.name} in the same "
                'directory, as {"spacing": [z, y, x]}.'
            )
        self.grid = Grid.from_spacing(shape, spacing)

    def read_array(self) -> np.ndarray:
        import tifffile

        array = tifffile.imread(self.path)
        return array.view(np.uint8) if array.dtype == bool else array
