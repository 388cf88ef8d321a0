"""What is known of a training run when its model's config is settled."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from diffpillars.datasets.base import DetectionDataset
from diffpillars.errors import InputError
from diffpillars.models.protocols import TakesClasses
from diffpillars.runtime.console import log
from diffpillars.structures import Instances
from diffpillars.structures.scene import spelling

Config = TypeVar("Config")


@dataclass(frozen=True)
class RunSetup:
    """The argument of `Model.fit_config`."""

    dataset: DetectionDataset
    classes: Sequence[str] = ()
    """The classes to learn in place of the config's, if any."""
    is_pretrained: bool = False
    """Whether the backbone will start from trained weights."""
    origin: Path | None = None
    """The weights file or the run's folder that this run goes on from, if any."""
    earlier: Any = None
    """The config of those weights, if it is of the same class as the model's."""
    resumes: bool = False
    """Whether the run is resumed, and so must keep what it chose at its start."""

    def with_classes(self, config: Config) -> Config:
        """The config with this run's classes, whose sizes it takes from the labels."""
        if not self.classes:
            return config
        if not isinstance(config, TakesClasses):
            name = type(config).__name__.removesuffix("Config")
            raise InputError(f"--classes cannot change the classes of {name}")
        return cast(Config, config.with_classes(self.boxes_by_class()))

    def boxes_by_class(self) -> dict[str, Tensor]:
        """The true boxes ``[N, 7]`` of each of `classes`, in float64."""
        if len({"_".join(name.lower().split()) for name in self.classes}) < len(self.classes):
            raise InputError(f"--classes takes distinct names, got {' '.join(self.classes)}")
        objects = Instances.concatenate(self.dataset.annotations())
        known = self.dataset.classes
        boxes = {}
        for name in self.classes:
            labels = [i for i, other in enumerate(known) if spelling(other, [name]) == name]
            boxes[name] = objects.boxes[torch.isin(objects.labels, torch.tensor(labels))].double()
            if not boxes[name].any():
                raise InputError(
                    f"no {name} label has a 3D box: the labels have {self.dataset.label_summary()}"
                )
        return boxes

    def report_inherited(self, own: Any, inherited: Any) -> None:
        """Says which fields of a config have been changed to suit the earlier weights."""
        if inherited != own:
            log(f"The model takes from {self.origin}: {_changes(own, inherited)}.")


def _changes(old: Any, new: Any, prefix: str = "") -> str:
    """Lists the fields of a config that differ from an older one's, with their values."""
    changes = []
    for name in (field.name for field in fields(new)):
        before = getattr(old, name)
        value = getattr(new, name)
        if value == before:
            continue
        if is_dataclass(value):
            changes.append(_changes(before, value, f"{prefix}{name}."))
        else:
            changes.append(f"{prefix}{name} = {value}")
    return ", ".join(changes)
