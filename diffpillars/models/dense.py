"""What the one-stage detectors share, which predict a whole box at every location of a map."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from diffpillars.datasets.base import DetectionDataset
from diffpillars.devices import constant
from diffpillars.errors import InputError, require_range
from diffpillars.models.base import Model
from diffpillars.models.detector import DetectorConfig, indices_to_check
from diffpillars.models.ground import GroundedDetector
from diffpillars.nn.backbones import BackboneConfig
from diffpillars.structures import Batch, Instances, geometry

CORNER_SIGNS = tuple(  # in the order of `dp_kernels.convert.to_corners`
    (x, y, z) for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))
)
MAX_GROUND_DEPTH = 8  # times `usual_depth`. A ray that misses the ground gets this
GROUND_GAIN = 5  # so that the log of the ground's depth varies about as much as a feature does


@dataclass(frozen=True, kw_only=True)
class DenseConfig(DetectorConfig):
    backbone: BackboneConfig
    head_width: int = 256
    ground: float | None = None
    """The z of a flat ground below the camera, on which every object stands. The heads then see
    its depth at each location, and a box's depth starts from where its class would stand."""
    usual_depth: float = 25.0
    """The depth of a typical object, which the ground's depth is compared with. Without a ground,
    MonoFlex's direct depth starts here, if the camera has KITTI's field of view."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 16, 4096, "head_width")
        require_range(self, 1e-3, math.inf, "usual_depth")
        if self.ground is not None:
            require_range(self, -1e6, 1e6, "ground")
        if self.backbone.dilated:
            raise InputError("the neck needs each stage at half the size of the last: not dilated")

    def ground_depth(
        self, pixels: Tensor, projections: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """``[B, N]``: the depth at which the rays through `pixels` meet the ground.

        With `labels`, they end above it, at the centre of a box of the class's usual height.
        """
        above = 0 if labels is None else self.per_class("sizes", labels)[..., 2] / 2
        inverse = geometry.inverse_depth_at(
            (self.ground or 0) + above, pixels.detach(), projections
        )
        return 1 / inverse.clamp(min=1 / (MAX_GROUND_DEPTH * self.usual_depth))

    def nearest_pose(self, boxes: Tensor, yaw: Tensor, labels: Tensor) -> Tensor:
        """The boxes, turned as near to `yaw` as their symmetry allows. A round one's yaw is 0."""
        symmetry, own = self.per_class("symmetry", labels), boxes[..., 6]
        turn = math.tau / symmetry.clamp(min=1)
        own = (own + turn * ((yaw.detach() - own) / turn).round()).where(symmetry > 0, 0)
        return torch.cat([boxes[..., :6], own[..., None]], dim=-1)


class GroundEmbedding(nn.Module):
    """Adds the ground's depth to a map, since convolutions know neither place nor camera."""

    def __init__(self, config: DenseConfig, width: int) -> None:
        super().__init__()
        self.config, self.weight = config, nn.Parameter(torch.randn(width) / 2)

    def forward(self, x: Tensor, stride: int, projections: Tensor) -> Tensor:
        depth = self.config.ground_depth(locations(x, stride)[None], projections)
        values = GROUND_GAIN * (depth / self.config.usual_depth).log()
        embedded = values.unflatten(1, x.shape[2:])[..., None] * self.weight
        return x + embedded.to(x.dtype).movedim(-1, 1)


def locations(x: Tensor, stride: int) -> Tensor:
    """``[H·W, 2]``: the pixel (u, v) at which each cell of a map ``[B, C, H, W]`` stands."""
    rows, columns = (torch.arange(n, device=x.device).float() * stride for n in x.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).flatten(0, 1)


def corner_offsets(sizes: Tensor) -> Tensor:
    """``[..., 8, 3]``: from a box's centre to its corners, along its own axes."""
    return sizes[..., None, :] * constant(CORNER_SIGNS, sizes.device) / 2


def whole_window(images: Tensor) -> Tensor:
    """``[B, 4]``: the 2D box from the first pixel of images ``[B, 3, H, W]`` to their last."""
    window = 0, 0, images.shape[3] - 1, images.shape[2] - 1
    return constant(window, images.device).expand(images.shape[0], -1)


Config = TypeVar("Config", bound=DenseConfig)


class DenseDetector(GroundedDetector[Config]):
    channels_last = True
    infers_in_float32 = False
    class_layers: ClassVar[tuple[str, ...]]
    """The layers that have the same number of outputs for each class, one class after another."""
    depth_layers: ClassVar[tuple[str, ...]]
    """The layers that give a depth, which means something else with a ground than without one."""
    why_unlearned: ClassVar[str]
    """Describes the objects that `has_targets` leaves out."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.backbone = config.backbone.build()

    def has_targets(self, batch: Batch) -> Tensor:
        """``[B, N]``: which of the batch's objects its losses teach."""
        raise NotImplementedError

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        yield from super().check_labels(images, dataset)
        indices = indices_to_check(dataset, images)
        learned = total = 0
        for sample in map(dataset.read, indices):
            learned += int(self.has_targets(self.collate([sample])).sum())
            total += sample.instances.count
        if learned < total:
            yield (
                f"Not learned: {total - learned} of the {total} objects in a sample of "
                f"{len(indices)} images, {self.why_unlearned}."
            )

    def config_after(self, earlier: Config) -> Config:
        """The size outputs are relative to each class's usual size, so weights bring their own."""
        own = self.config
        return own.taking_from(earlier, "sizes") if own.backbone == earlier.backbone else own

    def adapted(self, source: Model[Any]) -> dict[str, Tensor]:
        """Each class that both models have keeps its outputs. The depths must be of one kind."""
        tensors, own = source.state_dict(), self.state_dict()
        if not isinstance(source, type(self)):
            return tensors
        if (self.config.ground is None) != (source.config.ground is None):
            tensors = {n: t for n, t in tensors.items() if not n.startswith(self.depth_layers)}
        pairs = self.config.class_pairs(source.config)
        for name in own.keys() & tensors.keys():
            if (
                name.startswith(self.class_layers)
                and own[name].shape[1:] == tensors[name].shape[1:]
            ):
                new = own[name].clone().unflatten(0, (len(self.classes), -1))
                given = tensors[name].unflatten(0, (len(source.classes), -1))
                new[[*pairs]] = given[[*pairs.values()]]
                tensors[name] = new.flatten(0, 1)
        return tensors

    def load_imagenet(self) -> None:
        self.config.backbone.load_imagenet(self.backbone)

    def loss_phase(self, progress: float) -> tuple[()]:
        return ()
