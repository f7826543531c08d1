"""The rows of the benchmark table. Each function measures cvunet, and a peer if there is one."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from bench import SCRIPTS_DIRECTORY, Benchmark, Timing, time_command, time_job, time_process

REPEAT_COUNT, SEED_COUNT = 3, 3
# Dice varies by this amount between seeds, so a smaller difference counts as equal accuracy.
DICE_TOLERANCE = 0.01
PEER_MINUTES, CVUNET_MINUTES = 10, (1.85, 2.5, 10)
SWIN_WINDOW, SWIN_OVERLAP = (64, 96, 96), 0.25
# One window plus whole strides, so that both engines use the same window positions.
SWIN_BLOCK = (160, 168, 168)
PUBLISHED_HIPPOCAMPUS_DICE = 0.8975, 0.8807
LOADER_SECONDS = 30
CPU_OPTIONS = "-device", "cpu"


@dataclass(frozen=True)
class Row:
    """One row of the table. `is_met` tells whether the measurement meets `target`."""

    workload: str
    timing: Timing
    target: str
    is_met: bool
    accuracy: str = ""
    peer: str = ""
    speedup: str = ""


def compare_with_peer(
    workload: str,
    timing: Timing,
    peer_name: str,
    peer: Timing,
    min_speedup: float,
    accuracy: str = "",
    *,
    is_accurate: bool = True,
) -> Row:
    """Return a row whose target is met if `is_accurate` and the speedup reaches `min_speedup`."""
    speedup = peer.seconds / timing.seconds
    is_met, target = speedup >= min_speedup and is_accurate, f"{min_speedup:g}×"
    return Row(
        workload, timing, target, is_met, accuracy, f"{peer_name}: {peer}", f"{speedup:.1f}×"
    )


def _train_monai_unet(bench: Benchmark) -> tuple[Path, Timing]:
    weights, dataset = bench.work / "monai_unet.pt", bench.get_dataset("ICBM")
    job = "monai_peer.train_unet", dataset, weights, PEER_MINUTES
    return weights, bench.measure_cached("monai_training", lambda: bench.time_peer_job(*job))


def _train_head_model(bench: Benchmark, minutes: float, seed: int = 0) -> tuple[Path, Timing]:
    name = f"heads_{minutes}_minutes_seed_{seed}"
    return bench.train_model("ICBM", name, "--minutes", minutes, "--seed", seed)


def _measure_monai_prediction(bench: Benchmark) -> tuple[Timing, float]:
    """Return the time per test head, and the mean Dice."""
    weights, masks = _train_monai_unet(bench)[0], bench.make_directory("monai_masks")
    runs = [
        bench.time_peer_job("monai_peer.predict_unet", case.scan, weights, masks / case.label.name)
        for case in bench.list_test_cases("ICBM")
    ]
    return Timing.from_runs(runs), bench.compute_dice("ICBM", masks)


def _time_nnunet_prediction(bench: Benchmark) -> Timing:
    def predict_head() -> Timing:
        bench.time_nnunet_planning("ICBM")
        dataset, scans = bench.get_dataset("ICBM").name, bench.make_directory("one_head")
        results = bench.time_peer_job("nnunet_peer.save_untrained_model", dataset).results
        shutil.copy(bench.list_test_cases("ICBM")[0].scan, scans)
        paths = "-i", scans, "-o", bench.make_directory("nnunet_masks"), "-d", dataset
        options = "-c", "3d_fullres", "-f", "all", "--disable_tta", "-npp", 1, "-nps", 1
        timing = bench.time_nnunet("predict", *paths, *options, *CPU_OPTIONS)
        return Timing(timing.seconds, timing.gigabytes, results)

    return bench.measure_cached("nnunet_prediction", predict_head)


def _time_prediction(scans: list[Path], model: Path, masks: Path) -> Timing:
    options = "-o", masks, "-m", model, "--overwrite", *CPU_OPTIONS
    return Timing.from_runs([time_command("predict", "-i", scan, *options) for scan in scans])


def measure_fast_prediction(bench: Benchmark) -> Iterator[Row]:
    """Compare `3d_fast` with MONAI's small U-Net and with an untrained nnU-Net."""
    model = _train_head_model(bench, CVUNET_MINUTES[1])[0]
    monai, monai_dice = _measure_monai_prediction(bench)
    scans = [case.scan for case in bench.list_test_cases("ICBM")]
    timing = _time_prediction(scans * 2, model, masks := bench.make_directory("fast_masks"))
    dice, workload = bench.compute_dice("ICBM", masks), "Predict one head, `3d_fast`"
    accuracy = f"Dice {dice:.3f} against {monai_dice:.3f}"
    is_accurate = dice >= monai_dice - DICE_TOLERANCE
    yield compare_with_peer(workload, timing, "MONAI", monai, 4, accuracy, is_accurate=is_accurate)
    nnunet = _time_nnunet_prediction(bench)
    accuracy = (
        f"nnU-Net is untrained, with {nnunet.results['parameters'] / 1e6:.0f} million parameters"
    )
    yield compare_with_peer(workload, timing, "nnU-Net", nnunet, 100, accuracy)


def measure_swin_prediction(bench: Benchmark) -> Iterator[Row]:
    """Compare the two sliding-window engines on the same SwinUNETR weights."""
    model, dataset = bench.work / "swin_model", bench.get_dataset("ICBM")
    bench.measure_cached(
        "swin_training", lambda: time_job("cvunet_jobs.train_swin", dataset, model)
    )
    case, directory = bench.list_test_cases("ICBM")[0], bench.make_directory("swin")
    sources = model, case.scan, case.label
    time_job("cvunet_jobs.write_swin_inputs", *sources, SWIN_WINDOW, SWIN_BLOCK, directory)
    mask, monai_mask, label = (
        directory / f"{name}.nii.gz" for name in ("masks/block", "monai", "label")
    )
    inputs = directory / "normalized.nii", directory / "weights.pt", SWIN_WINDOW, SWIN_OVERLAP
    monai = bench.time_peer_job("monai_peer.predict_swin", *inputs, monai_mask)
    timing = time_job("cvunet_jobs.time_prediction", model, directory / "block.nii.gz", mask.parent)
    agreement, dice, monai_dice = (
        time_job("cvunet_jobs.compute_foreground_dice", *pair).results["dice"]
        for pair in ((monai_mask, mask), (label, mask), (label, monai_mask))
    )
    workload = "Predict a block with the same SwinUNETR"
    accuracy = f"Dice {dice:.3f} against {monai_dice:.3f}; masks agree to {agreement:.4f}"
    yield compare_with_peer(
        workload, timing, "MONAI", monai, 2.5, accuracy, is_accurate=agreement >= 0.999
    )


def measure_fullres_prediction(bench: Benchmark) -> Iterator[Row]:
    """Compare the untrained `3d_fullres` networks of cvunet and nnU-Net."""
    model, nnunet = bench.work / "fullres_model", _time_nnunet_prediction(bench)
    dataset, scan = bench.get_dataset("ICBM"), bench.list_test_cases("ICBM")[0].scan
    saving = time_job("cvunet_jobs.save_untrained_model", dataset, "3d_fullres", 2, model)
    timing = _time_prediction([scan], model, bench.make_directory("fullres_masks"))
    size, peer_size = (job.results["parameters"] / 1e6 for job in (saving, nnunet))
    accuracy = (
        f"both untrained; {size:.0f} against {peer_size:.0f} million parameters; "
        "step 0.75 against 0.5"
    )
    workload = "Predict one head, `3d_fullres`"
    yield compare_with_peer(
        workload, timing, "nnU-Net", nnunet, 2, accuracy, is_accurate=size >= peer_size
    )


def measure_training(bench: Benchmark) -> Iterator[Row]:
    """Find the shortest preset budget at which the mean Dice over seeds reaches MONAI's.

    Both sides stop at a preset time, so the speedup is a ratio of two budgets. It is neither a
    throughput nor a measured time to that Dice, which either side may reach earlier.
    """
    monai, monai_dice = _train_monai_unet(bench)[1], _measure_monai_prediction(bench)[1]
    for minutes in CVUNET_MINUTES:
        trained = dict(_train_head_model(bench, minutes, seed) for seed in range(SEED_COUNT))
        for model in trained:
            _time_prediction([bench.get_dataset("ICBM") / "imagesTs"], model, model / "masks")
        scores = [bench.compute_dice("ICBM", model / "masks") for model in trained]
        if is_accurate := mean(scores) >= monai_dice:
            break
    listing = ", ".join(f"{score:.3f}" for score in scores)
    accuracy = f"Dice {listing}, mean {mean(scores):.3f}, against {monai_dice:.3f}"
    workload = f"Train for {minutes:g} minutes against {PEER_MINUTES} (a ratio of preset budgets)"
    timing = Timing.from_runs(list(trained.values()))
    yield compare_with_peer(workload, timing, "MONAI", monai, 5, accuracy, is_accurate=is_accurate)


def measure_hippocampus(bench: Benchmark) -> Iterator[Row]:
    """Compare the Dice after 15 minutes of training with nnU-Net's published Dice."""
    dataset = bench.get_dataset("Hippocampus")
    model, timing = bench.train_model("Hippocampus", "hippocampus_model", "--minutes", 15)
    _time_prediction([dataset / "imagesTs"], model, model / "masks")
    job = time_job("cvunet_jobs.compute_label_dice", dataset / "labelsTs", model / "masks")
    scores, workload = job.results["dice"], "Train on the hippocampus, `3d_fast`"
    peer = "nnU-Net, as published: Dice {} and {}".format(*PUBLISHED_HIPPOCAMPUS_DICE)
    accuracy = "Dice {:.4f} and {:.4f}, mean {:.4f}".format(*scores, mean(scores))
    yield Row(workload, timing, "mean 0.889", mean(scores) >= 0.889, accuracy, peer)


def measure_planning(bench: Benchmark) -> Iterator[Row]:
    """Time planning and preprocessing with an empty cache, and again with a full one."""
    dataset, nnunet, runs = bench.get_dataset("Large"), bench.time_nnunet_planning("Large"), []
    for _ in range(REPEAT_COUNT):
        shutil.rmtree(bench.work / "cvunet_preprocessed" / dataset.name, ignore_errors=True)
        runs.append([time_command("plan_and_preprocess", "-d", dataset) for _ in range(2)])
    uncached, cached = map(Timing.from_runs, zip(*runs, strict=True))
    yield compare_with_peer("Plan and preprocess 4 large scans", uncached, "nnU-Net", nnunet, 4)
    yield Row("The same again, with nothing changed", cached, "2 s", cached.seconds < 2)


def _predict_large_scans(bench: Benchmark) -> tuple[Timing, Path]:
    model = bench.train_model("Large", "large_model", "--minutes", 1)[0]
    scans, masks = [case.scan for case in bench.list_test_cases("Large")], bench.work / "large"
    return _time_prediction(scans, model, masks), masks


def _ensure_large_pair(bench: Benchmark) -> tuple[Path, Path]:
    """Return a large scan's reference and predicted mask, and predict it if necessary."""
    label = bench.list_test_cases("Large")[0].label
    if not (bench.work / "large" / label.name).is_file():
        _predict_large_scans(bench)
    return label, bench.work / "large" / label.name


def measure_large_prediction(bench: Benchmark) -> Iterator[Row]:
    """Measure the time and memory to predict 96 million voxels, with 2 and with 14 classes."""
    timing, masks = _predict_large_scans(bench)
    accuracy = f"Dice {bench.compute_dice('Large', masks):.3f} after 1 minute of training"
    is_met = timing.seconds <= 20 and timing.gigabytes <= 2
    yield Row("Predict one large scan, `3d_fast`", timing, "20 s, 2 GB", is_met, accuracy)
    model, scan = bench.work / "large_model_14", bench.list_test_cases("Large")[0].scan
    time_job("cvunet_jobs.save_untrained_model", bench.get_dataset("Large"), "3d_fast", 14, model)
    timing = _time_prediction([scan], model, bench.make_directory("large_14"))
    yield Row("The same with 14 classes", timing, "3 GB", timing.gigabytes <= 3, "untrained")


def measure_surface_distances(bench: Benchmark) -> Iterator[Row]:
    """Compare the time and values of ASD and HD95 with MONAI's."""
    pair = _ensure_large_pair(bench)
    monai = bench.time_peer_job("monai_peer.time_surface_distances", *pair)
    runs = [time_job("cvunet_jobs.time_surface_distances", *pair) for _ in range(REPEAT_COUNT)]
    timing = Timing.from_runs(runs)
    difference = max(abs(timing.results[key] - monai.results[key]) for key in ("asd", "hd95"))
    workload, accuracy = "ASD and HD95 of a large scan", f"differ by {difference:.4f} mm"
    yield compare_with_peer(
        workload, timing, "MONAI", monai, 15, accuracy, is_accurate=difference < 1e-3
    )


def measure_loader(bench: Benchmark) -> Iterator[Row]:
    """Compare the time per augmented patch, at nnU-Net's patch size."""
    dataset = bench.get_dataset("ICBM")
    bench.time_nnunet_planning("ICBM")
    time_command("plan_and_preprocess", "-d", dataset)
    nnunet = bench.time_peer_job("nnunet_peer.time_loader", dataset.name, LOADER_SECONDS)
    patch_size = nnunet.results["patch_size"]
    timing = time_job("cvunet_jobs.time_loader", dataset, patch_size, LOADER_SECONDS)
    workload = f"Load and augment a patch of {'×'.join(map(str, patch_size[::-1]))}"
    yield compare_with_peer(workload, timing, "nnU-Net", nnunet, 2, "nnU-Net has 3 more transforms")


def measure_paper_filters(bench: Benchmark) -> Iterator[Row]:
    """Compare the paper recipe's pre- and postprocessing with direct SciPy implementations."""
    peer_result, peer_name = bench.work / "scipy_result.npy", "scipy and scikit-image"
    for step, source in (
        ("preprocessing", bench.list_test_cases("Large")[0].scan),
        ("postprocessing", _ensure_large_pair(bench)[1]),
    ):
        peer = bench.time_peer_job(f"scipy_peer.time_{step}", source, peer_result)
        job = f"cvunet_jobs.time_{step}", source, peer_result
        timing = Timing.from_runs([time_job(*job) for _ in range(REPEAT_COUNT)])
        if step == "preprocessing":
            difference = timing.results["difference"]
            accuracy, is_accurate = f"differ by {difference:.3f} SD on average", difference < 0.02
        else:
            dice = timing.results["dice"]
            accuracy, is_accurate = f"masks agree to Dice {dice:.4f}", dice >= 0.999
        workload = f"The paper's {step} of a large scan"
        yield compare_with_peer(
            workload, timing, peer_name, peer, 2, accuracy, is_accurate=is_accurate
        )


def measure_help(_: Benchmark) -> Iterator[Row]:
    """Time `--help` of every command, and report the slowest."""
    timings = [
        Timing.from_runs([time_process(program, "--help") for _ in range(REPEAT_COUNT)])
        for program in SCRIPTS_DIRECTORY.glob("cvunet_*")
    ]
    slowest = max(timings, key=lambda timing: timing.seconds)
    yield Row("The slowest `--help`", slowest, "0.3 s", slowest.seconds <= 0.3)


ROWS = {
    "fast": measure_fast_prediction,
    "swin": measure_swin_prediction,
    "fullres": measure_fullres_prediction,
    "training": measure_training,
    "hippocampus": measure_hippocampus,
    "planning": measure_planning,
    "large": measure_large_prediction,
    "distances": measure_surface_distances,
    "loader": measure_loader,
    "paper": measure_paper_filters,
    "helps": measure_help,
}
