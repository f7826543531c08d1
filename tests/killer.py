"""Run a command in forked processes, and kill them at seeded points. See test_kills.py.

A point is a file-system call that Python's audit hook reports. Forking after all imports avoids the
start-up cost for each kill.
"""

import json
import os
import random
import shutil
import signal
import sys
from importlib.metadata import entry_points
from pathlib import Path

import matplotlib.figure  # noqa: F401
import torch._dynamo  # noqa: F401

import cvunet.workflows.plan_and_preprocess
import cvunet.workflows.predict
import cvunet.workflows.train  # noqa: F401

WRITE_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


def run_command(command, directory, kill_at=None):
    """Return the exit status, and the point count of the last run that was not killed."""
    name, *arguments = command.split()
    if not (child_pid := os.fork()):
        os.chdir(directory)
        points = []

        def record_event(event, event_arguments):
            if event in WRITE_EVENTS or (
                event == "open" and ".partial-" in str(event_arguments[0])
            ):
                points.append(event)
                if len(points) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(record_event)
        status = entry_points(name=name, group="console_scripts")[name].load()(
            [*arguments, "--quiet"]
        )
        (directory.parent / "points").write_text(str(len(points)))
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    return status, int((directory.parent / "points").read_text())


def main(start, command, trials):
    """Run once uninterrupted, then kill each trial up to three times before it completes."""
    for kind in ("raw", "preprocessed", "results"):
        os.environ[f"cvunet_{kind}"] = kind
    rng, kills = random.Random(0), 0
    status, points = run_command(command, shutil.copytree(start, start.with_name("whole")))
    assert status == 0
    for trial in range(trials):
        directory = shutil.copytree(start, start.with_name(f"trial_{trial}"))
        first = rng.randint(trial * points // trials + 1, (trial + 1) * points // trials)
        for point in (first, rng.randint(1, points // 2), rng.randint(1, points // 2), None):
            status, _ = run_command(command, directory, point)
            if status != -signal.SIGKILL:
                break
            kills += 1
        assert status == 0, (trial, point, status)
    print(json.dumps({"kills": kills}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
