import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from diffpillars import (
    Apollo,
    Camera,
    InputError,
    Instances,
    Pascal3D,
    Sample,
    Streets,
    build_model,
    evaluate,
    experiments,
    load_model,
    preset,
)
from diffpillars.datasets.apollo.dataset import CAMERA, MAX_DEPTH
from diffpillars.datasets.apollo.labels import KEYPOINT_FLIP, WHEELS, read_coco
from diffpillars.datasets.apollo.mesh_files import read_templates
from diffpillars.datasets.landmarks import Landmarks, vote_landmarks
from diffpillars.models.meshes.gsnet.heads import HeadOutputs, Heads
from diffpillars.models.meshes.gsnet.losses import draw_four_cars, hybrid_losses
from diffpillars.models.meshes.rcnn.heads import normalized_geometry
from diffpillars.models.meshes.rcnn.rcnn import Detections2D, decode_keypoints, encode_keypoints
from diffpillars.structures import collate
from diffpillars.structures.meshes import Mesh, apply_poses, at_origin, rotation_matrices
from diffpillars.training.step import train_step
from diffpillars.transforms.augment import cropped, flipped
from tests.model.helpers import prepared

TINY = preset("streets-gsnet")
PROJECTION = Camera.level(100, (201, 201)).projection()[None]  # its principal point is (100, 100)


def heads_for(templates, landmarks):
    heads = Heads(TINY.model)
    heads.set_templates(templates)
    heads.set_landmarks(landmarks)
    return heads


@pytest.fixture(scope="module")
def heads():
    return heads_for(Streets(1).templates, Streets(1).landmarks())


def test_the_published_layers_have_their_widths():
    with torch.device("meta"):
        model = build_model(preset("apollo-gsnet").model)
        maps = model.rcnn.pyramid(model.rcnn.backbone(torch.zeros(1, 3, 256, 256)))
        heatmaps = model.rcnn.keypoint_head(torch.zeros(1, 256, 14, 14))
    assert [x.shape[1:3] for x in maps] == [(256, side) for side in (64, 32, 16, 8, 4)]
    heads = model.heads
    assert heatmaps.shape[1:] == (66, 56, 56) and heads.heatmaps(heatmaps).shape[1:] == (66, 2, 2)
    layers = heads.translation, heads.rotation, heads.shape.layers, heads.subtype
    assert [x.weight.shape for x in layers] == [(3, 528), (3, 494), (28 + 4, 194), (79, 194)]


def cars_at(heads, places):
    """True cars at these places, and outputs that equal them."""
    poses = F.pad(torch.tensor(places), (3, 0))
    true = Instances.from_poses(poses, torch.zeros(len(poses), dtype=torch.int64))
    true = Instances.stack([replace(true, keypoints=torch.zeros(len(poses), 66, 3))])
    vertices = heads.templates[true.ids]
    return true, HeadOutputs(true.poses.clone(), vertices, torch.zeros(1, len(poses), 79))


def test_losses_are_the_formulas(heads):
    true, found = cars_at(heads, [[1.0, 2, 20]])
    true.poses[..., 0] = 2 * math.pi - 0.1
    found.poses[..., 3:] += torch.tensor([0.3, 0, -0.4])
    found.vertices[0, 0, heads.landmarks[0, WHEELS[3]], 1] += 0.2  # the wheels' plane is level
    x, y, z = found.vertices[0, 0, heads.landmarks[0, 5]] + found.poses[0, 0, 3:]
    true.keypoints[0, 0, 5] = torch.stack([100 + 100 * x / z + 3, 100 + 100 * y / z - 4, z**0])
    terms = hybrid_losses(heads, found, true, true.ids >= 0, PROJECTION)
    want = {"translation": 0.7, "rotation": 0.1, "mesh": 0.04 / 1352, "subtype": math.log(79)}
    want |= {"consistency": 7, "coplanar_cars": 0, "coplanar_wheels": 0.2}
    assert {name: x.item() for name, x in terms.items()} == pytest.approx(want, rel=1e-4)


def test_the_cars_term_is_the_distance_from_the_others_plane(heads):
    def term(places):
        true, found = cars_at(heads, places)
        return hybrid_losses(heads, found, true, true.ids >= 0, PROJECTION)["coplanar_cars"].item()

    # Each corner of this regular tetrahedron is 4 / √3 from the opposite face.
    assert term([[1.0, 1, 11], [1, -1, 9], [-1, 1, 9], [-1, -1, 11]]) == pytest.approx(4 / 3**0.5)
    assert term([[0.0, 1, 10], [5, 2, 10], [0, 1, 16], [5, 2, 16]]) == pytest.approx(0, abs=1e-5)
    assert term([[0.0, 1, 10], [0.1, 1, 15], [0, 1.3, 20], [0, 1, 25]]) == 0  # a parked row


def test_the_four_cars_are_different_ones():
    cars = torch.tensor([[0, 0, 0, 1, 1, 2, 3, 4], [0, 0, 1, 1, 2, 2, 3, 4]]).repeat(50, 1)
    exists = torch.arange(8) < torch.tensor([[8], [6]]).repeat(50, 1)
    index = draw_four_cars(cars[..., None].expand(-1, -1, 6), exists)
    assert all(len({*row}) == 4 for row in cars[0][index[::2]].tolist())
    assert index[::2].unique().tolist() == [*range(8)]
    assert ((index[1::2] >= 0).sum(dim=1) == 3).all()


def test_each_loss_term_reaches_the_parameters_that_it_should():
    """The templates are roughened, because the wheels of a symmetric car always share a plane."""
    source = Streets(8, size=(160, 64))
    model = build_model(replace(TINY.model, image_size=source.size))
    model.prepare(source)
    vertices, faces = source.templates
    model.heads.set_templates(Mesh(vertices + 0.05 * torch.randn_like(vertices), faces))
    busiest = sorted(source, key=lambda sample: sample.instances.count)[-2:]
    terms = model.losses(model.collate(busiest), 0)

    trunk = {"backbone", "pyramid"}
    local = {"appearance", "heatmaps", "heatmaps_out", "keypoint_head", *trunk}
    translation = {"translation", "appearance", "box", "keypoints", *trunk}
    rotation, shape = {"rotation", "keypoints", *local}, {"shape", *local}
    want = {
        **dict.fromkeys(("objectness", "proposal"), trunk | {"rpn"}),
        **dict.fromkeys(("class", "box"), trunk | {"box_head", "box_out"}),
        "keypoints": {"keypoint_head", *trunk},
        "translation": translation,
        "rotation": rotation,
        "mesh": shape,
        "subtype": {"subtype", *local},
        "consistency": translation | rotation | shape,
        "coplanar_cars": translation | rotation | shape,  # a mesh's centre is not quite its origin
        "coplanar_wheels": shape,
    }
    names, parameters = zip(*model.named_parameters(), strict=True)
    reached = {}
    for name, term in terms.items():
        gradients = torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
        reached[name] = {x.split(".")[1] for x, g in zip(names, gradients, strict=True) if g.any()}
    assert reached == want
    assert set().union(*want.values()) == {name.split(".")[1] for name in names}


def test_the_weights_that_an_override_leaves_out_keep_their_terms():
    source = Streets(1, size=(160, 64))
    recipe = TINY.override({"model.losses": {"mesh": 2.0}, "model.image_size": source.size})
    model = build_model(recipe.model)
    model.prepare(source)
    terms = model.losses(model.collate([source[0]]), 0)
    assert terms.keys() >= {"mesh", "translation", "rotation", "coplanar_wheels"}


def test_an_image_without_cars_gets_empty_results(streets, cli):
    model = build_model(TINY.override({"model.rcnn.min_probability": 1}).model)
    model.prepare(Streets(1))
    model.save("weights")
    assert "with 0 objects" in cli("detect --weights weights --out found --data", streets)
    assert evaluate(model, streets, limit=1)["baam"]["A3DP-Abs"]["mean"] == 0


def test_the_vote_finds_the_vertices_that_made_the_keypoints(streets):
    voted, true = Apollo(streets, "val").landmarks(), Streets(1).landmarks()
    is_known = voted.vertices[0] >= 0
    assert is_known.sum() > 60 and voted.wheels == true.wheels
    assert voted.vertices[:, is_known].equal(true.vertices[:, is_known])


@pytest.fixture(scope="module")
def real(apollo, real_templates):
    """Real labels on blank images an eighth the size. The first 100 choose the landmarks."""
    camera = CAMERA.resized(423, 339)
    image, samples = torch.zeros(3, *camera.size), []
    for _, cars in sorted(read_coco(apollo / "gsnet/apollo_val.json.gz")[0].items()):
        cars = cars.select(cars.poses[:, 5] <= MAX_DEPTH).resized(CAMERA.size, camera.size)
        samples.append(Sample(image, camera, cars, ("car",), keypoint_flip=KEYPOINT_FLIP))
    templates = read_templates(real_templates)
    landmarks = Landmarks(vote_landmarks(samples[:100], templates), WHEELS)
    return samples[100:], heads_for(templates, landmarks)


def fitted_translations(points, rays, is_seen):
    """By least squares: the shifts that put points ``[N, K, 3]`` on their rays ``[N, K, 2]``."""
    rows = torch.cat([torch.eye(2).expand(*rays.shape, 2), -rays[..., None]], dim=-1)
    rows = rows * is_seen[..., None, None]
    return torch.linalg.lstsq(rows.flatten(1, 2), -(rows @ points[..., None]).flatten(1, 2))[0][
        ..., 0
    ]


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("window", [None, (60, 90, 400, 200)])
def test_real_labels_are_encoded_and_decoded_to_their_poses(real, flips, window):
    """The keypoints pass through heatmaps and the heads' inputs, and must still fix each place."""
    originals, heads = real
    samples = [flipped(x) if flips else x for x in originals]
    samples = [cropped(x, *window) if window else x for x in samples]
    batch = collate(samples, (), lambda _: (300, 375))
    true, exists = batch.instances, batch.instances.ids >= 0

    mirror = torch.tensor([-1.0 if flips else 1, 1, 1])
    before = torch.cat([x.instances.poses for x in originals])
    poses, ids = true.poses[exists], true.ids[exists]
    assert_close(poses[:, 3:], before[:, 3:] * mirror)
    turns = mirror[:, None] * rotation_matrices(before[:, :3]) * mirror
    assert_close(rotation_matrices(poses[:, :3]), turns)

    cars = true.select(exists).map(lambda x: x[:, None])  # as images of one car each
    cells, is_seen = encode_keypoints(cars.keypoints, cars.boxes_2d, 28)
    heatmaps = torch.full((*cells.shape, 28**2), -math.inf).scatter_(-1, cells[..., None], 0)
    decoded = decode_keypoints(heatmaps.unflatten(-1, (28, 28)), cars.boxes_2d)
    half_cell = (cars.boxes_2d[..., None, 2:] - cars.boxes_2d[..., None, :2]) / 56
    assert ((decoded - cars.keypoints)[..., :2].abs() <= half_cell + 1e-3)[is_seen].all()

    found = Detections2D(None, cars.boxes_2d, decoded, None, None, None)
    rays = normalized_geometry(found, batch.projections[exists.nonzero()[:, 0]])[1][:, 0]
    marks, is_seen = heads.landmarks[ids], is_seen[:, 0] & (heads.landmarks[ids] >= 0)
    points = apply_poses(heads.templates[ids[:, None], marks], poses) - poses[:, None, 3:]
    errors = fitted_translations(points, rays, is_seen) - poses[:, 3:]
    shares = (errors.norm(dim=1) / poses[:, 3:].norm(dim=1))[is_seen.sum(dim=1) >= 6]
    assert len(shares) > 250 and shares.median() < 0.05

    perfect = HeadOutputs(
        true.poses, heads.templates[true.ids], 30.0 * F.one_hot(true.ids % 79, 79)
    )
    terms = hybrid_losses(heads, perfect, true, exists, batch.projections)
    assert max(terms[x] for x in ("translation", "rotation", "mesh", "subtype")) < 1e-5
    # What is left is the labels' own error, stretched with the image. Real cars are not quite
    # symmetric, so a flip changes it a little.
    labels = Instances.stack([x.instances for x in originals]).select(exists)
    posed = apply_poses(heads.templates[ids[:, None], marks], before)
    gaps = at_origin(originals[0].camera).project(posed) - labels.keypoints
    gaps = gaps[..., :2].abs() * torch.tensor(
        [375 / samples[0].camera.width, 300 / samples[0].camera.height]
    )
    want = gaps.sum(dim=-1)[labels.keypoints[..., 2] > 0].mean()
    assert_close(terms["consistency"], want, atol=0, rtol=0.05 if flips else 1e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["apollo-gsnet", "pascal-gsnet", "pascal-baam"])
def test_the_full_size_presets_take_a_step_and_find_cars(name, device, pascal):
    """A CPU gets smaller images and fewer boxes, but the same networks."""
    source = Pascal3D(pascal, "val") if name.startswith("pascal") else Streets(1)
    changes = {"model.keypoints_from": 0, "model.solids_from": 0, "model.rcnn.min_probability": 0}
    changes |= {"training.batch_size": 1, "model.templates": source.templates.counts}
    if device == "cpu":
        changes |= {
            "model.image_size": (212, 169),
            "model.rcnn.rois": 4,
            "model.rcnn.candidates": 3,
        }
    state, batches = prepared(*vars(preset(name).override(changes)).values(), source, device)
    before = state.model.heads.translation.weight.clone()
    report = train_step(state, batches(0))
    assert all(value.isfinite() for value in report.values())
    assert not state.model.heads.translation.weight.equal(before)
    sample = source.read(0)
    found = state.ema.find_cars(sample.image, None if name.startswith("pascal") else sample.camera)
    assert found.count and found.keypoints.shape[1:] == sample.instances.keypoints.shape[1:]


@pytest.mark.slow
def test_a_short_run_learns_two_streets_from_their_pixels(device):
    source = Streets(2, size=(160, 64), seed=1)
    training = replace(TINY.training, steps=150, batch_size=2, warmup_steps=5, ema_decay=0.9)
    state, batches = prepared(replace(TINY.model, image_size=source.size), training, source, device)
    batch = batches(0)
    for _ in range(training.steps):
        train_step(state, batch)
    assert evaluate(state.ema, source)["baam"]["A3DP-Abs"]["c0"] > 0.5


def test_weights_keep_their_landmarks_and_other_data_replaces_them(tmp_path):
    model, other = build_model(TINY.model), build_model(TINY.model)
    model.prepare(Streets(1))
    model.save(tmp_path / "weights")
    loaded = load_model(tmp_path / "weights")
    assert loaded.heads.landmarks.equal(Streets(1).landmarks().vertices)
    other.heads.set_landmarks(Landmarks(torch.full((79, 66), 3)))
    other.warm_start(loaded)
    assert (other.heads.landmarks == 3).all() and (other.heads.wheels == -1).all()


def test_table_s3_gives_both_models_one_schedule(monkeypatch):
    """The presets for ApolloCar3D have different ones."""

    def stop(runs, table):
        raise InterruptedError(*runs)

    monkeypatch.setattr(experiments.tables, "train_all", stop)
    with pytest.raises(InterruptedError) as stopped:
        experiments.compare_cars("apollo", data=Streets(1), steps=7)
    gsnet, baam = stopped.value.args
    assert (gsnet.model, baam.model) == (preset("apollo-gsnet").model, preset("apollo-baam").model)
    assert gsnet.training == baam.training == replace(preset("apollo-baam").training, steps=7)


def test_what_does_not_fit_is_refused(pascal):
    with pytest.raises(InputError, match="keypoint_side must be at least 7"):
        TINY.override({"model.rcnn.keypoint_side": 6})
    with pytest.raises(InputError, match="consistency must be at least 0"):
        TINY.override({"model.losses.consistency": -1})
    with pytest.raises(InputError, match="needs a model whose `keypoints` is 12"):
        build_model(TINY.model).prepare(Pascal3D(pascal, "val"))
