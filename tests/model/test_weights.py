"""The bundled weights, and the file format."""

from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from diffpillars import Camera, DiffusionPillars, InputError, load_image
from diffpillars.cli.demo import CAMERA, IMAGE
from diffpillars.data.clevr import Clevr
from diffpillars.data.clevr_look import trace
from diffpillars.data.samples import View
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.metrics.images import psnr
from diffpillars.models.diffusion_pillars.model import BUNDLED_WEIGHTS
from dp_kernels import box_iou_3d


@pytest.fixture(scope="module")
def scene(bundled):
    return bundled.reconstruct(load_image(IMAGE), Camera.load(CAMERA))


def test_the_bundled_file_is_small_and_half_precision():
    assert BUNDLED_WEIGHTS.stat().st_size <= 25e6
    assert {t.dtype for t in load_file(BUNDLED_WEIGHTS).values()} == {torch.float16, torch.int64}


def test_the_demo_image_comes_with_its_official_camera(official):
    dataset = Clevr(official / "CLEVR_v1.0", "train")
    names = [record.image_filename for record in dataset.records]
    view = dataset[names.index("CLEVR_train_000400.png")].view
    assert torch.equal(view.image, load_image(IMAGE))
    assert_close(view.truth.camera.projection(), Camera.load(CAMERA).projection())


def test_an_edited_scene_renders_as_the_tracer_draws_it(bundled):
    """Moves the detected objects to their places in a traced edit, seen from the edit's camera."""
    source, gains = SyntheticClevr(6, "val", 99, (192, 128), edits=True), []
    for index in range(len(source)):
        record, shots = source.describe(index)
        before, after = record.truth(record.camera), record.edit.truth(record.edit.camera)
        images = trace(shots, samples=16).image
        found = bundled.reconstruct(images[0], before.camera)
        twins = box_iou_3d(found.boxes, before.boxes).argmax(dim=1)
        moved = [
            replace(item, box=after.objects[j].box)
            for item, j in zip(found.objects, twins, strict=True)
            if j < len(after.objects)
        ]
        edited = bundled.render(replace(found, objects=moved), after.camera)
        gains.append([psnr(image, View(images[1], after))[1] for image in (edited, images[0])])
    rendered, unedited = torch.tensor([pair for pair in gains if pair[0]]).mean(dim=0)
    assert rendered > 24 and rendered > unedited + 5


def test_removing_every_object_leaves_the_bare_floor(bundled, scene):
    floor = bundled.render(replace(scene, objects=()))
    assert floor.shape == (3, 320, 480)
    assert (floor.amax(dim=0) - floor.amin(dim=0)).max() < 0.1


@pytest.mark.gpu
def test_the_gpu_finds_and_draws_the_same_scene(bundled, scene):
    model = DiffusionPillars.from_pretrained().cuda()
    found = model.reconstruct(IMAGE, scene.camera)
    assert box_iou_3d(found.boxes, scene.boxes).amax(dim=0).min() > 0.99
    assert_close(model.render(scene).cpu(), bundled.render(scene), rtol=0, atol=0.01)


def test_scenes_that_these_weights_cannot_render(bundled, scene):
    item = scene.objects[0]
    for spoiled, says in [
        ("scene.json", "must be a Scene, got str"),
        (replace(scene, weights="other"), "made by weights other"),
        (scene.add(replace(item, label="cone")), "unknown label 'cone'"),
        (scene.add(replace(item, appearance=(1.0,))), "must have 32 values, got 1"),
        (replace(scene, camera=scene.camera.resized(500, 20)), "fourfold"),
    ]:
        with pytest.raises(InputError, match=says):
            bundled.render(spoiled)
    for call, first in ((bundled.render, scene), (bundled.reconstruct, IMAGE)):
        with pytest.raises(InputError, match="must be a Camera, got Tensor"):
            call(first, scene.camera.projection())
    with pytest.raises(InputError, match="480 x 320, but its camera is 96 x 64"):
        bundled.reconstruct(IMAGE, scene.camera.resized(96, 64))


def test_saving_again_changes_nothing(bundled, tmp_path):
    bundled.save(tmp_path / "copy.safetensors")
    again = DiffusionPillars.from_pretrained(tmp_path / "copy.safetensors")
    assert (again.fingerprint, again.config) == (bundled.fingerprint, bundled.config)


@pytest.mark.parametrize(
    ("key", "old", "new", "says"),
    [
        ("format_version", "1", "2", "format_version is 2"),
        ("config", '"appearance":32', '"appearance":16', "do not fit its config"),
        ("config", '"output":"x0"', '"output":"eps"', "'eps'"),
    ],
)
def test_bad_metadata(key, old, new, says, tmp_path):
    with safe_open(BUNDLED_WEIGHTS, "pt") as file:
        metadata = file.metadata()
    metadata[key] = metadata[key].replace(old, new)
    save_file(load_file(BUNDLED_WEIGHTS), tmp_path / "bad", metadata)
    with pytest.raises(InputError, match=says):
        DiffusionPillars.from_pretrained(tmp_path / "bad")


def test_one_flipped_bit_is_noticed(tmp_path):
    data = bytearray(BUNDLED_WEIGHTS.read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(InputError, match="corrupt"):
        DiffusionPillars.from_pretrained(tmp_path / "bad")
