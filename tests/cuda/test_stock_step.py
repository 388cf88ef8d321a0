"""The benchmarks' graphed rival does the work of the eager one."""

import pytest
from torch.testing import assert_close

from benchmarks.stock import GraphedStockStep, SharedMemory, StockStep, stock_operators
from tests.model.helpers import miniature, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("preset", ["clevr-tiny", "clevr-small"])
def test_its_replays_follow_the_rate_and_the_seed(preset):
    """The rate is still rising, and clevr-small has Muon."""
    recipe = miniature(preset, steps=100, warmup_steps=200)
    recipe = recipe.override({"model.image_size": (48, 48)})  # which its windows divide

    def run(kind, *memory):
        state, batches = start(recipe, "cuda")
        weight = state.model.renderer.unet.middle.blocks[0].conv1.weight
        before = weight.detach().clone()
        step = kind(state.model, recipe.training, batches(0), stock_operators, 10, *memory)
        losses = [step() for _ in range(6)]
        return losses, (weight.detach() - before).norm(), step

    *graphed, step = run(GraphedStockStep, SharedMemory())
    *eager, _ = run(StockStep)
    assert step.graph
    assert_close(graphed, eager, rtol=3e-2, atol=0)
