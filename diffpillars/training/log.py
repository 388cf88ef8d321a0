"""A run's curves and pictures for TensorBoard. Failing to write them never ends the run."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from diffpillars.runtime.console import log


class Log:
    """An event file, written at once: `SummaryWriter`'s thread hangs a run on a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Starts a file, which hides what the folder's earlier ones hold from `first_step` on."""
        self.folder = folder
        self.has_failed = False
        self.name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.{os.getpid()}"
        start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        self._write(Event(file_version="brain.Event:2"), start)

    def scalars(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        """Logs curves. `rows` holds each step's values by name."""
        events = []
        for step, row in rows.items():
            for name, value in row.items():
                events.append(Event(step=step, summary=summary.scalar(name, value)))
        self._write(*events)

    def image(self, name: str, picture: Tensor, step: int) -> None:
        self._write(Event(step=step, summary=summary.image(name, picture, dataformats="CHW")))

    def _write(self, *events: Any) -> None:
        if self.has_failed:  # whatever followed half a record could not be read
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / self.name).open("ab") as file:
                records = RecordWriter(file)
                for event in events:
                    event.wall_time = time.time()
                    records.write(event.SerializeToString())
        except OSError as error:
            self.has_failed = True
            log(f"Cannot write to {self.folder} ({error.strerror}): training goes on unlogged.")
