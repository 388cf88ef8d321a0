"""The manual's examples run, its commands parse, its tables are complete and its links are live."""

import argparse
import functools
import inspect
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tyro
from torch.utils import cpp_extension

import diffpillars
import dp_kernels
from diffpillars import Camera, Scene, evaluate, load_model
from diffpillars.api import training
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.cli import COMMANDS, main
from diffpillars.datasets import catalog
from diffpillars.models.catalog import presets
from tests import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "tests/samples.md", ROOT / "benchmarks/README.md"]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
UNPARSED = ("pip", "tensorboard")


def text_of(name):
    return PAGES[name].read_text("utf-8")


def blocks(name, language):
    return [code for kind, code in FENCE.findall(text_of(name)) if kind == language]


def shell_lines(name):
    lines = "".join(blocks(name, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def names_in_table(name, heading, column=0):
    """The names in code font in a column of the first table after a heading."""
    rows = re.search(r"(?m)(^\|.*\n)+", text_of(name).partition(heading)[2])[0].splitlines()
    return [x for row in rows for x in re.findall(r"`(.*?)`", row.split("|")[column + 1])]


@pytest.fixture
def short_runs(monkeypatch):
    """Training takes two steps of two images."""
    short = {"training.steps": 2, "training.batch_size": 2}
    execute = training.execute

    def shortened(plan, **more):
        return execute(plan.override(short), **more)

    monkeypatch.setattr(training, "execute", shortened)
    monkeypatch.setattr("diffpillars.cli.train.execute", shortened)


@pytest.mark.parametrize("name", PAGES)
def test_every_block_is_of_a_kind_that_is_tested(name):
    kinds = {"python", "sh", "text"}
    kinds |= {"data.md": {"json"}, "custom.md": {"cpp", "py"}}.get(name, set())
    assert {kind for kind, _ in FENCE.findall(text_of(name))} <= kinds
    assert not re.search(r"\n\n {4}", FENCE.sub("", text_of(name))), "an indented block"


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, cli, short_runs):
    """A page's examples share their names."""
    Path("diffpillars").mkdir()
    Path("diffpillars/assets").symlink_to(DEMO_IMAGE.parent)
    names = {"__name__": __name__}
    for example in blocks(name, "python"):
        exec(example, names)


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        ("README.md", {"train", "generate", "evaluate"}),
        ("model.md", {"detect", "render", "sample"}),
    ],
)
def test_quick_commands_run(name, commands, cli, short_runs):
    lines = [words[1:] for words in shell_lines(name) if words[0] == "diffpillars"]
    assert commands <= {words[0] for words in lines}
    for words in lines:
        if words[0] == "generate":
            words += ["--samples", "1"]
        if words[0] in commands:
            assert cli(shlex.join(words))


def test_the_example_of_a_label_file_loads(tmp_path):
    (tmp_path / "kitchen.json").write_text(*blocks("data.md", "json"))
    assert list(Scene.load(tmp_path / "kitchen.json").labels) == ["crate"]


def test_the_data_set_that_the_manual_adds_works(cli, monkeypatch):
    exec(blocks("custom.md", "python")[-1], names := {"__name__": __name__})
    monkeypatch.setattr(catalog, "DATASETS", [names["Warehouse"]])
    shutil.copy(DEMO_CAMERA, "camera.json")
    scene = load_model().reconstruct("a.png", Camera.load("camera.json"))
    rows = (",".join(map(str, ("a.png", item.label, *item.box))) for item in scene.objects)
    Path("val.csv").write_text("\r\n\r\n".join(rows), encoding="utf-8-sig")
    assert evaluate(load_model(), ".", render=False)["ap_3d"] == 100
    Path("val.csv").write_text("a.png,cube,1,2")
    assert "cannot read label file val.csv" in cli("evaluate --data .", fails=True)


@pytest.mark.slow
def test_the_kernel_that_the_manual_adds_works(tmp_path):
    for path, code in re.findall(r"(?s)`(\S+)`[^`]*:\n\n```\w+\n(.*?)```", text_of("custom.md")):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(code)
    flags = ["-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-Icsrc", f"-I{ROOT}/csrc"]
    flags += [f"-I{folder}" for folder in cpp_extension.include_paths()]
    run = functools.partial(subprocess.run, cwd=tmp_path, check=True)
    libraries = [f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu"]
    run(["c++", *flags, "-shared", "-fPIC", "csrc/volume/volume_cpu.cpp", *libraries])
    if shutil.which("nvcc"):
        run(["nvcc", *flags, "-DUSE_CUDA", "-ptx", "csrc/volume/volume_cuda.cu"])
    program = """
import runpy, torch, dp_kernels
torch.ops.load_library("a.out")
boxes = torch.rand(5, 7)
for folder in "dp_kernels", "dp_kernels/reference":
    volumes = runpy.run_path(f"{folder}/volume.py")["box_volume"](boxes)
    torch.testing.assert_close(volumes, boxes[:, 3] * boxes[:, 4] * boxes[:, 5])
"""
    run([sys.executable, "-P", "-c", program], env=os.environ | {"PYTHONPATH": str(ROOT)})


class Parsed(BaseException):
    """Stops a program once its parser has accepted its options."""


def check_command(words, monkeypatch):
    """Gives a line to the program's own parser, or checks that what it names exists."""
    while "=" in words[0]:
        words = words[1:]
    if words[0] in ("python", "torchrun"):
        words = words[words.index("-m") + 1 :]
    program, *arguments = words
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments, "MAKE=:"], cwd=ROOT, check=True)
    elif program == "pytest":
        paths = [x for x in arguments if x.startswith(("tests", "benchmarks"))]
        assert paths and all((ROOT / path).exists() for path in paths), words
    elif program not in UNPARSED:
        with monkeypatch.context() as patch, pytest.raises(Parsed):
            if program == "diffpillars":  # whose own `argparse` parser only picks the command
                main(arguments)
            else:
                parse = stop_after(argparse.ArgumentParser.parse_args)
                patch.setattr(argparse.ArgumentParser, "parse_args", parse)
                patch.setattr(sys, "argv", words)
                runpy.run_module(program, run_name="__main__")


def stop_after(parse):
    def parse_and_stop(target, *args, **options):
        if inspect.isfunction(target):
            target = functools.wraps(target)(lambda *_, **__: None)
        parse(target, *args, **options)  # a mistake in the options exits
        raise Parsed

    return parse_and_stop


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "sh")])
def test_commands_parse(name, cli, monkeypatch):
    def scored(*_, **__):
        raise Parsed

    monkeypatch.setattr(tyro, "cli", stop_after(tyro.cli))
    monkeypatch.setattr(diffpillars, "score_kitti", scored)  # `score` has another kind of parser
    monkeypatch.setattr(diffpillars, "score_a3dp", scored)
    for words in shell_lines(name):
        check_command(words, monkeypatch)


def test_the_table_of_commands_is_complete():
    assert sorted(names_in_table("commands.md", "# Commands")) == sorted(COMMANDS)
    for name in names_in_table("commands.md", "# Commands", column=1):
        assert callable(
            pkgutil.resolve_name(name if "dp_kernels" in name else f"diffpillars.{name}")
        )


def test_the_table_of_presets_is_complete():
    assert sorted(names_in_table("training.md", "## Presets")) == sorted(presets())


def test_the_table_of_ops_is_complete():
    listed = set(names_in_table("kernels.md", "## The ops")) - {"batched_"}
    assert listed == {name.removeprefix("batched_") for name in dp_kernels.backends()}


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [*PAGES.values(), *OTHER_PAGES], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose_of(target).lower())
            assert anchor in {re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings}, path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", text_of("README.md"))) == {*PAGES} - {"README.md"}
