"""Times an op beside its rivals, on the GPU if there is one, after checking that they agree."""

from statistics import median

import pytest
import torch

from benchmarks.measure import as_call, milliseconds, peak_megabytes

RESULTS = []


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def race(benchmark):
    def run(
        title, ours, rivals, inputs, *, backward=False, tolerance=1e-4, decode=None, limits=None
    ):
        """Takes turns between `ours`, the `rivals` and the `limits`, and records their medians.

        A rival that is None is absent. `decode` maps a contender's name to a function, not timed,
        that makes its result comparable. A limit is any other call to time, such as a plain copy.
        """
        present = {"ours": ours} | {name: rival for name, rival in rivals.items() if rival}

        @torch.no_grad()
        def result(name):
            return (decode or {}).get(name, lambda x: x)(present[name](*inputs)).float()

        for name in list(present)[1:]:
            want = result(name)
            assert (result("ours") - want).norm() <= tolerance * want.norm(), name
            del want

        calls = {name: as_call(function, inputs, backward) for name, function in present.items()}
        calls |= limits or {}
        on_gpu, times = inputs[0].is_cuda, {name: [] for name in calls}
        warmup, rounds = (5, 30) if on_gpu else (1, 5)

        def take_turns(*names):
            for name in names:
                times[name].append(milliseconds(calls[name], on_gpu))

        benchmark.name = title + (", forward + backward" if backward else "")
        benchmark.pedantic(
            lambda: take_turns("ours"),
            setup=lambda: take_turns(*list(calls)[1:]),
            warmup_rounds=warmup,
            rounds=rounds,
        )
        benchmark.extra_info["torch"] = torch.__version__
        benchmark.extra_info["device"] = torch.cuda.get_device_name() if on_gpu else "cpu"
        benchmark.extra_info["ms"] = dict.fromkeys(["ours", *rivals]) | {
            name: median(values[-rounds:]) for name, values in times.items()
        }
        if not benchmark.disabled:
            benchmark.extra_info["mb"] = {n: peak_megabytes(c, on_gpu) for n, c in calls.items()}
            RESULTS.append((benchmark.name, benchmark.extra_info))

    return run


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section(f"median times and peak memory on {RESULTS[0][1]['device']}")
    for title, facts in RESULTS:
        terminalreporter.line(title)
        for name, ms in facts["ms"].items():
            figures = (
                ms
                and f"{ms:12,.3f} ms{ms / facts['ms']['ours']:9.2f}x{facts['mb'][name]:10,.1f} MB"
            )
            terminalreporter.line(f"    {name:24}{figures or 'absent':>15}")
