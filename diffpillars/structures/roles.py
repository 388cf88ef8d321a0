"""What data sets and evaluators may ask of a model."""

from typing import Any, Protocol, runtime_checkable

import torch
from PIL.Image import Image
from torch import Tensor

from diffpillars.errors import require_type
from diffpillars.images import to_pillow
from diffpillars.structures.camera import Camera
from diffpillars.structures.meshes import Mesh
from diffpillars.structures.scene import Scene


class Predictor(Protocol):
    """The part of `Model` that every data set and evaluator may use."""

    fingerprint: str | None

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def device(self) -> torch.device: ...


@runtime_checkable
class MeshPredictor(Protocol):
    """A model that predicts a mesh for each object."""

    @property
    def templates(self) -> Mesh:
        """The template meshes. Every predicted mesh has their faces."""


@runtime_checkable
class HasSymmetry(Protocol):
    """A model that knows which headings of its classes look alike."""

    @property
    def symmetry(self) -> tuple[int, ...]:
        """Each class's order of symmetry: 1 for a car, 4 for a cube, 0 if it is round."""


class Renderer:
    """A mixin for a model that draws scenes, so that they can be edited and its pictures scored."""

    def render(self, scene: Scene, camera: Camera | None = None) -> Tensor:
        """An sRGB image ``[3, H, W]`` of the scene, from its own camera or from this one."""
        raise NotImplementedError

    def show(self, scene: Scene, camera: Camera | None = None, **options: Any) -> Image:
        """The scene's render, as a picture that a notebook shows."""
        return to_pillow(self.render(scene, camera, **options))

    def adopt(self: Any, scene: Scene) -> Scene:
        """The scene in a form that this model can draw, or an error that says why there is none."""
        require_type("scene", scene, Scene)
        return scene.with_class_spelling(self.classes)
