import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

from diffpillars import InputError, RayIoU
from diffpillars.metrics.occupancy import OCC3D_GRID, lidar_directions
from dp_kernels import VoxelGrid
from tests.kernels.streets import CLASSES, FREE, lidar_origins, street
from tests.kernels.test_occupancy import by_slabs

COARSE = VoxelGrid((-40, -40, -1), (40, 40, 5.4), (20, 16, 4))


def test_the_directions():
    directions = lidar_directions().view(39, 360, 3)
    assert (directions.norm(dim=-1) - 1).abs().max() < 1e-15
    assert (directions[:10, 0, 0] / -directions[:10, 0, 2]).tolist() == pytest.approx(range(1, 11))
    assert directions[-2, 0, 2].asin() < 0.21 < directions[-1, 0, 2].asin()
    assert directions[0, 90].tolist() == pytest.approx([0, 0.5**0.5, -(0.5**0.5)])


def test_a_corridor_by_hand():
    """The wall is 3 m off, the car is found, and the ray that meets nothing does not count."""
    true = np.zeros((1, 1, 3, 10), dtype=np.uint8)
    predicted = true.copy()
    true[0, 0, 0, 2] = predicted[0, 0, 0, 5] = 1
    true[0, 0, 1, 4] = predicted[0, 0, 1, 4] = predicted[0, 0, 2, 4] = 2
    grid = VoxelGrid((0, 0, 0), (10, 3, 1), (10, 3, 1))
    ahead = torch.tensor([[1.0, 0, 0]])
    metric = RayIoU(["air", "wall", "car", "bus"], free="air", grid=grid, directions=ahead)
    metric.update(predicted, true, np.array([[[0.5, y, 0.5] for y in (0.5, 1.5, 2.5)]]))
    figures = json.loads(json.dumps(metric.compute()))
    assert figures.pop("classes") == {
        "wall": {"RayIoU": 1 / 3, "RayIoU@1": 0, "RayIoU@2": 0, "RayIoU@4": 1},
        "car": {"RayIoU": 1, "RayIoU@1": 1, "RayIoU@2": 1, "RayIoU@4": 1},
    }
    assert figures == {"RayIoU": 2 / 3, "RayIoU@1": 0.5, "RayIoU@2": 0.5, "RayIoU@4": 1}


def test_against_a_count_of_single_rays(device):
    true = torch.randint(FREE, (3, 4, 16, 20)).where(torch.rand(3, 4, 16, 20) < 0.1, FREE)
    predicted = true.where(torch.rand(true.shape) < 0.7, true.roll(1, 3))
    origins = torch.rand(3, 2, 3).double() * 4
    origins[1, 1] = math.nan
    true[:, 0, 0, 0] = 0  # which a ray that misses the grid must not count
    directions = lidar_directions()[1::97]  # none has a zero, which the slabs cannot take
    metric = RayIoU(CLASSES, grid=COARSE, directions=directions, thresholds=(0.5, 6))
    for part in slice(0, 2), slice(2, 2), slice(2, 3):
        metric.update(predicted[part].to(device), true[part], origins[part])

    def ends(labels, origin):
        distances, voxels = by_slabs(labels != FREE, origin[None], directions, COARSE)
        return zip(labels[*voxels.T.flip(0)].tolist(), distances.tolist(), strict=True)

    counts = Counter()
    for b, t in origins.isfinite().all(-1).nonzero():
        pairs = zip(ends(true[b], origins[b, t]), ends(predicted[b], origins[b, t]), strict=True)
        for (label, distance), (guess, reach) in pairs:
            if label != FREE:
                counts.update([label, guess])
                counts.update(
                    (label, x) for x in (0.5, 6) if label == guess and abs(reach - distance) < x
                )
    figures = metric.compute()
    for x in 0.5, 6:
        want = [counts[i, x] / (counts[i] - counts[i, x]) for i in range(FREE)]
        assert [figures["classes"][name][f"RayIoU@{x}"] for name in CLASSES[:FREE]] == want
        assert figures[f"RayIoU@{x}"] == pytest.approx(np.mean(want))
    assert 0.2 < figures["RayIoU@0.5"] < figures["RayIoU@6"] < 0.9


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4"])
def test_arrays_of_any_integers_that_have_been_flipped(dtype):
    def figures(*batch):
        metric = RayIoU(CLASSES, grid=COARSE, directions=lidar_directions()[::97])
        metric.update(*batch)
        return metric.compute()

    labels = torch.randint(len(CLASSES), (2, 2, 4, 16, 20))
    origins = torch.rand(2, 3, 3)
    arrays = *labels.numpy().astype(dtype), origins.numpy()
    want = figures(*(t.flip(1) for t in (*labels, origins)))
    assert figures(*(np.flip(array, 1) for array in arrays)) == want


def test_a_street_scores_what_the_authors_evaluator_gives_it():
    """The figures are from the copy in FlashOCC, which rounds each ray to float32."""
    metric = RayIoU(CLASSES)
    for seed in 0, 1:
        predicted, true = (street(OCC3D_GRID, seed, error)[None] for error in (0.8, 0))
        metric.update(predicted, true, lidar_origins(2)[None])
    figures = metric.compute()
    got = [figures[f"RayIoU@{x}"] for x in (1, 2, 4)]
    assert got == pytest.approx([0.362177, 0.525139, 0.584600], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"true": torch.zeros(1, 20, 16, 4).long()}, r"true must be \[B, Z=4, Y=16, X=20\]"),
        ({"true": torch.full((1, 4, 16, 20), 255)}, "true holds 255, but there are 6 classes"),
        ({"predicted": torch.zeros(1, 4, 16, 20)}, "predicted must hold integer labels"),
        ({"predicted": torch.zeros(2, 4, 16, 20).long()}, "2 predicted grids for 1 true"),
        ({"origins": torch.zeros(2, 3)}, r"origins must be \[B=1, T, 3\]"),
    ],
)
def test_a_bad_batch_is_named_and_not_counted(change, says):
    labels = torch.zeros(1, 4, 16, 20).long()
    metric = RayIoU(CLASSES, grid=COARSE)
    batch = {"predicted": labels, "true": labels, "origins": torch.zeros(1, 1, 3)}
    with pytest.raises(InputError, match=says):
        metric.update(**batch | change)
    with pytest.raises(InputError, match="no ray has met"):
        metric.compute()


@pytest.mark.parametrize(
    "option",
    [{"free": "air"}, {"grid": (1, 2)}, {"thresholds": [0]}, {"directions": torch.ones(3)}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        RayIoU(CLASSES, **option)
