"""DD3D and MonoFlex: their targets, decoding and losses, on a perfect network's outputs."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close
from torchvision import ops

import dp_kernels
from diffpillars import Camera, InputError, Instances, Kitti, Sample, build_model, preset
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.models.detectors.dd3d import assignment, network
from diffpillars.models.detectors.dd3d.losses import loss_terms as dd3d_losses
from diffpillars.models.detectors.monoflex import border, coding, heads, targets
from diffpillars.models.detectors.monoflex.losses import loss_terms as monoflex_losses
from diffpillars.nn.losses import giou_loss
from diffpillars.structures import boxes_2d
from diffpillars.transforms.augment import cropped, flipped, randomly_cropped
from dp_kernels.convert import to_corners

CHANGES = "none", "flip", "flip and crop", "cut"
CAMERA = Camera.look_at((0, 0, 0), (1, 0, 0), focal=240, width=416, height=128)


def hollow(name, **changes):
    """The preset's model without weights."""
    with torch.device("meta"):
        return build_model(replace(preset(name).model, **changes))


def cut(view, side):
    """The image, shifted until the centre of its widest object is just beyond this side."""
    widest = boxes_2d.center_and_size(view.instances.boxes_2d)[1][:, 0].argmax()
    u, v, _ = map(int, view.camera.project(view.scene.boxes[widest, :3]))
    left, top = [(u + 3, 0), (0, v + 3), (u - 1203, 0), (0, v - 373)][side % 4]
    return cropped(view, left, top, 1200, 370)


def real_frames(kitti, change):
    data, rng = Kitti(kitti, "sample"), np.random.default_rng(0)
    views = (data.read(i) for i in range(len(data)))
    views = (flipped(v) if "flip" in change else v for v in views)
    views = (cut(v, i) if change == "cut" else v for i, v in enumerate(views))
    return [randomly_cropped(v, rng) if "crop" in change else v for v in views]


def cars(*boxes):
    found = Instances(torch.tensor(boxes).view(-1, 7), torch.zeros(len(boxes), dtype=torch.int64))
    return Sample(torch.zeros(3, 128, 416), CAMERA, found, ("Car",))


def standing_depth(camera, pixel, height):
    """Where the ray through the pixel is at half this height."""
    ray = np.linalg.solve(camera.projection()[:, :3], [*pixel, 1])
    return (height / 2 - camera.position[2]) / ray[2]


def perfect_dd3d(model, sample):
    """The batch, and the outputs that the paper's formulas ask for, worked out box by box."""
    config, batch = model.config, model.collate([sample])
    camera, positives = sample.camera.resized(*config.image_size), assignment.assign(batch, config)
    points = torch.cat(assignment.pyramid_locations(batch.images, config))
    logits, sides = torch.full((len(points), 3), -30.0), torch.ones(len(points), 4)
    centerness, codes = torch.zeros(len(points)), torch.ones(len(points), 3, 11)
    slots = positives.indices, positives.matched_idxs, positives.sides
    for at, k, distances in zip(*(x[positives.exists] for x in slots), strict=True):
        box, label = batch.instances.boxes[0, k].double(), batch.instances.labels[0, k]
        *pixel, depth = camera.project(box[:3]).tolist()
        z = (ray := box[:3].numpy() - camera.position) / np.linalg.norm(ray)
        y = (down := camera.rotation[1] - (z @ camera.rotation[1]) * z) / np.linalg.norm(down)
        frame = Rotation.from_matrix(np.stack([z, -np.cross(y, z), -y], axis=1))
        turn = frame.inv() * Rotation.from_euler("z", float(box[6]))
        if config.ground is not None:
            depth -= standing_depth(camera, pixel, config.sizes[label][2])
        depth *= 500 * math.hypot(*(1 / f for f in camera.focal))
        size = (box[3:6] / torch.tensor(config.sizes[label]) - 1).atanh()
        offset = np.subtract(pixel, points[at].tolist())
        codes[at, label] = torch.tensor([*np.roll(turn.as_quat(), 1), *offset, depth, *size, 30])
        logits[at, label], sides[at], centerness[at] = 30, distances, 30
    return batch, network.HeadOutputs(*(x[None] for x in (logits, sides, centerness, codes)))


def dd3d_finds(model, sample):
    batch, out = perfect_dd3d(model, sample)
    counts = [len(x) for x in assignment.pyramid_locations(batch.images, model.config)]
    levels = zip(*(x.split(counts, dim=1) for x in out), strict=True)
    model._levels = lambda *_: [network.HeadOutputs(*level) for level in levels]
    found = model.predict(batch.images, batch.projections)
    terms = dd3d_losses(out, batch, model.config)
    assert all(abs(x) < 1e-3 for name, x in terms.items() if name != "centerness"), terms
    return found.boxes[found.labels >= 0]


def perfect_monoflex(model, sample):
    """The batch, its targets, and the outputs at their cells."""
    config, batch = model.config, model.collate([sample])
    true, boxes = targets.encode(batch, config), batch.instances.boxes[0].double()
    symmetry, usual = (config.per_class(name, true.labels[0]) for name in ("symmetry", "sizes"))
    boxes[symmetry == 0, 6] = 0
    corners = to_corners(boxes)
    points = torch.cat([corners, corners.unflatten(1, (2, 4)).mean(dim=2)], dim=1)
    seen = torch.nn.functional.pad(points, (0, 1), value=1) @ batch.projections[0].T
    keypoints = seen[..., :2] / seen[..., 2:] / 4 - true.cells[0, :, None]
    x, y, _ = (boxes[:, :3] - torch.tensor(sample.camera.position) * (not config.release_coding)).T
    alpha = ((-boxes[:, 6] - math.pi / 2) - torch.atan2(-y, x)) * symmetry  # as KITTI defines it
    residuals = alpha[:, None] - torch.arange(4) * math.pi / 2
    logits = torch.stack([0 * residuals, 30 * (residuals.cos() - 0.5).sign()], dim=-1)
    pairs = torch.stack([residuals.sin(), residuals.cos()], dim=-1)
    depth = (true.depth / coding.zooms(batch.projections, config))[0].clamp(min=1e-3).log()
    if config.ground is not None:
        pixels = (4 * (true.cells + true.offset))[0].tolist()
        starts = [standing_depth(sample.camera, pixel, config.sizes[0][2]) for pixel in pixels]
        depth = 10 * (true.depth[0] / torch.tensor(starts)).log()
    out = heads.HeadOutputs(
        true.sides[0],
        true.offset[0],
        keypoints.flatten(1),
        torch.zeros(len(boxes), 3),
        (boxes[:, 3:6] / usual).log(),
        torch.cat([logits, pairs], dim=1).flatten(1),
        -depth[:, None],
        torch.zeros(len(boxes), 1),
    )
    return batch, true, heads.HeadOutputs(*(x[None].float() for x in out))


def monoflex_finds(model, sample):
    """All four depths count alike, so each must be right. Only the peaks say where to read."""
    batch, true, out = perfect_monoflex(model, sample)
    heatmap = true.heatmap((1, *(n // 4 for n in batch.images.shape[2:]), 3)).logit(1e-6)

    def read(features, ring, cells):
        is_there = (cells[0, :, None] == true.cells[0]).all(dim=-1) & true.exists[0]
        return heads.HeadOutputs(*(x[:, is_there.byte().argmax(dim=1)] for x in out))

    model._maps, model.heads.forward = lambda *_: (None, None, heatmap), read
    given = sample.resized(model.input_transform.size(sample.camera))
    found = model.predict(given.image[None], given.camera.projection()[None])
    terms = monoflex_losses(heatmap, out, true, batch, model.config)
    assert all(abs(x) < 2e-3 for name, x in terms.items() if name != "heatmap"), terms
    return found.boxes[found.labels >= 0]


FINDS = {"dd3d": dd3d_finds, "monoflex": monoflex_finds}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", FINDS)
def test_targets_of_real_labels_give_back_the_boxes(name, change, kitti):
    model, checked, outside = hollow(f"kitti-{name}", max_objects=50), 0, 0
    for view in real_frames(kitti, change):
        got, want, camera = FINDS[name](model, view), view.scene.boxes, view.camera
        gaps = (got[:, None] - want).abs()
        gaps[..., 6] = (gaps[..., 6] / 2).sin().abs()
        is_same = gaps.amax(dim=2) < 5e-3
        window = torch.tensor([0, 0, camera.width - 1, camera.height - 1])
        shown = boxes_2d.center_and_size(boxes_2d.clipped(view.instances.boxes_2d, window))[1]
        is_due = shown.amin(dim=1) > 21
        assert is_same.any(dim=1).all() and (is_same.sum(dim=0)[is_due] == 1).all()
        is_outside = (boxes_2d.to_sides(window, camera.project(want[:, :3])[:, :2]) < 0).any(dim=1)
        checked, outside = checked + is_due.sum(), outside + (is_due & is_outside).sum()
    assert checked >= 10 and outside >= {"cut": 4, "flip and crop": 0}.get(change, 1)


@pytest.mark.parametrize("ground", [0.0, None])
@pytest.mark.parametrize("name", FINDS)
def test_targets_hold_for_a_tilted_camera_and_symmetric_shapes(name, ground):
    model = hollow(f"clevr-{name}", ground=ground)
    model.config = replace(model.config, **{"ensemble": "soft"} if name == "monoflex" else {})
    source = SyntheticClevr(4, size=(192, 128), samples=1)
    for view in (flipped(source[i]) if i % 2 else source[i] for i in range(4)):
        want = view.scene.boxes
        want[[label != "cube" for label in view.scene.labels], 6] = 0
        iou = dp_kernels.box_iou_3d(FINDS[name](model, view), want)
        assert len(iou) == len(want) and iou.amax(dim=0).min() > 0.999


def test_a_cube_has_four_true_poses_and_a_car_has_one():
    def rotation_loss(symmetry, turn):
        model, box = hollow("overfit-dd3d", symmetry=(symmetry, 1, 1)), (12, 1, 0, 2, 2, 2)
        _, out = perfect_dd3d(model, cars((*box, 0.3)))
        batch = model.collate([cars((*box, 0.3 + turn))])
        return float(dd3d_losses(out, batch, model.config)["rotation"])

    assert rotation_loss(4, math.pi / 2) < 1e-6 and rotation_loss(0, 0.4) < 1e-6
    assert rotation_loss(1, math.pi / 2) > 1 and rotation_loss(4, 0.4) > 0.1


@pytest.mark.parametrize(
    ("group", "channel"), [("rotation", 3), ("depth", 6), ("size", 8), ("center", 4)]
)
def test_each_corner_term_of_dd3d_sees_its_own_group_alone(group, channel):
    model = hollow("overfit-dd3d")
    batch, out = perfect_dd3d(model, cars((12, 1, -1, 4, 1.6, 1.5, 0.3)))
    out.codes[..., channel] += 2
    terms = dd3d_losses(out, batch, model.config)
    wrong = [name for name in ("rotation", "depth", "size", "center") if terms[name] > 5e-3]
    assert group in wrong and {*wrong} <= {group, *["rotation"] * (group == "center")}
    if group == "depth":  # 2 units are 0.68 m, which move each corner by that along the ray
        shift = 2 / (500 * math.hypot(1 / 240, 1 / 240)) * torch.tensor([1, 1 / 12, 1 / 12])
        want = 2 * (shift - 0.025).mean(), 30 * (1 - (-shift.mean()).exp())
        assert_close((terms["depth"], terms["confidence"]), want, rtol=1e-3, atol=0)


def test_dd3d_assigns_locations_by_the_papers_rule(kitti):
    model = hollow("kitti-dd3d")
    batch = model.collate([Kitti(kitti, "sample").read(8)])
    boxes, cuts, want, first = batch.instances.boxes_2d[0].tolist(), (0, 64, 128, 256, 512), {}, 0
    for stride, low, high in zip(model.config.strides, cuts, (*cuts[1:], math.inf), strict=True):
        for i, (v, u) in enumerate(np.mgrid[:384:stride, :1280:stride].reshape(2, -1).T.tolist()):
            claims = [
                ((r - left) * (b - t), k)
                for k, (left, t, r, b) in enumerate(boxes)
                if left < u < r and t < v < b
                if max(abs(u - (left + r) / 2), abs(v - (t + b) / 2)) < 1.5 * stride
                if low <= max(u - left, v - t, r - u, b - v) <= high
            ]
            want |= {first + i: min(claims)[1]} if claims else {}
        first += i + 1
    got = assignment.assign(batch, model.config)
    assert dict(zip(*(x[got.exists].tolist() for x in got[:2]), strict=True)) == want
    assert len(want) > 30


def test_giou_is_torchvisions():
    a, b = torch.rand(2, 50, 4) * 9
    boxes = (boxes_2d.from_sides(x, torch.zeros(2)) for x in (a, b))
    assert_close(giou_loss(a, b), ops.generalized_box_iou_loss(*boxes))


def test_a_truncated_object_peaks_on_the_border_and_spreads_along_it():
    model, box = (
        hollow("overfit-monoflex", image_size=(416, 128)),
        (8, 1, -0.4, 4, 1.6, 1.5, math.pi / 2),
    )
    whole = cars(box)
    u, v, _ = CAMERA.project(torch.tensor(box[:3])).tolist()
    true = targets.encode(model.collate([cropped(whole, 190, 0, 416, 128)]), model.config)
    (column, row), heatmap = true.cells[0, 0].tolist(), true.heatmap((1, 32, 104, 3))[0, ..., 0]
    assert u < 190 and true.is_outside.all() and column == 0 and heatmap[row, 0] == 1
    assert_close(4 * (true.cells + true.offset)[0, 0], torch.tensor([u - 190, v]))
    radius = int(true.sides[0, 0, 1::2].min() / 2)
    assert (heatmap[:, 0] > 0).sum() == 2 * radius + 1 >= 5 and not heatmap[:, 1:].any()
    sliver = model.collate([cropped(whole, 238, 0, 416, 128)])
    assert 0 < sliver.instances.boxes_2d[0, 0, 2] < 6 and not model.has_targets(sliver).any()


def test_the_ring_goes_once_round_each_images_own_border():
    ring = border.ring(torch.tensor([[3.0, 4, 14, 13], [0, 0, 19, 15]]), 4, 5)
    inner, outer = (ring.indices[b, ring.is_first_lap[b]].tolist() for b in range(2))
    assert inner == [6, 11, 16, 17, 18, 13, 8, 7] and ring.indices[0, 8] == 6
    assert outer == [0, 5, 10, 15, 16, 17, 18, 19, 14, 9, 4, 3, 2, 1]


def test_monoflex_trains_on_the_input_that_it_detects_on(painted):
    model, sample = hollow("kitti-monoflex"), Kitti(painted, "train").read(0)
    views = [sample.resized(size) for size in ((370, 1225), (96, 192), (900, 1000))]
    batch = model.collate(views)
    for b, view in enumerate(v.resized(model.input_transform.size(v.camera)) for v in views):
        images, projections = view.image[None], view.camera.projection()[None]
        framed = model.input_transform.frame(images, projections)
        got = framed.images, framed.projections, framed.extras["windows"]
        want = batch.images, batch.projections, batch.extras["windows"]
        assert_close(got, tuple(x[b, None] for x in want))
    assert (
        batch.extras["windows"][0].tolist() == [27, 7, 1251, 376]
        and batch.extras["windows"][2, 3] == 383
    )


def test_the_ensembles_of_depths():
    depths = coding.Depths(torch.tensor([[10.0, 20, 30, 40]]), torch.tensor([[2, 1, 4, 4]]).log())
    assert_close(torch.cat(depths.fused("soft")), torch.tensor([21.25, 2]))
    assert_close(torch.cat(depths.fused("hard")), torch.tensor([20.0, 1]))


@pytest.mark.parametrize("name", FINDS)
def test_objects_without_targets_are_counted_aloud_and_do_no_harm(name, capsys):
    model = build_model(preset(f"overfit-{name}").model)
    hidden = [(x, y, -1, 4, 1.6, 1.5, 0) for x, y in ((-9, 0), (0, 0), (9, 30))]
    model.prepare([view := cars((12, 1, -1, 4, 1.6, 1.5, 0), *hidden)])
    assert "Not learned: 3 of the 4 objects" in capsys.readouterr().err
    sum(model.losses(model.collate([view]), 0).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"level_cuts": (64, 32)}, "level_cuts must be positive and rising"),
        ({"level_cuts": (64,)}, "4 stages needs 2 or more level_cuts"),
        ({"depth_means": (1, 2)}, "depth_means needs a number for each of 5 levels"),
    ],
)
def test_a_pyramid_that_cannot_be_built_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        hollow("kitti-dd3d", **changes)
