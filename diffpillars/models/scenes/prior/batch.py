"""Scenes stacked into tensors, which is what the prior's losses take."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffpillars.structures import Instances, Scene
from diffpillars.structures.instances import class_indices


class SceneBatch(NamedTuple):
    """B scenes, each padded to the same number of objects."""

    objects: Instances  # [B, slots], with padding in the empty slots
    appearances: Tensor  # [B, slots, A]
    backgrounds: Tensor  # [B, A]
    lamps: Tensor  # [B, L, 3]

    @classmethod
    def of(cls, scenes: Sequence[Scene], classes: Sequence[str], slots: int) -> Self:
        """Stacks scenes, of which each keeps at most its first `slots` objects."""
        backgrounds = torch.tensor([scene.background for scene in scenes])
        boxes = torch.zeros(len(scenes), slots, 7)
        labels = torch.full((len(scenes), slots), -1)
        appearances = torch.zeros(len(scenes), slots, backgrounds.shape[1])
        for row, scene in enumerate(scenes):
            if objects := scene.objects[:slots]:
                count = len(objects)
                boxes[row, :count] = torch.tensor([item.box for item in objects])
                labels[row, :count] = class_indices([item.label for item in objects], classes)
                appearances[row, :count] = torch.tensor([item.appearance for item in objects])
        lamps = torch.tensor([scene.lamps for scene in scenes])
        return cls(Instances(boxes, labels), appearances, backgrounds, lamps)

    @property
    def settings(self) -> Tensor:
        """``[B, A + 3 L]``: each scene's background and lamps as one vector."""
        return torch.cat([self.backgrounds, self.lamps.flatten(1)], dim=1)

    def to(self, device: torch.device | str) -> Self:
        """The batch on that device."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), self)
