"""`make gpu`: checks, tests, tunes and times the kernels on a GPU, in steps that are each short.

It needs no network, given the folder that `make gpu-bundle` prepares. Results are saved as they
come, so a step that fails or runs out of time loses nothing and stops no other.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import torch
from packaging.utils import canonicalize_name, parse_wheel_filename

from tools.gpu_bundle import BUNDLE, ROOT

PACKAGES, TABLES = ROOT / "build/gpu-packages", ROOT / "dp_kernels/tuning/defaults"
GRACE = 15  # seconds in which a command that is out of time may write its summary
STEPS = {
    "check": "every op against its reference",
    "headline": "the benchmarks of the lift, IoU, NMS, attention and the training step",
    "tests": "the tests marked gpu",
    "sweep": "times tile sizes, and writes this GPU's table",
    "sanitizer": "compute-sanitizer's memory, race and barrier checks",
    "benchmarks": "the other benchmarks",
}
SANITIZED = (
    "test_batched_is_the_reference",
    "test_thousands",
    "values_and_gradients",
    "test_raster",
    "test_trace",
)
OURS = "--kernel-name", "kns=2dp"  # the race and barrier checks are slow, so they watch only dp::
SANITIZERS = ("memcheck",), ("racecheck", *OURS), ("synccheck", *OURS), ("initcheck",)
PASSED, OUT_OF_TIME = "passed", "**stopped** at its time limit"

Command = Sequence[str]
Environment = Mapping[str, str]


def python(*arguments: str) -> Command:
    return sys.executable, "-u", *arguments


def run(command: Command, log: Path, environment: Environment, seconds: float) -> str:
    """Appends the command's output to the log, and ends it within `seconds`. Says how it ended."""
    with log.open("a") as file:
        print(f"$ {shlex.join(command)}", file=file, flush=True)
        try:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=ROOT, env=environment, start_new_session=True
            )
        except FileNotFoundError:
            return f"**failed**: {command[0]} was not found"
    try:
        status = process.wait(max(seconds - GRACE, 0))
        return f"**failed** with status {status}" if status else PASSED
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return OUT_OF_TIME
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Report:
    """A folder with each step's log and results, and report.md, which grows after each step."""

    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.seconds, self.has_failed = folder, seconds, False
        self.start = time.monotonic()
        if not (folder / "report.md").exists():
            self._write("| Step | Result | Seconds |\n|---|---|---|")

    def _write(self, line: str) -> None:
        with (self.folder / "report.md").open("a", encoding="utf-8") as file:
            print(line, file=file)
        print(line, flush=True)

    def step(
        self,
        name: str,
        commands: Sequence[Command],
        environment: Environment,
        restarts: bool = True,
    ) -> bool:
        """Returns whether all its commands passed. They share the time that is left.

        Without `restarts`, the next step has only what this one leaves of its time.
        """
        start, results = time.monotonic(), []
        for i, command in enumerate(commands):
            share = (self.start + self.seconds - time.monotonic()) / (len(commands) - i)
            results.append(run(command, self.folder / f"{name}.log", environment, share))
        outcome = "; ".join(dict.fromkeys(results)) or PASSED
        self._write(f"| [{name}]({name}.log) | {outcome} | {time.monotonic() - start:.0f} |")
        self.has_failed |= outcome != PASSED
        if restarts:
            self.start = time.monotonic()
        return outcome == PASSED


def set_up(report: Report, capability: str) -> dict[str, str]:
    """Installs the bundle's wheels that this Python lacks, beside the checkout, and compiles.

    Returns the environment in which the steps find both.
    """
    environment = dict(os.environ)
    for name, folders in (
        ("PYTHONPATH", (ROOT, PACKAGES)),
        ("PATH", (Path(sys.executable).parent, PACKAGES / "bin")),
    ):
        environment[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))
    environment.setdefault("TORCH_CUDA_ARCH_LIST", capability)
    present = {canonicalize_name(x.name) for x in distributions(path=[*sys.path, str(PACKAGES)])}
    wheels = [
        str(x) for x in BUNDLE.glob("*.whl") if parse_wheel_filename(x.name)[0] not in present
    ]
    install = python(
        "-m", "pip", "install", "--no-index", "--no-deps", f"--target={PACKAGES}", *wheels
    )
    if wheels and not report.step("install", [install], environment, restarts=False):
        sys.exit(f"The bundle's wheels did not install: see {report.folder / 'install.log'}")
    libraries = [*ROOT.glob("dp_kernels/_cuda*.so")]
    newest = max(path.stat().st_mtime for path in ROOT.glob("csrc/*/*"))
    if not libraries or libraries[0].stat().st_mtime < newest or "diffpillars" not in present:
        build = python("setup.py", "egg_info", "build_ext", "--inplace")
        if not report.step("build", [build], environment, restarts=False):
            sys.exit(f"The kernels did not compile: see {report.folder / 'build.log'}")
    return environment


def commands_of(step: str, report: Report, is_rehearsal: bool) -> list[Command]:
    pytest = python("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider")
    if step == "check":
        return [python("-m", "diffpillars", "check", "--device", "cuda")]
    if step == "tests":
        workers = min(len(os.sched_getaffinity(0)), 6)
        parallel = ["-n", str(workers), "--dist", "loadgroup"] if find_spec("xdist") else []
        return [[*pytest, "tests", "-m", "gpu and not slow", "--benchmark-disable", *parallel]]
    if step == "sweep":
        seconds = report.start + report.seconds - time.monotonic() - 90  # for the last entry
        return [python("-m", "tools.sweep_tiles", f"--seconds={seconds:.0f}")]
    if step == "sanitizer":
        tests = [*pytest, "tests/kernels", "-m", "gpu", "-k", " or ".join(SANITIZED)]
        if is_rehearsal:  # the sanitizer needs a real GPU
            return [tests]
        return [
            ["compute-sanitizer", "--error-exitcode=1", "--tool", *x, *tests] for x in SANITIZERS
        ]
    marks = "headline" if step == "headline" else "not headline"
    return [[*pytest, "benchmarks", "-m", marks, *["--rehearse=all"] * is_rehearsal]]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_run",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="steps:\n" + "\n".join(f"  {name:12}{does}" for name, does in STEPS.items()),
    )
    parser.add_argument("steps", nargs="*", help="by default, all in the order below")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("out/gpu-%Y%m%d-%H%M%S")))
    parser.add_argument(
        "--seconds", type=float, default=570, help="for a step; the first includes the build"
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the null GPU")
    options = parser.parse_args()
    if unknown := [step for step in options.steps if step not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; the steps are {', '.join(STEPS)}")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no usable GPU; --rehearse runs the steps on the null GPU")

    report = Report(options.out.resolve(), options.seconds)
    major, minor = (9, 0) if options.rehearse else torch.cuda.get_device_capability()
    environment = set_up(report, f"{major}.{minor}")
    for step in options.steps or STEPS:
        variables = environment | {"BENCHMARKS_OUT": str(report.folder / step)}
        if step == "sanitizer":  # so that each tensor is an allocation whose bounds it knows
            variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        if step == "tests":
            variables.setdefault("OMP_NUM_THREADS", "2")
        commands = commands_of(step, report, options.rehearse)
        if options.rehearse:
            values = ["--values"] * (step in ("check", "tests", "sanitizer"))
            commands = [python("-m", "tests.null_gpu", *values, "--", *c[1:]) for c in commands]
        if step == "headline":  # mmcv's kernels, if the bundle has their source
            report.step(
                "rivals", [python("-m", "benchmarks.mmcv_ops")], environment, restarts=False
            )
        report.step(step, commands, variables)
        if step == "sweep":
            shutil.copytree(TABLES, report.folder / "tables", dirs_exist_ok=True)
    print(f"\nThe logs and results are in {report.folder}")
    return report.has_failed


if __name__ == "__main__":
    sys.exit(main())
