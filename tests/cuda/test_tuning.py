"""`tune`, and how ops use what it saves. Its times are made up here, and its workloads small."""

import json
from unittest import mock

import pytest
import torch

import dp_kernels
from diffpillars.cli import main
from dp_kernels._core.layouts import clear_layout_caches
from dp_kernels.dispatch import TritonKernel
from dp_kernels.tuning import compiling, saved, search, tables
from dp_kernels.tuning.candidates import candidates
from dp_kernels.tuning.workloads import Workload

pytestmark = pytest.mark.gpu

ENTRY = "norm 16-bit"
GPU = torch.device("cuda", 0)


def forget():
    """As a new process would have."""
    tables._tuned.cache_clear()
    clear_layout_caches()


def small_workloads(entry, device):
    x = torch.randn(3, 16, 5, 7).to(device, torch.bfloat16)
    shared = {name: torch.randn(16).to(x) for name in ("weight", "bias")}
    return [Workload("group_norm_silu", "both", {"x": x}, shared, {"groups": 2})]


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "compile_ahead", lambda *_: None)
    monkeypatch.setattr(search, "workloads", small_workloads)
    monkeypatch.setattr("dp_kernels.tuning.workloads.REFERENCE_VALUES", 2 * 16 * 5 * 7)
    forget()
    yield
    forget()


@pytest.fixture
def choices():
    return candidates(ENTRY, tables.defaults(tables.architecture_of(GPU))[ENTRY])


@pytest.fixture
def times(monkeypatch, choices):
    """The microseconds of each of the entry's candidates. The third is the fastest."""
    given = [100, 120, 60, 80]

    def made_up(call):
        choice = tables.choice_of(ENTRY, GPU)
        return given[choices.index(choice)]

    monkeypatch.setattr(search, "_queued_microseconds", made_up)
    return given


def test_the_fastest_is_kept_for_later_processes_but_not_for_deterministic_mode(choices, times):
    outcome, _ = dp_kernels.tune(ops=["group_norm"])
    assert [trial.microseconds for trial in outcome.trials] == pytest.approx(times)
    assert outcome.chosen == choices[2]
    forget()
    assert dp_kernels.tuned_choices()[ENTRY] == tables.choice_of(ENTRY, GPU) == choices[2]
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True):
        assert tables.choice_of(ENTRY, GPU) == choices[0]


def test_attention_with_a_mask_or_dropout_keeps_the_default_tiles():
    """Tuned tiles may fill the shared memory, of which a mask needs some too."""
    from dp_kernels.triton.attention_plan import Problem

    q = torch.empty(1, 1, 8, 128, dtype=torch.bfloat16, device=GPU)

    def tiles(**options):
        return Problem(q, q.shape, 8, **options)._config("attention_bwd_q")

    calls = {}, {"mask": q[..., :8]}, {"drops": True}
    before = [tiles(**options) for options in calls]
    tables.save_choice(GPU, "attention_bwd_q 16-bit 128", [128, 32, 4, 3, 0])
    assert tiles() != before[0]
    assert [tiles(**options) for options in calls[1:]] == before[1:]


def test_a_gain_of_under_five_percent_changes_nothing(choices, times):
    times[:] = 100, 96, 97, 130
    assert dp_kernels.tune(ops=["group_norm"])[0].chosen == choices[0]


def test_a_candidate_that_is_wrong_is_never_chosen(choices, times, monkeypatch, capsys):
    def plan(kernel, *args, plain=TritonKernel.plan):
        launcher = plain(kernel, *args)
        if kernel.name.endswith("backward") and tables.choice_of(ENTRY, GPU) == choices[2]:
            return lambda grad, *rest: launcher(1.1 * grad, *rest)
        return launcher

    monkeypatch.setattr(TritonKernel, "plan", plan)
    assert main(["tune", "--ops", "group_norm"]) == 1
    assert "failed their check, for: norm 16-bit" in capsys.readouterr().err
    assert dp_kernels.tuned_choices()[ENTRY] == choices[3]


def test_one_wrong_value_rules_a_candidate_out(choices, times, monkeypatch):
    def plan(kernel, *args, plain=TritonKernel.plan):
        launcher = plain(kernel, *args)
        if kernel.name.endswith("backward") or tables.choice_of(ENTRY, GPU) != choices[2]:
            return launcher

        def spoiled(*args):
            y, stats = launcher(*args)
            y[0, 0, 0, 0] += 1
            return y, stats

        return spoiled

    monkeypatch.setattr(TritonKernel, "plan", plan)
    outcome, _ = dp_kernels.tune(ops=["group_norm"])
    assert [trial.is_wrong for trial in outcome.trials] == [False, False, True, False]


def test_a_candidate_that_faults_is_named_and_does_not_block_the_next_run(
    choices, monkeypatch, capsys
):
    """CUDA reports a fault at some later wait, and then at every call."""
    fault = mock.Mock(side_effect=RuntimeError("CUDA error: an illegal memory access"))
    with monkeypatch.context() as patch:

        def timed(call):
            if tables.choice_of(ENTRY, GPU) == choices[1]:
                patch.setattr(torch.cuda, "synchronize", fault)
            torch.cuda.synchronize()
            return 100

        patch.setattr(search, "_queued_microseconds", timed)
        assert main(["tune", "--ops", "group_norm"]) == 1
    assert f"the candidate {choices[1]} for {ENTRY} left the GPU" in capsys.readouterr().err
    assert dp_kernels.tuned_choices() == {ENTRY: choices[0]}
    assert search._entries(GPU, ["group_norm_silu"]) == ["norm 32-bit", ENTRY]


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_cuda_candidate_must_also_be_right_in_float16(factor, monkeypatch):
    def plan(kernel, *args, plain=TritonKernel.plan):
        launcher = plain(kernel, *args)
        if kernel.name.endswith("backward") and args[0].dtype == torch.float16:
            return lambda grad, *rest: launcher(factor * grad, *rest)
        return launcher

    monkeypatch.setattr(TritonKernel, "plan", plan)
    monkeypatch.setattr(search, "_queued_microseconds", lambda call: 100)
    trial = search._try("cuda", small_workloads(ENTRY, GPU))
    assert trial.detail.startswith("in float16") == trial.is_wrong == (factor != 1)


def test_a_run_that_is_out_of_time_is_continued_by_the_next(times, monkeypatch):
    clock = [0]
    monkeypatch.setattr(search, "time", mock.Mock(monotonic=lambda: clock[0]))

    def late(outcome):
        clock[0] += 1000

    first = dp_kernels.tune(ops=["group_norm"], report=late)
    second = dp_kernels.tune(ops=["group_norm"], report=late)
    assert [(x.entry, bool(x.trials)) for x in first] == [(ENTRY, True), ("norm 32-bit", False)]
    assert [(x.entry, bool(x.trials)) for x in second] == [("norm 32-bit", True), (ENTRY, False)]
    assert set(dp_kernels.tuned_choices()) == {ENTRY, "norm 32-bit"}


@pytest.mark.parametrize(
    "content",
    [b"", b"[1]", b'{"norm 16-bit": [20', b"\xff\xfe\x00", b'{"norm 16-bit": [3, 3], "x": 1}'],
)
def test_a_broken_file_is_ignored(content, choices):
    saved.folder().mkdir(parents=True)
    saved.path_for(GPU).write_bytes(content)
    assert tables.choice_of(ENTRY, GPU) == choices[0]


def test_a_file_for_other_kernels_is_ignored(choices, monkeypatch):
    tables.save_choice(GPU, ENTRY, choices[1])
    assert tables.choice_of(ENTRY, GPU) == choices[1]
    monkeypatch.setattr(saved, "_kernels_hash", lambda: "other")
    forget()
    assert tables.choice_of(ENTRY, GPU) == choices[0]


def test_the_commands_print_the_choices(choices, times, cli):
    assert json.loads(cli("tune --ops group_norm --json"))[0]["chosen"] == choices[2]
    assert f'"{ENTRY}": {choices[2]}' in cli("check --device cuda --ops points_in_boxes")


def test_it_leaves_the_random_numbers_alone(times, monkeypatch):
    inputs = small_workloads(ENTRY, GPU)
    monkeypatch.setattr(search, "workloads", lambda *_: inputs)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    dp_kernels.tune(ops=["group_norm"])
    assert torch.equal(before[0], torch.get_rng_state())
    assert torch.equal(before[1], torch.cuda.get_rng_state())
