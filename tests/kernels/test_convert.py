import math
from itertools import permutations

import pytest
import torch
import torchvision
from packaging.version import Version
from torch.testing import assert_close

from dp_kernels import box_iou_3d, box_iou_bev, convert, corner_order
from tests.kernels.helpers import random_boxes

# R0_rect @ Tr_velo_to_cam, rounded, as on KITTI's car: the axes are within a degree of aligned.
LIDAR_TO_CAMERA = torch.tensor(
    [
        [0.0002, -0.9999, -0.0106, -0.0028],
        [0.0104, 0.0106, -0.9999, -0.0751],
        [0.9999, 0.0001, 0.0105, -0.2721],
    ]
).double()


def same_pose(a, b):
    assert_close(convert.to_corners(a), convert.to_corners(b))


def test_corners_by_hand():
    corners = convert.to_corners(torch.tensor([1, 2, 3, 4, 2, 6, math.pi / 2]))
    ring = [[0.0, 4], [0, 0], [2, 0], [2, 4]]
    assert_close(corners, torch.tensor([[*point, z] for z in (0, 6) for point in ring]))


def test_corners_go_there_and_back_with_gradients(device):
    boxes = random_boxes(2, 9).to(device)
    boxes[..., 6].clamp_(-3, 3)
    assert_close(convert.from_corners(convert.to_corners(boxes)), boxes)
    assert_close(convert.from_corners(convert.to_corners(boxes).flip(-2)), boxes)
    assert torch.autograd.gradcheck(convert.to_corners, boxes[0].requires_grad_())


def test_a_kitti_car_that_faces_away_has_no_yaw():
    label = torch.tensor([1.5, 1.6, 3.9, 2, 1.7, 30, -math.pi / 2])
    assert_close(convert.from_kitti_camera(label), torch.tensor([30, -2, -0.95, 3.9, 1.6, 1.5, 0]))


@pytest.mark.parametrize("noise", [0, 0.003])
def test_only_the_orders_that_a_cube_can_be_turned_or_mirrored_into_are_taken(noise):
    corners = convert.to_corners(torch.tensor([30, 5, 1, 4, 2, 1.5, 0.3]))
    corners = (corners + noise * torch.randn(8, 3))[torch.tensor([*permutations(range(8))])]
    for function, upright, count in (
        (convert.oriented_from_corners, False, 48),
        (convert.from_corners, True, 16),
    ):
        taken = corners[~corner_order.is_misordered(corners, upright=upright)]
        assert_close(function(taken)[:, 3:6].prod(1), torch.full((count,), 12.0), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (convert.oriented_from_corners, [2, 6, 1, 5, 3, 7, 0, 4]),
        (convert.from_corners, [2, 6, 1, 5, 3, 7, 0, 4]),
        (convert.from_corners, [4, 7, 3, 0, 5, 6, 2, 1]),
    ],
    ids=["oriented, counting", "counting", "the front face first"],
)
def test_corners_in_another_order_are_refused_or_in_a_graph_give_nan(function, order):
    corners = convert.to_corners(random_boxes(2))
    corners[1] = corners[1, order]
    with pytest.raises(ValueError, match=r"corners 0 to 3 must go round .* in another order"):
        function(corners)
    for form in torch.vmap(function), torch.compile(function, fullgraph=True, backend="eager"):
        right, wrong = form(corners)
        assert_close(right, function(corners[0]))
        assert wrong.isnan().all()


def test_inexact_corners_are_not_taken_for_misordered():
    corners = convert.to_corners(random_boxes(5000).float())
    noise = torch.randn_like(corners)
    for inexact in noise, corners + 0.3 * noise, corners.round(decimals=1), corners.bfloat16():
        assert convert.from_corners(inexact).isfinite().all()


def test_kitti_corners_are_where_the_devkit_puts_them():
    labels = random_boxes(20)[:, [3, 4, 5, 0, 1, 2, 6]] * 3
    height, width, length, x, y, z, rotation = labels[:, :, None].unbind(1)
    a, b = (
        length * torch.tensor([1, -1, -1, 1] * 2) / 2,
        width * torch.tensor([1, 1, -1, -1] * 2) / 2,
    )
    right = x + a * rotation.cos() + b * rotation.sin()
    forward = z - a * rotation.sin() + b * rotation.cos()
    down = y - height * torch.tensor([0] * 4 + [1] * 4)
    boxes = convert.from_kitti_camera(labels)
    assert_close(convert.to_corners(boxes), torch.stack([forward, -right, -down], dim=-1))
    assert (boxes[:, 6].abs() <= math.pi).all()


@pytest.mark.parametrize(
    "matrix", [None, LIDAR_TO_CAMERA, torch.cat([LIDAR_TO_CAMERA, torch.eye(4)[3:]])]
)
def test_kitti_goes_there_and_back(matrix, device):
    boxes = random_boxes(3, 5, spread=30).to(device)
    matrix = matrix if matrix is None else matrix.to(device)
    same_pose(convert.from_kitti_camera(convert.to_kitti_camera(boxes, matrix), matrix), boxes)
    with torch.autocast(device, torch.bfloat16):
        low = convert.to_kitti_camera(boxes.float(), matrix)
    assert_close(low, convert.to_kitti_camera(boxes, matrix).float())


def test_a_calibration_moves_the_bottom_centre():
    label = convert.to_kitti_camera(torch.tensor([10.0, 2, -1, 4, 2, 1.5, 0]), LIDAR_TO_CAMERA)
    want = LIDAR_TO_CAMERA.float() @ torch.tensor([10, 2, -1.75, 1])
    assert_close(label[:6], torch.tensor([1.5, 2, 4, *want]))
    assert float(label[6]) == pytest.approx(-math.pi / 2, abs=1e-3)


def test_a_turned_lidar_turns_the_heading():
    label = torch.tensor([1.5, 1.7, 4.2, 2.0, 1.6, 16.0, 0.3])
    matrix = torch.tensor([[-1, 0, 0, 0], [0, 0, -1, -0.1], [0, -1, 0, -0.3]])
    box = torch.tensor([-2.0, -16.3, -0.95, 4.2, 1.7, 1.5, math.pi - 0.3])
    assert_close(convert.from_kitti_camera(label, matrix), box)
    assert_close(convert.to_kitti_camera(box, matrix), label)


@pytest.mark.parametrize("up", [1, -1])
@pytest.mark.parametrize("turn", [0.0, 0.4, -2.0, math.pi])
def test_corners_follow_a_lidar_that_faces_any_way_or_hangs_inverted(turn, up):
    cos, sin = math.cos(turn), math.sin(turn)
    rows = [[-sin, -up * cos, 0, 0.3], [0, 0, -up, -0.1], [cos, -up * sin, 0, 2]]
    matrix, boxes = torch.tensor(rows, dtype=torch.float64), random_boxes(9)
    labels = convert.to_kitti_camera(boxes, matrix)
    right, down, forward = (convert.to_corners(boxes) @ matrix[:, :3].T + matrix[:, 3]).unbind(-1)
    want = torch.stack([forward, -right, -down], dim=-1)
    got = convert.to_corners(convert.from_kitti_camera(labels))
    assert_close(got, want if up == 1 else want.flip(-2))
    same_pose(convert.from_kitti_camera(labels, matrix), boxes)
    assert torch.autograd.gradcheck(convert.from_kitti_camera, (labels.requires_grad_(), matrix))


@pytest.mark.parametrize("function", [convert.from_kitti_camera, convert.to_kitti_camera])
def test_a_lidar_on_its_side_is_refused(function):
    with pytest.raises(ValueError, match="within 45° of the camera's vertical"):
        function(torch.ones(7), torch.eye(4))


@pytest.mark.skipif(Version(torchvision.__version__) < Version("0.29"), reason="no rotated IoU")
def test_against_torchvision():
    boxes = random_boxes(40).float()
    theirs = convert.to_torchvision(boxes)
    want = torchvision.ops.box_iou(theirs, theirs, fmt="cxcywhr")[:20, 20:]
    back = convert.from_torchvision(theirs)
    assert_close(box_iou_bev(boxes[:20], boxes[20:]), want, rtol=0, atol=1e-4)
    assert_close(box_iou_3d(back[:20], back[20:]), want, rtol=0, atol=1e-4)
    corners = torchvision.ops.box_convert(theirs, "cxcywhr", "xyxyxyxy").view(-1, 4, 2)
    assert_close(convert.to_corners(boxes)[:, [2, 3, 0, 1], :2], corners)


# From box_iou_rotated in onedl-mmcv 2.3.6.
@pytest.mark.parametrize(("clockwise", "want"), [(True, 0.2768609), (False, 0.0318313)])
def test_against_mmcv(clockwise, want):
    theirs = torch.tensor([[0, 0, 6, 2, 0.6], [1.5, 1, 5, 1, 0.3]])
    boxes = convert.from_mmcv(theirs, clockwise=clockwise)
    assert float(box_iou_bev(boxes, boxes)[0, 1]) == pytest.approx(want, abs=1e-6)
    assert_close(convert.to_mmcv(boxes, clockwise=clockwise), theirs)


@pytest.mark.parametrize(
    "name", [name for name in vars(convert) if name.startswith(("to_", "from_"))]
)
def test_nine_values_are_refused_and_no_boxes_are_not(name):
    with pytest.raises(ValueError, match=rf"convert.{name}: .* got \[4, 9\]"):
        getattr(convert, name)(torch.ones(4, 9))
    shapes = {"from_corners": (8, 3), "from_mmcv": (5,), "from_torchvision": (5,)}
    shape = (shapes | {"from_oriented": (10,)}).get(name, (7,))
    assert len(getattr(convert, name)(torch.ones(0, *shape))) == 0
