"""The tracer has no rival that pip can install."""

from benchmarks.workloads import DEVICE, sized
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.datasets.clevr.tracing import trace
from tests import null_gpu


def test_trace_scenes(race):
    source = SyntheticClevr(sized(16, 2), size=(192, 128))
    shots = [source.describe(i)[1][0] for i in range(len(source))]
    assert null_gpu.IS_ACTIVE or 0.3 < trace(shots, 8, DEVICE).image.mean() < 0.6
    race("trace_scenes 16 × 192 × 128, 8 paths", lambda: trace(shots, 8, DEVICE).image, {})
