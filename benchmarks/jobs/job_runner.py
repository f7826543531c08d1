"""Dispatch and timing for job scripts, which run as `python SCRIPT FUNCTION JSON_ARGUMENT ...`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any


def dispatch_job(*jobs: Callable[..., dict[str, Any] | None]) -> None:
    """Call the function in `jobs` that `sys.argv` names, and print its result as JSON."""
    job = {job.__name__: job for job in jobs}[sys.argv[1]]
    print(f"\n{json.dumps(job(*map(json.loads, sys.argv[2:])) or {})}", flush=True)


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function`, and its duration in seconds."""
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def measure_seconds_per_item(items: Iterator[Any], seconds: float) -> float:
    """Return the mean time per item over at least `seconds`, excluding the first item."""
    next(items)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        next(items)
        count += 1
    return (time.perf_counter() - started) / count
