"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import functools
import inspect
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import tyro

from diffpillars import Camera, evaluate, load_model
from diffpillars.api import training
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.cli import main
from diffpillars.datasets import catalog
from tests import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, cli, monkeypatch):
    """A page's examples share their names. Training takes two steps of two images."""
    short, execute = {"training.steps": 2, "training.batch_size": 2}, training.execute
    monkeypatch.setattr(
        training, "execute", lambda plan, **more: execute(plan.override(short), **more)
    )
    Path("diffpillars").mkdir()
    Path("diffpillars/assets").symlink_to(DEMO_IMAGE.parent)
    names = {"__name__": __name__}
    for example in blocks(name, "python"):
        exec(example, names)


def test_the_data_set_that_the_manual_adds_works(cli, monkeypatch):
    exec(blocks("extending.md", "python")[-1], names := {"__name__": __name__})
    monkeypatch.setattr(catalog, "DATASETS", [names["Warehouse"]])
    shutil.copy(DEMO_CAMERA, "camera.json")
    scene = load_model().reconstruct("a.png", Camera.load("camera.json"))
    rows = (",".join(map(str, ("a.png", item.label, *item.box))) for item in scene.objects)
    Path("val.csv").write_text("\r\n\r\n".join(rows), encoding="utf-8-sig")
    assert evaluate(load_model(), ".", render=False)["ap_3d"] == 100
    Path("val.csv").write_text("a.png,cube,1,2")
    assert "cannot read label file val.csv" in cli("evaluate --data .", fails=True)


class Parsed(Exception):
    pass


def test_commands_parse(cli, monkeypatch):
    def parse(target, *args, real=tyro.cli, **options):
        if inspect.isfunction(target):
            target = functools.wraps(target)(lambda *_, **__: None)
        real(target, *args, **options)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse)
    text = "".join(block for name in PAGES for block in blocks(name, "sh")).replace("\\\n", "")
    commands = re.findall(r"(?m)(?:^|-m )diffpillars (.*)", text)
    assert len(commands) > 20
    for line in commands:
        with suppress(Parsed):  # a mistake in the options exits
            assert main(shlex.split(line, comments=True)) == 1 and line.startswith("score"), line


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    prose = re.sub(r"(?s)```.*?```", "", PAGES[name].read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in {re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings}
