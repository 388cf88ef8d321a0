"""What a run says and writes about itself."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import yaml

import diffpillars
from diffpillars import InputError, load_model
from diffpillars.cli import main
from diffpillars.models.catalog import build_model, presets
from diffpillars.runtime import console
from diffpillars.training.folder import LINES, RECIPE, WEIGHTS
from diffpillars.training.options import load_run, make_run
from diffpillars.training.recipe_file import recipe_text
from tests.model.helpers import SHRUNK
from tests.model.own_classes import CrateFinder, Crates

QUICK = {"data": Crates(4), "device": "cpu", "batch_size": 2, "steps": 3, "precision": "fp32"}


class Reports(CrateFinder):
    def losses(self, batch, progress):
        terms = super().losses(batch, progress)
        reports = {"total": 100 * terms["place"], "count": len(batch.images), "none": torch.nan}
        return {f"metrics/{name}": value for name, value in reports.items()} | terms


def lines(folder):
    return [json.loads(line) for line in Path(folder, LINES).read_text().splitlines()]


def test_a_piped_run_prints_its_setup_its_progress_and_its_checkpoints(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    diffpillars.train(CrateFinder(), out=tmp_path, checkpoint_every=2, **QUICK)
    out, said = capsys.readouterr()
    count = sum(p.numel() for p in CrateFinder().parameters())
    assert not out and "\r" not in said and "\x1b" not in said
    assert f"CrateFinder, of {count:,} parameters, on the CPU in fp32" in said
    assert "3 steps of batch 2, from Crates (4 samples)" in said
    assert re.search(r"(?m)^train: step 1 of 3, loss=[\d.]+, +[\d.]+\S+, [\d:]+ left$", said)
    assert re.findall(r"Step (\d) is saved", said) == ["2", "3"]
    assert lines(tmp_path)[0]["parameters"] == count


def test_reported_numbers_are_logged_and_not_optimised(tmp_path):
    fingerprints = set()
    for kind in (CrateFinder, Reports):
        torch.manual_seed(0)
        fingerprints.add(
            diffpillars.train(kind(), out=tmp_path, overwrite=True, **QUICK).fingerprint
        )
    assert len(fingerprints) == 1
    start, *steps = lines(tmp_path)
    assert start["model"] == "Reports" and [row["step"] for row in steps] == [1, 2, 3]
    for row in steps:
        assert row["loss/total"] == row["loss/place"] == pytest.approx(row["metrics/total"] / 100)
        assert row["metrics/count"] == 2 and row["metrics/none"] is None


def test_a_resumed_log_drops_only_lost_steps_and_half_a_line(tmp_path):
    diffpillars.train(CrateFinder(), out=tmp_path, **QUICK)
    with (tmp_path / LINES).open("a") as file:
        file.write('{"mine":1}\n{"event":"step","step":4,"loss/total":9}\n{"event":"st')
    diffpillars.train(CrateFinder(), out=tmp_path, resume=True, **QUICK | {"steps": 5})
    assert [row.get("step") for row in lines(tmp_path)] == [0, 1, 2, 3, None, 3, 4, 5]


def test_every_presets_recipe_is_read_back(tmp_path):
    kinds = {}
    for name in presets():
        run = make_run(name, classes=["no", "1"], eval_every=5, imagenet=False)
        if type(run.model) not in kinds:
            with torch.device("meta"):
                kinds[type(run.model)] = type(build_model(run.model))
        path = tmp_path / f"{name}.yaml"
        path.write_text(recipe_text(run, kinds[type(run.model)], run.recorded()))
        read = load_run(path)
        assert (read.model, read.training, read.out) == (run.model, run.training, run.out)
        assert (read.classes, read.eval_every, read.imagenet) == (("no", "1"), 5, False)


@pytest.mark.usefixtures("no_log_pictures")
def test_train_takes_its_recipe_back(cli, generated):
    cli(f"train {SHRUNK} --steps 2 --seed=5 --split val --out first --data", generated)
    training = yaml.safe_load(Path("first", RECIPE).read_text())["training"]
    assert (training["steps"], training["seed"]) == (2, 5)
    cli(f"train first/{RECIPE} --out second --device cpu")
    assert len({load_model(Path(out, WEIGHTS)).fingerprint for out in ("first", "second")}) == 1
    assert "already exists" in cli(f"train first/{RECIPE}", fails=True)

    edited = "# my note\r\n" + Path("first", RECIPE).read_text().replace(
        " steps: 2", " steps: 3", 1
    )
    Path("first", RECIPE).write_text(edited, "utf-8-sig")
    assert "Trained 3 steps" in cli(f"train first/{RECIPE} --resume --device cpu")
    assert Path("first/recipe-1.yaml").read_text("utf-8-sig").startswith("# my note")


def test_the_recipe_of_ones_own_class_and_data_is_taken_back_in_python(tmp_path):
    diffpillars.train(Reports(), out=tmp_path / "first", **QUICK)
    recipe = tmp_path / "first" / RECIPE
    with pytest.raises(InputError, match="a Crates that was given in Python"):
        diffpillars.train(recipe, out=tmp_path / "second")
    recipe.write_text(recipe.read_text().replace("width: 64", "width: 8").replace("0.001", "1e-3"))
    model = diffpillars.train(recipe, out=tmp_path / "second", data=Crates(4), device="cpu")
    assert type(model) is Reports and model.config.width == 8

    text = recipe.read_text()
    for old, new, says in [
        ("batch_size", "batchsize", "no option training.batchsize"),
        ("width", "widht", "no option model.widht"),
        ("imagenet", "image_net", "no option image_net"),
        ("steps: 3", "steps: many", "training: Expected `int`"),
        ("steps: 3", "steps: !!python/name:os.getcwd", "cannot read recipe"),
    ]:
        recipe.write_text(text.replace(old, new))
        with pytest.raises(InputError, match=says):
            diffpillars.train(recipe)


def test_help_gives_the_defaults(capsys):
    parameters = inspect.signature(diffpillars.train).parameters
    assert (parameters["split"].default, parameters["resume"].default) == ("train", False)
    assert "steps=1000, batch_size=8" in diffpillars.train.__doc__
    with pytest.raises(SystemExit):
        main(["train", "clevr-tiny", "--help"])
    assert "--imagenet, --no-imagenet" in capsys.readouterr().out


@pytest.mark.parametrize("start", ["init", "loaded model"])
def test_the_recipe_names_the_first_weights_after_they_move_and_after_a_resume(start, tmp_path):
    out = tmp_path / "run"
    first = diffpillars.train(CrateFinder(), out=out, **QUICK).fingerprint
    if start == "init":
        diffpillars.train(CrateFinder(), out=out, overwrite=True, init=out / WEIGHTS, **QUICK)
    else:
        diffpillars.train(load_model(out / WEIGHTS), out=out, overwrite=True, **QUICK)
    trained = diffpillars.train(CrateFinder(), out=out, resume=True, imagenet=True, **QUICK)
    recorded = load_run(out / RECIPE)
    assert load_model(recorded.init).fingerprint == first and not recorded.imagenet
    again = diffpillars.train(out / RECIPE, out=tmp_path / "again", **QUICK)
    assert again.fingerprint == trained.fingerprint


def test_the_recipe_of_a_run_that_never_saved_stays_with_its_folder(tmp_path):
    def interrupt(step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        diffpillars.train(CrateFinder(), out=tmp_path, callbacks=[interrupt], **QUICK)
    assert not (tmp_path / WEIGHTS).exists() and load_run(tmp_path / RECIPE).out == tmp_path
