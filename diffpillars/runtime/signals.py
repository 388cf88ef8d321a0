"""Lets a command clean up, or finish and save its step, when it is asked to stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

REPEAT_SECONDS = 0.5


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None], *numbers: int) -> Iterator[None]:
    """Handles these signals within the block, on the main thread. No other receives any."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a command: SIGTERM, SIGINT, and SIGHUP unless it is ignored."""
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the `stop_signals`.

    One request may arrive twice, from a terminal or a scheduler and from torchrun, so repeating it
    does not cut the save short.
    """
    received: list[int] = []
    with _handling(lambda number, _: received.append(number), *stop_signals()):
        yield received


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Any of the `stop_signals` that arrives within the block takes effect once it has ended."""
    with deferred_signals() as received:
        yield
    if received:
        signal.raise_signal(received[0])


class _Terminated(SystemExit):
    """The exit that a signal asked for."""


def _is_cleaning_up() -> bool:
    """Whether this thread is handling a `_Terminated`, or an error that arose while it did."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, _Terminated):
        error = error.__context__
    return error is not None


@contextmanager
def orderly_termination() -> Iterator[None]:
    """SIGTERM, and SIGHUP unless it is ignored, exit as `sys.exit` does, so that cleanup runs.

    Python drops an exception that is raised within a finaliser, so a timer repeats the signal.
    """

    def leave(number: int, _: FrameType | None) -> None:
        if not _is_cleaning_up():  # a second signal must not cut the cleanup short
            timer.enter_context(_handling(lambda *_: signal.raise_signal(number), signal.SIGALRM))
            timer.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS, REPEAT_SECONDS)
            raise _Terminated(128 + number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    with _handling(leave, *numbers), ExitStack() as timer:
        yield
