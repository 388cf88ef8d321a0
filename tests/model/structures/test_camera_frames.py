"""Cameras and labels that are in another frame, or for another picture, than they seem to be."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from diffpillars import (
    Camera,
    InputError,
    Kitti,
    Sample,
    Scene,
    detect,
    open_dataset,
    score_kitti,
)
from diffpillars.structures.camera import FORWARD_X
from tests.model.api.test_result_folder import Brightness, picture

K = [[600, 0, 239.5], [0, 610, 159.5], [0, 0, 1]]
SIZE = {"width": 480, "height": 320}


def calibration(path, *numbers):
    """For pictures of 12 x 8. Camera n has a focal length of 20 + n."""
    lines = (f"P{n}: {20 + n} 0 5.5 0 0 {20 + n} 3.5 0 0 0 1 0\n" for n in numbers)
    Path(path).write_text("".join(lines))
    return path


@pytest.mark.parametrize("R", [np.eye(3), [0, 0, 0], [0.01, 0.1, 0]])
def test_a_camera_without_a_pose_is_refused(R):
    with pytest.raises(InputError, match=r"\[\[0, -1, 0\], \[0, 0, -1\], \[1, 0, 0\]\]"):
        Camera.from_opencv(K, R, [0.5, 0, 0], **SIZE)


def test_such_a_camera_is_refused_from_a_file_too(cli, bundled):
    camera = replace(Camera.level(600, (320, 480)), rotation=np.eye(3))
    camera.save("camera.json")
    assert "--fov" in cli("detect a.png --camera camera.json --force --out out", fails=True)
    with pytest.raises(InputError, match="tipped over"):
        bundled.reconstruct("a.png", Camera.load("camera.json"), force=True)
    with pytest.raises(InputError, match="tipped over"):
        Sample.from_scene(torch.zeros(3, 320, 480), Scene(camera, (), ()))


@pytest.mark.filterwarnings("error")
def test_a_world_whose_z_is_not_up_is_warned_of():
    y_down = Rotation.from_euler("y", 70, degrees=True).as_matrix()
    z_down = np.array(FORWARD_X) @ np.diag([1, -1, -1])
    for R in (y_down, z_down):
        with pytest.warns(UserWarning, match="turn the world so that z is up"):
            Camera.from_opencv(K, R, **SIZE)
    for pitch in (-60, 0, 45, 90):
        R = Rotation.from_euler("x", pitch, degrees=True).as_matrix() @ FORWARD_X
        Camera.from_opencv(K, R, **SIZE)


def test_a_level_camera_from_k_or_a_field_of_view(cli):
    from_k, from_fov = Camera.from_opencv(K, **SIZE), Camera.from_fov(60, **SIZE)
    ahead_and_up = torch.tensor([10.0, 0, 1])
    assert from_k.project(ahead_and_up).tolist() == pytest.approx([239.5, 159.5 - 61, 10])
    left_edge = torch.tensor([1, math.tan(math.radians(30)), 0])
    assert from_fov.project(left_edge).tolist() == pytest.approx([-0.5, 159.5, 1], abs=1e-4)
    line = "detect a.png --force --steps 1 --overwrite --out out"
    for option, camera in {
        "--intrinsics 600 610 239.5 159.5": from_k,
        "--fov 60": from_fov,
    }.items():
        cli(f"{line} {option}")
        assert Scene.load("out/a.json").camera == camera
    for options, says in [
        ("a.png a.jpg --fov 180", "between 0 and 180"),
        ("a.png --fov nan", "between 0 and 180"),
        ("a.png --intrinsics 0 1 1 1", "positive fx"),
        ("a.png --intrinsics 1 1 inf 1", "principal"),
        ("a.png --fov 60 --camera out/a.json", "only one of"),
        ("--data . --fov 60", "--fov goes with image files"),
    ]:
        assert says in cli(f"detect {options} --out other", fails=True)


def test_a_calibration_of_another_picture_is_noted_once(cli, capsys):
    detect(Brightness(), [picture("b.png")], camera=calibration("calib.txt", 2), out="fits")
    assert not capsys.readouterr().err
    shutil.copy("a.png", "b.png")
    detect(Brightness(), ["a.png", "b.png"], camera="calib.txt", out="out")
    assert capsys.readouterr().err.count("about 12 x 8, and this one is 480 x 320") == 1


def test_a_data_set_whose_images_were_resized_is_noted_once(painted, capsys):
    for path in painted.glob("training/image_2/*"):
        Image.new("RGB", (96, 48)).save(path)
    dataset = Kitti(painted, "train")
    assert dataset[0] and dataset[1]
    assert capsys.readouterr().err.count("and this one is 96 x 48") == 1


@pytest.mark.parametrize(
    ("folder", "numbers", "focal"),
    [
        ("image_3", range(4), 23),
        ("drive/image_00/data", range(4), 20),
        ("image_3", [2], 22),
        ("image_3/crops", range(4), 22),
    ],
)
def test_a_picture_gets_the_camera_of_its_kitti_folder(folder, numbers, focal, cli):
    camera = calibration("calib.txt", *numbers)
    detect(Brightness(), [picture(f"{folder}/a.png")], camera=camera, out="out")
    assert Scene.load("out/a.json").camera.focal == (focal, focal)


@pytest.mark.parametrize("folders", ["image_0 image_2", "image_0", "image"])
def test_waymos_layouts_are_named(folders, cli):
    images = [picture(f"training/{folder}/0.png") for folder in folders.split()]
    Path("training/calib").mkdir()
    camera = calibration("training/calib/0.txt", *range(5))
    with pytest.raises(InputError, match=r"Waymo.*rename its folders"):
        open_dataset(".", "training")
    with pytest.raises(InputError, match=r"Waymo.*`intrinsics`"):
        detect(Brightness(), images[:1], camera=camera, out="out")


def write_cars(folder, places, end=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    lines = (f"Car 0 0 0 0 0 0 0 1.5 1.8 4.2 {x} {y} {z} 0{end}\n" for x, y, z in places)
    Path(folder, "000000.txt").write_text("".join(lines))
    return folder


IN_CAMERA = [(-9, 1.6, 27), (-3, 1.7, 14), (3, 1.6, 26), (9, 1.9, 33)]


@pytest.mark.parametrize("ground", [-6, -0.95, 0.75])
def test_boxes_in_a_frame_whose_z_is_up_are_refused(ground, cli, painted):
    z_up = [(z, -x, ground) for x, _, z in IN_CAMERA]
    results = write_cars("results", z_up, " 0.9")
    for labels, fault in ((z_up, "labels"), (IN_CAMERA, "results")):
        with pytest.raises(InputError, match=f"the {fault} seem to be in a frame whose z is up"):
            score_kitti(write_cars("labels", labels), results, all_objects=True)
    shutil.rmtree(painted / "training/label_2")
    write_cars(painted / "training/label_2", z_up)
    (painted / "ImageSets/train.txt").write_text("000000")
    with pytest.raises(InputError, match="frame whose z is up"):
        Kitti(painted, "train")


@pytest.mark.parametrize(
    "places",
    [
        [(5, 1.6, -30), (0, 1.7, -12), (-4, 1.6, -1), (3, 1.5, 20)],  # all round the vehicle
        [(0, 1.6, 20), (4, -5, 20)],  # one on a bridge
        [(0, 8, 6), (3, 2, 20), (-3, -8, 50)],  # from a mast, looking down
        [(0, 1.6, 0), (9, 1.7, 0)],  # beside the camera
    ],
)
def test_unusual_places_in_the_cameras_frame_are_scored(places, cli):
    labels = write_cars("labels", places)
    assert score_kitti(labels, labels, all_objects=True).curves[0].hits == len(places)
