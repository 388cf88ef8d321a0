"""No command writes over what it reads, or leaves an earlier result to pass for a new one."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from diffpillars import (
    Camera,
    InputError,
    Instances,
    Model,
    Sample,
    Scene,
    detect,
    open_dataset,
    sample_files,
    save_image,
)
from diffpillars.api.demo import DEMO_CAMERA
from diffpillars.cli import main
from diffpillars.files import atomic
from diffpillars.io.locks import locked
from diffpillars.io.weights import BUNDLED_PRIOR, BUNDLED_WEIGHTS
from tests.model.helpers import contents

ABLATE = "ablate streets-baam --training.steps 1 --variants baam --init"
CAMERA = Camera.level(20, (8, 12))


class Brightness(Model):
    """Finds one box, whose x is the picture's brightness and whose y is the model's one weight."""

    classes = ("box",)

    def __init__(self, weight=0.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(weight))

    def inference_options(self, seed=0):
        return {"seed": seed}

    def default_camera(self, size):
        return CAMERA

    def predict(self, images, projections, seed):
        boxes = torch.ones(len(images), 1, 7)
        boxes[:, 0, 0] = images.mean(dim=(1, 2, 3))
        boxes[:, 0, 1] = self.weight
        return Instances(boxes, torch.zeros(len(images), 1).long(), torch.ones(len(images), 1))

    def draw(self, sample, prediction):
        return 1 - sample.image


def model(weight=0.0):
    Brightness(weight).save(f"{weight}.safetensors")
    return Brightness().load(f"{weight}.safetensors").eval()


def picture(name, brightness=0.0):
    save_image(torch.full((3, 8, 12), brightness), name)
    return name


def names(folder="out"):
    return sorted(str(path.relative_to(folder)) for path in contents(folder))


@pytest.fixture(scope="module")
def scene(bundled):
    return bundled.sample(steps=5, count=3).scene


@pytest.mark.parametrize(
    ("source", "path", "line"),
    [
        ("picture", "out/pictures/a.png", "detect out/pictures/a.png --pictures"),
        ("picture", "out/pictures/a.png", "detect link/pictures/a.png --pictures"),
        ("picture", "out/unfinished-results/a.png", "detect out/unfinished-results/a.png"),
        ("camera", "out/a.json", "detect a.png --camera out/a.json"),
        ("weights", "out/a.json", "detect a.png --weights out/a.json"),
        ("camera", "out/scene.json", "demo a.png --camera out/scene.json"),
        ("weights", "out/demo.png", "demo --weights out/demo.png"),
        ("scene", "out/b.png", "render out/b.png"),
        ("scene", "out/b.png", "render b.json --add out/b.png 0"),
        ("scene", "out/b.png", "render b.json --count 4 --pool out/b.png"),
        ("weights", "out/b.png", "render b.json --weights out/b.png"),
        ("prior", "out/sample_000000.png", "sample --prior out/sample_000000.png"),
        ("weights", "out/baam/weights.safetensors", f"{ABLATE} out/baam/weights.safetensors"),
    ],
)
def test_a_command_refuses_to_replace_its_input(source, path, line, cli, scene):
    scene.save("b.json")
    files = {"picture": "a.png", "camera": DEMO_CAMERA, "scene": "b.json"}
    files |= {"weights": BUNDLED_WEIGHTS, "prior": BUNDLED_PRIOR}
    Path(path).parent.mkdir(parents=True)
    Path("link").symlink_to("out")
    shutil.copy(files[source], path)
    before = contents()
    assert "would replace the input" in cli(f"{line} --out out --overwrite", fails=True)
    assert contents() == before


def test_plots_do_not_replace_a_split(cli, painted):
    Path("car.png").write_text("000000")
    labels = painted / "training/label_2"
    line = f"score kitti --labels '{labels}' --results '{labels}' --split car.png --plots ."
    assert main(shlex.split(f"{line} --overwrite")) == 1
    assert Path("car.png").read_text() == "000000"


@pytest.mark.parametrize("form", ["folder", "subset", "concatenation"])
def test_detect_does_not_replace_a_data_sets_labels(form, cli):
    picture("mine/val/000000.png")
    Scene(CAMERA, (), ()).save("mine/val/000000.json")
    before, opened = contents("mine"), open_dataset("mine", "val")
    data = {"folder": "mine", "subset": Subset(opened, [0])}.get(form, ConcatDataset([opened]))
    with pytest.raises(InputError, match="would replace the input"):
        detect(model(), data=data, out="mine/val", overwrite=True)
    assert contents("mine") == before


@pytest.mark.parametrize("kind", ["clevr", "kitti", "apollo", "pascal"])
def test_a_data_set_names_its_label_files(kind, generated, painted, streets, pascal):
    root, split, labels = {
        "clevr": (generated, "val", ["scenes/*"]),
        "kitti": (painted, "train", ["*/label_2/*", "*/calib/*"]),
        "apollo": (streets, "val", ["annotations/*", "val/car_poses/*"]),
        "pascal": (pascal, "train", ["Annotations/*/*"]),
    }[kind]
    dataset = open_dataset(root, split)
    sources = {*dataset.source_files()}
    assert sources > {*dataset.paths} and all(sources & {*root.glob(each)} for each in labels)


def test_streets_leaves_the_templates_that_it_reads(cli, streets):
    shutil.copytree(streets / "car_deform_result", "out/car_deform_result")
    with Path("out/car_deform_result/0.obj").open("a") as file:
        file.write("# my note\n")
    before = contents()
    cli("streets --count 1 --out out")
    assert before.items() < contents().items()


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda: {"images": [picture("tuesday/a.png", 1.0)]}, "another picture"),
        (lambda: {"images": [picture("a.png", 1.0)]}, "another picture"),
        (lambda: {"camera": CAMERA.orbit(1)}, "another camera"),
        (lambda: {"camera": None}, "another camera"),
        (lambda: {"model": model(1.0)}, "other weights"),
        (lambda: {"model": Brightness(1.0)}, "other weights"),
        (lambda: {"seed": 1}, "other options"),
        (lambda: {"seed": 1, "pictures": True}, "other options"),
        (lambda: Scene.load("out/a.json").remove(0).save("out/a.json"), "does not say"),
        (lambda: picture("out/pictures/a.png") and {"pictures": True}, "a.png is not this run's"),
    ],
)
def test_resuming_refuses_the_results_of_another_run(change, says, cli):
    options = {"model": model(), "images": [picture("a.png")], "camera": CAMERA, "out": "out"}
    detect(**options)
    options |= change() or {}
    before = contents()
    with pytest.raises(InputError, match=says):
        detect(**options, resume=True)
    assert contents() == before


def test_resuming_knows_a_picture_by_its_content(cli, monkeypatch):
    samples = [
        Sample.from_scene(torch.full((3, 8, 12), x), Scene(CAMERA, (), ())) for x in (0.0, 1.0)
    ]
    detect(model(), [picture("a.png")], out="out")
    detect(Brightness(), data=samples, out="out")
    detect(model(), [picture("moved/a.png")], out="out", resume=True, pictures=True)
    monkeypatch.delattr(Brightness, "predict")
    assert detect(model(), ["moved/a.png"], out="out", resume=True, pictures=True).objects == 1
    assert detect(Brightness(), data=samples, out="out", resume=True).objects == 2
    with pytest.raises(InputError, match="another picture"):
        detect(Brightness(), data=samples[::-1], out="out", resume=True)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_overwriting_sets_aside_what_would_pass_for_new(weight, cli):
    detect(model(), [picture(f"{x}.png") for x in "abc"], out="out", pictures=True)
    before = contents()
    Scene.load("out/c.json").remove(0).save("out/edited.json")
    shutil.copy("out/c.json", "out/copy.json")
    Path("b.png").write_text("damaged")
    with pytest.raises(InputError, match="1 of 2 images failed"):
        detect(model(weight), [picture("a.png", 1.0), "b.png"], out="out", overwrite=True)

    other_image = ["c.json", "pictures/c.png"]
    stale = ["b.json", "pictures/a.png", "pictures/b.png", *(other_image if weight else [])]
    staying = ["a.json", "copy.json", "edited.json", *([] if weight else other_image)]
    assert names() == sorted([*staying, *(f"replaced-results-1/{name}" for name in stale)])
    assert Scene.load("out/a.json").objects[0].box[:2] == (1, weight)
    for name in stale:
        assert Path("out/replaced-results-1", name).read_bytes() == before[Path("out", name)]


def test_overwriting_with_no_new_result_changes_nothing(cli):
    detect(model(), [picture("a.png")], out="out")
    before = contents()
    with pytest.raises(InputError, match="no such file"):
        detect(model(1.0), ["mistyped/a.png"], out="out", overwrite=True)
    assert contents() == before


def test_results_that_do_not_say_whose_they_are_go_with_their_scene(cli):
    Scene(CAMERA, (), ()).save("out/a.json")
    picture("out/pictures/a.png")
    detect(model(), [picture("a.png")], out="out", overwrite=True)
    assert names() == ["a.json", "replaced-results-1/pictures/a.png"]


def test_a_scene_file_cannot_have_other_folders_files_moved(cli):
    detect(model(), [picture("a.png")], out="out")
    fields = json.loads(Path("out/a.json").read_text())
    fields["detected_from"]["files"] += [picture("out/../b.png"), str(Path("b.png").absolute())]
    Path("out/a.json").write_text(json.dumps(fields))
    detect(model(), ["a.png"], out="out", overwrite=True)
    assert Path("b.png").exists() and names() == ["a.json"]


def test_an_interrupted_overwrite_is_not_finished_by_another_command(cli):
    detect(model(), [picture("a.png"), picture("b.png")], out="out")
    detect(model(1.0), ["a.png"], out="out/unfinished-results")
    before = contents()
    with pytest.raises(InputError, match=r"also wrote a\.json"):
        detect(model(), ["b.png"], out="out", resume=True)
    assert contents() == before


@pytest.mark.parametrize("moment", ["Scene.save", "Path.rename"])
@pytest.mark.parametrize("command", ["sample", "demo"])
def test_a_stop_leaves_a_picture_with_its_own_scene(command, moment, cli, monkeypatch):
    old, new = {
        "sample": ("sample --steps 5", "sample --steps 5 --count 4 --scenes 2"),
        "demo": ("demo --steps 1", "demo --steps 1 --seed 1"),
    }[command]
    if command == "demo":
        noise = lambda *_, **__: torch.rand(3, 4, 4)  # noqa: E731
        monkeypatch.setattr("diffpillars.DiffusionPillars.visualize", noise)
    cli(f"{old} --out out")
    before = contents()
    owner, name = (Scene, "save") if moment == "Scene.save" else (Path, "rename")
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: signal.raise_signal(signal.SIGTERM) or plain(*x))
    with pytest.raises(SystemExit, match="143"):
        cli(f"{new} --out out --overwrite")
    changed = [data != before.get(path) for path, data in contents().items()]
    assert changed == [moment == "Path.rename"] * 2


def test_sample_looks_at_its_folder_and_not_at_every_name(cli, bundled, monkeypatch):
    asked, plain = [], Path.stat
    monkeypatch.setattr(Path, "stat", lambda path, **x: asked.append(path) or plain(path, **x))
    picture("out/sample_002000.png")
    with pytest.raises(InputError, match=r"sample_002000\.png already exists"):
        sample_files(bundled, out="out", seed=1, scenes=2000)
    assert len(asked) < 100


def test_a_lock_clears_only_what_a_killed_command_left(cli):
    with locked(Path("out")), atomic(Path("out/a.txt")) as orphan:
        orphan.touch()
    orphan.touch()
    picture("out/.partial-download/a.png")
    Path("out/.partial-0123456789ab.png").touch()
    with atomic(Path("out/b.txt")) as another_programs:
        another_programs.touch()
        detect(model(), [picture("a.png")], out="out")
    left = {path.name for path in Path("out").iterdir()}
    assert left == {".partial-download", ".partial-0123456789ab.png", "a.json", "a.txt", "b.txt"}
