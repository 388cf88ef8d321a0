"""Gathers the figures that `diffpillars evaluate` prints."""

from statistics import fmean
from typing import Any

from torch import Tensor

import dp_kernels
from diffpillars.data.samples import View
from diffpillars.errors import InputError
from diffpillars.geometry import Scene
from diffpillars.metrics.detection import RECALL_POSITIONS, average_precision
from diffpillars.metrics.images import psnr

MIN_IOU = 0.7


class Report:
    def __init__(self) -> None:
        self.predicted: list[Scene] = []
        self.true: list[Scene] = []
        self.psnrs: list[tuple[float, float | None]] = []

    def add(self, view: View, scene: Scene, rendered: Tensor | None) -> None:
        self.predicted.append(scene)
        self.true.append(view.truth)
        if rendered is not None:
            self.psnrs.append(psnr(rendered, view))

    def figures(self) -> dict[str, Any]:
        """AP is a mean over the classes that occur, and PSNR over images, or None without any."""
        labels = [label for scene in self.true for label in scene.labels]
        if not labels:
            raise InputError("there are no true objects to score against")
        overlaps = {"ap_bev": dp_kernels.box_iou_bev, "ap_3d": dp_kernels.box_iou_3d}
        classes = {
            label: {
                name: average_precision(self.predicted, self.true, label, overlap, MIN_IOU)
                for name, overlap in overlaps.items()
            }
            | {"objects": labels.count(label)}
            for label in sorted(set(labels))
        }
        whole = [value for value, _ in self.psnrs]
        inside = [value for _, value in self.psnrs if value is not None]
        return {
            **{name: fmean(row[name] for row in classes.values()) for name in overlaps},
            "psnr": fmean(whole) if whole else None,
            "psnr_objects": fmean(inside) if inside else None,
            "classes": classes,
            "images": len(self.true),
            "detections": sum(len(scene.objects) for scene in self.predicted),
            "min_iou": MIN_IOU,
            "recall_positions": RECALL_POSITIONS,
        }
