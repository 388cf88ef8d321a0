import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from scipy.spatial.transform import Rotation
from torch import nn
from torch.testing import assert_close
from torchvision import ops

from diffpillars import (
    Apollo,
    Camera,
    InputError,
    Prediction,
    RunSetup,
    Scene,
    evaluate,
    load_image,
    load_model,
    open_dataset,
    preset,
)
from diffpillars.datasets.apollo.car_templates import procedural_templates
from diffpillars.datasets.apollo.evaluation import A3dpEvaluator
from diffpillars.datasets.apollo.mesh_files import write_templates
from diffpillars.datasets.apollo.streets import Streets
from diffpillars.models.meshes.baam import PRESETS, Baam
from diffpillars.models.meshes.baam.heads import Heads, PoseAndShape
from diffpillars.models.meshes.rcnn import rpn, shapes
from diffpillars.nn.deformable import DeformableConv
from diffpillars.nn.gather import gather_padded
from diffpillars.structures import Instances
from diffpillars.structures.meshes import Mesh, upright_boxes
from diffpillars.training.step import train_step
from tests.marks import slow_on_cpu
from tests.model.helpers import prepared
from tools.real_heads import translation_errors

pytestmark = pytest.mark.usefixtures("no_log_pictures")

TINY = PRESETS["streets-baam"]()


def test_box_arithmetic_is_torchvisions():
    first = torch.rand(2, 60, 2) * 50
    boxes, scores = (
        torch.cat([first, first + 5 + torch.rand(2, 60, 2) * 30], dim=-1),
        torch.rand(2, 60),
    )
    assert_close(rpn.box_iou(*boxes), ops.box_iou(*boxes))
    kept = rpn.nms(boxes, scores, 0.3, 60)[1]
    assert kept[kept >= 0].tolist() == ops.nms(boxes[1], scores[1], 0.3).tolist()
    assert_close(rpn.decode(rpn.encode(*boxes), boxes[1], (99, 99)), boxes[0], atol=1e-4, rtol=0)


def test_samples_are_at_most_half_objects():
    number = torch.arange(30).expand(3, -1)
    is_object, is_background = (
        number < torch.tensor([[9], [1], [0]]),
        number >= torch.tensor([[12], [12], [28]]),
    )
    index = rpn.sample_balanced(is_object, is_background, 8)
    kinds = gather_padded(2 * is_object + is_background, index)
    assert kinds.tolist() == [[2] * 4 + [1] * 4, [2] + [1] * 7, [1] * 2 + [0] * 6]


def test_a_deformable_convolution_starts_plain_and_can_shift():
    plain, x = nn.Conv2d(3, 5, 3, 2, 1), torch.randn(1, 3, 9, 12)
    conv = DeformableConv(plain)
    assert_close(conv(x), plain(x))
    conv.shifts.bias.data[1:18:2] = 2
    assert_close(conv(x)[..., :-1], plain(x)[..., 1:])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_deformable_convolution_and_its_gradients_are_torchvisions(stride):
    conv, x = DeformableConv(nn.Conv2d(3, 5, 3, stride, 1)), torch.randn(2, 3, 9, 12)
    nn.init.normal_(conv.shifts.weight, std=0.4)
    offsets, logits = conv.shifts(x.requires_grad_()).split([18, 9], dim=1)
    want = ops.deform_conv2d(x, offsets, conv.weight, conv.bias, stride, 1, 1, 2 * logits.sigmoid())
    leaves, grad = (x, *conv.parameters()), torch.randn_like(want)
    ours, theirs = ((y, *torch.autograd.grad(y, leaves, grad)) for y in (conv(x), want))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("sizes", "most"), [((10,), 0.01), (shapes.GROUP_SIZES, 0.02)])
def test_bases_span_the_templates(sizes, most):
    templates = procedural_templates().vertices.flatten(1)
    head = shapes.Bases(nn.Identity(), templates.shape[1], sizes)
    head.set_templates(templates)
    left = [
        (templates - mean - (templates - mean) @ basis.pinverse() @ basis).square().sum(dim=1)
        for mean, basis in zip(head.means, head.bases.split(sizes), strict=True)
    ]
    assert torch.stack(left).amin(dim=0).mean() < most * templates.var(dim=0).sum()


def test_losses_are_the_published_formulas():
    heads = Heads(TINY.model)
    heads.set_templates(procedural_templates().mesh)
    true = Instances.stack(
        [Instances.from_poses(torch.tensor([[0, 0, 3.1, 1, 2, 20]]), torch.tensor([5]))]
    )
    poses = torch.tensor([[[0, 0, -3.1, 1.3, 2, 20.4]]], requires_grad=True)
    found = PoseAndShape(
        poses, torch.tensor([[math.log(4)]]), heads.templates[true.ids] + torch.tensor([0, 0, 0.1])
    )
    terms = heads.losses(found, true, true.ids >= 0)
    want = {"mesh": 0.1, "translated": math.hypot(0.3, 0.5), "rotation": math.tau - 6.2}
    want["translation"] = 2 / 3 * 0.3 + (math.sqrt(2) * 0.4 / 2 + math.log(2)) / 3
    assert {name: terms[name].item() for name in want} == pytest.approx(want, abs=1e-4)
    assert torch.autograd.grad(terms["rotated"], poses)[0][0, 0, 2] > 0


@slow_on_cpu
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.real_gpu
def test_the_published_model_takes_a_step_and_finds_cars(device):
    """A CPU gets smaller images and fewer boxes, but the same networks."""
    config, training = vars(PRESETS["apollo-baam"]()).values()
    config, training = (
        replace(config, keypoints_from=0, solids_from=0),
        replace(training, batch_size=1),
    )
    if device == "cpu":
        config = replace(
            config, image_size=(212, 169), rcnn=replace(config.rcnn, rois=4, candidates=3)
        )
    state, batches = prepared(config, training, source := Streets(1), device)
    backbone = state.model.rcnn.backbone
    frozen, shifts = (
        backbone.layer1[0].conv1.weight.clone(),
        backbone.layer4[0].convs[0].shifts.weight,
    )
    for _ in range(2):  # timm's blocks start closed, so the first step reaches no convolution
        report = train_step(state, batches(0))
    assert len(report) == 13 and all(value.isfinite() and value != 0 for value in report.values())
    assert torch.equal(frozen, backbone.layer1[0].conv1.weight) and shifts.any()
    found = state.ema.find_cars(source.read(0).image, source.camera)
    assert found.vertices.shape[1:] == (1352, 3) and len(found.ids) and found.ids.max() < 79


@pytest.mark.slow
def test_a_short_run_learns_two_streets_from_their_pixels(device, cli):
    source = Streets(2, size=(160, 64), seed=1)
    training = replace(TINY.training, steps=150, batch_size=2, warmup_steps=5, ema_decay=0.9)
    state, batches = prepared(replace(TINY.model, image_size=source.size), training, source, device)
    batch = batches(0)
    for _ in range(training.steps):
        train_step(state, batch)
    figures = evaluate(state.ema, source)
    assert figures["baam"]["A3DP-Abs"]["c0"] > 0.5
    assert figures["errors"]["vertex"] < figures["errors"]["mean_shape_vertex"] / 2

    state.ema.save("weights")
    cli("streets --out two --count 2 --width 160 --height 64 --seed 1")
    model = f"--weights weights --device {device} --data two --split train"
    cli(f"detect {model} --out found")
    line = "score a3dp --json --results found --labels two/train --meshes two/car_deform_result"
    written, direct = (json.loads(cli(x))["baam"] for x in (line, f"evaluate {model} --json"))
    assert written == direct and written["A3DP-Abs"]["c0"] > 0.5


@pytest.mark.parametrize("name", ["streets-baam", "streets-gsnet"])
def test_a_batch_without_cars_trains_every_parameter(name, device):
    training = replace(TINY.training, batch_size=2)
    state, batches = prepared(preset(name).model, training, Streets(2), device)
    batch = batches(0)
    none = batch._replace(instances=Instances.stack([batch.instances.select(0, slice(0))] * 2))
    sum(state.model.losses(none, 1.0).values()).backward()
    assert all(p.grad.isfinite().all() for p in state.model.parameters())


@pytest.mark.slow
def test_the_heads_beat_depth_from_box_height_on_real_labels(apollo, real_templates):
    errors = translation_errors(apollo / "gsnet/apollo_val.json.gz", real_templates, steps=600)
    assert errors["heads"].mean() < 0.9 * errors["box height"].mean()


def test_ablate_and_detect(streets, cli, tmp_path):
    quick = "streets-baam --training.steps 2 --training.batch-size 2 --training.flip 0.5"
    quick += " --training.brightness 0.3"
    table = cli(f"ablate {quick} --model.max-objects 3 --split val --out runs --data", streets)
    assert table.count("\n| ") == 6 and "2 steps of batch 2" in table
    heads = {load_model(path).config.shape_head for path in tmp_path.glob("runs/*/weights*")}
    assert heads == {"attention", "regression", "pca", "divided"}

    weights = "--weights runs/baam/weights.safetensors"
    cli(f"detect {weights} --out found --data", streets)
    results = json.loads((tmp_path / "found/car_poses/val_000002.json").read_text())
    assert 0 < len(results) == len(Scene.load("found/val_000002.json").objects) <= 3
    assert results[0].keys() == {"car_id", "pose", "score", "area", "visible_rate"}
    assert (tmp_path / "found/meshes/val_000002.obj").read_text().count("\nv ") == 1352 * len(
        results
    )
    assert (
        load_image("found/overlays/val_000002.png").shape
        == Apollo(streets, "val").read(2).image.shape
    )
    assert load_image("found/above/val_000002.png").std() > 0.01

    assert "needs a camera" in cli(f"detect a.png {weights} --out none", fails=True)
    assert not (tmp_path / "none").exists()
    assert "predicts meshes" in cli("evaluate --data", streets, fails=True)
    assert "predicts meshes" in cli("train clevr-tiny --split val --data", streets, fails=True)
    assert "give --data" in cli("train apollo-baam", fails=True)


def test_other_templates_never_mix_with_a_models_own(streets, cli):
    vertices, faces = procedural_templates().mesh
    other = Mesh(vertices.flip(1), 1351 - faces)
    shutil.copytree(streets, "other")
    write_templates(other, Path("other/car_deform_result"))
    line = "train streets-baam --training.steps 1 --training.batch-size 1 --model.shape-head pca"
    cli(f"{line} --out first")
    cli(f"{line} --out second --init first/weights.safetensors --data other --split val")
    model = load_model("second/weights.safetensors")
    assert model.templates.matches(other)
    assert_close(model.heads.shape.means.view(-1, 3), other.vertices.mean(0), atol=0.01, rtol=0)

    evaluator, sample = A3dpEvaluator(other, faces), Streets(1)[0]
    found = replace(sample.instances, vertices=vertices[sample.instances.ids])
    evaluator.update(sample, Prediction(None, found))
    errors = evaluator.compute()["errors"]
    assert errors["translation"] == 0 and errors["vertex"] is None


def test_a_random_backbone_is_not_frozen():
    with torch.device("meta"):
        model = Baam(PRESETS["apollo-baam"]().model)
    for imagenet in (True, False):
        assert model.fit_config(RunSetup(Streets(1), (), imagenet)).rcnn.backbone.frozen == imagenet


def test_it_refuses_to_train_without_templates(generated):
    model = Baam(TINY.model)
    with pytest.raises(InputError, match=r"call model\.prepare"):
        model.losses(model.collate([Streets(1)[0]]), 0)
    with pytest.raises(InputError, match="has no templates"):
        model.prepare(open_dataset(generated, "val"))


def test_boxes_enclose_the_posed_meshes():
    """The camera is tilted and away from the origin, and the cars stand upright in its world."""
    camera = Camera.look_at((3, -9, 4), focal=300, width=320, height=128)
    vertices = procedural_templates().vertices[:3].double()
    yaws, centers = torch.tensor([0.3, 2.0, -1.4]).double(), torch.randn(3, 3).double()
    upright = torch.tensor([[0, 0, 1], [1, 0, 0], [0, 1, 0]]).double()  # mesh axes in the world
    turned = torch.from_numpy(Rotation.from_euler("z", yaws[:, None]).as_matrix()) @ upright
    axes = torch.tensor(camera.rotation, dtype=torch.float64)
    angles = torch.from_numpy(Rotation.from_matrix(axes @ turned).as_euler("xyz"))
    poses = torch.cat([angles, (centers - torch.tensor(camera.position)) @ axes.T], dim=1)
    want = torch.cat([centers, 2 * vertices.amax(dim=1) @ upright.T, yaws[:, None]], dim=1)
    got = upright_boxes(vertices[None], poses[None], camera.projection()[None])
    assert_close(got[0], want.float())
