"""CaDDN and the RoI detectors: their targets, losses, presets and commands."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import dp_kernels
from diffpillars import Kitti, load_image, load_model, score_kitti
from diffpillars.datasets.catalog import open_dataset
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.models.catalog import build_model
from diffpillars.models.catalog import preset as make_preset
from diffpillars.models.detectors.caddn.anchors import Anchors
from diffpillars.models.detectors.caddn.losses import depth_bins
from diffpillars.models.detectors.roi import coding
from diffpillars.models.detectors.roi.task_weights import PREREQUISITES, TaskWeights
from diffpillars.nn.heatmaps import top_peaks
from diffpillars.structures import collate
from diffpillars.training.batches import make_batches
from diffpillars.training.state import TrainState
from diffpillars.training.step import train_step
from diffpillars.transforms.augment import flipped, randomly_cropped
from tests.marks import slow_on_cpu

pytestmark = pytest.mark.usefixtures("no_log_pictures")

NAMES = "caddn", "gupnet", "deviant", "did-m3d"
DENSE = "dd3d", "monoflex"  # whose targets have a file of their own


def recovered(config, views):
    """Each image's boxes, from its targets alone. RoI detectors pass through the heatmap."""
    if hasattr(config, "matches"):
        anchors = Anchors.of(config, "cpu")
        targets = anchors.encode(views.instances.boxes, views.instances.labels)
        residuals = targets.residuals.clone()
        residuals[..., 6] += math.pi  # which the loss cannot tell, and the direction must
        boxes = anchors.decode(residuals, targets.direction)
        return [b[kept] for b, kept in zip(boxes, targets.is_positive, strict=True)]
    slots, code = coding.encode(views, config)
    shape = (
        len(views.instances.boxes),
        *(n // 4 for n in views.images.shape[2:]),
        len(config.classes),
    )
    peaks, _ = top_peaks(coding.heatmap(slots, code.size_2d, shape).logit(1e-6), 50, 0.999)
    for b, count in enumerate(slots.counts):
        found, given = ({*map(tuple, s.cells[b, : s.counts[b]].tolist())} for s in (peaks, slots))
        assert found == given and peaks.counts[b] == count
    boxes = coding.decode(slots, code, views.projections, config)
    return [b[:count] for b, count in zip(boxes, slots.counts, strict=True)]


@pytest.mark.parametrize("change", ["none", "flip", "crop", "flip and crop"])
@pytest.mark.parametrize("name", NAMES)
def test_targets_of_real_labels_give_back_the_boxes(name, change, kitti):
    config, data = make_preset(f"kitti-{name}").model, Kitti(kitti, "sample")
    rng, views = np.random.default_rng(0), [data.read(i) for i in range(len(data))]
    views = [flipped(v) if "flip" in change else v for v in views]
    views = [randomly_cropped(v, rng) if "crop" in change else v for v in views]
    stack, checked = collate(views, config.classes, lambda _: config.image_size[::-1]), 0
    for view, got in zip(views, recovered(config, stack), strict=True):
        want, camera = view.scene.boxes, view.camera
        gaps = (got[:, None] - want).abs()
        gaps[..., 6] = (gaps[..., 6] / 2).sin().abs()
        is_same = gaps.amax(dim=2) < 1e-3
        u, v, w = camera.projection().float() @ torch.cat([want[:, :3].T, torch.ones(1, len(want))])
        is_seen = (
            (u / w > 0) & (u / w < camera.width - 9) & (v / w > 0) & (v / w < camera.height - 9)
        )
        is_due = want[:, 0] < 46 if name == "caddn" else is_seen & ~view.instances.ignore
        assert is_same.any(dim=1).all() and is_same.any(dim=0)[is_due].all()
        checked += is_due.sum()
    assert checked >= 20


@pytest.mark.parametrize("name", ["caddn", "gupnet"])
def test_targets_hold_for_a_tilted_camera_and_symmetric_shapes(name):
    config, source = (
        make_preset(f"clevr-{name}").model,
        SyntheticClevr(4, size=(192, 128), samples=1),
    )
    views = [flipped(source[i]) if i % 2 else source[i] for i in range(4)]
    stack = collate(views, config.classes, lambda _: (128, 192))
    for view, got in zip(views, recovered(config, stack), strict=True):
        want = view.scene.boxes
        want[[label != "cube" for label in view.scene.labels], 6] = 0
        iou = dp_kernels.box_iou_3d(got, want)
        assert iou.amax(dim=0).min() > 0.999 and iou.amax(dim=1).min() > 0.999


def test_depth_bins_are_those_between_the_published_edges():
    edges = 2 + 44.8 * torch.arange(81.0) * torch.arange(1, 82) / (80 * 81)
    depth = torch.cat([(edges[1:] + edges[:-1]) / 2, torch.tensor([0, 1.9, 47])])
    assert depth_bins(depth, dp_kernels.DepthBins(2, 46.8, 80)).tolist() == [*range(81), 80, 80]


def test_a_task_waits_for_its_prerequisites():
    def weights(falling):
        tasks = TaskWeights(20)
        for period in range(11):
            losses = [-(period if name in falling else min(period, 4)) for name in PREREQUISITES]
            last = tasks(30.0 + torch.tensor(losses), period / 20)
            assert period > 5 or last.tolist() == [1, 1, 1, 0, 0, 0, 0]
        return last.tolist()

    assert weights([]) == [1] * 7
    assert weights(["size_3d"]) == pytest.approx([1] * 6 + [5 / 15])
    assert weights(["size_2d"]) == pytest.approx([1] * 3 + [5 / 15] * 4)


def test_the_published_schedules():
    steps, cycle = make_preset("kitti-gupnet").training, make_preset("kitti-caddn").training
    rates = [steps.learning_rate_at(116 * epoch) for epoch in (5, 89, 91, 121)]
    assert steps.steps == 116 * 140 and rates == pytest.approx([1.25e-3, 1.25e-3, 1.25e-4, 1.25e-5])

    cycle, adam = replace(cycle, steps=1000), torch.optim.Adam([torch.zeros(1)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(adam, 1e-3, 1000, pct_start=0.4, div_factor=10)
    for step in range(999):
        assert cycle.learning_rate_at(step) == pytest.approx(theirs.get_last_lr()[0], abs=5e-6)
        assert cycle.betas_at(step)[0] == pytest.approx(adam.param_groups[0]["betas"][0], abs=1e-3)
        adam.step(), theirs.step()


def prepared(preset, source, device, model=None, **training):
    recipe = make_preset(preset)
    network = build_model(replace(recipe.model, **model or {}))
    config = replace(recipe.training, **training)
    state = TrainState(network.to(device, memory_format=torch.channels_last), config)
    return state, make_batches(source, config, network, torch.device(device))


@slow_on_cpu
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("name", NAMES + DENSE)
def test_each_published_preset_takes_a_step_at_full_size(name, painted, device):
    source = Kitti(painted, "train", depth=True)
    options = {"steps": 2, "batch_size": 2 if device == "cuda" else 1, "crop": 0.0}
    state, batches = prepared(f"kitti-{name}", source, device, **options)
    first = next(state.model.parameters())
    before, batch = first.clone(), batches(0)
    assert batch.images.shape[2:] in ((384, 1280), (330, 660))
    assert all(value.isfinite() for value in train_step(state, batch).values())
    assert not torch.equal(first, before)


@slow_on_cpu
@pytest.mark.parametrize(
    "name",
    [
        "caddn",
        "gupnet-bca",
        "deviant",
        "did-m3d",
        *(pytest.param(x, marks=pytest.mark.slow) for x in DENSE),
    ],
)
def test_a_short_overfit_finds_the_cars(name, painted, device, cli):
    """The shipped preset, on whole batches of two small images, for two thirds of its steps."""
    source = Kitti(painted, "train")
    model = {"image_size": (192, 96)}
    if name.endswith("-bca"):
        model["bca"] = True
    preset = f"overfit-{name.removesuffix('-bca')}"
    state, batches = prepared(preset, source, device, model, steps=200, batch_size=2)
    batch = batches(0)
    for _ in range(state.config.steps):
        train_step(state, batch)
    for view in map(source.read, range(2)):
        found, true = state.ema.reconstruct(view.image, view.camera), view.scene.boxes
        iou = dp_kernels.box_iou_3d(found.boxes[: len(true)], true)
        assert len(iou) == len(true) and iou.amax(dim=0).min() > 0.5, iou

    state.ema.save("weights")
    model = f"--weights weights --device {device} --split train --data '{painted}'"
    cli(f"detect {model} --out found")
    written = score_kitti(painted / "training/label_2", "found").figures()
    direct = json.loads(cli(f"evaluate {model} --json"))
    assert written["loose"]["Car"]["3d"] == direct["loose"]["Car"]["3d"]
    assert direct["loose"]["Car"]["3d"]["R40"]["hard"] == pytest.approx(5)  # all three


@pytest.mark.parametrize("name", ["caddn", "did-m3d"])
def test_depth_maps_give_the_losses_of_the_boxes_that_they_show(name, painted):
    """The `overfit-` presets learn depth from the boxes' faces, and the others from such maps."""

    def losses(depth_from):
        torch.manual_seed(0)
        source = Kitti(painted, "train", depth=True)
        model = {"image_size": (192, 96), "depth_from": depth_from}
        state, batches = prepared(f"overfit-{name}", source, "cpu", model, batch_size=2)
        return state.model.losses(batches(0), 1.0)

    torch.testing.assert_close(losses("data"), losses("boxes"), rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["caddn", "gupnet", "did-m3d", *DENSE])
def test_an_image_without_objects_trains_every_parameter(name, painted, device):
    """DistributedDataParallel needs a gradient for each."""
    for path in painted.glob("training/label_2/*"):
        path.write_text("")
    model = {"image_size": (96, 64)} | ({} if name in ("caddn", *DENSE) else {"bca": True})
    state, batches = prepared(
        f"overfit-{name}", Kitti(painted, "train"), device, model, batch_size=2
    )
    sum(state.model.losses(batches(0), 0.5).values()).backward()
    assert all(p.grad.isfinite().all() for p in state.model.parameters())


QUICK = "--no-imagenet --training.steps 2 --training.batch-size 2 --model.image-size 96 64"


@pytest.mark.parametrize("preset", ["overfit-caddn", "overfit-did-m3d --bca"])
def test_train_and_detect_on_kittis_layout(preset, painted, cli, tmp_path):
    cli(
        f"train {preset} {QUICK} --model.min-score 0 --model.max-objects 5 --out run --data",
        painted,
    )
    model = "--weights run/weights.safetensors"
    cli(f"detect {model} --out found --pictures --split train --data", painted)
    assert load_image("found/pictures/000001.png").std() > 0.1

    frame = painted / "training/calib/000001.txt", painted / "training/image_2/000001.png"
    cli(f"detect {model} --out one --camera", *frame)
    one, found = ((tmp_path / name / "data/000001.txt").read_text() for name in ("one", "found"))
    assert one == found and one.count("\n") == 5
    assert "needs the image's camera" in cli(f"detect a.png {model} --out none", fails=True)
    assert "cannot render" in cli(f"render one/000001.json {model} --out none", fails=True)


def test_a_run_resumes_exactly(painted, cli):
    line = (
        f"train overfit-gupnet --bca {QUICK} --training.flip 0.5 --training.crop 0.5 --device cpu"
    )
    line += " --training.decay-share 0 --model.task-periods 0"
    cli(f"{line} --training.steps 4 --out whole --data", painted)
    cli(f"{line} --out parts --data", painted)
    cli(f"{line} --training.steps 4 --out parts --resume --data", painted)
    whole, parts = (load_model(f"{name}/weights.safetensors") for name in ("whole", "parts"))
    assert whole.config.bca and whole.fingerprint == parts.fingerprint


def test_mistakes_are_named_before_training(painted, cli):
    assert "give --data" in cli("train kitti-gupnet --no-imagenet", fails=True)
    assert "--bca goes with" in cli("train clevr-caddn --bca", fails=True)
    assert "training/image_2" in cli(
        "train overfit-gupnet --data", painted / "training", fails=True
    )
    (painted / "training/depth_2").rename(painted / "elsewhere")
    assert "no depth maps or LiDAR" in cli("train kitti-did-m3d --data", painted, fails=True)


def test_compare_and_overfit_write_their_tables(generated, painted, cli, tmp_path):
    assert open_dataset(generated, "val", depth=True)[0].depth.shape == (128, 192)
    line = "compare --no-imagenet --steps 1 --batch-size 2 --out table --test-data"
    table = cli(line, generated)
    assert all(
        f"| {name} |" in table
        for name in ("CaDDN", "DD3D", "MonoFlex", "DID-M3D", "DiffusionPillars")
    )
    assert "1 steps of batch 2" in table and "test sets differ" in table
    assert "small variants that are given the ground plane" in table
    assert table.endswith(next(tmp_path.glob("table/*.md")).read_text())
    line = "overfit --no-imagenet --steps 1 --models gupnet --split train --data"
    assert "of 3 Moderate cars" in cli(line, painted)
