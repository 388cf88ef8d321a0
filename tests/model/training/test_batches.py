"""A step's batch is the same, however and wherever it is prepared."""

import multiprocessing
from dataclasses import replace

import pytest
import torch
from torchvision.transforms.v2.functional import adjust_contrast, adjust_saturation

from diffpillars import Camera, InputError, Instances, Sample
from diffpillars.datasets.apollo.streets import Streets
from diffpillars.datasets.catalog import as_dataset
from diffpillars.structures import collate
from diffpillars.training.batches import ImageBatches
from diffpillars.training.prefetch import prefetched
from tests.model.helpers import assert_close, miniature, start


@pytest.fixture
def batches():
    return start(miniature(batch_size=5, steps=6, brightness=0.2), scenes=30)[1]


def test_tracing_a_whole_batch_at_once_gives_the_samples_own_pictures(batches, monkeypatch):
    assert batches.on_host(1).trace_inputs is not None
    at_once = batches(1)
    monkeypatch.setitem(vars(batches), "_tracer", None)
    assert batches.on_host(1).trace_inputs is None
    assert_close(at_once, batches(1), rtol=0, atol=1e-6)
    assert not torch.equal(at_once.projections, at_once.render_targets.projections)


def test_flipped_scenes_are_traced_before_they_are_flipped(batches):
    flipped = replace(batches, config=replace(batches.config, flip=1.0))
    assert_close(flipped(0).depth, batches(0).depth.flip(-1))


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_prepare_the_same_batches_from_any_first_step(workers, batches):
    with prefetched(batches, 2, workers) as ready:
        assert len(multiprocessing.active_children()) == workers
        for step in (2, 3, 0, 4, 5):
            assert_close(ready(step), batches(step), rtol=0, atol=0)
    assert not multiprocessing.active_children()


def test_a_workers_error_comes_at_its_step_with_its_own_message(batches, monkeypatch):
    def on_host(self, step, plain=ImageBatches.on_host):
        if step == 1:
            raise InputError("cannot read image a.png")
        return plain(self, step)

    monkeypatch.setattr(ImageBatches, "on_host", on_host)
    with prefetched(batches, 0, 1) as ready:
        ready(0)
        with pytest.raises(InputError, match=r"^cannot read image a\.png$"):
            ready(1)


def test_training_goes_on_when_the_workers_lack_shared_memory(batches, monkeypatch, capsys):
    def full(_):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with prefetched(batches, 0, 2) as ready:
        for step in range(3):
            assert_close(ready(step), batches(step), rtol=0, atol=0)
        assert not multiprocessing.active_children()
    assert capsys.readouterr().err.count("--shm-size") == 1


def test_saturation_and_contrast_are_torchvisions(batches):
    config = replace(batches.config, brightness=0, augment=False)
    plain = replace(batches, config=config)(0).images
    jittered = replace(batches, config=replace(config, saturation=0.2, contrast=0.1))
    tones = jittered.on_host(0).jitter.tones.flatten(1).tolist()
    want = [
        adjust_contrast(adjust_saturation(x, s), c) for x, (s, c) in zip(plain, tones, strict=True)
    ]
    assert (jittered(0).images - torch.stack(want)).abs().mean() < 1e-4
    assert 0.1 < max(abs(s - 1) for s, _ in tones) <= 0.2 and all(
        abs(c - 1) <= 0.1 for _, c in tones
    )


def test_images_of_a_rare_class_are_repeated(batches):
    """The class 1 is in 5% of the images, so at a threshold of 0.45 they come three times."""
    camera = Camera.look_at((9, 0, 2), focal=30, width=32, height=32)
    labels = [[0, 1]] * 6 + [[0]] * 113 + [[]]
    rows = (Instances(torch.ones(len(x), 7), torch.tensor(x, dtype=torch.int64)) for x in labels)
    data = as_dataset(
        [Sample(torch.zeros(3, 32, 32), camera, x, ("cube", "sphere")) for x in rows], "train"
    )
    config = replace(batches.config, repeat_threshold=0.45, batch_size=132)
    drawn = replace(batches, dataset=data, config=config)(0).instances.labels
    assert [int((drawn == label).sum()) for label in (0, 1)] == [131, 18]


def test_padding_adds_empty_slots():
    views = collate([Streets(2).read(i) for i in (0, 1)], ("car",), lambda _: (64, 96))
    cars, padded = views.instances.count, views.padded(16).instances
    assert padded.count == padded.boxes.shape[1] == padded.keypoints.shape[1] == 16
    assert_close(padded.select(slice(None), slice(cars)), views.instances)
    assert (padded.ids[:, cars:] == -1).all() and not padded.boxes_2d[:, cars:].any()
    assert (padded.labels[:, -1] == -1).all() and not padded.boxes[:, -1].any()
