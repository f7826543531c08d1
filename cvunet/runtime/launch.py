"""Local training subprocesses: several ranks for one fold, or one fold per device.

torch's `elastic_launch` is not used: its workers outlive a killed launcher.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from cvunet.core.console import log
from cvunet.core.errors import raise_errors
from cvunet.core.interrupts import raise_on_signal
from cvunet.core.parallel import count_usable_cores

POLL_INTERVAL_SECONDS = 0.1
# The timeout for a process to save a checkpoint after SIGTERM.
SAVE_TIMEOUT_SECONDS = 120
# The timeout for the remaining ranks to print their errors after one rank has failed.
FAILURE_TIMEOUT_SECONDS = 5
_LAUNCHER_PID_VARIABLE = "CVUNET_LAUNCHER"
# Local ranks rendezvous through a file, because torch's TCPStore listens on every interface.
FILE_STORE_VARIABLE = "CVUNET_FILE_STORE"


def train_on_ranks(arguments: Sequence[str], rank_count: int) -> int:
    """Run cvunet_train once per rank, as torchrun does, and return the first failing status or 0.

    Raises:
        CVUNetError: If a signal killed a rank.
    """
    environment = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment |= _make_environment(rank_count) | {"WORLD_SIZE": str(rank_count)}
    with tempfile.TemporaryDirectory() as directory, _supervise_processes() as processes:
        environment[FILE_STORE_VARIABLE] = f"{directory}{os.sep}store"
        for rank in range(rank_count):
            rank_variables = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            processes[rank] = _start_process(arguments, environment | rank_variables)
        statuses: dict[int, int] = {}
        while processes and not any(statuses.values()):
            statuses.update([_wait_for_any(processes)])
        statuses |= _wait_or_kill(processes, FAILURE_TIMEOUT_SECONDS)
    errors = [f"Rank {rank} {_describe_kill(code)}" for rank, code in statuses.items() if code < 0]
    raise_errors("Training", errors)
    return next(filter(None, statuses.values()), 0)


def train_on_devices(jobs: Sequence[Sequence[str]], devices: Sequence[str]) -> list[int]:
    """Run cvunet_train for each of `jobs`, one per device at a time; return their exit statuses."""
    pending_jobs, idle_devices = list(range(len(jobs))), list(devices)
    statuses, job_devices, environment = [0] * len(jobs), {}, _make_environment(len(devices))
    with _supervise_processes() as processes:
        while pending_jobs or processes:
            while pending_jobs and idle_devices:
                index = pending_jobs.pop(0)
                job_devices[index] = device = idle_devices.pop(0)
                processes[index] = _start_process([*jobs[index], "-device", device], environment)
            index, status = _wait_for_any(processes)
            statuses[index] = status
            if status < 0:
                log.error("cvunet_train %s %s", " ".join(jobs[index]), _describe_kill(status))
            idle_devices.append(job_devices[index])
    return statuses


def exit_with_launcher() -> None:
    """Exit this process when its launcher dies, so that it stops training and releases its lock."""

    def watch_launcher(launcher_pid: int) -> None:
        while os.getppid() == launcher_pid:
            time.sleep(POLL_INTERVAL_SECONDS)
        os._exit(1)

    # On Windows the parent process is a virtual environment's stub, and its ID never changes.
    if os.name == "posix" and (launcher_pid := os.environ.pop(_LAUNCHER_PID_VARIABLE, None)):
        threading.Thread(target=watch_launcher, args=[int(launcher_pid)], daemon=True).start()


def _describe_kill(status: int) -> str:
    hint = " The system may be out of memory." if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}.{hint} Run the same command to resume."


def _make_environment(process_count: int) -> dict[str, str]:
    """Divide the cores among `process_count` processes, unless OMP_NUM_THREADS is already set."""
    threads = {"OMP_NUM_THREADS": str(max(count_usable_cores() // process_count, 1))}
    return {**threads, **os.environ, _LAUNCHER_PID_VARIABLE: str(os.getpid())}


def _start_process(arguments: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen:
    # -P prevents a directory named cvunet in the working directory from shadowing the package.
    return subprocess.Popen([sys.executable, "-P", "-m", "cvunet", *arguments], env=environment)


def _wait_for_any(processes: dict[int, subprocess.Popen]) -> tuple[int, int]:
    """Remove the first process to exit from `processes`, and return its key and exit status."""
    while True:
        for key, process in processes.items():
            if process.poll() is not None:
                return key, processes.pop(key).returncode
        time.sleep(POLL_INTERVAL_SECONDS)


def _wait_or_kill(processes: dict[int, subprocess.Popen], timeout: float) -> dict[int, int]:
    """Return the statuses of `processes` that exit within `timeout` seconds; kill the others."""
    deadline, statuses = time.monotonic() + timeout, {}
    while processes:
        key, process = processes.popitem()
        try:
            statuses[key] = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    return statuses


@contextmanager
def _supervise_processes() -> Iterator[dict[int, subprocess.Popen]]:
    """Yield a process table. On exit, send SIGTERM to its processes, which save and stop."""
    processes: dict[int, subprocess.Popen] = {}
    try:
        with raise_on_signal():
            yield processes
    finally:
        for process in processes.values():
            process.terminate()
        _wait_or_kill(processes, SAVE_TIMEOUT_SECONDS)
