from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

OFFICIAL = Path(__file__).parents[2] / "shared" / "data" / "clevr"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def official():
    if not OFFICIAL.exists():
        pytest.skip("needs the official CLEVR samples")
    return OFFICIAL
