"""Benchmark jobs for the parts of cvunet that have no command, and that generate inputs."""

import sys
from itertools import count
from pathlib import Path

import numpy as np
from job_runner import dispatch_job, measure_seconds_per_item, time_call

import cvunet
from cvunet.cli.common import configure_allocator
from cvunet.core.geometry import Volume, make_box
from cvunet.core.labels import LabelSet
from cvunet.core.plans import Normalization, Preprocessing, Sampling
from cvunet.datasets.cache import ensure_cache
from cvunet.datasets.workspace import Workspace
from cvunet.evaluation.metrics import compute_dice, compute_surface_distances_mm
from cvunet.io.images import read_label_map, read_scan, read_volume, write_volume
from cvunet.io.label_maps import read_label_pair
from cvunet.morphology.masks import find_points
from cvunet.morphology.postprocessing import apply_postprocessing
from cvunet.planning.default_recipe import DEFAULT_GPU_MEMORY_GB, make_default_plans
from cvunet.planning.fingerprinting import extract_fingerprint
from cvunet.planning.paper_recipe import FILTERS, POSTPROCESSING
from cvunet.preprocessing.pipeline import preprocess_scan


def describe_device() -> dict[str, str]:
    from cvunet.runtime.devices import DeviceContext

    return {"device": str(DeviceContext.select("cpu"))}


def save_untrained_model(
    dataset: str, configuration: str, class_count: int, model: str
) -> dict[str, int]:
    """Save random weights for the network that `dataset` would get with `class_count` classes."""
    from cvunet.inference.model_directory import (
        DESCRIPTION_FILE,
        ModelDescription,
        get_checkpoint_path,
        get_fold_directory,
    )
    from cvunet.runtime.checkpoints import export_network_tensors, write_tensors

    fingerprint = extract_fingerprint(Workspace.open(dataset))
    labels = LabelSet.from_names({f"artery {value}": value for value in range(1, class_count)})
    classes = fingerprint.classes * (class_count - 1)
    fingerprint = fingerprint.copy_with(labels=labels, classes=classes)
    plans = make_default_plans(fingerprint, DEFAULT_GPU_MEMORY_GB)
    description = ModelDescription(
        dataset=plans.dataset,
        trainer="CVUNetTrainer",
        plans_name="default",
        configuration_name=configuration,
        channels=plans.channels,
        labels=labels,
        configuration=plans.get_configuration(configuration),
        fingerprint=fingerprint,
    )
    description.save(Path(model, DESCRIPTION_FILE))
    network = description.make_trainer().build_network()
    weights = get_checkpoint_path(get_fold_directory(Path(model), "all"), "final")
    write_tensors(weights, export_network_tensors(network))
    return {"parameters": sum(tensor.numel() for tensor in network.parameters())}


def train_swin(dataset: str, model: str) -> None:
    """Train SwinUNETR for 120 steps at its minimum patch size, which suffices to find vessels."""
    configure_allocator()
    plans = cvunet.plan_and_preprocess(dataset)
    planned = plans.get_configuration("3d_fast")
    small = planned.copy_with(
        patch_size=(32, 32, 64),
        batch_size=1,
        sampling=Sampling(foreground_share=0.85),
        schedule=planned.schedule.copy_with(steps_per_epoch=120, learning_rate=5e-3),
    )
    plans = plans.copy_with(configurations={"3d_fast": small})
    Workspace.open(dataset).save_plans("small", plans, overwrite=True)
    options = {"trainer": "SwinUNETRTrainer", "plans": "small", "overwrite": True}
    cvunet.train(dataset, "3d_fast", "all", epochs=1, output=model, **options)


def write_swin_inputs(
    model: str, scan: str, label: str, window: list[int], size: list[int], directory: str
) -> None:
    """Set the patch size of `model` to `window`, and write both engines' inputs to `directory`.

    They are a block of `size` around the label's centroid, raw and preprocessed, its label, and
    the network's state dict.
    """
    import torch

    from cvunet.inference.model_directory import DESCRIPTION_FILE, ModelDirectory

    model_directory = ModelDirectory.open(model)
    planned = model_directory.description.configuration
    settings = planned.preprocessing.copy_with(skip_air=False)
    widened = planned.copy_with(patch_size=window, preprocessing=settings)
    model_directory.description.copy_with(configuration=widened).save(
        model_directory.path / DESCRIPTION_FILE
    )
    torch.save(
        model_directory.load_network(model_directory.find_weights()["all"]).state_dict(),
        f"{directory}/weights.pt",
    )
    reference_map = read_label_map(Path(label)).to_canonical()
    start = find_points(reference_map.array).mean(axis=0) - np.divide(size, 2)
    start = np.clip(start, 0, np.subtract(reference_map.grid.shape, size)).astype(int)
    box = make_box(start, start + size)
    block = read_volume(Path(scan)).to_canonical().crop(box)
    normalized = (
        preprocess_scan([block.array], block.grid, settings).image.array[0].astype(np.float32)
    )
    write_volume(Path(directory, "block.nii.gz"), block)
    write_volume(Path(directory, "normalized.nii"), Volume(normalized, block.grid))
    write_volume(Path(directory, "label.nii.gz"), reference_map.crop(box))


def time_prediction(model: str, scan: str, masks: str) -> dict[str, float]:
    """Time `predict_folder` as the command runs it, excluding model loading."""
    configure_allocator()
    predictor = cvunet.Predictor(model, device="cpu")
    result, seconds = time_call(
        lambda: cvunet.predict_folder(predictor, scan, masks, overwrite=True)
    )
    if result.failed:
        sys.exit("\n".join(result.failed.values()))
    return {"seconds": seconds}


def compute_foreground_dice(reference: str, prediction: str) -> dict[str, float | None]:
    expected, predicted = read_label_pair(Path(reference), Path(prediction))
    return {"dice": compute_dice(expected.array > 0, predicted.array > 0)}


def compute_label_dice(references: str, predictions: str) -> dict[str, list[float]]:
    summary = cvunet.evaluate(
        references, predictions, Path(predictions, "evaluation"), overwrite=True
    )
    return {"dice": [entry["dice"]["mean"] for entry in summary["labels"].values()]}


def time_surface_distances(reference: str, prediction: str) -> dict[str, float]:
    expected, predicted = read_label_pair(Path(reference), Path(prediction))
    masks, grid = (expected.array > 0, predicted.array > 0), expected.grid
    (asd, hd95), seconds = time_call(lambda: compute_surface_distances_mm(*masks, grid))
    return {"seconds": seconds, "asd": asd, "hd95": hd95}


def time_loader(dataset: str, patch_size: list[int], seconds: float) -> dict[str, float]:
    """Return the seconds per augmented patch of `patch_size`, over at least `seconds`."""
    from cvunet.core.parallel import count_usable_cores
    from cvunet.dataloading.batch_source import BatchSource
    from cvunet.dataloading.patch_sampling import PatchSampler
    from cvunet.runtime.devices import DeviceContext

    configure_allocator()
    workspace = Workspace.open(dataset)
    plans = workspace.load_plans("default")
    planned = plans.get_configuration("3d_fullres").copy_with(patch_size=patch_size)
    cases = ensure_cache(workspace, workspace.dataset.training, planned.preprocessing)
    sampler = PatchSampler(cases, planned, plans.labels, 0)
    source = BatchSource(sampler, 2, DeviceContext.select("cpu"), worker_count=count_usable_cores())
    batches = map(source.get_batch, count())
    return {"seconds": measure_seconds_per_item(batches, seconds) / 2}


def time_preprocessing(scan: str, peer_result: str) -> dict[str, float]:
    """Time the paper's filters, and return the mean absolute difference from `peer_result`."""
    source = read_scan([scan])
    settings = Preprocessing(
        spacing_mm=tuple(source.grid.spacing_mm),
        skip_air=False,
        filters=FILTERS,
        normalization=(Normalization(scheme="zscore"),),
    )
    preprocessed, seconds = time_call(
        lambda: preprocess_scan(source.channels, source.grid, settings)
    )
    planes = zip(preprocessed.image.array[0], np.load(peer_result, mmap_mode="r"), strict=True)
    difference = np.mean([np.abs(plane - peer_plane).mean() for plane, peer_plane in planes])
    return {"seconds": seconds, "difference": float(difference)}


def time_postprocessing(mask: str, peer_result: str) -> dict[str, float | None]:
    """Time the paper's postprocessing, and return the Dice with `peer_result`."""
    voxels = read_label_map(Path(mask)).array
    # Trigger the lazy imports first, since the peer's time excludes imports too.
    apply_postprocessing(voxels[:2, :2, :2], POSTPROCESSING)
    result, seconds = time_call(lambda: apply_postprocessing(voxels, POSTPROCESSING))
    return {"seconds": seconds, "dice": compute_dice(result > 0, np.load(peer_result))}


if __name__ == "__main__":
    dispatch_job(
        describe_device,
        save_untrained_model,
        train_swin,
        write_swin_inputs,
        time_prediction,
        compute_foreground_dice,
        compute_label_dice,
        time_surface_distances,
        time_loader,
        time_preprocessing,
        time_postprocessing,
    )
