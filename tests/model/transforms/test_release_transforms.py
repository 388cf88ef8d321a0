"""The releases' transforms, against Pillow and against the cameras' geometry."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import dp_kernels
from diffpillars import Camera, Kitti, build_model, preset
from diffpillars.models.detectors.caddn import lidar
from diffpillars.structures.geometry import project_boxes
from diffpillars.transforms import Letterbox
from diffpillars.transforms.augment import flipped, randomly_cropped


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
