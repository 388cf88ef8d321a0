"""An editable scene, and its JSON file."""

import html
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from diffpillars.errors import InputError, require_type
from diffpillars.files import check_version, read_fields, reading, write_json
from diffpillars.structures.camera import MAX_MAGNITUDE, Camera, Vector

FORMAT_VERSION = 1
MAX_OBJECTS = 1000

Box = tuple[float, float, float, float, float, float, float]


def _numbers(name: str, values: Iterable[float]) -> tuple[float, ...]:
    numbers = tuple(map(float, values))
    for number in numbers:
        if not abs(number) <= MAX_MAGNITUDE:
            raise InputError(f"{name} must be finite and within ±{MAX_MAGNITUDE:g}, got {number}")
    return numbers


def spelling(label: str, classes: Sequence[str]) -> str:
    """The one of `classes` that differs from `label` in letter case at most, or else `label`."""
    alike = (name for name in classes if name.casefold() == label.casefold())
    return label if label in classes else next(alike, label)


@dataclass(frozen=True)
class SceneObject:
    label: str
    score: float
    box: Box  # x, y, z, dx, dy, dz, and yaw in radians counter-clockwise from +x
    appearance: tuple[float, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", _numbers("score", [self.score])[0])
        object.__setattr__(self, "box", _numbers("box", self.box))
        object.__setattr__(self, "appearance", _numbers("appearance", self.appearance))
        if len(self.box) != 7 or min(self.box[3:6]) <= 0:
            raise InputError(
                f"box must be [x, y, z, dx, dy, dz, yaw] with positive sizes, got {list(self.box)}"
            )
        if not 0 <= self.score <= 1:
            raise InputError(f"score must be between 0 and 1, got {self.score}")


@dataclass(frozen=True)
class Scene:
    """Objects, and the camera that saw them. Edits return new scenes."""

    camera: Camera
    background: tuple[float, ...]
    objects: tuple[SceneObject, ...]
    weights: str | None = None  # the fingerprint of the weights that can read the appearances
    lamps: tuple[Vector, ...] = ()  # their positions, if known

    def __post_init__(self) -> None:
        object.__setattr__(self, "background", _numbers("background", self.background))
        object.__setattr__(self, "objects", tuple(self.objects))
        object.__setattr__(self, "lamps", tuple(_numbers("lamps", lamp) for lamp in self.lamps))
        if not all(len(lamp) == 3 and math.hypot(*lamp) > 1e-3 for lamp in self.lamps):
            raise InputError(f"a lamp is an [x, y, z] away from the origin, got {self.lamps}")
        require_type("a scene's camera", self.camera, Camera)
        for item in self.objects:
            require_type("a scene's object", item, SceneObject)
        if len(self.objects) > MAX_OBJECTS:
            raise InputError(
                f"a scene holds at most {MAX_OBJECTS} objects, got {len(self.objects)}"
            )

    def __repr__(self) -> str:
        counts = [f"{count} {name}" for name, count in Counter(self.labels).most_common()]
        size = f"{self.camera.width} x {self.camera.height}"
        return f"<Scene of {', '.join(counts) or 'no objects'}, seen at {size}>"

    def _repr_html_(self) -> str:
        """A notebook shows the objects as a table."""
        rows = [["", "label", "score", "x", "y", "z", "dx", "dy", "dz", "yaw"]]
        for index, item in enumerate(self.objects):
            numbers = [f"{number:.2f}" for number in (item.score, *item.box)]
            rows.append([str(index), html.escape(item.label), *numbers])
        body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        return f"<table><caption>{html.escape(repr(self)[1:-1])}</caption>{body}</table>"

    @property
    def boxes(self) -> Tensor:
        """The objects' boxes, ``[N, 7]``."""
        return torch.tensor([item.box for item in self.objects]).view(-1, 7)

    @property
    def scores(self) -> Tensor:
        """The objects' scores, ``[N]``."""
        return torch.tensor([item.score for item in self.objects])

    @property
    def lamp_positions(self) -> Tensor:
        """The lamps' positions, ``[L, 3]``."""
        return torch.tensor(self.lamps).view(-1, 3)

    @property
    def labels(self) -> list[str]:
        return [item.label for item in self.objects]

    def object(self, index: int) -> SceneObject:
        if not -len(self.objects) <= index < len(self.objects):
            raise InputError(f"there is no object {index} in a scene of {len(self.objects)}")
        return self.objects[index]

    def move(self, index: int, dx: float = 0.0, dy: float = 0.0, dz: float = 0.0) -> Self:
        """Shifts an object along the world's axes."""
        x, y, z, *rest = self.object(index).box
        return self._with_box(index, (x + dx, y + dy, z + dz, *rest))

    def rotate(self, index: int, degrees: float) -> Self:
        """Turns an object about its centre, counter-clockwise from above."""
        *rest, yaw = self.object(index).box
        return self._with_box(index, (*rest, yaw + math.radians(degrees)))

    def add(self, item: SceneObject) -> Self:
        """Appends an object, from this scene or from another by the same weights."""
        return replace(self, objects=(*self.objects, item))

    def remove(self, index: int) -> Self:
        self.object(index)  # which refuses an index that is out of range
        objects = list(self.objects)
        del objects[index]
        return replace(self, objects=tuple(objects))

    def with_class_spelling(self, classes: Sequence[str]) -> Self:
        """The scene with each label spelled as in `classes`, if only letter case differs."""
        objects = (replace(item, label=spelling(item.label, classes)) for item in self.objects)
        return self if {*self.labels} <= {*classes} else replace(self, objects=tuple(objects))

    def save(self, path: str | Path, extra: Mapping[str, Any] = {}) -> None:
        """Writes the scene file, with any `extra` fields, which `load` passes over."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        write_json(Path(path), {"format_version": FORMAT_VERSION, **own, **extra}, indent=1)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        with reading(Path(path), "scene file"):
            stored = read_fields(Path(path))
            check_version(stored.get("format_version"), FORMAT_VERSION)
            written = msgspec.convert(stored.get("objects"), list[dict[str, Any]] | None) or []
            stored = {"background": ()} | stored
            if written:
                stored["objects"] = [{"score": 1.0} | item for item in written]
            scene = msgspec.convert(stored, cls, strict=False)
            known = [each.name for each in fields(SceneObject)]
            for i, given in enumerate(written):
                if unknown := sorted(given.keys() - known):  # a misspelled edit
                    raise ValueError(
                        f"objects[{i}] has the field {unknown[0]!r}, not one of {', '.join(known)}"
                    )
            return scene

    def _with_box(self, index: int, box: tuple[float, ...]) -> Self:
        objects = list(self.objects)
        objects[index] = replace(objects[index], box=box)  # type: ignore[arg-type]
        return replace(self, objects=tuple(objects))
