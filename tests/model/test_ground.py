"""The presets that take depth from a ground at z = 0 give it up if the boxes do not stand on it."""

from dataclasses import replace

import pytest
import torch

from diffpillars import Camera, Instances, Sample, SyntheticClevr, build_model, preset, train
from diffpillars.models.base import Model
from diffpillars.models.catalog import presets
from diffpillars.structures import geometry
from diffpillars.training.run import _model_and_data, make_run

CAMERA = Camera.look_at((0, -20, 12), focal=120, width=64, height=32)
GROUNDED = [name for name, make in presets().items() if vars(make().model).get("ground") == 0]
QUICK = {"imagenet": False, "batch_size": 1, "device": "cpu", "precision": "fp32"}


def scenes(*bottoms):
    """A cube of side 1 in each image, with its bottom at one of these heights."""
    samples = []
    for bottom in bottoms:
        cube = Instances(torch.tensor([[0, 0, bottom + 0.5, 1, 1, 1, 0]]), torch.tensor([0]))
        depth = torch.ones(CAMERA.size)
        samples.append(Sample(torch.rand(3, *CAMERA.size), CAMERA, cube, ("cube",), depth=depth))
    return samples


def small(name, **changes):
    changes = {f"model.{field}": value for field, value in changes.items()}
    return preset(name).override({"model.image_size": (64, 32), "model.head_width": 16} | changes)


def starting_model(recipe, data):
    return _model_and_data(make_run(recipe, data=data, **QUICK))[0]


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(Model, "visualize", lambda *_: None)


@pytest.mark.parametrize("name", GROUNDED)
def test_floating_boxes_are_noticed_and_no_ground_is_assumed(name, capsys):
    assert starting_model(small(name), scenes(0, 0.5, 2, -1)).config.ground is None
    assert "3 of 4 boxes do not stand on a ground at z = 0" in capsys.readouterr().err


def test_standing_boxes_keep_the_ground_despite_noise_and_a_stray(capsys):
    for data in (SyntheticClevr(4, samples=1), scenes(*[0.1, -0.1] * 10, 3)):
        assert starting_model(small("clevr-gupnet"), data).config.ground == 0
    assert "ground" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["clevr-dd3d", "clevr-monoflex"])
def test_without_the_ground_the_first_depths_are_the_datas(name):
    """Also from weights that had a ground, whose depths are corrections to the ground's."""
    data = scenes(1, 2, 3)
    model = starting_model(small(name, min_score=0), data)
    model.load_matching(build_model(small(name).model))
    if name == "clevr-monoflex":  # so that it trusts this depth, and not those of its keypoints
        torch.nn.init.constant_(model.heads["depth_log_sigma"].output.bias, -5)
    found = model.reconstruct(data[0].image, CAMERA).boxes[None, :, :3]
    true = data[1].instances.boxes[None, :, :3]
    got, want = (
        geometry.project_points(x, CAMERA.projection()[None])[..., 2] for x in (found, true)
    )
    assert got.median().item() == pytest.approx(want.item(), rel=0.1)


def test_a_ground_that_the_user_gave_is_kept_with_a_warning(capsys):
    assert starting_model(small("clevr-gupnet", ground=1.0), scenes(1, 3)).config.ground == 1
    assert "1 of 2 boxes do not stand on a ground at z = 1" in capsys.readouterr().err


def test_a_resumed_run_keeps_what_it_chose(tmp_path):
    recipe = small("clevr-dd3d")
    options = {"data": scenes(1, 2), "resume": True, **QUICK}
    first = train(recipe, out=tmp_path / "new", steps=1, **options)
    assert first.config.ground is None
    assert train(recipe, out=tmp_path / "new", steps=2, **options).config == first.config

    assuming = replace(recipe, model=build_model(recipe.model))  # as earlier releases trained it
    train(assuming, out=tmp_path / "old", steps=1, **options)
    assert train(recipe, out=tmp_path / "old", steps=2, **options).config.ground == 0
