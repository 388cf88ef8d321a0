"""GUPNet's depth bias can cancel the error of a 2D height only if it sees the gap to the ground."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from diffpillars import Camera, SyntheticClevr, build_model, preset, train
from diffpillars.models.detectors.roi import coding, rois
from diffpillars.models.detectors.roi.depth import Estimate, ProjectedDepth
from diffpillars.structures import collate, geometry

CONFIG = replace(preset("clevr-gupnet").model, max_objects=4, min_score=0, task_periods=0)


@pytest.fixture(scope="module")
def batch():
    scenes = SyntheticClevr(16, size=CONFIG.image_size, samples=1)
    return collate([scenes[i] for i in range(16)], CONFIG.classes, lambda camera: camera.size)


@pytest.mark.parametrize(("name", "ground"), [("gupnet", 0.0), ("deviant", -0.4)])
def test_a_bias_equal_to_the_gap_stands_each_box_on_the_ground(name, ground, batch):
    config = replace(preset(f"clevr-{name}").model, max_objects=4, min_score=0, ground=ground)
    model = build_model(config).eval().requires_grad_(False)
    conv, last = model.depth.pool[0], model.depth.bias
    for parameter in model.depth.parameters():
        parameter.zero_()
    conv.weight[0, -4, 1, 1], last.weight[0, 0] = 1, -1 / rois.LOG_GAP_GAIN
    for cells in (9, 12):  # the 2D height, which then has no effect
        model.size_2d[-1].bias.fill_(cells)
        boxes = model.predict(batch.images[:2], batch.projections[:2]).boxes
        bottoms = boxes[..., 2] - boxes[..., 5] / 2
        assert_close(bottoms, torch.full((2, 4), ground), rtol=0, atol=1e-3)


def test_the_bias_learns_to_cancel_noise_in_the_2d_height(batch):
    """An IoU of 0.7 allows a small object about 8 cm along its ray."""
    config = replace(CONFIG, head_width=16)
    slots, true = coding.encode(batch, config)
    sizes = true.size_2d * (1 + 0.05 * torch.randn_like(true.size_2d))
    boxes_2d, projections = coding.decode_2d(slots, true.offset_2d, sizes), batch.projections
    blank = torch.zeros(len(sizes), 1, 32, 48)
    crops = rois.roi_features(blank, slots, boxes_2d, projections, config)
    focal = geometry.intrinsics(projections)[0][..., 1]
    plain = rois.Rois(crops, slots, 4 * sizes[..., 1], focal, focal, blank)
    height = Estimate(1.05 + true.size_3d[..., 2], torch.zeros_like(true.depth))

    def error(regions):
        head = ProjectedDepth(crops.shape[1], config)
        optimizer = torch.optim.Adam(head.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150)
        for _ in range(150):
            loss = (head(regions, height).center.mean - true.depth)[slots.exists].abs().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()
        return loss.item()

    with_gap = rois.with_ground_gap(plain, true.offset_3d, height.mean, projections, config)
    assert error(with_gap) < 0.04 and error(plain) > 0.16


@pytest.mark.parametrize("has_gap", [True, False])
def test_the_depth_loss_bends_the_2d_height_only_without_the_gap(has_gap, batch):
    model = build_model(replace(CONFIG, ground_gap=has_gap))
    torch.nn.init.constant_(model.size_2d[-1].bias, 8)
    model.losses(batch._replace(images=batch.images[..., :64, :96]), 1)["depth"].backward()
    height, log_variance = model.size_3d[-1].bias.grad[2:]
    assert (model.size_2d[-1].bias.grad.any(), height != 0) == (not has_gap, not has_gap)
    assert log_variance != 0


def test_empty_slots_repeat_the_gaps_of_objects(batch):
    """BatchNorm must see objects alone."""
    model, seen = build_model(replace(CONFIG, head_norm=True)), []
    torch.nn.init.constant_(model.size_2d[-1].bias, 8)
    model.depth.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.losses(batch, 1)
    gaps, exists = seen[0].features[:, -4, 0, 0], seen[0].slots.exists.flatten()
    assert not exists.all() and torch.isin(gaps[~exists], gaps[exists]).all()


@pytest.mark.parametrize("eye", [(0, -9, -1), (0, -9, 0), (0, -9, 0.5)])
def test_depths_are_finite_where_no_ray_meets_the_ground(eye):
    camera = Camera.look_at(eye, focal=100, width=96, height=64)
    model, seen = build_model(CONFIG).eval(), []
    model.depth.register_forward_hook(lambda *call: seen.append(call[-1].center))
    model.predict(torch.rand(1, 3, 64, 96), camera.projection()[None])
    assert torch.stack(seen[0]).isfinite().all()


def test_weights_trained_without_the_gap_go_on_without_it(tmp_path):
    recipe = preset("clevr-gupnet").override({"model.image_size": [96, 64]})
    options = {"imagenet": False, "batch_size": 1, "steps": 1, "device": "cpu"}
    train(recipe.override({"model.ground_gap": False}), out=tmp_path, **options)
    assert recipe.model.ground_gap
    assert not train(recipe, out=tmp_path, resume=True, **options).config.ground_gap
    assert CONFIG.continuing(preset("clevr-did-m3d").model).ground_gap
