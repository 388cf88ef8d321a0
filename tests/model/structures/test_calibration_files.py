"""Camera files that pycolmap and OpenCV wrote, and those of ROS."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from diffpillars import Camera, InputError, Scene
from tests import DATA

FILES = DATA / "files"
ONE_CAMERA = [*sorted(FILES.glob("camera_opencv/*")), *sorted(FILES.glob("camera_ros/*"))]
OPENCV = (FILES / "camera_opencv/camera.yml").read_text()
COLMAP = "1 OPENCV 480 320 520.5 522.5 238.5 162 0 0 0 0\n"


def assert_is_the_camera(camera):
    """The pixel is where pycolmap puts that point, less the half that it counts from the corner."""
    assert (camera.width, camera.height) == (480, 320)
    pixel = camera.project(torch.tensor([1, -0.1, -0.2], dtype=torch.float64))[:2]
    assert pixel.tolist() == pytest.approx([290.55 - 0.5, 266.5 - 0.5])


@pytest.mark.parametrize("path", ONE_CAMERA, ids=lambda path: path.name)
def test_opencvs_and_ross_files_in_any_encoding(path, tmp_path, capsys):
    typed = tmp_path / path.name.upper()
    typed.write_text("\r\n" + path.read_text().replace("\n", "\r\n\r\n"), "utf-16")
    old_mac = tmp_path / f"mac{path.suffix}"
    old_mac.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    for file in (path, typed, old_mac):
        assert_is_the_camera(Camera.load(file))
        assert "moves a corner by 18 pixels" in capsys.readouterr().err  # as cv2.projectPoints does


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_colmap_gives_each_picture_its_camera(suffix, cli):
    cameras = FILES / f"camera_colmap/cameras{suffix}"
    Path("left").mkdir()
    for name in ("left/b.png", "c.png"):
        shutil.copy("a.png", name)
    cli("detect a.png left --force --steps 1 --out out --camera", cameras)
    assert_is_the_camera(Scene.load("out/a.json").camera)
    assert Scene.load("out/b.json").camera.focal == (600, 600)
    assert "names none as this picture's" in cli(
        "detect c.png --out o --camera", cameras, fails=True
    )
    with pytest.raises(InputError, match=r"has 2 cameras, and no .*images"):
        Camera.load(shutil.copy(cameras, "."))


def test_a_file_without_a_size_takes_the_pictures(cli, capsys):
    Path("cameras.txt").write_text(COLMAP + COLMAP.replace("1 ", "2 ", 1))
    assert_is_the_camera(Camera.load("cameras.txt"))
    assert not capsys.readouterr().err
    Path("camera.yml").write_text(OPENCV.replace("image_", "board_"))
    cli("detect a.png --force --steps 1 --out out --camera camera.yml")
    assert_is_the_camera(Scene.load("out/a.json").camera)
    with pytest.raises(InputError, match="has no image_width"):
        Camera.load("camera.yml")


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("c.txt", COLMAP.replace("OPENCV", "OPENCV_FISHEYE"), "OPENCV_FISHEYE.*image_undistorter"),
        ("c.txt", COLMAP.replace("OPENCV", "PINHOLE"), "has fx, fy, cx, cy, got 8 numbers"),
        ("c.txt", COLMAP.replace("520.5", "520,5"), "520,5"),
        ("c.bin", "short", "ends too soon"),
        ("c.yml", OPENCV + "distortion_model: equidistant", "a fisheye"),
        ("c.yml", OPENCV.replace("520.5", "520,5"), "must have 9 numbers, and has 10"),
        ("c.yml", OPENCV.replace("520.5", "-520.5"), "positive fx"),
        ("c.yml", OPENCV.replace("520.5", "nan"), "finite numbers"),
        ("c.yml", "K: !!python/object/apply:os.getcwd []", "must have 9 numbers"),
        ("c.yml", "fx: 520", "no camera_matrix or K"),
        ("c.yml", "K: [1, 2", "cannot read camera file"),
        ("c.xml", "<opencv_storage>", "cannot read camera file"),
    ],
)
def test_files_that_are_refused(name, text, says, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=says):
        Camera.load(tmp_path / name)


def test_no_pose_is_dropped_in_silence(tmp_path, capsys):
    matrix = {"K": [110, 0, 47.5, 0, 110, 31.5, 0, 0, 1], "width": 96, "height": 64}
    path = tmp_path / "camera.json"
    for key in ("t", "T", "tvec", "extrinsics", "camera_pose"):
        path.write_text(json.dumps(matrix | {key: [0, 0, 9]}))
        Camera.load(path)
        assert "pose is not read" in capsys.readouterr().err
    (tmp_path / "cameras.txt").write_text(COLMAP)
    (tmp_path / "images.txt").write_text("1 1 0 0 0 0 0 9 1 a.png\n")
    Camera.load(tmp_path / "cameras.txt")
    assert "pose is not read" in capsys.readouterr().err

    posed = Camera.look_at((0, -7, 6), focal=110, width=96, height=64)
    for own in (posed, Scene(posed, (), ())):
        own.save(path)
        path.write_text(json.dumps(json.loads(path.read_text()) | matrix))
        assert Camera.load(path).position == posed.position
    assert not capsys.readouterr().err
