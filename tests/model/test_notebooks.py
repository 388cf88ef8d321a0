"""NumPy images, brief printing, pictures and slices."""

import io
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import diffpillars
from diffpillars import Camera, InputError, Sample, Scene, SceneObject, SyntheticClevr, load_image
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.images import as_image
from dp_kernels.convert import to_corners
from tests.model.own_classes import CAMERA, CrateFinder, Crates

PIXELS = np.asarray(Image.open(DEMO_IMAGE).convert("RGB"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x / 255,
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.transpose(2, 0, 1),
        lambda x: np.dstack([x, x[..., 0]]),
        lambda x: x[..., ::-1].copy()[..., ::-1],  # as one turns OpenCV's BGR
    ],
)
def test_numpy_images_are_their_files(convert):
    torch.testing.assert_close(as_image(convert(PIXELS)), load_image(DEMO_IMAGE))


def test_numpy_images_go_wherever_images_do():
    sample = Crates(1)[0]
    pixels = sample.image.permute(1, 2, 0).numpy()
    model = CrateFinder().eval()
    scene = model.reconstruct(sample.image, CAMERA)
    for found in (
        model.reconstruct(pixels, CAMERA),
        *model.reconstruct_batch(pixels[None], CAMERA),
    ):
        torch.testing.assert_close(found.boxes, scene.boxes)
    assert torch.equal(Sample(pixels, CAMERA, sample.instances, sample.classes).image, sample.image)
    assert as_image(PIXELS[..., 0]).shape == (3, 320, 480)
    for bad, says in [
        (PIXELS[..., :2], "H, W, 3"),
        (PIXELS.astype(int), "uint8"),
        (PIXELS * 1.0, "0, 1"),
    ]:
        with pytest.raises(InputError, match=says):
            as_image(bad)
    with pytest.raises(InputError, match="a single image"):
        model.reconstruct_batch(pixels, CAMERA)


def test_a_scene_prints_briefly_and_shows_as_a_table():
    item = SceneObject("<b>", 0.5, (1, 2, 3, 1, 1, 1, 0), appearance=[0.123] * 32)
    scene = Scene(CAMERA, [0.5] * 32, (item, item))
    assert repr(scene) == "<Scene of 2 <b>, seen at 48 x 32>" and "0.123" not in repr(item)
    rows = ElementTree.fromstring(scene._repr_html_()).findall("tr")
    assert [cell.text for cell in rows[2]][:4] == ["1", "<b>", "0.50", "1.00"]


def test_data_sets_are_sliced_printed_and_shown():
    class Own(Crates, diffpillars.DetectionDataset):
        pass

    whole = Own(9)
    part = whole[1:][::3]
    assert repr(part) == "<Own: 3 samples of crate>" and len(repr(part[0])) < 50
    assert torch.equal(part[-1].image, whole[7].image) and len([*part]) == 3 and not len(whole[9:])
    assert Image.open(io.BytesIO(part._repr_png_())).size == (1200, 267)
    scenes = SyntheticClevr(5, size=(48, 32), samples=1)
    assert scenes[-2:][0].scene == scenes[3].scene


def test_one_call_shows_a_render_or_boxes(bundled):
    scene = bundled.reconstruct(PIXELS, Camera.load(DEMO_CAMERA), force=True)
    assert np.abs(np.asarray(bundled.show(scene), float) - PIXELS).mean() < 5
    assert np.array_equal(diffpillars.show(PIXELS), PIXELS)
    is_drawn = (np.asarray(diffpillars.show(PIXELS, scene)) != PIXELS).any(axis=2)
    corners = scene.camera.project(to_corners(scene.boxes).flatten(0, 1))
    assert all(is_drawn[v - 1 : v + 2, u - 1 : u + 2].any() for u, v, _ in corners.long().tolist())
    assert is_drawn.mean() < 0.1
