"""Extraction of the fingerprint."""

import numpy as np
import pytest
from helpers import write_dataset

from cvunet.datasets.workspace import Workspace
from cvunet.planning.fingerprinting import extract_fingerprint


def test_fingerprint_matches_known_contrast_thickness_and_fraction():
    label = np.zeros((30, 40, 40), np.uint8)
    label[5:12, 5:12, 2:38], label[20, 20, 2:38] = 1, 4
    image = np.random.default_rng(0).normal(300, 5, label.shape) - 250 * (label > 0)
    write_dataset("Dark", [(image, label)], {"thick": 1, "thin": 4}, spacings=[(0.5, 0.5, 0.5)])
    measured = extract_fingerprint(Workspace.open("Dark"))
    assert measured.channels[0].contrast == "dark"
    assert measured.channels[0].foreground.median == pytest.approx(50, abs=1)
    assert [entry.thickness_mm.median for entry in measured.classes] == [3.5, 0.5]
    assert measured.classes[1].voxel_share == 36 / label.size


def test_fingerprint_reads_no_test_or_excluded_case(small_dataset):
    (small_dataset / "cases.csv").write_text("case,exclude\nphantom_000,yes\n")
    for path in [
        *(small_dataset / "imagesTs").iterdir(),
        small_dataset / "imagesTr" / "phantom_000_0000.nii.gz",
    ]:
        path.write_text("not a scan")
    assert extract_fingerprint(Workspace.open(small_dataset)).cases == 3
