"""Imported detectors against the releases' own code, on the same checkpoints and frames."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import dp_kernels
from diffpillars import Camera, Kitti, build_model, import_checkpoint, load_image, preset
from diffpillars.datasets.kitti import Calibration
from diffpillars.datasets.kitti.labels import read_objects
from diffpillars.models.detectors.caddn import lidar
from diffpillars.models.detectors.caddn.anchors import Anchors
from diffpillars.models.detectors.monoflex.border import ring
from diffpillars.models.detectors.monoflex.release import KEYPOINTS, SIDES
from diffpillars.models.detectors.roi.release import BINS, CLASSES
from diffpillars.structures.geometry import project_boxes
from diffpillars.transforms import Letterbox
from diffpillars.transforms.augment import flipped, randomly_cropped
from dp_kernels.convert import from_kitti_camera
from tests.model.stand_ins import FOLDER

pytestmark = pytest.mark.xdist_group("gigabytes")

FRAMES = "000000", "000008"
ROI = "gupnet", "deviant", "did-m3d"
SLOW = pytest.mark.slow


def detected(cli, kitti, name, checkpoint, options=""):
    """Each frame's results from the two commands."""
    said = cli(f"import {name} --out w.safetensors {options}", checkpoint)
    for frame in FRAMES:
        calib, image = (
            kitti / f"training/calib/{frame}.txt",
            kitti / f"training/image_2/{frame}.png",
        )
        cli("detect --weights w.safetensors --device cpu --out found --camera", calib, image)
    return said, [read_objects([Path(f"found/data/{x}.txt")], scored=True) for x in FRAMES]


def matched(found, path):
    """The expected results, and for each one our best box of its class with their 3D IoU."""
    want = read_objects([path], scored=True)
    boxes = (from_kitti_camera(torch.from_numpy(x.camera_boxes)) for x in (want, found))
    iou = dp_kernels.box_iou_3d(*boxes).numpy() * (want.names[:, None] == found.names)
    return want, found.only(iou.argmax(axis=1)), iou.max(axis=1)


@pytest.mark.parametrize("name", ["gupnet", pytest.param("deviant", marks=SLOW), "did-m3d"])
def test_roi_detectors_write_the_releases_results(name, stand_in, kitti, cli):
    """The releases write two decimals. Every column of every box agrees to about that."""
    for frame, found in zip(FRAMES, detected(cli, kitti, name, stand_in(name))[1], strict=True):
        want, ours, _ = matched(found, FOLDER / name / f"expected/{frame}.txt")
        gaps = (ours.values - want.values)[:, 2:]
        gaps[:, [0, 11]] = np.sin(gaps[:, [0, 11]] / 2) * 2  # the angles
        assert len(found.names) == len(want.names) > 20
        assert abs(gaps[:, 1:5]).max() < 0.1 and abs(np.delete(gaps, range(1, 5), 1)).max() < 0.015


@SLOW
@pytest.mark.parametrize(
    ("options", "folder", "message"),
    [("", "expected_2021", "code of 2021"), ("--sampling aligned", "expected", "today's")],
)
def test_caddn_writes_the_releases_results(options, folder, message, stand_in, kitti, cli):
    said, results = detected(cli, kitti, "kitti-caddn", stand_in("caddn"), options)
    assert re.search(f"It samples as (CaDDN's )?{message}", said)
    for frame, found in zip(FRAMES, results, strict=True):
        want, ours, iou = matched(found, FOLDER / "caddn" / folder / f"{frame}.txt")
        is_same = (iou > 0.95) & (abs(ours.column("score") - want.column("score")) < 0.02)
        assert abs(len(found.names) - len(want.names)) <= 2
        assert is_same.mean() > 0.9 and np.median(iou) > 0.99
        assert np.median(abs(ours.image_boxes - want.image_boxes)) < 0.2


def test_monoflex_writes_the_releases_results(stand_in, kitti, cli):
    """Its alpha is left out, which our result files measure from the 2D box's centre."""
    _, results = detected(cli, kitti, "monoflex", stand_in("monoflex"))
    for frame, found in zip(FRAMES, results, strict=True):
        want, ours, iou = matched(found, FOLDER / f"monoflex/expected/{frame}.txt")
        gaps = abs(ours.values - want.values)[:, 3:]
        gaps[:, 10] = np.sin(gaps[:, 10] / 2) * 2  # the angle
        assert len(found.names) == len(want.names) > 20 and iou.min() > 0.95
        assert gaps[:, :4].max() < 0.01 and gaps[:, 4:].max() < 0.006


def traced(model, kitti, frame, *layers):
    """The first input and the output of each layer, as the model reads a frame."""
    seen, image = {}, load_image(kitti / f"training/image_2/{frame}.png")
    hooks = [
        model.get_submodule(name).register_forward_hook(
            lambda _, given, out, name=name: seen.update({name: (given[0], out)})
        )
        for name in layers
    ]
    camera = Calibration.load(kitti / f"training/calib/{frame}.txt").camera(image.shape[1:])
    model.reconstruct(image, camera)
    for hook in hooks:
        hook.remove()
    return seen


def assert_probe(maps, cells, want, tolerance):
    """Of the first channels of ``[1, C, H, W]``."""
    want = torch.tensor(want)
    got = maps[0, : want.shape[1], cells[:, 0], cells[:, 1]].T
    assert_close(got, want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", [pytest.param(x, marks=SLOW) if x != "gupnet" else x for x in ROI])
def test_roi_detectors_layers_give_the_releases_values(name, stand_in, kitti):
    probe, model = (
        json.loads((FOLDER / name / "probe.json").read_text()),
        import_checkpoint(name, stand_in(name)),
    )
    pixels, cells = torch.tensor(probe["pixels_yx"]), torch.tensor(probe["cells_yx"])
    for frame, want in probe["frames"].items():
        dense, pooled = ("heatmap", "offset_2d", "size_2d"), ("offset_3d", "size_3d", "heading")
        seen = traced(model, kitti, frame, "backbone", "neck", *dense, *pooled)
        assert_probe(seen["backbone"][0], pixels, want["input"], 1e-4)
        for i, stage in enumerate(seen["backbone"][1]):
            assert_probe(stage, cells >> i, want[f"backbone.level{i + 2}[:2]"], 5e-3)
        assert_probe(seen["neck"][1], cells, want["feat_up[:4]"], 5e-3)
        for head in dense:
            out = seen[head][1].movedim(-1, 1)
            assert_probe(out[:, CLASSES] if head == "heatmap" else out, cells, want[head], 2e-2)

        rois = {key: torch.tensor([roi[key] for roi in want["rois"]]) for key in want["rois"][0]}
        coordinates, order = seen["heading"][0][:, 64:66], torch.tensor(BINS)
        # Two peaks that are nearly equal may swap their places.
        same = torch.cdist(rois["coordinate_map_first_xy"], coordinates[..., 0, 0]).argmin(dim=1)
        coordinates = coordinates[same]
        assert_close(coordinates[..., 0, 0], rois["coordinate_map_first_xy"], rtol=0, atol=1e-4)
        assert_close(coordinates[..., 6, 6], rois["coordinate_map_last_xy"], rtol=0, atol=1e-4)
        heading = torch.cat([rois["heading"][:, order], -rois["heading"][:, 12 + order]], dim=1)
        theirs = rois["offset_3d"], rois["size_3d"][:, :3].flip(1), heading
        for head, values in zip(pooled, theirs, strict=True):
            assert_close(seen[head][1][same, : values.shape[1]], values, rtol=0, atol=5e-3)


@SLOW
def test_monoflexs_layers_give_the_releases_values(stand_in, kitti):
    """Some of the cells lie on the border, where edge fusion adds to the heatmap and the offset."""
    probe = json.loads((FOLDER / "monoflex/probe.json").read_text())
    model, cells = (
        import_checkpoint("monoflex", stand_in("monoflex")),
        torch.tensor(probe["cells_yx"]),
    )
    for frame, want in probe["frames"].items():
        seen = traced(model, kitti, frame, "backbone", "neck", "heatmap")
        assert_probe(seen["backbone"][0], 4 * cells, want["input"], 1e-4)
        assert_probe(seen["backbone"][1][3], cells >> 3, want["base.level5[:2]"], 1e-3)
        assert_probe(features := seen["neck"][1], cells, want["backbone[:4]"], 1e-3)
        heatmap = seen["heatmap"][1].mT.unflatten(2, (96, 320))
        assert_probe(heatmap.sigmoid().clamp(min=1e-4), cells, want["heatmap"], 2e-5)
        left, top = want["pad_xy"]
        window = torch.tensor([[left, top, 1279 - left, 383 - top - (frame == "000008")]])
        with torch.no_grad():
            out = model.heads(features, ring(window.float(), 96, 320), cells.flip(1)[None])
        keypoints = out.keypoints.unflatten(2, (10, 2))[:, :, KEYPOINTS].flatten(2)
        out = out._replace(keypoints=keypoints, size=out.size[..., SIDES])
        assert_close(torch.cat(out, dim=2)[0], torch.tensor(want["regression"]), rtol=0, atol=2e-3)


@SLOW
def test_caddns_layers_give_the_releases_values(stand_in, kitti):
    """With each frame's own P2[2, 3] in place of the usual one, which is the only departure."""
    probe = json.loads((FOLDER / "caddn/probe.json").read_text())
    model = import_checkpoint("caddn", stand_in("caddn"), sampling="aligned")
    cells, bev = torch.tensor(probe["cells_yx"]), torch.tensor(probe["bev_cells_yx"])
    anchors = Anchors.of(model.config, "cpu").boxes.view(1, 188, 140, -1).movedim(-1, 1)
    for frame, want in probe["frames"].items():
        offset = Calibration.load(kitti / f"training/calib/{frame}.txt").projection[2, 3]
        model.encoder.bins = replace(model.encoder.bins, near=2 + offset, far=46.8 + offset)
        layers = "encoder.backbone", "encoder.feature_norm", "encoder", "backbone", "head"
        (images, stages), (_, features), (_, lifted), (_, merged), (_, head) = map(
            traced(model, kitti, frame, *layers).get, layers
        )
        assert [*images.shape[2:]] == want["input_size"]
        assert (images == 0).sum() == want["zero_values_in_png"]
        assert_probe(images, 4 * cells, want["input"], 1e-4)
        assert_probe(features.relu(), cells, want["channel_reduce[:4]"], 1e-3)
        assert_probe(stages[-1], cells // 2, want["layer4[:4]"], 1e-3)
        assert_probe(lifted[1][:, ::20], cells, want["depth_logits[::20]"], 1e-3)
        assert_probe(lifted[0], 2 * bev, want["map_to_bev[:4]"], 1e-3)
        assert_probe(merged[:, ::128], bev, want["backbone_2d[::128]"], 1e-3)
        parts = head.unflatten(-1, (6, -1)).split(model.outputs, dim=-1)
        for part, key in zip(
            parts, ("conv_cls[:6]", "conv_box[:7]", "conv_dir_cls[:2]"), strict=True
        ):
            assert_probe(part.flatten(3).movedim(-1, 1), bev, want[key], 5e-3)
        assert_probe(anchors, bev, want["first_anchor"], 1e-3)


@pytest.mark.parametrize("size", [(375, 1242), (370, 1224), (376, 1241), (500, 1650)])
def test_letterboxing_is_pillows_affine_transform(size):
    levels = torch.randint(256, (*size, 3), dtype=torch.uint8)
    step, images = size[1] / 1280, levels.permute(2, 0, 1)[None] / 255
    affine = step, 0, 0, 0, step, size[0] / 2 - 192 * step
    want = Image.fromarray(levels.numpy()).transform(
        (1280, 384), Image.AFFINE, affine, Image.BILINEAR
    )
    framed = Letterbox(width=1280, height=384).frame(images, torch.eye(3, 4)[None])
    got = (framed.images[0].permute(1, 2, 0) * 255).round()
    gaps = (got - torch.from_numpy(np.array(want))).abs()
    assert gaps.max() <= 1 and gaps.mean() < 1e-3  # a sample that is a whole level may round down


@pytest.mark.parametrize("size", [(480, 640), (200, 1500), (900, 300)])
def test_an_image_of_another_shape_is_framed_whole_with_true_geometry(size):
    camera = Camera.look_at((3, -9, 4), focal=500, width=size[1], height=size[0])
    image = torch.zeros(1, 3, *size)
    u, v, _ = camera.project(point := torch.tensor([0.7, 0.4, 0.2])).tolist()
    rows, columns = torch.arange(size[0])[:, None], torch.arange(size[1])
    image += (-((columns - u) ** 2 + (rows - v) ** 2) / 200).exp()
    letterbox = Letterbox(width=1280, height=384)
    framed = letterbox.frame(image, camera.projection()[None])
    spot = framed.images[0, 0]
    center = [(spot.sum(i) * torch.arange(n)).sum() / spot.sum() for i, n in enumerate((1280, 384))]
    seen = framed.projections[0].float() @ torch.cat([point, torch.ones(1)])
    assert_close(seen[:2] / seen[2], torch.stack(center), rtol=0, atol=0.35)
    white = letterbox.frame(torch.ones_like(image), camera.projection()[None]).images
    white = white.sum() / 3 / framed.scale.prod()
    assert float(white) == pytest.approx(size[0] * size[1], rel=0.01)


@pytest.mark.parametrize("name", ["did-m3d", "caddn"])
def test_training_batches_keep_labels_depth_and_images_together(name, painted):
    with torch.device("meta"):
        model = build_model(preset(f"kitti-{name}").model)
    data, rng = Kitti(painted, "train", depth=True), np.random.default_rng(1)
    batch = model.collate([data[0], flipped(data[0]), randomly_cropped(data[1], rng)])
    boxes, size = batch.instances.boxes, batch.images.shape[2:]
    outlines = project_boxes(boxes, batch.projections, size)
    assert_close(outlines[:2], batch.instances.boxes_2d[:2], rtol=0, atol=3)
    blank = torch.zeros(*boxes.shape[:2], 1), torch.zeros(3, 1)
    drawn = dp_kernels.rasterize_pillars(boxes, *blank, batch.projections, size).depth
    is_car, is_painted = drawn > 0, batch.images.std(dim=1) > 0.2
    for mask in (batch.depth > 0, is_painted):
        assert (is_car & mask).sum() > 0.94 * (is_car | mask).sum()
    assert (drawn - batch.depth)[is_car].abs().median() < 0.02


def test_did_m3d_trains_with_the_zoom_that_it_detects_with(kitti):
    with torch.device("meta"):
        model = build_model(preset("kitti-did-m3d").model)
    whole = Kitti(kitti, "sample").read(0)
    samples = [whole, randomly_cropped(whole, np.random.default_rng(0))]
    assert model.collate(samples).extras["zooms"].tolist() == pytest.approx(
        [384 / x.camera.height for x in samples]
    )


def test_the_lidars_frame_is_the_calibrations(kitti):
    data = Kitti(kitti, "sample")
    sample, to_camera = data.read(0), data.calibrations[0].lidar_to_camera()
    moved = lidar.in_lidar_frame(sample)
    want = data.calibrations[0].projection @ np.vstack([to_camera, [0, 0, 0, 1]])
    assert_close(moved.camera.projection(), torch.from_numpy(want))
    mirrored = lidar.in_lidar_frame(flipped(sample)).instances.boxes
    assert_close(mirrored, moved.instances.boxes * torch.tensor([1, -1, 1, 1, 1, 1, -1]))


def test_caddn_follows_a_camera_into_any_world():
    """The camera and its LiDAR are carried together, so the boxes are too."""
    small = replace(preset("overfit-caddn").model, frame="lidar", min_score=0, max_objects=5)
    model, image = build_model(small).eval(), torch.rand(3, 128, 416)
    here = Camera.look_at((0, 0, 0), (1, 0, 0), focal=240, width=416, height=128)
    there = Camera.look_at((5, 7, 1.6), (5, 8, 1.6), focal=240, width=416, height=128)
    (x, y, z, *sizes, yaw), got = (
        model.reconstruct(image, here).boxes.T,
        model.reconstruct(image, there),
    )
    assert got.camera == there and len(x) == 5
    assert_close(got.boxes[:, :6], torch.stack([5 - y, 7 + x, 1.6 + z, *sizes], dim=1))
    assert_close(got.boxes[:, 6].sin(), yaw.cos())


def test_caddn_scales_another_camera_to_kittis_focal_length():
    with torch.device("meta"):
        model = build_model(preset("kitti-caddn").model)

    def size(focal, width, height):
        return model.input_transform.size(
            Camera.look_at((9, 0, 0), focal=focal, width=width, height=height)
        )

    assert size(707, 1224, 370) == (370, 1224) and size(2 * 721.54, 1920, 1080) == (540, 960)
    assert np.prod(size(10, 4000, 3000)) == pytest.approx(4 * 1248 * 384, rel=0.01)
