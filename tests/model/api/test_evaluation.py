"""Overlaps of one's own, the boxes' errors, and the score cut."""

import json
import math
from dataclasses import replace

import pytest
import torch

from diffpillars import InputError, Instances, Kitti, Model, Sample, build_model, evaluate, preset
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.datasets.catalog import GENERATORS
from diffpillars.structures import Camera
from tests.model.own_classes import CAMERA

TRUE = torch.tensor([[0.0, 0, 0, 2, 1, 1, 0], [9, 0, 0, 1, 1, 1, 0]])
DATA = [Sample(torch.zeros(3, 32, 48), CAMERA, Instances(TRUE, torch.arange(2)), ("crate", "cube"))]


class Fixed(Model):
    classes = "crate", "cube"
    symmetry = 1, 4

    def __init__(self, boxes, labels=(0, 1), scores=(0.9, 0.4)):
        super().__init__()
        self.boxes = torch.nn.Parameter(boxes)
        self.rest = torch.tensor(labels), torch.tensor(scores)

    def predict(self, images, projections):
        return tuple(x.expand(len(images), *x.shape) for x in (self.boxes, *self.rest))


def test_ones_own_data_takes_its_own_overlaps():
    model = Fixed(TRUE + torch.tensor([0.5, 0, 0, 0, 0, 0, 0]))  # the IoUs are 0.6 and 1/3

    def aps(**options):
        rows = evaluate(model, DATA, **options)["classes"]
        return {name: (row["ap_3d"], row["min_iou"]) for name, row in rows.items()}

    assert aps() == {"crate": (0, 0.7), "cube": (0, 0.7)}
    assert aps(iou=0.5) == {"crate": (100, 0.5), "cube": (0, 0.5)}
    assert aps(classes={"Crate": None, "cube": 0.3}, iou=0.61) == {
        "crate": (0, 0.61),
        "cube": (100, 0.3),
    }
    assert aps(classes=["cube=0"]) == {"cube": (100, 0)}
    with pytest.raises(InputError, match="know crate, cube, not van"):
        aps(classes=["van"])


def test_the_errors_move_while_ap_is_zero():
    change = torch.tensor(
        [[0, 1.2, 0.5, 0.3, 0, 0, math.pi], [0, 0, 1.1, 0, 0, 0, math.radians(80)]]
    )
    metrics = evaluate(Fixed(TRUE + change), DATA, iou=0)
    names = "position_error", "size_error", "heading_error", "matched"
    crate, cube = ([row[name] for name in names] for row in metrics["classes"].values())
    assert metrics["ap_3d"] == 0 and metrics["position_error"] == pytest.approx(1.2)
    assert crate == pytest.approx([1.3, 0.1, 180, 1]) and cube == pytest.approx([1.1, 0, 10, 1])
    far = evaluate(Fixed(TRUE + torch.tensor([0, 3, 0, 0, 0, 0, 0])), DATA)
    assert far["position_error"] is None and "0 of 1" in repr(far)
    assert json.loads(json.dumps(far)) == far


def test_a_class_without_detections_scores_zero(painted):
    assert evaluate(Fixed(TRUE), DATA, min_score=0.5)["ap_3d"] == 50
    frames = Kitti(painted, "training")
    model = Fixed(TRUE, labels=(-1, -1))
    model.classes = frames.classes
    labelled = {frames.classes[i] for rows in frames.annotations() for i in rows.labels.tolist()}
    figures = evaluate(model, frames, iou=0.25)
    assert figures["strict"].keys() == labelled and "IoU > 0.25" in figures.table()
    for rows in figures["strict"].values():
        assert rows.keys() == {"2d", "aos", "bev", "3d"} and rows["3d"]["R40"]["hard"] == 0


@pytest.mark.parametrize(
    "name", ["clevr-gupnet", "clevr-caddn", "clevr-dd3d", "clevr-monoflex", "streets-gsnet"]
)
def test_the_score_cut_goes_below_the_models_own(name):
    recipe = preset(name).override({"model.image_size": (96, 64), "model.max_objects": 20})
    own_cut = "model.rcnn.min_probability" if "gsnet" in name else "model.min_score"
    recipe = recipe.override({own_cut: 1.0})
    model = build_model(recipe.model)
    data = GENERATORS[model.generated_data](1, "val", recipe)
    model.prepare(data)
    sample = data.read(0)

    def scores(**options):
        return model.reconstruct(sample.image, sample.camera, **options).scores

    every = scores(min_score=0)
    assert len(every) > 1 and not len(scores())
    cut = float(every[0] + every[-1]) / 2
    assert torch.allclose(scores(min_score=cut), every[every > cut])


def test_the_bundled_weights_take_a_score_cut(bundled):
    camera = Camera.load(DEMO_CAMERA)
    usual, low = (
        bundled.reconstruct(DEMO_IMAGE, camera, min_score=x, force=True) for x in (None, 0)
    )
    assert len(low.objects) > 7 and replace(low, objects=low.objects[:7]).labels == usual.labels
