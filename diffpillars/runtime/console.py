"""Messages and progress bars on standard error. Under torchrun, only the main process shows any."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def is_main_process() -> bool:
    """Whether this process writes the files and messages: the only one, or torchrun's rank 0."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    """Prints a message on standard error, in the main process only."""
    if is_main_process():
        with suppress(OSError):  # the file that collects a job's messages may be on a full disk
            print(message, file=sys.stderr, flush=True)


def progress_bar(items: Iterable[Any] | None, title: str, unit: str, **options: Any) -> Any:
    """A tqdm bar that shows in a terminal or a notebook, but not in a log file."""
    from tqdm import tqdm  # `diffpillars --help` imports this module, and should be quick

    is_shown = is_main_process() and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(items, title, unit=unit, disable=not is_shown, **options)
