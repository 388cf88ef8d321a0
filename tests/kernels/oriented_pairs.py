"""Random hard pairs of freely rotated boxes, and their IoU in rational arithmetic."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import torch
from scipy.spatial.transform import Rotation

KINDS = [
    "general",
    "identical",
    "near_identical",
    "equivalent_pose",
    "coplanar",
    "near_parallel",
    "touching",
]
KINDS += ["turned_on_a_face", "turned_on_an_edge", "nested_in_corner", "needles", "plates"]
KINDS += ["scale_mismatch", "far_from_origin", "any_unit"]


def _pair(kind, rng):
    def power(low, high, count=None):
        return 10 ** rng.uniform(low, high, count)

    center, size = rng.uniform(-20, 20, 3), rng.uniform(1, 5, 3)
    pose = Rotation.random(random_state=rng) if rng.random() < 0.7 else Rotation.identity()
    if kind in ("needles", "plates"):
        center, size[: 1 + (kind == "needles")] = center * 1e-4, power(-5, -2)
    other, offset = size * rng.uniform(0.7, 1.4, 3), size * rng.normal(0, 0.25, 3)
    turn, axis = Rotation.random(random_state=rng), rng.integers(3)
    about_axis = Rotation.from_rotvec(np.eye(3)[axis] * rng.uniform(-3, 3))
    match kind:
        case "identical" | "near_identical":
            noise = power(-8, -3) * (kind == "near_identical") * rng.normal(size=(3, 3))
            other, offset, turn = size + noise[0], noise[1], Rotation.from_rotvec(noise[2])
        case "equivalent_pose":
            turn = Rotation.create_group("O")[rng.integers(24)]
            other, offset = np.abs(turn.inv().apply(size)), 0 * offset
        case "coplanar" | "near_parallel" | "touching":
            other, offset[axis - 1] = size, size[axis - 1] * (kind == "touching")
            offset[axis] *= rng.integers(2)
            turn = Rotation.from_rotvec(
                rng.normal(size=3) * power(-8, -2) * (kind == "near_parallel")
            )
        case "turned_on_a_face":
            offset[axis], turn = (size[axis] - other[axis]) / 2, about_axis
        case "turned_on_an_edge":
            other, turn = size, about_axis
            offset = size / 2 - turn.apply(size / 2)
        case "nested_in_corner":
            other, turn = size * rng.uniform(0.1, 1, 3), Rotation.identity()
            offset = (size - other) / 2
        case "needles" | "plates":
            turn = Rotation.from_rotvec(rng.normal(size=3) * size[0] * power(-1, 1))
        case "scale_mismatch":
            other, offset[axis] = other * power(-6, 0), size[axis] / 2 * rng.integers(2)
        case "far_from_origin":
            center = power(3, 6, 3)
    unit = power(-30, 30) if kind == "any_unit" else 1
    boxes = (center, size, pose), (center + pose.apply(offset), other, pose * turn)
    length = 1 if kind == "identical" else rng.choice([-1, 1]) * power(-20, 20)
    return [[*c * unit, *s * unit, *q.as_quat(scalar_first=True) * length] for c, s, q in boxes]


def hard_pairs(kind, count):
    """Two ``[count, 10]`` float32 tensors."""
    rng = np.random.default_rng(KINDS.index(kind))
    return torch.tensor([_pair(kind, rng) for _ in range(count)], dtype=torch.float32).unbind(1)


def _solid(box):
    center, size, (w, x, y, z) = np.split(np.array([*map(Fraction, box)]), [3, 6])
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = np.eye(3, dtype=int) + 2 * (w * cross + cross @ cross) / (
        w * w + x * x + y * y + z * z
    )
    return center, size / 2, rotation.T


def _faces(center, half, axes):
    for k, sign in product(range(3), (1, -1)):
        u, v = axes[k - 2] * half[k - 2], axes[k - 1] * half[k - 1]
        middle, normal = center + sign * half[k] * axes[k], sign * axes[k]
        yield (
            normal,
            normal @ middle,
            [middle + u + v, middle - u + v, middle - u - v, middle + u - v],
        )


def exact_iou(a, b):
    """Clips each box's faces by the other's planes, and adds up the pyramids that they bound."""
    solids, volume = [[*_faces(*_solid(box))] for box in (a, b)], 0
    for own, others in (solids, solids[::-1]):
        for normal, height, polygon in own:
            for plane, limit, _ in others:
                if own is solids[1] and limit == height and (plane == normal).all():
                    polygon = []  # a shared face has already been counted
                sided, polygon = [(p, limit - plane @ p) for p in polygon], []
                for (p, s), (q, t) in zip(sided, sided[1:] + sided[:1], strict=True):
                    polygon += [p] * (s >= 0) + ([p + (q - p) * (s / (s - t))] if s * t < 0 else [])
            ring = zip(polygon, polygon[1:] + polygon[:1], strict=True)
            volume += height * abs(sum(np.cross(p, q) @ normal for p, q in ring)) / 6
    return float(volume / (sum(math.prod(map(Fraction, box[3:6])) for box in (a, b)) - volume))
