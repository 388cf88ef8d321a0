"""Scores a model's edits of generated scenes against the pictures that the tracer draws of them."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import functional as F

import dp_kernels
from diffpillars.datasets.clevr.layouts import random_layout
from diffpillars.datasets.clevr.records import SceneRecord
from diffpillars.datasets.clevr.tracing import TraceInput, trace
from diffpillars.images import Size
from diffpillars.metrics.images import HEIGHT, WIDTH
from diffpillars.metrics.scenes import SceneArguments, SceneEvaluator
from diffpillars.runtime.console import log
from diffpillars.structures import Sample, Scene

ORBIT_DEGREES = 30
SAMPLES = 128  # paths per pixel
MIN_IOU = 0.1  # a found object is matched to a true one above this overlap


class ClevrEvaluator(SceneEvaluator):
    """A `SceneEvaluator` that also scores four edits of the first scenes, from their `records`."""

    def __init__(self, records: Sequence[SceneRecord], arguments: SceneArguments) -> None:
        super().__init__(*arguments)
        self.records = records if all(record.lamps for record in records) else []
        if self.renderer and records and not self.records:
            log("Edits are not scored: that needs records with lamps, as `generate` writes them.")

    def score_edits(self, sample: Sample, scene: Scene, rendered: Tensor) -> None:
        index = len(self.true) - 1
        if not self.renderer or index >= len(self.records):
            return
        edits = true_edits(self.records[index], scene, Size(HEIGHT, WIDTH), self.model.device)
        for kind, (edited, truth) in edits.items():
            picture = rendered if edited is scene else self.renderer.render(edited, **self.options)
            self.score_pictures(self.edits[kind], truth, model=picture, unedited_input=sample.image)


class TrueEdit(NamedTuple):
    scene: Scene  # the predicted scene, after the edit
    truth: Sample  # the traced picture, with the boxes of the objects that the edit concerns


def true_edits(
    record: SceneRecord, found: Scene, size: Size, device: torch.device
) -> dict[str, TrueEdit]:
    """Four edits of a scene: none, all objects moved, half of them removed, and an orbit.

    A found object moves as its true one does, so the detector's errors stay in the result. `size`
    is that of the true pictures.
    """
    rng = random.Random(record.image_filename)
    camera = found.camera
    objects = record.objects
    truth = record.truth(camera)
    gone = rng.sample(range(len(objects)), (len(objects) + 1) // 2)
    moved = msgspec.structs.replace(record, objects=random_layout(objects, rng), edit=None)
    orbited = camera.orbit(rng.choice((-ORBIT_DEGREES, ORBIT_DEGREES)))

    # A first column of `MIN_IOU` wins where no true object does, which gives the match -1.
    overlaps = F.pad(dp_kernels.box_iou_3d(found.boxes, truth.boxes), (1, 0), value=MIN_IOU)
    matches = (overlaps.argmax(dim=1) - 1).tolist()
    shifts = F.pad(moved.truth(camera).boxes - truth.boxes, (0, 0, 0, 1))  # -1 reads the zeros
    pairs = list(zip(found.objects, matches, (found.boxes + shifts[matches]).tolist(), strict=True))
    shifted = tuple(replace(item, box=box) for item, _, box in pairs)
    remaining = tuple(item for item, match, _ in pairs if match not in gone)

    def edit(scene: Scene, drawn: SceneRecord, boxes: SceneRecord) -> TrueEdit:
        small = scene.camera.with_size(size)
        shot = TraceInput(drawn.objects, small, rng.getrandbits(63), record.lamps)
        return TrueEdit(scene, boxes.sample(trace([shot], SAMPLES, device).image[0], small))

    kept = [item for i, item in enumerate(objects) if i not in gone]
    thinned = msgspec.structs.replace(moved, objects=kept)
    return {
        "reconstruction": edit(found, record, record),
        "moved": edit(replace(found, objects=shifted), moved, moved),
        "removed": edit(replace(found, objects=remaining), thinned, record),
        "new_view": edit(replace(found, camera=orbited), record, record),
    }
