"""BlobGAN's inversion: its layout loss, and the encoder that finds blobs as peaks."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from diffpillars import SyntheticClevr, build_model, preset
from diffpillars.metrics.generation import count_matches
from diffpillars.models.gans.blobgan import blobs
from diffpillars.models.gans.blobgan.encoder import Maps
from diffpillars.training.step import train_step
from tests.model.helpers import prepared

RECIPE = preset("clevr-blobgan-encoder")


def test_the_layout_loss_minds_a_needle_more_than_a_slightly_larger_blob():
    model = build_model(RECIPE.model)
    truth = model.sample(0)
    needles = truth.objects.clone()
    needles[..., 1:3] = torch.tensor([1, 0.01])  # ten times as long as wide, with the same area
    larger = truth.objects.clone()
    larger[..., 0] += 1
    errors = [model.layout_error(truth._replace(objects=x), truth) for x in (needles, larger)]
    assert errors[0] > 10 * errors[1] > 0


def test_no_raw_values_make_a_small_blobgans_blob_a_needle_or_hide_it():
    config = RECIPE.model
    raw = 100 * torch.randn(50, blobs.raw_width(config))
    layout = blobs.decode(raw, torch.full((50,), config.slots), config)
    covariances = blobs.covariances(layout, config.variance).unflatten(-1, (2, 2))
    narrow, wide = torch.linalg.eigvalsh(covariances).unbind(-1)
    assert 1.5 < (wide / narrow).max() < 1 / config.aspect_floor
    assert layout.objects[..., 0].sigmoid().min() > 0.7


def test_the_encoder_reads_the_highest_peaks_from_the_back_to_the_front():
    encoder = build_model(RECIPE.model).encoder
    maps = Maps(*map(torch.zeros_like, encoder(torch.zeros(1, 3, 64, 96))))
    for (row, column), heat, rank in [((2, 3), 9, 1), ((10, 20), 8, -1), ((14, 7), 7, -5)]:
        maps.heat[0, row, column] = heat
        maps.rank[0, row, column] = rank
    maps.offset[0, 2, 3] = torch.tensor([0.25, -0.5])
    found = encoder.find(maps, torch.tensor([2]))
    want = torch.tensor([[20.5 / 24, 10.5 / 16], [3.75 / 24, 2 / 16]])
    assert_close(found.positions[found.present], want)


def test_the_order_loss_wants_the_later_of_two_overlapping_blobs_in_front():
    model = build_model(RECIPE.model)
    maps = Maps(*map(torch.zeros_like, model.encoder(torch.zeros(1, 3, 64, 96))))
    truth = model.draw_latents(1, None, torch.tensor([3]))
    truth.positions.detach()[0, :3] = torch.tensor([[0.51, 0.51], [0.55, 0.51], [1.0, 1.0]])
    losses = []
    for rank in (10, -10):
        maps.rank[0, 8, 13] = rank
        losses.append(model.encoder.follow(maps, truth)[1]["order"].item())
    assert losses == pytest.approx([0, 10], abs=1e-3)


def test_a_found_point_counts_for_one_true_point_at_most():
    true = torch.tensor([[0.0, 0], [1, 0], [9, 9]])
    assert count_matches(torch.tensor([[0.5, 0]]), true, 0.6) == 1
    assert count_matches(torch.tensor([[0.4, 0], [-0.5, 0], [5, 5]]), true, 0.7) == 2
    assert count_matches(true[:0], true, 1) == 0


@pytest.mark.slow
def test_a_short_training_puts_blobs_on_the_objects():
    """Plain discs stand in for a trained generator. No slot has a place of its own."""
    torch.manual_seed(0)
    config = replace(RECIPE.model, image_size=(48, 32))
    source = SyntheticClevr(8, size=config.image_size, samples=1)
    state, batches = prepared(
        config, replace(RECIPE.training, steps=150), source, torch.device("cpu")
    )
    model = state.model

    def discs(layout):
        colors = (2 * layout.objects[..., blobs.GEOMETRY :][..., :3]).sigmoid()
        colors = torch.nn.functional.pad(colors, (0, 0, 1, 0), value=0.5)
        return blobs.splat(colors, blobs.composite(model.opacities(layout)))

    model.generator.forward = discs
    for step in range(150):
        train_step(state, batches(step))
    truth = model.sample(1, 64)
    images = model.render(truth)
    found = model.invert(images, truth.present.sum(dim=1).tolist())
    error = (model.render(found) - images).square().mean()
    assert 10 * (images.var(dim=0).mean() / error).log10() > 4
    scenes = zip(found.positions, truth.positions, truth.present, strict=True)
    hits = sum(count_matches(own[kept], true[kept], 0.04) for own, true, kept in scenes)
    assert hits > 0.6 * truth.present.sum()
