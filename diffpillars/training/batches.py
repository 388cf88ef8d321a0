"""Makes the batch of any step from the seed alone, so that a resumed run sees the same data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffpillars.datasets.base import DetectionDataset
from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.runtime.devices import constant, upload
from diffpillars.runtime.seeding import derive_seed, seed_everything
from diffpillars.structures import Batch, Sample
from diffpillars.training.distributed import SINGLE_PROCESS, ProcessGroup
from diffpillars.training.sampling import with_repeats
from diffpillars.transforms.augment import flipped, randomly_cropped

MAX_CACHED = 16  # a static data set of so few samples is read only once
LUMA = 0.299, 0.587, 0.114  # each colour's share of grey, by ITU-R BT.601


@runtime_checkable
class TracedDataset(Protocol):
    """A generated data set whose images can be drawn a batch at a time, on the training device."""

    @property
    def size(self) -> tuple[int, int]:
        """The images' width and height."""

    def untraced(self, index: int) -> tuple[Sample, list[Any]]:
        """A sample whose images have no channels, and the tracer's input for it and its edit."""

    def pack(self, inputs: Sequence[Any]) -> Any:
        """Several of the tracer's inputs, as a tuple of tensors."""

    def trace(self, packed: Any) -> tuple[Tensor, Tensor]:
        """The images and the depth maps, on the device of `packed`."""


class HostBatch(NamedTuple):
    """The part of a batch that the host prepares. The device traces and jitters the images."""

    batch: Batch
    trace_inputs: Any  # for a `TracedDataset`: every sample's, and then those of the chosen edits
    target_rows: Tensor | None  # [B]: the index of each render target among those
    brightness: Tensor | None  # [B, 1, 1, 1]
    gains: Tensor | None  # [B, 3, 1, 1]
    blur: Tensor | None  # [B, 1, 1, 1]
    tones: Tensor | None  # [B, 2, 1, 1]: the factors of saturation and contrast


@dataclass(frozen=True)
class Batches:
    """Calling it with a step's number gives this process's share of that step's batch."""

    dataset: DetectionDataset
    config: TrainConfig
    model: Model[Any]
    device: torch.device
    group: ProcessGroup = SINGLE_PROCESS
    _cache: dict[tuple[int, bool], Sample] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.config.batch_size % self.group.world_size:
            raise InputError(
                f"a batch of {self.config.batch_size} does not divide among "
                f"{self.group.world_size} processes"
            )

    def __call__(self, step: int) -> Batch:
        return self.on_device(self.on_host(step))

    def on_host(self, step: int) -> HostBatch:
        """Reads, flips, crops and stacks the samples. It uses no GPU, so a worker can run it."""
        config = self.config
        count = len(self._epoch)
        rank = self.group.rank
        seed_everything(derive_seed(config.seed, 3, step, rank))  # for a data set's own randomness
        rng = np.random.default_rng([config.seed, 1, step, rank])
        positions = range(step * config.batch_size, (step + 1) * config.batch_size)
        positions = positions[rank :: self.group.world_size]
        places = (_shuffled(count, config.seed, p // count)[p % count] for p in positions)
        indices = [int(self._epoch[place]) for place in places]

        if self._tracer:
            samples, inputs = map(list, zip(*map(self._tracer.untraced, indices), strict=True))
        else:
            rngs = (np.random.default_rng([config.seed, 2, position]) for position in positions)
            samples = list(map(self._sample, indices, rngs))
        edited = [i for i, s in enumerate(samples) if s.edit and rng.random() < config.edit_share]
        samples = [s if i in edited else replace(s, edit=None) for i, s in enumerate(samples)]

        packed = target_rows = brightness = gains = blur = tones = None
        size = len(samples)
        if self._tracer:
            packed = self._tracer.pack([x[0] for x in inputs] + [inputs[i][1] for i in edited])
            target_rows = torch.arange(size)
            target_rows[edited] = torch.arange(len(edited)) + size
        if config.brightness:
            brightness = _per_image(1 + config.brightness * rng.uniform(-1, 1, (size, 1)))
        if config.augment:
            spread = config.gain_jitter
            gains = _per_image(
                rng.normal(1, spread, (size, 1)) + rng.normal(0, spread / 3, (size, 3))
            )
            blur = _per_image(rng.uniform(0, 0.8, (size, 1)))
        if any(reach := (config.saturation, config.contrast)):
            tones = _per_image(1 + rng.uniform(-1, 1, (size, 2)) * reach)
        batch = self.model.collate(samples)
        return HostBatch(batch, packed, target_rows, brightness, gains, blur, tones)

    def on_device(self, host: HostBatch) -> Batch:
        """Uploads, traces and jitters the images. It does not wait for the device."""
        given = tree_map_only(Tensor, lambda tensor: upload(tensor, self.device), host)
        inputs = given.batch._replace(render_targets=None)
        targets = given.batch.render_targets
        if self._tracer:
            images, depth = self._tracer.trace(given.trace_inputs)
            size = len(inputs.images)
            rows = given.target_rows
            inputs = inputs._replace(images=images[:size], depth=depth[:size])
            targets = targets and targets._replace(images=images[rows], depth=depth[rows])
        targets = targets or inputs  # a renderer's targets are not blurred
        if given.brightness is not None:
            inputs = _scaled(inputs, given.brightness)
            targets = _scaled(targets, given.brightness)
        if given.tones is not None:
            inputs = _toned(inputs, given.tones)
            targets = _toned(targets, given.tones)
        if given.gains is not None:
            from torchvision.transforms.v2.functional import gaussian_blur  # slow to import

            blurred = inputs.images.lerp(gaussian_blur(inputs.images, [3, 3]), given.blur)
            inputs = _scaled(inputs._replace(images=blurred), given.gains)
            targets = _scaled(targets, given.gains)
        return inputs._replace(render_targets=targets)

    @cached_property
    def _epoch(self) -> Sequence[int]:
        """The indices of an epoch's samples, before they are shuffled."""
        if not self.config.repeat_threshold:
            return range(len(self.dataset))
        return with_repeats(self.dataset, self.config.repeat_threshold, self.config.seed)

    @cached_property
    def _tracer(self) -> TracedDataset | None:
        """The data set, if the device can trace it. The host must not need to change its images."""
        dataset = self.dataset
        config = self.config
        if len(dataset) <= MAX_CACHED or not isinstance(dataset, TracedDataset):
            return None
        size = dataset.size[::-1]
        is_changed = config.flip or config.crop or self.model.mixes_sizes
        return None if is_changed or self.model.input_size(size) != size else dataset

    def _sample(self, index: int, rng: np.random.Generator) -> Sample:
        flips, crops = rng.random(2) < (self.config.flip, self.config.crop)
        if not crops and (index, flips) in self._cache:
            return self._cache[index, flips]
        sample = self.dataset[index]
        size = self.model.input_size(sample.camera.size)
        sample = flipped(sample) if flips else sample
        sample = randomly_cropped(sample, rng) if crops else sample
        sample = sample if self.model.mixes_sizes else sample.resized(size)
        if not crops and self.dataset.is_static and len(self.dataset) <= MAX_CACHED:
            self._cache[index, flips] = sample
        return sample


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


def _per_image(values: NDArray[np.float64]) -> Tensor:
    return torch.from_numpy(values).float()[..., None, None]


def _scaled(batch: Batch, gain: Tensor) -> Batch:
    return batch._replace(images=(batch.images * gain).clamp(0, 1))


def _toned(batch: Batch, tones: Tensor) -> Batch:
    saturation, contrast = tones.split(1, dim=1)
    grey = (batch.images * constant(LUMA, tones.device)[:, None, None]).sum(dim=1, keepdim=True)
    images = grey.mean(dim=(2, 3), keepdim=True).lerp(grey.lerp(batch.images, saturation), contrast)
    return batch._replace(images=images.clamp(0, 1))
