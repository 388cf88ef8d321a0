"""Makes the batch of any step from the seed alone, so that a resumed run sees the same data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.derived import DerivedData, TrainingData
from diffpillars.datasets.traced import TracedDataset
from diffpillars.errors import InputError
from diffpillars.models.base import Model
from diffpillars.models.recipe import TrainConfig
from diffpillars.runtime.devices import upload
from diffpillars.runtime.seeding import derive_seed, seed_everything
from diffpillars.structures import Batch, Sample
from diffpillars.training.distributed import SINGLE_PROCESS, ProcessGroup
from diffpillars.training.jitter import Jitter
from diffpillars.training.sampling import with_repeats
from diffpillars.transforms.augment import flipped, randomly_cropped

MAX_CACHED = 16  # a static data set of so few samples is read only once
# Each use of the run's seed has a stream of random numbers of its own.
SHUFFLE_STREAM = 0
BATCH_STREAM = 1
SAMPLE_STREAM = 2
DATASET_STREAM = 3


@dataclass(frozen=True)
class Batches:
    """A run's batches. A call with a step's number gives this process's share of that batch.

    This base class only stacks a data set's items, with the model's `collate`.
    """

    dataset: TrainingData
    config: TrainConfig
    model: Model[Any]
    device: torch.device
    group: ProcessGroup = SINGLE_PROCESS

    def __post_init__(self) -> None:
        if self.config.batch_size % self.group.world_size:
            raise InputError(
                f"a batch of {self.config.batch_size} does not divide among "
                f"{self.group.world_size} processes"
            )

    def __call__(self, step: int) -> Any:
        return self.on_device(self.on_host(step))

    def on_host(self, step: int) -> Any:
        """Reads and stacks the items. It uses no GPU, so a worker can run it."""
        self._seed_dataset(step)
        return self.model.collate([self.dataset[self._index(p)] for p in self._positions(step)])

    def on_device(self, host: Any) -> Any:
        """Uploads what `on_host` has made. It does not wait for the device."""
        return tree_map_only(Tensor, lambda tensor: upload(tensor, self.device), host)

    @cached_property
    def _epoch(self) -> Sequence[int]:
        """The indices of an epoch's items, before they are shuffled."""
        return range(len(self.dataset))

    def _seed_dataset(self, step: int) -> None:
        """Seeds the global generators, from which a data set may draw its own randomness."""
        seed_everything(derive_seed(self.config.seed, DATASET_STREAM, step, self.group.rank))

    def _positions(self, step: int) -> range:
        """This process's places in the run's stream of items, at a step."""
        size = self.config.batch_size
        return range(step * size + self.group.rank, (step + 1) * size, self.group.world_size)

    def _index(self, position: int) -> int:
        """The data set's index for a place in that stream."""
        epoch, place = divmod(position, len(self._epoch))
        order = _shuffled(len(self._epoch), self.config.seed, epoch)
        return int(self._epoch[order[place]])


class HostBatch(NamedTuple):
    """The part of a batch that the host prepares. The device traces and jitters the images."""

    batch: Batch
    trace_inputs: Any  # for a `TracedDataset`: every sample's, and then those of the chosen edits
    target_rows: Tensor | None  # [B]: the index of each render target among those
    jitter: Jitter


@dataclass(frozen=True)
class ImageBatches(Batches):
    """Batches of `Sample`s, which are flipped, cropped and jittered as the config says."""

    dataset: DetectionDataset
    _cache: dict[tuple[int, bool], Sample] = field(default_factory=dict, init=False)

    def on_host(self, step: int) -> HostBatch:
        config = self.config
        self._seed_dataset(step)
        rng = np.random.default_rng([config.seed, BATCH_STREAM, step, self.group.rank])
        positions = self._positions(step)
        if self._tracer:
            scenes = [self._tracer.untraced(self._index(position)) for position in positions]
            samples = [sample for sample, _ in scenes]
        else:
            samples = [self._sample(position) for position in positions]
        edited = []  # the samples whose render target is their edit
        for i, sample in enumerate(samples):
            if sample.edit and rng.random() < config.edit_share:
                edited.append(i)
            else:
                samples[i] = replace(sample, edit=None)

        packed = None
        target_rows = None
        if self._tracer:
            shots = [inputs for _, inputs in scenes]  # each scene's own, and then its edit's
            originals = [inputs[0] for inputs in shots]
            edits = [shots[i][1] for i in edited]
            packed = self._tracer.pack(originals + edits)
            target_rows = torch.arange(len(samples))
            target_rows[edited] = torch.arange(len(edited)) + len(samples)
        jitter = Jitter.draw(config, len(samples), rng)
        return HostBatch(self.model.collate(samples), packed, target_rows, jitter)

    def on_device(self, host: HostBatch) -> Batch:
        batch, trace_inputs, target_rows, jitter = super().on_device(host)
        inputs = batch._replace(render_targets=None)
        targets = batch.render_targets
        if self._tracer:
            images, depth = self._tracer.trace(trace_inputs)
            count = len(inputs.images)
            inputs = inputs._replace(images=images[:count], depth=depth[:count])
            if targets:
                targets = targets._replace(images=images[target_rows], depth=depth[target_rows])
        targets = targets or inputs
        targets = targets._replace(images=jitter.apply(targets.images, blurs=False))
        return inputs._replace(images=jitter.apply(inputs.images), render_targets=targets)

    @cached_property
    def _epoch(self) -> Sequence[int]:
        if not self.config.repeat_threshold:
            return range(len(self.dataset))
        return with_repeats(self.dataset, self.config.repeat_threshold, self.config.seed)

    @cached_property
    def _tracer(self) -> TracedDataset | None:
        """The data set, if the device can trace it. The host must not need to change its images."""
        dataset = self.dataset
        transform = self.model.input_transform
        if len(dataset) <= MAX_CACHED or not isinstance(dataset, TracedDataset):
            return None
        if self.config.flip or self.config.crop or transform.any_size:
            return None
        camera = dataset.untraced(0)[0].camera
        return dataset if transform.size(camera) == camera.size else None

    def _sample(self, position: int) -> Sample:
        """The augmented sample for a place in the run's stream of items."""
        index = self._index(position)
        rng = np.random.default_rng([self.config.seed, SAMPLE_STREAM, position])
        flips = rng.random() < self.config.flip
        crops = rng.random() < self.config.crop
        if not crops and (index, flips) in self._cache:
            return self._cache[index, flips]
        sample = self.dataset[index]
        transform = self.model.input_transform
        size = transform.size(sample.camera)
        if transform.size(sample.camera.with_size(size)) != size:
            size = sample.camera.size  # or `collate` would resize the image a second time
        if flips:
            sample = flipped(sample)
        if crops:
            sample = randomly_cropped(sample, rng)
        if not transform.any_size:
            sample = sample.resized(size)
        if not crops and self.dataset.is_static and len(self.dataset) <= MAX_CACHED:
            self._cache[index, flips] = sample
        return sample


def make_batches(
    dataset: TrainingData,
    config: TrainConfig,
    model: Model[Any],
    device: torch.device,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Batches:
    """The kind of `Batches` that suits the data."""
    if not isinstance(dataset, DerivedData):
        return ImageBatches(dataset, config, model, device, group)
    if config.flip or config.crop or config.repeat_threshold:
        raise InputError(
            f"{type(model).__name__} does not learn from images, so it takes none of "
            "--training.flip, --training.crop and --training.repeat-threshold"
        )
    return Batches(dataset, config, model, device, group)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, SHUFFLE_STREAM, epoch]).permutation(count)
