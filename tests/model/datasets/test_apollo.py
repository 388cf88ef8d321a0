"""ApolloCar3D's readers, and the generated streets that stand in for it."""

import json
import pickle
import shutil

import numpy as np
import pytest
import shapely
import torch
from scipy.spatial.transform import Rotation

from diffpillars import Apollo, InputError, Prediction, Scene, SceneObject, save_image
from diffpillars.datasets.apollo.car_templates import procedural_templates
from diffpillars.datasets.apollo.dataset import CAMERA
from diffpillars.datasets.apollo.labels import KEYPOINT_FLIP, read_coco, write_poses
from diffpillars.datasets.apollo.mesh_files import read_car_meshes, read_mesh, read_templates
from diffpillars.datasets.apollo.streets import Streets
from diffpillars.metrics.silhouettes import Silhouettes
from diffpillars.structures import Instances, meshes
from diffpillars.transforms.augment import cropped, flipped
from tests.model.helpers import assert_close


def inside_share(apollo, cars):
    inside = []
    for labels in read_coco(apollo / "gsnet/apollo_val.json.gz")[0].values():
        for car in (
            labels.select(i) for i, number in enumerate(labels.ids.tolist()) if number in cars
        ):
            vertices = meshes.apply_poses(cars[int(car.ids)].vertices, car.poses)
            outline = shapely.multipoints(
                meshes.at_origin(CAMERA).project(vertices)[:, :2].numpy()
            ).convex_hull
            inside += shapely.contains_xy(
                outline, car.keypoints[car.keypoints[:, 2] > 0, :2].numpy()
            ).tolist()
    return len(inside), np.mean(inside)


def test_real_keypoints_fall_inside_the_real_posed_meshes(apollo):
    count, share = inside_share(apollo, read_car_meshes(apollo / "car_models_json"))
    assert count > 2000 and share >= 0.9


def test_gsnets_templates_are_the_official_cars_in_metres(apollo, real_templates):
    templates = read_templates(real_templates)
    assert templates.vertices.shape == procedural_templates().vertices.shape == (79, 1352, 3)
    found = Instances.from_poses(torch.zeros(79, 6), torch.arange(79), vertices=templates.vertices)
    similarity = Silhouettes(read_car_meshes(apollo / "car_models_json"), faces=templates.faces)
    assert min(similarity(found, car_id, car_id) for car_id in (2, 6, 46)) > 0.95


def test_rotations_are_scipys():
    angles = torch.randn(9, 3, dtype=torch.float64) * 2
    np.testing.assert_allclose(
        meshes.rotation_matrices(angles), Rotation.from_euler("xyz", angles).as_matrix()
    )


def test_procedural_cars_are_closed_symmetric_and_distinct():
    vertices, faces, _, keypoints = procedural_templates()
    edges = {
        (a, b) for ring in faces.tolist() for a, b in zip(ring, ring[1:] + ring[:1], strict=True)
    }
    assert len(edges) == 3 * 2700 and edges == {(b, a) for a, b in edges}
    assert (torch.linalg.det(vertices[:, faces]).sum(dim=1) / 6).min() > 3  # cubic metres
    points = vertices[:, keypoints]
    assert_close(points[:, KEYPOINT_FLIP], points * torch.tensor([-1, 1, 1]))
    assert len(keypoints.unique()) == 66 and torch.pdist(vertices.flatten(1)).min() > 0.3


@pytest.mark.parametrize(
    "change", [lambda v: v, flipped, lambda v: cropped(v, 9, -7, 300, 150).resized((90, 200))]
)
def test_a_streets_labels_are_where_its_cars_are(change):
    view, templates = change(Streets(5).read(1)), procedural_templates()
    labels, camera = view.instances, view.camera
    vertices = meshes.apply_poses(templates.vertices[labels.ids], labels.poses)
    want, is_seen = (
        meshes.at_origin(camera).project(vertices[:, templates.keypoints]),
        labels.keypoints[..., 2] > 0,
    )
    assert 0.2 < is_seen.float().mean() < 0.6
    assert_close(labels.keypoints[is_seen][:, :2], want[is_seen][:, :2], atol=1e-3, rtol=0)

    face = meshes.rasterize(camera, meshes.merge_meshes(vertices, templates.faces)).face
    is_lamp = (templates.parts[labels.ids].flatten()[face] == 4) & (face >= 0)
    red, green, _ = view.image[:, is_lamp].median(dim=1).values
    assert is_lamp.sum() > 50 and red > 0.5 > 0.2 > green


def test_written_streets_read_back(streets):
    data, made = Apollo(streets, "val"), Streets(6, "val")
    assert len(data) == 6 and not torch.equal(made.read(0).image, Streets(6).read(0).image)
    assert_close(data.templates, made.templates, atol=1e-4, rtol=0)
    got, want = data[3], made.read(3)
    assert got.scene == want.scene
    assert_close((got.image, got.instances), (want.image, want.instances), atol=0.006, rtol=0)


@pytest.fixture
def official(streets, tmp_path):
    """Two frames in the official layout, with small images and keypoint files in another order."""
    shutil.copytree(streets / "car_deform_result", tmp_path / "car_deform_result")
    poses = torch.tensor(
        [[0.15, 0.1, 3.1, -3, 3, 15], [3, 0.2, 0, -2, 5, 30], [3, 0, 0, 9, 50, 400]]
    )
    labels, templates, folder = (
        Instances.from_poses(poses, torch.tensor([3, 7, 9])),
        procedural_templates(),
        tmp_path / "train",
    )
    points = meshes.apply_poses(templates.vertices[labels.ids][:, templates.keypoints], poses)
    points = meshes.at_origin(CAMERA).project(points)[:2, 5:40, :2]
    for frame in ("a", "b"):
        save_image(torch.rand(3, 271, 338), folder / f"images/{frame}.jpg")
        write_poses(labels, folder / f"car_poses/{frame}.json")
    (folder / "keypoints/b").mkdir(parents=True)
    for k, rows in enumerate(points.flip(0).tolist()):
        text = "".join(f"{i}\t{u}\t{v}\r\n" for i, (u, v) in enumerate(rows, start=5))
        (folder / f"keypoints/b/b_{k}.txt").write_text(text)
    (folder / "split").mkdir()
    (folder / "split/train-list.txt").write_text("a.jpg\n")
    (folder / "split/validation-list.txt").write_text("b.jpg\n")
    return tmp_path, labels, points


def test_the_official_layout(official):
    root, labels, points = official
    assert (
        Apollo(root, "train").frames == ["a"]
        and not Apollo(root, "train")[0].instances.keypoints[..., 2].any()
    )
    data = Apollo(root, "val")
    got = data[0].resized(CAMERA.size).instances
    assert got.ids.tolist() == [3, 7] and len(data.read(0).instances.ids) == 3
    assert_close(got.keypoints[:, 5:40, :2], points, atol=0.01, rtol=0)
    assert got.keypoints[..., 2].sum(dim=1).tolist() == [35, 35]

    mask = torch.zeros(3, 271, 338)
    mask[:, :, :140] = 1
    save_image(mask, root / "train/ignore_mask/b.jpg")
    objects = [SceneObject("car", 1, (x, 0, 0, 1, 1, 1, 0)) for x in range(3)]
    scene, kept, _ = data.postprocess(0, Prediction(Scene(CAMERA, (), objects), labels))
    assert kept.ids.tolist() == [7, 9] and scene.boxes[:, 0].tolist() == [1, 2]

    (root / "train/keypoints/b/b_0.txt").write_text("66 1 2\n")
    with pytest.raises(InputError, match=r"b_0\.txt: a keypoint's index must be 0 to 65"):
        data[0]
    shutil.rmtree(root / "train/keypoints")
    with pytest.raises(InputError, match="keypoints is missing"):
        data[0]
    assert Apollo.recognizes(root, "val")
    (root / "train/images").rename(root / "train/overlays")  # as `detect` leaves a folder
    assert not Apollo.recognizes(root, "val")
    (root / "train/overlays").rename(root / "train/images")
    (root / "car_deform_result/5.obj").unlink()
    with pytest.raises(InputError, match=r"has no 5\.obj"):
        Apollo(root, "val")[0]


VERTICES, FACES = np.arange(12.0).reshape(4, 3), np.array([[1, 2, 3], [1, 3, 4]])


def python_2_array(array):
    kind, data = array.dtype.str[1:], repr(array.tobytes())[1:]
    return (
        "cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        f"(I1\n(I{len(array)}\nI3\ntcnumpy\ndtype\n(S'{kind}'\nI0\nI1\ntR"
        f"(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI00\nS{data}\ntb"
    )


@pytest.mark.parametrize("form", [0, 2, 4, 5, "python 2", "json", "obj"])
def test_a_mesh_reads_alike_in_every_form(form, tmp_path):
    fields = {
        "car_type": "2x",
        "vertices": np.asfortranarray(VERTICES),
        "faces": FACES.astype(">i4"),
    }
    if form == "python 2":
        vertices, faces = map(python_2_array, (VERTICES, FACES))
        content = f"(dS'vertices'\n{vertices}sS'faces'\n{faces}s.".encode()
    elif form == "json":
        content = json.dumps(fields, default=np.ndarray.tolist).encode()
    elif form == "obj":
        lines = [
            "# a square",
            *("V {} {} {}".format(*row) for row in VERTICES),
            "",
            "vn 0 0 1",
            "f 1//1 2//1 3//1 -1//1",
        ]
        content = "\r\n".join(lines).encode("utf-8-sig")
    else:
        content = pickle.dumps(fields, protocol=form)
    (tmp_path / f"019-SUV.{form if form in ('json', 'obj') else 'pkl'}").write_bytes(content)
    mesh = read_car_meshes(tmp_path)[46]
    assert (
        mesh.vertices.tolist() == (VERTICES * (-1, -1, 1)).tolist()
        and mesh.faces.tolist() == (FACES - 1).tolist()
    )


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    whole = pickle.dumps({"vertices": VERTICES, "faces": FACES})
    contents = {
        r"names _?io\.open": pickle.dumps({"vertices": Touch(), "faces": FACES}),
        "must hold numbers": pickle.dumps({"vertices": VERTICES.astype(object), "faces": FACES}),
        "from 1 to 4": pickle.dumps({"vertices": VERTICES, "faces": FACES - 1}),
        "cannot read mesh": whole[:-30],
    }
    for message, content in contents.items():
        (tmp_path / "car.pkl").write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_mesh(tmp_path / "car.pkl")
    assert not (tmp_path / "ran").exists()
