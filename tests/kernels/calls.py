"""One small valid call of every public op."""

import torch

from dp_kernels import Ground, Lamps, Materials, Shapes
from tests.kernels.helpers import BINS, GRID, projections, random_boxes


def example_calls(device="cpu"):
    """Keyword arguments by op name. The differentiable tensors require gradients."""

    def leaf(*shape):
        return torch.rand(*shape, device=device, requires_grad=True)

    def constant(*shape):
        return torch.rand(*shape, device=device)

    def boxes(count):
        return random_boxes(2, count).float().to(device)

    projection = projections((5, 8)).float().to(device)
    frustum = {"features": leaf(2, 4, 5, 8), "depth": leaf(2, 6, 5, 8), "projection": projection}
    frustum |= {"grid": GRID, "bins": BINS}
    pair = {"a": boxes(5).requires_grad_(), "b": boxes(40).requires_grad_()}
    twins = pair | {"b": boxes(5).requires_grad_()}
    batched = {"scores": constant(2, 300), "labels": (constant(2, 300) * 2).long()}
    single = {name: value[0] for name, value in batched.items()}
    batched["max_keep"] = 99
    norm = {"x": leaf(2, 6, 5, 7), "groups": 2, "weight": leaf(6), "bias": leaf(6)}
    view = {"projection": projection, "size": (5, 8)}
    stage = view | {
        "shapes": Shapes(boxes(3), constant(2, 3) > 0.5, constant(2, 3) / 4),
        "lamps": Lamps(constant(2, 2, 3) + 4, constant(2, 2) + 1, constant(2, 2, 3) * 99),
        "ground": Ground(0.8),
    }
    finish = constant(2, 3, 2) + 0.01, constant(2, 3), constant(2, 3) + 0.5
    return {
        "frustum_to_voxel": frustum,
        "bev_collapse": {"voxels": leaf(2, 4, 3, 7, 11), "weight": leaf(5, 12)},
        "frustum_to_bev": frustum | {"weight": leaf(5, 12)},
        "attention": {"q": leaf(2, 3, 5, 16), "k": leaf(2, 3, 9, 16), "v": leaf(2, 3, 9, 16)}
        | {"key_lengths": torch.tensor([9, 4], device=device)},
        "window_attention": {"qkv": leaf(2, 96, 5, 7), "heads": 2, "window": 4},
        "group_norm_silu": norm | {"scale": leaf(2, 6), "shift": leaf(2, 6)},
        "group_norm": norm,
        "rasterize_pillars": view
        | {"boxes": boxes(5), "features": leaf(2, 5, 35), "background": leaf(2, 35)},
        "rasterize_meshes": view
        | {"vertices": constant(2, 9, 3) * 8 - 4, "faces": (constant(12, 3) * 9).long()},
        "box_iou_bev": pair,
        "box_iou_3d": pair,
        "box_giou_3d": twins,
        "box_diou_3d": twins,
        "nms_bev": single | {"boxes": boxes(300)[0], "iou_threshold": 0.1},
        "nms_3d": single | {"boxes": boxes(300)[0], "iou_threshold": 0.1},
        "nms_center": single | {"centers": constant(300, 2), "window": (0.2, 0.15)},
        "batched_nms_bev": batched | {"boxes": boxes(300), "iou_threshold": 0.1},
        "batched_nms_3d": batched | {"boxes": boxes(300), "iou_threshold": 0.1},
        "batched_nms_center": batched | {"centers": constant(2, 300, 2), "window": (0.2, 0.15)},
        "trace_scenes": stage
        | {
            "materials": Materials(*constant(3, 2, 3, 3) / 3, *finish),
            "seeds": torch.arange(2, device=device),
        },
        "trace_surfaces": stage,
    }


class RecordedOps(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the registered ops that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "dp_kernels":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def first(result):
    return first(result[0]) if isinstance(result, tuple) else result


def registered_calls(function, arguments):
    """The registered ops behind a public call, forward and backward."""
    with RecordedOps() as record:
        out = first(function(**arguments))
        if out.requires_grad:
            out.backward(torch.rand_like(out))
    return record.calls
