"""BlobGAN and GIRAFFE: their renderers against closed forms, their edits, and their training."""

import math
from dataclasses import replace

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from diffpillars import InputError, SyntheticClevr, build_model, preset, train
from diffpillars.api.rendering import as_renderer
from diffpillars.datasets.clevr.records import NOMINAL_EYE, camera_at
from diffpillars.models.gans.blobgan import blobs
from diffpillars.models.gans.blobgan import model as blobgan
from diffpillars.models.gans.giraffe.generator import SCALE
from diffpillars.models.gans.giraffe.volume import box_crossings, compose, ray_weights, strata
from diffpillars.nn.stylegan import blur, minibatch_deviation
from diffpillars.structures.latents import Latents
from diffpillars.training.step import train_step
from tests.model.helpers import prepared

SMALL = "clevr-blobgan", "clevr-giraffe"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def scenes():
    source = SyntheticClevr(6, size=(96, 64), samples=1)
    return [source[i] for i in range(len(source))]


def untrained(name, scenes, **changes):
    model = build_model(replace(preset(name).model, **changes))
    model.prepare(scenes)
    return model.eval()


def ellipses(*rows):
    """One scene of blobs, each given as x, y, size, a, b and its angle."""
    x, y, size, a, b, angle = torch.tensor(rows, dtype=torch.float64).T[:, None]
    objects = torch.stack([size, a, b, angle.cos(), angle.sin()], dim=-1)
    return Latents(torch.stack([x, y], dim=-1), objects, x > -9, x)


def test_a_blobs_opacity_is_the_sigmoid_of_its_size_less_the_mahalanobis_distance():
    blob, (cos, sin) = ellipses((0.4, 0.7, 1.5, 0.8, 0.2, 0.6)), (math.cos(0.6), math.sin(0.6))
    turn = torch.tensor([[cos, -sin], [sin, cos]]).double()
    covariance = 0.02 * turn @ torch.tensor([2, 0.5]).double().diag() @ turn.T + 1e-5 * torch.eye(2)
    pixels = torch.cartesian_prod(torch.arange(16), torch.arange(24)).flip(1) / 24
    offsets = pixels.double() - torch.tensor([0.4, 0.7 * 16 / 24])
    want = (1.5 - (offsets @ covariance.inverse() * offsets).sum(dim=1)).sigmoid().view(16, 24)
    assert_close(blobs.opacities(blob, 0.02, (16, 24))[0, 0], want, atol=1e-6, rtol=0)
    assert_close(blobs.covariances(blob, 0.02).view(2, 2), covariance)


@pytest.mark.parametrize("a", [0.5, 0.9])
def test_a_blobs_area_has_a_closed_form_whatever_its_aspect(a):
    """The integral of sigmoid(s − r² / c) over the plane is π·c·log(1 + eˢ)."""
    opacity = blobs.opacities(ellipses((0.5, 0.5, 2.0, a, 0.5, 1.0)), 0.005, (200, 200))
    assert float(opacity.mean()) == pytest.approx(math.pi * 0.00501 * math.log1p(math.e**2), 1e-3)


def test_later_blobs_lie_in_front_and_the_weights_sum_to_one():
    weights = blobs.composite(torch.tensor([0.5, 0.2, 0.75]).view(1, 3, 1, 1))
    assert_close(weights.flatten(), torch.tensor([0.1, 0.1, 0.05, 0.75]))
    vectors = torch.tensor([[[1.0, 0], [0, 1], [2, 2], [4, -4]]])
    assert_close(blobs.splat(vectors, weights).flatten(), torch.tensor([3.2, -2.8]))


def test_a_pixels_coordinates_are_its_offset_from_the_blob_that_shows_there():
    pair = ellipses((0.25, 0.5, 3.0, 0.5, 0.5, 0.0), (0.75, 0.25, 3.0, 0.5, 0.5, 0.0))
    weights = torch.zeros(1, 2, 4, 8).double()
    weights[0, 1, 3, 5] = 1
    offsets = blobs.coordinates(pair, 0.01, weights)[0]
    half_radius = math.sqrt(0.01 * math.log1p(math.e**3)) / 2
    assert (offsets[:, 3, 5] * half_radius).tolist() == pytest.approx([-1 / 8, 2 / 8])
    assert offsets.count_nonzero() == 2


def test_jitter_fills_its_ranges_and_leaves_the_aspect():
    blob = ellipses(*[(0.5, 0.5, 1.0, 0.3, 0.6, 1.0)] * 2000)
    moved = blobs.jittered(blob, (0.04, 0.5, 0.1))
    size, *_, cos, sin = moved.objects.unbind(-1)
    reaches = [(x.abs().max()) for x in (moved.positions - 0.5, size - 1, sin.atan2(cos) - 1)]
    assert [*map(float, reaches)] == pytest.approx([0.04, 0.5, 0.1], rel=0.01)
    assert torch.equal(moved.objects[..., 1:3], blob.objects[..., 1:3])


def test_stylegans_blur_keeps_a_constant_and_its_deviation_is_that_of_a_group():
    assert_close(
        blur(torch.ones(1, 2, 4, 4), 1, upsample=True)[..., 1:-1, 1:-1], torch.ones(1, 2, 6, 6)
    )
    x = torch.tensor([1.0, 5, 3, 5, 1, 5, 3, 5]).view(8, 1, 1, 1)
    assert_close(minibatch_deviation(x).flatten(), torch.tensor([1, 1e-4] * 4))


def test_volume_rendering_of_a_uniform_medium():
    """With density σ and the colour t at depth t, a length L gives ∫ σ·t·e^(−σt) dt."""
    sigma, length = 1.7, 2.0
    depths = length * strata((2000,), False, CPU).double()
    weights = ray_weights(torch.full_like(depths, sigma * length / 2000))
    clear = math.exp(-sigma * length)
    assert float(weights.sum()) == pytest.approx(1 - clear)
    assert float(weights @ depths) == pytest.approx((1 - clear) / sigma - length * clear, rel=1e-5)


def test_fields_add_their_densities_and_mix_their_features():
    density, features = compose(
        torch.tensor([[[1.0, 0], [3, 0]]]), torch.tensor([[[[8.0]], [[4]]]])
    )
    assert density.tolist() == [[4, 0]] and features.tolist() == [[[5], [0]]]


def test_rays_through_a_box():
    origins = torch.tensor([[-3.0, 0, 0], [-2, -2, -2], [0, 0, 0], [-3, 2, 0], [3, 0, 0]])
    directions = torch.tensor([[2.0, 0, 0], [1, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 0]])
    near, lengths = box_crossings(origins, directions, 1.0)
    assert near[:3].tolist() == [1, 1, 0] and lengths.tolist() == [1, 2, 1, 0, 0]


class Uniform(nn.Module):
    """A field whose density and only feature are the first two numbers of its code."""

    def forward(self, points, directions, codes):
        density, feature = (codes[..., i] + 0 * points[..., 0] for i in (0, 1))
        return density, feature[..., None]


@pytest.mark.parametrize(("box_rays", "samples", "error"), [(0, 4000, 5e-3), (64, 3, 1e-5)])
def test_giraffe_renders_two_uniform_boxes_as_beer_and_lambert_say(
    box_rays, samples, error, scenes
):
    """The middle ray passes through both boxes' centres, and leaves by the faces that look at x."""
    options = {"image_size": (6, 6), "discriminator_widths": (4,), "density_gain": 1.0}
    model = untrained("clevr-giraffe", scenes, box_rays=box_rays, samples=samples, **options)
    generator, eye = model.generator, torch.tensor(NOMINAL_EYE)
    generator.objects = generator.background = Uniform()
    halves = torch.tensor([0.1, 0.8])  # a centre's height is its half size
    objects = torch.stack([halves, torch.tensor([5.0, 2]), torch.tensor([10.0, 3])], dim=1)
    centers = eye * halves[:, None] / eye[2]
    latents = Latents(
        centers[None, :, :2], objects[None], halves[None] > 0, torch.tensor([[1e-7, -1]])
    )
    far, near = torch.exp(-objects[:, 1] * SCALE * 2.2 * halves * eye.norm() / eye[0])
    want = 3 * (1 - near) + near * (10 * (1 - far) + far * -1)
    assert_close(generator.feature_map(latents)[0, 0, 1, 1], want, rtol=error, atol=0)
    assert_close(generator.feature_map(latents.removed(0).removed(1)), -torch.ones(1, 1, 3, 3))


def test_giraffes_outline_is_centred_where_the_camera_sees_the_object(scenes):
    model = untrained("clevr-giraffe", scenes, image_size=(192, 128))
    latents = model.sample(0)
    center = torch.cat([latents.positions[0, 0], latents.objects[0, 0, :1]])
    seen = model.outlines(latents)[0, 0].nonzero().float().mean(dim=0).flip(0)
    assert_close(seen, camera_at(NOMINAL_EYE, 192, 128).project(center)[:2], atol=1, rtol=0)


def test_giraffe_draws_the_training_layouts_and_drops_none(scenes):
    latents = untrained("clevr-giraffe", scenes).sample(0, 50)
    drawn = {
        str(xy[kept].tolist()) for xy, kept in zip(latents.positions, latents.present, strict=True)
    }
    assert drawn == {str(x.instances.boxes[:, :2].float().tolist()) for x in scenes}
    with pytest.raises(InputError, match=r"raise `model\.slots`"):
        untrained("clevr-giraffe", scenes, slots=2)


@pytest.mark.parametrize("name", SMALL)
def test_a_seed_repeats_and_an_edit_changes_only_the_objects_surroundings(name, scenes):
    model = untrained(name, scenes)
    latents, offset = model.sample(3), (0.2, 0.1) if "blob" in name else (1.5, 0.5)
    image = model.render(latents)
    assert image.shape == (1, 3, 64, 96) and torch.equal(image, model.render(model.sample(3)))
    assert not torch.equal(image, model.render(model.sample(4)))
    added = latents.added(model.sample(4), 1)
    for edited, slot in (latents.moved(2, offset), 2), (latents.removed(2), 2), (added, -1):
        outline = model.outlines(edited)[:, slot] | model.outlines(latents)[:, slot] & (slot >= 0)
        near = nn.functional.max_pool2d(outline.float(), 39, 1, 19) > 0
        change = (model.render(edited) - image).abs().amax(dim=1)
        assert change[outline].max() > 1e-3 > 10 * change[~near].max()
    assert_close(model.render(added.removed(-1)), image)


def test_edits_name_their_mistakes(scenes):
    latents = (model := untrained("clevr-blobgan", scenes)).sample(0)
    for edit, says in [
        (lambda: latents.removed(10), "slot 10 holds no object"),
        (lambda: latents.removed(0).moved(0, (1, 1)), "slot 0 holds no object"),
        (lambda: latents.moved(0, (math.nan, 0)), "two finite numbers"),
        (lambda: latents.added(model.sample(0, 2), 0), "objects of 2 scenes to 1"),
        (lambda: model.sample(0, 0), "count must be positive"),
        (lambda: model.invert([scenes[0].image], [3]), "have no encoder"),
        (lambda: replace(model.config, image_size=(50, 32)), "multiples of 4"),
        (lambda: replace(model.config, aspect_floor=2.0), "aspect_floor"),
    ]:
        with pytest.raises(InputError, match=says):
            edit()


def test_each_generated_image_has_as_many_blobs_as_its_real_one_has_objects(scenes):
    model, seen = untrained("clevr-blobgan", scenes), []
    model.generator.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].present))
    model.fakes(model.collate(scenes))
    assert seen[0].sum(dim=1).tolist() == [x.instances.count for x in scenes]
    assert {*model.sample(0, 200).present.sum(dim=1).tolist()} == {*range(3, 11)}


def test_the_layout_loss_ignores_blobs_beyond_the_count(scenes):
    model = untrained("clevr-blobgan", scenes)
    truth = model.draw_latents(1, None, torch.tensor([4]))
    shifted = [truth.positions + 0.6 * (torch.arange(10) == i)[:, None] for i in (3, 4)]
    errors = [model.layout_error(truth._replace(positions=x), truth).item() for x in shifted]
    assert errors == pytest.approx([2 * (0.6 / model.config.layout_unit) ** 2 / 4 / 6, 0])


def test_the_discriminators_losses_for_a_linear_discriminator(scenes):
    model = untrained("clevr-giraffe", scenes)
    batch = model.collate(scenes)
    model.discriminator = nn.Sequential(nn.Flatten(), layer := nn.Linear(3 * 64 * 96, 1))
    model.fakes = lambda batch: torch.full_like(batch.images, 0.5)
    logits = layer(2 * batch.images.flatten(1) - 1)
    want = {"real": -logits.sigmoid().log().mean(), "fake": -(1 - layer.bias[0].sigmoid()).log()}
    want["r1"] = model.config.r1_weight * layer.weight.square().sum()
    assert_close(model.discriminator_losses(batch, 0), want)
    assert_close(model.losses(batch, 0)["adversarial"], -layer.bias[0].sigmoid().log())


def test_each_patchs_logit_has_a_penalty_of_its_own(scenes):
    """A linear discriminator of separate patches has one patch's penalty, whatever their number."""
    model = untrained("clevr-giraffe", scenes)
    model.discriminator = nn.Sequential(layer := nn.Conv2d(3, 1, 8, 8), nn.Flatten())
    penalty = model.discriminator_losses(model.collate(scenes), 0)["r1"]
    assert_close(penalty, model.config.r1_weight * layer.weight.square().sum())


@pytest.mark.parametrize("name", [*SMALL, "clevr-blobgan-encoder"])
def test_a_resumed_run_is_exactly_an_unbroken_one(name, scenes, tmp_path):
    options = {"data": scenes, "batch_size": 2, "decay_share": 0.0, "device": "cpu"}
    if name not in SMALL:
        (gan := untrained("clevr-blobgan", scenes)).save(tmp_path / "gan.safetensors")
        options["init"] = tmp_path / "gan.safetensors"
    model = train(name, out=tmp_path / "a", steps=4, **options)
    half = train(name, out=tmp_path / "b", steps=2, **options)
    train(name, out=tmp_path / "b", steps=4, resume=True, **options)
    whole, resumed = (load_file(tmp_path / x / "checkpoint.safetensors") for x in "ab")
    assert_close(resumed, whole, rtol=0, atol=0)
    before = half.state_dict()
    moved = {x.split(".")[0] for x, t in model.state_dict().items() if not t.equal(before[x])}
    assert moved == ({"generator", "discriminator"} if name in SMALL else {"encoder"})
    if name not in SMALL:
        assert torch.equal(model.render(model.sample(0)), gan.render(gan.sample(0)))
        assert model.invert([scenes[0].image] * 2, [3, 7]).present.sum(dim=1).tolist() == [3, 7]
        with pytest.raises(InputError, match="needs a count from 0 to 10"):
            model.invert([scenes[0].image], [11])


def test_the_minibatch_deviation_sees_the_whole_real_batch(scenes):
    config = preset("clevr-blobgan").override({"model.patch_discriminator": False}).model
    model = build_model(config)
    batch = model.collate([scenes[0], scenes[1]] * 2)
    want = -model.discriminator(2 * batch.images - 1).sigmoid().log().mean()
    assert_close(model.discriminator_losses(batch, 0)["real"], want, rtol=0, atol=1e-6)


def test_a_resumed_run_refuses_other_model_options(scenes, tmp_path):
    options = {"data": scenes, "batch_size": 2, "steps": 1, "device": "cpu", "out": tmp_path}
    train("clevr-blobgan", **options)
    with pytest.raises(InputError, match=r"trained with model\.variance"):
        train(preset("clevr-blobgan").override({"model.variance": 0.004}), resume=True, **options)


def test_the_encoder_takes_the_gans_own_options(scenes, tmp_path):
    options = {"data": scenes, "batch_size": 2, "steps": 1, "device": "cpu"}
    gan = train(
        preset("clevr-blobgan").override({"model.variance": 0.004}), out=tmp_path, **options
    )
    init = tmp_path / "weights.safetensors"
    inverter = train("clevr-blobgan-encoder", out=tmp_path / "encoder", init=init, **options)
    assert torch.equal(inverter.render(inverter.sample(0)), gan.render(gan.sample(0)))


def test_giraffe_keeps_its_own_datas_layouts_when_it_starts_from_other_weights(scenes):
    source, model = untrained("clevr-giraffe", scenes), untrained("clevr-giraffe", scenes)
    own = model.layouts.clone()
    source.layouts.zero_()
    assert not model.warm_start(source) and torch.equal(model.layouts, own)


def test_a_gan_is_no_renderer_of_scene_files(scenes):
    with pytest.raises(InputError, match="cannot render a scene file"):
        as_renderer(untrained("clevr-giraffe", scenes))


@pytest.mark.parametrize("init", [None, "bundled"])
def test_the_encoder_needs_a_trained_gan(init, scenes, tmp_path):
    with pytest.raises(InputError, match="inverts a trained BlobGAN"):
        train("clevr-blobgan-encoder", out=tmp_path, data=scenes, init=init, imagenet=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["giraffe-paper", "blobgan-paper", "blobgan-paper-encoder"])
def test_a_published_preset_takes_a_step(name, monkeypatch):
    """On one image. The encoder's is of 64 pixels, and its LPIPS has a VGG with random weights."""
    monkeypatch.setattr(
        torchvision.models, "vgg16", lambda real=torchvision.models.vgg16, **_: real()
    )
    monkeypatch.setattr(blobgan, "_lpips", blobgan._lpips.__wrapped__)
    recipe = preset(name).override({"training.batch_size": 1})
    config = replace(recipe.model, image_size=(64, 64)) if "encoder" in name else recipe.model
    source = SyntheticClevr(1, size=config.image_size, samples=1)
    state, batches = prepared(config, recipe.training, source, CPU)
    report = train_step(state, batches(0))
    assert all(value.isfinite() for value in report.values())
    assert all(report[f"gradient_norm/{part}"] > 0 for part in state.optimizers)
    assert ("loss/encoder/real_lpips" in report) == ("encoder" in name)
