"""mmdetection3d trains a small PGD on a made-up KITTI frame, resumes it, and scores it."""

import json
import math
from pathlib import Path

import mmdet3d
import mmengine
import numpy as np
from PIL import Image

from tests.outside import run_tool
from tests.outside.layers import check_layers

CONFIG = """
_base_ = "mmdet3d::pgd/pgd_r101-caffe_fpn_head-gn_4xb3-4x_kitti-mono3d.py"
model = dict(
    backbone=dict(depth=18, init_cfg=None),
    neck=dict(in_channels=[64, 128, 256, 512]),
    bbox_head=dict(stacked_convs=1),
    test_cfg=dict(score_thr=0.0),
)
_base_.train_dataloader.dataset.pipeline[2].scale = (96, 64)
train_dataloader = dict(batch_size=1, num_workers=0, persistent_workers=False)
test_dataloader = dict(num_workers=0, persistent_workers=False)
train_cfg = dict(max_epochs=1, val_interval=9)
val_cfg = None
val_dataloader = None
val_evaluator = None
default_hooks = dict(checkpoint=dict(interval=1), logger=dict(interval=1))
log_level = "WARNING"
"""


def write_frame(folder):
    images = folder / "training" / "image_2"
    images.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(images / "0.png")
    intrinsics = [[90.0, 0, 48, 0], [0, 90, 32, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    camera = {"img_path": "0.png", "height": 64, "width": 96, "cam2img": intrinsics}
    camera |= {"lidar2cam": np.eye(4).tolist(), "lidar2img": intrinsics}
    car = {"bbox": [25.0, 18, 71, 46], "bbox_3d": [0.0, 0.8, 8, 3.9, 1.6, 1.6, 0.3]}
    car |= {"bbox_label": 2, "bbox_label_3d": 2, "center_2d": [48.0, 32], "depth": 8.0}
    car |= {"truncated": 0.0, "occluded": 0, "alpha": 0.3, "score": 0.0}
    frame = {"sample_idx": 0, "images": {"CAM2": camera}, "instances": [car]}
    frame["cam_instances"] = {"CAM2": [car]}
    classes = {"categories": {"Pedestrian": 0, "Cyclist": 1, "Car": 2}}
    for split in ("train", "val"):
        infos = {"metainfo": classes, "data_list": [frame]}
        mmengine.dump(infos, folder / f"kitti_infos_{split}.pkl")


def logged(pattern):
    paths = sorted(Path().glob(pattern))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


check_layers()
write_frame(Path("data/kitti"))
Path("pgd.py").write_text(CONFIG)
run_tool(mmdet3d, "train.py", "pgd.py", "--work-dir=run")
longer = "--cfg-options", "train_cfg.max_epochs=2"
run_tool(mmdet3d, "train.py", "pgd.py", "--work-dir=run", "--resume", *longer)
steps = logged("run/*/vis_data/scalars.json")
assert [step["epoch"] for step in steps] == [1, 2], steps
assert all(0 < step["grad_norm"] < math.inf for step in steps), steps

run_tool(mmdet3d, "test.py", "pgd.py", "run/epoch_2.pth", "--work-dir=scores")
(scores,) = logged("scores/*/*.json")
assert any("Car_3D_AP40_moderate" in name for name in scores), scores
print("mmcv 2 trained, resumed and scored.")
