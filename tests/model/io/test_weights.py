"""The bundled weights, and the file format."""

import re
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from diffpillars import Camera, DiffusionPillars, InputError, Scene, load_image, load_model
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.datasets.clevr.dataset import Clevr
from diffpillars.files import read_tensors, write_tensors
from diffpillars.io.weights import BUNDLED_WEIGHTS, FORMAT_VERSION, NAMED_WEIGHTS
from diffpillars.metrics.images import quality
from diffpillars.structures import Sample
from dp_kernels import box_iou_3d
from tests import DATA
from tests.model.helpers import miniature


@pytest.fixture(scope="module")
def scene(bundled):
    return bundled.reconstruct(load_image(DEMO_IMAGE), Camera.load(DEMO_CAMERA))


def test_the_bundled_file_is_small_and_half_precision():
    """The weights "paper" have a limit of their own, in test_paper_method.py."""
    assets = {*BUNDLED_WEIGHTS.parent.rglob("*")} - {NAMED_WEIGHTS["paper"]}
    assert sum(path.stat().st_size for path in assets) <= 25e6
    assert {t.dtype for t in load_file(BUNDLED_WEIGHTS).values()} == {torch.float16, torch.int64}


def test_the_demo_image_comes_with_its_official_camera(official):
    dataset = Clevr(official / "CLEVR_v1.0", "train")
    names = [record.image_filename for record in dataset.records]
    view = dataset[names.index("CLEVR_train_000400.png")]
    assert torch.equal(view.image, load_image(DEMO_IMAGE))
    assert_close(view.camera.projection(), Camera.load(DEMO_CAMERA).projection())


def test_a_scene_by_the_earlier_bundled_weights_still_shows_its_image(bundled, scene):
    old = Scene.load(DATA / "scene-0.2.0.json")
    adopted = bundled.adopt(old)
    assert old.weights != adopted.weights == bundled.fingerprint
    assert torch.equal(adopted.boxes, old.boxes) and adopted.labels == old.labels
    view = Sample.from_scene(load_image(DEMO_IMAGE), scene)
    untranslated = quality(bundled.render(replace(old, weights=None)), view)
    translated = quality(bundled.render(old), view)  # the earlier weights scored 33.6 and 28.3
    assert translated.psnr > max(34, untranslated.psnr + 1) and translated.psnr_objects > 30
    assert not bundled.adopt(replace(old, objects=())).objects


@pytest.mark.parametrize(("width", "drawn"), [(96, 192), (288, 288), (960, 480)])
def test_renders_are_drawn_at_the_cameras_width_within_limits(bundled, scene, width, drawn):
    camera = scene.camera.resized(width, width * 2 // 3)
    assert bundled.pillars(scene, camera).shape[1:] == (drawn * 2 // 3, drawn)


def test_the_lamps_are_found_and_light_the_render(bundled, generated):
    views = [Clevr(generated, "val").read(i) for i in range(6)]
    scenes = [bundled.reconstruct(view.image, view.camera) for view in views]
    errors = [s.lamp_positions - v.scene.lamp_positions for s, v in zip(scenes, views, strict=True)]
    assert torch.stack(errors)[:, :3].square().mean().sqrt() < 0.25  # guessing gives 0.58
    lit, usual = (
        fmean(
            quality(bundled.render(change(s)), v).psnr for s, v in zip(scenes, views, strict=True)
        )
        for change in (replace, partial(replace, lamps=()))
    )
    assert lit > usual + 2


def test_removing_every_object_leaves_the_bare_floor(bundled, scene):
    floor = bundled.render(replace(scene, objects=()))
    assert floor.shape == (3, 320, 480)
    assert (floor.amax(dim=0) - floor.amin(dim=0)).max() < 0.1


@pytest.mark.gpu
def test_the_gpu_finds_and_draws_the_same_scene(bundled, scene):
    model = DiffusionPillars.from_pretrained().cuda()
    found = model.reconstruct(DEMO_IMAGE, scene.camera)
    assert box_iou_3d(found.boxes, scene.boxes).amax(dim=0).min() > 0.99
    model.infers_in_bf16 = False
    differs = (model.render(scene).cpu() - load_model(precision="fp32").render(scene)).abs() > 0.01
    assert differs.float().mean() < 1e-3  # rounding decides a few rays that graze an edge


def test_scenes_that_these_weights_cannot_render(bundled, scene):
    item = scene.objects[0]
    for spoiled, says in [
        ("scene.json", "must be a Scene, got str"),
        (replace(scene, weights="other"), "made by weights other"),
        (scene.add(replace(item, label="cone")), "unknown label 'cone'"),
        (scene.add(replace(item, appearance=(1.0,))), "must have 32 values, got 1"),
        (replace(scene, lamps=scene.lamps[:2]), "knows 4 lamps, got 2"),
        (replace(scene, camera=scene.camera.resized(500, 20)), "fourfold"),
    ]:
        with pytest.raises(InputError, match=says):
            bundled.render(spoiled)
    for call, first in ((bundled.render, scene), (bundled.reconstruct, DEMO_IMAGE)):
        with pytest.raises(InputError, match="must be a Camera, got Tensor"):
            call(first, scene.camera.projection())
    with pytest.raises(InputError, match="480 x 320, but its camera is 96 x 64"):
        bundled.reconstruct(DEMO_IMAGE, scene.camera.resized(96, 64))


def test_weights_whose_config_predates_some_fields_load(tmp_path):
    model = DiffusionPillars(miniature().model)
    model.save(tmp_path / "old")
    tensors, metadata = read_tensors(tmp_path / "old", FORMAT_VERSION)
    added = r',"(solids":{.*?}|(render_zoom|pixel_width|lamps|box_beta)":[\d.]+)'
    config, count = re.subn(added, "", metadata["config"])
    assert count == 6
    write_tensors(tmp_path / "old", tensors, **metadata | {"config": config})
    assert DiffusionPillars.from_pretrained(tmp_path / "old").config == model.config


def test_saving_again_changes_nothing(bundled, tmp_path):
    bundled.save(tmp_path / "copy.safetensors")
    again = DiffusionPillars.from_pretrained(tmp_path / "copy.safetensors")
    assert (again.fingerprint, again.config) == (bundled.fingerprint, bundled.config)


@pytest.mark.parametrize(
    ("key", "old", "new", "says"),
    [
        ("format_version", "1", "4", "format_version is 4"),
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
