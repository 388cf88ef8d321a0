"""Lets a command clean up, or finish and save its step, when it is asked to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None], *numbers: int) -> Iterator[None]:
    """Only the main thread can receive signals, so on another this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stop_signals() -> list[signal.Signals]:
    """SIGTERM, SIGINT, and a closed terminal's SIGHUP unless `nohup` has it ignored."""
    is_heard = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *[signal.SIGHUP] * is_heard]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the `stop_signals`.

    One request may arrive twice, from a terminal or a scheduler and from torchrun, so repeating it
    does not cut the save short.
    """
    received: list[int] = []
    with _handling(lambda number, _: received.append(number), *stop_signals()):
        yield received


def orderly_termination() -> AbstractContextManager[None]:
    """SIGTERM, and SIGHUP unless it is ignored, exit as `sys.exit` does, so that cleanup runs."""

    def leave(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleanup short
        raise SystemExit(128 + number)

    numbers = signal.SIGTERM, signal.SIGHUP
    return _handling(leave, *(n for n in numbers if signal.getsignal(n) != signal.SIG_IGN))
