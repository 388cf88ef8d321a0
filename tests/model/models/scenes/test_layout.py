import math

import pytest
import torch
from torch.testing import assert_close

from diffpillars.models.scenes.diffusion_pillars.layout import Layout, LayoutConfig
from diffpillars.models.scenes.diffusion_pillars.losses import LossConfig, detection_losses
from dp_kernels import VoxelGrid, box_iou_3d

GRID = VoxelGrid((-4, -5, 0), (4, 5, 1.6), (32, 40, 4))
BOXES = torch.tensor(
    [
        [
            [-2.1, 1.3, 0.7, 1.4, 1.4, 1.4, 2.6],
            [0.4, -3.9, 0.35, 0.7, 0.7, 0.7, 0],
            [1.3, -3.6, 0.5, 0.6, 0.9, 1.0, 0],
            [0, 0, 0, 0, 0, 0, 0],
        ]
    ]
)
LABELS = torch.tensor([[0, 1, 2, -1]])


@pytest.mark.parametrize("heading", ["symmetric", "sine"])
def test_decoding_gives_back_the_encoded_boxes(heading, device):
    layout = Layout(LayoutConfig(heading=heading), GRID)
    boxes, labels, _ = (
        t[0].cpu() for t in layout.decode(layout.encode(BOXES.to(device), LABELS.to(device)))
    )
    order = labels[:3].argsort()
    assert labels[order].tolist() == [0, 1, 2] and (labels[3:] == -1).all()
    assert_close(
        box_iou_3d(boxes[order], BOXES[0, :3], aligned=True), torch.ones(3), rtol=0, atol=2e-3
    )


@pytest.mark.parametrize("heading", ["symmetric", "sine"])
@pytest.mark.parametrize("yaw", [-2.9, -1.0, 0.4, 2.0])
def test_a_class_without_symmetry_keeps_its_whole_heading(heading, yaw):
    layout = Layout(LayoutConfig(("car",), (1,), heading), GRID)
    car = torch.tensor([[[0.3, 0.2, 0.5, 2, 1, 1, yaw]]])
    assert_close(
        layout.decode(layout.encode(car, LABELS[:, :1])).boxes[:, :1], car, rtol=0, atol=2e-3
    )


def test_a_cube_turned_a_quarter_has_the_same_target():
    layout, turned = Layout(LayoutConfig(), GRID), BOXES + torch.eye(7)[6] * math.pi / 2
    assert_close(layout.encode(turned, LABELS), layout.encode(BOXES, LABELS))


def test_an_empty_scene_is_an_empty_map():
    layout = Layout(LayoutConfig(), GRID)
    empty = layout.encode(BOXES[:, :0], LABELS[:, :0])
    assert empty.shape == (1, 11, 40, 32) and not empty.any()
    assert (layout.decode(empty).labels == -1).all()


def test_pooling_reads_each_footprint_and_the_rest():
    layout, positions = Layout(LayoutConfig(), GRID), GRID.centers()[:1, ..., :2].movedim(3, 1)
    assert_close(layout.pool(positions, BOXES)[0][0, :3], BOXES[0, :3, :2], rtol=0, atol=0.02)
    valid_mask = layout.encode(BOXES[:, :1], LABELS[:, :1])[:, :1]
    assert layout.pool(valid_mask, BOXES)[1].item() == 0


def test_detection_losses_by_hand():
    true, predicted = torch.zeros(2, 1, 9, 1, 2)
    true[0, 0, 0, 0] = true[0, 8, 0, 0] = 1
    predicted[0, [0, 8]] = 0.5  # even odds, in both cells
    predicted[0, 1], predicted[0, 2] = 1, 0.1
    losses = detection_losses(predicted, true, direction_bit=True)
    assert losses["box"] == pytest.approx(1 - 1 / 18 + 4.5 * 0.1**2)
    assert losses["focal"] == pytest.approx((0.25 + 0.75) * 0.5**2 * math.log(2))
    assert losses["direction"] == pytest.approx(math.log(2))


def test_the_image_weight_ramps_as_in_the_paper():
    def at(step):
        return LossConfig(image=0.1, ramp=0.3).weights(step / 100_000)["image"]

    assert at(0) == at(999) == pytest.approx(0.1 / 1.3**30)
    assert [at(s) / at(s - 1) for s in range(1000, 30_001, 1000)] == pytest.approx([1.3] * 30)
    assert at(30_000) == at(99_999) == 0.1
