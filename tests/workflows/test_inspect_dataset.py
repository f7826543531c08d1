import re

import numpy as np
import pytest
from helpers import AXIS_ORDERS, reorient_volume
from scipy import ndimage

import cvunet
from cvunet.core.geometry import Volume
from cvunet.io.images import read_volume, write_volume


def transform_file(path, function):
    volume = read_volume(path)
    write_volume(path, Volume(function(volume.array), volume.grid))


def add_motion(image):
    """Simulate motion by shifting the head for a random quarter of the k-space lines."""
    rng, lines = np.random.default_rng(0), np.fft.fft(image, axis=1)
    moved = rng.random(image.shape[1]) < 0.25
    lines[:, moved] = np.fft.fft(np.roll(image, (4, 3), (1, 2)), axis=1)[:, moved]
    return np.abs(np.fft.ifft(lines, axis=1))


def test_inspect_dataset_flags_only_degraded_scans_and_invalid_labels(tmp_path):
    directory = cvunet.make_phantom_dataset("Checked", 16, test_cases=1, shape=(48, 96, 88))
    images, labels = (
        sorted((directory / "imagesTr").iterdir()),
        sorted((directory / "labelsTr").iterdir()),
    )
    transform_file(
        images[0], lambda array: array + np.random.default_rng(0).normal(0, 90, array.shape)
    )
    transform_file(images[1], lambda array: ndimage.gaussian_filter(array, 1.2))
    transform_file(images[2], lambda array: array + 0.2 * np.roll(array, 48, axis=1))
    transform_file(images[3], add_motion)
    transform_file(labels[4], np.zeros_like)
    transform_file(labels[5], lambda array: 3 * array)
    transform_file(labels[6], lambda array: np.roll(array, 2, axis=2))
    original = read_volume(images[7])
    write_volume(
        next((directory / "imagesTs").iterdir()),
        reorient_volume(Volume(2.0 * original.array, original.grid), *AXIS_ORDERS[9]),
    )
    (directory / "cases.csv").write_text(
        "case;age;sex;scanner;exclude\nphantom_000;54,5;F;<script>$x^;\nphantom_001;061Y;female;GE;\nphantom_002;70;M;GE;yes\n"
    )
    cases = cvunet.inspect_dataset("Checked", "out")
    expected = [
        "Noisy",
        "Blurred",
        "Ghosting artifacts",
        "Motion artifacts",
        "empty",
        "values [3]",
        "Misaligned label",
        "duplicate of the test scan",
    ]
    for case, phrase in zip(cases, expected, strict=False):
        assert phrase in " ".join(case.messages), case
    assert [case.messages for case in cases[8:16]] == [[]] * 8
    assert [case.excluded for case in cases[:4]] == [False, False, True, False]
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "female: 2" in page
    assert "mean 57.75" in page
    assert "<script" not in page
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page)
    )


def test_inspect_dataset_restores_intensities_before_measuring():
    directory = cvunet.make_phantom_dataset("Wrapped", 2, test_cases=0, shape=(32, 64, 64))
    first, second = sorted((directory / "imagesTr").iterdir())
    volume = read_volume(first)
    unsigned = (volume.array * (60000 / volume.array.max())).astype(np.uint16)
    write_volume(first, Volume(unsigned, volume.grid))
    write_volume(second, Volume(unsigned.view(np.int16), volume.grid))
    source, target = sorted((directory / "labelsTr").iterdir())
    target.write_bytes(source.read_bytes())
    original, wrapped = cvunet.inspect_dataset("Wrapped", "out")
    assert wrapped.measures == pytest.approx(original.measures, rel=1e-3)
