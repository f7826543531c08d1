"""The plans that the recipes derive from a fingerprint."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cvunet.core.fingerprint import Fingerprint
from cvunet.core.geometry import Grid
from cvunet.networks.trainers import CVUNetTrainer
from cvunet.planning import topology
from cvunet.planning.default_recipe import make_default_plans
from cvunet.planning.paper_recipe import make_paper_plans
from cvunet.preprocessing.pipeline import preprocess_scan
from cvunet.training.fitting import measure_activations


@pytest.fixture(scope="module")
def fingerprint(_planned_root):
    return Fingerprint.load(
        _planned_root / "preprocessed" / "Dataset007_Small" / "fingerprint.json"
    )


def resize_fingerprint(fingerprint, shape, spacing):
    extent = tuple(np.multiply(shape, spacing))
    return fingerprint.copy_with(
        median_spacing_mm=spacing,
        fine_spacing_mm=spacing,
        median_extent_mm=extent,
        median_occupied_extent_mm=extent,
    )


@pytest.mark.parametrize(("side", "stride"), [(40, 1), (200, 2)])
def test_fast_network_has_full_resolution_stage_only_for_small_multiclass_scans(
    fingerprint, side, stride
):
    multiclass = fingerprint.copy_with(classes=fingerprint.classes * 2)
    for planned, expected in ((multiclass, stride), (fingerprint, 2)):
        fast = make_default_plans(
            resize_fingerprint(planned, (side,) * 3, (1, 1, 1)), 8
        ).get_configuration("3d_fast")
        assert fast.network.stages[0].stride == (expected,) * 3


@given(st.tuples(*[st.integers(5, 900)] * 3), st.tuples(*[st.floats(0.2, 4)] * 3), st.floats(3, 40))
def test_patch_size_is_valid_and_within_budget_for_any_geometry(
    fingerprint, shape, spacing, budget_gb
):
    plans = make_default_plans(resize_fingerprint(fingerprint, shape, spacing), budget_gb)
    for configuration in plans.configurations.values():
        assert not (configuration.patch_size % configuration.network.total_stride).any()
    full = plans.get_configuration("3d_fullres")
    required = topology.estimate_residual_bytes(full.network, full.patch_size, full.batch_size, 2)
    assert required <= budget_gb * topology.GIGABYTE


def test_memory_estimate_matches_saved_activations(fingerprint):
    full = make_default_plans(
        resize_fingerprint(fingerprint, (64,) * 3, (1,) * 3), 8
    ).get_configuration("3d_fullres")
    per_voxel, parameters = measure_activations(
        CVUNetTrainer(full, 1, 2).build_network(), 1, (32,) * 3
    )
    measured = topology.estimate_training_bytes(per_voxel * 2 * 128**3, parameters, 4 * 128**3)
    assert topology.estimate_residual_bytes(full.network, (128,) * 3, 2, 2) == pytest.approx(
        measured, rel=0.1
    )


def test_anisotropic_scans_get_in_plane_strides_and_rotation(fingerprint):
    plans = make_default_plans(
        resize_fingerprint(fingerprint, (92, 1024, 1024), (0.8, 0.264, 0.264)), 8
    )
    fast, full = plans.get_configuration("3d_fast"), plans.get_configuration("3d_fullres")
    assert fast.network.stages[0].stride == full.network.stages[1].stride == (1, 2, 2)
    assert full.network.stages[0].kernel == (1, 3, 3)
    assert full.augmentation.rotation_degrees[1:] == (0, 0)


def test_paper_recipe_filters_each_slice_and_standardizes_the_whole_scan(fingerprint):
    spacing = (0.8, 0.264, 0.264)
    plans = make_paper_plans(resize_fingerprint(fingerprint, (92, 1024, 1024), spacing), 24)
    settings = plans.get_configuration("3d_fullres").preprocessing
    scan = np.random.default_rng(0).rayleigh(50, (4, 48, 48))
    scan[1] *= 3
    image = (
        preprocess_scan([scan], Grid.from_spacing(scan.shape, spacing), settings)
        .image.array[0]
        .astype(float)
    )
    assert image.shape == scan.shape
    assert (image.mean(), image.std()) == pytest.approx((0, 1), abs=0.01)
    assert abs(image[1].mean() - image[0].mean()) < 0.3
    assert np.corrcoef(image[:, :-1].ravel(), image[:, 1:].ravel())[0, 1] > 0.6
    assert abs(np.corrcoef(image[:-1].ravel(), image[1:].ravel())[0, 1]) < 0.15


@pytest.mark.parametrize(
    ("shape", "spacing", "expected"),
    [
        ((92, 1024, 1024), (0.8, 0.264, 0.264), (64, 192, 192)),
        ((1024, 1024, 92), (0.264, 0.264, 0.8), (192, 192, 64)),
        ((32, 128, 1024), (0.8, 0.264, 0.264), (32, 128, 192)),
    ],
)
def test_paper_patch_follows_the_slice_axis_and_fits_the_scans(
    fingerprint, shape, spacing, expected
):
    plans = make_paper_plans(resize_fingerprint(fingerprint, shape, spacing), 24)
    assert plans.get_configuration("3d_fullres").patch_size == expected


@pytest.mark.parametrize("name", ["rescale_to_0_1", "rgb_to_0_1"])
def test_nnunet_channel_name_selects_the_normalization(fingerprint, name):
    named = fingerprint.copy_with(channels=[fingerprint.channels[0].copy_with(name=name)])
    settings = make_default_plans(named, 8).get_configuration("3d_fast").preprocessing
    scan = np.random.default_rng(0).integers(5, 200, (8, 8, 8))
    grid = Grid.from_spacing(scan.shape, settings.spacing_mm)
    expected = scan / 255 if name == "rgb_to_0_1" else (scan - scan.min()) / np.ptp(scan)
    np.testing.assert_allclose(
        preprocess_scan([scan], grid, settings).image.array[0], expected, atol=1e-3
    )
