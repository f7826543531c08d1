"""Reading of 3D TIFF files."""

import numpy as np
import pytest
import tifffile

from cvunet.core.errors import CVUNetError
from cvunet.io.images import (
    read_grid,
    read_header_warnings,
    read_volume,
)


def test_tiff_reader_rejects_missing_pages(tmp_path, volume):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for plane in volume.array:
            file.write(plane, metadata=None)
    path.with_suffix(".json").write_text('{"spacing": [1, 1, 1]}')
    np.testing.assert_array_equal(read_volume(path).array, volume.array)
    with tifffile.TiffFile(path) as file:
        end = file.pages[3].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(CVUNetError, match="pages are missing"):
        read_volume(path)


def test_tiff_reader_requires_spacing_outside_raw_dataset(tmp_path, volume):
    (tmp_path / "imagesTr").mkdir()
    tifffile.imwrite(path := tmp_path / "imagesTr/a.tif", volume.array)
    with pytest.raises(CVUNetError, match=r"no voxel spacing.*a\.json"):
        read_grid(path)
    (tmp_path / "dataset.json").touch()
    assert "1 mm voxels are assumed" in read_header_warnings(path)[1]
    metadata = {"spacing": 800, "unit": "um", "axes": "ZYX"}
    tifffile.imwrite(path, volume.array, imagej=True, resolution=(0.002, 0.004), metadata=metadata)
    np.testing.assert_allclose(read_grid(path).spacing_mm, (0.8, 0.25, 0.5))
