"""Pascal3D+, on files that are built to its documented layout. No real file is at hand."""

import json
import math
import pickle
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from scipy.io.matlab import MatlabObject
from torch.testing import assert_close

from diffpillars import (
    Camera,
    InputError,
    Instances,
    Pascal3D,
    Prediction,
    Scene,
    load_image,
    load_model,
    open_dataset,
    save_image,
)
from diffpillars.datasets.apollo.car_templates import procedural_templates
from diffpillars.datasets.apollo.evaluation import A3dpEvaluator
from diffpillars.datasets.apollo.mesh_files import read_mesh
from diffpillars.datasets.pascal3d import Viewpoint
from diffpillars.datasets.pascal3d.mat_files import KEYPOINTS, CadModel, read_annotation
from diffpillars.datasets.pascal3d.templates import make_templates
from diffpillars.images import resize
from diffpillars.metrics.silhouettes import TOOLKIT_VIEWS, Silhouettes
from diffpillars.structures import meshes
from diffpillars.structures.meshes import Mesh
from diffpillars.transforms.augment import cropped, flipped
from tests.model import built_pascal as built
from tests.model.built_pascal import EMPTY, car, viewpoint, write_annotation

pytestmark = pytest.mark.usefixtures("no_log_pictures")

FIRST = "Annotations/car_imagenet/n01_1.mat"


@pytest.fixture(scope="module")
def train(pascal):
    return open_dataset(pascal, "train")


@pytest.fixture
def copy(pascal, tmp_path):
    return shutil.copytree(pascal, tmp_path / "copy")


def pixels_of(points, view, camera):
    """Where the image's camera sees a CAD model's points in the converted pose, counted from 1."""
    x, y, z = torch.tensor(points, dtype=torch.float64).T
    pose = torch.tensor(view.pose(camera), dtype=torch.float64)
    posed = meshes.apply_poses(5 * torch.stack([x, z, -y], dim=1), pose)
    return meshes.at_origin(camera).project(posed)[:, :2].numpy() + 1


def test_the_projection_gives_the_worked_value():
    view, point, want = Viewpoint(30, 10, 5, 6, 250, 200), (-0.15, -0.28, -0.06), (115.95, 257.15)
    assert view.project(point) == pytest.approx(want, abs=0.005)
    centered = Camera.level(3000, (399, 499))
    assert pixels_of([point], view, centered)[0] == pytest.approx(want, abs=0.005)


def test_one_camera_an_image_moves_keypoints_little():
    """The bound is the stretch of a perspective image, `off` pixels from its principal point."""
    rng, camera, cad = np.random.default_rng(0), Camera.level(3000, (375, 500)), built.cad_model(0)
    points = np.stack([cad[name] for name in KEYPOINTS])
    for values in rng.uniform((0, -10, -20, 4, 0, 0), (360, 60, 20, 30, 500, 375), (200, 6)):
        want = built.official_pixels(points, (view := Viewpoint(*values))._asdict())
        assert view.project(points) == pytest.approx(want, abs=1e-9)
        off, radii = math.dist(values[4:], (250.5, 188)), np.hypot(*(want - values[4:]).T)
        moves = np.hypot(*(pixels_of(points, view, camera) - want).T)
        assert (moves <= 1.05 * radii * off * (off + radii) / 3000**2).all()

    wider = Viewpoint(30, 10, 5, 20, 300, 100, viewport=2000)
    assert pixels_of(points, wider, camera) == pytest.approx(wider.project(points), abs=0.5)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("window", [None, (-12, 7, 230, 110)])
def test_posed_templates_cover_the_painted_cars_and_their_keypoints(train, flips, window):
    (vertices, faces), landmarks = train.templates, train.landmarks().vertices
    for sample in (train[i] for i in range(len(train))):
        sample = flipped(sample) if flips else sample
        sample = cropped(sample, *window) if window else sample
        cars, camera = sample.instances, sample.camera
        posed = meshes.apply_poses(vertices[cars.ids], cars.poses)
        drawn = meshes.rasterize(camera, meshes.merge_meshes(posed, faces)).silhouette
        painted = sample.image[0] > 0.5
        assert (drawn & painted).sum() > 0.93 * (drawn | painted).sum()
        assert_close(meshes.project_meshes(posed, camera), cars.boxes_2d, atol=1.5, rtol=0)

        marks = landmarks[cars.ids]
        points = meshes.at_origin(camera).project(posed[torch.arange(cars.count)[:, None], marks])
        metres = (points - cars.keypoints)[..., :2].norm(dim=-1) * points[..., 2] / 3000
        is_seen = (cars.keypoints[..., 2] > 0) & (marks >= 0)
        assert is_seen.sum() >= 10 * cars.count and metres[is_seen].max() < 0.2


def silhouette_iou(a, b):
    first = Instances.from_poses(torch.zeros(1, 6), torch.tensor([0]))
    return Silhouettes({0: a, 1: b}, TOOLKIT_VIEWS, side=256)(first, 0, 1)


def test_templates_share_their_faces_and_keep_each_models_shape(train):
    """The CAD models are the procedural cars, without their windows and with a seat."""
    (vertices, faces), closed = train.templates, procedural_templates()
    assert train.templates.counts == (4, 1352, 2700)
    for i, own in enumerate(vertices):
        true = closed.vertices[i] * 5 / (2 * closed.vertices[i].amax(dim=0)).norm()
        assert silhouette_iou(Mesh(own, faces), Mesh(true, closed.faces)) > 0.95
    landmarks = train.landmarks()
    assert (landmarks.vertices < 0).nonzero().tolist() == [[3, KEYPOINTS.index("left_back_trunk")]]
    assert all(KEYPOINTS[i].endswith("wheel") for i in landmarks.wheels)


def test_real_cad_models_keep_their_silhouettes(apollo):
    """ApolloCar3D's original meshes stand in for Pascal3D+'s."""
    for path in (apollo / "car_models_json").iterdir():
        stored, faces = read_mesh(path)
        unit = stored / (stored.amax(dim=0) - stored.amin(dim=0)).norm()
        x, y, z = (unit * torch.tensor([-1, -1, 1])).T
        model = CadModel(Mesh(torch.stack([x, -z, y], dim=1), faces), np.zeros((12, 3)))
        templates, _ = make_templates([model])
        true = Mesh(5 * torch.stack([x, y, z], dim=1), faces)
        assert silhouette_iou(Mesh(templates.vertices[0], templates.faces), true) > 0.95


def test_cars_without_a_fitted_viewpoint_are_skipped_and_counted(pascal, train):
    assert [path.name for path in train.paths] == ["n01_1.JPEG", "n01_2.JPEG", "2008_000001.jpg"]
    assert [cars.ids.tolist() for cars in train.annotations()] == [[0], [3], [1, 2]]
    assert train.skipped == {"cars with no fitted viewpoint": 3, "images with no other car": 1}
    val, every = Pascal3D(pascal, "val"), Pascal3D(pascal, "pascal_val")
    assert [cars.count for cars in val.annotations()] == [1]
    assert val.skipped["cars that are occluded or truncated"] == 2
    assert [cars.count for cars in every.annotations()] == [2, 1]
    assert every.skipped == {"cars with no fitted viewpoint": 1}


def test_the_labels_score_100_and_skipped_cars_are_no_false_positives(pascal, train):
    val, every = Pascal3D(pascal, "val"), Pascal3D(pascal, "pascal_val").annotations()[0]
    boxes_2d = torch.cat([every.boxes_2d, torch.tensor([[149, 4, 189, 24], [0, 90, 30, 119]])])
    ids, poses = every.ids[[0, 1, 1, 1]], every.poses[[0, 1, 1, 1]]
    found = Instances.from_poses(poses, ids, boxes_2d=boxes_2d, vertices=train.templates[0][ids])
    found = replace(found, boxes=torch.ones(4, 7), scores=torch.tensor([0.5, 0.9, 0.8, 0.1]))
    scene = Scene(val[0].camera, (), found.scene_objects(val.classes))
    kept = val.postprocess(0, whole := Prediction(scene, found))
    assert kept.instances.scores.tolist() == pytest.approx([0.5, 0.1])
    for prediction, want in ((kept, 1), (whole, 1 / 3)):
        evaluator = A3dpEvaluator(train.templates, train.templates.faces)
        evaluator.update(val[0], prediction)
        assert [x["mean"] for x in evaluator.compute()["baam"].values()] == pytest.approx(
            [want] * 2
        )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bbox": [1, 2, 3]}, "bbox"),
        ({"bbox": [50, 2, 3, 40]}, "bbox must be"),
        ({"class": 7}, "class"),
        ({"cad_index": 0}, "cad_index"),
        ({"cad_index": 1.5}, "cad_index"),
        ({"viewpoint": "front"}, "viewpoint"),
        ({"viewpoint": viewpoint(azimuth=np.nan)}, "viewpoint.azimuth"),
        ({"viewpoint": viewpoint(px="left")}, "viewpoint.px"),
        ({"viewpoint": viewpoint(distance=-2)}, "viewpoint.distance: it must be positive"),
        ({"anchors": {"saddle": {"location": EMPTY, "status": 2}}}, "no anchor named saddle"),
        ({"anchors": {"left_back_wheel": {"location": [1, 2, 3], "status": 1}}}, "location"),
    ],
)
def test_a_malformed_object_is_refused_by_name(copy, changes, cause):
    write_annotation(copy / FIRST, [car(), car(**changes)])
    with pytest.raises(InputError, match=rf"n01_1\.mat: object 2: .*{cause}"):
        Pascal3D(copy, "train")


def test_a_malformed_file_is_refused_by_name(tmp_path):
    def refusal(content):
        path.write_bytes(content) if isinstance(content, bytes) else savemat(path, content)
        with pytest.raises(InputError, match=r"cannot read annotation .*broken\.mat: ") as error:
            read_annotation(path)
        return str(error.value)

    write_annotation(path := tmp_path / "broken.mat", [car()])
    packed = path.read_bytes()
    write_annotation(path, [car()], compressed=False)
    plain, cars = path.read_bytes(), read_annotation(path)[1]
    assert len(cars) == 1 and cars[0].viewpoint.distance == 24
    assert all("not a MAT-file" in refusal(x) for x in (b"", b"<annotation/>" * 20))
    assert "no variable `record`" in refusal({"other": 1})
    assert "size" in refusal({"record": {"objects": EMPTY}})
    assert "object" in refusal({"record": np.eye(2)})
    # SciPy alone crashes on the last of these, whose numbers have a type that does not exist.
    bad_type = plain.replace(struct.pack("<II", 9, 32), struct.pack("<II", 200, 32))
    for damaged in (packed[:-30], packed[:300] + b"\0" * 4 + packed[304:], plain[:999], bad_type):
        assert "damaged" in refusal(damaged)


def test_reading_a_file_runs_no_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (path := tmp_path / "a.mat").write_bytes(pickle.dumps(Toucher()))
    with pytest.raises(InputError, match="not a MAT-file"):
        read_annotation(path)
    assert not (tmp_path / "ran").exists()
    savemat(path, {"record": MatlabObject(built.struct_array([{"expr": "disp(1)"}]), "inline")})
    with pytest.raises(InputError, match="never loaded"):
        read_annotation(path)


def test_other_mistakes_name_their_files(copy):
    with pytest.raises(InputError, match="`split` takes some of train, val, imagenet_train"):
        open_dataset(copy, "test")
    write_annotation(copy / FIRST, [car(cad_index=5)])
    with pytest.raises(InputError, match=r"n01_1\.mat has the cad_index 5.*holds 4 models"):
        Pascal3D(copy, "train").landmarks()
    model = built.cad_model(0)
    savemat(copy / "CAD/car.mat", {"car": model | {"faces": model["faces"] - 1}})
    with pytest.raises(InputError, match=r"car\.mat: model 1: its faces must count"):
        Pascal3D(copy, "val").landmarks()
    write_annotation(copy / FIRST, [])
    with pytest.raises(InputError, match="has no car that can be used"):
        Pascal3D(copy, "imagenet_train")
    (copy / "Images/car_pascal/2008_000004.jpg").unlink()
    with pytest.raises(InputError, match="no image for 1 of the 2 frames, such as 2008_000004"):
        Pascal3D(copy, "val")


def test_a_resized_image_takes_its_labels_along_and_a_turned_one_is_refused(copy):
    dataset = Pascal3D(copy, "imagenet_train")
    before, path = dataset[0], dataset.paths[0]
    save_image(resize(before.image, (60, 100)), path)
    assert dataset[0].camera.focal == (1500, 1500)
    assert_close(dataset[0].instances.boxes_2d, before.instances.boxes_2d / 2 - 0.25)
    save_image(load_image(path).mT, path)
    with pytest.raises(InputError, match=r"n01_1\.JPEG is 60 x 100.*200 x 120"):
        dataset[0]


def test_the_small_presets_train_detect_and_are_scored(pascal, cli):
    """They take the number of templates and of keypoints from the data."""
    table = cli("compare-cars streets --steps 2 --batch-size 2 --out runs --data", pascal)
    assert "\n| GSNet |" in table and "\n| BAAM |" in table and "2 steps of batch 2" in table
    record = json.loads(next(Path("runs").glob("*-val.json")).read_text())
    assert record["results"]["baam"]["skipped"]["cars with no fitted viewpoint"] == 1
    assert sorted(path.stem[-6:] for path in Path("runs").glob("*.jpg")) == [
        "val-s3",
        "val-s4",
        "val-s5",
    ]
    model = load_model("runs/gsnet/weights.safetensors")
    assert (model.config.templates, model.config.keypoints) == ((4, 1352, 2700), 12)
    warnings = [*Pascal3D(pascal, "train").check_training(model)]
    assert warnings == [
        "Not learned: cars with no fitted viewpoint (3), images with no other car (1)."
    ]

    cli("detect --weights runs/gsnet/weights.safetensors --out found --data", pascal)
    assert json.loads(Path("found/car_poses/2008_000003.json").read_text())
