"""Compare `3d_fullres` on a GPU with MONAI's DynUNet and nnU-Net's network, each with its recipe.

All three get the same patches from cvunet's batch source, so only the steps are compared. The
script generates its own phantoms and requires no network access and no file-format library: only
torch, numpy, scipy, pydantic, safetensors, tqdm, matplotlib, monai and
dynamic-network-architectures.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from monai.inferers import sliding_window_inference
from monai.losses import DeepSupervisionLoss, DiceCELoss
from monai.networks.nets import DynUNet
from torch import nn

from cvunet.core.labels import LabelSet
from cvunet.core.plans import Configuration, Loss, Normalization, Preprocessing, Sampling, Schedule
from cvunet.dataloading.batch_source import BatchSource
from cvunet.dataloading.patch_sampling import PatchSampler
from cvunet.inference.segmenter import Segmenter
from cvunet.networks.trainers import CVUNetTrainer
from cvunet.planning import decisions, topology
from cvunet.preprocessing.pipeline import preprocess_scan
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.distributed import SINGLE_PROCESS
from cvunet.synthesis.simple_phantom import DEFAULT_SPACING_MM, make_phantom
from cvunet.training.loop import LoopSettings, TrainingLoop
from cvunet.training.losses import compute_segmentation_loss
from cvunet.training.state import RunState

LABELS = LabelSet.from_names({"vessel": 1})
BATCH_SIZE, CASE_COUNT = 2, 4
PREPROCESSING = Preprocessing(
    spacing_mm=DEFAULT_SPACING_MM, skip_air=True, normalization=(Normalization(scheme="zscore"),)
)
# The seconds per training step after autotuning, and a function that predicts a vessel mask.
type TrainingResult = tuple[float, Callable[[PhantomCase], np.ndarray]]


class PhantomCase:
    """A cubic phantom with the arrays of a cached case, in memory."""

    def __init__(self, seed: int, size: int) -> None:
        phantom = make_phantom(seed, shape=(size,) * 3)
        scan, centerline = ([phantom.image.array], phantom.image.grid), phantom.vessels.centerline
        self.preprocessed = preprocess_scan(*scan, PREPROCESSING)
        self.load_array = {
            "image": preprocess_scan(*scan, PREPROCESSING.copy_with(skip_air=False)).image.array,
            "classes": (phantom.vessels.radius_mm > 0).astype(np.uint8),
            "centrelines": np.column_stack([centerline, np.ones((len(centerline), 2), int)]),
            "lookalikes": np.zeros((0, 3), int),
        }.__getitem__


@dataclass(frozen=True)
class Benchmark:
    """Trains each network for `step_count` steps, and times the second half."""

    trainer: CVUNetTrainer
    sampler: PatchSampler
    device_context: DeviceContext
    step_count: int

    def read_clock(self) -> float:
        """Return the time in seconds, after all queued GPU work has finished."""
        if not self.device_context.is_cpu:
            torch.accelerator.synchronize()
        return time.perf_counter()

    def train_cvunet(self) -> TrainingResult:
        """Train the planned network with cvunet's training loop."""
        network = self.device_context.prepare_for_training(self.trainer.build_network(), True)
        task: Any = SimpleNamespace(network=network, get_sample=self.sampler)
        task.compute_loss = lambda *tensors: compute_segmentation_loss(*tensors, Loss())
        settings = LoopSettings.from_trainer(self.trainer, CASE_COUNT, SINGLE_PROCESS, None)
        state = RunState(seed=0, epochs=2, minutes=None, batch_size=BATCH_SIZE, data_digest="")
        with tempfile.TemporaryDirectory() as directory:
            context = Path(directory), self.device_context, SINGLE_PROCESS
            TrainingLoop(task, settings, state, *context).run(time.monotonic())
        first, second = state.history
        print(f"cvunet waited for data {second.data_wait_share:.0%} of the time")
        segmenter = Segmenter([network], self.trainer, LABELS, self.device_context)
        seconds = (second.seconds - first.seconds) / (second.step - first.step)
        return seconds, lambda case: segmenter.predict_classes(case.preprocessed) > 0

    def train_baseline(self, network: nn.Module) -> TrainingResult:
        """Train with Nesterov SGD, polynomial decay, deep supervision and float16.

        nnU-Net compiles its network by default, and MONAI does not.
        """
        device, is_gpu = self.device_context.device, not self.device_context.is_cpu
        torch.backends.cudnn.benchmark, is_nnunet = True, isinstance(network, PlainConvUNet)
        forward = torch.compile(network.to(device)) if is_nnunet and is_gpu else network.to(device)
        optimizer = torch.optim.SGD(network.parameters(), 1e-2, 0.99, 0, 3e-5, nesterov=True)
        scaler = torch.GradScaler(device.type, enabled=is_gpu)
        scale_loss = DiceCELoss(False, to_onehot_y=True, softmax=True, batch=True)
        compute_loss, warmup_steps = DeepSupervisionLoss(scale_loss), self.step_count // 2
        batches = BatchSource(self.sampler, BATCH_SIZE, self.device_context)
        for step in range(self.step_count):
            if step == warmup_steps:
                start_time = self.read_clock()
            image, classes, _ = batches.get_batch(step)
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / self.step_count) ** 0.9
            optimizer.zero_grad()
            with torch.autocast(device.type, enabled=is_gpu):
                scales = forward(image) if is_nnunet else list(forward(image).unbind(1))
                loss = compute_loss(scales, classes[:, None].float())
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(network.parameters(), 12)
            scaler.step(optimizer)
            scaler.update()
            loss.item()
        seconds = (self.read_clock() - start_time) / (self.step_count - warmup_steps)
        batches.close()

        def predict_mask(case: PhantomCase) -> np.ndarray:
            image = torch.from_numpy(case.load_array("image"))[None].to(device).float()
            window = self.trainer.configuration.patch_size
            with torch.inference_mode(), torch.autocast(device.type, enabled=is_gpu):
                logits = sliding_window_inference(image, window, 1, forward, 0.5, mode="gaussian")
            return (logits[0, 1] > logits[0, 0]).cpu().numpy()

        network.eval()
        if is_nnunet:
            network.decoder.deep_supervision = False
        return seconds, predict_mask


def make_configuration(patch_size: int, step_count: int) -> Configuration:
    """Return a `3d_fullres` configuration with a cubic patch and `step_count` steps in 2 epochs."""
    spacing = np.array(DEFAULT_SPACING_MM)
    choice = decisions.choose_augmentation((0, 1, 2), spacing, is_short=False, is_local=True)
    return Configuration(
        preprocessing=PREPROCESSING,
        network=topology.plan_residual_network(np.full(3, patch_size), spacing),
        memory_budget_gb=8,
        patch_size=(patch_size,) * 3,
        batch_size=BATCH_SIZE,
        sampling=Sampling(foreground_share=0.6),
        augmentation=choice[0],
        loss=Loss(),
        schedule=Schedule(epochs=2, steps_per_epoch=step_count // 2, weight_decay=0.05),
    )


def build_baselines(configuration: Configuration) -> dict[str, nn.Module]:
    """Build nnU-Net's network and MONAI's DynUNet with the planned stages."""
    stages = [(each.features, each.kernel, each.stride) for each in configuration.network.stages]
    features, kernels, strides = map(list, zip(*stages, strict=True))
    nnunet = PlainConvUNet(
        *(1, len(stages), features, nn.Conv3d, kernels, strides, 2, 2, 2),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )
    dynunet = DynUNet(
        3, 1, 2, kernels, strides, strides[1:], features, deep_supervision=True, res_block=True
    )
    return {"nnU-Net's network": nnunet, "MONAI's DynUNet": dynunet}


def main() -> None:
    """Print a Markdown table of training time, prediction time and Dice."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-device", default="cuda")
    parser.add_argument("--steps", type=int, default=600, help="the second half is timed")
    parser.add_argument("--patch", type=int, default=128, help="patch size, a multiple of 32")
    parser.add_argument("--scan", type=int, default=256, help="phantom size in voxels")
    parser.add_argument("--compile", action="store_true", help="also compile cvunet's network")
    arguments = parser.parse_args()
    device = DeviceContext.select(arguments.device, use_compile=arguments.compile)
    *cases, test_case = (PhantomCase(seed, arguments.scan) for seed in range(CASE_COUNT + 1))
    configuration = make_configuration(arguments.patch, arguments.steps)
    sampler = PatchSampler(cases, configuration, LABELS, 0)
    benchmark = Benchmark(CVUNetTrainer(configuration, 1, 2), sampler, device, arguments.steps)
    results = {"cvunet": benchmark.train_cvunet()}
    for name, network in build_baselines(configuration).items():
        results[name] = benchmark.train_baseline(network)
    print(f"Synthetic data, on {device}, {arguments.steps} steps each. The target speedup is 2×.\n")
    print("| | Step | cvunet's speedup | Scan | cvunet's speedup | Dice |\n" + "|---" * 6 + "|")
    reference, times = test_case.load_array("classes") > 0, {}
    for name, (step_seconds, predict_mask) in results.items():
        predict_mask(test_case)
        start_time, mask = benchmark.read_clock(), predict_mask(test_case)
        times[name] = step_seconds, benchmark.read_clock() - start_time
        pairs = zip(times[name], times["cvunet"], strict=True)
        cells = " | ".join(f"{seconds:.3f} s | {seconds / base:.1f}×" for seconds, base in pairs)
        dice = 2 * (mask & reference).sum() / (mask.sum() + reference.sum())
        print(f"| {name} | {cells} | {dice:.3f} |")


if __name__ == "__main__":
    main()
