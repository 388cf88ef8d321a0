"""A user's own tensors travel from a `Sample` to a model's losses."""

from dataclasses import replace

import pytest
import torch

from diffpillars import InputError, Stretch, train
from diffpillars.transforms import KeepFocal, Letterbox, Pad
from tests.model.own_classes import CrateFinder, Crates


def with_extras(index):
    extras = {"index": torch.tensor(index), "points": torch.full((index + 1, 2), index + 1.0)}
    return replace(Crates(4)[index], extras=extras)


@pytest.mark.parametrize("kind", [Stretch, Letterbox, Pad, KeepFocal])
def test_every_transform_stacks_extras_and_pads_a_first_axis(kind):
    extras = kind(width=64, height=32).collate([with_extras(0), with_extras(1)], ()).extras
    assert extras["index"].tolist() == [0, 1]
    assert extras["points"].tolist() == [[[1, 1], [0, 0]], [[2, 2], [2, 2]]]


@pytest.mark.parametrize("workers", [0, 1])
def test_extras_reach_the_losses_with_their_own_sample(workers, tmp_path):
    seen = []

    class Reader(CrateFinder):
        def losses(self, batch, progress):
            heights = batch.instances.boxes[:, 0, 2]
            seen.extend(zip(batch.extras["index"].tolist(), heights.tolist(), strict=True))
            return super().losses(batch, progress)

    samples = [with_extras(index) for index in range(4)]
    for index, sample in enumerate(samples):
        sample.instances.boxes[0, 2] = index
    options = {"steps": 2, "batch_size": 2, "flip": 0.5, "crop": 0.5, "augment": True}
    train(Reader(), data=samples, out=tmp_path, device="cpu", workers=workers, **options)
    assert sorted(seen) == [(index, index) for index in range(4)]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({}, "only some of a batch's samples have the extra 'index'"),
        ({"index": torch.tensor([1])}, "'index' may differ only in the length of its first axis"),
        ({"index": torch.tensor(1.0)}, "torch.float32 of .*torch.int64 of"),
        ({"index": 1}, "a sample's extra 'index' must be a Tensor"),
    ],
)
def test_extras_that_cannot_be_stacked_are_named(extras, message):
    with pytest.raises(InputError, match=message):
        CrateFinder().collate([with_extras(0), replace(with_extras(1), extras=extras)])


def test_a_sample_needs_pixels():
    with pytest.raises(InputError, match=r"float tensor \[3, H, W\]"):
        replace(with_extras(0), image=torch.empty(0, 32, 48))
