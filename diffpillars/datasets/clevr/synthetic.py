"""A data set of random CLEVR scenes, which are traced when they are asked for."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from diffpillars.datasets.base import DetectionDataset, EvaluationOptions, scene_arguments
from diffpillars.datasets.clevr import layouts, tracing
from diffpillars.datasets.clevr.evaluation import ClevrEvaluator
from diffpillars.datasets.clevr.layouts import CLEVR_COUNTS, MAX_COUNT
from diffpillars.datasets.clevr.records import (
    CLASSES,
    NOMINAL_EYE,
    OFFICIAL_SIZE,
    SceneRecord,
    camera_at,
)
from diffpillars.datasets.clevr.tracing import LAMP_POSITIONS, TraceBatch, TraceInput
from diffpillars.datasets.fingerprint import evenly_spaced, make_fingerprint
from diffpillars.datasets.traced import UntracedSample
from diffpillars.errors import InputError, require_range
from diffpillars.images import Size
from diffpillars.structures import Instances, Predictor, Sample

TRAINING_SAMPLES = 8  # paths per pixel, when scenes are traced during training
CHECKED_SCENES = 10  # before training. All scenes follow one distribution, so a few are enough


@dataclass(frozen=True)
class SyntheticClevr(DetectionDataset):
    """Random CLEVR scenes. Scene i depends only on the seed, the split's name and i."""

    count: int
    split: str = "train"
    seed: int = 0
    size: tuple[int, int] = OFFICIAL_SIZE  # width, height
    samples: int = 16  # paths per pixel
    edits: bool = False  # whether each sample has an `edit`
    device: torch.device | str = "cpu"
    objects: tuple[int, int] = CLEVR_COUNTS  # the fewest and the most in a scene
    continuous: float = 0.0  # the share of scenes whose objects have any size, not one of two

    classes = CLASSES
    is_static = True

    def __post_init__(self) -> None:
        require_range(self, 1, float("inf"), "count", "samples")
        if not 0 <= self.objects[0] <= self.objects[1] <= MAX_COUNT:
            raise InputError(f"objects must be a range within 0 to {MAX_COUNT}, got {self.objects}")
        require_range(self, 0, 1, "continuous")

    @classmethod
    def for_training(cls, count: int, split: str, recipe: Any) -> Self:
        size = recipe.model.image_size
        edits = recipe.training.edit_share > 0
        return cls(count, split, recipe.training.seed, size, TRAINING_SAMPLES, edits)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        record, inputs = self.describe(index)
        images, depths, _ = tracing.trace(inputs, self.samples, self.device)
        edit = None
        if record.edit:
            edit = record.edit.sample(images[1], inputs[1].camera, depth=depths[1])
        return record.sample(images[0], inputs[0].camera, depth=depths[0], edit=edit)

    def describe(self, index: int) -> tuple[SceneRecord, list[TraceInput]]:
        """A scene's record, and what to trace: the scene, and then its edit if it has one."""
        if not 0 <= index < self.count:
            raise IndexError(f"there is no scene {index} among {self.count}")
        rng = random.Random(f"{self.seed}/{self.split}/{index}")
        camera = camera_at(layouts.jittered(NOMINAL_EYE, 0.5, rng), *self.size)
        lamps = [layouts.jittered(position, 1, rng) for position in LAMP_POSITIONS[:-1]]
        count = rng.randint(*self.objects)
        is_continuous = self.continuous > 0 and rng.random() < self.continuous
        while True:
            objects = [layouts.random_object(rng, is_continuous) for _ in range(count)]
            objects = layouts.random_layout(objects, rng)
            # Visibility is judged in the official frame, so layouts do not depend on the size.
            if layouts.all_visible(objects, camera_at(camera.position, *OFFICIAL_SIZE)):
                break

        inputs = [TraceInput(objects, camera, rng.getrandbits(63), [*lamps, LAMP_POSITIONS[-1]])]
        record = layouts.make_record(f"CLEVR_{self.split}_{index:06d}.png", inputs[0])
        if self.edits:
            inputs.append(layouts.random_edit(inputs[0], rng))
            record.edit = layouts.make_record(record.image_filename, inputs[1])
        return record, inputs

    def annotations(self) -> list[Instances]:
        return [self.describe(i)[0].instances() for i in evenly_spaced(len(self), CHECKED_SCENES)]

    def check_training(self, model: Predictor) -> Iterator[str]:
        if model.classes and not {*CLASSES} <= {*model.classes}:
            known = ", ".join(model.classes)
            raise InputError(f"give --data: generated scenes do not suit the classes {known}")
        yield from ()

    def fingerprint(self) -> str:
        scenes = self.seed, self.split, self.objects, self.continuous
        return make_fingerprint(scenes, (self.size, self.samples, self.edits))

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> ClevrEvaluator:
        records = [self.describe(i)[0] for i in options.indices[: options.edits]]
        return ClevrEvaluator(records, scene_arguments(self, model, options))

    # The next three methods let training trace a whole batch on its device: see `TracedDataset`.

    def untraced(self, index: int) -> tuple[Sample, list[TraceInput]]:
        record, inputs = self.describe(index)
        blank = torch.empty(0, *inputs[0].camera.size)
        edit = None
        if record.edit:
            edit = UntracedSample.from_scene(blank, record.edit.truth(inputs[1].camera), CLASSES)
        scene = record.truth(inputs[0].camera)
        return UntracedSample.from_scene(blank, scene, CLASSES, edit=edit), inputs

    def pack(self, inputs: Sequence[TraceInput]) -> TraceBatch:
        return tracing.pack(inputs)

    def trace(self, packed: TraceBatch) -> tuple[Tensor, Tensor]:
        images, depths, _ = tracing.trace_packed(packed, Size.from_option(self.size), self.samples)
        return images.contiguous(), depths
