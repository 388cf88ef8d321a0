"""Messages and progress bars on standard error. Under torchrun, only the main process shows any."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from diffpillars.errors import for_caller

SECONDS_BETWEEN_LINES = 10.0
LINE = "{desc}: {unit} {n_fmt} of {total_fmt}{postfix}, {rate_fmt}, {remaining} left"


def is_main_process() -> bool:
    """Whether this process writes the files and messages: the only one, or torchrun's rank 0."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    """Prints a message on standard error, above any progress bar, in the main process only."""
    from tqdm import tqdm  # `diffpillars --help` imports this module, and should be quick

    if is_main_process():
        with suppress(OSError):  # the file that collects a job's messages may be on a full disk
            tqdm.write(for_caller(message), sys.stderr)
            sys.stderr.flush()


class _Lines:
    """A stream for a progress bar, which prints each of its states on a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            with suppress(OSError):
                print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(items: Iterable[Any] | None, title: str, unit: str, **options: Any) -> Any:
    """A tqdm bar in a terminal or a notebook. A pipe or a file gets a line every so often."""
    from tqdm import tqdm

    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        options |= {
            "file": _Lines(),
            "bar_format": LINE,
            "delay": SECONDS_BETWEEN_LINES,
            "mininterval": SECONDS_BETWEEN_LINES,
            "miniters": 1,
            "position": 0,
        }
    return tqdm(items, title, unit=unit, disable=not is_main_process(), **options)
