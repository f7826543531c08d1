"""Invariance of the results to the storage of a scan's intensities."""

import numpy as np
import pytest
from helpers import write_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.core.plans import Normalization, Preprocessing
from cvunet.datasets.cache import ensure_cache
from cvunet.datasets.workspace import Workspace
from cvunet.evaluation.metrics import compute_dice
from cvunet.inference.domain_shift import check_hounsfield_scale
from cvunet.io.images import read_scan
from cvunet.io.itk import to_image
from cvunet.planning.fingerprinting import extract_fingerprint
from cvunet.planning.paper_recipe import FILTERS
from cvunet.preprocessing.pipeline import preprocess_scan
from cvunet.preprocessing.restoration import restore_channels
from cvunet.synthesis.simple_phantom import make_phantom
from cvunet.vessels.arteries import extract_artery_skeleton

SHAPE, SPACING_MM = (32, 64, 64), (0.6, 0.6, 0.6)
Z, Y, X = np.indices(SHAPE)
RADIUS = np.hypot(Y - 32, X - 32)
VESSELS = (RADIUS < 24) & (
    (np.hypot(Z - 10, Y - 26 - 4 * np.sin(X / 9)) < 3.5)
    | (np.hypot(Z - 23, X - 36 - 5 * np.cos(Y / 8)) < 1.8)
)
NOISE = np.random.default_rng(1).normal(size=(2, *SHAPE))
SIGNAL = ndimage.gaussian_filter(np.select([VESSELS, RADIUS < 29], [700.0, 200.0]), 0.7)
ANGIOGRAM = np.float32(np.hypot(SIGNAL + 15 * NOISE[0], 15 * NOISE[1]))
TISSUE_HU = np.select([VESSELS, RADIUS < 24, RADIUS < 27, RADIUS < 29], [380, 35, 1300, 45], -1000)
CT = np.float32(np.maximum(ndimage.gaussian_filter(TISSUE_HU * 1.0, 0.5) + 14 * NOISE[0], -1024))
AIRLESS = np.s_[:, 16:48, 16:48]
BORDER, BLOCK = RADIUS > 31, (Z > 24) & (abs(Y - 40) < 5) & (abs(X - 20) < 5)
STORAGE_FORMS = {
    "small gain": lambda scan: scan * 1e-6,
    "large gain": lambda scan: scan * 1e4,
    "offset": lambda scan: scan + 80,
    "large offset": lambda scan: scan + 30000,
    "offset like CT": lambda scan: 5 * scan - 1000,
    "z-score": lambda scan: (scan - scan.mean()) / scan.std(),
    "negative fill": lambda scan: np.where(BORDER, -1024, scan),
    "positive fill": lambda scan: np.where(BORDER, 32767, scan),
    "wraparound": lambda scan: np.uint16(scan * 70).view(np.int16),
}


def restore_channel(channel, scheme="mr"):
    return restore_channels([channel], np.array(SPACING_MM), [Normalization(scheme=scheme)])[0]


def make_image(channel):
    return to_image(Volume(channel, Grid.from_spacing(channel.shape, SPACING_MM)))


def prepare_channel(channel, normalization, **options):
    preprocessing = Preprocessing(
        spacing_mm=SPACING_MM, skip_air=False, normalization=[normalization], **options
    )
    return preprocess_scan(
        [channel], Grid.from_spacing(channel.shape, SPACING_MM), preprocessing
    ).image


@pytest.fixture(scope="module")
def bundled_predictor():
    return cvunet.Predictor(device="cpu", float32=True)


@pytest.fixture(scope="module")
def expected_mask(bundled_predictor):
    mask = bundled_predictor.predict(make_image(ANGIOGRAM)).label_map.array > 0
    assert compute_dice(mask, VESSELS) > 0.8
    return mask


@pytest.mark.parametrize(
    "channel",
    [
        ANGIOGRAM,
        ANGIOGRAM[AIRLESS],
        np.pad(ANGIOGRAM[AIRLESS], 3),
        np.where(RADIUS < 26, ANGIOGRAM, 0),
        np.where(ANGIOGRAM > 60, ANGIOGRAM, 0),
        np.uint8(np.minimum(ANGIOGRAM / 2, 255)),
        np.where(VESSELS, 900, ANGIOGRAM.clip(max=260)),
        SIGNAL,
        SIGNAL[AIRLESS],
    ],
    ids=[
        *("head", "no air", "padded", "skull-stripped", "thresholded air", "clipped"),
        *("constant lumen", "noise-free", "noise-free without air"),
    ],
)
def test_ordinary_scan_is_returned_unchanged(channel):
    assert restore_channel(channel) is channel


@settings(max_examples=10)
@given(st.integers(0, 1000), st.booleans())
def test_phantom_is_returned_unchanged(seed, black_blood):
    channel = make_phantom(seed, shape=(24, 32, 28), black_blood=black_blood).image.array
    assert restore_channel(channel) is channel


@settings(max_examples=20)
@given(
    st.floats(-6, 4),
    st.just(0) | st.floats(-100, -0.05) | st.floats(0.2, 100),
    st.sampled_from([-1000, -20, 200]),
    st.sampled_from([BORDER, BLOCK, Z < 1, BORDER | BLOCK]),
)
def test_combined_gain_offset_and_fill_are_removed(log_gain, offset, fill, region):
    gain = 10**log_gain
    stored = gain * (np.where(region, 200.0 * fill, ANGIOGRAM) + 200 * offset)
    np.testing.assert_allclose(
        restore_channel(stored) / gain, np.where(region, 0, ANGIOGRAM), atol=4
    )


@pytest.mark.parametrize("offset", [-5000, -300, 5000])
def test_offset_is_estimated_without_air(offset):
    assert abs(np.median(restore_channel(ANGIOGRAM[AIRLESS] + offset) - ANGIOGRAM[AIRLESS])) < 40


def test_fill_within_intensity_range_preserves_tissue_of_same_value():
    clipped = np.round(np.minimum(ANGIOGRAM, 500))
    for fill in (200, 500):
        restored = restore_channel(np.where(BORDER, fill, clipped))
        np.testing.assert_array_equal(restored[RADIUS < 30], clipped[RADIUS < 30])
        assert not restored[BORDER].any()


def test_wraparound_is_corrected_and_distinguished_from_signed_offset():
    unsigned = np.uint16(ANGIOGRAM * 80)
    np.testing.assert_array_equal(restore_channel(unsigned.view(np.int16)), unsigned)
    np.testing.assert_allclose(restore_channel(np.int16(unsigned - 32768.0)), unsigned, atol=200)


@pytest.mark.parametrize(
    ("scheme", "filters"), [("mr", ()), ("levelled", ()), ("zscore", ()), ("zscore", FILTERS)]
)
def test_network_input_does_not_depend_on_storage(scheme, filters):
    normalization = Normalization(scheme=scheme, tissue_share=(0.5, 0.7))
    original = np.where(BORDER, 0, ANGIOGRAM)
    expected = prepare_channel(original, normalization, filters=filters).array
    for name, store in STORAGE_FORMS.items():
        actual = prepare_channel(store(original), normalization, filters=filters).array
        assert np.percentile(np.abs(actual - expected), 99.9) < 0.1, name


def test_cascade_candidates_do_not_depend_on_storage():
    original = np.where(BORDER, 0, ANGIOGRAM)
    expected = extract_artery_skeleton(prepare_channel(original, Normalization(scheme="mr")))
    assert len(expected) > 40
    for name in ("z-score", "positive fill", "wraparound"):
        image = prepare_channel(STORAGE_FORMS[name](original), Normalization(scheme="mr"))
        assert len(extract_artery_skeleton(image)) == pytest.approx(len(expected), abs=2), name


def test_bundled_mask_does_not_depend_on_storage(bundled_predictor, expected_mask):
    stored_scans = {name: store(ANGIOGRAM) for name, store in STORAGE_FORMS.items()}
    stored_scans["NaN fill"] = np.where(BORDER, np.nan, ANGIOGRAM)
    for name, stored in stored_scans.items():
        mask = bundled_predictor.predict(make_image(stored)).label_map.array > 0
        assert compute_dice(mask, expected_mask) > 0.97, name


def test_arteries_are_segmented_in_thresholded_scan(bundled_predictor, expected_mask):
    thresholded = np.where(ANGIOGRAM > 280, ANGIOGRAM, 0)
    mask = bundled_predictor.predict(make_image(thresholded)).label_map.array > 0
    assert compute_dice(mask, expected_mask) > 0.9


@pytest.mark.parametrize(
    "stored",
    [
        CT,
        CT + 1024,
        (CT - CT.mean()) / CT.std(),
        np.clip(CT / 600, 0, 1),
        np.where(BORDER, -3024, CT),
    ],
    ids=["HU", "offset", "z-score", "windowed", "padded"],
)
def test_bundled_model_rejects_ct_on_any_scale(bundled_predictor, stored):
    with pytest.raises(CVUNetError, match="looks like CT"):
        bundled_predictor.prepare(make_image(stored))


@pytest.mark.parametrize("offset", [0, 1000, 1024])
def test_ct_offset_is_removed_with_and_without_air(offset):
    for channel in (CT, CT[AIRLESS]):
        np.testing.assert_allclose(restore_channel(channel + offset, "ct"), channel, atol=1e-3)


def test_ct_window_planned_with_an_offset_still_applies_to_stored_values():
    normalization = Normalization(scheme="ct", window=(1000, 1500), mean=1060, std=80)
    expected = (np.clip(CT + 1024, 1000, 1500) - 1060) / 80
    np.testing.assert_allclose(
        prepare_channel(CT + 1024, normalization).array[0], expected, atol=0.01
    )


def test_ct_dataset_is_planned_in_hounsfield_units_and_rejects_other_scales():
    label = np.uint8(VESSELS)
    write_dataset("Offset", [(CT + 1024, label), (CT, label)], channels=["scan"])
    plans = cvunet.plan_and_preprocess("Offset", configurations=["3d_fast"])
    preprocessing = plans.get_configuration("3d_fast").preprocessing
    assert preprocessing.normalization[0].mean == pytest.approx(35, abs=30)
    fingerprint = extract_fingerprint(Workspace.open("Offset"))
    for accepted in (CT, CT[AIRLESS], CT.clip(-100, 700)):
        check_hounsfield_scale(read_scan([make_image(accepted)]), fingerprint, preprocessing)
    for rejected in (CT / 1000, np.uint8(CT.clip(0, 510) / 2)):
        with pytest.raises(CVUNetError, match="not CT in Hounsfield units"):
            check_hounsfield_scale(read_scan([make_image(rejected)]), fingerprint, preprocessing)
    write_dataset("Mixed", [(CT, label), (CT / 1000, label)], channels=["CTA"])
    with pytest.raises(CVUNetError, match=r"\['case_1'\] are not in Hounsfield"):
        extract_fingerprint(Workspace.open("Mixed"))


def test_training_cases_are_restored_before_fingerprinting_and_caching():
    original, label = np.where(BORDER, 0, ANGIOGRAM), np.uint8(VESSELS)
    stored = [original, np.where(BORDER, -1024, original), np.where(BORDER, 32767, original)]
    write_dataset("Stored", [(scan, label) for scan in stored])
    workspace = Workspace.open("Stored")
    channel = extract_fingerprint(workspace).channels[0]
    assert not channel.is_ct
    assert channel.tissue_share_range[0] == channel.tissue_share_range[1]
    preprocessing = Preprocessing(
        spacing_mm=(1, 1, 1), skip_air=True, normalization=[Normalization(scheme="mr")]
    )
    expected, *others = ensure_cache(workspace, workspace.dataset.training, preprocessing)
    for cached in others:
        np.testing.assert_array_equal(cached.load_array("image"), expected.load_array("image"))
