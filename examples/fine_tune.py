"""Fine-tunes a detector on classes of one's own, with validation.

    python examples/fine_tune.py

GUPNet starts from ImageNet's backbone, which is downloaded. It takes about a minute on a CPU.
"""

from typing import Any

import torch

import diffpillars
import dp_kernels
from diffpillars import Camera, Instances, Sample, TrainingStep

CLASSES = "crate", "pallet"
SIZES = torch.tensor([[1.2, 1.2, 1.2], [2.0, 1.4, 0.6]])
COLORS = torch.tensor([[0.9, 0.5, 0.1], [0.2, 0.4, 0.9]])
CAMERA = Camera.look_at((0, -7, 6), focal=110, width=96, height=64)


class Warehouse(diffpillars.DetectionDataset):
    """Stands for your own data: a `Sample` is an image, its camera and its boxes."""

    classes = CLASSES

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        generator = torch.Generator().manual_seed(index)
        labels = torch.randint(len(CLASSES), (2,), generator=generator)
        places = torch.tensor([[-2.4, -1.5], [1.0, -1.5]])
        places += torch.rand(2, 2, generator=generator) * torch.tensor([1.4, 3.0])
        sizes = SIZES[labels]
        boxes = torch.cat([places, sizes[:, 2:] / 2, sizes, torch.zeros(2, 1)], dim=1)
        floor = torch.full((1, 3), 0.4)
        drawn = dp_kernels.rasterize_pillars(
            boxes[None], COLORS[labels][None], floor, CAMERA.projection()[None], CAMERA.size
        )
        return Sample(drawn.image[0], CAMERA, Instances(boxes, labels), CLASSES)


def no_progress(step: TrainingStep) -> bool:
    """Ends the run once three validations in a row have found no better weights."""
    return step.best_step is not None and step.step - step.best_step >= 120


def main() -> None:
    scenes: Any = Warehouse(440)  # every data set can be sliced
    held_out = scenes[400:]
    recipe = diffpillars.preset("clevr-gupnet").override({"model.image_size": (96, 64)})
    diffpillars.train(
        recipe,
        out="runs/fine-tune",
        resume=True,
        data=scenes[:400],
        classes=CLASSES,
        steps=160,
        warmup_steps=10,
        backbone_rate=0.3,
        val_data=held_out,
        val_iou=0.5,
        eval_every=40,
        callbacks=[no_progress],
    )

    best: Any = diffpillars.load_model("runs/fine-tune/best.safetensors")
    print(diffpillars.evaluate(best, held_out, iou=0.5))
    sample = held_out[0]
    scene = best.reconstruct(sample.image, sample.camera)
    diffpillars.show(sample, scene).save("runs/fine-tune/boxes.png")


if __name__ == "__main__":
    main()
