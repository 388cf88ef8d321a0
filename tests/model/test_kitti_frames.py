import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from diffpillars import InputError, Kitti, score_kitti
from diffpillars.datasets.augment import cropped, flipped, randomly_cropped
from diffpillars.datasets.kitti.evaluation import as_results
from diffpillars.datasets.kitti.labels import read_objects, write_results
from diffpillars.structures import geometry
from dp_kernels import rasterize_pillars


def test_real_boxes_project_as_the_devkit_projects_them(kitti):
    data = Kitti(kitti, "sample")
    for index, frame in enumerate(data.frames):
        text = (kitti / f"training/calib/{frame}.txt").read_text()
        p2 = np.array(text.split("P2:")[1].split()[:12], dtype=float).reshape(3, 4)
        lines = [x.split() for x in data.label_paths[index].read_text().splitlines()]
        rows = np.array([x[8:] for x in lines if x[0] in ("Car", "Pedestrian", "Cyclist")], float)
        want = np.c_[rows[:, 3], rows[:, 4] - rows[:, 0] / 2, rows[:, 5], np.ones(len(rows))] @ p2.T
        scene = data.read(index).scene
        got = geometry.project_points(scene.boxes[None, :, :3], scene.camera.projection()[None])[0]
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-2)


def test_real_labels_survive_result_files(kitti, tmp_path):
    data = Kitti(kitti, "sample")
    for index, frame in enumerate(data.frames):
        write_results(as_results([data.read(index).scene]), tmp_path / f"{frame}.txt")
    got = read_objects(sorted(tmp_path.iterdir()), scored=True)
    want = data.labels.only(np.isin(data.labels.names, ["car", "pedestrian", "cyclist"]))
    assert got.names.tolist() == want.names.tolist()
    np.testing.assert_allclose(got.camera_boxes, want.camera_boxes, atol=1e-4)
    whole = (want.column("truncation") == 0) & (want.names == "car")
    np.testing.assert_allclose(got.column("alpha")[whole], want.column("alpha")[whole], atol=0.03)
    np.testing.assert_allclose(got.image_boxes[whole], want.image_boxes[whole], atol=4)

    curves = score_kitti(kitti / "training/label_2", tmp_path).curves
    cars = [c for c in curves if (c.name, c.metric, c.difficulty) == ("Car", "3d", "moderate")]
    assert [(c.hits, c.false_positives) for c in cars] == [(17, 0)] * 2


CHANGES = {
    "flip": flipped,
    "crop": lambda view: cropped(view, 17, -9, 160, 120),
    "both": lambda view: randomly_cropped(flipped(view), np.random.default_rng(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_flips_and_crops_keep_the_geometry(change, painted):
    """Drawing the changed scene with the changed camera gives the changed pixels."""
    view = CHANGES[change](Kitti(painted, "train", depth=True)[0])
    boxes, camera = view.scene.boxes[None], view.camera
    table, projection = (torch.eye(3)[None, :2], torch.full((1, 3), 0.5)), camera.projection()[None]
    drawn, is_inside = rasterize_pillars(boxes, *table, projection, camera.size), view.image.any(0)
    assert (view.depth > 0).sum() > 2000
    assert ((drawn.image[0] - view.image).abs().amax(0) > 0.01)[is_inside].sum() < 5
    assert ((drawn.depth[0] - view.depth).abs() > 0.01)[is_inside].sum() < 5
    last = torch.tensor(camera.size[::-1] * 2) - 1
    boxes_2d = geometry.project_boxes(boxes, projection, camera.size)[0]
    torch.testing.assert_close(
        view.instances.boxes_2d.clamp(0 * last, last), boxes_2d, atol=0.01, rtol=0
    )


def test_lidar_gives_each_pixel_its_nearest_return(painted):
    shutil.rmtree(painted / "training/depth_2")
    assert Kitti(painted, "train", depth=True)[0].depth is None
    (folder := painted / "training/velodyne").mkdir()
    near, far = (10.27, -1, -0.58, 0), (20.27, -2.08, -1.08, 0)  # at (1, 0.5, 10) from the camera
    points = [far, near, (-5, 0, 0, 0), (3, 50, 0, 0), (np.nan,) * 4]
    np.array(points, dtype="<f4").tofile(folder / "000000.bin")
    (folder / "000001.bin").write_bytes(b"12345")
    data = Kitti(painted, "train", depth=True)
    depth = data[0].depth
    assert depth.nonzero().tolist() == [[51, 117]] and depth[51, 117] == pytest.approx(10.003)
    with pytest.raises(InputError, match=r"000001\.bin: it must hold four"):
        data[1]


def test_files_read_alike_however_they_were_saved(painted):
    want = Kitti(painted, "train").read(0).scene
    for path in painted.rglob("*.txt"):
        text = "\n" + path.read_text().replace(" ", "\t ").upper() + "\n\n"
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    (painted / "training/image_2/000000.png").rename(painted / "training/image_2/000000.PNG")
    assert Kitti(painted, "train").read(0).scene == want == Kitti(painted, "training").read(0).scene


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ImageSets/train.txt", None, "there is no list .* training, testing"),
        ("ImageSets/train.txt", "000007", "no file for 1 of the 1 frames, such as 000007.png"),
        ("training/label_2/000001.txt", None, "label_2 has no file for 1 of the 2"),
        ("training/calib/000000.txt", "P1: 1 2", "one line for P2"),
        ("training/calib/000000.txt", "P2: 1,2,3", "12 numbers, found 3"),
        ("training/calib/000000.txt", "P2:" + " 1" * 12, "rectified"),
        ("training/calib/000000.txt", "P2:" + " 0" * 10 + " 1 0", "rectified"),
        ("training/depth_2/000000.png", Image.new("L", (192, 96)), "16-bit"),
        ("training/depth_2/000000.png", Image.new("I;16", (9, 9)), r"its image's is \[96, 192\]"),
    ],
)
def test_bad_files_are_named(name, content, message, painted):
    (painted / name).unlink()
    if content:
        (painted / name).write_text(content) if isinstance(content, str) else content.save(
            painted / name
        )
    with pytest.raises(InputError, match=message):
        Kitti(painted, "train", depth=True)[0]
