"""Trainers, each of which declares an architecture and its defaults but no training loop."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import ClassVar

import numpy as np
from torch import nn

from cvunet.core.errors import CVUNetError, make_unknown_name_error
from cvunet.core.plans import Configuration, NetworkPlan, Optimizer
from cvunet.networks.cascade import CascadeNetwork
from cvunet.networks.compact import CompactUNet
from cvunet.networks.layers import copy_for_inference, init_background_bias
from cvunet.networks.residual import ResidualUNet

ENTRY_POINT_GROUP = "cvunet.trainers"


@dataclass(frozen=True)
class Trainer:
    """The base class that declares a network architecture and its training defaults.

    Subclass it, implement `build_network`, and register the subclass in the entry-point group
    `cvunet.trainers`. Override `optimizer` and `learning_rate` to change the defaults.

    Args:
        configuration: The settings of the model, from the plans.
        channels: The number of input channels.
        classes: The number of output classes, including the background.

    Attributes:
        side_multiple: Every side of a patch is rounded up to a multiple of this, in voxels.
        smallest_side: The minimum side of a patch, in voxels.
        channels_last: Whether the network runs in the channels-last memory format.
    """

    configuration: Configuration
    channels: int
    classes: int

    side_multiple: ClassVar[int] = 16
    smallest_side: ClassVar[int] = 32
    channels_last: ClassVar[bool] = False

    def build_network(self) -> nn.Module:
        """Build an untrained network.

        Returns:
            A module that maps batch × channels × z × y × x to logits with `classes` channels,
            or for deep supervision to a list of logits, finest first.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def copy_for_prediction(self, network: nn.Module) -> nn.Module:
        """Copy a network and optimize the copy for inference.

        Args:
            network: A module from `build_network`. It is not modified.

        Returns:
            An equivalent module in evaluation mode, which need not be trainable.
        """
        return copy_for_inference(network)

    @property
    def learning_rate(self) -> float:
        """Return the learning rate that applies if the plans specify none."""
        return 1e-3

    @property
    def optimizer(self) -> Optimizer:
        """Return the optimizer that applies if the plans specify none."""
        return "adamw"

    @property
    def patch_multiple(self) -> np.ndarray:
        """Return the required divisor of the patch size per axis (z, y, x)."""
        return np.full(3, self.side_multiple)

    @property
    def min_patch_size(self) -> np.ndarray:
        """Return the minimum patch size per axis (z, y, x)."""
        return np.full(3, self.smallest_side)


def _select_optimizer(plan: NetworkPlan) -> tuple[Optimizer, float]:
    """Return the default optimizer and learning rate for the network that `plan` describes."""
    if plan.kind == "residual":
        return "adamw", 1e-3
    return ("soap", 1e-2) if plan.has_strided_stem else ("muon", 6e-3)


class CVUNetTrainer(Trainer):
    """The network that the plans describe."""

    channels_last = True

    def build_network(self) -> nn.Module:
        plan = self.configuration.network
        architecture = CompactUNet if plan.kind == "compact" else ResidualUNet
        return architecture(plan, self.channels, self.classes)

    @property
    def optimizer(self) -> Optimizer:
        return _select_optimizer(self.configuration.network)[0]

    @property
    def learning_rate(self) -> float:
        return _select_optimizer(self.configuration.network)[1]

    @property
    def patch_multiple(self) -> np.ndarray:
        return self.configuration.network.total_stride

    @property
    def min_patch_size(self) -> np.ndarray:
        return 2 * self.patch_multiple


class AneurysmCascadeTrainer(CVUNetTrainer):
    """The screening network and the U-Net that the plans' cascade describes."""

    def build_network(self) -> nn.Module:
        return CascadeNetwork(self.configuration, self.channels)


class UNetTrainer(Trainer):
    """MONAI's U-Net (Ronneberger et al. 2015, in the form of Kerfoot et al. 2019)."""

    channels_last = True
    learning_rate = 3e-3

    def build_network(self) -> nn.Module:
        from monai.networks.nets import UNet

        features, strides = (16, 32, 64, 128, 256), (2, 2, 2, 2)
        return UNet(
            3, self.channels, self.classes, features, strides, num_res_units=2, norm="batch"
        )


class VNetTrainer(Trainer):
    """MONAI's V-Net (Milletari et al. 2016)."""

    channels_last = True
    learning_rate = 5e-3

    def build_network(self) -> nn.Module:
        from monai.networks.nets import VNet

        # V-Net repeats its input to 16 features, so the channel count must divide 16.
        is_divisor = 16 % self.channels == 0
        network = VNet(3, self.channels if is_divisor else 16, self.classes)
        # Initialize the output bias: V-Net's small head learns the class imbalance slowly.
        init_background_bias(network.out_tr.conv2)
        return network if is_divisor else nn.Sequential(nn.Conv3d(self.channels, 16, 1), network)


class UNETRTrainer(Trainer):
    """MONAI's UNETR (Hatamizadeh et al. 2022)."""

    learning_rate = 5e-4

    def build_network(self) -> nn.Module:
        from monai.networks.nets import UNETR

        return UNETR(self.channels, self.classes, self.configuration.patch_size)


class SwinUNETRTrainer(Trainer):
    """MONAI's SwinUNETR (Hatamizadeh et al. 2021)."""

    side_multiple = 32

    def build_network(self) -> nn.Module:
        from monai.networks.nets import SwinUNETR

        return SwinUNETR(self.channels, self.classes, use_flash_attention=True)

    def copy_for_prediction(self, network: nn.Module) -> nn.Module:
        from cvunet.networks.swin import optimize_for_inference

        return optimize_for_inference(copy_for_inference(network))

    @property
    def min_patch_size(self) -> np.ndarray:
        """Return a size that leaves instance norm more than one voxel at the bottleneck."""
        return np.array([32, 32, 64])


_PLANNED_TRAINERS = CVUNetTrainer, AneurysmCascadeTrainer
_MONAI_TRAINERS = UNetTrainer, VNetTrainer, UNETRTrainer, SwinUNETRTrainer
BUILT_IN_TRAINERS: dict[str, type[Trainer]] = {
    trainer.__name__: trainer for trainer in (*_PLANNED_TRAINERS, *_MONAI_TRAINERS)
}


def find_trainer(name: str) -> type[Trainer]:
    """Return the built-in or entry-point trainer called `name`, never importing it as a module."""
    if name in BUILT_IN_TRAINERS:
        return BUILT_IN_TRAINERS[name]
    installed = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        location = f"cvunet or the '{ENTRY_POINT_GROUP}' entry points of installed packages"
        raise make_unknown_name_error("trainer", name, [*BUILT_IN_TRAINERS, *installed], location)
    trainer = installed[name].load()
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise CVUNetError(f"The entry point {installed[name].value} must subclass cvunet.Trainer.")
    return trainer
