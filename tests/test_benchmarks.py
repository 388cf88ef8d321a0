"""The benchmarks' harness: what it reports, and what a failure costs."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from benchmarks import race, report
from dp_kernels.tuning.device_time import Timing
from tests import null_gpu

ROOT = Path(__file__).parents[1]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

FAULTY_RIVALS = """
from benchmarks.absent import UNABLE

def test_faulty(race):
    calls = iter(range(3))
    rivals = {
        "right": lambda x: x + x,
        "wrong": lambda x: x,
        "not a number": lambda x: x * torch.nan,
        "broken": lambda x: 1 / 0,
        "tiring": lambda x: x * (2 + 0 * next(calls)),
        "unable": UNABLE,
    }
    race("doubling", lambda x: 2 * x, rivals, [torch.ones(4)], note="a note")
"""
BROKEN_CAPTURE = """
def test_before(race):
    race("before", lambda: torch.rand(1, device="cuda"), {})

def test_breaks():
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.cuda.CUDAGraph().capture_begin()
    torch.cuda.synchronize()

def test_after(race):
    race("after", lambda: torch.rand(1, device="cuda"), {})
"""


def run_benchmarks(source, folder, environment, *options):
    """Returns the output of a run that must fail, and the rows that it saved."""
    (folder / "test_own.py").write_text(f"import torch\n{source}")
    plugins = "-p", "tests.gpu_faults", "-p", "benchmarks.conftest"
    # pytest-benchmark would time nothing if it took the new process for a parallel worker.
    environment = {k: v for k, v in environment.items() if not k.startswith("PYTEST_XDIST")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, *options, folder / "test_own.py"],
        cwd=ROOT,
        env=environment | {"BENCHMARKS_OUT": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "results.json").read_text())["rows"]


@pytest.mark.xdist_group("gigabytes")
def test_faulty_rivals_fail_a_benchmark_after_its_row_is_saved(tmp_path):
    output, (row,) = run_benchmarks(FAULTY_RIVALS, tmp_path, ON_CPU)
    timed = [name for name, figures in row["rivals"].items() if figures]
    assert timed == ["right", "wrong", "not a number"]
    assert row["remarks"] == {
        "wrong": "DISAGREES: result 0 differs by 1 of its norm",
        "not a number": "DISAGREES: result 0 differs by nan of its norm",
        "broken": "FAILED with ZeroDivisionError",
        "tiring": "FAILED with StopIteration",
        "unable": "cannot take these inputs",
    }
    assert "division by zero" in output and "| doubling (a note) |" in output
    assert re.search(r"(?m)^doubling \(a note\): .* ms; right .*×; wrong", output)


@pytest.mark.skipif(bool(null_gpu.obstacle()), reason=str(null_gpu.obstacle()))
def test_the_run_goes_on_after_a_test_has_left_the_gpu_unusable(tmp_path):
    environment = null_gpu.environment()
    output, rows = run_benchmarks(BROKEN_CAPTURE, tmp_path, environment, "--rehearse=timing")
    assert [row["name"] for row in rows] == ["before", "after"]
    assert re.search("FAILED .*test_breaks - .*CUDA error", output) and " 1 passed" in output


def collected(*arguments):
    """The benchmarks that these arguments choose, where only the dependencies are installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = {canonicalize_name(name) for name in project["optional-dependencies"]["test"]}
    owners = packages_distributions().items()
    blocked = [module for module, names in owners if extras & set(map(canonicalize_name, names))]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({blocked})); pytest.main()"
    options = "--collect-only", "-q", "-p", "pytest_benchmark.plugin"
    done = subprocess.run(
        [sys.executable, "-c", script, *options, *arguments],
        cwd=ROOT,
        env=ON_CPU | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "hypothesis" in blocked and "error" not in done.stdout, done.stdout + done.stderr
    return re.findall(r"(?m)^benchmarks/\w+\.py::test_(\w+)", done.stdout)


def test_the_default_is_the_headline_and_needs_no_extra_package():
    names = collected("benchmarks")
    assert len(names) < 15
    assert set(names) == {
        *("frustum_to_bev", "frustum_to_bev_of_six_cameras", "bev_pool", "deformable_attention"),
        *("attention", "window_attention", "pairwise_iou", "nms", "training_step"),
    }


@pytest.mark.parametrize(
    "arguments",
    ["benchmarks --all", "benchmarks/test_mesh.py", "benchmarks -k mesh", "benchmarks -m real_gpu"],
)
def test_any_other_choice_is_made_among_all_benchmarks(arguments):
    assert "rasterize_meshes" in collected(*arguments.split())


def test_a_head_start_covers_the_hosts_time_and_contenders_take_turns(benchmark, monkeypatch):
    turns = []

    def time_on_gpu(call, head_start=0):
        """Each call returns its host's time, and takes the GPU 1 ms."""
        host_ms = call()
        turns.append((host_ms, bool(head_start)))
        return Timing(1 + max(host_ms - head_start, 0), host_ms, head_start > host_ms)

    monkeypatch.setattr(race, "time_on_gpu", time_on_gpu)
    monkeypatch.setattr(race, "peak_megabytes", lambda _: 0)
    contest = race.GpuRace()
    contest.enter("ours", lambda: 2)
    contest.enter("many launches", lambda: 80)
    figures = contest.run(benchmark)
    assert figures["many launches"] == {"ms": 81, "mb": 0, "queued_ms": 1, "waits": False}
    assert turns[-4:] == [(2, True), (80, True), (80, False), (2, False)]


def test_a_gpus_ratio_is_of_queued_times_and_of_rivals_that_agree():
    def figures(ms, queued_ms, waits=False):
        return {"ms": ms, "mb": 1, "queued_ms": queued_ms, "waits": waits}

    rivals = {"a": figures(6, 5, waits=True), "b": figures(8, 4), "c": figures(1, 1)}
    row = {"name": "op", "ours": figures(3, 1), "rivals": rivals, "besides": {}}
    row |= {"remarks": {"c": "DISAGREES"}, "bytes": 0, "products": {"float": 0}}
    machine = {"kind": "gpu", "device": "a GPU", "versions": {}, "bytes_per_second": 1}
    machine["operations_per_second"] = {"float": 1}
    table = report.table({"machine": machine, "rounds": 5, "rows": [row]})
    others = "a 5.0× †, 1.0 MB; c 1.0×, 1.0 MB, DISAGREES"
    assert f"| op | 1.0 | 1.0 |  | b | 4.0 | 1.0 | **4.0×** | 3.0 ms, 2.0× | {others} |" in table
