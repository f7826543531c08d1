import numpy as np
import pytest
import torch
from helpers import make_oblique_grid
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference

from cvunet.core.geometry import (
    Volume,
    crop_with_padding,
    find_bounding_box,
    get_box_shape,
    get_box_start,
    make_full_box,
    shift_box,
)
from cvunet.inference import segmenter
from cvunet.inference.aggregation import WindowAggregator
from cvunet.inference.model_directory import ModelDirectory
from cvunet.inference.tiling import BlendedWindows, HaloTiles
from cvunet.inference.windows import add_mirroring
from cvunet.networks.compact import CompactUNet
from cvunet.networks.layers import copy_for_inference
from cvunet.planning.topology import plan_compact_network
from cvunet.preprocessing.pipeline import PreprocessedImage
from cvunet.preprocessing.resampling import resample
from cvunet.runtime.devices import DeviceContext

SHAPES = st.tuples(*[st.integers(1, 37)] * 3)


def assemble_blocks(tiling, function, image, find_foreground=lambda box: box):
    result = None
    for box, values in tiling.iterate_blocks(function, image, find_foreground):
        result = np.zeros((len(values), *image.shape[1:])) if result is None else result
        result[(..., *box)] = values
    return result


def copy_part(batch, part=()):
    return batch[(..., *part)].clone()


def make_noise(shape, channels=1):
    return np.random.default_rng(0).normal(size=(channels, *shape)).astype(np.float32)


@given(SHAPES, st.sampled_from([0.3, 0.75, 1.0]), st.integers(0, 1), st.integers(1, 3))
def test_tilings_preserve_identity_function(shape, step, margin, batch):
    image = np.random.default_rng(0).uniform(0, 0.5, (2, *shape)).astype(np.float32)
    halo = HaloTiles(np.array([2, 4, 4]), np.full(3, 3), 6000, margin)
    for tiling in (BlendedWindows((8, 12, 16), step, batch, margin), halo):
        np.testing.assert_allclose(assemble_blocks(tiling, copy_part, image), image, atol=1e-5)


@pytest.mark.parametrize(
    "tiling",
    [
        BlendedWindows((8, 8, 8), 0.5),
        HaloTiles(np.full(3, 2), np.full(3, 2), 4000),
    ],
)
def test_tilings_skip_air_and_cover_foreground(tiling):
    image = np.zeros((1, 50, 30, 30), np.float32)
    image[0, 3:6, 4:9, 20], image[0, 41, 22, 1:5] = 1, 0.4

    def find_foreground(box):
        part = find_bounding_box(image[0][box])
        return part and shift_box(part, get_box_start(box))

    np.testing.assert_allclose(
        assemble_blocks(tiling, copy_part, image, find_foreground), image, atol=1e-5
    )
    windows = tiling.list_windows(image.shape[1:], find_foreground)
    assert sum(np.prod(get_box_shape(box)) for box in windows) < image.size / 2


def test_halo_tiles_pad_symmetrically_within_receptive_field():
    tiling = HaloTiles(np.full(3, 8), np.full(3, 31), 10**9)
    assert tiling.list_windows((35, 50, 99), lambda box: box) == [np.s_[-2:38, -3:53, 0:104]]


@pytest.mark.parametrize("margin", [0, 1])
@pytest.mark.parametrize(
    ("depth", "slice_spacing_mm", "full_resolution"),
    [(2, 1, False), (3, 1, False), (2, 3, False), (2, 1, True)],
)
def test_halo_tiles_equal_single_pass(depth, slice_spacing_mm, full_resolution, margin):
    torch.manual_seed(0)
    plan = plan_compact_network(
        depth, np.array([slice_spacing_mm, 1, 1]), full_resolution=full_resolution
    )
    network = CompactUNet(plan, 1, 2)
    for _ in range(30):
        network(torch.randn(2, 1, 16, 16, 16))
    stride, image = network.plan.total_stride, make_noise(shape := (29, 37, 141))
    (whole,) = HaloTiles(stride, network.compute_halo(margin), 10**9).list_windows(
        shape, lambda box: box
    )
    expected = (
        network.eval()(torch.from_numpy(crop_with_padding(image, whole))[None])[0].detach().numpy()
    )
    expected = crop_with_padding(expected, shift_box(make_full_box(shape), -get_box_start(whole)))
    tiling = HaloTiles(stride, network.compute_halo(margin), 110_000, margin)
    assert len(tiling.list_windows(image.shape[1:], lambda box: box)) > 1
    np.testing.assert_allclose(
        assemble_blocks(tiling, copy_for_inference(network), image), expected, atol=1e-4
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_blended_windows_match_monai(classes):
    torch.manual_seed(0)
    layers = torch.nn.Conv3d(1, classes, 3, padding=1), torch.nn.InstanceNorm3d(classes)
    network, image = torch.nn.Sequential(*layers), make_noise((14, 21, 40))
    with torch.no_grad():
        batch = torch.from_numpy(image)[None]
        logits = sliding_window_inference(batch, (8, 12, 16), 1, network, 0.25, "gaussian")
    tiling = BlendedWindows((8, 12, 16), 0.75)
    blended = assemble_blocks(tiling, lambda windows: network(windows).softmax(dim=1)[:, 1:], image)
    np.testing.assert_allclose(blended, logits.softmax(dim=1)[0, 1:], atol=1e-4)


def test_add_mirroring_swaps_left_and_right_outputs():
    def split_sides(batch):
        left = (torch.arange(4) >= 2) * batch
        return torch.cat([left, batch - left], dim=1)

    batch = torch.rand(1, 1, 3, 3, 4)
    torch.testing.assert_close(
        add_mirroring(split_sides, (0, 2), [1, 0])(batch), split_sides(batch)
    )


def test_add_mirroring_returns_requested_part():
    batch, part = torch.rand(1, 1, 6, 7, 8), np.s_[1:3, 2:7, 0:5]
    tile = add_mirroring(copy_part, (0, 1, 2), [0])(batch, part=part)
    torch.testing.assert_close(tile, copy_part(batch, part))


@pytest.mark.parametrize("blended", [False, True])
@pytest.mark.parametrize("source_shape", [(50, 31, 97), (21, 60, 40)])
def test_blockwise_resampling_equals_whole_volume_resampling(
    trained_model, monkeypatch, source_shape, blended
):
    model = ModelDirectory.open(trained_model)
    network = model.load_network(model.find_weights()["0"])
    network = torch.nn.Sequential(network) if blended else network
    monkeypatch.setattr(segmenter, "TILE_BYTES", 6e6)
    description = model.description
    engine = segmenter.Segmenter(
        [network],
        description.make_trainer(),
        description.labels,
        DeviceContext.select("cpu", float32=True),
    )
    grid = make_oblique_grid((36, 44, 70))
    image, foreground_mask = (
        Volume(4 * make_noise(grid.shape), grid),
        Volume(np.ones((1, 1, 1), bool), grid.resize((1, 1, 1))),
    )
    whole = engine.predict_foreground(PreprocessedImage(image, foreground_mask, grid))
    assert whole.std() > 0.01
    source = grid.resize(source_shape)
    expected = resample(Volume(whole, grid), source, "linear").array
    np.testing.assert_allclose(
        engine.predict_foreground(PreprocessedImage(image, foreground_mask, source)),
        expected,
        atol=1e-3,
    )


def test_aggregator_clips_windows_and_bounds_total_weight():
    aggregator, weights = WindowAggregator(np.s_[0:1, 0:1, 2:6]), torch.ones(1, 1, 3)
    aggregator.add_window(np.s_[0:1, 0:1, 1:4], torch.full((1, 1, 1, 3), 2.0), weights)
    aggregator.add_window(np.s_[0:1, 0:1, 3:6], torch.full((1, 1, 1, 3), 6.0), 3 * weights)
    assert aggregator.normalize_box(np.s_[0:1, 0:1, 2:4], min_weight=2).ravel().tolist() == [1, 5]
    assert aggregator.normalize_box(aggregator.box).ravel().tolist() == [1, 5, 6, 6]
