"""A user's own model on `cuda`, and the settings of the process around a library call."""

import threading
from contextlib import contextmanager

import pytest
import torch

import diffpillars
from diffpillars import Recipe, TrainConfig, build_model, load_model, preset
from diffpillars.devices import choose_device, running_on
from diffpillars.training.run import _uses_graph, make_run
from diffpillars.training.state import TrainState
from tests.model.habits import (
    HABITS,
    Plain,
    assert_stops_at_a_bad_loss,
    assert_trains_as_in_a_plain_loop,
)
from tests.model.own_classes import CrateFinder, Crates, FinderConfig

pytestmark = pytest.mark.gpu

QUICK = {"data": Crates(2), "device": "cuda", "batch_size": 2, "steps": 2, "workers": 0}
cudnn = torch.backends.cudnn


@pytest.mark.parametrize("kind", HABITS)
def test_a_model_trains_as_in_a_plain_loop(kind, tmp_path):
    assert_trains_as_in_a_plain_loop(kind, "cuda", tmp_path)


@pytest.mark.filterwarnings("error:This instance was constructed with capturable")
@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
def test_a_graph_trains_as_a_plain_loop_does(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr(Plain, "loss_phase", lambda model, progress: 0)
    assert_trains_as_in_a_plain_loop(Plain, "cuda", tmp_path, optimizer, cuda_graph=True)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "muon"])
def test_a_graph_moves_no_parameter_after_a_loss_that_is_not_finite(optimizer):
    assert_stops_at_a_bad_loss(optimizer, "cuda", graphed=True)


def test_a_class_with_the_name_of_one_of_ours_gets_no_graph():
    kind = type("CaDDN", (CrateFinder,), {"loss_phase": lambda *_: 0, "__module__": __name__})
    state = TrainState(kind().cuda(), TrainConfig())
    assert not _uses_graph(make_run(Recipe(FinderConfig(), TrainConfig())), state)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_users_model_finds_boxes_in_float32_however_it_comes(precision, tmp_path):
    model = Plain()
    model.fc.bias.data[0] = 70.2  # where bfloat16 has steps of half a metre
    returned = diffpillars.train(model, out=tmp_path, precision=precision, **QUICK)
    sample = Crates(1)[0]
    want = returned(sample.image[None].cuda())[0, 0].item()
    for each in (returned, load_model(tmp_path / "weights.safetensors", "cuda")):
        found = each.reconstruct(sample.image, sample.camera)
        assert found.objects[0].box[0] == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(("precision", "want"), [("fp32", None), ("bf16", True)])
def test_a_model_that_suits_bfloat16_infers_as_it_was_trained(
    precision, want, is_built, tmp_path, monkeypatch
):
    monkeypatch.setattr(CrateFinder, "infers_in_float32", False)
    recipe = Recipe(FinderConfig(), TrainConfig())
    if is_built:  # from weights of the other precision
        other = "bf16" if precision == "fp32" else "fp32"
        recipe = diffpillars.train(recipe, out=tmp_path / "first", precision=other, **QUICK)
    returned = diffpillars.train(recipe, out=tmp_path, precision=precision, **QUICK)
    returned.save(tmp_path / "again")
    loaded = [load_model(tmp_path / name, "cuda") for name in ("weights.safetensors", "again")]
    assert [model.infers_in_bf16 for model in (returned, *loaded)] == [want] * 3


def test_a_preset_that_was_trained_in_a_users_own_loop_loads_in_float32(tmp_path):
    build_model(preset("clevr-dd3d").model).save(tmp_path / "weights")
    assert load_model(tmp_path / "weights", "cuda").infers_in_bf16 is None


@pytest.fixture
def default_settings(monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", False)
    monkeypatch.setattr(cudnn, "allow_tf32", True)


def test_library_calls_set_cudnn_only_while_they_run(default_settings, tmp_path, monkeypatch):
    def outside():
        return cudnn.benchmark, cudnn.allow_tf32, torch.cuda.get_rng_state().tolist()

    seen = set()
    model = Plain()
    model.fc.register_forward_hook(lambda *_: seen.add((cudnn.benchmark, cudnn.allow_tf32)))
    monkeypatch.delattr(torch.cuda, "set_device")  # which would outlast the call
    torch.manual_seed(5)
    before = outside()
    diffpillars.train(model, out=tmp_path, **QUICK)
    assert outside() == before
    load_model(tmp_path / "weights.safetensors", "cuda")
    diffpillars.evaluate(model, Crates(1))
    assert outside() == before
    assert seen == {(True, False)}


def test_a_call_runs_on_its_models_gpu_and_then_returns_to_the_current_one(monkeypatch):
    """The null GPU is one device, so this stands in for a second."""
    current = [1]

    @contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    model = Plain().cuda()
    seen = []
    model.fc.register_forward_hook(lambda *_: seen.append(current[-1]))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device", device)
        model.reconstruct(Crates(1)[0].image, Crates(1)[0].camera)
    assert (seen, current) == ([0], [1])

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr("dp_kernels.gpu_obstacle", lambda *_: None)
    assert choose_device("cuda") == choose_device("auto") == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert choose_device("cuda") == torch.device("cuda:2")


def test_calls_that_overlap_in_two_threads_keep_the_settings_until_both_end(default_settings):
    gpu = torch.device("cuda:0")
    has_entered = threading.Event()
    may_leave = threading.Event()

    def call():
        with running_on(gpu):
            has_entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=call)
    thread.start()
    assert has_entered.wait(60)
    with running_on(gpu):
        may_leave.set()
        thread.join()
        assert (cudnn.benchmark, cudnn.allow_tf32) == (True, False)
    assert (cudnn.benchmark, cudnn.allow_tf32) == (False, True)


def test_settings_that_the_user_has_chosen_are_kept(default_settings, monkeypatch):
    monkeypatch.setattr(cudnn, "deterministic", True)
    cudnn.conv.fp32_precision = "ieee"  # after which reading `allow_tf32` raises
    with running_on(torch.device("cuda:0")):
        assert not cudnn.benchmark
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
