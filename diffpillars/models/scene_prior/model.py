"""The scene prior's training loss, and its sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.catalog import as_dataset
from diffpillars.datasets.clevr.records import NOMINAL_EYE, OFFICIAL_SIZE, camera_at
from diffpillars.devices import no_autocast
from diffpillars.diffusion.samplers import Sampler
from diffpillars.errors import InputError, require_type
from diffpillars.metrics.layouts import interpenetrates
from diffpillars.models.base import Model, inference
from diffpillars.models.scene_prior.coding import PLACE, PRESENCE, PRESENCE_GAIN, SlotCoding
from diffpillars.models.scene_prior.config import ScenePriorConfig
from diffpillars.models.scene_prior.denoiser import SlotDenoiser, make_condition
from diffpillars.models.scene_prior.found import (
    FoundSample,
    FoundScenes,
    collate_found,
    find_scenes,
)
from diffpillars.models.weights import BUNDLED_PRIOR
from diffpillars.seeding import derive_seed
from diffpillars.structures import Batch, Instances, Scene, SceneObject
from diffpillars.structures.geometry import rotate_z

KEEP_SHARE, COUNT_SHARE = 0.3, 0.3  # of training scenes, that have some objects or the count given
PLACE_WEIGHT = 12.0  # of x and y in the loss: they alone keep objects apart
SCENES_AT_ONCE = 250
MAX_DRAWS = 50  # of one scene. With ten objects, up to one draw in five overlaps


class ScenePrior(Model[ScenePriorConfig]):
    """Draws new scenes, with their appearances, which the bundled model can render."""

    schema = ScenePriorConfig
    channels_last = saves_float16 = True
    inference_fields = "diffusion.steps", "diffusion.sampler"

    def __init__(self, config: ScenePriorConfig) -> None:
        super().__init__(config)
        self.coding = SlotCoding(config)
        self.denoiser = SlotDenoiser(config, self.coding.channels)

    @classmethod
    def from_pretrained(cls, path: str | Path | None = None) -> Self:
        """The bundled prior, or that of a file, on the CPU and in evaluation mode."""
        return super().from_pretrained(path or BUNDLED_PRIOR)

    @property
    def generated_data(self) -> str:
        return "clevr"

    @property
    def mixes_sizes(self) -> bool:
        return True

    def training_data(self, dataset: DetectionDataset, device: str = "auto") -> FoundScenes:
        if isinstance(dataset, FoundScenes):
            return dataset
        return find_scenes(dataset, self.config, device)

    def prepare(self, dataset: Any) -> None:
        super().prepare(found := self.training_data(as_dataset(dataset, "train")))
        self.coding.fit(self.collate(found.samples))

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        if crowded := sum(objects.count > self.config.slots for objects in images):
            yield (
                f"{crowded} of {len(images)} scenes have over {self.config.slots} objects, and "
                "lose those with the lowest scores: see --model.slots."
            )

    def collate(self, samples: Sequence[Any]) -> Batch:
        """Stacks samples of the data set that `training_data` returns."""
        require_type("a sample of the prior's `training_data`", samples[0], FoundSample)
        return collate_found(samples, self.config.slots)

    def networks(self) -> list[nn.Module]:
        return [self.denoiser.pairs, self.denoiser.unet]

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The denoising loss. Some scenes have their first objects given, or their count."""
        with no_autocast(self.device):
            slots = self.coding.encode(batch := self._augmented(batch))
        keeps, share, counts = torch.rand(3, len(slots), device=self.device)
        kept = (share * (batch.instances.labels >= 0).sum(dim=1)).ceil() * (keeps < KEEP_SHARE)
        condition = make_condition(slots, kept, counts < COUNT_SHARE)
        weights = torch.ones_like(slots[:1])
        weights[:, PLACE, :, 1:] *= PLACE_WEIGHT
        return {"scene": self.denoiser.denoising_loss(slots, condition, weights)[1]}

    def loss_phase(self, progress: float) -> int:
        return 0

    def _augmented(self, batch: Batch) -> Batch:
        """The batch with each scene's objects in a random order, and its layout perhaps turned."""
        boxes, labels, _ = batch.instances.select(slice(None), slice(self.config.slots))
        order = (torch.rand(labels.shape, device=self.device) + 2 * (labels < 0)).argsort(dim=1)
        if self.config.quarter_turns:
            turns = torch.randint(4, (len(boxes), 1), device=self.device) * (torch.pi / 2)
            centers, yaws = rotate_z(boxes[..., :3], turns), boxes[..., 6:] + turns[..., None]
            boxes = torch.cat([centers, boxes[..., 3:6], yaws], dim=-1)
        rows = nn.functional.pad(order + 1, (1, 0))[..., None]
        return batch._replace(
            instances=Instances(boxes, labels).gather(order),
            appearances=batch.appearances.take_along_dim(rows, dim=1),  # type: ignore[union-attr]
        )

    @inference
    def sample_scenes(
        self,
        seeds: Sequence[int],
        keep: Scene | None = None,
        *,
        count: int | None = None,
        steps: int | None = None,
        sampler: Sampler | None = None,
        redraw: bool = True,
    ) -> list[Scene]:
        """A new scene for each seed, as CLEVR's usual camera sees it.

        Args:
            seeds: Each decides one scene's noise.
            keep: Every scene starts with this one's objects, unchanged, and has its camera,
                background and lamps. The prior draws the rest, which may be nothing.
            count: The number of objects, with the kept ones. By default, the prior draws it.
            steps: Sampling steps, from 1 to 1,000. By default, the config's.
            sampler: "ddim" or "ancestral". By default, the config's.
            redraw: Whether a scene is drawn again until no new object overlaps another.

        Raises:
            InputError: if a scene still overlaps after 50 draws.
        """
        with no_autocast(self.device):
            condition = self._condition(keep, count)
        kept = len(keep.objects) if keep else 0
        scenes = dict[int, Scene]()
        waiting = [*dict.fromkeys(seeds)]
        for draw in range(MAX_DRAWS):
            noise_seeds = [derive_seed(seed % 2**64, draw) if draw else seed for seed in waiting]
            drawn = self._draw(noise_seeds, condition, keep, steps, sampler)
            for seed, scene in zip(waiting, drawn, strict=True):
                if not (redraw and interpenetrates(scene, self.config.round_classes, kept)):
                    scenes[seed] = scene
            waiting = [seed for seed in waiting if seed not in scenes]
            if not waiting:
                return [scenes[seed] for seed in seeds]
        raise InputError(
            f"objects overlap in all {MAX_DRAWS} scenes that were drawn for seed {waiting[0]}: "
            "ask for fewer objects, keep fewer, or take more steps"
        )

    def _draw(
        self,
        seeds: Sequence[int],
        condition: Tensor,
        keep: Scene | None,
        steps: int | None,
        sampler: Sampler | None,
    ) -> Iterator[Scene]:
        for first in range(0, len(seeds), SCENES_AT_ONCE):
            some = seeds[first : first + SCENES_AT_ONCE]
            each = condition.expand(len(some), -1, -1, -1)
            yield from self._scenes(self.denoiser.sample(each, some, steps, sampler).clean, keep)

    def _condition(self, keep: Scene | None, count: int | None) -> Tensor:
        config, kept = self.config, 0
        slots = torch.zeros(1, self.coding.channels, 1, 1 + config.slots, device=self.device)
        if keep is not None:
            self._check_kept(keep)
            unlit = replace(keep, lamps=((0, 0, 1),) * config.lamps)  # slot 0 is never given
            batch = self.collate([FoundSample.of(unlit, self.classes)])
            slots, kept = self.coding.encode(batch.to(self.device)), len(keep.objects)
        if count is not None:
            if count not in range(kept, config.slots + 1):
                raise InputError(f"count must be from {kept} to {config.slots}, got {count}")
            slots[:, PRESENCE, :, 1:] = -PRESENCE_GAIN
            slots[:, PRESENCE, :, 1 : 1 + int(count)] = PRESENCE_GAIN
        given = (torch.tensor([x], device=self.device) for x in (kept, count is not None))
        return make_condition(slots, *given)

    def _check_kept(self, keep: Scene) -> None:
        require_type("keep", keep, Scene)
        config, vectors = self.config, [keep.background, *(x.appearance for x in keep.objects)]
        if len(keep.objects) > config.slots:
            raise InputError(
                f"the prior's scenes hold at most {config.slots} objects, so it cannot keep "
                f"{len(keep.objects)}"
            )
        if keep.weights not in (None, config.weights) or {*map(len, vectors)} != {
            config.appearance
        }:
            raise InputError(
                f"the scene to keep needs appearances of {config.appearance} values that weights "
                f"{config.weights} found"
            )

    def _scenes(self, slots: Tensor, keep: Scene | None) -> Iterator[Scene]:
        with no_autocast(self.device):
            (boxes, labels, _), *vectors = self.coding.decode(slots)
        camera, kept = camera_at(NOMINAL_EYE, *OFFICIAL_SIZE), keep.objects if keep else ()
        for *columns, background, lamps in zip(
            *(x.tolist() for x in (boxes, labels, *vectors)), strict=True
        ):
            drawn = [
                SceneObject(self.classes[label], 1.0, box, appearance)
                for box, label, appearance in [*zip(*columns, strict=True)][len(kept) :]
                if label >= 0
            ]
            scene = keep or Scene(camera, background, (), lamps=lamps)
            yield replace(scene, objects=(*kept, *drawn), weights=self.config.weights)
