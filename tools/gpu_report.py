"""Runs every GPU test, the sanitizer and the benchmarks, and writes one report: `make gpu`."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

import dp_kernels

MAKE = "make", f"BIN={Path(sys.executable).parent}", "INSTALLED="
STEPS = {
    "tests": (sys.executable, "-m", "pytest", "tests", "-m", "gpu"),
    "sanitizer": (*MAKE, "sanitize"),
    "rivals": (*MAKE, "rivals"),
    "benchmarks": (*MAKE, "bench"),
}


def report(steps: Mapping[str, Sequence[str]], folder: Path, title: str) -> bool:
    """Whether all passed. A step that fails stops no other, and the report grows after each."""
    folder.mkdir(parents=True)
    lines, failures = [f"# {title}", "", "| Step | Result | Seconds |", "|---|---|---|"], 0
    for name, command in steps.items():
        print(f"Running {name}, into {folder / name}.log", flush=True)
        start, env = time.monotonic(), os.environ | {"BENCHMARKS_OUT": str(folder)}
        with (folder / f"{name}.log").open("wb") as log:
            status = subprocess.call(command, stdout=log, stderr=log, env=env)
        failures += status != 0
        result = f"**failed** with status {status}" if status else "passed"
        lines.append(f"| [{name}]({name}.log) | {result} | {time.monotonic() - start:.0f} |")
        timings = [path.read_text("utf-8") for path in folder.glob("table.md")]
        (folder / "report.md").write_text("\n".join([*lines, "", *timings]), "utf-8")
    print(*lines, f"\nThe report is {folder / 'report.md'}", sep="\n")
    return not failures


if __name__ == "__main__":
    if obstacle := dp_kernels.gpu_obstacle():
        sys.exit(f"make gpu needs a GPU: {obstacle}")
    out = Path(time.strftime("out/gpu-%Y%m%d-%H%M%S"))
    sys.exit(not report(STEPS, out, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"))
