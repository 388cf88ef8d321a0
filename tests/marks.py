"""Marks that the kernels' and the models' tests share."""

import pytest

# In place of the `device` fixture, for work that is quick on a GPU, so that `make gpu` does it.
slow_on_cpu = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
