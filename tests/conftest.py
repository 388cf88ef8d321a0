import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import SAMPLES

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Each full collection walks all of torch's and timm's objects, so make them rare.
gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _samples(name):
    if not (SAMPLES / name).exists():
        pytest.skip(f"needs the official {name.upper()} samples")
    return SAMPLES / name


@pytest.fixture(scope="session")
def official():
    return _samples("clevr")


@pytest.fixture(scope="session")
def kitti():
    return _samples("kitti")


@pytest.fixture(scope="session")
def nuscenes():
    return _samples("nuscenes")


@pytest.fixture(scope="session")
def apollo():
    return _samples("apollocar3d")
