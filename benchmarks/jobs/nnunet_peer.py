"""Benchmark jobs for the parts of nnU-Net that have no command."""

import json
import os
import shutil
from pathlib import Path

import torch
from job_runner import dispatch_job, measure_seconds_per_item
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


def create_trainer(dataset: str) -> nnUNetTrainer:
    directory = Path(os.environ["nnUNet_preprocessed"], dataset)  # noqa: SIM112
    plans, description = (
        json.loads((directory / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json")
    )
    plans["continue_training"] = False
    trainer = nnUNetTrainer(plans, "3d_fullres", "all", description, torch.device("cpu"))
    trainer.initialize()
    return trainer


def save_untrained_model(dataset: str) -> dict[str, int]:
    """Save an nnU-Net model with random weights, which do not affect the prediction time."""
    trainer = create_trainer(dataset)
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    source = Path(trainer.preprocessed_dataset_folder_base)
    model = Path(trainer.output_folder_base)
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    shutil.copy(source / "nnUNetPlans.json", model / "plans.json")
    shutil.copy(source / "dataset.json", model)
    return {"parameters": sum(tensor.numel() for tensor in trainer.network.parameters())}


def time_loader(dataset: str, seconds: float) -> dict[str, object]:
    """Return the seconds per augmented patch over at least `seconds`, and the patch size."""
    trainer = create_trainer(dataset)
    training, validation = trainer.get_dataloaders()
    validation._finish()
    # Drain the prefetch queue, which would inflate the throughput.
    for _ in range(training.num_cached):
        next(training)
    patch_seconds = measure_seconds_per_item(training, seconds) / trainer.batch_size
    training._finish()
    return {"seconds": patch_seconds, "patch_size": trainer.configuration_manager.patch_size}


if __name__ == "__main__":
    dispatch_job(save_untrained_model, time_loader)
