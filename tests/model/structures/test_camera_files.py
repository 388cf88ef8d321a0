"""Cameras and calibrations in the forms that other tools write."""

import re
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from diffpillars import Camera, InputError, Kitti, Scene
from diffpillars.datasets.kitti.calibration import Calibration
from tests import DATA

FILES = DATA / "files"
P2 = "P2: 520.5 0 238 0 0 522.5 161.5 0 0 0 1 0"
K = np.array([[520.5, 0, 238], [0, 522.5, 161.5], [0, 0, 1]])


@pytest.mark.parametrize(
    "name",
    [
        "calib_raw_cam_to_cam/calib_cam_to_cam.txt",
        "calib_repeated_key/calib.txt",
        "calib_small_skew/calib.txt",
        "camera_opencv_yaml/camera.yml",
    ],
)
def test_calibrations_that_are_read(name, cli):
    cli("detect --force --out out --camera", FILES / name, (FILES / name).with_name("image.png"))
    camera = Scene.load("out/image.json").camera
    assert (camera.focal, camera.principal) == ((520.5, 522.5), (238.5, 162.0))


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("camera_plain_intrinsics/camera_intrinsic.txt", "KITTI's calibration.*P2: fx 0 cx"),
        (
            "camera_transforms_json/transforms.json",
            "not a diffpillars camera.*width, height, focal, principal, position, rotation",
        ),
    ],
)
def test_other_cameras_are_refused_with_the_way_on(name, says, cli):
    message = cli("detect a.png --out out --camera", FILES / name, fails=True)
    assert re.search(f"{says}.*Camera.from_opencv", message)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f"{P2}\n{P2.replace('238', '239')}", "lines 1 and 2 give different values for P2"),
        (f"{P2}\n{P2.replace('P2: 520', 'P_rect_02: 620')}", "different values"),
        (P2.replace("520.5 0", "520.5 40"), "a skew of 40 moves pixels by up to 12.4"),
    ],
)
def test_calibrations_that_are_ambiguous_or_skewed(text, says, tmp_path):
    (tmp_path / "calib.txt").write_text(text)
    with pytest.raises(InputError, match=says):
        Calibration.load(tmp_path / "calib.txt")


def test_tracking_and_raw_keys_place_lidar_points(tmp_path):
    root = shutil.copytree(FILES / "calib_tracking_keys/kitti", tmp_path / "kitti")
    assert Kitti(root, "training", depth=True)[0].depth.max() == pytest.approx(10)
    raw = [P2.replace("P2", "P_rect_02"), "R_rect_00: 1 0 0 0 1 0 0 0 1"]
    raw += ["R_rect_02: 0 0 1 0 1 0 -1 0 0", "R: 0 -1 0 0 0 -1 1 0 0", "T: 0.02 -0.08 -0.27"]
    (root / "training/calib/000000.txt").write_text("\n".join(raw))
    assert Kitti(root, "training", depth=True)[0].depth.max() == pytest.approx(10)
    (root / "training/calib/000000.txt").write_text("\n".join(raw[:3]))
    with pytest.raises(InputError, match=r"Tr_velo_to_cam.*calib_velo_to_cam\.txt"):
        Kitti(root, "training", depth=True)[0]


def test_from_opencv_projects_as_opencv_does(tmp_path):
    vector, t, points = np.array([1.9, 0.3, -0.2]), np.array([0.2, 0.5, 9]), np.eye(3)
    R = Rotation.from_rotvec(vector).as_matrix()
    camera, seen = Camera.from_opencv(K, R, t, width=480, height=320), (points @ R.T + t) @ K.T
    np.testing.assert_allclose(
        camera.project(torch.tensor(points))[:, :2], seen[:, :2] / seen[:, 2:]
    )
    for form in (torch.tensor(K), vector[:, None], t[:, None]), (K.tolist(), R.tolist(), [*t]):
        assert Camera.from_opencv(*form, width=480, height=320) == camera
    camera.save(tmp_path / "camera.json")
    assert Camera.load(tmp_path / "camera.json") == camera
    for bad, says in [
        ((K.T, R, t), "intrinsics must be"),
        ((K, np.eye(4), t), r"shapes \[3, 3\], \[4, 4\], \[3\]"),
        ((K, -R, t), "rotation matrix"),
    ]:
        with pytest.raises(InputError, match=says):
            Camera.from_opencv(*bad, width=480, height=320)
