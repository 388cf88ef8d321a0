"""`make gpu`: checks, times and tunes the kernels on a GPU, within ten minutes.

It needs no network, given the folder that `make gpu-bundle` prepares. Checks run side by side,
while other processes fill the compilers' caches. Whatever is timed then has the machine to itself.
Results are saved as they come, so a job that fails or runs out of time stops no other.
"""

import argparse
import os
import signal
import sys
import time
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tools.gpu_bundle import MMCV_RELEASE, ROOT
from tools.gpu_report import Report
from tools.gpu_setup import search_paths, set_up_jobs
from tools.jobs import Command, Job, log_of, python

STEPS = {
    "check": "every op against its reference",
    "kernels": "the GPU tests of the lift and of attention",
    "lift": "times frustum_to_bev",
    "attention": "times attention and window attention in bfloat16",
    "step": "times the paper's training step against stock ones, eager and graphed",
    "compiled": "times that step against the compiled stock one",
    "tests": "the other GPU tests",
    "racecheck": "compute-sanitizer's check for races",
    "tune": "diffpillars tune",
    "benchmarks": "the other benchmarks, for as long as there is time",
    "profile": "the time of each of our kernels in the main benchmarks",
    "sanitizer": "compute-sanitizer's other checks, which run only if this step is named",
}
PAPER_STEP = "benchmarks/test_model.py::test_training_step[clevr-paper-16]"
TIMED = {
    "lift": [
        "benchmarks/test_lift.py::test_frustum_to_bev",
        "benchmarks/test_surround.py::test_frustum_to_bev_of_six_cameras",
    ],
    "attention": ["benchmarks/test_attention.py"],
    "step": [PAPER_STEP],
    "compiled": ["benchmarks/test_model.py::test_step_against_compiled[clevr-paper-16]"],
}
IN_BFLOAT16 = "not float32"
TIMED_NEXT = "benchmarks/test_deformable.py", "benchmarks/test_pool.py", "benchmarks/test_norm.py"
STOCK_NETWORKS = "encoder", "detector.unet", "renderer.unet"
SANITIZED = (
    "_cuda.py or values_and_gradients or test_batched_is_the_reference or test_thousands"
    " or test_raster or test_trace"
)
OURS = "--kernel-name", "kns=2dp"  # the race and barrier checks are slow, so they watch only dp::
TUNE_SECONDS = 180
TUNE_MARGIN = 25  # for its imports, and for the entry that it has begun
CACHES = ROOT / "build/gpu-caches"
PROBE = "import sys, dp_kernels; sys.exit(dp_kernels.gpu_obstacle())"


class Stage(NamedTuple):
    """Jobs that run side by side."""

    jobs: list[Job]
    reserved: float  # the seconds that earlier stages must leave for it
    is_shared: bool = False  # whether several processes use the GPU


def files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))


def pytest(*arguments: str) -> Command:
    options = "-v", "--tb=short", "--failures-at-once", "-p", "no:cacheprovider"
    return python("-m", "pytest", *options, *arguments)


def workers(share: float) -> list[str]:
    """pytest's options for this share of the cores. Each worker takes GPU memory, so few start."""
    if not find_spec("xdist"):
        return []
    cores = min(len(os.sched_getaffinity(0)), 16)
    return ["-n", str(max(round(share * cores), 1)), "--maxschedchunk=1"]


class Plan:
    """The stages that carry out some steps."""

    def __init__(self, steps: Collection[str], folder: Path, is_rehearsal: bool) -> None:
        self.steps = steps
        self.folder = folder
        self.is_rehearsal = is_rehearsal
        self.new_tests = files("tests/kernels/test_lift*.py")
        self.new_tests += files("tests/kernels/test_attention*.py")

    def stages(self) -> list[Stage]:
        stages = [
            Stage([*self._first_checks(), *self._first_warm_ups()], 150, is_shared=True),
            Stage(self._first_times(), 230),
            Stage([*self._other_checks(), *self._other_warm_ups()], 55, is_shared=True),
            Stage(self._tuning(), 50),
            Stage(self._other_times(), 30),
            Stage(self._profile(), 25),
        ]
        return [stage for stage in stages if stage.jobs]

    def on_gpu(self, command: Command, with_values: bool = False) -> Command:
        """The Python command, which in a rehearsal runs on the null GPU."""
        if not self.is_rehearsal:
            return command
        values = ["--values"] if with_values else []
        return python("-m", "tests.null_gpu", *values, "--", *command[1:])

    def _timed(self, *steps: str) -> list[str]:
        return [test for step in steps if step in self.steps for test in TIMED[step]]

    def _check(self, name: str, command: Command) -> Job:
        return Job(name, self.on_gpu(command, with_values=True), {"OMP_NUM_THREADS": "2"})

    def _tests(self, name: str, share: float, *selection: str) -> Job:
        options = "-m", "gpu and not slow", "--benchmark-disable", *workers(share)
        return self._check(name, pytest(*selection, *options))

    def _sanitizer(self, name: str, tool: Sequence[str], paths: Sequence[str]) -> Job:
        job = self._check(name, pytest(*paths, "-m", "gpu and not slow", "-k", SANITIZED))
        if self.is_rehearsal:  # the sanitizer needs a real GPU
            return job
        command = ["compute-sanitizer", "--error-exitcode=1", "--tool", *tool, *job.command]
        # Without the allocator's cache, each tensor is an allocation whose bounds it knows.
        return Job(name, command, {**job.variables, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    def _benchmarks(self, name: str, *arguments: str) -> Job:
        command = self.on_gpu(pytest(*arguments))
        return Job(name, command, {"BENCHMARKS_OUT": str(self.folder / name)})

    def _times(self, name: str, *selection: str) -> Job:
        rehearsal = ["--rehearse=timing"] if self.is_rehearsal else []
        return self._benchmarks(name, *selection, *rehearsal)

    def _warm_up(self, name: str, *arguments: str) -> Job:
        return self._benchmarks(f"warm-{name}", *arguments, "--rehearse=compiled")

    def _first_checks(self) -> list[Job]:
        jobs = []
        if "check" in self.steps:
            command = python("-m", "diffpillars", "check", "--device", "cuda")
            jobs.append(self._check("check", command))
        if "kernels" in self.steps:
            jobs.append(self._tests("kernels", 0.4, *self.new_tests))
        return jobs

    def _first_warm_ups(self) -> list[Job]:
        jobs = []
        if ops := self._timed("lift", "attention"):
            jobs.append(self._warm_up("ops", *ops, "-k", IN_BFLOAT16, *workers(0.3)))
        if self._timed("step", "compiled"):
            jobs.append(self._warm_up("step", PAPER_STEP))
        if "compiled" in self.steps:
            for network in STOCK_NETWORKS:
                command = python("-m", "benchmarks.precompile", "clevr-paper", network)
                jobs.append(Job(f"warm-{network}", self.on_gpu(command)))
        if "benchmarks" in self.steps and MMCV_RELEASE.exists():
            jobs.append(Job("warm-mmcv", python("-m", "benchmarks.mmcv_ops")))
        return jobs

    def _first_times(self) -> list[Job]:
        tests = self._timed(*TIMED)
        return [self._times("times", *tests, "-k", IN_BFLOAT16)] if tests else []

    def _other_checks(self) -> list[Job]:
        jobs = []
        if "tests" in self.steps:
            ignored = [f"--ignore={path}" for path in self.new_tests]
            jobs.append(self._tests("tests", 0.6, "tests", *ignored))
        # The sanitizer is slow, so the kernels that make most use of warps get a process each.
        foremost = [*files("tests/kernels/test_*_cuda.py"), "tests/kernels/test_deformable.py"]
        others = [path for path in files("tests/kernels/test_*.py") if path not in foremost]
        if "racecheck" in self.steps:
            groups = {Path(path).stem.removeprefix("test_"): [path] for path in foremost}
            groups["others"] = [path for path in others if path not in self.new_tests]
            for name, paths in groups.items():
                jobs.append(self._sanitizer(f"racecheck-{name}", ["racecheck", *OURS], paths))
        if "sanitizer" in self.steps:
            for tool in (["memcheck"], ["synccheck", *OURS], ["initcheck"]):
                jobs.append(self._sanitizer(tool[0], tool, foremost + others))
        return jobs

    def _other_benchmarks(self) -> list[str]:
        """Their files, with the whole steps last, and then the options that leave out the rest."""
        paths = sorted(files("benchmarks/test_*.py"), key=lambda path: "test_model" in path)
        left_out = [f"--deselect={test}" for step in TIMED for test in TIMED[step] if "::" in test]
        in_float32 = "not test_attention.py or float32"
        return [*dict.fromkeys([*TIMED_NEXT, *paths]), *left_out, "-k", in_float32]

    def _other_warm_ups(self) -> list[Job]:
        """Whole steps take too much memory to run beside the tests."""
        if "benchmarks" not in self.steps:
            return []
        selection = [x for x in self._other_benchmarks() if x != "benchmarks/test_model.py"]
        return [self._warm_up("benchmarks", *selection, *workers(0.25))]

    def _tuning(self) -> list[Job]:
        command = self.on_gpu(python("-m", "diffpillars", "tune"), with_values=True)
        return [Job("tune", command)] if "tune" in self.steps else []

    def _other_times(self) -> list[Job]:
        job = self._times("benchmarks", *self._other_benchmarks())
        return [job] if "benchmarks" in self.steps else []

    def _profile(self) -> list[Job]:
        tests = *TIMED["lift"], *TIMED["attention"], *TIMED_NEXT[:2], PAPER_STEP
        choice = f"(forward or backward or paper) and {IN_BFLOAT16}"
        job = self._benchmarks("profile", *tests, "-k", choice, "--rehearse=ours", "--kernels")
        return [job] if "profile" in self.steps else []


def time_limit(left: float, stages: Sequence[Stage]) -> float:
    """For the first of these stages. If too little is left for all, each gives up a like share."""
    own = stages[0].reserved
    later = sum(stage.reserved for stage in stages[1:])
    return max(left - later, left * own / (own + later))


def told_of(limit: float, job: Job) -> Job:
    """`tune` can keep to a limit by itself, and then says what it has found."""
    if job.name != "tune":
        return job
    seconds = min(max(limit - TUNE_MARGIN, 1), TUNE_SECONDS)
    return job._replace(command=[*job.command, f"--seconds={seconds:.0f}"])


def forget_tuning() -> None:
    """Inductor times its tile sizes, and what it chose on a shared GPU would slow our rivals."""
    for path in CACHES.rglob("*.best_config"):
        path.unlink()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_run",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="steps:\n" + "\n".join(f"  {name:12}{does}" for name, does in STEPS.items()),
    )
    parser.add_argument("steps", nargs="*", help="they run in the order below")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("out/gpu-%Y%m%d-%H%M%S")))
    parser.add_argument("--archive", type=Path, help="also keep all results in this .tar.gz")
    parser.add_argument("--seconds", type=float, default=580, help="for the whole run")
    parser.add_argument("--build", action="store_true", help="even if there are libraries already")
    parser.add_argument("--rehearse", action="store_true", help="run on the null GPU")
    options = parser.parse_args()
    if unknown := [step for step in options.steps if step not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; the steps are {', '.join(STEPS)}")
    options.steps = options.steps or [step for step in STEPS if step != "sanitizer"]
    return options


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    # Either signal must end the jobs, and they must not inherit a SIGINT that is ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ.update(search_paths())
    os.environ["TRITON_CACHE_DIR"] = str(CACHES / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHES / "inductor")
    os.environ["COLUMNS"] = "200"  # or pytest cuts the reasons from its list of failures
    if options.rehearse:  # what `tune` chooses there must not outlast the checkout
        os.environ["XDG_CACHE_HOME"] = str(CACHES)

    report = Report(options.out.resolve(), options.archive)
    plan = Plan(options.steps, report.folder, options.rehearse)
    probe = Job("probe", plan.on_gpu(python("-c", PROBE)))
    for jobs in filter(None, [set_up_jobs(options.build, options.rehearse), [probe]]):
        if failed := report.run(jobs, deadline - time.monotonic()):
            print(log_of(failed[0], report.folder).read_text("utf-8")[-3000:])
            print("The kernels cannot run. If they were built elsewhere, --build compiles them.")
            return 1

    failed = []
    stages = plan.stages()
    for i, stage in enumerate(stages):
        limit = time_limit(deadline - time.monotonic(), stages[i:])
        failed += report.run([told_of(limit, job) for job in stage.jobs], limit)
        if stage.is_shared:
            forget_tuning()
    print(f"\nThe logs and results are in {options.archive or report.folder}\n\n{report.summary()}")
    return int(any(not name.startswith("warm-") for name in failed))


if __name__ == "__main__":
    sys.exit(main())
