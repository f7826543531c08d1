"""One cascade stage as a training task. Validation runs on the whole cascade, after both stages."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from cvunet.core.plans import Loss
from cvunet.dataloading.voi_sampling import VoiSampler
from cvunet.networks.cascade import ScreeningResNet
from cvunet.runtime.distributed import DistributedContext
from cvunet.training.losses import compute_segmentation_loss


@dataclass
class VoiTask:
    """Trains a classifier on one label per VOI, or any other network on the VOI's mask."""

    network: nn.Module
    sampler: VoiSampler
    settings: Loss
    distributed: DistributedContext

    def get_sample(self, index: int) -> tuple[np.ndarray, ...]:
        image, mask, is_positive = self.sampler(index)
        is_classifier = isinstance(self.network, ScreeningResNet)
        return image, np.full((1, 1, 1), is_positive, np.uint8) if is_classifier else mask

    def compute_loss(self, output: Any, *targets: torch.Tensor) -> torch.Tensor:
        has_ignored = self.sampler.has_ignored
        return compute_segmentation_loss(
            output, targets[0], None, self.settings, self.distributed, has_ignored=has_ignored
        )
