"""Handling of SIGINT (Ctrl-C) and SIGTERM, which a scheduler sends before it kills a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class Interrupt(KeyboardInterrupt):
    """A `KeyboardInterrupt` whose `signal` attribute is the number of the received signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal = signal_number


@contextmanager
def _install_handler(handler: Callable[[int], None]) -> Iterator[None]:
    """Install `handler` for the block, in the main thread only. Ignored signals stay ignored."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda received, _: handler(received))
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for signal_number, previous in previous_handlers.items():
            signal.signal(signal_number, previous)


def _raise_interrupt(signal_number: int) -> None:
    raise Interrupt(signal_number)


def raise_on_signal() -> AbstractContextManager[None]:
    """Raise `Interrupt` on SIGINT or SIGTERM, so that unwinding removes partial files."""
    return _install_handler(_raise_interrupt)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list of received signals, and raise `Interrupt` on exit or on a second SIGINT."""
    received: list[int] = []

    def record_signal(signal_number: int) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            _raise_interrupt(signal_number)
        received.append(signal_number)

    with _install_handler(record_signal):
        yield received
    if received:
        _raise_interrupt(received[0])
