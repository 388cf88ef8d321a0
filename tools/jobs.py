"""Runs commands side by side under one time limit, each with a log of its own."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tools.gpu_bundle import ROOT

GRACE = 8.0  # seconds in which a command that is out of time may write its summary
PASSED = "passed"
OUT_OF_TIME = "**stopped** at its time limit"

Command = Sequence[str]


class Job(NamedTuple):
    name: str
    command: Command
    variables: Mapping[str, str] = {}  # those of its environment that differ from ours


class Outcome(NamedTuple):
    name: str
    result: str
    seconds: float


def python(*arguments: str) -> Command:
    return sys.executable, "-u", *arguments


def log_of(name: str, folder: Path) -> Path:
    return folder / f"{name}.log"


def _start(job: Job, folder: Path) -> subprocess.Popen[bytes]:
    with log_of(job.name, folder).open("w") as log:
        print(f"$ {shlex.join(job.command)}", file=log, flush=True)
        return subprocess.Popen(
            job.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env={**os.environ, **job.variables},
            process_group=0,
        )


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    """Signals the process and all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def run_together(jobs: Sequence[Job], folder: Path, seconds: float) -> list[Outcome]:
    """Returns how each job ended. None of their processes outlives the call, or `seconds`."""
    start = time.monotonic()
    processes = {}
    outcomes = {}
    is_late = False
    try:
        for job in jobs:
            try:
                processes[job.name] = _start(job, folder)
            except FileNotFoundError:
                result = f"**failed**: {job.command[0]} was not found"
                outcomes[job.name] = Outcome(job.name, result, 0)

        while running := [name for name in processes if name not in outcomes]:
            time.sleep(0.05)
            elapsed = time.monotonic() - start
            for name in running:
                status = processes[name].poll()
                if status is not None or elapsed > seconds:
                    outcomes[name] = Outcome(name, _result(status, is_late), elapsed)
            if not is_late and elapsed > seconds - GRACE:
                is_late = True
                for name in running:
                    _signal(processes[name], signal.SIGINT)
    finally:
        for process in processes.values():
            _signal(process, signal.SIGKILL)
            process.wait()
    return [outcomes[job.name] for job in jobs]


def _result(status: int | None, was_interrupted: bool) -> str:
    if status == 0:
        return PASSED
    if status is None or was_interrupted:
        return OUT_OF_TIME
    return f"**failed** with status {status}"
