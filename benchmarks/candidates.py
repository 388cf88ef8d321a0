"""Runs a benchmark again with the kernels of ours that this GPU's table does not choose."""

import pytest
import torch

from dp_kernels.tuning import tables
from dp_kernels.tuning.candidates import candidates


def _other_choices(device):
    choices = {}
    for entry, default in tables.defaults(tables.architecture_of(device)).items():
        if entry.startswith("plain_attention"):
            choices[entry] = "ours"
        elif isinstance(default, str):
            in_use = tables.choice_of(entry, device)
            choices[entry] = next(x for x in candidates(entry, default) if x != in_use)
    return choices


@pytest.fixture
def kernel_suffix(kernels):
    """Makes the choice, and returns what a row's title says of it."""
    if kernels == "chosen":
        yield ""
        return
    with tables.overridden(_other_choices(torch.device("cuda"))):
        yield ", with our other kernel"


each_kernel = pytest.mark.parametrize(
    "kernels", ["chosen", pytest.param("other", marks=pytest.mark.gpu)]
)
