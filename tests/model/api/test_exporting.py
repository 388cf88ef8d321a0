"""Whole detectors in ONNX Runtime, against their own `predict`."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from diffpillars import (
    Camera,
    Kitti,
    build_model,
    export_onnx,
    import_checkpoint,
    load_image,
    load_model,
    preset,
)
from diffpillars.api.demo import DEMO_CAMERA
from diffpillars.datasets.clevr.synthetic import SyntheticClevr
from diffpillars.models.catalog import preset as make_preset
from diffpillars.models.detectors.roi import RoiConfig
from diffpillars.models.ranking import best_indices
from diffpillars.runtime.constants import constant
from tests.kernels.calls import Call
from tests.model.stand_ins import RELEASES
from tests.onnx_limits import assert_is_portable

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def assert_matches(path, model, samples):
    graph, session = onnx.load(path), onnxruntime.InferenceSession(path)
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    assert_is_portable(graph)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [*model.classes]
    for sample in samples:
        images, projections = model.inputs([sample.image], [sample.camera])
        values = session.run(None, {"images": images.numpy(), "projections": projections.numpy()})
        got = {
            x.name: torch.from_numpy(v) for x, v in zip(session.get_outputs(), values, strict=True)
        }
        with torch.no_grad():
            want = model.predict(images, projections)
        want = want.gather(want.scores.argsort(descending=True, stable=True))
        assert (want.labels >= 0).sum() >= 3
        assert_close(got, want.fields(), rtol=0, atol=1e-3)


def assert_finds_as_detect(session, names, model, image, camera):
    """The graph gets the photo and its projection as they are, and gives the outputs `names`."""
    feed = {"images": image[None], "projections": camera.projection()[None]}
    got = session.run(names, {name: x.numpy() for name, x in feed.items()})
    want = model.predict_images([image], camera)[0].instances.fields()
    got = {name: torch.from_numpy(x[0]) for name, x in zip(names, got, strict=True)}
    assert_close(got, want, rtol=0, atol=1e-3)


def noise(size):
    """A picture of (height, width) in which no two places score alike, and its camera."""
    camera = Camera.look_at((0, 0, 0), (1, 0, 0), focal=200, width=size[1], height=size[0])
    return torch.rand(3, *size), camera


def take_statistics(model, images, projections):
    """Gives each BatchNorm the statistics of this batch."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.predict(images, projections)


def small_monoflex():
    """A published MonoFlex whose random weights respond to the picture."""
    changes = {"image_size": (96, 64), "min_score": 0, "max_objects": 4}
    config = preset("overfit-monoflex").model.with_published(True)
    config = replace(config, confidence="exponential", **changes)
    model = build_model(config).requires_grad_(False)
    take_statistics(model, torch.rand(2, 3, 64, 96), torch.eye(3, 4).double().expand(2, 3, 4))
    model.heatmap.output.weight.mul_(300)  # so that no two peaks are nearly equal
    return model.eval()


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("name", RELEASES)
def test_an_imported_detector_on_real_frames_of_two_sizes(name, stand_in, kitti, cli):
    model, data = import_checkpoint(name, stand_in(name), "w"), Kitti(kitti, "sample")
    cli("export --weights w --out w.onnx")
    assert_matches("w.onnx", model, [data.read(data.frames.index(x)) for x in ("000000", "000008")])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("overfit-did-m3d", {"bca": True, **RoiConfig.release_conventions}),
        pytest.param("overfit-gupnet", {"bca": True}, marks=pytest.mark.slow),
        pytest.param(
            "overfit-gupnet", {"ground": -1.65, "ground_gap": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_small_detector(name, changes, painted, tmp_path):
    config = replace(preset(name).model, image_size=(96, 64), min_score=0, max_objects=4, **changes)
    model, data = build_model(config), Kitti(painted, "train")
    model.losses(model.collate([data[0], data[1]]), 0)  # which gives BatchNorm some statistics
    with torch.no_grad():
        model.heatmap[-1].weight.mul_(300)  # so that no two peaks are nearly equal
        model.size_2d[-1].bias.fill_(8)
    export_onnx(model, tmp_path / "a.onnx")
    assert model.training and all(p.requires_grad for p in model.parameters())
    small = [data.read(i).resized((64, 96 + 9 * i * config.follows_release)) for i in range(2)]
    assert_matches(tmp_path / "a.onnx", model.eval(), small)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clevr-dd3d", "clevr-monoflex"])
def test_a_small_dense_detector(name, tmp_path):
    model = build_model(
        replace(preset(name).model, image_size=(96, 64), min_score=0, max_objects=9)
    )
    scenes = SyntheticClevr(2, size=(96, 64), samples=1)
    with torch.no_grad():
        for layer, weight in model.named_parameters():
            weight.mul_(30 if layer.endswith("output.weight") else 1)  # so that scores differ
            weight.add_(0.01 * torch.randn_like(weight) * ("shifts" in layer))
    export_onnx(model, tmp_path / "a.onnx")
    assert_matches(tmp_path / "a.onnx", model.eval(), [scenes[0], scenes[1]])


def test_thousands_of_candidates_are_ranked_in_parts():
    module, scores = Call(lambda x: best_indices(x, 8000)), torch.randperm(18_000).view(2, -1) / 9
    graph = torch.onnx.export(module.eval(), (scores,), verbose=False).model_proto
    assert_is_portable(graph)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (got,) = session.run(None, {session.get_inputs()[0].name: scores.numpy()})
    assert torch.equal(torch.from_numpy(got), scores.topk(8000).indices)


@pytest.mark.slow
@pytest.mark.parametrize("candidates", [4096, 2**20])
def test_a_small_caddn_with_more_anchors_than_tensorrt_sorts(candidates, tmp_path):
    changes = {"image_size": (96, 64), "min_score": 0, "max_objects": 5, "candidates": candidates}
    model = build_model(replace(preset("clevr-caddn").model, **changes))
    scenes = SyntheticClevr(2, size=(96, 64), samples=1)
    for _ in range(30):  # which gives BatchNorm some statistics
        model.predict(*model.inputs([scenes[0].image], [scenes[0].camera]))
    export_onnx(model, tmp_path / "a.onnx")
    assert_matches(tmp_path / "a.onnx", model.eval(), [scenes[0], scenes[1]])


@pytest.mark.slow
def test_a_published_monoflex_shrinks_a_large_photo_as_detect_does(tmp_path):
    model = small_monoflex()
    export_onnx(model, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for image, camera in map(noise, [(50, 90), (150, 400), (300, 200)]):
        assert_finds_as_detect(
            session, ["boxes", "labels", "scores", "boxes_2d"], model, image, camera
        )


@pytest.mark.slow
def test_a_published_caddn_scales_a_photo_to_kittis_focal_length_as_detect_does(tmp_path):
    changes = {"image_size": (96, 64), "min_score": 0, "max_objects": 5, "transform": "keep_focal"}
    model = build_model(replace(preset("clevr-caddn").model, **changes)).requires_grad_(False)
    view = SyntheticClevr(1, size=(96, 64), samples=1)[0]
    image = torch.rand(3, 64, 96)
    take_statistics(model, image[None], view.camera.projection()[None])
    export_onnx(model.eval(), tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    # The photo is kept, shrunk, enlarged, and enlarged as far as the area's limit.
    for focal in (710, 1100, 500, 100):
        camera = replace(view.camera, focal=(focal, focal))
        assert_finds_as_detect(session, ["boxes", "labels", "scores"], model, image, camera)


def test_monoflexs_predict_shrinks_a_large_photo_as_detect_does():
    model = small_monoflex()
    for image, camera in map(noise, [(150, 400), (300, 200)]):
        got = model.predict(image[None], camera.projection()[None])
        got = got.select(0, got.scores[0].argsort(descending=True))
        want = model.predict_images([image], camera)[0].instances
        assert_close(got.fields(), want.fields(), rtol=0, atol=1e-3)


def test_mistakes_are_named_and_replace_nothing(cli):
    load_model().save("pillars")
    build_model(preset("overfit-gupnet").model).save("w")
    assert "DiffusionPillars cannot be" in cli("export --weights pillars --out x", fails=True)
    assert "already exists" in cli("export --weights w --out pillars", fails=True)
    assert "replace the input" in cli("export --weights w --out w --overwrite", fails=True)


IMAGES = " ".join(f"{i}.png" for i in range(6))


@pytest.fixture
def images(cli):
    for name in IMAGES.split():
        shutil.copy("a.png", name)


@pytest.mark.parametrize("preset", ["clevr-caddn", "clevr-deviant"])
def test_exporting_a_detector_leaves_later_calls_working(preset, cli):
    class Predicting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build_model(replace(make_preset(preset).model, max_objects=8)).eval()

        def forward(self, images, projections):
            return tuple(self.model.predict(images, projections))

    constant.cache_clear()
    module, camera = Predicting(), Camera.load(DEMO_CAMERA)
    inputs = module.model.inputs([load_image("a.png")], [camera])
    program = torch.export.export(module, inputs)
    with torch.no_grad():
        got = module(*inputs)
        assert all(type(t) is torch.Tensor for t in got)
        torch.testing.assert_close(got, program.module()(*inputs))
