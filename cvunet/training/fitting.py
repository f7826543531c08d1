"""Fitting the planned patch size and batch size to a trainer's network and the memory budget."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from cvunet.core.console import format_size_xyz
from cvunet.core.geometry import round_up
from cvunet.core.plans import Configuration
from cvunet.networks.trainers import CVUNetTrainer, Trainer
from cvunet.planning import topology


def fit_configuration(trainer: Trainer) -> Configuration:
    """Round the patch up to a size the network accepts, then reduce batch and patch to fit memory.

    A `CVUNetTrainer` is only rounded: the planner, or the user who edited the plans, has sized it.
    """
    planned = trainer.configuration
    multiple, min_size = trainer.patch_multiple, trainer.min_patch_size
    patch_size = round_up(np.maximum(planned.patch_size, min_size), multiple)
    batch_size, budget_gb = planned.batch_size, planned.memory_budget_gb
    if not isinstance(trainer, CVUNetTrainer):
        probe_size = tuple(round_up(min_size, multiple).tolist())
        probe = replace(trainer, configuration=planned.copy_with(patch_size=probe_size))
        network = probe.build_network()
        per_voxel, parameter_count = measure_activations(network, trainer.channels, probe_size)

        def is_within_budget(size: np.ndarray) -> bool:
            voxel_count = batch_size * math.prod(size)
            counts = per_voxel * voxel_count, parameter_count, trainer.classes * voxel_count
            return topology.estimate_training_bytes(*counts) <= budget_gb * topology.GIGABYTE

        while batch_size > topology.MIN_BATCH_SIZE and not is_within_budget(patch_size):
            batch_size -= 1
        spacing_mm = planned.preprocessing.spacing_mm
        patch_size = topology.shrink_to_fit(
            patch_size, spacing_mm, lambda _: multiple, is_within_budget, budget_gb, min_size
        )
    if (tuple(patch_size), batch_size) == (planned.patch_size, planned.batch_size):
        return planned
    batch = f"{batch_size} of {format_size_xyz(patch_size)} per step"
    reason = f"{batch}: fitted to {type(trainer).__name__} in {budget_gb:g} GB"
    fitted = planned.copy_with(patch_size=tuple(patch_size.tolist()), batch_size=batch_size)
    return fitted.copy_with(reasons={**planned.reasons, "patch": reason})


def measure_activations(
    network: nn.Module, channel_count: int, patch_size: tuple[int, ...]
) -> tuple[float, int]:
    """Return the values saved for the backward pass per input voxel, and the parameter count."""
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in network.parameters()}
    saved_sizes: dict[int, int] = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weight_addresses:
            saved_sizes[storage.data_ptr()] = storage.nbytes() // tensor.element_size()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        network.train()(torch.zeros(1, channel_count, *patch_size))
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return sum(saved_sizes.values()) / math.prod(patch_size), parameter_count
