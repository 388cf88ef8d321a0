"""The tracer has no rival that pip can install."""

from benchmarks.workloads import DEVICE
from diffpillars.data.clevr_look import trace
from diffpillars.data.synthetic import SyntheticClevr


def test_trace_scenes(benchmark):
    source = SyntheticClevr(16, size=(192, 128))
    shots = [source.describe(i)[1][0] for i in range(len(source))]
    benchmark.group = "trace_scenes 16 x 192 x 128, 8 paths a pixel"
    images = benchmark.pedantic(
        lambda: trace(shots, 8, DEVICE).image.cpu(), rounds=5, warmup_rounds=1
    )
    assert 0.3 < images.mean() < 0.6
