"""Data sets and meshes in the forms that other tools write."""

import json
import shutil

import pytest
import torch
from PIL import Image

from diffpillars import InputError, Kitti, Scene, score_a3dp
from diffpillars.datasets.catalog import open_dataset
from diffpillars.datasets.clevr.records import camera_at
from tests import DATA

FILES = DATA / "files"


def test_a_label_with_only_a_2d_box_is_left_out_of_the_scene():
    data = Kitti(FILES / "label_with_2d_box_only/kitti", "training")
    assert data.read(0).scene.labels == ["Car"]
    assert data[0].instances.boxes_2d.tolist() == [[200, 150, 290, 200]]


def test_a_split_may_have_its_own_image_2(cli):
    root = FILES / "kitti_split_folder_layout/data"
    assert Kitti(root, "mini_train").annotations()[0].count == 1
    cli("detect --force --split mini_train --out out --data", root)
    assert Scene.load("out/000000.json").camera.focal == (520.5, 522.5)
    assert "the splits are mini_train" in cli("detect --out other --data", root, fails=True)


def test_kittis_tracking_layout_is_named(tmp_path):
    (tmp_path / "training/label_02").mkdir(parents=True)
    with pytest.raises(InputError, match="tracking labels"):
        open_dataset(tmp_path, "training")


@pytest.mark.parametrize("case", ["clevr_info_is_text", "clevr_other_layout"])
def test_clevr_hans(case):
    data = open_dataset(FILES / case / "data", "val")
    assert (len(data), data.annotations()[0].count) == (1, 3)
    assert data.read(0).camera.position == pytest.approx([7.3, -6.6, 5.5], abs=0.05)


def run_clevrs_generator(root, split, count):
    """Writes what its render_images.py writes by default, at 320 x 240."""
    source = FILES / "clevr_info_is_text/data/scenes/CLEVR_val_scenes.json"
    objects, scenes = json.loads(source.read_text())["scenes"][0]["objects"], []
    camera = camera_at((7.3, -6.6, 5.5), 320, 240)
    for item in objects:
        u, v, depth = camera.project(torch.tensor(item["3d_coords"]).double()).tolist()
        item["pixel_coords"] = [round(u + 0.5), round(v + 0.5), depth]
    for folder in ("images", "scenes"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for stem in (f"CLEVR_{split}_{index:06}" for index in range(count)):
        scenes.append({"split": split, "image_filename": f"{stem}.png", "objects": objects})
        Image.new("RGBA", (320, 240)).save(root / "images" / f"{stem}.png")
        (root / "scenes" / f"{stem}.json").write_text(json.dumps(scenes[-1]))
    merged = {"info": {"version": "1.0", "split": split}, "scenes": scenes}
    (root / "CLEVR_scenes.json").write_text(json.dumps(merged))


@pytest.mark.parametrize("absent", ["nothing", "scenes/*", "CLEVR_scenes.json"])
def test_the_default_output_of_clevrs_generator(absent, tmp_path, cli):
    run_clevrs_generator(root := tmp_path / "output", "new", 2)
    for path in root.glob(absent):
        path.unlink()
    assert sum(rows.count for rows in open_dataset(root, "new").annotations()) == 6
    cli("detect --force --data output --out found")
    camera = Scene.load("found/CLEVR_new_000001.json").camera
    assert camera.position == pytest.approx([7.3, -6.6, 5.5], abs=0.05)


def test_the_generators_named_splits_stay_apart(tmp_path):
    run_clevrs_generator(tmp_path, "train", 3)
    run_clevrs_generator(tmp_path, "val", 2)
    assert [len(open_dataset(tmp_path, split)) for split in ("train", "val")] == [3, 2]
    with pytest.raises(InputError, match="the splits are train, val"):
        open_dataset(tmp_path, "test")


def test_apolloscapes_class_pickles_point_to_the_json_copies():
    root = FILES / "apollo_objloader_pickle"
    with pytest.raises(InputError, match=r"objloader.*car_models_json"):
        score_a3dp(root / "labels", root / "results", meshes=root / "car_models")


def test_pose_files_come_before_a_car_poses_beside_them(tmp_path):
    root = shutil.copytree(FILES / "apollo_objloader_pickle", tmp_path / "apollo")
    (root / "table.txt").write_text("1")
    (root / "results/car_poses").mkdir()
    (root / "results/car_poses/f.json").write_text("[]")
    figures = score_a3dp(root / "labels", root / "results", root / "table.txt")
    assert figures["baam"]["A3DP-Abs"]["c0"] == 1
