"""The figures of DiffusionPillars' supplement."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from diffpillars import DiffusionPillars, InputError, load_model
from diffpillars.datasets.clevr import SyntheticClevr
from diffpillars.diffusion.denoiser import Denoiser, DiffusionConfig
from diffpillars.experiments import draw_figures, reconstruction_figures
from diffpillars.experiments.denoising_figures import denoising_figures, recorded
from diffpillars.experiments.reconstruction_figures import FIGURES, Reconstructor, plan_cell
from diffpillars.io.weights import BUNDLED_PRIOR
from diffpillars.nn.unet import UNetConfig
from tests.model.helpers import miniature

SCENES = SyntheticClevr(2, "test", size=(192, 128), samples=4)


@pytest.fixture(scope="module")
def reconstructor():
    model = load_model("paper")
    return Reconstructor(model, model.inference_options(steps=2))


@pytest.fixture
def cells(monkeypatch):
    """Makes a figure the tensor ``[rows, columns, 3, H, W]`` of its cells."""

    def stacked(rows, *_):
        return torch.stack([pictures for _, pictures in rows])

    monkeypatch.setattr(reconstruction_figures, "contact_sheet", stacked)


def test_the_command_writes_every_picture(cli):
    line = "figures --weights paper --rows 1 --steps 2 --out figures"
    assert "8 pictures" in cli(line)
    assert {path.name for path in Path("figures").glob("[!.]*.jpg")} == {*FIGURES, "denoising.jpg"}
    with Image.open("figures/denoising.gif") as animation:
        assert animation.n_frames == 4  # two steps of each chain
    assert "already exists" in cli(line, fails=True)


def test_bad_input_is_refused_before_anything_is_written(reconstructor, tmp_path):
    with pytest.raises(InputError, match="between 1 and 2, got 3"):
        draw_figures(reconstructor.model, SCENES, out=tmp_path / "out", rows=3)
    with pytest.raises(InputError, match="not a ScenePrior's"):
        draw_figures(BUNDLED_PRIOR, SCENES, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_layouts_panel_shows_each_true_object_in_its_place_and_colour(reconstructor):
    found = reconstructor.reconstruct(SCENES, 0)
    panel = plan_cell(reconstructor.classes(found.maps.layout[0]), found.sample.image)
    channel_of = {"cube": 0, "sphere": 1, "cylinder": 2}
    for item in found.sample.scene.objects:
        x, y = item.box[:2]
        color = panel[:, int(64 - 16 * y), int(96 + 16 * x)]
        assert color.argmax() == channel_of[item.label]
        assert color.max() > 0.3


def test_the_recorded_chain_goes_from_noise_to_the_render(reconstructor):
    model = reconstructor.model
    scene = reconstructor.reconstruct(SCENES, 0).scene
    with recorded(model.renderer, torch.clone) as steps:
        image = model.render(scene, scene.camera, steps=4)
    assert [step.t for step in steps] == [1000, 750, 500, 250]
    assert steps[0].noisy.std() == pytest.approx(1, abs=0.02)
    assert_close(steps[-1].estimate.clamp(-1, 1), 2 * image - 1)
    model.render(scene, steps=1)
    assert len(steps) == 4


def test_the_compositions_cover_more_of_the_floor_with_each_count(reconstructor, cells):
    scenes = [reconstructor.reconstruct(SCENES, index) for index in range(2)]
    renders = FIGURES["figure-8.jpg"](reconstructor, scenes)[:, 1:]
    is_changed = (renders - renders[:, :1]).abs().amax(dim=2) > 0.15
    assert (is_changed.sum(dim=(2, 3)).diff(dim=1) > 0).all()


def test_a_long_chain_is_recorded_at_every_50th_timestep_and_the_last():
    model = Denoiser(DiffusionConfig(UNetConfig((8,), 1)), 1, 1, limit=1)
    with torch.no_grad(), recorded(model, torch.clone) as steps:
        model.sample(torch.zeros(1, 1, 2, 2), [0], 100, "ancestral")
    assert [step.t for step in steps] == [*range(1000, 0, -50), 10]


def test_a_model_that_finds_nothing_in_a_wide_image_is_drawn_too(cells):
    model = DiffusionPillars(miniature("clevr-paper").model).eval()
    reconstructor = Reconstructor(model, model.inference_options(steps=1))
    wide = SyntheticClevr(1, size=(160, 90), samples=1)
    still, _ = denoising_figures(reconstructor, wide, 0)
    assert still.shape[-2:] == (108, 192)
    found = reconstructor.reconstruct(wide, 0)
    assert not found.scene.objects
    for draw in FIGURES.values():
        assert draw(reconstructor, [found]).isfinite().all()
