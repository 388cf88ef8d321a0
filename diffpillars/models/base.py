"""The base class of models, with what training asks of one."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.catalog import as_dataset
from diffpillars.errors import InputError, with_value
from diffpillars.io.weights import is_packaged, load_weights, save_weights
from diffpillars.models.detection import DetectionMixin
from diffpillars.models.protocols import HasClasses, HasImageSize
from diffpillars.models.recipe import TrainConfig
from diffpillars.models.setup import RunSetup
from diffpillars.runtime.console import log
from diffpillars.structures import Batch, Instances, Renderer, Sample
from diffpillars.transforms import Stretch, Transform

Config = TypeVar("Config")

# A user's own class that defines one of these methods is given its mixin.
MIXINS = {"predict": DetectionMixin, "render": Renderer}
# Nothing calls these members, so a class that defines one is refused, and told what to define.
REPLACED_MEMBERS = {
    "input_size": "`input_transform`, such as `diffpillars.Stretch(width=..., height=...)`",
    "size_for": "`input_transform`, as a `diffpillars.Transform` with a method `size(camera)`",
    "mixes_sizes": "`input_transform`, as a `diffpillars.Transform` with `any_size = True`",
    "config_after": "`fit_config(setup)`, which finds the earlier config in `setup.earlier`",
    "config_for": "`fit_config(setup)`, which finds the data in `setup.dataset`",
    "check_new_start": "`fit_config(setup)`, whose `setup.origin` is None in a new start",
    "adapted": "`warm_start(source)`, which may pass the tensors to `load_matching`",
}


class Objective(NamedTuple):
    """A part of a model with its own losses and optimiser, such as a GAN's discriminator."""

    module: nn.Module  # whose parameters the losses train
    losses: Callable[[Batch, float], dict[str, Tensor]]  # like `Model.losses`
    training: TrainConfig  # gives the optimiser, its schedule and the limit on the gradient's norm


class Model(nn.Module, Generic[Config]):
    """A network that `train` can train and a weights file can hold. A subclass needs `losses`.

    `config` is a frozen dataclass of the model's options, whose class is `schema`. Weights files
    keep it. A model without options needs neither.

    A model that finds objects is also a `DetectionMixin`, and one that draws scenes is a
    `Renderer`. A class of your own becomes these by defining `predict` and `render`.
    """

    schema: ClassVar[Any] = None
    """The class of its config."""
    channels_last: ClassVar[bool] = False
    """Whether its convolutions' weights should be channels-last, which is faster."""
    saves_float16: bool = False
    """Whether its weights files are rounded to float16, which halves their size."""
    infers_in_float32: bool = True
    """Whether its networks stay in float32 on a GPU, even if they were trained in bfloat16. False
    suits a model that computes its coordinates outside autocast."""
    inference_fields: ClassVar[tuple[str, ...]] = ("max_objects",)
    """The config's fields that no trained tensor depends on, which a resumed run may change."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Applies `REPLACED_MEMBERS` and `MIXINS` to what classes outside the package define."""
        super().__init_subclass__(**options)
        defined = {name for kind in cls.__mro__ if not is_packaged(kind) for name in vars(kind)}
        for name, replacement in REPLACED_MEMBERS.items():
            if name in defined:
                raise TypeError(f"{cls.__name__}.{name} would be ignored: define {replacement}")
        for name, mixin in MIXINS.items():
            if name in defined and not issubclass(cls, mixin):
                cls.__bases__ += (mixin,)
        later = super().forward  # of a base class that comes after `Model`
        if cls.forward is Model.forward and later is not nn.Module.forward:
            cls.forward = later  # type: ignore[method-assign]

    def __init__(self, config: Config = None) -> None:  # type: ignore[assignment]
        super().__init__()
        self.config = config
        self.fingerprint: str | None = None
        """A digest of the weights file that the model was loaded from."""
        self.weights_path: Path | None = None
        """The path of that file, which no command may write over."""
        self.weights_tags: set[str] = set()
        """What is known of these weights, such as "bf16" if `train` made them under autocast.
        Weights files keep the tags, and training drops them."""
        self.infers_in_bf16: bool | None = None
        """Whether inference runs the networks in bfloat16. Geometry always stays in float32.
        None finds objects in float32, and renders in bfloat16 where the hardware has it."""

    # Files and state

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """The model in a weights file, on the CPU and in evaluation mode."""
        return load_weights(Path(path), cls._require_name)

    def load(self, path: str | Path) -> Self:
        """Gives this model the tensors of a weights file, and keeps its own config."""
        return load_weights(Path(path), self._require_name, self)

    def save(self, path: str | Path) -> None:
        """Writes a weights file, which `from_pretrained` and `load_model` read."""
        save_weights(self, Path(path))

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. In training, the weights are no longer those of their file."""
        if mode:
            self.fingerprint = None
            self.weights_tags = set()
        return super().train(mode)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    # Its data

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The names that its labels index. By default, `config.classes`, or none."""
        return tuple(self.config.classes) if isinstance(self.config, HasClasses) else ()

    @cached_property
    def input_transform(self) -> Transform:
        """Fits images to the network. By default, it stretches them to any `config.image_size`."""
        if not isinstance(self.config, HasImageSize):
            return Transform()
        width, height = self.config.image_size
        return Stretch(width=width, height=height)

    @property
    def needs_depth(self) -> bool:
        """Whether its losses read `Batch.depth`."""
        return False

    @property
    def generated_data(self) -> str | None:
        """The key in `datasets.catalog.GENERATORS` of what it trains on if it is given no data."""
        return None

    # Before training, in the order in which `train` calls them

    def fit_config(self, setup: RunSetup) -> Config:
        """The config that suits a run. If it differs, `train` builds the model again from it."""
        return setup.with_classes(self.config)

    def training_data(self, dataset: DetectionDataset, device: str = "auto") -> Any:
        """The data set from which `train` draws batches, which the model may derive on `device`.

        It is a `DetectionDataset`, or `DerivedData` whose items the model's `collate` stacks.
        """
        return dataset

    def prepare(self, dataset: Any) -> None:
        """Takes what the model needs from its training data, and warns of what it cannot learn."""
        dataset = as_dataset(dataset, "train")
        warnings = [*dataset.check_training(self)]
        if self.needs_depth and dataset[0].depth is None:
            raise InputError(
                f"the model learns each pixel's depth, and {dataset.name} has no depth maps or "
                f"LiDAR: add them, or pass {with_value('--model.depth-from', 'boxes')} to use the "
                "true boxes' faces"
            )
        classes = self.classes or dataset.classes
        images = [rows.relabelled(dataset.classes, classes) for rows in dataset.annotations()]
        for warning in [*warnings, *self.check_labels(images, dataset)]:
            log(warning)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        """Raises if it cannot learn each image's objects. Yields a warning for any it will miss."""
        yield from ()

    def warm_start(self, source: "Model[Any]") -> list[str]:
        """Copies what suits it of another model's weights. Returns the other tensors' names."""
        return load_matching(self, source.state_dict())

    def load_imagenet(self) -> None:
        """Gives the backbone its pretrained weights, if it has any."""

    # Training

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Stacks samples at its input size and with its classes: a `DataLoader`'s `collate_fn`."""
        return self.input_transform.collate(samples, self.classes)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """Returns `losses`, so that DistributedDataParallel and accelerate can wrap the model.

        `train` calls `losses` itself, so a subclass may define `forward` as it likes.
        """
        return self.losses(batch, progress)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted loss terms by name. `progress` runs from 0 to 1 over the training run.

        `train` only logs a number whose name starts with "metrics/".
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method losses(batch, progress)")

    def objectives(self, training: TrainConfig) -> dict[str, Objective]:
        """What each training step optimises, in turn. By default, `losses` over the whole model."""
        return {"": Objective(self, self.losses, training)}

    def loss_phase(self, progress: float) -> Hashable | None:
        """A value that changes only when `losses` starts to use `progress` differently.

        One CUDA graph is captured for each phase. None means that no graph can be: `losses` waits
        for the device, or its tensors' shapes depend on more than the batch's shapes.
        """
        return None

    def networks(self) -> list[nn.Module]:
        """The parts that ``compile=True`` compiles. Their inputs must keep their sizes."""
        return [*self.children()]

    @classmethod
    def _require_name(cls, name: str, module: str | None) -> type[Self]:
        if name != cls.__name__:
            raise ValueError(f"it holds a {name}, not a {cls.__name__}")
        return cls


def load_matching(model: nn.Module, tensors: Mapping[str, Tensor]) -> list[str]:
    """Loads the tensors whose names and shapes match the model's. Returns its others' names."""
    own = model.state_dict()
    matching = {
        name: tensor
        for name, tensor in tensors.items()
        if name in own and own[name].shape == tensor.shape
    }
    return model.load_state_dict(matching, strict=False).missing_keys
