"""Random pairs of the kinds that break other libraries, and their IoU in rational arithmetic."""

import math
import random
from fractions import Fraction

import mpmath
import torch


def _moved(box, forward=0.0, left=0.0, turn=0.0):
    x, y, z, dx, dy, dz, yaw = box
    c, s = math.cos(yaw), math.sin(yaw)
    return [x + c * forward - s * left, y + s * forward + c * left, z, dx, dy, dz, yaw + turn]


def _pair(kind, rng):
    def power(low, high):
        return 10 ** rng.uniform(low, high)

    def slight(low=-8, high=-2):
        return rng.choice([-1, 1]) * power(low, high)

    def nearby(box, turn=1.0):
        other = _moved(box, rng.gauss(0, box[3] / 4), rng.gauss(0, box[4] / 4), rng.gauss(0, turn))
        other[2] += rng.gauss(0, box[5] / 4)
        return [*other[:3], *(size * rng.uniform(0.7, 1.4) for size in box[3:6]), other[6]]

    length = rng.uniform(1, 12)
    width = length / rng.uniform(1, 8)
    a = [rng.uniform(-60, 60), rng.uniform(-60, 60), -1, length, width, 1.5, rng.uniform(-4, 4)]
    match kind:
        case "identical":
            return a, a
        case "near_identical":
            return a, [value * (1 + slight()) for value in a]
        case "equivalent_pose":
            turns = rng.randrange(-8, 9)
            sides = a[4:2:-1] if turns % 2 else a[3:5]
            return a, [*a[:3], *sides, a[5], a[6] + turns * math.pi / 2]
        case "collinear":
            return a, _moved(a, forward=rng.uniform(-1, 1) * length)
        case "touching":
            return a, _moved(a, forward=rng.uniform(-1, 1) * length, left=width)
        case "near_parallel":
            return a, _moved(a, rng.uniform(-1, 1) * length, rng.choice([0, width / 2]), slight())
        case "thin":
            a[:2], a[4] = [rng.uniform(-5, 5), rng.uniform(-5, 5)], length * power(-6, -1)
            return a, nearby(a, turn=a[4] / length * power(-1, 1))
        case "thin_half_turn":
            a[4] = length * power(-6, -1)
            return a, _moved(a, turn=math.pi + a[4] / length * rng.gauss(0, 1))
        case "scale_mismatch":
            small = _moved(a, length * rng.uniform(-0.5, 0.5), width * rng.choice([0, 0.5]), 1)
            return a, [*small[:3], *(size * power(-8, 0) for size in a[3:6]), small[6]]
        case "far_from_origin":
            a[:3] = [power(4, 7) for _ in range(3)]
        case "large_yaw":
            a[6] = slight(1, rng.choice([7, 30]))
        case "any_unit":
            unit = power(-30, 30)
            a[:6] = [value * unit for value in a[:6]]
    return a, nearby(a)


KINDS = ["general", "identical", "near_identical", "equivalent_pose", "collinear", "touching"]
KINDS += ["near_parallel", "thin", "thin_half_turn", "scale_mismatch", "far_from_origin"]
KINDS += ["large_yaw", "any_unit"]


def hard_pairs(kind, count):
    """Two ``[count, 7]`` float32 tensors."""
    rng = random.Random(kind)
    return torch.tensor([_pair(kind, rng) for _ in range(count)]).unbind(1)


def _polygon(x, y, z, dx, dy, dz, yaw):
    with mpmath.workprec(240):  # a rational point on the unit circle, 1e-30 from the true one
        t = Fraction(int(mpmath.tan(mpmath.mpf(float(yaw)) / 2) * 2**100), 2**100)
    c, s = (1 - t * t) / (1 + t * t), 2 * t / (1 + t * t)
    ring = [(i * dx / 2, j * dy / 2) for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [(x + c * u - s * v, y + s * u + c * v) for u, v in ring]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def exact_ious(a, b):
    """The bird's-eye and the 3D IoU of two boxes, by clipping without rounding."""
    a, b = [*map(Fraction, a)], [*map(Fraction, b)]
    polygon = _polygon(*a)
    for (x0, y0), (x1, y1) in _edges(_polygon(*b)):
        sided = [(x, y, (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0)) for x, y in polygon]
        polygon = []
        for (x, y, side), (u, v, next_side) in _edges(sided):
            if side >= 0:
                polygon.append((x, y))
            if side * next_side < 0:
                t = side / (side - next_side)
                polygon.append((x + t * (u - x), y + t * (v - y)))
    area = sum(x * v - y * u for (x, y), (u, v) in _edges(polygon)) / Fraction(2)
    top, bottom = min(a[2] + a[5] / 2, b[2] + b[5] / 2), max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    volume = area * max(top - bottom, 0)
    return (
        float(area / (a[3] * a[4] + b[3] * b[4] - area)),
        float(volume / (math.prod(a[3:6]) + math.prod(b[3:6]) - volume)),
    )
