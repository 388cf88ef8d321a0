"""A picture that comes alone gets an estimated camera, and one that is not CLEVR's is refused."""

import json
import math
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from diffpillars import (
    Camera,
    Clevr,
    InputError,
    Scene,
    SyntheticClevr,
    UnexplainedImage,
    build_model,
    detect,
    load_image,
    preset,
    save_image,
)
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.datasets.clevr.records import NOMINAL_CAMERA
from diffpillars.structures.geometry import project_boxes
from tools import fit_camera


def pose(camera):
    distance = math.hypot(*camera.position)
    return distance, math.degrees(math.asin(camera.position[2] / distance))


def counts_inside(scene):
    """Of each class, among the objects whose boxes lie wholly in the picture."""
    size, projection = scene.camera.size, scene.camera.projection()[None]
    first, last = project_boxes(scene.boxes[None], projection, size)[0].chunk(2, dim=1)
    is_inside = ((first > 0) & (last < torch.tensor(size[::-1]) - 1)).all(dim=1)
    return Counter(label for label, kept in zip(scene.labels, is_inside, strict=True) if kept)


@pytest.mark.parametrize("size", [(320, 480), (224, 224), (240, 320), (360, 640)], ids=str)
def test_the_camera_of_a_whole_frame_is_found(size, bundled):
    for sample in SyntheticClevr(2, "unseen", size=(240, 160), samples=4):
        sample = sample.resized(size)
        found = bundled.reconstruct(sample.image).camera
        assert found.estimated and found.principal == pytest.approx(sample.camera.principal)
        assert found.focal == pytest.approx(sample.camera.focal)
        assert pose(found)[0] == pytest.approx(pose(sample.camera)[0], abs=0.12)
        assert pose(found)[1] == pytest.approx(pose(sample.camera)[1], abs=0.7)


def test_a_square_crop_keeps_its_objects_whole(bundled):
    image, camera = load_image(DEMO_IMAGE), Camera.load(DEMO_CAMERA)
    true = replace(bundled.reconstruct(image, camera), camera=camera.cropped(80, 0, 320, 320))
    for given in (None, true.camera):
        found = bundled.reconstruct(image[:, :, 80:400], given)
        assert counts_inside(found) == counts_inside(true) and len(found.objects) <= 7
        assert found.camera.focal == pytest.approx((525, 525), rel=0.06)


def test_a_darker_copy_gives_the_same_objects(bundled):
    image = load_image(DEMO_IMAGE)
    plain, darker = bundled.reconstruct_batch({1: image, 2: 0.92 * image}.values())
    assert torch.cdist(plain.boxes[:, :3], darker.boxes[:, :3]).amin(dim=1).max() < 0.15


def test_evaluate_scores_estimated_cameras(cli, generated):
    figures = json.loads(cli("evaluate --no-camera --json --limit 6 --data", generated))
    assert figures["ap_3d"] >= 90 and figures["psnr"] is None


@pytest.mark.slow
def test_the_targets_on_official_images(cli, official, bundled):
    root = official / "CLEVR_v1.0"
    figures = json.loads(cli("evaluate --no-camera --json --split train --limit 60 --data", root))
    assert figures["ap_3d"] >= 95
    data, rng, right = Clevr(root, "train"), random.Random(1), 0
    for sample in map(data.read, range(100, 140)):
        bundled.reconstruct(sample.image)  # which is not refused
        width = rng.randint(288, 480)
        height = rng.randint(math.ceil(0.6 * 480 * 320 / width), 320)
        left, top = rng.randint(0, 480 - width), rng.randint(0, 320 - height)
        true = replace(sample.scene, camera=sample.camera.cropped(left, top, width, height))
        crop = sample.image[:, top : top + height, left : left + width]
        right += counts_inside(bundled.reconstruct(crop, force=True)) == counts_inside(true)
    assert right >= 36


@pytest.mark.parametrize("kind", ["black", "floor grey", "noise", "one pixel", "upside down"])
def test_a_picture_of_something_else_is_refused(kind, bundled):
    image = {
        "black": torch.zeros(3, 320, 480),
        "floor grey": torch.full((3, 100, 390), 0.45),
        "noise": torch.rand(3, 390, 100),
        "one pixel": torch.rand(3, 1, 1),
        "upside down": load_image(DEMO_IMAGE).flip(1),
    }[kind]
    with pytest.raises(UnexplainedImage, match=r"does not look like a CLEVR.*force=True"):
        bundled.reconstruct(image)


def test_street_photos_are_refused(kitti, bundled, tmp_path):
    photos = sorted(kitti.glob("training/image_2/*.png"))
    with pytest.raises(InputError, match="10 of 10 images failed") as info:
        detect(bundled, photos, out=tmp_path)
    assert str(info.value).count("does not look like a CLEVR scene") == 10
    assert not [*tmp_path.glob("*.json")]


def test_a_wrong_camera_is_refused_unless_forced(bundled):
    true = Camera.load(DEMO_CAMERA)
    wrong = replace(true, focal=(262, 262))
    with pytest.raises(UnexplainedImage, match=r"Image 1: The camera does not fit"):
        bundled.reconstruct_batch([DEMO_IMAGE] * 2, [true, wrong])
    assert bundled.reconstruct(DEMO_IMAGE, wrong, force=True).camera == wrong


def test_a_data_sets_wrong_camera_is_refused_unless_forced(bundled, tmp_path):
    camera = replace(Camera.load(DEMO_CAMERA), focal=(680, 680))
    sample = replace(SyntheticClevr(1, samples=1)[0], image=load_image(DEMO_IMAGE), camera=camera)
    with pytest.raises(InputError, match="The camera does not fit"):
        detect(bundled, data=[sample], out=tmp_path)
    assert not [*tmp_path.glob("*.json")]
    assert len(detect(bundled, data=[sample], out=tmp_path, force=True).scenes) == 1


def test_other_weights_get_the_same_camera_and_are_not_judged_by_their_renders(bundled):
    untrained = build_model(preset("clevr-tiny").model)
    assert untrained.reconstruct(DEMO_IMAGE).camera == bundled.reconstruct(DEMO_IMAGE).camera
    untrained.reconstruct(noise := torch.rand(3, 320, 480), Camera.load(DEMO_CAMERA))
    with pytest.raises(UnexplainedImage):
        untrained.reconstruct(noise)


def test_detect_says_that_it_estimated_and_refuses_only_the_bad_image(cli):
    assert "camera was estimated" in cli("detect a.png --out guessed")
    assert json.loads(Path("guessed/a.json").read_text())["camera"]["estimated"] is True
    assert "estimated" not in cli("detect a.png --out known --camera", DEMO_CAMERA)
    shutil.copytree(".", "clevr/images/test", ignore=shutil.ignore_patterns("clevr"))
    assert "estimated" in cli("detect --data clevr --split test --out test")
    assert Scene.load("test/a.json") == Scene.load("guessed/a.json")

    save_image(torch.rand(3, 64, 96), "b.png")
    with pytest.raises(InputError, match=r"b\.png: This does not look like"):
        detect(None, ["a.png", "b.png"], out="both")
    assert [path.name for path in Path("both").glob("*.json")] == ["a.json"]
    assert "Wrote 2 scene" in cli("detect a.png b.png --out both --resume --force")


def test_the_demo_takes_a_picture_of_your_own(cli):
    save_image(load_image("a.png")[:, :, 80:400], "mine.png")
    assert "one was estimated" in cli("demo mine.png --out shown")
    assert Scene.load("shown/scene.json").camera.size == (320, 320)
    assert "replace the input" in cli("demo shown/demo.png --out shown --overwrite", fails=True)
    save_image(torch.rand(3, 64, 96), "b.png")
    assert "pass --force" in cli("demo b.png --out noise", fails=True)
    assert not Path("noise/demo.png").exists()


def test_the_camera_networks_targets_describe_its_window(tmp_path):
    window = NOMINAL_CAMERA.orbit(20, 5).cropped(120, 0, 360, 160)
    pose = 0, math.radians(5), math.radians(20)
    sides = math.log(0.75), math.log(0.5)
    offset = 60 / 480, -80 / 480
    assert fit_camera.targets(window) == pytest.approx([*pose, *sides, *offset], abs=1e-5)
    fit_camera.main(tmp_path / "network", scenes=2, steps=2)
    assert (tmp_path / "network").stat().st_size > 10**6
