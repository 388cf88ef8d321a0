"""A small data set in KITTI's layout, whose cars are painted boxes. It needs no download."""

import numpy as np
import torch
from PIL import Image

import dp_kernels
from diffpillars import Scene, SceneObject, save_image
from diffpillars.datasets.kitti import Calibration
from diffpillars.datasets.kitti.evaluation import as_results

SIZE = 96, 192
P2 = "P2: 210 0 94.5 12.6 0 210 40.2 0.06 0 0 1 0.003"
CALIBRATION = (
    f"{P2}\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.08 1 0 0 -0.27\n"
)
CARS = (
    [(9.0, 1.8, -0.9, 4.1, 1.7, 1.5, 0.3), (11.5, -2.6, -0.8, 3.6, 1.6, 1.6, 2.6)],
    [(10.0, -0.5, -0.85, 3.9, 1.6, 1.4, -1.2)],
)


def write_painted_kitti(root):
    for name in ("image_2", "label_2", "calib", "depth_2"):
        (root / "training" / name).mkdir(parents=True)
    (root / "ImageSets").mkdir()
    (root / "ImageSets/train.txt").write_text("000000\n000001\n")
    for index, cars in enumerate(CARS):
        image, label, calib, depth = (
            root / "training" / name.format(f"{index:06}")
            for name in ("image_2/{}.png", "label_2/{}.txt", "calib/{}.txt", "depth_2/{}.png")
        )
        calib.write_text(CALIBRATION)
        camera = Calibration.load(calib).camera(SIZE)
        scene = Scene(camera, (), tuple(SceneObject("Car", 1.0, box) for box in cars))
        colors = torch.eye(3)[None, index : index + len(cars)]
        drawn = dp_kernels.rasterize_pillars(
            scene.boxes[None], colors, torch.full((1, 3), 0.5), camera.projection()[None], SIZE
        )
        save_image(drawn.image[0], image)
        Image.fromarray((drawn.depth[0].numpy() * 256).round().astype(np.uint16)).save(depth)
        rows = (" ".join(f"{x:.4f}" for x in row[2:14]) for row in as_results([scene]).values)
        label.write_text("".join(f"Car 0 0 {row}\n" for row in rows))
    return root
