import copy
from itertools import product

import pytest
import torch
from torch import nn

from cvunet.core.errors import CVUNetError
from cvunet.runtime.devices import DeviceContext


@pytest.mark.parametrize("layer_class", [nn.Conv3d, nn.ConvTranspose3d])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (2, 2)])
def test_mixed_precision_gradients_are_correct_on_small_feature_maps(layer_class, kernel, stride):
    device_context = DeviceContext(torch.device("cpu"), torch.bfloat16)
    torch.manual_seed(0)
    exact = layer_class(32, 32, kernel, stride, (kernel - 1) // 2)
    mixed = device_context.prepare_for_training(copy.deepcopy(exact), channels_last=True)
    for shape in product((2, 3, 4, 5), (2, 3, 6), (2, 3, 5)):
        features = torch.randn(2, 32, *shape)
        with device_context.autocast():
            output = mixed(features)
            assert torch.is_autocast_enabled("cpu")
        weights = torch.randn(output.shape)
        (actual,) = torch.autograd.grad((output * weights).sum(), mixed.weight)
        (expected,) = torch.autograd.grad((exact(features) * weights).sum(), exact.weight)
        assert (actual - expected).norm() < 0.02 * expected.norm(), shape


def test_gpu_without_kernels_is_skipped_by_default_and_rejected_by_name(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert DeviceContext.select() == DeviceContext(torch.device("cuda", 0), torch.float16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert DeviceContext.select().is_cpu
    assert "capability 6.1" in caplog.text
    with pytest.raises(CVUNetError, match=r"no kernels below 7\.5"):
        DeviceContext.select("cuda")


def test_float32_disables_tf32_in_forward_and_backward_passes():
    device_context = DeviceContext.select("cpu", float32=True)
    for context in (device_context.autocast, device_context.enable_cudnn_benchmark):
        with context():
            assert not torch.backends.cudnn.allow_tf32
        assert torch.backends.cudnn.allow_tf32


def test_compilation_error_is_reported_and_other_errors_propagate():
    def fail_compilation(graph, inputs):
        raise RuntimeError("no C compiler")

    context = DeviceContext.select("cpu").enable_cudnn_benchmark
    with pytest.raises(CVUNetError, match="Omit --compile"), context():
        torch.compile(lambda tensor: tensor + 1, backend=fail_compilation)(torch.ones(2))
    with pytest.raises(RuntimeError, match="must match"), context():
        torch.ones(2) + torch.ones(3)
