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

from diffpillars.cli import main
from diffpillars.rendering import DEMO_IMAGE

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, cli):
    shutil.copytree(DEMO_IMAGE.parent, "diffpillars/assets")
    for example in blocks(name, "python"):
        exec(example, {"__name__": __name__})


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
