"""Messages and help suit the command or the Python program that gets them."""

import ast
import inspect
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import diffpillars
from diffpillars import InputError, save_image
from diffpillars.cli import COMMANDS, main
from diffpillars.cli.options import field_names
from diffpillars.editing import Edits
from diffpillars.errors import for_caller
from diffpillars.models.catalog import presets
from diffpillars.runtime import console
from diffpillars.studio import open_studio
from tests import ROOT
from tests.model.helpers import SHRUNK
from tests.model.own_classes import CrateFinder, Crates

OPTION = r"(?<![^\s(`])--[a-z](?:[\w.-]*\w)?"
SUBCOMMANDS = {"score": ["kitti", "a3dp"], "train": ["clevr-gupnet"], "ablate": ["clevr-tiny"]}
LINES = [f"{name} {sub}" for name in COMMANDS for sub in SUBCOMMANDS.get(name, [""])]


def texts(node):
    """The strings in some code, apart from docstrings. A formatted value becomes X."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


@pytest.fixture(scope="module")
def messages():
    """Every text of the library that names an option. The commands' own files have only theirs."""
    paths = [path for path in (ROOT / "diffpillars").rglob("*.py") if path.parent.name != "cli"]
    found = {text for path in paths for text in texts(ast.parse(path.read_text("utf-8")))}
    found = sorted(text for text in found if re.search(OPTION, text) and "--model.X" not in text)
    assert len(found) > 70
    return found


@pytest.mark.parametrize("line", LINES)
def test_no_message_advises_an_option_that_its_command_lacks(line, messages, capsys, monkeypatch):
    shown = {}

    @contextmanager
    def reading_every_message():
        with suppress(SystemExit):
            yield
        shown.update({text: for_caller(text) for text in messages})

    monkeypatch.setattr("diffpillars.cli.orderly_termination", reading_every_message)
    monkeypatch.setenv("COLUMNS", "80")
    main([*line.split(), "--help"])
    help_text = capsys.readouterr().out
    listed = re.findall(r"(?m)^\W (--[\w.-]+)(?:, (--[\w.-]+))?", help_text)
    own = {option for pair in listed for option in pair}
    for text, seen in shown.items():
        _, *advice = re.split(r"[:;.] ", seen, maxsplit=1)  # only a given option can be the cause
        assert set(re.findall(OPTION, "".join(advice))) <= own, seen
        assert seen == text or not set(re.findall(OPTION, text)) <= own
    assert len(shown) == len(messages)

    # A switch that is on by default is listed with its opposite, so that its default reads right.
    for entry in re.split(r"(?m)^\W (?=-)", help_text):
        if "(default: True)" in entry:
            assert re.match(r"--[\w.-]+, --[\w.]*no-", entry), entry


def test_in_python_every_message_names_real_arguments(messages):
    functions = [getattr(diffpillars, name) for name in diffpillars.__all__]
    functions += [open_studio, Edits]
    functions += [
        getattr(diffpillars.experiments, name) for name in diffpillars.experiments.__all__
    ]
    functions += [*diffpillars.experiments.ABLATIONS.values(), diffpillars.TrainConfig]
    functions = [
        x for x in functions if inspect.isfunction(x) or x in (Edits, diffpillars.TrainConfig)
    ]
    known = {name for function in functions for name in inspect.signature(function).parameters}
    known |= {name for make in presets().values() for name in field_names(make())}
    for text in messages:
        assert not re.search(OPTION, for_caller(text))
        for option in re.findall(OPTION, text):
            assert for_caller(option).strip("`").partition("=")[0] in known, text


def test_the_same_mistake_in_python_and_in_commands(cli, tmp_path):
    with pytest.raises(InputError, match=r"choose another `out`, or pass `overwrite=True`$"):
        for _ in range(2):
            diffpillars.detect(CrateFinder(), data=Crates(1), out="found")
    with pytest.raises(InputError, match=r"pass `classes=\['crate'\]`"):
        diffpillars.train("clevr-gupnet", data=Crates(1), imagenet=False)
    with pytest.raises(InputError, match=r"nowhere is not a folder: check `val_data`$"):
        diffpillars.train(CrateFinder(), data=Crates(1), val_data="nowhere")
    assert cli("compare --test-data nowhere", fails=True).endswith("check --test-data\n")
    Path("camera.json").write_text("{}")
    assert "--fov" in cli("detect a.png --camera camera.json --out out", fails=True)
    said = cli("demo --camera camera.json", fails=True)
    assert "--fov" not in said and "Camera.from_fov" in said


def test_score_kitti_takes_a_splits_name_and_advises_its_own_options(cli, painted, capsys):
    (painted / "ImageSets").mkdir(exist_ok=True)
    first = min((painted / "training/label_2").iterdir())
    (painted / "ImageSets/few.txt").write_text(first.stem)
    folders = "--labels", first.parent, "--results", first.parent
    assert "frames: 1\n" in cli("score kitti --split few --plots plots", *folders)
    assert re.search("the splits are .*few", cli("score kitti --split fwe", *folders, fails=True))
    assert main(["score", "kitti", "--plots", "plots", *map(str, folders)]) == 1
    assert capsys.readouterr().err.endswith("already exists: pass --overwrite\n")


def test_a_missing_splits_error_lists_those_that_exist(cli, generated, streets):
    for root in (generated, streets):
        assert "the splits are val\n" in cli("evaluate --split test --data", root, fails=True)
    for split in ("day", "night"):
        save_image(torch.zeros(3, 8, 8), f"mine/{split}/a.png")
        Path("mine", split, "a.json").touch()
    Path("mine/notes").mkdir()
    assert "the splits are day, night\n" in cli("evaluate --data mine", fails=True)


def test_ablate_checks_its_test_data_before_it_trains(cli, generated, streets):
    shutil.copytree(generated, "broken")
    min(Path("broken/images/val").iterdir()).write_text("no image")
    for line, data, says in [
        (SHRUNK, streets, "needs a model that predicts meshes"),
        ("streets-baam", generated, "the model's classes are car"),
        (SHRUNK, "broken", "cannot read image"),
    ]:
        assert says in cli(f"ablate {line} --steps 1 --out runs --test-data", data, fails=True)
    assert not Path("runs").exists()


def test_a_refused_photo_points_to_import(cli):
    save_image(torch.rand(3, 8, 12).repeat_interleave(16, 1).repeat_interleave(16, 2), "street.png")
    assert "`diffpillars import`" in cli("detect street.png --fov 70 --out out", fails=True)


def test_other_long_commands_show_progress_when_piped(cli, capsys, monkeypatch):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    assert main(["streets", "--out", "streets", "--count", "2"]) == 0
    assert "generate: image 1 of 2, " in capsys.readouterr().err


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"diffpillars {diffpillars.__version__}\n"
    assert re.fullmatch(r"\d+\.\d+\.\d+", diffpillars.__version__)
