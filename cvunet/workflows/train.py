"""Train one fold of one configuration: resolve the arguments, resume or start, and run."""

import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

from cvunet.core import paths
from cvunet.core.console import format_count, format_duration, format_size_xyz, log
from cvunet.core.plans import Fold
from cvunet.core.storage import PathLike
from cvunet.datasets.dataset import DatasetName
from cvunet.datasets.folds import parse_fold
from cvunet.datasets.workspace import Workspace, get_plans_name
from cvunet.inference.model_directory import get_checkpoint_path, get_fold_directory
from cvunet.inference.tasks import get_task
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.distributed import init_distributed
from cvunet.training.loop import LoopSettings, seed_torch
from cvunet.training.pretrained import load_pretrained
from cvunet.training.resume import RunOptions, make_existing_model_error, resolve_start
from cvunet.training.run import RunContext
from cvunet.training.run_directory import initialize_fold, lock_fold
from cvunet.workflows.training_jobs import TrainingJob, resolve_job


def train(
    dataset: DatasetName,
    configuration: str,
    fold: Fold,
    *,
    trainer: str | None = None,
    plans: str = "default",
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    pretrained_weights: PathLike | None = None,
    vessel_model: PathLike | None = None,
    device: str | None = None,
    float32: bool = False,
    compiled: bool = False,
    workers: int | None = None,
    output: PathLike | None = None,
) -> Path:
    """Train one fold of a planned dataset. Under torchrun, every rank calls this function.

    Args:
        dataset: The name, number or path of the dataset.
        configuration: A configuration of the plans, such as `3d_fast`, `3d_fullres` or
            `3d_cascade`.
        fold: A fold index, or `"all"` to train on every case. With `"all"`, a cascade holds out
            some cases to choose its cutoff.
        trainer: The name of a `Trainer` class. The default is `CVUNetTrainer`, or
            `AneurysmCascadeTrainer` for a cascade.
        plans: The name of the plans file.
        epochs: The number of epochs. The default is that of the plans.
        minutes: A time limit for the whole schedule, including validation but not preprocessing.
            Mutually exclusive with `epochs`.
        seed: The seed of the initial weights, the samples and dropout. The default is 0, or the
            checkpoint's seed with `resume`.
        resume: Resume from the latest checkpoint, optionally with a new `epochs` or `minutes`.
        overwrite: Replace the fold if it exists. Mutually exclusive with `resume`.
        pretrained_weights: The initial weights: `"bundled"`, a model or fold directory, or a
            safetensors or PyTorch `state_dict` file.
        vessel_model: A segmentation model, or `"bundled"`, that provides a cascade's candidates.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is CUDA if available, else the CPU.
        float32: Disable mixed precision.
        compiled: Compile the network with `torch.compile`.
        workers: The number of preprocessing and data-loading threads.
        output: The model directory. The default is `RESULTS/DATASET/TRAINER__PLANS__CONFIG`.

    Returns:
        The model directory, which contains `model.json` and one directory per fold.

    Raises:
        CVUNetError: If an argument or a case is invalid, the fold exists and cannot be resumed or
            replaced as requested, the device runs out of memory, or training diverges.
    """
    options = RunOptions(epochs, minutes, seed, resume, overwrite, pretrained_weights)
    device_context = DeviceContext.select(device, float32=float32, use_compile=compiled)
    job = resolve_job(dataset, plans, configuration, trainer, parse_fold(fold))
    if vessel_model:
        job.load_vessel_model(vessel_model, device_context)
    model = resolve_model_directory(
        dataset, configuration, trainer=job.trainer_name, plans=plans, output=output
    )
    directory = get_fold_directory(model, job.fold)
    with (
        torch.random.fork_rng(devices=[]),
        init_distributed(device_context) as distributed,
        lock_fold(directory) if distributed.is_main_process else nullcontext(),
    ):
        if not (resume or overwrite) and get_checkpoint_path(directory, "final").is_file():
            raise make_existing_model_error(directory)
        job.load_cases(workers)
        start_time, description = time.monotonic(), job.describe_model()
        case_count, fitted = len(job.training_cases), description.make_trainer()
        settings = LoopSettings.from_trainer(fitted, case_count, distributed, workers)
        start = resolve_start(directory, options, description, settings, job.compute_data_digest())
        state, weights, is_resumed = start
        if state is None:
            log.info("%s is already finished.", directory)
            return model
        contexts = device_context, distributed
        run = RunContext(description, state, directory, *contexts, workers, start_time)
        _run_job(job, run, settings, _make_network(run, weights), is_resumed)
    steps, duration = format_count(state.step, "step"), format_duration(state.seconds)
    log.info("Trained %s in %s. Model: %s", steps, duration, model)
    return model


def resolve_model_directory(
    dataset: DatasetName,
    configuration: str,
    *,
    trainer: str | None,
    plans: str,
    output: PathLike | None = None,
) -> Path:
    """Return the model directory that `train` writes for these arguments."""
    if output:
        return Path(output)
    if not trainer:
        planned = Workspace.open(dataset).load_plans(plans).get_configuration(configuration)
        trainer = get_task(planned).default_trainer
    name = paths.format_model_name(trainer, get_plans_name(plans), configuration)
    return paths.get_results_root() / paths.find_raw_dataset(dataset).name / name


def _make_network(run: RunContext, pretrained_weights: Path | None) -> nn.Module:
    seed_torch(run.device_context, run.state.seed)
    trainer = run.description.make_trainer()
    network = trainer.build_network()
    if pretrained_weights:
        load_pretrained(network, pretrained_weights)
    if run.distributed.size > 1 and run.device_context.is_cuda:
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
    return run.device_context.prepare_for_training(network, trainer.channels_last)


def _run_job(
    job: TrainingJob, run: RunContext, settings: LoopSettings, network: nn.Module, is_resumed: bool
) -> None:
    """Initialize the fold directory on rank 0, then train `network` on all ranks."""
    run.distributed.barrier()  # Wait until all ranks have read the files that rank 0 replaces.
    if run.distributed.is_main_process:
        initialize_fold(run.directory, run.description, keep_weights=is_resumed)
        if job.vessel_model:
            job.vessel_model.copy_weights(run.directory.parent)
    run.distributed.barrier()
    _log_run_summary(run, network, settings.batch_size)
    with run.device_context.report_out_of_memory("Plan again with a lower -gpu_memory_target."):
        job.train_network(run, network, settings)
    run.distributed.barrier()


def _log_run_summary(run: RunContext, network: nn.Module, batch_size: int) -> None:
    name, configuration = run.description.configuration_name, run.description.configuration
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    processes = f" × {run.distributed.size} processes" if run.distributed.size > 1 else ""
    first_step = f", from step {run.state.step}" if run.state.step else ""
    log.info(
        f"{run.description.trainer} {name}, {parameter_count / 1e6:.2f} million parameters, on "
        f"{run.device_context}{processes}: {batch_size} patches of "
        f"{format_size_xyz(configuration.patch_size)} per step{first_step}."
    )
    if batch_size > configuration.batch_size:
        log.info("The batch size was increased to %d, one patch per process.", batch_size)
    if run.device_context.is_cpu and configuration.network.kind != "compact":
        log.warning(
            f"{name} is sized for a GPU. On a CPU, 3d_fast trains in minutes. A time estimate "
            "for this run is printed after its first step."
        )
