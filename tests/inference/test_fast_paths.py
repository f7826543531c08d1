"""Equivalence of each optimized implementation and its reference implementation."""

import copy

import numpy as np
import pytest
import torch
from helpers import compute_max_difference, read_weights
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.exposure import equalize_adapthist
from torch import nn

import cvunet
from cvunet.core.geometry import ceil_divide
from cvunet.networks.compact import CompactUNet
from cvunet.networks.swin import optimize_for_inference
from cvunet.planning.topology import plan_compact_network
from cvunet.preprocessing.equalization import equalize_slice
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.winograd import CpuConvolution, enable_winograd


@given(st.integers(1, 20), st.integers(1, 2), st.booleans(), st.booleans())
def test_winograd_matches_direct_convolution(depth, batch, bias, channels_last):
    torch.manual_seed(depth)
    reference = nn.Sequential(nn.Conv3d(16, 18, 3, padding=1, bias=bias)).requires_grad_(False)
    reference[0].register_forward_hook(lambda layer, _, output: output * layer.weight.norm() / 3)
    features = torch.randn(batch, 16, depth, 31, 33)
    features = features.to(memory_format=torch.channels_last_3d) if channels_last else features
    optimized = enable_winograd(copy.deepcopy(reference))
    assert type(optimized[0]) is CpuConvolution
    torch.testing.assert_close(optimized(features), reference(features), atol=1e-4, rtol=0)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 1)])
def test_compact_matrix_products_match_layers(spacing):
    network = CompactUNet(plan_compact_network(2, np.array(spacing)), 2, 3)
    outputs = []
    for layer in (network.decoder[0], network.stem):
        layer.register_forward_hook(lambda *call: outputs.insert(0, call[-1]))
    logits = network(torch.randn(2, 2, 8, 12, 16))
    torch.testing.assert_close(logits, network.head(network.merge(torch.cat(outputs, dim=1))))


@pytest.mark.parametrize("shape", [(2, 1, 32, 32, 64), (1, 1, 64, 32, 32)])
def test_optimized_swin_matches_monai(shape):
    from monai.networks.nets import SwinUNETR

    torch.manual_seed(0)
    reference, image = SwinUNETR(1, 2, feature_size=12).eval(), torch.randn(shape)
    for name, parameter in reference.named_parameters():
        if "attn" in name:
            nn.init.normal_(parameter, std=0.3)
    with torch.inference_mode():
        optimized = optimize_for_inference(copy.deepcopy(reference))
        torch.testing.assert_close(optimized(image), reference(image), atol=2e-3, rtol=0)


def test_optimized_swin_halves_bfloat16_error():
    from monai.networks.nets import SwinUNETR

    torch.manual_seed(0)
    reference, image = SwinUNETR(1, 2, feature_size=12).eval(), 3 + torch.randn(1, 1, 32, 32, 64)
    device_context = DeviceContext(torch.device("cpu"), torch.bfloat16)
    optimized = device_context.prepare_for_prediction(
        optimize_for_inference(copy.deepcopy(reference)), channels_last=False
    )
    with torch.inference_mode():
        exact = reference(image)
        with device_context.autocast():
            optimized_error, reference_error = (
                (network(image) - exact).abs().mean() for network in (optimized, reference)
            )
    assert optimized_error < 0.5 * reference_error


@given(st.integers(90, 300), st.integers(90, 300), st.sampled_from([0, 0.03, 0.1]))
def test_equalize_slice_matches_scikit_image(rows, columns, clip_limit):
    plane = ndimage.gaussian_filter(np.random.default_rng(rows).gamma(1, 1, (rows, columns)), 1)
    plane[: rows // 3] *= 0.05
    plane = ((plane - plane.min()) / np.ptp(plane)).astype(np.float32)
    expected = equalize_adapthist(plane, ceil_divide(np.array(plane.shape), 4), clip_limit)
    assert np.abs(equalize_slice(700 * plane - 9, 4, clip_limit) - expected).mean() < 0.01


def test_compilation_preserves_weights_and_cudnn_setting(small_dataset, monkeypatch):
    graphs, compile_ = [], torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch,
        "compile",
        lambda network, **options: compile_(network, backend=record_graph, **options),
    )
    options = {"plans": "tiny", "epochs": 1, "float32": True, "device": "cpu"}
    models = [
        cvunet.train("Small", "3d_fast", 0, compiled=compiled, output=str(compiled), **options)
        for compiled in (False, True)
    ]
    assert len(graphs) == 1
    assert compute_max_difference(*map(read_weights, models)) < 1e-5
    assert not torch.backends.cudnn.benchmark
