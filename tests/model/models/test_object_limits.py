"""No model drops objects without a word, however many an image holds and whatever their class."""

import json
from dataclasses import replace

import pytest
import torch

import dp_kernels
from diffpillars import Apollo, Camera, Instances, Kitti, RunSetup, Scene, SceneObject, load_model
from diffpillars.models.catalog import build_model
from diffpillars.models.catalog import preset as make_preset
from diffpillars.models.detectors.caddn.anchors import Anchors
from diffpillars.models.detectors.roi import coding
from diffpillars.models.scenes.diffusion_pillars.layout import Layout, LayoutConfig
from diffpillars.models.scenes.diffusion_pillars.scenes import BEVMaps
from diffpillars.structures import Sample, collate
from diffpillars.structures.scene import MAX_OBJECTS
from diffpillars.training.checkpoint import load_checkpoint, save_checkpoint
from diffpillars.training.state import TrainState

CAMERA = Camera.look_at((0, -6, 14), focal=170, width=192, height=128)
PLACES = torch.cartesian_prod(*[torch.linspace(-3.4, 3.6, 8)] * 2).tolist()
CROWD = Scene(
    CAMERA, (), tuple(SceneObject("cube", 1, (*xy, 0.3, 0.6, 0.6, 0.6, 0)) for xy in PLACES)
)
IMAGE, LABELS = torch.zeros(3, 128, 192), torch.zeros(1, 64, dtype=torch.int64)
QUICK = "--no-imagenet --training.steps 1 --training.batch-size 2 --model.image-size 96 64"


def assert_finds_the_crowd(boxes):
    assert len(boxes) == 64 and dp_kernels.box_iou_3d(boxes, CROWD.boxes).amax(dim=0).min() > 0.9


def test_the_bundled_weights_decode_every_object(bundled):
    layout = bundled.layout.encode(CROWD.boxes[None], LABELS)
    extra = torch.zeros(1, bundled.config.layout.appearance, *layout.shape[2:])
    (found,) = bundled.decode(BEVMaps(layout, extra, torch.ones(1, 0, 3)), [CAMERA])
    assert_finds_the_crowd(found.scene.boxes)


@pytest.mark.parametrize("cells", [24, 64, 128])
def test_every_object_gets_a_cell_and_a_peak_on_any_grid(cells):
    grid = dp_kernels.VoxelGrid((-4, -4, 0), (4, 4, 2), (cells, cells, 2))
    layout = Layout(LayoutConfig(radius=0.05 if cells == 24 else 0.33), grid)
    boxes, labels, _ = layout.decode(layout.encode(CROWD.boxes[None], LABELS))
    assert_finds_the_crowd(boxes[labels >= 0])


def test_objects_that_share_a_peak_are_counted_aloud(bundled):
    stacked = Instances.from_scene(CROWD.add(CROWD.objects[9]).move(-1, dz=0.6), ["cube"])
    assert not any(bundled.check_labels([stacked.select(slice(8, 30))] * 2, None))
    assert "2 of 65 boxes lie within 0.5" in next(bundled.layout.check_spacing([stacked]))


def test_caddn_finds_every_object(monkeypatch):
    model = build_model(make_preset("clevr-caddn").model).eval()
    anchors = Anchors.of(model.config, model.device)
    true = anchors.encode(CROWD.boxes[None], LABELS)
    logits = torch.where(true.is_positive[..., None] & (torch.arange(3) == 0), 9.0, -9.0)
    outputs = logits, true.residuals, torch.eye(2)[true.direction]
    monkeypatch.setattr(model, "_per_anchor", lambda _: outputs)
    assert_finds_the_crowd(model.reconstruct(IMAGE, CAMERA).boxes)


@pytest.mark.parametrize("scale", [1, 0.05])
def test_roi_detectors_learn_every_object_however_near(scale):
    camera = replace(CAMERA, position=[scale * x for x in CAMERA.position])
    objects = [replace(x, box=[scale * value for value in x.box]) for x in CROWD.objects]
    config = replace(make_preset("clevr-gupnet").model, max_objects=5)
    views = collate(
        [Sample.from_scene(IMAGE, Scene(camera, (), objects))], config.classes, lambda _: (128, 192)
    )
    assert coding.encode(views, config)[0].counts.tolist() == [64]


def test_roi_detectors_find_every_peak(monkeypatch):
    model = build_model(replace(make_preset("clevr-did-m3d").model, bca=True)).eval()
    heatmap = torch.full((1, 32, 48, 3), -9.0)
    heatmap[0, ::4, ::6, 0] = 2 + torch.rand(8, 8)
    monkeypatch.setattr(model.heatmap, "forward", lambda _: heatmap)
    scene = model.reconstruct(IMAGE, CAMERA)
    assert len(scene.objects) == 64 and model.relations(IMAGE, CAMERA).shape == (64, 64)
    with torch.no_grad():
        boxes, labels, scores = model.predict(*model.inputs([IMAGE], [CAMERA]))
    assert labels.shape == (1, MAX_OBJECTS) and (labels >= 0).sum() == 64
    torch.testing.assert_close(boxes[0, scores[0].argsort(descending=True)[:64]], scene.boxes)


def test_baam_makes_room_for_the_busiest_image(streets, tmp_path, capsys):
    model = build_model(make_preset("streets-baam").model)
    assert model.fit_config(RunSetup(Apollo(streets, "val"), (), True)) == model.config
    assert not capsys.readouterr().err
    for name in ("val", "car_deform_result"):
        (tmp_path / name).symlink_to(streets / name)
    coco = json.loads((streets / "annotations/apollo_val.json").read_text())
    coco["annotations"] = coco["annotations"][:1] * 120
    (tmp_path / "apollo_val.json").write_text(json.dumps(coco))
    fitted = model.fit_config(RunSetup(Apollo(tmp_path, "val"), (), True))
    assert min(fitted.max_objects, fitted.rcnn.candidates, *fitted.rcnn.proposals) == 120
    assert "120 cars" in capsys.readouterr().err


def test_a_chosen_cap_stays_but_may_change_on_resuming(tmp_path):
    recipe, path = make_preset("clevr-gupnet"), tmp_path / "weights"
    capped = build_model(replace(recipe.model, max_objects=16))
    capped.save(path)
    assert load_model(path).config.max_objects == 16
    assert "holds 64 objects" in next(
        capped.check_labels([Instances.from_scene(CROWD, ["cube"])], None)
    )

    save_checkpoint(TrainState(capped, recipe.training), tmp_path / "checkpoint")
    load_checkpoint(TrainState(build_model(recipe.model), recipe.training), tmp_path / "checkpoint")


def rewrite_labels(root, change):
    """`change` maps a line's fields and its number in the file to new fields."""
    for path in root.glob("training/label_2/*"):
        rows = (change(text.split(), i) for i, text in enumerate(path.read_text().splitlines()))
        path.write_text("".join(" ".join(row) + "\n" for row in rows))


@pytest.mark.parametrize("preset", ["overfit-did-m3d", "overfit-caddn"])
def test_train_and_evaluate_on_a_sets_own_classes(preset, painted, cli, tmp_path):
    rewrite_labels(painted, lambda row, i: [("SUV", "Bus")[i], *row[1:4], *"0000", *row[8:]])
    train = f"train {preset} {QUICK} --model.min-score 0 --model.max-objects 40 --out run"
    assert "pass --classes SUV Bus" in cli(f"{train} --data", painted, fails=True)
    assert "the labels have 2 SUV, 1 Bus" in cli(
        f"{train} --classes Van --data", painted, fails=True
    )
    cli(f"{train} --classes SUV Bus --data", painted)
    config = load_model("run/weights.safetensors").config
    assert config.classes == ("SUV", "Bus")
    assert config.sizes == ((4.0, 1.65, 1.45), (3.6, 1.6, 1.6))

    model = f"--weights run/weights.safetensors --split train --data '{painted}'"
    assert "--all-objects" in cli(f"evaluate {model}", fails=True)
    assert "not Car" in cli(f"evaluate {model} --classes Car", fails=True)
    rules = "--all-objects --json --classes SUV=0.1 Bus=0.1"
    direct = json.loads(cli(f"evaluate {model} {rules}"))
    cli(f"detect {model} --out found")
    assert (tmp_path / "found/data/000000.txt").read_text().split()[0] in config.classes
    written = cli(f"score kitti {rules} --results found --labels", painted / "training")
    scored = json.loads(written)["strict"]  # which leaves out a class without detections
    assert scored and scored.items() <= direct["strict"].items()
    assert direct["strict"].keys() == {"SUV", "Bus"}
    assert "IoU > 0.7" in cli(f"evaluate {model} --all-objects")


@pytest.mark.parametrize(
    "change",
    [
        lambda row, i: [*row[:4], *"0011", *row[8:]],
        lambda row, i: [row[0], str(7 * i + 1), *row[2:]],
    ],
)
def test_labels_without_a_difficulty_are_all_learned(change, painted):
    want = Kitti(painted, "train").read(0).instances.boxes_2d
    rewrite_labels(painted, change)
    view = Kitti(painted, "train").read(0)
    assert not view.instances.ignore.any()
    torch.testing.assert_close(view.instances.boxes_2d, want, atol=0.01, rtol=0)


def test_boxes_centred_outside_the_image_are_counted_aloud(painted, capsys):
    rewrite_labels(painted, lambda row, i: [*row[:11], "9", *row[12:]] if i else row)
    build_model(make_preset("overfit-gupnet").model).prepare(Kitti(painted, "train"))
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 1 and "outside the image, which are 1 of 3" in said[0]


def test_labels_that_are_not_learned_are_counted_aloud(painted, capsys):
    with (painted / "training/label_2/000001.txt").open("a") as file:
        print("Truck 0 0 0 10 10 50 50 2 2 5 -4 1.7 12 0", file=file)
        print("Car 0 3 0 110 10 150 50 2 2 5 2 1.7 12 0", file=file)
        print("Cyclist 0 0 0 10 10 20 50", file=file)
    config, source = make_preset("overfit-gupnet").model, Kitti(painted, "train")
    build_model(config).prepare(source)
    said = capsys.readouterr().err.splitlines()
    assert [x.split(",")[0] for x in said] == [
        f"Not learned: 1 {x}" for x in ("Truck", "Cyclist", "Car")
    ]
    views = collate([source.read(1)], config.classes, lambda _: (128, 416))
    counts = [
        int(coding.encode(views, replace(config, all_objects=x))[0].counts) for x in (False, True)
    ]
    assert counts == [1, 2]
