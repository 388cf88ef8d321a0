"""Edits of a generated scene, each with the picture that the tracer says it should give."""

import random
from dataclasses import replace
from typing import NamedTuple

import msgspec
import torch

import dp_kernels
from diffpillars.data.clevr import SceneRecord
from diffpillars.data.clevr_look import Shot, trace
from diffpillars.data.samples import View
from diffpillars.data.synthetic import arranged
from diffpillars.geometry import Scene

ORBIT_DEGREES = 30
SAMPLES = 128  # paths per pixel
MIN_IOU = 0.1  # with which a found object stands for a true one


class TrueEdit(NamedTuple):
    scene: Scene  # the found scene, edited
    view: View  # the true picture, with the boxes of the objects that it concerns


def true_edits(
    record: SceneRecord, found: Scene, size: tuple[int, int], device: torch.device
) -> dict[str, TrueEdit]:
    """No edit, all objects moved, half of them removed, and an orbit. `size` is (width, height).

    A found object moves as its true one does, so the detector's errors stay in the result.
    """
    rng, camera, objects = random.Random(record.image_filename), found.camera, record.objects
    truth, gone = record.truth(camera), rng.sample(range(len(objects)), (len(objects) + 1) // 2)
    moved = msgspec.structs.replace(record, objects=arranged(objects, rng), edit=None)
    orbited = camera.orbit(rng.choice((-ORBIT_DEGREES, ORBIT_DEGREES)))

    overlaps = torch.nn.functional.pad(
        dp_kernels.box_iou_3d(found.boxes, truth.boxes), (1, 0), value=MIN_IOU
    )
    twins = (overlaps.argmax(dim=1) - 1).tolist()
    shifts = torch.nn.functional.pad(moved.truth(camera).boxes - truth.boxes, (0, 0, 0, 1))
    pairs = list(zip(found.objects, twins, (found.boxes + shifts[twins]).tolist(), strict=True))
    shifted = tuple(replace(item, box=box) for item, _, box in pairs)
    remaining = tuple(item for item, twin, _ in pairs if twin not in gone)

    def edit(scene: Scene, drawn: SceneRecord, boxes: SceneRecord) -> TrueEdit:
        small = scene.camera.resized(*size)
        shot = Shot(drawn.objects, small, rng.getrandbits(63), record.lamps)
        return TrueEdit(scene, View(trace([shot], SAMPLES, device).image[0], boxes.truth(small)))

    kept = [item for i, item in enumerate(objects) if i not in gone]
    thinned = msgspec.structs.replace(moved, objects=kept)
    return {
        "reconstruction": edit(found, record, record),
        "moved": edit(replace(found, objects=shifted), moved, moved),
        "removed": edit(replace(found, objects=remaining), thinned, record),
        "new_view": edit(replace(found, camera=orbited), record, record),
    }
