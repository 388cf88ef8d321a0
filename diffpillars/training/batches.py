"""The batch of any step, from the seed alone, so that a resumed run sees what it would have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from diffpillars.data.samples import Batch, Source, Views
from diffpillars.devices import upload
from diffpillars.errors import InputError
from diffpillars.training.config import TrainConfig
from diffpillars.training.team import ALONE, Team


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass(frozen=True)
class Batches:
    source: Source
    config: TrainConfig
    classes: Sequence[str]
    width: int
    device: torch.device
    team: Team = ALONE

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
        indices = [_shuffled(count, config.seed, p // count)[p % count] for p in positions]
        samples = [self.source[int(index)] for index in indices]
        drawn = [s.edit if s.edit and rng.random() < config.edit_share else s.view for s in samples]
        inputs, targets = (
            Views.stack(views, self.classes, self.width).to(self.device)
            for views in ([sample.view for sample in samples], drawn)
        )
        return (
            _jittered(inputs, targets, config.gain_jitter, rng)
            if config.augment
            else Batch(inputs, targets)
        )


def _jittered(inputs: Views, targets: Views, spread: float, rng: np.random.Generator) -> Batch:
    count = len(inputs.images)

    def per_image(values: NDArray[np.float64]) -> Tensor:
        return upload(torch.from_numpy(values).float(), inputs.images.device)[..., None, None]

    gain = per_image(rng.normal(1, spread, (count, 1)) + rng.normal(0, spread / 3, (count, 3)))
    blur = per_image(rng.uniform(0, 0.8, (count, 1)))
    softened = inputs.images.lerp(gaussian_blur(inputs.images, [3, 3]), blur)
    return Batch(
        inputs._replace(images=(softened * gain).clamp(0, 1)),
        targets._replace(images=(targets.images * gain).clamp(0, 1)),
    )
