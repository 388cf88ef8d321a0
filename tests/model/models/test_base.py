"""What a subclass of `Model` is asked for, and what it gets for defining a method."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import diffpillars
from diffpillars import (
    DetectionMixin,
    InputError,
    Model,
    Size,
    Transform,
    build_model,
    load_matching,
    preset,
    train,
)
from diffpillars.models.base import REPLACED_MEMBERS
from diffpillars.structures import Renderer
from tests.model.own_classes import CAMERA, CrateFinder, Crates, FinderConfig, TinyGan

SHORT = {"steps": 2, "batch_size": 2, "device": "cpu", "precision": "fp32"}


def test_a_users_class_gets_the_roles_whose_methods_it_defines():
    class Drawing:
        def render(self, scene, camera=None):
            return torch.zeros(3, *scene.camera.size)

    class Both(Drawing, CrateFinder):
        pass

    assert not issubclass(TinyGan, DetectionMixin | Renderer)
    assert issubclass(CrateFinder, DetectionMixin) and not issubclass(CrateFinder, Renderer)
    model = Both()
    scene = model.reconstruct(Crates(1)[0].image, CAMERA)
    assert isinstance(model, Renderer)
    assert model.adopt(scene).labels == scene.labels == ["crate"]
    assert model.render(scene).shape == (3, 32, 48)


@pytest.mark.parametrize("name", ["clevr-blobgan", "clevr-giraffe", "clevr-prior"])
def test_a_generator_neither_detects_nor_renders_scenes(name, tmp_path):
    model = build_model(preset(name).model)
    assert not isinstance(model, DetectionMixin | Renderer)
    with pytest.raises(InputError, match="finds no objects"):
        diffpillars.detect(model, ["a.png"], out=tmp_path)
    with pytest.raises(InputError, match="cannot render a scene file"):
        diffpillars.render_files(model, ["a.json"], out=tmp_path)


@pytest.mark.parametrize("name", REPLACED_MEMBERS)
def test_a_member_that_nothing_calls_is_refused_with_its_replacement(name):
    mixin = type("Mixin", (), {name: lambda self: None})
    for bases, members in [((Model,), {name: True}), ((mixin, CrateFinder), {})]:
        with pytest.raises(TypeError, match=f"Own.{name} would be ignored: define `"):
            type("Own", bases, members)


def test_a_users_transform_fits_training_and_inference_and_boxes_come_back(tmp_path):
    class Halve(Transform):
        def size(self, camera):
            return Size(camera.height // 2, camera.width // 2)

    class Finder(CrateFinder):
        input_transform = Halve()

        def predict(self, images, projections):
            assert_close(projections[0], CAMERA.projection())
            found = diffpillars.Instances(*super().predict(images, projections))
            return replace(found, boxes_2d=torch.tensor([[[-0.5, -0.5, 47.5, 15.5]]]))

    large = [Crates(2)[i].resized((64, 96)) for i in range(2)]
    model = train(Finder(), data=large, out=tmp_path, **SHORT)
    (found,) = model.predict_images([large[0].image], large[0].camera)
    assert found.scene.camera == large[0].camera
    assert found.instances.boxes_2d.tolist() == [[-0.5, -0.5, 95.5, 31.5]]


def test_a_users_hooks_settle_the_config_and_the_warm_start(tmp_path):
    class WideConfig(FinderConfig):
        pass

    class Heir(CrateFinder):
        schema = WideConfig

        def fit_config(self, setup):
            return setup.earlier or self.config

        def warm_start(self, source):
            tensors = source.state_dict()
            return load_matching(self, tensors | {"conv.bias": tensors["conv.bias"] + 1})

    first = Heir(WideConfig(width=8))
    first.save(tmp_path / "first.safetensors")
    recipe = diffpillars.Recipe(WideConfig(), diffpillars.TrainConfig(learning_rate=0))
    options = {"data": Crates(2), "init": tmp_path / "first.safetensors", **SHORT}
    model = train(recipe, out=tmp_path / "run", **options)
    assert model.config.width == 8
    assert_close(model.conv.bias, first.conv.bias + 1)


def test_the_published_switch_sets_each_convention_and_later_options_win():
    kitti = preset("kitti-gupnet")
    plain = kitti.override({"model.published": False}).model
    assert (plain.transform, plain.release_coding, plain.float32) == ("stretch", False, False)
    assert plain.with_published(True) == kitti.model
    mixed = kitti.override({"model.published": False, "model.transform": "letterbox"}).model
    assert mixed == replace(plain, transform="letterbox")
    for name in ("clevr-dd3d", "clevr-tiny"):
        with pytest.raises(InputError, match=r"conventions|no option model.published"):
            preset(name).override({"model.published": True})
