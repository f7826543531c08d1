"""Datasets, the peers' environment and process timing for the benchmark scripts.

This module imports nothing large, because a child process inherits its parent's peak memory.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from typing import Any

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
UV = BENCHMARKS_DIRECTORY.parent / ".uv" / "bin" / "uv"  # installed by `run.py setup`
SCRIPTS_DIRECTORY = Path(sys.executable).parent
BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# The cvunet_phantom options of each real dataset's synthetic substitute.
PHANTOM_OPTIONS = {
    "Dataset001_ICBM": "--cases 4 --size 320 320 247 --spacing 0.62 0.62 0.62",
    "Dataset002_Large": "--cases 4 --size 1024 1024 92 --spacing 0.264 0.264 0.8",
    "Dataset004_Hippocampus": "--cases 166 --size 36 50 36 --two-labels",
}


@dataclass(frozen=True)
class Timing:
    """Wall time, the peak memory of the largest process, and the job's return value."""

    seconds: float
    gigabytes: float
    results: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_runs(cls, runs: Sequence["Timing"]) -> "Timing":
        """Return the median time, the maximum memory and the first results of `runs`."""
        seconds = median(run.seconds for run in runs)
        return cls(seconds, max(run.gigabytes for run in runs), runs[0].results)

    def __str__(self) -> str:
        return f"{self.seconds:.{3 if self.seconds < 100 else 4}g} s, {self.gigabytes:.2f} GB"


def time_process(*command: object, is_job: bool = False) -> Timing:
    """Run and time `command`; exit if it fails. A job may report its own `seconds` instead."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        lines = output.read().splitlines()
    if status:
        sys.exit("\n".join([*lines[-30:], f"Failed: {' '.join(map(str, command))}"]))
    results = json.loads([line for line in lines if line.startswith("{")][-1]) if is_job else {}
    gigabytes = usage.ru_maxrss * BYTES_PER_RSS_UNIT / 1e9
    return Timing(results.get("seconds", seconds), gigabytes, results)


def time_command(name: str, *arguments: object) -> Timing:
    """Run and time `cvunet_NAME`."""
    return time_process(SCRIPTS_DIRECTORY / f"cvunet_{name}", *arguments, "--quiet")


def time_job(job: str, *arguments: object, python: Path | str = sys.executable) -> Timing:
    """Run and time `job`, which is MODULE.FUNCTION in jobs/, in a new `python` process."""
    module, function = job.split(".")
    encoded = (json.dumps(argument, default=str) for argument in arguments)
    return time_process(
        python, BENCHMARKS_DIRECTORY / "jobs" / f"{module}.py", function, *encoded, is_job=True
    )


@dataclass(frozen=True)
class Case:
    """The paths of a single-channel case."""

    scan: Path
    label: Path


def compute_source_digest() -> str:
    """Return a digest of cvunet's source, which keys the cache of trained models."""
    files = sorted(Path(find_spec("cvunet").origin).parent.rglob("*.py"))
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x}"


def find_scan_path(label: Path) -> Path:
    """Return the scan of `label` in a single-channel raw dataset."""
    images = label.parent.with_name(label.parent.name.replace("labels", "images"))
    return images / label.name.replace(".nii", "_0000.nii")


def add_directory_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = f"a directory with {', '.join(PHANTOM_OPTIONS)} (default: phantoms)"
    parser.add_argument("--raw", type=Path, help=help_text)
    parser.add_argument("--work", type=Path, default=Path("cvunet_data/benchmark"))


class Benchmark:
    """The directories of a run. `__init__` sets cvunet's and nnU-Net's environment variables."""

    def __init__(self, raw: Path | None, work: Path) -> None:
        self.is_synthetic = raw is None
        self.work = work.resolve() / ("synthetic" if raw is None else "real")
        self.raw = self.work / "raw" if raw is None else raw.resolve()
        self._peers = work.resolve() / "peers"
        self.work.mkdir(parents=True, exist_ok=True)
        for tool in ("cvunet", "nnUNet"):
            os.environ[f"{tool}_raw"] = str(self.raw)
            for kind in ("preprocessed", "results"):
                os.environ[f"{tool}_{kind}"] = str(self.work / f"{tool}_{kind}")
        self.core_count = os.cpu_count() or 1
        os.environ.setdefault("nnUNet_n_proc_DA", str(min(self.core_count, 12)))

    def get_dataset(self, keyword: str) -> Path:
        """Return the dataset whose name contains `keyword`, and generate it if synthetic."""
        name = next(name for name in PHANTOM_OPTIONS if keyword in name)
        if not (self.raw / name).is_dir():
            if not self.is_synthetic:
                sys.exit(f"This row needs {self.raw / name}.")
            time_command("phantom", self.raw / name, *PHANTOM_OPTIONS[name].split())
        return self.raw / name

    def list_test_cases(self, keyword: str) -> list[Case]:
        labels = sorted(self.get_dataset(keyword).glob("labelsTs/*.nii.gz"))
        return [Case(find_scan_path(label), label) for label in labels]

    def compute_dice(self, keyword: str, masks: Path) -> float:
        """Return the mean foreground Dice of `masks` on the dataset's test cases."""
        pairs = ((case.label, masks / case.label.name) for case in self.list_test_cases(keyword))
        jobs = (time_job("cvunet_jobs.compute_foreground_dice", *pair) for pair in pairs)
        return mean(job.results["dice"] for job in jobs)

    def make_directory(self, name: str) -> Path:
        (self.work / name).mkdir(exist_ok=True)
        return self.work / name

    @cached_property
    def peer_programs(self) -> Path:
        """The bin directory of the peers' environment, which is installed on first use."""
        pins, installed_pins = BENCHMARKS_DIRECTORY / "peers.txt", self._peers / "installed"
        if not (installed_pins.is_file() and installed_pins.read_text() == pins.read_text()):
            print(f"Installing the peers into {self._peers} ...", file=sys.stderr)
            time_process(UV, "venv", "--clear", "--python", sys.executable, self._peers)
            time_process(UV, "pip", "install", "--python", self._peers, "-r", pins)
            installed_pins.write_text(pins.read_text())
        return self._peers / "bin"

    def time_peer_job(self, job: str, *arguments: object) -> Timing:
        return time_job(job, *arguments, python=self.peer_programs / "python")

    def time_nnunet(self, name: str, *arguments: object) -> Timing:
        return time_process(self.peer_programs / f"nnUNetv2_{name}", *arguments)

    def measure_cached(self, name: str, measure: Callable[[], Timing]) -> Timing:
        """Return the timing cached as `name`, calling `measure` if the work directory has none."""
        record = self.work / f"{name}.json"
        if not record.is_file():
            record.write_text(json.dumps(asdict(measure())))
        return Timing(*json.loads(record.read_text()).values())

    def train_model(self, keyword: str, name: str, *options: object) -> tuple[Path, Timing]:
        """Train `3d_fast` on all training cases. Return the model, and the time with planning."""

        def plan_and_train() -> Timing:
            shutil.rmtree(self.work / "cvunet_preprocessed" / dataset.name, ignore_errors=True)
            planning = time_command("plan_and_preprocess", "-d", dataset)
            output_options = "-o", self.work / name, "-device", "cpu", "--overwrite"
            training = time_command("train", dataset, "3d_fast", "all", *options, *output_options)
            return Timing(planning.seconds + training.seconds, training.gigabytes)

        dataset, name = self.get_dataset(keyword), f"{name}_{compute_source_digest()}"
        return self.work / name, self.measure_cached(name, plan_and_train)

    def time_nnunet_planning(self, keyword: str) -> Timing:
        dataset_id = self.get_dataset(keyword).name[7:10]
        options = "-c", "3d_fullres", "-np", self.core_count, "-npfp", self.core_count
        check_options = "--verify_dataset_integrity", "--clean"
        return self.measure_cached(
            f"nnunet_plans_{keyword}",
            lambda: self.time_nnunet(
                "plan_and_preprocess", "-d", dataset_id, *options, *check_options
            ),
        )
