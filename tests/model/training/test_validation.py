"""Validation, the best weights, and callbacks."""

import json
import multiprocessing
import os
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import diffpillars
from diffpillars import Evaluator, InputError, TrainingStopped, evaluate, load_model
from diffpillars.training.folder import BEST, CHECKPOINT, LINES, WEIGHTS
from diffpillars.training.validation import score_of
from tests.model.own_classes import CrateFinder, Crates, TinyGan

OPTIONS = {"steps": 12, "batch_size": 4, "device": "cpu", "precision": "fp32", "ema_decay": 0.5}
VALIDATED = {"eval_every": 2, "val_metric": "min:position_error"}


class NoisyFinder(CrateFinder):
    """It draws random numbers in training and in inference, and its files are rounded."""

    saves_float16 = True

    def forward(self, images):
        return super().forward(images) + 0.01 * torch.randn(len(images), 2)

    def losses(self, batch, progress):
        """It drifts off in the run's second half, so that its best weights are not its last."""
        if progress >= 0.5:
            self.head[2].bias.data += 0.5
        return super().losses(batch, progress)


def train(out, kind=NoisyFinder, **options):
    torch.manual_seed(0)
    return diffpillars.train(kind(), out=out, data=Crates(8, noise=0.3), **OPTIONS | options)


def logged(folder, event):
    lines = map(json.loads, (folder / LINES).read_text().splitlines())
    return [{**line, "time": None} for line in lines if line["event"] == event]


def assert_same_files(first, second, *names):
    for name in names:
        assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=0)


class Signalling(Crates):
    """Sends this process a signal at its nth read."""

    def __init__(self, nth, number):
        super().__init__(20, seed=1, noise=0.3)
        self.reads_left = nth
        self.number = number

    def __getitem__(self, index):
        self.reads_left -= 1
        if self.reads_left == 0:
            os.kill(os.getpid(), self.number)
        return super().__getitem__(index)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(out, val_data=Signalling(-1, 0), **VALIDATED)
    return out


def test_validation_changes_no_bit_of_the_run(unbroken, tmp_path):
    train(tmp_path)
    assert_same_files(tmp_path, unbroken, CHECKPOINT, WEIGHTS)
    assert not (tmp_path / BEST).exists()


def test_the_best_weights_score_as_the_log_says(tmp_path):
    class Rounded(CrateFinder):
        saves_float16 = True

    held_out = Crates(20, seed=1)
    train(tmp_path, Rounded, val_data=held_out, **VALIDATED | {"eval_every": 5})
    errors = {row["step"]: row["val/position_error"] for row in logged(tmp_path, "validation")}
    assert [*errors] == [5, 10, 12] and len({*errors.values()}) == 3
    assert evaluate(load_model(tmp_path / BEST), held_out)["position_error"] == min(errors.values())
    assert evaluate(load_model(tmp_path / WEIGHTS), held_out)["position_error"] == errors[12]


# The checks take 41 reads, and each validation 20: these fall in the first, fifth and last.
@pytest.mark.parametrize(("nth", "step"), [(50, 2), (130, 10), (161, 12)])
def test_a_run_that_is_killed_during_validation_resumes_to_the_same_bits(
    nth, step, unbroken, tmp_path
):
    def killed():
        torch.set_num_threads(1)
        torch.cuda.device_count = lambda: 0  # CUDA does not survive a fork
        train(tmp_path, val_data=Signalling(nth, signal.SIGKILL), **VALIDATED)

    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert logged(tmp_path, "step")[-1]["step"] == step
    assert len(logged(tmp_path, "validation")) == step // 2 - 1
    for _ in range(2):  # resuming a finished run changes nothing either
        train(tmp_path, val_data=Signalling(-1, 0), resume=True, **VALIDATED)
        assert_same_files(tmp_path, unbroken, CHECKPOINT, WEIGHTS, BEST)
        for event in ("step", "validation"):
            assert logged(tmp_path, event) == logged(unbroken, event)
    best = min(logged(unbroken, "validation"), key=lambda row: row["val/position_error"])
    assert best["step"] < 12


def test_sigterm_does_not_wait_for_the_validation(unbroken, tmp_path):
    held_out = Signalling(43, signal.SIGTERM)
    with pytest.raises(TrainingStopped, match="at step 2"):
        train(tmp_path, val_data=held_out, **VALIDATED)
    assert not logged(tmp_path, "validation")
    train(tmp_path, val_data=held_out, resume=True, **VALIDATED)
    assert_same_files(tmp_path, unbroken, WEIGHTS, BEST)


def test_best_weights_of_another_validation_or_run_are_kept(tmp_path):
    train(tmp_path, val_data=Crates(2), steps=2)
    first = (tmp_path / BEST).read_bytes()
    train(tmp_path, val_data=Crates(3), steps=4, resume=True)
    second = (tmp_path / BEST).read_bytes()
    assert (tmp_path / "best-1.safetensors").read_bytes() == first != second
    train(tmp_path, steps=1, overwrite=True, init=tmp_path / BEST)
    assert (tmp_path / "replaced-run-1" / BEST).read_bytes() == second
    assert not (tmp_path / BEST).exists()


def test_a_misspelled_metric_costs_a_resumed_run_nothing(tmp_path):
    train(tmp_path, val_data=Crates(2), steps=2)
    files = {name: (tmp_path / name).read_bytes() for name in (BEST, CHECKPOINT, LINES)}
    with pytest.raises(InputError, match="got 'ap_3D'"):
        train(tmp_path, val_data=Crates(2), val_metric="ap_3D", resume=True)
    assert files == {name: (tmp_path / name).read_bytes() for name in files}


def test_a_callback_stops_a_run_that_no_longer_improves_and_it_stays_stopped(unbroken, tmp_path):
    seen = []

    def impatient(step):
        return step.metrics is not None and step.best_step < step.step

    errors = [row["val/position_error"] for row in logged(unbroken, "validation")]
    stop = next(2 * i + 2 for i in range(1, 6) if errors[i] > min(errors[:i]))
    options = VALIDATED | {"val_data": Signalling(-1, 0), "resume": True}
    for _ in range(2):
        train(tmp_path, callbacks=[seen.append, lambda step: step.step, impatient], **options)
    assert [step.step for step in seen] == [*range(1, stop + 1), stop] and stop < 12
    assert float(seen[0].losses["loss/total"]) == logged(unbroken, "step")[0]["loss/total"]
    assert seen[-1].best_score == min(errors[: stop // 2])
    train(tmp_path, **options)
    assert_same_files(tmp_path, unbroken, CHECKPOINT, BEST)


def test_a_callback_that_stops_or_fails_costs_no_step(tmp_path):
    train(tmp_path, callbacks=[lambda step: step.losses["loss/total"] > 0])
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, resume=True, callbacks=[lambda step: 1 / (step.step - 3)])
    train(tmp_path, resume=True)
    assert [row["step"] for row in logged(tmp_path, "start")] == [0, 1, 3]


def test_a_failed_validation_ends_the_run_only_at_its_last_step(tmp_path, capsys):
    class Raves(CrateFinder):
        def predict(self, images, projections):
            boxes, labels, scores = super().predict(images, projections)
            return boxes, labels + 7, scores

    with pytest.raises(InputError, match="step 3 is saved, but its validation failed"):
        train(tmp_path, Raves, val_data=Crates(2), steps=3, eval_every=2)
    assert "Training goes on: step 2" in capsys.readouterr().err


class Unranked(Crates, diffpillars.DetectionDataset):
    def evaluator(self, model, options):
        methods = {"update": lambda *_: None, "compute": lambda _: {"count": 1}}
        return type("Counter", (Evaluator,), methods)()


@pytest.mark.parametrize(
    ("kind", "options", "says"),
    [
        (TinyGan, {"val_data": Crates(2)}, "finds no objects"),
        (CrateFinder, {"eval_every": 2}, "has no splits"),
        (CrateFinder, {"val_data": "nowhere"}, "nowhere is not a folder"),
        (CrateFinder, {"val_data": [replace(Crates(1)[0], classes=("car",))]}, "has 1 car"),
        (CrateFinder, {"val_data": Unranked(2)}, "Counter has no `metric`"),
        (CrateFinder, {"val_data": Crates(2), "val_iou": 50}, "from 0 to below 1"),
        (CrateFinder, {"val_data": Crates(2), "eval_every": 0}, "from 1 up"),
        (CrateFinder, {"val_data": Crates(2), "val_metric": "ap_3D"}, "one of ap_bev, ap_3d"),
        (CrateFinder, {"val_data": Crates(2), "val_metric": "size_error"}, "write min:size_error"),
        (CrateFinder, {"val_data": Crates(2), "val_metric": len}, "must be a str"),
        (CrateFinder, {"callbacks": print}, "a list of functions"),
    ],
)
def test_faults_are_found_before_the_first_step(kind, options, says, tmp_path):
    with pytest.raises(InputError, match=says):
        train(tmp_path / "run", kind, **options)
    assert not (tmp_path / "run").exists()


def test_a_metric_may_be_a_mean_over_nested_figures():
    figures = {"strict": {"Car": {"3d": 10.0}, "Van": {"3d": 20.0}}, "weights": "abc"}
    assert score_of(figures, "strict.*.3d") == 15 and score_of(figures, "min:strict.Van.3d") == 20
    with pytest.raises(InputError, match=r"one of strict.Car.3d, strict.Van.3d, got 'ap'"):
        score_of(figures, "ap")


@pytest.mark.usefixtures("no_log_pictures")
def test_each_data_set_is_validated_by_its_own_metric(cli, painted, tmp_path):
    small = "--steps 1 --training.batch-size 2 --no-imagenet --device cpu --training.precision fp32"
    kitti = "overfit-gupnet --split training --val-split training --model.image-size 96 32"
    cli(f"train {kitti} {small} --out kitti --data", painted)
    assert logged(tmp_path / "kitti", "validation")[0]["val/strict.Car.3d.R40.moderate"] == 0
    cli(f"train streets-baam --model.image-size 96 64 {small} --val-limit 2 --out cars")
    assert "val/baam.A3DP-Abs.mean" in logged(tmp_path / "cars", "validation")[0]
    assert (tmp_path / "kitti" / BEST).exists() and (tmp_path / "cars" / BEST).exists()
