"""A picture as people have it is found as the plain one is, or is refused with the reason."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_pil_image

from diffpillars import Camera, SyntheticClevr, UnexplainedImage, load_image
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.datasets.clevr.records import NOMINAL_CAMERA
from diffpillars.datasets.clevr.tracing import trace
from diffpillars.images import as_image, to_bytes
from diffpillars.models.scenes.diffusion_pillars.pictures.margins import picture_window
from diffpillars.models.scenes.diffusion_pillars.pictures.tone import toned, untoned
from tools import score_pictures
from tools.picture_forms import Picture
from tools.score_pictures import FORMS, is_right, outcome


@pytest.fixture(scope="module")
def sample():
    return SyntheticClevr(1, "forms", samples=4, objects=(6, 6))[0]


@pytest.fixture(scope="module")
def any_sizes():
    scenes = SyntheticClevr(3, "forms", size=(240, 160), samples=8, objects=(5, 7), continuous=1)
    return list(scenes)


def in_form(sample, form):
    plain = Picture(to_pil_image(to_bytes(sample.image)), sample.camera)
    return FORMS[form](plain, random.Random(0))


@pytest.mark.parametrize(
    ("form", "window"),
    [
        ("unchanged", (0, 0, 480, 320)),
        ("white border of 6 pixels", (6, 6, 480, 320)),
        ("black border of 1 pixel", (1, 1, 480, 320)),
        ("black bars at the sides", (44, 0, 480, 320)),
        ("padded to a square in black", (0, 80, 480, 320)),
        ("transparent margins", (30, 20, 480, 320)),
    ],
)
def test_margins_are_found_to_the_pixel(form, window, sample):
    assert picture_window(as_image(in_form(sample, form).image)) == window


def test_a_border_changes_only_the_cameras_principal_point(bundled, sample):
    plain = bundled.reconstruct(in_form(sample, "unchanged").image)
    framed = bundled.reconstruct(in_form(sample, "white border of 6 pixels").image)
    torch.testing.assert_close(framed.boxes, plain.boxes, atol=1e-3, rtol=0)
    assert framed.camera.size == (332, 492)
    assert framed.camera.principal == pytest.approx(np.add(plain.camera.principal, 6))


@pytest.mark.parametrize(
    "form",
    [
        "black bars at the sides",
        "Matplotlib figure",
        "screenshot as JPEG",
        "18% darker",
        "18% brighter",
        "gamma 1.4",
        "warmer",
        "darker, with a border, as JPEG",
        "crop of 320 × 320, darker, with a border",
        "true camera, Matplotlib figure",
        "true camera, 18% darker",
    ],
)
def test_the_true_scene_is_found(form, bundled, sample):
    assert outcome(bundled, sample, form) == "right"


def test_a_tone_curve_is_a_gain_or_a_gamma_and_can_be_undone():
    image = 0.2 + 0.5 * torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))
    gain = torch.tensor([0.8, 1, 1, 1, 1]).log()
    torch.testing.assert_close(toned(image, gain), 0.8 * image)
    gamma = torch.tensor([0.45**0.4, 1, 1, 1.4, 1.4]).log()
    torch.testing.assert_close(toned(image, gamma), image**1.4)
    curve = torch.tensor([-0.1, 0.05, -0.05, 0.2, -0.1])
    torch.testing.assert_close(untoned(toned(image, curve), curve), image)


@pytest.mark.parametrize("form", ["crop of 240 × 160, enlarged", "crop of 192 × 192"])
def test_a_small_crop_is_refused_with_the_reason(form, bundled, sample):
    with pytest.raises(UnexplainedImage, match="small part"):
        bundled.reconstruct(in_form(sample, form).image)


def test_objects_of_any_size_get_their_sizes(bundled, any_sizes):
    for sample in any_sizes:
        found = bundled.reconstruct(sample.image)
        heights = found.boxes[:, 5].sort().values
        true_heights = sample.scene.boxes[:, 5].sort().values
        torch.testing.assert_close(heights, true_heights, atol=0, rtol=0.04)


def test_a_crop_of_objects_of_any_size_is_refused(bundled, any_sizes):
    with pytest.raises(UnexplainedImage, match="does not show how large the objects are"):
        bundled.reconstruct(any_sizes[0].image[:, :, 30:210])


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("camera 10° too high", r"by (3[5-9]|4[01])° where the picture shows (2[5-9]|3[01])°"),
        ("camera 10° too low", r"by (1[5-9]|2[01])° where the picture shows (2[5-9]|3[01])°"),
        ("focal length 25% too long", r"magnifies 1\.2\d times"),
        ("focal length 25% too short", r"magnifies 0\.7\d times"),
    ],
)
def test_a_wrong_camera_is_refused_with_its_error(form, reason, bundled, sample):
    with pytest.raises(UnexplainedImage, match=reason):
        bundled.reconstruct(*in_form(sample, form))


@pytest.mark.parametrize(("azimuth", "elevation"), [(0, 10), (0, -8), (30, 0)])
def test_the_true_camera_of_an_unusual_view_is_accepted(azimuth, elevation, bundled):
    _, (shot,) = SyntheticClevr(1, "forms", size=(240, 160), objects=(4, 4)).describe(0)
    camera = shot.camera.orbit(azimuth, elevation)
    (image,) = trace([shot._replace(camera=camera)], samples=4).image
    assert bundled.reconstruct(image, camera).camera == camera


def test_the_nominal_camera_and_that_of_a_small_crop_are_accepted(bundled):
    image = load_image(DEMO_IMAGE)
    assert bundled.reconstruct(image, NOMINAL_CAMERA).objects
    camera = Camera.load(DEMO_CAMERA).cropped(120, 60, 240, 160)
    assert bundled.reconstruct(image[:, 60:220, 120:360], camera).objects


def test_the_score_rejects_a_scene_that_is_wrong_in_any_way(sample):
    true = sample.scene
    needed = torch.ones(len(true.objects), dtype=torch.bool)
    assert is_right(true, true, needed)
    assert not is_right(true.remove(0), true, needed)
    assert not is_right(true.move(0, dx=1.0), true, needed)
    renamed = replace(true.objects[0], label="cone")
    assert not is_right(replace(true, objects=(renamed, *true.objects[1:])), true, needed)


@pytest.mark.slow
def test_the_targets_on_official_images(official, capsys):
    forms = "6 pixels", "black bars", "18%", "192 × 192", "10° too high"
    score_pictures.main(official / "CLEVR_v1.0", "train", limit=10, forms=forms)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 7
    assert sum(int(row[2]) for row in rows) <= 0.03 * 70
    assert sum(int(row[1]) for row in rows) >= 0.9 * 50
