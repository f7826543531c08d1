"""Thread-parallel mapping over cases. NumPy, zlib and ITK release the interpreter lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from cvunet.core.console import create_progress_bar
from cvunet.core.errors import CVUNetError, raise_errors

# Each worker holds a whole scan, so the worker count is limited by memory, not by cores.
MAX_DEFAULT_WORKERS = 8


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Map `function` over `items` in order, computing at most `workers` results in advance."""
    if workers == 0:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def capture_error[Item, Result](
    function: Callable[[Item], Result],
) -> Callable[[Item], Result | CVUNetError]:
    """Wrap `function` to return input, OS and memory errors, so that a batch can continue."""

    def call_function(item: Item) -> Result | CVUNetError:
        try:
            return function(item)
        except CVUNetError as error:
            return error.with_traceback(None)
        except OSError as error:
            return CVUNetError(f"{error.filename or 'A file'}: {error.strerror or error}.")
        except MemoryError as error:
            return CVUNetError(f"Memory ran out ({error}). Use fewer threads with -np.")

    return call_function


def try_map_cases[Item, Result](
    function: Callable[[Item], Result],
    cases: Sequence[Item],
    description: str,
    workers: int | None = None,
) -> tuple[list[Result], list[CVUNetError]]:
    """Apply `function` to all `cases`. Return the successful results and the errors."""
    workers = workers or min(count_usable_cores(), MAX_DEFAULT_WORKERS)
    pending = map_with_prefetch(capture_error(function), cases, workers)
    outcomes = list(create_progress_bar(pending, description, total=len(cases), unit="case"))
    errors = [outcome for outcome in outcomes if isinstance(outcome, CVUNetError)]
    return [outcome for outcome in outcomes if not isinstance(outcome, CVUNetError)], errors


def map_cases[Item, Result](
    function: Callable[[Item], Result],
    cases: Sequence[Item],
    description: str,
    workers: int | None = None,
) -> list[Result]:
    """Apply `function` to all `cases` and return the results, or raise all errors together."""
    results, errors = try_map_cases(function, cases, description, workers)
    raise_errors("The input", errors)
    return results
