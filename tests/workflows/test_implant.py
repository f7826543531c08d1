import numpy as np
import pytest
from helpers import read_mask

import cvunet
from cvunet.core.geometry import Volume
from cvunet.datasets.dataset import open_dataset
from cvunet.io.images import read_volume, write_volume
from cvunet.io.tables import read_table
from cvunet.synthesis import aneurysm_shapes


def test_implant_dataset_separates_patients_and_shapes_by_split(tmp_path):
    cvunet.make_phantom_dataset("Vessels", 2, test_cases=1, spacing_mm=(0.5,) * 3)
    directory = cvunet.implant_dataset("Vessels", "Sacs", copies=2, aneurysms=2)
    source, dataset = open_dataset("Vessels"), open_dataset("Sacs")
    assert [case.patient for case in dataset.test] == ["phantom_002"] * 3
    unaltered = [read_volume(item.test[0].images[0]).array for item in (source, dataset)]
    np.testing.assert_array_equal(*unaltered)
    assert not read_mask(dataset.test[0].label).any()
    for row in read_table(directory / "aneurysms.csv"):
        assert (row["shape"] in aneurysm_shapes.TEST_SACS) == row["case"].startswith("phantom_002")
    with pytest.raises(cvunet.CVUNetError, match="no aneurysms"):
        cvunet.implant_dataset("Sacs", "Again")
    cvunet.make_phantom_dataset("Dark", 1, test_cases=0, black_blood=True)
    with pytest.raises(cvunet.CVUNetError, match="bright-blood"):
        cvunet.implant_dataset("Dark", "DarkSacs", copies=1)
    assert not (tmp_path / "raw" / "DarkSacs").exists()


def test_implant_dataset_restores_wrapped_intensities():
    cvunet.make_phantom_dataset("Vessels", 1, test_cases=0, spacing_mm=(0.5,) * 3)
    path = open_dataset("Vessels").training[0].images[0]
    scan = read_volume(path)
    unsigned = np.rint(scan.array * (60_000 / scan.array.max())).astype(np.uint16)
    write_volume(path, Volume(unsigned.view(np.int16), scan.grid))
    cvunet.implant_dataset("Vessels", "Sacs", copies=1)
    original, implanted = open_dataset("Sacs").training
    np.testing.assert_array_equal(read_volume(original.images[0]).array, unsigned)
    assert read_mask(implanted.label).any()
