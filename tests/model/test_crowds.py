"""No model drops objects without a word, however many an image holds and whatever their class."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import dp_kernels
from diffpillars import Camera, Kitti, Scene, SceneObject, load_model
from diffpillars.data.samples import View, Views
from diffpillars.files import read_tensors
from diffpillars.geometry.scene import MAX_OBJECTS
from diffpillars.models.caddn.anchors import Anchors
from diffpillars.models.catalog import PRESETS, build_model
from diffpillars.models.diffusion_pillars.layout import Layout, LayoutConfig
from diffpillars.models.diffusion_pillars.model import Maps
from diffpillars.models.roi import coding
from diffpillars.training.sources import fit_config, stored_source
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
    (scene,) = bundled.decode(Maps(layout, extra, torch.ones(1, 0, 3)), [CAMERA])
    assert_finds_the_crowd(scene.boxes)


@pytest.mark.parametrize("cells", [24, 64, 128])
def test_every_object_gets_a_cell_and_a_peak_on_any_grid(cells):
    grid = dp_kernels.VoxelGrid((-4, -4, 0), (4, 4, 2), (cells, cells, 2))
    layout = Layout(LayoutConfig(radius=0.05 if cells == 24 else 0.33), grid)
    boxes, labels, _ = layout.decode(layout.encode(CROWD.boxes[None], LABELS))
    assert_finds_the_crowd(boxes[labels >= 0])


def test_objects_that_share_a_peak_are_counted_aloud(bundled):
    stacked = CROWD.add(CROWD.objects[9]).move(-1, dz=0.6)
    assert not any(bundled.check_images([CROWD.objects[8:30]] * 2))
    assert "2 of 65 boxes lie within 0.5" in bundled.layout.check_spacing([stacked.objects])


def test_caddn_finds_every_object(monkeypatch):
    model = build_model(PRESETS["clevr-caddn"]().model).eval()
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
    config = replace(PRESETS["clevr-gupnet"]().model, max_objects=5)
    views = Views.stack([View(IMAGE, Scene(camera, (), objects))], config.classes, (128, 192))
    assert coding.encode(views, config)[0].counts.tolist() == [64]


def test_roi_detectors_find_every_peak(monkeypatch):
    model = build_model(replace(PRESETS["clevr-did-m3d"]().model, bca=True)).eval()
    heatmap = torch.full((1, 32, 48, 3), -9.0)
    heatmap[0, ::4, ::6, 0] = 2 + torch.rand(8, 8)
    monkeypatch.setattr(model.heatmap, "forward", lambda _: heatmap)
    scene = model.reconstruct(IMAGE, CAMERA)
    assert len(scene.objects) == 64 and model.relations(IMAGE, CAMERA).shape == (64, 64)
    with torch.no_grad():
        boxes, labels, scores = model.predict(*model.inputs([IMAGE], [CAMERA]))
    assert labels.shape == (1, MAX_OBJECTS) and (labels >= 0).sum() == 64
    torch.testing.assert_close(boxes[0, scores[0].argsort(descending=True)[:64]], scene.boxes)


def test_baam_makes_room_for_the_busiest_image(streets, tmp_path):
    config, said = PRESETS["streets-baam"]().model, []
    assert fit_config(config, streets, "val", (), said.append) == config and not said
    (tmp_path / "val").symlink_to(streets / "val")
    coco = json.loads((streets / "annotations/apollo_val.json").read_text())
    coco["annotations"] = coco["annotations"][:1] * 120
    (tmp_path / "apollo_val.json").write_text(json.dumps(coco))
    fitted = fit_config(config, tmp_path, "val", (), said.append)
    assert min(fitted.max_objects, fitted.rcnn.candidates, *fitted.rcnn.proposals) == 120
    assert "120 cars" in said[0]


def test_released_files_lose_their_cap_and_a_chosen_one_stays(tmp_path):
    recipe, path = PRESETS["clevr-gupnet"](), tmp_path / "weights"
    capped = build_model(replace(recipe.model, max_objects=16))
    capped.save(path)
    assert load_model(path).config.max_objects == 16
    assert "holds 64 objects" in capped.check_images([CROWD.objects])[-1]

    tensors, metadata = read_tensors(path, 1)
    del metadata["config_version"]
    save_file(tensors, tmp_path / "released", metadata)
    assert load_model(tmp_path / "released").config == recipe.model

    TrainState(capped, recipe.training).save(tmp_path / "checkpoint")
    TrainState(build_model(recipe.model), recipe.training).load(tmp_path / "checkpoint")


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
    assert direct["strict"] and direct == json.loads(written)
    assert "IoU > 0.7" in cli(f"evaluate {model} --all-objects")


@pytest.mark.parametrize(
    "change",
    [
        lambda row, i: [*row[:4], *"0011", *row[8:]],
        lambda row, i: [row[0], str(7 * i + 1), *row[2:]],
    ],
)
def test_labels_without_a_difficulty_are_all_learned(change, painted):
    want = Kitti(painted, "train").view(0).outlines
    rewrite_labels(painted, change)
    view = Kitti(painted, "train").view(0)
    assert not view.obscure.any()
    torch.testing.assert_close(view.outlines, want, atol=0.01, rtol=0)


def test_boxes_centred_outside_the_image_are_counted_aloud(painted):
    rewrite_labels(painted, lambda row, i: [*row[:11], "9", *row[12:]] if i else row)
    said = []
    stored_source(build_model(PRESETS["overfit-gupnet"]().model), painted, "train", said.append)
    assert len(said) == 1 and "outside the image, which are 1 of 3" in said[0]


def test_labels_that_are_not_learned_are_counted_aloud(painted):
    with (painted / "training/label_2/000001.txt").open("a") as file:
        print("Truck 0 0 0 10 10 50 50 2 2 5 -4 1.7 12 0", file=file)
        print("Car 0 3 0 110 10 150 50 2 2 5 2 1.7 12 0", file=file)
        print("Cyclist 0 0 0 10 10 20 50", file=file)
    config, said = PRESETS["overfit-gupnet"]().model, []
    source = stored_source(build_model(config), painted, "train", said.append)
    assert [x.split(",")[0] for x in said] == [
        f"Not learned: 1 {x}" for x in ("Truck", "Cyclist", "Car")
    ]
    views = Views.stack([source.view(1)], config.classes, (128, 416))
    counts = [
        int(coding.encode(views, replace(config, all_objects=x))[0].counts) for x in (False, True)
    ]
    assert counts == [1, 2]
