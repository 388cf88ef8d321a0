"""The scene prior: its coding, its training, its samples, its command and its scores."""

import math
import random
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest
import shapely
import torch
from shapely import affinity
from torch.testing import assert_close

import diffpillars
from diffpillars import InputError, Scene, SceneObject, ScenePrior, SyntheticClevr, load_image
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.experiments import score_prior
from diffpillars.experiments.prior_quality import round_trip_ap, valid_percentage
from diffpillars.io.weights import BUNDLED_PRIOR, BUNDLED_WEIGHTS
from diffpillars.metrics.layouts import compare_layouts, interpenetrates, nearest_layouts
from diffpillars.structures import Camera

CAMERA, ROUND = Camera.load(DEMO_CAMERA), ("sphere", "cylinder")


@pytest.fixture(scope="module")
def prior():
    return ScenePrior.from_pretrained()


@pytest.fixture(scope="module")
def demo(bundled):
    return bundled.reconstruct(DEMO_IMAGE, CAMERA)


@pytest.fixture(scope="module")
def sampled(prior):
    return prior.sample_scenes(range(60))


def true_layouts(count, split):
    data = SyntheticClevr(count, split)
    records = (data.describe(i)[0] for i in range(count))
    return [Scene(CAMERA, (), [item.labelled_box() for item in x.objects]) for x in records]


def changed(scene, change):
    return replace(scene, objects=[replace(x, box=change(*x.box)) for x in scene.objects])


def test_a_scene_survives_its_coding(prior, demo, bundled):
    batch = prior.collate([demo])
    (back,) = prior._scenes(prior.coding.encode(batch), None)
    assert back.labels == demo.labels
    assert_close(back.boxes, demo.boxes, atol=1e-4, rtol=0)
    assert_close(back.lamp_positions, demo.lamp_positions, atol=0.05, rtol=1e-3)
    assert (bundled.render(back, CAMERA) - bundled.render(demo)).square().mean() < 10**-4


def test_augmentation_keeps_each_object_whole(prior, demo):
    batch = prior.collate([demo] * 16)
    torch.manual_seed(0)
    mixed, count = prior._augmented(batch), len(demo.objects)
    boxes, labels, _ = mixed.objects.select(slice(None), slice(count))
    order = torch.cdist(mixed.appearances, batch.appearances).argmin(2)[:, :count]
    assert len(order.unique(dim=0)) > 8 and (mixed.objects.labels[:, count:] == -1).all()
    assert_close(labels, batch.objects.labels[0, order])
    assert_close(boxes[..., 2:6], demo.boxes[order, 2:6])
    turns = torch.polar(torch.ones(()), boxes[..., 6] - demo.boxes[order, 6])
    places = (torch.complex(x[..., 0], x[..., 1]) for x in (boxes, demo.boxes[order]))
    assert_close(next(places), turns * next(places))


def test_a_seed_repeats_exactly_and_another_differs(bundled, sampled):
    first, again, other = (bundled.sample(seed) for seed in (3, 3, 4))
    assert first.scene == again.scene and torch.equal(first.image, again.image)
    assert torch.equal(first.image, bundled.render(first.scene, seed=3))
    assert (first.image - other.image).abs().mean() > 0.01
    assert_close(first.scene.boxes, sampled[3].boxes, atol=0.01, rtol=0)
    assert len({round(scene.objects[0].box[0], 4) for scene in sampled}) > 55


def test_both_samplers_give_possible_scenes_and_one_step_does_not(prior):
    first_draws = partial(prior.sample_scenes, range(60), redraw=False)
    assert valid_percentage(first_draws(), ROUND) >= 85
    assert valid_percentage(first_draws(sampler="ddim"), ROUND) >= 75
    assert valid_percentage(first_draws(steps=1), ROUND) < 10


@pytest.mark.parametrize("kept", [0, 3])
def test_a_scene_is_drawn_again_until_nothing_overlaps(prior, demo, kept):
    keep = replace(demo, objects=demo.objects[:kept]) if kept else None
    draw = partial(prior.sample_scenes, keep=keep, count=9, steps=6)
    scenes = draw(range(-2, 14))
    assert valid_percentage(scenes, ROUND) == 100
    first_draws = draw(range(-2, 14), redraw=False)
    overlaps = [interpenetrates(scene, ROUND) for scene in first_draws]
    assert [a != b for a, b in zip(scenes, first_draws, strict=True)] == overlaps
    again = overlaps.index(True)
    assert_close(draw([again - 2])[0].boxes, scenes[again].boxes, atol=0.01, rtol=0)


def test_kept_objects_may_overlap_each_other_but_leave_no_room(prior, demo):
    twins = replace(demo, objects=demo.objects[:1] * 2)
    (filled,) = prior.sample_scenes([0], twins, count=5, steps=10)
    assert filled.objects[:2] == twins.objects and not interpenetrates(filled.remove(0), ROUND)
    huge = changed(twins, lambda *box: (0, 0, 0.5, 99, 99, 1, 0))
    with pytest.raises(InputError, match="overlap in all 50 scenes"):
        prior.sample_scenes([0], huge, count=3, steps=2)


def test_a_render_is_detected_back(bundled, sampled):
    assert round_trip_ap(bundled, sampled[:12]) >= 90


def test_given_objects_stay_and_the_rest_avoid_them(prior, demo):
    keep = replace(demo, objects=demo.objects[:3])
    filled = prior.sample_scenes(range(40), keep, redraw=False)
    assert all(replace(scene, objects=scene.objects[:3]) == keep for scene in filled)
    assert len({len(scene.objects) for scene in filled}) > 4
    assert valid_percentage(filled, ROUND) >= 80
    moved = changed(keep, lambda x, y, *rest: (-x, -y, *rest))  # where the prior was not told
    blind = [replace(scene, objects=moved.objects + scene.objects[3:]) for scene in filled]
    assert valid_percentage(blind, ROUND) < 60


@pytest.mark.parametrize(("kept", "count"), [(None, 3), (None, 10), (0, 5), (2, 2), (2, 7)])
def test_the_count_can_be_given(prior, demo, kept, count):
    keep = None if kept is None else replace(demo, objects=demo.objects[:kept])
    scenes = prior.sample_scenes(range(3), keep, count=count, steps=10)
    assert {len(scene.objects) for scene in scenes} == {count}


def test_mistakes_in_sampling(bundled, prior, demo):
    for options, says in [
        ({"count": 11}, "count must be from 0 to 10"),
        ({"keep": demo, "count": 1}, f"count must be from {len(demo.objects)}"),
        ({"keep": replace(demo, objects=demo.objects[:1] * 11)}, "cannot keep 11"),
        ({"keep": replace(demo, weights="other")}, "made by weights other"),
        ({"keep": "a.json"}, "Scene"),
        ({"steps": 0}, "steps must be"),
        ({"sampler": "euler"}, "sampler must be"),
        ({"prior": bundled}, "draws no scenes"),
        ({"prior": ScenePrior(replace(prior.config, weights="other"))}, "for weights other"),
    ]:
        with pytest.raises(InputError, match=says):
            bundled.sample(**options)
    with pytest.raises(InputError, match="needs appearances"):
        prior.sample_scenes([0], replace(demo, background=()))


def test_the_command(cli, bundled):
    assert "2 picture(s)" in cli("sample --out new --seed 7 --scenes 2 --steps 20 --device cpu")
    scene, image = bundled.sample(8, steps=20)
    assert Scene.load("new/sample_000008.json") == scene
    assert_close(load_image("new/sample_000008.png"), image, atol=1 / 255, rtol=0)
    cli("sample --out fill --keep new/sample_000008.json --objects -1 0 0 --count 5 --steps 5")
    filled = Scene.load("fill/sample_000000.json")
    assert len(filled.objects) == 5 and filled.objects[:2] == (scene.object(0), scene.object(-1))
    for options, says in [
        ("--seed 7", "already exists"),
        ("--scenes 0", "--scenes must be"),
        ("--objects 1", "goes with --keep"),
        ("--keep a.png", "a.png"),
        ("--keep new/sample_000008.json --objects 10", "no object 10"),
        ("--keep new/sample_000008.json --seed 8 --overwrite", "sample_000008.json"),
        (f"--prior '{BUNDLED_WEIGHTS}'", "draws no scenes"),
    ]:
        assert says in cli(f"sample --out new {options}", fails=True)
    assert len([*Path("new").iterdir()]) == 4 and Scene.load("new/sample_000008.json") == scene
    assert "cannot render" in cli("demo --weights", BUNDLED_PRIOR, fails=True)


def test_it_trains_on_what_the_bundled_model_finds_and_resumes(tmp_path, bundled):
    changes = {"model.scenes": 4, "training.batch_size": 4, "training.decay_share": 0.0}
    recipe = diffpillars.preset("clevr-prior").override(changes)
    whole = diffpillars.train(recipe, out=tmp_path / "whole", steps=4, device="cpu")
    diffpillars.train(recipe, out=tmp_path / "parts", steps=2, device="cpu")
    parts = diffpillars.train(recipe, out=tmp_path / "parts", steps=4, resume=True, device="cpu")
    assert whole.fingerprint == parts.fingerprint
    true = torch.cat([scene.boxes for scene in true_layouts(4, "train")])
    assert_close(whole.coding.mean[:3], true[:, :3].mean(0), atol=0.02, rtol=0)
    weights = tmp_path / "whole/weights.safetensors"
    scene, _ = bundled.sample(prior=weights, steps=2, count=4, redraw=False)
    assert len(scene.objects) == 4


def test_interpenetration_is_shapelys():
    def footprint(item):
        x, y, _, dx, dy, _, yaw = item.box
        if item.label in ROUND:
            return shapely.Point(x, y).buffer(dx / 2, 256)
        box = shapely.box(x - dx / 2, y - dy / 2, x + dx / 2, y + dy / 2)
        return affinity.rotate(box, yaw, use_radians=True)

    def random_object():
        x, y, yaw, side = (rng.uniform(*x) for x in [(-2, 2)] * 3 + [(0.5, 1.5)])
        label = rng.choice(["cube", "cube", *ROUND])
        return SceneObject(label, 1, (x, y, 0.5, side, side if label in ROUND else 0.6, 1, yaw))

    rng = random.Random(0)
    scenes = [Scene(CAMERA, (), [random_object() for _ in range(i % 5)]) for i in range(400)]
    pairs = (combinations(map(footprint, scene.objects), 2) for scene in scenes)
    want = [any(a.intersects(b) for a, b in each) for each in pairs]
    assert [interpenetrates(scene, ROUND) for scene in scenes] == want and 80 < sum(want) < 320


def test_the_tests_tell_layouts_apart_and_copies_are_found():
    first, second = true_layouts(150, "train"), true_layouts(150, "val")
    assert min(test.p for test in compare_layouts(first, second).values()) > 0.01
    for name, wrong in {
        "counts": [scene.remove(0).remove(0) for scene in first],
        "classes": [s.remove(0).add(replace(s.objects[0], label="cube")) for s in first],
        "sizes": [changed(s, lambda *box: (*box[:3], 1, 1, 1, 0)) for s in first],
        "x": [changed(s, lambda x, *rest: (x + 0.6, *rest)) for s in first],
        "spacing": [changed(s, lambda x, y, *rest: (0.7 * x, 0.7 * y, *rest)) for s in first],
    }.items():
        assert compare_layouts(wrong, second)[name].p < 0.01, name

    copy = changed(first[0], lambda x, y, *rest: (-y + 0.05, x, *rest))
    scenes = [replace(copy, objects=copy.objects[::-1]), second[0], replace(copy, objects=())]
    near, far, none = nearest_layouts(scenes, first).tolist()
    assert near == pytest.approx(0.05, abs=1e-3) and far > 0.5 and none == math.inf


@pytest.mark.slow
def test_500_samples_are_possible_and_like_generated_scenes():
    """The true layouts of a quarter of the training images stand in for the found scenes."""
    training, unseen = true_layouts(1500, "train"), true_layouts(500, "val")
    figures = score_prior(training=training, unseen=unseen, render=False, redraw=False)
    assert figures["valid"] >= 90 and figures["copies"] == 0
    assert figures["nearest"] > 0.95 * figures["nearest_unseen"]
    assert min(figures["tests"][name].p for name in ("counts", "classes", "sizes", "x", "y")) > 0.01
