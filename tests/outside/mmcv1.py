"""In two processes, mmdet 2 trains and validates a small RetinaNet with deformable layers."""

import json
import math
import os
from pathlib import Path

import mmdet
import mmdet3d.models  # noqa: F401  # which imports most of mmcv's ops
import numpy as np
from mmcv.runner import CheckpointLoader
from PIL import Image

from tests.outside import run_tool
from tests.outside.layers import check_layers

CONFIG = """
_base_ = "{configs}/retinanet/retinanet_r18_fpn_1x_coco.py"
model = dict(
    backbone=dict(init_cfg=None),
    neck=dict(conv_cfg=dict(type="DCNv2"), out_channels=32),
    bbox_head=dict(num_classes=1, in_channels=32, feat_channels=32, stacked_convs=1),
    test_cfg=dict(score_thr=0.0, nms_pre=50),
)
load = dict(type="LoadImageFromFile", to_float32=True)
to_tensors = [dict(type="Normalize", mean=[0] * 3, std=[255] * 3), dict(type="DefaultFormatBundle")]
resize = dict(type="Resize", img_scale=(96, 64))
train = [load, dict(type="LoadAnnotations"), resize, dict(type="RandomFlip", flip_ratio=0.5)]
train += [*to_tensors, dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels"])]
test = [dict(type="Resize"), dict(type="RandomFlip"), *to_tensors]
test += [dict(type="Collect", keys=["img"])]
test = [load, dict(type="MultiScaleFlipAug", img_scale=(96, 64), transforms=test)]
files = dict(classes=["car"], ann_file="{own}/coco.json", img_prefix="{own}")
data = dict(
    samples_per_gpu=1,
    workers_per_gpu=0,
    train=dict(pipeline=train, **files),
    val=dict(pipeline=test, **files),
)
runner = dict(max_epochs=1)
evaluation = dict(save_best="bbox_mAP")
log_config = dict(interval=1)
log_level = "WARNING"
dist_params = dict(backend="gloo")
"""


def write_pictures(folder):
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "0.png")
    images = [{"id": i, "file_name": "0.png", "height": 64, "width": 96} for i in range(4)]
    car = {"category_id": 1, "area": 1600, "iscrowd": 0}
    cars = [car | {"id": i + 1, "image_id": i, "bbox": [9 * i, 9, 40, 40]} for i in range(4)]
    coco = {"images": images, "annotations": cars, "categories": [{"id": 1, "name": "car"}]}
    (folder / "coco.json").write_text(json.dumps(coco))


os.environ["LOCAL_RANK"] = "0"  # both processes share one GPU, which is why they use Gloo
is_first = os.environ["RANK"] == "0"
own = Path(f"rank{os.environ['RANK']}")
own.mkdir()
write_pictures(own)
configs = Path(mmdet.__file__).parent / ".mim" / "configs"
(own / "retinanet.py").write_text(CONFIG.format(configs=configs, own=own))
run_tool(mmdet, "train.py", own / "retinanet.py", "--work-dir=run", "--launcher=pytorch")
if is_first:
    (log,) = Path("run").glob("*.log.json")
    _, *steps, scores = map(json.loads, log.read_text().splitlines())
    assert len(steps) == 2, steps
    assert all(0 < step["loss"] < math.inf for step in steps), steps
    assert "bbox_mAP" in scores, scores
    weights = CheckpointLoader.load_checkpoint("run/epoch_1.pth")["state_dict"]
    assert weights["neck.fpn_convs.0.conv.conv_offset.weight"].any()  # which start at zero
    print("mmcv 1.x trained and validated in two processes.")
else:
    check_layers()
