"""Device and precision selection, and the preparation of networks for a device."""

import operator
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.runtime.winograd import enable_winograd


@dataclass(frozen=True)
class DeviceContext:
    """A device, the autocast `dtype` on it, and whether training uses `torch.compile`."""

    device: torch.device
    dtype: torch.dtype
    use_compile: bool = False

    @classmethod
    def select(
        cls, name: str | None = None, *, float32: bool = False, use_compile: bool = False
    ) -> "DeviceContext":
        """Select the device `name`; if None, a CUDA GPU that torch supports, else the CPU."""
        device = _parse_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if reason := _describe_missing_kernels(device):
            if name:
                raise CVUNetError(f"{reason} Use -device cpu, or a torch build for this GPU.")
            log.warning("%s The CPU is used instead.", reason)
            device = torch.device("cpu")
        return cls(device, torch.float32 if float32 else _select_fastest_dtype(device), use_compile)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the enclosed forward pass in `dtype`."""
        is_mixed = self.dtype != torch.float32
        autocast = torch.autocast(
            self.device.type, self.dtype if is_mixed else None, enabled=is_mixed
        )
        with self._restrict_tf32(), autocast:
            yield

    @contextmanager
    def _restrict_tf32(self) -> Iterator[None]:
        """Disable TF32 if `dtype` is float32: cuDNN would round operands to a 10-bit mantissa."""
        was_allowed = torch.backends.cudnn.allow_tf32
        torch.backends.cudnn.allow_tf32 = was_allowed and self.dtype != torch.float32
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = was_allowed

    @contextmanager
    def report_out_of_memory(self, advice: str) -> Iterator[None]:
        """Convert `torch.OutOfMemoryError` to a `CVUNetError` that ends with `advice`."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise CVUNetError(f"{self.device} ran out of memory. {advice}") from None

    @contextmanager
    def enable_cudnn_benchmark(self) -> Iterator[None]:
        """Enable cuDNN autotuning for a training step, and report its compilation errors.

        Prediction does not use autotuning, because its tiles have many different shapes.
        """
        was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with self._restrict_tf32():
                yield
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise CVUNetError(f"torch.compile failed ({cause}). Omit --compile.") from error
        finally:
            torch.backends.cudnn.benchmark = was_enabled

    def compile_network(self, network: nn.Module) -> Callable[..., Any]:
        """Return `network`, compiled if `use_compile` is set."""
        return torch.compile(network, dynamic=False) if self.use_compile else network

    def move_network(self, network: nn.Module, channels_last: bool) -> nn.Module:
        """Move `network` to the device. `channels_last` is unsupported and ignored on MPS."""
        is_mps = self.device.type == "mps"
        if channels_last or is_mps:
            layout = torch.contiguous_format if is_mps else torch.channels_last_3d
            for parameter in network.parameters():
                if parameter.ndim == 5:
                    parameter.data = parameter.data.to(memory_format=layout)
        return network.to(self.device)

    def prepare_for_prediction(self, network: nn.Module, channels_last: bool) -> nn.Module:
        """Move `network` to the device, and enable Winograd convolutions if it is a CPU."""
        network = self.move_network(network, channels_last)
        return enable_winograd(network) if self.is_cpu else network

    def prepare_for_training(self, network: nn.Module, channels_last: bool) -> nn.Module:
        """Move `network` to the device, and work around a oneDNN bug on the CPU.

        oneDNN's bfloat16 weight gradient is incorrect, though often finite, if the feature map is
        smaller than the kernel on any axis. Hooks run those convolutions in float32.
        """
        if self.is_cpu and self.dtype == torch.bfloat16:
            for layer in network.modules():
                if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                    layer.register_forward_pre_hook(_disable_autocast_for_small_input)
                    layer.register_forward_hook(_restore_autocast)
        return self.move_network(network, channels_last)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def _disable_autocast_for_small_input(layer: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    is_small = any(map(operator.lt, inputs[0].shape[2:], layer.kernel_size))
    layer.is_autocast_suspended = is_small and layer.training and torch.is_autocast_enabled("cpu")
    if not layer.is_autocast_suspended:
        return inputs[0]
    torch.set_autocast_enabled("cpu", False)
    return inputs[0].float()


def _restore_autocast(layer: Any, _: object, output: torch.Tensor) -> torch.Tensor:
    if not layer.is_autocast_suspended:
        return output
    torch.set_autocast_enabled("cpu", True)
    return output.bfloat16()


def _parse_device(name: str) -> torch.device:
    kind, _, suffix = name.lower().partition(":")
    counters = {"cpu": lambda: 1, "cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if kind not in counters or (suffix and not suffix.isdecimal()):
        raise CVUNetError(f"`device` must be cpu, cuda, cuda:N or mps, got '{name}'.")
    index = int(suffix or (os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else 0))
    if index >= (device_count := counters[kind]()):
        raise CVUNetError(
            f"There is no device {kind}:{index}; torch reports {device_count} of type {kind}. Use "
            "-device cpu, or fewer GPUs."
        )
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def _describe_missing_kernels(device: torch.device) -> str | None:
    """Return why torch cannot run on a GPU that is older than all of its compiled kernels."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    versions = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    min_version = min(map(int, versions), default=0)
    if 10 * major + minor >= min_version:
        return None
    return (
        f"{device} has compute capability {major}.{minor}, and torch {torch.__version__} has no "
        f"kernels below {min_version / 10}."
    )


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        # The CPU flag is not sufficient: oneDNN may be restricted to an older instruction set.
        return torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    return torch.float32
