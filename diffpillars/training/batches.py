"""The batch of any step, from the seed alone, so that a resumed run sees what it would have."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from diffpillars.data.augment import flipped, randomly_cropped
from diffpillars.data.samples import Batch, Sample, Source, View, Views
from diffpillars.devices import upload
from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.training.team import ALONE, Team

HELD = 16  # a source of so few samples is read once


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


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
        config, count = self.config, len(self.source)
        rng = np.random.default_rng([config.seed, 1, step, self.team.rank])
        positions = range(step * config.batch_size, (step + 1) * config.batch_size)
        positions = positions[self.team.rank :: self.team.size]

        def load(position: int) -> Sample:
            index = _shuffled(count, config.seed, position // count)[position % count]
            return self._sample(int(index), np.random.default_rng([config.seed, 2, position]))

        if self.device.type == "cuda":  # the host's cores are free, and a GPU would wait for one
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                samples = list(pool.map(load, positions))
        else:
            samples = list(map(load, positions))

        views = [sample.view for sample in samples]
        drawn = [s.edit if s.edit and rng.random() < config.edit_share else s.view for s in samples]
        inputs = self._stacked(views)
        targets = self._stacked(drawn) if any(s.edit for s in samples) else inputs
        if config.brightness:
            gain = _per_image(1 + config.brightness * rng.uniform(-1, 1, (len(views), 1)), inputs)
            inputs, targets = _scaled(inputs, gain), _scaled(targets, gain)
        if config.augment:
            return _jittered(inputs, targets, config.gain_jitter, rng)
        return Batch(inputs, targets)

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
        return Views.stack(views, self.model.classes, size).to(self.device)


def _per_image(values: NDArray[np.float64], views: Views) -> Tensor:
    return upload(torch.from_numpy(values).float(), views.images.device)[..., None, None]


def _scaled(views: Views, gain: Tensor) -> Views:
    return views._replace(images=(views.images * gain).clamp(0, 1))


def _jittered(inputs: Views, targets: Views, spread: float, rng: np.random.Generator) -> Batch:
    count = len(inputs.images)
    gains = rng.normal(1, spread, (count, 1)) + rng.normal(0, spread / 3, (count, 3))
    gain, blur = _per_image(gains, inputs), _per_image(rng.uniform(0, 0.8, (count, 1)), inputs)
    softened = inputs.images.lerp(gaussian_blur(inputs.images, [3, 3]), blur)
    return Batch(_scaled(inputs._replace(images=softened), gain), _scaled(targets, gain))
