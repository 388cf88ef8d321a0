"""Times an op beside its rivals, on the GPU if there is one, after checking that they agree.

On the null GPU only the benchmarks marked `host` run, and there are no values to compare.
"""

import json
import os
import time
from pathlib import Path
from statistics import median

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import report
from benchmarks.measure import (
    as_call,
    assert_agree,
    kernel_microseconds,
    launches,
    machine,
    milliseconds,
    peak_megabytes,
    size_of,
)
from benchmarks.workloads import IS_SMALL, ON_GPU
from diffpillars.devices import use_fastest_convolutions
from tests import null_gpu
from tools.device_time import queued_milliseconds

ROWS = []
FOLDER = Path(os.environ.get("BENCHMARKS_OUT") or time.strftime("out/benchmarks-%Y%m%d-%H%M%S"))
# The time to wake autograd's thread varies widely, so host times need more rounds.
WARMUP, ROUNDS = (5, 100) if null_gpu.IS_ACTIVE else (3, 30) if ON_GPU else (1, 5)
IS_REAL_GPU = ON_GPU and not null_gpu.IS_ACTIVE
FEWEST_ROUNDS, SECONDS = 5, 2  # on a GPU, a race that would take longer has fewer rounds

use_fastest_convolutions()


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse",
        choices=["all", "ours"],
        help="call each benchmark's contenders twice, or only ours, and time nothing",
    )
    parser.addoption(
        "--kernels",
        action="store_true",
        help="with --rehearse on a GPU, write each contender's time by kernel to kernels.jsonl",
    )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def race(benchmark, request):
    def run(
        title,
        ours,
        rivals,
        inputs=(),
        *,
        backward=False,
        tolerance=1e-4,
        decode=None,
        besides=None,
        products=None,
        rival_inputs=None,
    ):
        """Takes turns between `ours`, the `rivals` and the calls `besides`, and records medians.

        A rival that is None is absent. `decode` maps a contender's name to a function, not timed,
        that makes its result comparable. `products` is, or returns, the dtype and the number of
        floating-point operations of the matrix products that the whole call needs.
        """
        rehearsal = request.config.getoption("--rehearse")
        calls = {"ours": as_call(ours, inputs, backward)}
        if rehearsal != "ours":
            given = rival_inputs or inputs
            calls |= {name: as_call(f, given, backward) for name, f in rivals.items() if f}

        def results(name):
            """The output and, with a backward, the gradients."""
            return tree_leaves((decode or {}).get(name, lambda x: x)(calls[name]()))

        if not null_gpu.IS_ACTIVE:
            ours = results("ours")
            for name in list(calls)[1:]:
                assert_agree(ours, results(name), tolerance, name)
            del ours

        if rehearsal or IS_SMALL:  # in the latter case, the others have just been called
            others = [*(besides or {}).values()]
            unused = [*calls.values(), *others] * 2 if rehearsal else others
            benchmark.disabled = True
            benchmark(lambda: [call() is None for call in unused])
            if request.config.getoption("--kernels"):
                save_kernel_times(title + ", with backward" * backward, calls | (besides or {}))
            return
        calls |= besides or {}
        times = {name: [] for name in calls}

        def take_turns(*names):
            for name in names:
                times[name].append(milliseconds(calls[name]))

        def figures(name):
            if name not in calls:
                return None
            cost = ("launches", launches) if null_gpu.IS_ACTIVE else ("mb", peak_megabytes)
            row = {"ms": median(times[name][-rounds:]), cost[0]: cost[1](calls[name])}
            if IS_REAL_GPU and inputs:
                queued = (queued_milliseconds(calls[name], min(2 * row["ms"], 5)) for _ in range(7))
                row["queued_ms"] = median(queued)
            return row

        warmup, rounds = WARMUP, ROUNDS
        if IS_REAL_GPU:
            for _ in range(warmup):
                take_turns(*calls)
            affordable = int(1e3 * SECONDS / sum(each[-1] for each in times.values()))
            warmup, rounds = 0, min(max(affordable, FEWEST_ROUNDS), ROUNDS)

        benchmark.name = title + (", with backward" if backward else "")
        benchmark.pedantic(
            lambda: take_turns("ours"),
            setup=lambda: take_turns(*list(calls)[1:]),
            warmup_rounds=warmup,
            rounds=rounds,
        )
        if not benchmark.disabled:
            dtype, operations = (products() if callable(products) else products) or (
                torch.float32,
                0,
            )
            benchmark.extra_info |= {
                "name": benchmark.name,
                "ours": figures("ours"),
                "rivals": {name: figures(name) for name in rivals},
                "besides": {name: figures(name) for name in besides or {}},
                "bytes": size_of([inputs, calls["ours"]()]) if inputs else 0,
                "products": {str(dtype): operations},
            }
            ROWS.append(benchmark.extra_info)
            report.save(so_far(), FOLDER / "results.json")  # so that a run that is cut short counts

    return run


def save_kernel_times(title, calls):
    times = {name: kernel_microseconds(call) for name, call in calls.items()}
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "kernels.jsonl").open("a") as file:
        file.write(json.dumps({title: times}) + "\n")


def so_far():
    rounds = f"{FEWEST_ROUNDS} to {ROUNDS}" if IS_REAL_GPU else ROUNDS
    return {"machine": machine(), "rounds": rounds, "rows": ROWS}


def pytest_collection_modifyitems(config, items):
    times_the_host = null_gpu.IS_ACTIVE and not config.getoption("--rehearse")
    kinds = [bool(item.get_closest_marker("host")) == times_the_host for item in items]
    config.hook.pytest_deselected(
        items=[x for x, kept in zip(items, kinds, strict=True) if not kept]
    )
    items[:] = [item for item, kept in zip(items, kinds, strict=True) if kept]
    items.sort(key=lambda item: "compiled" in item.name)  # they take minutes, so they go last


def pytest_terminal_summary(terminalreporter):
    if ON_GPU:
        from tools.compiler_report import compiled_variants, resources_of  # it imports Triton

        FOLDER.mkdir(parents=True, exist_ok=True)
        variants = [resources_of(variant)._asdict() for variant in compiled_variants()]
        (FOLDER / "compiled.json").write_text(json.dumps(variants, indent=1) + "\n")
    if ROWS:
        report.write(so_far(), FOLDER)
        terminalreporter.section(f"the report, also in {FOLDER}")
        terminalreporter.line(report.table(so_far()))
