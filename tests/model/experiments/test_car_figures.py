"""Figures S-3 to S-5: what they measure, and that they draw it where it belongs."""

import math
from dataclasses import replace

import pytest
import torch
from matplotlib.patches import Ellipse
from shapely import MultiPoint
from torch.testing import assert_close

import dp_kernels
from diffpillars import Prediction, Scene, preset
from diffpillars.datasets.apollo.streets import Streets
from diffpillars.experiments import car_figures
from diffpillars.models.catalog import build_model
from diffpillars.structures import Instances, meshes
from diffpillars.viz import cars as drawing

STREETS = Streets(6, "val")
TEMPLATES = STREETS.templates


@pytest.fixture(scope="module")
def crowded():
    sample = STREETS[car_figures.most_crowded(STREETS)[0]]
    assert sample.instances.count == max(each.instances.count for each in STREETS) >= 4
    return sample


@pytest.fixture
def unrendered(monkeypatch):
    """The drawing functions return matplotlib's figure."""
    monkeypatch.setattr(drawing, "rendered", lambda figure: figure)


def moved_copies(sample, cars, shifts):
    """A prediction of these true cars, by falling score, with shifts of their poses."""
    true = sample.instances.select(torch.as_tensor(cars))
    poses = true.poses + shifts
    vertices = TEMPLATES.vertices[true.ids]
    boxes = meshes.upright_boxes(vertices[None], poses[None], sample.camera.projection()[None])[0]
    scores = torch.linspace(1, 0.5, true.count)
    found = replace(true, boxes=boxes, scores=scores, poses=poses, vertices=vertices)
    scene = Scene(sample.camera, (), found.scene_objects(sample.classes))
    return Prediction(scene, found, TEMPLATES.faces)


def test_failures_lie_beyond_the_strict_level_and_get_the_ovals(crowded, unrendered):
    shifts = torch.zeros(5, 6)
    shifts[0, 5] = 1.25
    shifts[1, 5] = 1.35
    shifts[2, 2] = math.radians(14.5)
    shifts[3, 2] = math.radians(15.5)
    prediction = moved_copies(crowded, [0, 1, 2, 3, 0], shifts)
    cars = car_figures.mark_failures(crowded, prediction, TEMPLATES)
    assert cars.is_marked.tolist() == [False, True, False, True, True]
    assert (~cars.is_missed).nonzero().flatten().tolist() == [0, 2]

    figure = drawing.comparison_figure([("street", crowded, {"A": cars})], "", boxes=False)
    _, in_image, from_above = figure.axes
    wrong = prediction.instances.select(cars.is_marked)
    pixels = wrong.boxes_2d.view(-1, 2, 2).mean(dim=1) * 2 + 0.5  # the image is drawn twice as wide
    for axes, centers in ((in_image, pixels), (from_above, wrong.poses[:, 3::2])):
        ovals = [patch.center for patch in axes.patches if isinstance(patch, Ellipse)]
        assert_close(torch.tensor(ovals), centers, atol=0.2, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_are_shapelys(crowded, seed):
    def footprints(cars):
        bounds = [TEMPLATES.vertices[i].aminmax(dim=0) for i in cars.ids]
        corners = [torch.cartesian_prod(*torch.stack([*each]).T) for each in bounds]
        posed = meshes.apply_poses(torch.stack(corners), cars.poses)
        return [MultiPoint(each[:, ::2].tolist()).convex_hull for each in posed]

    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randint(crowded.instances.count - 1, (10,), generator=generator)
    shifts = torch.randn(10, 6, generator=generator) * torch.tensor([0, 0.2, 0, 1.5, 0, 3])
    prediction = moved_copies(crowded, chosen, shifts)
    truths = footprints(crowded.instances)
    owners = []
    for found in footprints(prediction.instances):
        ious = [(found & true).area / (found | true).area for true in truths]
        owners.append(ious.index(max(ious)) if max(ious) else None)
    duplicates = [owner is not None and owner in owners[:i] for i, owner in enumerate(owners)]
    cars = car_figures.mark_duplicates(crowded, prediction, TEMPLATES)
    assert cars.is_marked.tolist() == duplicates and 0 < sum(duplicates) < 9
    assert cars.is_missed.tolist() == [i not in owners for i in range(len(truths))]


def test_an_image_without_cars_is_drawn(crowded):
    empty = replace(crowded, instances=crowded.instances.select(slice(0)))
    one = moved_copies(crowded, [0], 0)
    none = one.select(torch.tensor([False]))
    for mark in (car_figures.mark_failures, car_figures.mark_duplicates):
        assert mark(crowded, none, TEMPLATES).is_missed.all()
        assert mark(empty, one, TEMPLATES).is_missed.shape == (0,)
    panels = {"A": car_figures.mark_duplicates(empty, none, TEMPLATES)}
    assert drawing.comparison_figure([("street", empty, panels)], "", boxes=False).std() > 0


def test_relations_are_the_attention_that_the_model_uses(crowded, monkeypatch):
    torch.manual_seed(0)
    model = build_model(replace(preset("streets-baam").model, nms_window=(0, 0)))
    model.prepare(STREETS)
    with torch.no_grad():
        model.heads.bca.relation.q.weight *= 30  # or the scores would be nearly uniform
    used = []

    def attention(q, k, v, *, scale, key_lengths, real=dp_kernels.attention):
        if key_lengths is not None:
            used.append((q.double() @ k.double().mT / 16).softmax(dim=-1).mean(dim=1)[0])
        return real(q, k, v, scale=scale, key_lengths=key_lengths)

    monkeypatch.setattr(dp_kernels, "attention", attention)
    every = model.find_cars(crowded.image, crowded.camera)
    found, _, _ = model.rcnn.eval()(model.inputs([crowded.image], [crowded.camera])[0])
    order = torch.cdist(every.boxes_2d, found.boxes_2d[0].detach()).argmin(dim=1)
    scores = used[0][order][:, order].float()
    assert scores.max() > 2 * scores.min() and every.count == 24
    relations = model.relations(crowded.image, crowded.camera)
    assert_close(relations, scores)
    assert_close(relations.sum(dim=1), torch.ones(24))

    window = float(every.poses[:, 3::2].std(dim=0).mean())
    model.config = replace(model.config, nms_window=(window, window))
    kept = model.find_cars(crowded.image, crowded.camera)
    assert 1 < kept.count < every.count
    rows = torch.cdist(kept.boxes_2d, every.boxes_2d).argmin(dim=1)
    assert_close(model.relations(crowded.image, crowded.camera), scores[rows][:, rows])

    model.rcnn.config = replace(model.rcnn.config, min_probability=1.0)
    assert model.relations(crowded.image, crowded.camera).shape == (0, 0)


def test_each_car_is_labelled_with_its_share_of_the_red_cars_attention(crowded, unrendered):
    poses = torch.zeros(3, 6)
    poses[:, 5] = torch.tensor([20, 30, 10])
    boxes_2d = torch.tensor([[200.0, 40, 220, 60], [10, 40, 30, 60], [100, 40, 120, 60]])
    cars = Instances.from_poses(poses, torch.zeros(3, dtype=torch.int64), boxes_2d=boxes_2d)
    relations = torch.arange(9).view(3, 3) / 100
    nearest, farthest = drawing.relations_figure([("street", crowded, cars, relations)], "").axes
    for axes, red_left, labels in (
        (nearest, 200.5, {420.5: "0.06", 40.5: "0.07", 220.5: "0.08"}),
        (farthest, 20.5, {420.5: "0.03", 40.5: "0.04", 220.5: "0.05"}),
    ):
        assert {text.xy[0]: text.get_text() for text in axes.texts} == labels
        red = [box.get_x() for box in axes.patches if box.get_edgecolor() == (1, 0, 0, 1)]
        assert red == [red_left]
