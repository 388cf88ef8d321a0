"""Times an op beside its rivals, on the GPU if there is one, after checking that they agree."""

import time
from statistics import median

import pytest
import torch

RESULTS = []


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def milliseconds(call, on_gpu):
    if not on_gpu:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()  # so the time to launch counts
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def as_call(function, inputs, backward):
    if not backward:
        return lambda: function(*inputs)
    leaves = [t.detach().requires_grad_() for t in inputs]
    upstream = torch.randn_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


@pytest.fixture
def race(benchmark):
    def run(
        title, ours, rivals, inputs, *, backward=False, tolerance=1e-4, decode=None, limits=None
    ):
        """Takes turns between `ours`, the `rivals` and the `limits`, and records their medians.

        A rival that is None is absent. `decode` maps a contender's name to a function, not timed,
        that makes its result comparable. A limit is a call that shows what the hardware can do.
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
            RESULTS.append((benchmark.name, benchmark.extra_info))

    return run


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section(f"our median on {RESULTS[0][1]['device']}, then the others'")
    for title, facts in RESULTS:
        (_, ours), *others = facts["ms"].items()
        cells = [
            f"{name} {ms:,.3f} ms ({ms / ours:.2f}x)" if ms else f"{name} absent"
            for name, ms in others
        ]
        terminalreporter.line(f"{title:58}{ours:10,.3f} ms   {'; '.join(cells)}")
