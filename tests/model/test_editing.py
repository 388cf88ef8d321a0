"""Edits of several objects, from Python and from `diffpillars render`."""

import math
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from shapely import Polygon
from torch.testing import assert_close

from diffpillars import Camera, InputError, editing, load_image, save_animation
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.datasets.clevr.evaluation import true_edits
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.datasets.clevr.tracing import TraceInput, trace
from diffpillars.images import as_image
from dp_kernels.convert import to_corners


def truth(seed):
    record, _ = SyntheticClevr(1, seed=seed, objects=(3, 8)).describe(0)
    return record.truth(record.camera)


def overlaps(scene):
    footprints = [Polygon(corners[:4, :2].tolist()) for corners in to_corners(scene.boxes)]
    pairs = combinations(enumerate(footprints), 2)
    return {(i, j) for (i, a), (j, b) in pairs if a.intersects(b)}


@settings(max_examples=20)
@given(st.integers(0, 99), st.floats(0.1, 20))
def test_scattered_objects_stay_near_apart_and_in_the_area(seed, distance):
    scene = truth(seed)
    moved = editing.scatter(scene, distance, seed=seed)
    offsets = (moved.boxes - scene.boxes).norm(dim=1)
    assert 0 < offsets.max() <= distance + 1e-5 and moved.boxes[:, :2].abs().max() <= 3 + 1e-5
    assert overlaps(moved) <= overlaps(scene)
    assert moved == editing.scatter(scene, distance, seed=seed)
    assert editing.scatter(scene, distance, [1]).remove(1) == scene.remove(1)


@pytest.mark.parametrize("count", range(16))
def test_scenes_of_any_count(count):
    scene, donor = truth(count), truth(99)
    filled = editing.populate(scene, count, [donor], seed=count)
    assert (
        len(filled.objects) == count
        and filled.objects[: len(scene.objects)] == scene.objects[:count]
    )
    assert overlaps(filled) <= overlaps(scene)
    kinds = {(item.label, item.box[2:]) for item in donor.objects}
    assert all((item.label, item.box[2:]) in kinds for item in filled.objects[len(scene.objects) :])


def test_a_borrowed_object_keeps_its_place_if_that_is_free():
    scene = truth(1)
    assert editing.borrow(replace(scene, objects=()), scene, 2).objects == (scene.objects[2],)
    crowded = editing.borrow(scene, scene, 2)
    assert crowded.objects[-1].box[2:] == scene.objects[2].box[2:]
    assert overlaps(crowded) == overlaps(scene)


def test_edits_that_cannot_be_made():
    scene = replace(truth(1), weights="these")
    for edit, says in [
        (lambda: editing.borrow(scene, replace(scene, weights="those"), 0), "mean nothing"),
        (lambda: editing.populate(replace(scene, objects=()), 1), "no object to copy"),
        (lambda: editing.populate(scene, 999), "no room"),
        (lambda: editing.scatter(scene, math.nan), "must be finite"),
        (lambda: editing.between(scene, scene.remove(0), 0.5), "the same objects"),
    ]:
        with pytest.raises(InputError, match=says):
            edit()


def test_true_edits_keep_the_detectors_errors():
    record, _ = SyntheticClevr(1, objects=(5, 5)).describe(0)
    exact = record.truth(record.camera)
    ghost = replace(exact.objects[0], box=(9, 9, 1, 1, 1, 1, 0))
    found = replace(exact, objects=editing.move_all(exact, dx=0.05).objects[::-1]).add(ghost)
    edits = true_edits(record, found, (16, 24), torch.device("cpu"))

    moved, view = edits["moved"]
    assert moved.objects[-1] == ghost and (view.scene.boxes - exact.boxes).norm(dim=1).min() > 0.1
    assert_close(moved.boxes[:5].flip(0), editing.move_all(view.scene, dx=0.05).boxes)
    kept = [record.objects[4 - found.objects.index(i)] for i in edits["removed"].scene.objects[:-1]]
    want = trace([TraceInput(kept, record.camera.resized(24, 16), 0, record.lamps)], 128).image[0]
    assert len(kept) == 2
    assert_close(edits["removed"].truth.image, want, rtol=0, atol=0.05)
    orbited, view = edits["new_view"]
    assert orbited.camera in (record.camera.orbit(30), record.camera.orbit(-30))
    assert view.camera == orbited.camera.resized(24, 16)


@pytest.fixture
def small(cli, bundled):
    """The demo's scene, as a.json, with a small camera."""
    scene = bundled.reconstruct(DEMO_IMAGE, Camera.load(DEMO_CAMERA))
    scene = replace(scene, camera=scene.camera.resized(192, 128))
    scene.save("a.json")
    return scene


def assert_shows(picture, want):
    assert_close(as_image(picture), want, rtol=0, atol=0.51 / 255)


def test_the_command_edits_as_python_does(cli, small, bundled):
    donor = editing.move_all(small, dy=0.3)
    donor.save("b.json")
    line = "--move 0 1 -0.5 --move all 0.2 0 --rotate 1 20 --remove 2 --remove -1 --add b.json 3"
    cli(f"render {line} --count 9 --pool b.json --orbit -20 --device cpu a.json --out work")
    want = editing.move_all(small.move(0, 1, -0.5), 0.2).rotate(1, 20).remove(-1).remove(2)
    want = editing.populate(editing.borrow(want, donor, 3), 9, [donor])
    assert_shows("work/a.png", bundled.render(want, small.camera.orbit(-20)))


def test_several_orbits_and_heights_make_a_grid(cli, small, bundled):
    cli("render a.json --out work --orbit 0 --orbit 90 --elevation 0 --elevation 20 --device cpu")
    grid = load_image("work/a.png")
    assert grid.shape == (3, 256, 384)
    assert_shows(grid[:, 128:, :192], bundled.render(small, small.camera.orbit(0, 20)))


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ("--orbit 360 --elevation 10", lambda s: replace(s, camera=s.camera.orbit(120, 10))),
        ("--move 0 1 0 --remove 1", lambda s: s.move(0, dx=0.5).remove(1)),
    ],
)
def test_animations(cli, small, bundled, options, second):
    cli(f"render a.json --out work --frames 3 --format png --device cpu {options}")
    with Image.open("work/a.png") as file:
        frames = [as_image(frame) for frame in ImageSequence.Iterator(file)]
    assert len(frames) == 3
    assert_shows(frames[1], bundled.render(second(small)))


@pytest.mark.parametrize("suffix", ["gif", "webp", "PNG"])
def test_an_animation_loops_through_its_frames(suffix, tmp_path):
    frames = [torch.full((3, 8, 12), level) for level in (0.2, 0.4, 0.8)]
    save_animation(iter(frames), tmp_path / f"a.{suffix}")
    with Image.open(tmp_path / f"a.{suffix}") as file:
        assert file.info["loop"] == 0
        assert_close([as_image(f) for f in ImageSequence.Iterator(file)], frames, rtol=0, atol=0.01)
    with pytest.raises(InputError, match="frames of one size"):
        save_animation([frames[0], frames[0].mT], tmp_path / f"b.{suffix}")


def test_a_gif_keeps_the_colours_of_small_objects(tmp_path):
    image = load_image(DEMO_IMAGE)
    save_animation([image, image.flip(2)], tmp_path / "a.gif")
    errors = torch.nn.functional.avg_pool2d(load_image(tmp_path / "a.gif") - image, 4)
    assert errors.abs().max() < 0.03


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--remove 7", "a.json: there is no object 7 in a scene of 7"),
        ("--add a.json 9", "there is no object 9"),
        ("--add b.json 0", "b.json: no such file"),
        ("--move all nan 0", "must be finite"),
        ("--count -1", "count must be between"),
        ("--pool a.json", "--pool goes with --count"),
        ("--frames 5", "nothing moves"),
        ("--format webp", "--format goes with --frames"),
        ("--frames 0", "--frames must be between"),
        ("--frames 1000" + " --orbit 9" * 30, "over the limits"),
    ],
)
def test_mistaken_edits_write_nothing(cli, small, options, says):
    assert says in cli(f"render a.json --out work {options}", fails=True)
    assert not Path("work").exists()


def test_labels_may_be_in_any_case(bundled, cli, tmp_path):
    scene = bundled.reconstruct("a.png")
    shouted = replace(scene, objects=[replace(x, label=x.label.upper()) for x in scene.objects])
    assert bundled.adopt(shouted) == scene
    shouted.save("mine/val/a.json")
    (tmp_path / "a.png").rename("mine/val/a.png")
    assert '"ap_3d": 100' in cli("evaluate --data mine --no-render --json")
