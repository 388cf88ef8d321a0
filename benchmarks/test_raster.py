"""No library draws pillars, so the rival is the vectorised PyTorch reference."""

import torch
from torch.nn.utils.rnn import pad_sequence

import dp_kernels
from benchmarks.workloads import DEVICE, both_directions, clevr_scenes, projections, sized
from dp_kernels import reference


@both_directions
def test_rasterize_pillars(backward, race):
    scenes = clevr_scenes(sized(16, 2), 256)
    boxes = pad_sequence([scene.boxes for scene in scenes], batch_first=True).to(DEVICE)
    view = projections(scenes), (256, 256)
    race(
        "rasterize_pillars 16 × 256²",
        lambda *table: dp_kernels.rasterize_pillars(boxes, *table, *view).image,
        {"reference": lambda *table: reference.rasterize_pillars(boxes, *table, *view).image},
        [
            torch.randn(*boxes.shape[:2], 35, device=DEVICE),
            torch.randn(len(scenes), 35, device=DEVICE),
        ],
        backward=backward,
        tolerance=1e-2,  # the rival's float32 geometry moves a few edge pixels
    )
