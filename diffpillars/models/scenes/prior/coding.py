"""A scene as a row of slots, which is what the prior diffuses.

Slot 0 holds the background and the lamps. The objects fill the next slots, and the rest are empty.
An object's channels are its presence, x and y, its height and log sizes, its class, its heading,
and the principal components of its appearance.
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.errors import InputError
from diffpillars.models.scenes.prior.batch import SceneBatch
from diffpillars.models.scenes.prior.config import ScenePriorConfig
from diffpillars.runtime.constants import constant
from diffpillars.structures import Instances

# The channels of an object's slot.
PRESENCE = slice(0, 1)
PLACE = slice(1, 3)
SIZE = slice(3, 7)
GEOMETRY = slice(1, 7)
# Noise hides a channel later if its values are larger, so sampling decides it earlier.
PRESENCE_GAIN = 2.0
PLACE_GAIN = 1.7
CLASS_GAIN = 2.0
COMPONENT_GAIN = 1.5
MIN_SPREAD = 1e-2
LIMIT = 8.0  # no channel of a plausible scene comes near this


class Components(nn.Module):
    """A vector's leading principal components. They share one scale, so minor ones stay small."""

    mean: Tensor
    axes: Tensor
    scale: Tensor

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, count))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, vectors: Tensor) -> None:
        variances, axes = torch.linalg.eigh(vectors.double().T.cov())
        self.mean.copy_(vectors.mean(0))
        self.axes.copy_(F.pad(axes.flip(1), (0, self.axes.shape[1] - len(axes))))
        self.scale.copy_(variances[-1].clamp(min=MIN_SPREAD**2).sqrt() / COMPONENT_GAIN)

    def encode(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) @ self.axes / self.scale

    def decode(self, components: Tensor) -> Tensor:
        return components * self.scale @ self.axes.T + self.mean


class SlotCoding(nn.Module):
    """Converts between scenes and maps ``[B, channels, 1, 1 + slots]``, once it has been `fit`."""

    mean: Tensor
    spread: Tensor

    def __init__(self, config: ScenePriorConfig) -> None:
        super().__init__()
        self.config = config
        self.widths = [1, 6, len(config.classes), 2, config.components]
        self.channels = sum(self.widths)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("spread", torch.ones(6))
        self.appearance = Components(config.appearance, config.components)
        self.setting = Components(config.appearance + 3 * config.lamps, self.channels)

    def fit(self, batch: SceneBatch) -> None:
        """Takes the means, spreads and principal axes from all the training scenes."""
        boxes, labels, _ = batch.objects
        if len(labels) < 2 or (labels >= 0).sum() < 2:
            raise InputError(
                f"the prior needs two scenes and two objects, and the bundled model finds "
                f"{(labels >= 0).sum()} objects in {len(labels)} images"
            )
        spread, mean = torch.std_mean(_geometry(boxes[labels >= 0]), dim=0)
        spread[:2] /= PLACE_GAIN
        self.mean.copy_(mean)
        self.spread.copy_(spread.clamp(min=MIN_SPREAD))
        self.appearance.fit(batch.appearances[labels >= 0])
        self.setting.fit(batch.settings)

    def encode(self, batch: SceneBatch) -> Tensor:
        boxes, labels, _ = batch.objects
        is_present = labels[..., None] >= 0
        symmetry = self._symmetry(labels.clamp(0))[..., None]
        angle = symmetry * boxes[..., 6:]
        parts = [
            (_geometry(boxes) - self.mean) / self.spread,
            CLASS_GAIN * F.one_hot(labels.clamp(0), len(self.config.classes)),
            torch.cat([angle.cos(), angle.sin()], dim=-1) * (symmetry > 0),
            self.appearance.encode(batch.appearances),
        ]
        presence = torch.where(is_present, PRESENCE_GAIN, -PRESENCE_GAIN)
        objects = torch.cat([presence, torch.cat(parts, dim=-1).where(is_present, 0)], dim=-1)
        slots = torch.cat([self.setting.encode(batch.settings)[:, None], objects], dim=1)
        return rearrange(slots.clamp(-LIMIT, LIMIT), "b n c -> b c 1 n")

    def decode(self, slots: Tensor) -> SceneBatch:
        slots = rearrange(slots, "b c 1 n -> b n c")
        presence, geometry, classes, heading, appearance = slots[:, 1:].split(self.widths, dim=-1)
        centers, log_sizes = (geometry * self.spread + self.mean).split(3, dim=-1)
        labels = classes.argmax(dim=-1)
        symmetry = self._symmetry(labels)
        yaws = (heading[..., 1].atan2(heading[..., 0]) / symmetry).where(symmetry > 0, 0)
        boxes = torch.cat([centers, log_sizes.exp(), yaws[..., None]], dim=-1)
        settings = self.setting.decode(slots[:, 0])
        length = self.config.appearance
        return SceneBatch(
            Instances(boxes, labels).where(presence[..., 0] > 0),
            self.appearance.decode(appearance),
            settings[:, :length],
            settings[:, length:].unflatten(1, (-1, 3)),
        )

    def _symmetry(self, labels: Tensor) -> Tensor:
        return constant(self.config.symmetry, labels.device)[labels]


def _geometry(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :3], boxes[..., 3:6].clamp(min=1e-3).log()], dim=-1)
