"""Lets a step finish, and be saved, when the process is asked to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGTERM and SIGINT. Only the main thread can receive them.

    One request may arrive twice, from a terminal or a scheduler and from torchrun, so repeating it
    does not cut the save short.
    """
    received: list[int] = []

    def collect(number: int, _: FrameType | None) -> None:
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    previous = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
