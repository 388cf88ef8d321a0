"""The default evaluator: average precision of the boxes, and the quality of re-rendered images."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.metrics.detection import RECALL_POSITIONS, average_precision
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.metrics.images import Quality, mean_quality, quality
from diffpillars.runtime.console import log
from diffpillars.structures import Prediction, Predictor, Renderer, Sample, Scene

MIN_IOU = 0.7
STRICT_IOU = 0.9
APS: dict[
    str, tuple[Callable[..., Tensor], float, bool]
] = {  # each one's `iou`, `min_iou` and `by_rank`
    "ap_bev": (dp_kernels.box_iou_bev, MIN_IOU, False),
    "ap_3d": (dp_kernels.box_iou_3d, MIN_IOU, False),
    "ap_bev_90": (dp_kernels.box_iou_bev, STRICT_IOU, False),
    "ap_3d_90": (dp_kernels.box_iou_3d, STRICT_IOU, False),
    "kitti_bev": (dp_kernels.box_iou_bev, MIN_IOU, True),
    "kitti_3d": (dp_kernels.box_iou_3d, MIN_IOU, True),
}

Qualities = defaultdict[str, list[Quality]]  # by the name of what made the pictures


class SceneArguments(NamedTuple):
    """The arguments of `SceneEvaluator`, in their order."""

    model: Predictor
    renderer: Renderer | None
    mean_image: Tensor | None
    options: Mapping[str, Any]


class SceneEvaluator(Evaluator):
    """Scores boxes by AP. Given a `renderer`, it also scores a render of each predicted scene.

    `mean_image` is scored beside every render as a baseline, and `options` go to `render`.
    """

    def __init__(
        self,
        model: Predictor,
        renderer: Renderer | None = None,
        mean_image: Tensor | None = None,
        options: Mapping[str, Any] = {},
    ) -> None:
        self.model = model
        self.renderer = renderer
        self.mean_image = mean_image
        self.options = options
        self.predicted: list[Scene] = []
        self.true: list[Scene] = []
        self.ignored: list[bool] = []  # for every true object
        self.renders: Qualities = defaultdict(list)
        self.edits: defaultdict[str, Qualities] = defaultdict(lambda: defaultdict(list))

    def update(self, sample: Sample, prediction: Prediction) -> None:
        self.predicted.append(prediction.scene)
        self.true.append(sample.scene.with_class_spelling(self.model.classes))
        objects = sample.instances.select(sample.instances.boxes[:, 3:6].any(dim=1))  # the scene's
        if objects.ignore is None:
            self.ignored += [False] * objects.count
        else:
            self.ignored += objects.ignore.tolist()
        if self.renderer:
            rendered = self.renderer.render(prediction.scene, **self.options)
            self.score_pictures(self.renders, sample, model=rendered)
            self.score_edits(sample, prediction.scene, rendered)

    def score_edits(self, sample: Sample, scene: Scene, rendered: Tensor) -> None:
        """A hook that adds to `self.edits`, for data that knows how its edited images look."""

    def score_pictures(self, into: Qualities, truth: Sample, **pictures: Tensor) -> None:
        baseline = {} if self.mean_image is None else {"mean_image": self.mean_image}
        for name, picture in (pictures | baseline).items():
            into[name].append(quality(picture, truth))

    def compute(self) -> dict[str, Any]:
        """AP, as a mean over the classes that occur, and image quality, as one over the images."""
        every = (label for scene in self.true for label in scene.labels)
        labels = [label for label, ignored in zip(every, self.ignored, strict=True) if not ignored]
        if not labels:
            raise InputError("there are no true objects to score against")
        if unknown := sorted({*labels} - {*self.model.classes}):
            known = ", ".join(self.model.classes)
            log(f"These weights know {known}, not {unknown[0]}: see --weights.")
        classes = {}
        for label in sorted(set(labels)):
            aps = {
                name: average_precision(self.predicted, self.true, label, *rule, self.ignored)
                for name, rule in APS.items()
            }
            classes[label] = aps | {"objects": labels.count(label)}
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
            "weights": self.model.fingerprint,
        }

    def format(self, figures: dict[str, Any]) -> str:
        width = max([10, *map(len, figures["classes"])])
        lines = [f"{figures['images']} images", " " * width + "".join(f"{x:>11}" for x in APS)]
        for label, row in (figures["classes"] | {"mean": figures}).items():
            lines.append(f"{label:{width}}" + "".join(f"{row[name]:11.2f}" for name in APS))
        if figures["psnr"] is not None:
            lines += [
                "",
                f"{'against the input':32}" + "".join(f"{n:>14}" for n in Quality._fields),
            ]
            lines += [_quality_row("model", figures)]
        if figures["mean_image"]["psnr"] is not None:
            lines += [_quality_row("mean image", figures["mean_image"])]
        if figures["edits"]:
            lines += ["", f"against the tracer, in {figures['edited_scenes']} scenes"]
        for kind, pictures in figures["edits"].items():
            for i, (name, row) in enumerate(pictures.items()):
                heading = kind if i == 0 else ""
                lines.append(_quality_row(f"{heading:16}{name}".replace("_", " "), row))
        return "\n".join(lines)


def _quality_row(title: str, row: dict[str, Any]) -> str:
    cells = []
    for name in Quality._fields:
        decimals = 2 if "psnr" in name else 3
        cells.append("" if row[name] is None else f"{row[name]:.{decimals}f}")
    return f"{title:32}" + "".join(f"{cell:>14}" for cell in cells)
