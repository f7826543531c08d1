"""Units, spacing and orientation of NRRD and MetaImage files."""

import numpy as np
import pytest
from header_files import MHA_AXES, NRRD_AXES, save_with_fields

from cvunet.core.errors import CVUNetError
from cvunet.io.images import (
    read_grid,
    read_header_warnings,
)


@pytest.mark.parametrize(
    ("name", "fields", "unit_mm", "is_oriented"),
    [
        ("a.nrrd", NRRD_AXES, 1, True),
        ("a.nrrd", NRRD_AXES + '\nspace units: "cm" "cm" "cm"', 10, True),
        ("a.nrrd", NRRD_AXES + '\nspace units: "microns" "µm" "um"', 0.001, True),
        ("a.nrrd", NRRD_AXES.replace("space: LPS", "space dimension: 3"), 1, False),
        ("a.nrrd", 'spacings: 2 3 4\nunits: "m" "m" "m"', 1000, False),
        ("a.mha", MHA_AXES + "\nDistanceUnits = cm", 10, True),
        ("a.mha", "ElementSize = 2 3 4", 1, False),
    ],
)
def test_itk_reader_converts_units_to_mm(tmp_path, name, fields, unit_mm, is_oriented):
    path = save_with_fields(tmp_path / name, fields)
    grid = read_grid(path)
    np.testing.assert_allclose(grid.spacing_mm, np.multiply([4, 3, 2], unit_mm))
    assert bool(read_header_warnings(path)) != is_oriented
    if is_oriented:
        np.testing.assert_allclose(grid.affine[:3, 3], unit_mm)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("a.nrrd", "content: scan"),
        ("a.nrrd", "spacings: 1 1 nan"),
        ("a.nrrd", NRRD_AXES + '\nspace units: "pixel" "pixel" "pixel"'),
        ("a.mha", "Offset = 0 0 0"),
        ("a.mha", "ElementSpacing = 1 1 0"),
    ],
)
def test_itk_reader_rejects_missing_spacing(tmp_path, name, fields):
    with pytest.raises(CVUNetError, match="no voxel spacing"):
        read_grid(save_with_fields(tmp_path / name, fields))
