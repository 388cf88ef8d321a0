"""The scenes that a GAN draws, as tensors, and the edits of their objects."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from diffpillars.errors import InputError


class Latents(NamedTuple):
    """B scenes with N slots for objects. An edit changes every scene, and returns new tensors."""

    positions: Tensor  # [B, N, 2]: on the ground for GIRAFFE, and shares of the image for BlobGAN
    objects: Tensor  # [B, N, D]: everything else about each object
    present: Tensor  # [B, N] bool: the slots that are drawn
    background: Tensor  # [B, E]

    def moved(self, slot: int, offset: Tensor | tuple[float, float]) -> Self:
        """The scenes with one object moved by an offset ``[2]``, or by one each, ``[B, 2]``."""
        shift = torch.as_tensor(offset).to(self.positions)
        if shift.shape not in ((2,), self.positions[:, 0].shape) or not shift.isfinite().all():
            raise InputError(f"an offset is two finite numbers, or two a scene, got {offset}")
        positions = self.positions.clone()
        positions[:, self._checked(slot)] += shift
        return self._replace(positions=positions)

    def removed(self, slot: int) -> Self:
        """The scenes without one object. The others keep their slots."""
        present = self.present.clone()
        present[:, self._checked(slot)] = False
        return self._replace(present=present)

    def added(self, source: Self, slot: int) -> Self:
        """The scenes with a new last slot, which holds that object of as many `source` scenes."""
        if len(source.present) != len(self.present):
            raise InputError(
                f"cannot add objects of {len(source.present)} scenes to {len(self.present)} scenes"
            )
        slot = source._checked(slot)
        positions = torch.cat([self.positions, source.positions[:, slot, None]], dim=1)
        objects = torch.cat([self.objects, source.objects[:, slot, None]], dim=1)
        present = torch.cat([self.present, source.present[:, slot, None]], dim=1)
        return self._replace(positions=positions, objects=objects, present=present)

    def _checked(self, slot: int) -> int:
        count = self.present.shape[1]
        if not (-count <= slot < count and self.present[:, slot].any()):
            used = self.present.any(dim=0).nonzero().flatten().tolist()
            raise InputError(f"slot {slot} holds no object: the objects are in {used}")
        return slot
