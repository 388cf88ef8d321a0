import math

import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation
from torch.profiler import ProfilerActivity

from dp_kernels import (
    convert,
    points_in_boxes,
    points_in_oriented_boxes,
    points_to_boxes,
    points_to_oriented_boxes,
    reference,
)
from tests.kernels.helpers import footprint, random_boxes, require_memory


def assert_is_reference(points, boxes, device="cpu"):
    exact = points.double(), boxes.double()
    given = points.to(device), boxes.to(device)
    assert torch.equal(points_in_boxes(*given).cpu(), reference.points_in_boxes(*exact))
    assert torch.equal(points_to_boxes(*given).cpu(), reference.points_to_boxes(*exact))


def test_against_shapely(target):
    points, boxes = torch.randn(600, 3) * 2, random_boxes(150, spread=2).float()
    x, y, z = points.double().T
    columns = [
        torch.from_numpy(shapely.intersects_xy(footprint(*box), x.numpy(), y.numpy()))
        & ((z - box[2]).abs() <= box[5] / 2)
        for box in boxes.tolist()
    ]
    want = torch.stack(columns, dim=1)
    lowest = [row.index(True) if True in row else -1 for row in want.tolist()]
    assert torch.equal(points_in_boxes(points.to(target), boxes.to(target)).cpu(), want)
    assert points_to_boxes(points.to(target), boxes.to(target)).tolist() == lowest
    assert min(lowest) == -1 and max(lowest) > 128 and want.sum(dim=1).max() > 2


@pytest.mark.parametrize(
    ("points", "boxes"),
    [
        ((2, 300), (2, 65)),
        ((3, 1, 9), (2, 4)),
        ((2, 3, 4, 9), (1, 3, 1, 5)),
        ((40, 2), (40, 1)),
        ((0,), (3,)),
        ((5,), (0,)),
        ((0, 5), (0, 2)),
        ((0, 5), (2,)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_shapes_and_dtypes(points, boxes, dtype, target):
    assert_is_reference(torch.randn(*points, 3, dtype=dtype), random_boxes(*boxes), target)


@pytest.mark.parametrize("boxes", [(2000, 1), (100,)], ids=["a box for each", "shared boxes"])
def test_many_small_samples_take_memory_in_proportion_to_their_size(boxes):
    given = torch.randn(2000, 4, 3), random_boxes(*boxes).float()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profile:
        points_to_boxes(*given)
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 0 < largest < 5 * sum(t.nbytes for t in given)


def test_a_face_counts_as_inside_and_the_next_number_does_not(target):
    box = torch.tensor([[1024.5, -3, 0.25, 1, 4, 0.5, 0]])
    on = box[:, :3] + torch.cartesian_prod(*[torch.tensor([-0.5, 0, 0.5])] * 3) * box[:, 3:6]
    beyond = on.nextafter(2 * on - box[:, :3] + (on - box[:, :3]).sign())
    beyond[:, 2] = beyond[:, 2].where(
        on[:, 2] != 0, -1e-9
    )  # the next after 0 is lost in the offset
    assert points_in_boxes(on.to(target), box.to(target)).all()
    assert points_in_boxes(beyond.to(target), box.to(target)).nonzero().tolist() == [[13, 0]]


ODD = [math.nan, math.inf, -math.inf, 0, -1, 1e-300, 1e-40, 1e30, 1e300, -1e308, 1e308]


@pytest.mark.parametrize("value", ODD)
def test_odd_values_affect_only_their_own_point_or_box(value, target):
    points, boxes = torch.randn(200, 3).double(), random_boxes(20)
    points[:3].fill_diagonal_(value), boxes[:7].fill_diagonal_(value)
    points[3], boxes[7] = 0, 0  # padding
    assert_is_reference(points, boxes, target)


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(1, 140),
    unit=st.floats(1e-20, 1e20),
    offset=st.sampled_from([0, 1e7]),
    spread=st.floats(0.01, 1000),
)
def test_the_index_hides_no_box_from_a_point_near_its_corner(seed, count, unit, offset, spread):
    torch.manual_seed(seed)
    boxes = random_boxes(count, spread=spread)
    boxes[:, :2] += offset
    corner, (c, s) = (
        boxes[:, 3:6] / 2 * torch.randn(count, 3).sign() * (1 - 1e-6),
        (boxes[:, 6].cos(), boxes[:, 6].sin()),
    )
    x, y, z = corner.T
    points = boxes[:, :3] + torch.stack([c * x - s * y, s * x + c * y, z], dim=1)
    boxes[:, :6] *= unit
    assert points_in_boxes(points * unit, boxes).diagonal().all()
    assert_is_reference(points * unit, boxes)


def tilted_boxes(*shape, spread=1.0):
    return torch.cat([random_boxes(*shape, spread=spread)[..., :6], torch.randn(*shape, 4)], dim=-1)


def corners_of(boxes):
    """``[N, 8, 3]``, by SciPy's rotations, whose quaternions end with w."""
    rotations = torch.from_numpy(Rotation.from_quat(boxes[:, [7, 8, 9, 6]].numpy()).as_matrix())
    signs = torch.cartesian_prod(*[torch.tensor([-0.5, 0.5])] * 3)
    return boxes[:, None, :3] + (signs * boxes[:, None, 3:6]) @ rotations.mT


def assert_is_oriented_reference(points, boxes, device):
    exact = points.double(), boxes.double()
    for op in points_in_oriented_boxes, points_to_oriented_boxes:
        got = op(points.to(device), boxes.to(device)).cpu()
        assert torch.equal(got, getattr(reference, op.__name__)(*exact))


def test_oriented_boxes_against_the_hulls_of_their_corners(target):
    points, boxes = torch.randn(600, 3).double() * 2, tilted_boxes(150, spread=2)
    planes = [torch.from_numpy(ConvexHull(x.numpy()).equations) for x in corners_of(boxes)]
    want = torch.stack([(points @ x[:, :3].T + x[:, 3] <= 0).all(1) for x in planes], dim=1)
    lowest = [row.index(True) if True in row else -1 for row in want.tolist()]
    given = points.to(target), boxes.to(target)
    assert torch.equal(points_in_oriented_boxes(*given).cpu(), want)
    assert points_to_oriented_boxes(*given).tolist() == lowest
    assert min(lowest) == -1 and max(lowest) > 128 and want.sum(dim=1).max() > 2


def test_an_oriented_box_that_is_upright_holds_the_same_points(target):
    points, boxes = torch.randn(500, 3).to(target), random_boxes(70).to(target)
    boxes[0] = torch.tensor([0, 0, 0, 1, 2, 3, 0])
    points[0] = torch.tensor([0.5, -1, 1.5])  # a corner
    got = points_in_oriented_boxes(points, convert.to_oriented(boxes))
    assert torch.equal(got, points_in_boxes(points, boxes)) and got[0, 0]


@pytest.mark.parametrize(
    ("points", "boxes"), [((2, 300), (2, 65)), ((3, 1, 9), (2, 4)), ((0,), (3,)), ((5,), (0,))]
)
def test_oriented_shapes(points, boxes, target):
    assert_is_oriented_reference(torch.randn(*points, 3), tilted_boxes(*boxes).float(), target)


@pytest.mark.parametrize("value", ODD)
def test_odd_values_affect_only_their_own_point_or_oriented_box(value, target):
    points, boxes = torch.randn(200, 3).double(), tilted_boxes(20)
    points[:3].fill_diagonal_(value)
    boxes[:10].fill_diagonal_(value)
    boxes[10, 6:] = value
    boxes[11] = 0  # padding
    assert_is_oriented_reference(points, boxes, target)


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(1, 140),
    unit=st.floats(1e-20, 1e20),
    spread=st.floats(0.01, 1000),
)
def test_an_oriented_box_ends_at_its_corners(seed, count, unit, spread):
    torch.manual_seed(seed)
    boxes = tilted_boxes(count, spread=spread)
    boxes[:, :6] *= unit
    offsets = corners_of(boxes).transpose(0, 1) - boxes[:, :3]
    within, beyond = (
        points_in_oriented_boxes(boxes[:, :3] + offsets * scale, boxes).diagonal(dim1=1, dim2=2)
        for scale in (1 - 1e-9, 1 + 1e-9)
    )
    assert within.all() and not beyond.any()


def test_each_op_refuses_the_other_kind_of_box():
    with pytest.raises(ValueError, match=r"boxes must have shape \[..., N, 7\]"):
        points_in_boxes(torch.ones(4, 3), tilted_boxes(2))
    with pytest.raises(ValueError, match=r"boxes must have shape \[..., N, 10\]"):
        points_to_oriented_boxes(torch.ones(4, 3), random_boxes(2))


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
def test_more_than_two_to_the_31_pairs(device):
    require_memory(device, 8)
    points, boxes = torch.full((2**20 + 1, 3), 99.0), random_boxes(2048)
    points[-1] = 0
    got = points_in_boxes(points.to(device), boxes.to(device))
    assert (
        torch.equal(got[-2:].cpu(), reference.points_in_boxes(points[-2:], boxes)) and got[-1].any()
    )
