"""GIRAFFE as a model: its store of layouts, and its random scenes."""

from typing import Any

import torch
from torch import Tensor

from diffpillars.datasets.catalog import as_dataset
from diffpillars.datasets.clevr.layouts import HALF_SIZES
from diffpillars.datasets.traced import TracedDataset
from diffpillars.errors import InputError
from diffpillars.models.base import Model, load_matching
from diffpillars.models.gans.base import PatchDiscriminator, SceneGan, StridedDiscriminator
from diffpillars.models.gans.giraffe.config import GiraffeConfig
from diffpillars.models.gans.giraffe.generator import BOUND, Generator, camera_rays, rays_in_boxes
from diffpillars.models.gans.giraffe.volume import box_crossings
from diffpillars.structures.latents import Latents


class Giraffe(SceneGan[GiraffeConfig]):
    """GIRAFFE. It does not learn its positions, CLEVR's x and y, but draws true layouts."""

    schema = GiraffeConfig
    channels_last = True
    layouts: Tensor  # [L, N, 3]: x, y and the half size, which is 0 in an empty slot

    def __init__(self, config: GiraffeConfig) -> None:
        super().__init__(config)
        self.generator = Generator(config)
        widths = config.discriminator_widths
        self.discriminator = (
            PatchDiscriminator(widths)
            if config.patch_discriminator
            else StridedDiscriminator(widths, config.size, config.discriminator_bias)
        )
        self.register_buffer("layouts", torch.zeros(config.layouts, config.slots, 3))

    def prepare(self, dataset: Any) -> None:
        """Keeps the layouts of the first training scenes."""
        dataset = as_dataset(dataset, "train")
        layouts = torch.zeros(min(len(dataset), len(self.layouts)), *self.layouts.shape[1:])
        for index, layout in enumerate(layouts):
            if isinstance(dataset, TracedDataset):  # whose images need not be drawn for this
                boxes = dataset.untraced(index)[0].instances.boxes
            else:
                boxes = dataset[index].instances.boxes
            if len(boxes) > len(layout):
                raise InputError(
                    f"scene {index} of {dataset.name} has {len(boxes)} objects, and the model has "
                    f"{len(layout)} slots: raise --model.slots"
                )
            layout[: len(boxes)] = torch.cat([boxes[:, :2], boxes[:, 5:6] / 2], dim=1)
        if not layouts[..., 2].any():
            raise InputError(f"GIRAFFE draws true layouts, and {dataset.name} has no 3D boxes")
        self.layouts.copy_(layouts[torch.arange(len(self.layouts)) % len(layouts)])

    def warm_start(self, source: Model[Any]) -> list[str]:
        """Copies the weights. The layouts stay those of this run's data."""
        return load_matching(self, source.state_dict() | {"layouts": self.layouts})

    def draw_latents(self, count: int, rng: torch.Generator | None) -> Latents:
        config = self.config
        options: dict[str, Any] = {"generator": rng, "device": self.device}
        layouts = self.layouts[torch.randint(len(self.layouts), (count,), **options)]
        half = layouts[..., 2:]
        present = half[..., 0] > 0
        half = torch.where((half > 0) & config.true_sizes, half, HALF_SIZES["large"])
        codes = torch.randn(count, config.slots, 2 * config.objects.code, **options)
        background = torch.randn(count, 2 * config.background.code, **options)
        return Latents(layouts[..., :2], torch.cat([half, codes], dim=-1), present, background)

    def outlines(self, latents: Latents) -> Tensor:
        """The pixels whose rays cross the box within which an object may have density."""
        size = self.config.size
        rays = camera_rays(size, latents.positions.device)
        _, lengths = box_crossings(*rays_in_boxes(latents, rays), BOUND)
        return ((lengths > 0) & latents.present[..., None]).unflatten(-1, size)
