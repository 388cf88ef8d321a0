"""The batch of any step, from the seed alone, so that a resumed run sees what it would have."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchvision.transforms.v2.functional import gaussian_blur

from diffpillars.data.augment import flipped, randomly_cropped
from diffpillars.data.clevr_look import PackedShots, Shot, pack, trace_packed
from diffpillars.data.samples import Batch, Sample, Source, View, Views
from diffpillars.data.synthetic import SyntheticClevr
from diffpillars.devices import upload
from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.training.team import ALONE, Team

HELD = 16  # a source of so few samples is read once


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


class HostBatch(NamedTuple):
    """What the host prepares of a batch. The device does the rest."""

    inputs: Views
    targets: Views | None  # None if they are the inputs
    # For generated scenes, what to trace: each input, then the edits. The views have no pixels yet.
    shots: PackedShots | None
    target_shots: Tensor | None  # [B]: each target's place among those
    brightness: Tensor | None  # [B, 1, 1, 1]
    gains: Tensor | None  # [B, 3, 1, 1]
    blur: Tensor | None  # [B, 1, 1, 1]


@dataclass(frozen=True)
class Batches:
    source: Source
    config: TrainConfig
    model: Model
    device: torch.device
    team: Team = ALONE
    _held: dict[tuple[int, bool], Sample] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.config.batch_size % self.team.size:
            raise InputError(
                f"a batch of {self.config.batch_size} does not divide among "
                f"{self.team.size} processes"
            )

    def __call__(self, step: int) -> Batch:
        return self.on_device(self.on_host(step))

    def on_host(self, step: int) -> HostBatch:
        """Uses no GPU, so a worker process can run it."""
        config, source, count = self.config, self.source, len(self.source)
        rng = np.random.default_rng([config.seed, 1, step, self.team.rank])
        positions = range(step * config.batch_size, (step + 1) * config.batch_size)
        positions = positions[self.team.rank :: self.team.size]
        indices = [int(_shuffled(count, config.seed, p // count)[p % count]) for p in positions]

        shots: list[list[Shot]] = []
        if isinstance(source, SyntheticClevr) and self._keeps_pixels(source):
            samples, shots = map(list, zip(*map(source.untraced, indices), strict=True))
        else:
            rngs = (np.random.default_rng([config.seed, 2, position]) for position in positions)
            samples = list(map(self._sample, indices, rngs))

        edited = [i for i, s in enumerate(samples) if s.edit and rng.random() < config.edit_share]
        drawn = [s.edit if s.edit and i in edited else s.view for i, s in enumerate(samples)]
        inputs = self._stacked([sample.view for sample in samples])
        targets = self._stacked(drawn) if any(sample.edit for sample in samples) else None
        packed = target_shots = brightness = gains = blur = None
        size = len(samples)
        if shots:
            packed = pack([each[0] for each in shots] + [shots[i][1] for i in edited])
            target_shots = torch.arange(size)
            target_shots[edited] = torch.arange(len(edited)) + size
        if config.brightness:
            brightness = _per_image(1 + config.brightness * rng.uniform(-1, 1, (size, 1)))
        if config.augment:
            spread = config.gain_jitter
            gains = _per_image(
                rng.normal(1, spread, (size, 1)) + rng.normal(0, spread / 3, (size, 3))
            )
            blur = _per_image(rng.uniform(0, 0.8, (size, 1)))
        return HostBatch(inputs, targets, packed, target_shots, brightness, gains, blur)

    def on_device(self, host: HostBatch) -> Batch:
        """Uploads, traces and jitters. It does not wait for the device."""
        given = tree_map_only(Tensor, lambda tensor: upload(tensor, self.device), host)
        inputs, targets = given.inputs, given.targets
        if given.shots and isinstance(self.source, SyntheticClevr):
            images, depth, _ = trace_packed(
                given.shots, inputs.images.shape[2:], self.source.samples
            )
            images, size, rows = images.contiguous(), len(inputs.images), given.target_shots
            inputs = inputs._replace(images=images[:size], depth=depth[:size])
            targets = targets and targets._replace(images=images[rows], depth=depth[rows])
        targets = targets or inputs
        if given.brightness is not None:
            inputs, targets = _scaled(inputs, given.brightness), _scaled(targets, given.brightness)
        if given.gains is not None:
            softened = inputs.images.lerp(gaussian_blur(inputs.images, [3, 3]), given.blur)
            inputs = _scaled(inputs._replace(images=softened), given.gains)
            targets = _scaled(targets, given.gains)
        return Batch(inputs, targets)

    def _keeps_pixels(self, source: SyntheticClevr) -> bool:
        """Whether the model gets the pixels as they are traced, so the device can trace them."""
        size = source.size[::-1]
        is_moved = self.config.flip or self.config.crop or self.model.input_size(size) != size
        return len(source) > HELD and not is_moved

    def _sample(self, index: int, rng: np.random.Generator) -> Sample:
        flips, crops = rng.random(2) < (self.config.flip, self.config.crop)
        if not crops and (index, flips) in self._held:
            return self._held[index, flips]
        sample = self.source[index]
        view, edit = sample.view, sample.edit
        if flips:
            view, edit = flipped(view), edit and flipped(edit)
        size = self.model.input_size(view.truth.camera.size)
        view = randomly_cropped(view, rng) if crops else view
        sample = Sample(sample.name, view.resized(size), edit)
        if not crops and len(self.source) <= HELD:
            self._held[index, flips] = sample
        return sample

    def _stacked(self, views: list[View]) -> Views:
        size = self.model.input_size(views[0].truth.camera.size)
        return Views.stack(views, self.model.classes, size)


def _per_image(values: NDArray[np.float64]) -> Tensor:
    return torch.from_numpy(values).float()[..., None, None]


def _scaled(views: Views, gain: Tensor) -> Views:
    return views._replace(images=(views.images * gain).clamp(0, 1))
