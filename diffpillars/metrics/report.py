"""Gathers the figures that `diffpillars evaluate` prints."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from torch import Tensor

import dp_kernels
from diffpillars.data.samples import View
from diffpillars.errors import InputError
from diffpillars.geometry import Scene
from diffpillars.metrics.detection import RECALL_POSITIONS, average_precision
from diffpillars.metrics.images import Quality, mean_quality, quality

MIN_IOU, STRICT_IOU = 0.7, 0.9
APS: dict[str, tuple[Any, ...]] = {  # the last arguments of `average_precision`
    "ap_bev": (dp_kernels.box_iou_bev, MIN_IOU),
    "ap_3d": (dp_kernels.box_iou_3d, MIN_IOU),
    "ap_bev_90": (dp_kernels.box_iou_bev, STRICT_IOU),
    "ap_3d_90": (dp_kernels.box_iou_3d, STRICT_IOU),
    "kitti_bev": (dp_kernels.box_iou_bev, MIN_IOU, True),
    "kitti_3d": (dp_kernels.box_iou_3d, MIN_IOU, True),
}


class Report:
    def __init__(self, mean_image: Tensor | None = None) -> None:
        """`mean_image` is scored beside every render, as a floor."""
        self.mean_image = mean_image
        self.predicted: list[Scene] = []
        self.true: list[Scene] = []
        self.renders: defaultdict[str, list[Quality]] = defaultdict(list)
        self.edits: defaultdict[str, defaultdict[str, list[Quality]]]
        self.edits = defaultdict(lambda: defaultdict(list))

    def add(self, view: View, scene: Scene, rendered: Tensor | None) -> None:
        self.predicted.append(scene)
        self.true.append(view.truth)
        if rendered is not None:
            self._score(self.renders, view, model=rendered)

    def add_edit(self, kind: str, truth: View, rendered: Tensor, unedited: Tensor) -> None:
        self._score(self.edits[kind], truth, model=rendered, unedited_input=unedited)

    def figures(self) -> dict[str, Any]:
        """AP is a mean over the classes that occur, and the rest over images, if any."""
        labels = [label for scene in self.true for label in scene.labels]
        if not labels:
            raise InputError("there are no true objects to score against")
        classes = {
            label: {
                name: average_precision(self.predicted, self.true, label, *rule)
                for name, rule in APS.items()
            }
            | {"objects": labels.count(label)}
            for label in sorted(set(labels))
        }
        return {
            **{name: fmean(row[name] for row in classes.values()) for name in APS},
            **mean_quality(self.renders["model"]),
            "mean_image": mean_quality(self.renders["mean_image"]),
            "edits": {
                kind: {name: mean_quality(values) for name, values in pictures.items()}
                for kind, pictures in self.edits.items()
            },
            "edited_scenes": max((len(edit["model"]) for edit in self.edits.values()), default=0),
            "classes": classes,
            "images": len(self.true),
            "detections": sum(len(scene.objects) for scene in self.predicted),
            "min_iou": MIN_IOU,
            "recall_positions": RECALL_POSITIONS,
        }

    def _score(self, into: dict[str, list[Quality]], truth: View, **pictures: Tensor) -> None:
        floor = {} if self.mean_image is None else {"mean_image": self.mean_image}
        for name, picture in (pictures | floor).items():
            into[name].append(quality(picture, truth))
