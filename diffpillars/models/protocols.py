"""What some models or their configs can do besides training. Ask for each with `isinstance`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.images import ImageLike
from diffpillars.structures import Camera, Sample, Scene


@runtime_checkable
class CameraEstimator(Protocol):
    """A model that can tell an image's camera from the image."""

    def camera_for(self, image: Tensor) -> Camera:
        """The camera of an image ``[3, H, W]`` that comes without one."""


@runtime_checkable
class SceneChecker(Protocol):
    """A model that can tell when it has failed on an image."""

    def check_explained(self, image: ImageLike, scene: Scene) -> None:
        """Raises `UnexplainedImage` if the scene is not what the image shows."""


@runtime_checkable
class SceneSampler(Protocol):
    """A model that draws new scenes."""

    config: Any
    """Its field `weights` is the fingerprint of the renderer that can read the appearances."""

    def sample_scenes(
        self, seeds: Sequence[int], keep: Scene | None = None, **options: Any
    ) -> list[Scene]:
        """A scene for each seed. Each starts with the objects of `keep`."""


@runtime_checkable
class HasScenePrior(Protocol):
    """A renderer that can draw the scenes of a `SceneSampler`."""

    def scene_prior(self, prior: Any = None) -> Any:
        """Its usual `SceneSampler`, or else this one or that of this file, if it suits."""


@runtime_checkable
class LayoutSampler(Protocol):
    """A model that finds objects by denoising a bird's-eye map."""

    def sample_layout(self, images: Tensor, projections: Tensor) -> Any:
        """The maps of a batch of images."""


@runtime_checkable
class Visualizer(Protocol):
    """A model that can show its work in the training log."""

    def visualize(self, sample: Sample) -> Tensor | None:
        """A picture ``[3, H, W]`` of the model's work on a sample, or None."""


@runtime_checkable
class HasInferenceOptions(Protocol):
    """A model whose inference takes keywords, such as a diffusion model's steps and seed."""

    def inference_options(self, seed: int = 0, **options: Any) -> dict[str, Any]:
        """Checks a command's options. Returns the keywords for `predict_images` and `render`."""


@runtime_checkable
class HasImageSize(Protocol):
    """A config that gives the width and height to which images are stretched."""

    image_size: tuple[int, int]


@runtime_checkable
class HasClasses(Protocol):
    """A config that names its model's classes."""

    classes: Sequence[str]


@runtime_checkable
class TakesClasses(Protocol):
    """A config whose classes `train` can change."""

    def with_classes(self, boxes: Mapping[str, Tensor]) -> Self:
        """The config for other classes, given each one's true boxes ``[N, 7]``."""


@runtime_checkable
class HasRelease(Protocol):
    """A config that has the option `published`, which sets all of a release's conventions."""

    def with_published(self, published: bool) -> Self:
        """The config with all the conventions of the authors' release, or with none."""


def inference_options(model: object, seed: int = 0, **options: Any) -> dict[str, Any]:
    """The keywords for a model's inference, from a command's options. None is an unset option."""
    if isinstance(model, HasInferenceOptions):
        return model.inference_options(seed=seed, **options)
    refuse_options(model, options)
    return {}


def refuse_options(model: object, options: Mapping[str, Any]) -> None:
    """Raises if any of these options, which the model's inference does not take, is set."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} is not an option of {type(model).__name__}'s inference")
