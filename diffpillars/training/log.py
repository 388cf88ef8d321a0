"""A run's record, as lines of JSON and for TensorBoard. Failing to write it never ends the run."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from diffpillars.files import atomic
from diffpillars.runtime.console import log
from diffpillars.training.checkpoint import flattened


class _Line(msgspec.Struct):
    """What each of our lines has. One that a user's callback adds may have neither."""

    event: str = ""
    step: int = 0


class Log:
    """Both files are written at once: `SummaryWriter`'s thread hangs a run on a full disk."""

    def __init__(self, folder: Path, lines: Path, first_step: int) -> None:
        """Goes on from `first_step`. What an earlier process logged from there on is dropped."""
        self.folder = folder
        self.lines = lines
        self.has_failed = False
        self.name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.{os.getpid()}"
        self._last_validation = b""
        start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        self._write(Event(file_version="brain.Event:2"), start)
        if lines.exists():
            with self._tolerating_failure():
                self._keep_lines_before(first_step)

    def start(self, step: int, facts: Mapping[str, Any]) -> None:
        """Logs what a process that starts or resumes the run knows of it."""
        self._append(_encoded("start", step, {"time": round(time.time(), 3), **facts}))

    def scalars(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        """Logs curves. `rows` holds each step's values by name."""
        now = {"time": round(time.time(), 3)}
        self._write(*(event for step, row in rows.items() for event in _events(step, row)))
        self._append(b"".join(_encoded("step", step, {**now, **row}) for step, row in rows.items()))

    def validation(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Logs a validation's metrics, unless a resumed run has only repeated it."""
        figures = {f"val/{name}": value for name, value in flattened(dict(metrics)).items()}
        numbers = {name: float(x) for name, x in figures.items() if isinstance(x, Real)}
        line = _encoded("validation", step, numbers)
        if line != self._last_validation:
            self._write(*_events(step, numbers))
            self._append(line)

    def image(self, name: str, picture: Tensor, step: int) -> None:
        self._write(Event(step=step, summary=summary.image(name, picture, dataformats="CHW")))

    def _keep_lines_before(self, first_step: int) -> None:
        with self.lines.open("rb") as old, atomic(self.lines) as partial, partial.open("wb") as new:
            for text in old:
                with suppress(msgspec.DecodeError):  # a kill may have left half a line
                    line = msgspec.json.decode(text, type=_Line)
                    if first_step > 1 and line.step < first_step:
                        new.write(text.rstrip() + b"\n")
                        if line.event == "validation":
                            self._last_validation = text

    def _append(self, text: bytes) -> None:
        if not self.has_failed:
            with self._tolerating_failure(), self.lines.open("ab") as file:
                file.write(text)

    def _write(self, *events: Any) -> None:
        if self.has_failed:  # whatever followed half a record could not be read
            return
        with self._tolerating_failure():
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / self.name).open("ab") as file:
                records = RecordWriter(file)
                for event in events:
                    event.wall_time = time.time()
                    records.write(event.SerializeToString())

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.has_failed:
                reason = error.strerror or error
                log(f"Cannot log in {self.folder.parent} ({reason}): training goes on unlogged.")
            self.has_failed = True


def _events(step: int, row: Mapping[str, float]) -> list[Any]:
    return [Event(step=step, summary=summary.scalar(name, value)) for name, value in row.items()]


def _encoded(event: str, step: int, values: Mapping[str, Any]) -> bytes:
    """A line of JSON, in which a value that is not finite is null."""
    return msgspec.json.encode({"event": event, "step": step, **values}) + b"\n"
