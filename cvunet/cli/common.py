"""The command decorator, argument types and options that all commands share."""

import argparse
import atexit
import ctypes
import gc
import os
import platform
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any

from cvunet.core.errors import CVUNetError

Parser = argparse.ArgumentParser
Arguments = argparse.Namespace
Handler = Callable[[Arguments], int | None]
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
SIGNAL_EXIT_OFFSET = 128
# At the default threshold, the garbage collector traverses torch's objects repeatedly on import.
GC_THRESHOLD = 50_000
DATASET_HELP = "a dataset's name, number or path"
_CONSOLE_ARGUMENTS = ("argv", "quiet", "verbose", "disable_progress_bar")


def define_command(make_parser: Callable[[], Parser]) -> Callable[[Handler], Callable[..., int]]:
    """Return a decorator that turns a handler of parsed arguments into a console script.

    The script takes an optional `argv`, prints user errors without a traceback or input
    directories, and returns the exit status.
    """

    def decorate(handler: Handler) -> Callable[..., int]:
        @wraps(handler)
        def main(argv: Sequence[str] | None = None) -> int:
            for stream in (sys.stdout, sys.stderr):
                if hasattr(stream, "reconfigure"):
                    stream.reconfigure(errors="replace")
            if argv is None:
                gc.set_threshold(GC_THRESHOLD)
                atexit.register(_skip_final_collection)
            argv = list(sys.argv[1:] if argv is None else argv)
            return _run_handler(handler, make_parser().parse_args(argv, Arguments(argv=argv)))

        return main

    return decorate


def _run_handler(handler: Handler, arguments: Arguments) -> int:
    from cvunet.core.console import log, show_progress
    from cvunet.core.interrupts import raise_on_signal
    from cvunet.io.redaction import InputDirectoryFilter

    show_progress(
        is_main_process() and not arguments.quiet, progress_bars=not arguments.disable_progress_bar
    )
    log.addFilter(redaction := InputDirectoryFilter(vars(arguments)))
    try:
        with (
            raise_on_signal(),
            warnings.catch_warnings(action="ignore" if arguments.quiet else None),
        ):
            return handler(arguments) or 0
    except (CVUNetError, OSError) as error:
        print(f"Error: {redaction.redact(str(error))}", file=sys.stderr)
        return 1
    except MemoryError:
        print("Error: Memory ran out. Use fewer threads with -np.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return SIGNAL_EXIT_OFFSET + getattr(interrupt, "signal", signal.SIGINT)
    finally:
        log.removeFilter(redaction)
        show_progress(False)


def is_main_process() -> bool:
    """Return whether this process has rank 0, or is not part of a distributed run."""
    return os.environ.get("RANK", "0") == "0"


def get_options(arguments: Arguments, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Return `arguments` as keyword arguments, without the console options and `exclude`.

    Each option's `dest` is the name of a parameter of the command's function, so an option that
    is neither a parameter nor excluded raises `TypeError` instead of being ignored.
    """
    excluded = {*_CONSOLE_ARGUMENTS, *exclude}
    return {name: value for name, value in vars(arguments).items() if name not in excluded}


def create_parser(name: str, description: str, *examples: str) -> Parser:
    """Create the parser of command `name`, with the console options and `examples` as epilog."""
    parser = Parser(
        prog=name,
        description=description,
        epilog="example:\n" + "\n".join(f"  {name} {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--quiet", action="store_true", help="print only errors")
    add("--verbose", action="store_true", help="no effect; messages are printed unless --quiet")
    add("--disable_progress_bar", action="store_true", help="print messages, but no progress bars")
    return parser


def make_number_type(
    number_type: type, *, minimum: float = 0, maximum: float = 1e9, exclude_minimum: bool = False
) -> Callable[[str], float]:
    """Return an argparse type that accepts a `number_type` from `minimum` to `maximum`."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not minimum <= value <= maximum or (exclude_minimum and value == minimum):
            interval = f"{'(' if exclude_minimum else '['}{minimum}, {maximum:.10g}]"
            raise argparse.ArgumentTypeError(f"must be in {interval}, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse prints this name for non-numeric text
    return parse_number


NON_NEGATIVE_INT = make_number_type(int)
POSITIVE_INT = make_number_type(int, minimum=1)
POSITIVE_FLOAT = make_number_type(float, exclude_minimum=True)
FRACTION = make_number_type(float, maximum=1)
POSITIVE_FRACTION = make_number_type(float, maximum=1, exclude_minimum=True)
SEED = make_number_type(int, maximum=2**32 - 1)


def parse_label_name(text: str) -> tuple[str, int]:
    """Parse `NAME=VALUE`, where VALUE is an integer."""
    name, _, value = text.rpartition("=")
    if not (name and value.strip().removeprefix("-").isdecimal()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as vessel=1, got '{text}'")
    return name, int(value)


def parse_plans_name(name: str) -> str:
    """Map nnU-Net's name for its default plans to cvunet's."""
    return "default" if name.removesuffix(".json") == "nnUNetPlans" else name


def add_output_option(parser: Parser) -> None:
    """Add `-o` for the output directory, and `--overwrite`."""
    parser.add_argument("-o", dest="output", required=True, metavar="OUT", help="output directory")
    add_overwrite_option(parser)


def add_overwrite_option(
    parser: Parser,
    help_text: str = "replace files that are edited, of another scan, or not written by cvunet",
) -> None:
    parser.add_argument("--overwrite", action="store_true", help=help_text)


def add_plans_option(parser: Parser, default: str | None = "default") -> None:
    parser.add_argument(
        *("-p", "--recipe"),
        dest="plans",
        type=parse_plans_name,
        default=default,
        help="'default', 'paper', or the name of an edited copy of a plans file",
    )


def add_series_option(parser: Parser) -> None:
    help_text = "a DICOM series' number, UID or part of its description (default: the 3D source)"
    parser.add_argument("--series", metavar="S", help=help_text)


def add_workers_option(parser: Parser) -> None:
    help_text = "thread count (default: derived from the core count)"
    parser.add_argument("-np", dest="workers", type=POSITIVE_INT, metavar="N", help=help_text)


def add_device_option(parser: Parser) -> None:
    parser.add_argument("-device", help="cpu, cuda, cuda:N or mps (default: cuda if available)")
    parser.add_argument("--float32", action="store_true", help="disable mixed precision")


def _skip_final_collection() -> None:
    """Exclude all objects from the garbage collection at exit, which is slow with torch loaded."""
    # These packages use nanobind, which reports every uncollected object as a leak.
    if not {"onnx", "triton"} & sys.modules.keys():
        gc.freeze()


def configure_allocator() -> None:
    """Make glibc keep freed memory, so that each large tensor does not page-fault again.

    This affects the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
