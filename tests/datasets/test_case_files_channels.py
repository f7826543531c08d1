"""Grouping of image files into cases and channels."""

import pytest

from cvunet.core.errors import CVUNetError
from cvunet.datasets.case_files import group_channels


def test_group_channels_requires_indices_from_0000(tmp_path):
    names = ["a_0000.nii", "a_0001.nii", "MNI_0590.nii.gz", "MNI_0591.mha", "b.v2.nrrd"]
    cases = group_channels(tmp_path / name for name in names)
    assert {case: len(files) for case, files in cases.items()} == {
        "a": 2,
        "MNI_0590": 1,
        "MNI_0591": 1,
        "b.v2": 1,
    }
    with pytest.raises(CVUNetError, match="both case 'a'"):
        group_channels([tmp_path / "a.nii", tmp_path / "a_0000.mha"])


def test_group_channels_rejects_names_equal_after_normalization(tmp_path):
    for names in (["a.nii", "A.mha"], ["\u00e9.nii", "e\u0301.mha"]):
        with pytest.raises(CVUNetError, match="share an output name"):
            group_channels(tmp_path / name for name in names)
