"""Imported detectors against the releases' own code, on the same checkpoints and frames."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from diffpillars import import_checkpoint, load_image
from diffpillars.datasets.kitti import Calibration
from diffpillars.datasets.kitti.labels import read_objects
from diffpillars.models.detectors.caddn.anchors import Anchors
from diffpillars.models.detectors.monoflex.border import ring
from diffpillars.models.detectors.monoflex.release import KEYPOINTS, SIDES
from diffpillars.models.detectors.roi.release import BINS, CLASSES
from dp_kernels.convert import from_kitti_camera
from tests.model.stand_ins import FOLDER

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
