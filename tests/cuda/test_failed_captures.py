"""A CUDA graph's capture that dies half way leaves nothing behind, and the work goes on."""

import gc
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from diffpillars import DiffusionPillars
from diffpillars.diffusion import denoiser
from diffpillars.runtime.constants import cached_tensors
from diffpillars.runtime.graphs import CaptureError, capture_graph
from diffpillars.training.folder import CHECKPOINT, UNREADABLE
from diffpillars.training.state import TrainState
from diffpillars.training.step import GraphedStep, train_step
from tests.cuda.test_training import started
from tests.model.helpers import SHRUNK, miniature, start

pytestmark = pytest.mark.gpu

TRAIN = f"train {SHRUNK.replace('cpu', 'cuda')} --workers 0 --training.steps 4"


def python_error():
    raise KeyError("a mistake")


def wait():
    """CUDA forbids this during a capture, which it then refuses to end."""
    torch.ones(1, device="cuda").item()


def unnoticed_wait():
    with suppress(RuntimeError):
        wait()


REASONS = {
    python_error: "KeyError: 'a mistake'",
    wait: "not permitted when stream is capturing",
    unnoticed_wait: "previous error during capture",
}
either_failure = pytest.mark.parametrize("failure", [python_error, wait])


def if_capturing(failure):
    """A hook that takes any arguments, and fails only during a capture."""

    def hook(*_):
        if torch.cuda.is_current_stream_capturing():
            failure()

    return hook


def fail_after(monkeypatch, owner, method, failure):
    plain = getattr(owner, method)

    def failing(*args):
        result = plain(*args)
        if_capturing(failure)()
        return result

    monkeypatch.setattr(owner, method, failing)


@pytest.fixture
def no_garbage_collection():
    """The next step needs the failed one's memory at once."""
    gc.disable()
    yield
    gc.enable()


def seeded_numbers():
    torch.manual_seed(3)
    return torch.rand(5, device="cuda")


@pytest.mark.parametrize("failure", REASONS)
def test_the_stream_the_generator_and_the_memory_are_as_they_were(failure, no_garbage_collection):
    size = 1 << 28

    def work():
        large = torch.empty(size, dtype=torch.uint8, device="cuda")
        large[:5] = torch.rand(5, device="cuda")
        failure()

    stream = torch.cuda.current_stream()
    numbers = seeded_numbers()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with pytest.raises(CaptureError, match=REASONS[failure]):
        capture_graph(work, torch.cuda.Stream())
    assert torch.cuda.current_stream() == stream
    assert torch.equal(seeded_numbers(), numbers)
    torch.empty(size, dtype=torch.uint8, device="cuda")  # outside the capture's pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + size // 2


@either_failure
def test_earlier_and_later_graphs_follow_the_seed(failure):
    """A run's graph must survive a failure in the sampling for a checkpoint's picture."""
    draw = partial(torch.rand, 5, device="cuda")
    earlier = capture_graph(draw, torch.cuda.Stream())
    with pytest.raises(CaptureError):
        capture_graph(failure, torch.cuda.Stream())
    later = capture_graph(draw, torch.cuda.Stream())
    for graph, numbers in (earlier, later):
        torch.manual_seed(3)
        graph.replay()
        assert torch.cuda.default_generators[0].get_offset() > 0
        assert torch.equal(numbers, seeded_numbers())


def test_random_numbers_survive_a_capture_that_cannot_begin():
    numbers = seeded_numbers()
    with pytest.raises(CaptureError, match="non-default stream"):
        capture_graph(python_error, torch.cuda.default_stream())
    assert torch.equal(seeded_numbers(), numbers)


@either_failure
def test_a_tensor_that_was_never_computed_is_not_cached(failure):
    sevens = cached_tensors(lambda count: torch.full((count,), 7, device="cuda"))
    before = sevens(2)

    def work():
        assert sevens(2) is before
        sevens(3)
        failure()

    with pytest.raises(CaptureError, match=REASONS[failure]):
        capture_graph(work, torch.cuda.Stream())
    assert sevens(3).tolist() == [7, 7, 7]


def small_run():
    return started("clevr-small", precision="fp32", learning_rate=1e-4)


def trained(state, batches, step):
    """The reports of four steps, and how far they moved the weights and their EMA."""

    def weights():
        parameters = [*state.model.parameters(), *state.ema.parameters()]
        return torch.cat([parameter.detach().flatten() for parameter in parameters])

    before = weights()
    reports = [step(batches(i)) for i in range(4)]
    return reports, weights() - before


@cache
def trained_without_graph():
    state, batches = small_run()
    return trained(state, batches, partial(train_step, state))


def assert_trained_alike(got, want):
    """A GPU's atomic additions have no fixed order. A lost or repeated step is a quarter."""
    assert_close(got[0], want[0], rtol=2e-3, atol=2e-6)
    assert (got[1] - want[1]).abs().sum() < 0.02 * want[1].abs().sum()


@either_failure
@pytest.mark.filterwarnings("error:The AccumulateGrad node")  # the failed step's graph is alive
@pytest.mark.parametrize("place", ["forward", "backward", "end"])
def test_training_ends_with_the_weights_of_a_run_without_a_graph(
    place, failure, monkeypatch, capsys
):
    want = trained_without_graph()
    state, batches = small_run()
    if place == "forward":
        state.model.renderer.unet.register_forward_pre_hook(if_capturing(failure))
    elif place == "backward":
        state.model.detector.unet.head.weight.register_hook(if_capturing(failure))
    else:
        fail_after(monkeypatch, state, "update_ema", failure)
    got = trained(state, batches, GraphedStep(state, is_required=False))
    assert_trained_alike(got, want)
    assert state.step == 4
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("Training goes on without a CUDA graph")
    assert REASONS[failure] in message


def test_gradients_that_the_capture_would_have_cleared_are_cleared(monkeypatch):
    """From the second step on, only some of the parameters have a gradient."""

    def losses(model, batch, progress, plain=DiffusionPillars.losses):
        terms = plain(model, batch, progress)
        return {"layout": terms["layout"]} if progress else terms

    monkeypatch.setattr(DiffusionPillars, "losses", losses)
    fail_after(monkeypatch, TrainState, "update_ema", python_error)
    state, batches = small_run()
    want = trained(state, batches, partial(train_step, state))
    state, batches = small_run()
    assert_trained_alike(trained(state, batches, GraphedStep(state, is_required=False)), want)


@either_failure
def test_the_command_goes_on_by_default(failure, cli, monkeypatch):
    fail_after(monkeypatch, TrainState, "update_ema", failure)
    cli(f"{TRAIN} --out plain --cuda-graph False")
    cli(f"{TRAIN} --out failed")
    name = "model.renderer.unet.head.weight"
    plain = load_file(Path("plain", CHECKPOINT))[name]
    assert_close(load_file(Path("failed", CHECKPOINT))[name], plain, rtol=0, atol=2e-5)


@either_failure
def test_the_command_stops_if_a_graph_was_asked_for(failure, cli, monkeypatch):
    fail_after(monkeypatch, TrainState, "update_ema", failure)
    line = f"{TRAIN} --out run --cuda-graph True --training.checkpoint-every 1"
    message = cli(line, fails=True)
    assert "cannot use --cuda-graph True: the capture failed" in message
    assert REASONS[failure] in message
    assert Path("run", CHECKPOINT).exists()
    assert not Path("run", UNREADABLE).exists()


@either_failure
@pytest.mark.parametrize("low", [False, True])
@torch.no_grad()
def test_sampling_says_so_once_and_gives_the_same_result(low, failure, monkeypatch, capsys):
    model = start(miniature(), "cuda")[0].model.detector
    model.unet.register_forward_hook(if_capturing(failure))
    condition = torch.randn(1, 8, 24, 24, device="cuda")

    def sample():
        return model.sample(condition, [0], 3, "ancestral")

    with torch.autocast("cuda", torch.bfloat16, low):
        want = sample()
    monkeypatch.setattr(denoiser, "GRAPH_STEPS", 1)
    with torch.autocast("cuda", torch.bfloat16, low):
        for _ in range(2):
            assert_close(sample(), want, rtol=0, atol=1e-2 if low else 1e-5)
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("UNet runs without a CUDA graph")
    assert REASONS[failure] in message
