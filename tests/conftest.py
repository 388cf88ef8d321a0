import gc
import json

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


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Gives each file's quick tests to one worker, so that what they share is made once."""
    if not hasattr(config, "workerinput"):
        return
    # The longest group starts first, so that no core waits for it at the end.
    items.sort(key=lambda item: item.get_closest_marker("xdist_group") is None)
    for item in items:
        if not (item.get_closest_marker("xdist_group") or item.get_closest_marker("slow")):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def pytest_collection_finish():
    # Autograd counts the devices at its first use. After an export it would start threads for fake
    # GPUs, and no process that a test forks could then train.
    if not torch.cuda.device_count():
        torch.ones((), requires_grad=True).backward()
    gc.freeze()  # what was imported stays, so no collection need walk it


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _samples(name):
    if not (SAMPLES / name).exists():
        pytest.skip(f"needs the sample {name}: see tests/samples.md")
    return SAMPLES / name


@pytest.fixture(scope="session")
def official():
    return _samples("clevr")


@pytest.fixture(scope="session")
def kitti():
    return _samples("kitti")


@pytest.fixture(scope="session")
def devkit_figures():
    return json.loads(_samples("kitti/reference_ap.json").read_text())["results"]


@pytest.fixture(scope="session")
def a3dp_figures():
    return json.loads(_samples("apollocar3d/reference_a3dp.json").read_text())


@pytest.fixture(scope="session")
def nuscenes():
    return _samples("nuscenes")


@pytest.fixture(scope="session")
def apollo():
    return _samples("apollocar3d")
