"""Times an op beside its rivals, on the GPU if there is one, and checks that they agree.

By default only the headline rows run. On the null GPU only the benchmarks marked `host` do, and
there are no values to compare.
"""

import gc
import json
import os
import time
from pathlib import Path

import pytest
import torch

from benchmarks import report
from benchmarks.candidates import kernel_suffix  # noqa: F401
from benchmarks.measure import machine, size_of
from benchmarks.race import OURS, RACES
from benchmarks.row_printer import RowPrinter
from benchmarks.selection import Selection
from benchmarks.workloads import IS_SMALL, ON_GPU
from diffpillars.devices import use_fastest_convolutions
from tests import null_gpu

ROWS = []
# It goes into the environment, for a new process that takes over after a GPU's fault.
FOLDER = Path(
    os.environ.setdefault("BENCHMARKS_OUT", time.strftime("out/benchmarks-%Y%m%d-%H%M%S"))
)
RESULTS = FOLDER / "results.json"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="every benchmark, not only the headline")
    parser.addoption(
        "--rehearse",
        choices=["all", "ours", "compiled", "timing"],
        help="time nothing, and call all contenders, or ours, or ours and the compiled ones. "
        "With timing, the null GPU goes through a real one's races, whose times mean nothing",
    )
    parser.addoption(
        "--kernels",
        action="store_true",
        help="with --rehearse on a GPU, write each contender's time by kernel to kernels.jsonl",
    )


def pytest_configure(config):
    # That rehearsal is for filling the compilers' caches, and cuDNN keeps none of its timings.
    if config.getoption("--rehearse") != "compiled":
        use_fastest_convolutions()
    if config.getoption("--after") and RESULTS.exists():
        ROWS.extend(json.loads(RESULTS.read_text())["rows"])
    config.pluginmanager.register(Selection(config, kind_of_time(config) == "host"))
    config.pluginmanager.register(RowPrinter(config, FOLDER / "rows.txt"))


def kind_of_time(config):
    if null_gpu.IS_ACTIVE and not config.getoption("--rehearse"):
        return "host"
    return "gpu" if ON_GPU else "cpu"


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    torch.compiler.reset()
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()  # the last benchmark's CUDA graphs may be held by a cycle
        torch.cuda.empty_cache()


@pytest.fixture
def race(benchmark, request):
    config = request.config
    rehearsal = config.getoption("--rehearse")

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
        note=None,
    ):
        """Takes turns between `ours`, the `rivals` and the calls `besides`, and records medians.

        A rival may be an `Absent`. One that raises or disagrees fails the test, after the row has
        been saved. `decode` maps a contender's name to a function, not timed, that makes its result
        comparable. `products` is, or returns, the dtype and the number of floating-point operations
        of the matrix products that the whole call needs. The table shows `note` after the title.
        """
        title += ", with backward" if backward else ""
        besides = besides or {}
        contest = RACES[kind_of_time(config)]()
        contest.enter(OURS, ours, inputs, backward)
        for name, rival in rivals.items():
            if takes_part(name, rehearsal):
                contest.enter(name, rival, rival_inputs or inputs, backward)
        for name, call in besides.items():
            contest.enter(name, call)
        is_compared = not null_gpu.IS_ACTIVE and rehearsal != "compiled"
        if is_compared:
            contest.compare(rivals, tolerance, decode or {})

        if rehearsal == "compiled":
            untimed(benchmark, contest.fill_caches)
        elif rehearsal in ("all", "ours"):
            untimed(benchmark, contest.call_once, 3 * list(contest.calls))  # as far as a capture
            if config.getoption("--kernels"):
                save_kernel_times(title, contest.kernel_times())
        elif IS_SMALL or benchmark.disabled:
            untimed(benchmark, contest.call_once, besides if is_compared else contest.calls)
        else:
            benchmark.name = title
            figures = contest.run(benchmark)
            row = benchmark.extra_info
            row["name"] = title
            row["note"] = note
            row["ours"] = figures[OURS]
            row["rivals"] = {name: figures.get(name) for name in rivals}
            row["besides"] = {name: figures.get(name) for name in besides}
            row["remarks"] = contest.remarks
            row["bytes"] = size_of([inputs, contest.calls[OURS]()]) if inputs else 0
            save_row(row, products, request)

        if contest.faults:
            summary = "; ".join(f"{name} {contest.remarks[name]}" for name in contest.faults)
            pytest.fail("\n\n".join([summary, *contest.faults.values()]), pytrace=False)

    return run


def untimed(benchmark, function, *arguments):
    benchmark.disabled = True
    benchmark(function, *arguments)


def save_row(row, products, request):
    """Saves every row so far, so that a run that is cut short counts.

    It does so before counting the products too, since that may run a rival again.
    """
    row["products"] = {str(torch.float32): 0}
    ROWS.append(row)
    report.save(so_far(request.config), RESULTS)
    request.node.user_properties.append(("row", report.line(row)))
    if products:
        dtype, operations = products() if callable(products) else products
        row["products"] = {str(dtype): operations}
        report.save(so_far(request.config), RESULTS)


def takes_part(rival, rehearsal):
    if rehearsal == "compiled":
        return "compiled" in rival
    return rehearsal != "ours"


def save_kernel_times(title, times):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "kernels.jsonl").open("a") as file:
        file.write(json.dumps({title: times}) + "\n")


def so_far(config):
    kind = kind_of_time(config)
    return {"machine": machine(kind), "rounds": RACES[kind].described_rounds(), "rows": ROWS}


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        report.write(so_far(config), FOLDER)
        terminalreporter.section(f"the report, also in {FOLDER}")
        terminalreporter.line(report.table(so_far(config)))
    if ROWS and ON_GPU:
        from tools.compiler_report import compiled_variants, resources_of  # it imports Triton

        variants = [resources_of(variant)._asdict() for variant in compiled_variants()]
        (FOLDER / "compiled.json").write_text(json.dumps(variants, indent=1) + "\n")


def pytest_benchmark_group_stats(config):
    """Its own table has our wall times alone, so it is shown only for `--benchmark-compare`."""
    return None if config.getoption("benchmark_compare") else []
