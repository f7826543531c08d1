import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMANDS, edit_plans, read_mask, read_weights, save_array
from hypothesis import given, settings
from hypothesis import strategies as st

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.core.paths import BUNDLED_MODEL
from cvunet.evaluation.metrics import compute_dice
from cvunet.inference.model_directory import get_checkpoint_path
from cvunet.io.itk import to_image
from cvunet.morphology.masks import get_values_at
from cvunet.networks.compact import CompactUNet
from cvunet.planning.topology import plan_compact_network
from cvunet.preprocessing.bias_field import correct_bias_into, estimate_bias_field
from cvunet.synthesis.simple_phantom import make_phantom
from cvunet.synthesis.varied_phantom import make_varied_phantom
from cvunet.training.pretrained import load_pretrained


@pytest.fixture(scope="module")
def unseen_phantom():
    return make_varied_phantom((1000, 2))


def test_default_model_segments_unseen_phantom_under_shading(unseen_phantom, capsys):
    assert sum(file.stat().st_size for file in BUNDLED_MODEL.rglob("*")) < 5e6
    scan, spacing = unseen_phantom.image.array, unseen_phantom.image.grid.spacing_mm
    save_array(Path("in/plain.nii"), scan, spacing)
    save_array(
        Path("in/shaded.nii"), np.float32(scan * np.geomspace(7, 14, scan.shape[2])), spacing
    )
    assert COMMANDS["cvunet_predict"].load()(["-i", "in", "-o", "out"]) == 0
    assert "Model bundled" in capsys.readouterr().out
    plain, shaded = (read_mask(Path(f"out/{name}.nii.gz")) > 0 for name in ("plain", "shaded"))
    assert compute_dice(unseen_phantom.vessels.radius_mm > 0, plain) > 0.8
    assert get_values_at(plain, unseen_phantom.vessels.centerline).mean() > 0.7
    assert compute_dice(plain, shaded) > 0.9


def test_copy_rejects_ct_black_blood_and_scan_without_tree():
    predictor = cvunet.Predictor(shutil.copytree(BUNDLED_MODEL, "copy"))
    dark, bright = (make_phantom(0, shape=(48, 56, 56), black_blood=flag).image for flag in (1, 0))
    in_hounsfield = np.where(bright.array > 120, bright.array // 4 - 30, -1000)
    noise = np.random.default_rng(0).normal(300, 20, dark.grid.shape)
    for voxels, cause in (
        (in_hounsfield, "like CT"),
        (dark.array, "black-blood"),
        (noise, "no tree"),
    ):
        with pytest.raises(CVUNetError, match=f"{cause}.*cvunet_train"):
            predictor.predict(to_image(Volume(voxels, dark.grid)))


def test_weights_initialize_shallower_network_by_level(small_dataset):
    plans = edit_plans("Small", "frozen", source="tiny", schedule={"learning_rate": 1e-9})
    model = cvunet.train("Small", "3d_fast", 0, plans=plans, epochs=1, pretrained_weights="bundled")
    trained_model, bundled = read_weights(model), read_weights(BUNDLED_MODEL, "all")
    for name, source in (("stem.0", "stem.0"), ("decoder.0.0", "decoder.1.0")):
        np.testing.assert_allclose(
            *(
                weights[f"network.{key}.weight"]
                for weights, key in ((trained_model, name), (bundled, source))
            ),
            atol=1e-5,
        )


def test_weights_initialize_full_resolution_network():
    network = CompactUNet(plan_compact_network(3, np.ones(3), full_resolution=True), 1, 3)
    load_pretrained(network, get_checkpoint_path(BUNDLED_MODEL / "fold_all", "final"))
    bundled = read_weights(BUNDLED_MODEL, "all")
    assert network.encoder[3][0].weight.equal(bundled["network.encoder.2.0.weight"])
    assert network.decoder[0][0].weight.equal(bundled["network.decoder.0.0.weight"])


@settings(max_examples=8)
@given(st.floats(0.01, 1000), st.integers(0, 2))
def test_bias_correction_removes_scale_and_shading_and_keeps_contrast(scale, axis):
    grid = Grid.from_spacing((60, 60, 60), (3, 3, 3))
    scan = np.random.default_rng(0).normal(1, 0.03, grid.shape)
    scan[:, :6], scan[29:31, 29:31] = 0, 3
    shading = np.moveaxis(np.geomspace(0.5, 2, 60)[:, None, None], 0, axis)
    shaded, out = Volume(scan * shading * scale, grid), np.empty(grid.shape)
    correct_bias_into(out, shaded, *estimate_bias_field(shaded.array, grid))
    interior = np.s_[10:-10, 14:-10, 10:-10]
    np.testing.assert_allclose(out[interior] + 1, scan[interior], rtol=0.06)


def test_varied_phantoms_are_seeded_and_differ_in_protocol(unseen_phantom):
    cvunet.make_phantom_dataset("Varied", 2, test_cases=1, seed=1000, varied=True)
    label = read_mask(Path("raw/Varied/labelsTs/phantom_002.nii.gz"))
    np.testing.assert_array_equal(label > 0, unseen_phantom.vessels.radius_mm > 0)
    assert read_mask(Path("raw/Varied/labelsTr/phantom_001.nii.gz")).shape != label.shape
    with pytest.raises(CVUNetError, match="excludes `shape`"):
        cvunet.make_phantom_dataset("Other", varied=True, shape=(32, 32, 32))
