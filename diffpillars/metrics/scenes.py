"""The default evaluator: average precision of the boxes, and the quality of re-rendered images."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

import dp_kernels
from diffpillars.errors import InputError
from diffpillars.metrics.box_errors import ERRORS, mean_errors, mean_of_known, nearest_pairs
from diffpillars.metrics.detection import RECALL_POSITIONS, average_precision, class_overlaps
from diffpillars.metrics.evaluator import Evaluator
from diffpillars.metrics.images import Quality, mean_quality, quality
from diffpillars.runtime.console import log
from diffpillars.structures import Prediction, Predictor, Renderer, Sample, Scene
from diffpillars.structures.roles import HasSymmetry
from diffpillars.structures.scene import spelling

MIN_IOU = 0.7
STRICT_IOU = 0.9


class ApRule(NamedTuple):
    """How one of the APs matches boxes."""

    iou: Callable[..., Tensor]
    min_iou: float = MIN_IOU  # a class's own overlap takes the place of this default
    by_rank: bool = False


APS = {
    "ap_bev": ApRule(dp_kernels.box_iou_bev),
    "ap_3d": ApRule(dp_kernels.box_iou_3d),
    "ap_bev_90": ApRule(dp_kernels.box_iou_bev, STRICT_IOU),
    "ap_3d_90": ApRule(dp_kernels.box_iou_3d, STRICT_IOU),
    "kitti_bev": ApRule(dp_kernels.box_iou_bev, by_rank=True),
    "kitti_3d": ApRule(dp_kernels.box_iou_3d, by_rank=True),
}

Qualities = defaultdict[str, list[Quality]]  # by the name of what made the pictures


class SceneArguments(NamedTuple):
    """The arguments of `SceneEvaluator`, in their order."""

    model: Predictor
    renderer: Renderer | None
    mean_image: Tensor | None
    options: Mapping[str, Any]
    classes: Mapping[str, float | None] | Sequence[str] = ()
    iou: float | None = None


class SceneEvaluator(Evaluator):
    """Scores boxes by AP. Given a `renderer`, it also scores a render of each predicted scene.

    `mean_image` is scored beside every render as a baseline, and `options` go to `render`.
    `classes` and `iou` are those of `evaluate`.
    """

    metric = "ap_3d"

    def __init__(
        self,
        model: Predictor,
        renderer: Renderer | None = None,
        mean_image: Tensor | None = None,
        options: Mapping[str, Any] = {},
        classes: Mapping[str, float | None] | Sequence[str] = (),
        iou: float | None = None,
    ) -> None:
        self.model = model
        self.renderer = renderer
        self.mean_image = mean_image
        self.options = options
        self.reads_images = renderer is not None
        self.min_iou = MIN_IOU if iou is None else iou
        self.overlaps = {
            spelling(name, model.classes): overlap
            for name, overlap in class_overlaps(classes, self.min_iou)
        }
        if unknown := [name for name in self.overlaps if name not in model.classes]:
            raise InputError(f"these weights know {', '.join(model.classes)}, not {unknown[0]}")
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
        if absent := [name for name in self.overlaps if name not in labels]:
            raise InputError(f"there is no true {absent[0]} to score against")
        if self.overlaps:
            labels = [label for label in labels if label in self.overlaps]
        if not labels:
            raise InputError("there are no true objects to score against")
        if unknown := sorted({*labels} - {*self.model.classes}):
            known = ", ".join(self.model.classes)
            log(f"These weights know {known}, not {unknown[0]}: see --weights.")
        classes = {
            label: self._score_class(label) | {"objects": labels.count(label)}
            for label in sorted(set(labels))
        }
        return {
            **{name: fmean(row[name] for row in classes.values()) for name in APS},
            **{name: mean_of_known([row[name] for row in classes.values()]) for name in ERRORS},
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
            "min_iou": self.min_iou,
            "recall_positions": RECALL_POSITIONS,
            "weights": self.model.fingerprint,
        }

    def _score_class(self, label: str) -> dict[str, Any]:
        """A class's APs, and the errors of its boxes."""
        own_iou = self.overlaps.get(label, self.min_iou) or 0.0
        figures: dict[str, Any] = {}
        for name, (iou, min_iou, by_rank) in APS.items():
            if min_iou == MIN_IOU:
                min_iou = own_iou
            figures[name] = average_precision(
                self.predicted, self.true, label, iou, min_iou, by_rank, self.ignored
            )
        is_ignored = iter(self.ignored)
        pairs = []
        for found, true in zip(self.predicted, self.true, strict=True):
            counted = [item for item in true.objects if not next(is_ignored)]
            pairs += nearest_pairs(found, counted, label)
        symmetry = 1
        if isinstance(self.model, HasSymmetry) and label in self.model.classes:
            symmetry = self.model.symmetry[self.model.classes.index(label)]
        return figures | mean_errors(pairs, symmetry) | {"matched": len(pairs), "min_iou": own_iou}

    def format(self, figures: dict[str, Any]) -> str:
        width = max([10, *map(len, figures["classes"])])
        lines = [f"{figures['images']} images", " " * width + "".join(f"{x:>11}" for x in APS)]
        for label, row in (figures["classes"] | {"mean": figures}).items():
            lines.append(f"{label:{width}}" + "".join(f"{row[name]:11.2f}" for name in APS))
        lines += ["", " " * width + "".join(f"{x:>16}" for x in (*ERRORS, "matched", "min_iou"))]
        for label, row in (figures["classes"] | {"mean": figures}).items():
            cells = ["-" if row[name] is None else f"{row[name]:.3f}" for name in ERRORS]
            if row is not figures:
                cells += [f"{row['matched']} of {row['objects']}", f"{row['min_iou']:g}"]
            lines.append(f"{label:{width}}" + "".join(f"{cell:>16}" for cell in cells))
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
