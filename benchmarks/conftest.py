"""Times an op beside its rivals, on the GPU if there is one, after checking that they agree."""

import os
import time
from pathlib import Path
from statistics import median

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import report
from benchmarks.measure import as_call, assert_agree, machine, milliseconds, peak_megabytes, size_of
from benchmarks.workloads import ON_GPU

ROWS = []
FOLDER = Path(os.environ.get("BENCHMARKS_OUT") or time.strftime("out/benchmarks-%Y%m%d-%H%M%S"))
WARMUP, ROUNDS = (5, 30) if ON_GPU else (1, 5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        yield


@pytest.fixture
def race(benchmark):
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
    ):
        """Takes turns between `ours`, the `rivals` and the calls `besides`, and records medians.

        A rival that is None is absent. `decode` maps a contender's name to a function, not timed,
        that makes its result comparable. `products` is the dtype and the number of floating-point
        operations of the matrix products that the whole call needs.
        """
        present = {"ours": ours} | {name: rival for name, rival in rivals.items() if rival}

        calls = {name: as_call(function, inputs, backward) for name, function in present.items()}

        def results(name):
            """The output and, with a backward, the gradients."""
            return tree_leaves((decode or {}).get(name, lambda x: x)(calls[name]()))

        ours = results("ours")
        for name in list(present)[1:]:
            assert_agree(ours, results(name), tolerance, name)
        del ours

        calls |= besides or {}
        times = {name: [] for name in calls}

        def take_turns(*names):
            for name in names:
                times[name].append(milliseconds(calls[name]))

        def figures(name):
            if name not in calls:
                return None
            return {"ms": median(times[name][-ROUNDS:]), "mb": peak_megabytes(calls[name])}

        benchmark.name = title + (", with backward" if backward else "")
        benchmark.pedantic(
            lambda: take_turns("ours"),
            setup=lambda: take_turns(*list(calls)[1:]),
            warmup_rounds=WARMUP,
            rounds=ROUNDS,
        )
        if not benchmark.disabled:
            dtype, operations = products or (torch.float32, 0)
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


def so_far():
    return {"machine": machine(), "rounds": ROUNDS, "rows": ROWS}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "compiled" in item.name)  # they take minutes, so they go last


def pytest_terminal_summary(terminalreporter):
    if ROWS:
        report.write(so_far(), FOLDER)
        terminalreporter.section(f"the report, also in {FOLDER}")
        terminalreporter.line(report.table(so_far()))
