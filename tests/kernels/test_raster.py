import pytest
import torch
from torch.testing import assert_close

import dp_kernels
from dp_kernels import reference
from dp_kernels._core.examples import look_at_cameras
from tests.kernels.helpers import assert_matches_reference, random_boxes

SIZE = (23, 31)
ALONG_Z = torch.tensor([[[10.0, 0, 5, 0], [0, 10, 5, 0], [0, 0, 1, 0]]])  # 11 x 11 pixels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("count", "channels"), [(6, 35), (1, 1), (0, 3), (50, 2)])
def test_values_and_gradients(count, channels, dtype, device):
    if dtype == torch.bfloat16 and count == 50:
        pytest.skip("the reference's geometry is float32 here, and may differ at an edge")
    boxes, projection = random_boxes(2, count, spread=1.5), look_at_cameras(SIZE)

    def call(ops, features, background):
        where = features.device
        return ops.rasterize_pillars(
            boxes.to(where), features, background, projection.to(where), SIZE
        ).image

    inputs = [torch.randn(2, count, channels), torch.randn(2, channels)]
    assert_matches_reference(call, inputs, device, dtype)


def test_depth_and_mask(device):
    inputs = random_boxes(2, 8), torch.randn(2, 8, 3).double(), torch.randn(2, 3).double()
    inputs += (look_at_cameras(SIZE),)
    ours = dp_kernels.rasterize_pillars(*(t.to(device) for t in inputs), SIZE)
    assert len(ours.mask.unique()) > 5
    assert_close(ours, reference.rasterize_pillars(*inputs, SIZE), check_device=False)


def draw(boxes, device):
    boxes = torch.tensor([boxes], dtype=torch.float32, device=device)
    nothing = boxes[..., :0], boxes[:, 0, :0]
    raster = dp_kernels.rasterize_pillars(boxes, *nothing, ALONG_Z.to(device), (11, 11))
    return raster.mask[0].cpu(), raster.depth[0].cpu()


def test_the_nearest_box_wins_and_ties_go_to_the_first(device):
    far, near = [0, 0, 11, 7, 7, 2, 0], [0, 0, 6, 1.5, 2.5, 2, 0]
    mask, depth = draw([far, near, near], device)
    want = torch.full((11, 11), -1)
    want[2:9, 2:9], want[3:8, 4:7] = 0, 1
    assert_close(mask, want)
    assert_close(depth, torch.tensor([0.0, 10, 5])[want + 1])


@pytest.mark.parametrize(
    "box",
    [[0] * 7, [0, 0, -5, 2, 2, 2, 0], [0, 0, 5, 2, -2, 2, 0], [0, 0, 5, 2, 2, 2, float("nan")]],
    ids=["padding", "behind", "negative", "nan"],
)
def test_boxes_that_are_not_drawn(box, device):
    assert (draw([box], device)[0] == -1).all()


def test_a_camera_inside_a_box_sees_it_at_depth_zero(device):
    mask, depth = draw([[0, 0, 0, 2, 2, 2, 0.3]], device)
    assert (mask == 0).all() and (depth == 0).all()
