"""The base class of models: everything that training, evaluation and the commands ask of one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from diffpillars.console import log
from diffpillars.datasets.base import DetectionDataset, Writer
from diffpillars.datasets.catalog import as_dataset
from diffpillars.devices import running_on
from diffpillars.errors import InputError, UnexplainedImage, require_type
from diffpillars.images import ImageLike, as_image, resize, save_image
from diffpillars.models.recipe import TrainConfig
from diffpillars.models.weights import load_weights, save_weights
from diffpillars.structures import Batch, Camera, Instances, Prediction, Sample, Scene, collate
from diffpillars.structures.camera import LEVEL_CAMERAS
from diffpillars.structures.meshes import Mesh
from diffpillars.structures.scene import spelling

Config = TypeVar("Config")
Method = TypeVar("Method", bound=Callable[..., Any])


def inference(method: Method) -> Method:
    """Runs a model's method in evaluation mode without gradients, and in bfloat16 if it is set."""

    @wraps(method)
    def run(model: "Model[Any]", *args: Any, **options: Any) -> Any:
        with torch.no_grad(), running_on(model.device), ExitStack() as stack:
            if model.training:
                for module in model.modules():
                    stack.callback(setattr, module, "training", module.training)
                model.eval()
            if model.infers_in_bf16:
                stack.enter_context(torch.autocast(model.device.type, torch.bfloat16))
            return method(model, *args, **options)

    return cast(Method, run)


class Objective(NamedTuple):
    """A part of a model with its own losses and optimiser, such as a GAN's discriminator."""

    module: nn.Module  # whose parameters the losses train
    losses: Callable[[Batch, float], dict[str, Tensor]]  # like `Model.losses`
    training: TrainConfig  # gives the optimiser, its schedule and the limit on the gradient's norm


class Model(nn.Module, Generic[Config]):
    """To be trained, a subclass needs `losses`. To find objects, it needs `classes` and `predict`.

    `config` is a frozen dataclass of the model's options, whose class is `schema`. Weights files
    keep it. A model without options needs neither.
    """

    schema: ClassVar[Any] = None
    channels_last: ClassVar[bool] = False
    """Whether its convolutions' weights should be channels-last, which is faster."""
    saves_float16: bool = False
    """Whether its weights files are rounded to float16, which halves their size."""
    infers_in_float32: bool = True
    """Whether its networks stay in float32 on a GPU, even if they were trained in bfloat16. False
    suits a model that computes its coordinates outside autocast."""
    trained_in_bf16: bool = False
    """Whether `train` made these weights under autocast. Weights files keep this."""
    inference_fields: ClassVar[tuple[str, ...]] = ("max_objects",)
    """The config's fields that no trained tensor depends on, which a resumed run may change."""
    version_1_names: ClassVar[Mapping[str, str]] = {}
    """Maps parts of tensor names in files of format version 1 to what they are called today."""
    version_1_caps: ClassVar[tuple[tuple[str, int], ...]] = ()
    """The presets' limits on detections in weights of format version 1, as (config field, value).
    Loading such a file lifts them."""

    def __init__(self, config: Config = None) -> None:  # type: ignore[assignment]
        super().__init__()
        self.config = config
        self.fingerprint: str | None = None  # of the weights file that this was loaded from
        self.weights_path: Path | None = None  # that file, which no command may write over
        self.infers_in_bf16: bool | None = None
        """Whether inference runs the networks in bfloat16. Geometry always stays in float32.
        None finds objects in float32, and renders in bfloat16 where the hardware has it."""

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """The model in a weights file, on the CPU and in evaluation mode."""
        return load_weights(Path(path), cls._require_name)

    def load(self, path: str | Path) -> Self:
        """Gives this model the tensors of a weights file, and keeps its own config."""
        return load_weights(Path(path), self._require_name, self)

    def train(self, mode: bool = True) -> Self:
        """A model that is trained no longer has the weights of its file, nor their history."""
        if mode:
            self.fingerprint = None
            self.trained_in_bf16 = False
        return super().train(mode)

    def save(self, path: str | Path) -> None:
        """Writes a weights file, which `from_pretrained` and `load_model` read."""
        save_weights(self, Path(path))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The names that its labels index. By default, `config.classes`, or none."""
        return tuple(getattr(self.config, "classes", ()))

    @property
    def templates(self) -> Mesh | None:
        """For a model that predicts meshes, its templates. Its meshes have their faces."""
        return None

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) to which it stretches an image of this size.

        By default that is `config.image_size`, a (width, height), or else the image's own size.
        """
        width, height = getattr(self.config, "image_size", size[::-1])
        return height, width

    def size_for(self, camera: Camera) -> tuple[int, int]:
        """Like `input_size`, for a model whose choice also depends on the image's camera."""
        return self.input_size(camera.size)

    @property
    def mixes_sizes(self) -> bool:
        """Whether its `collate` takes images of any sizes, so that a crop need not be stretched."""
        return False

    # Before training

    @property
    def needs_depth(self) -> bool:
        """Whether its losses read `Batch.depth`."""
        return False

    @property
    def generated_data(self) -> str | None:
        """The key in `datasets.catalog.GENERATORS` of what it trains on if it is given no data."""
        return None

    def config_after(self, earlier: Config) -> Config:
        """Its config, with any conventions that it must take from the weights that it goes on from.

        `train` calls this for `init` and `resume`, with the config of those weights.
        """
        return self.config

    def fit_config(
        self, dataset: DetectionDataset, classes: Sequence[str], imagenet: bool
    ) -> Config:
        """The config that suits a run. If it differs, `train` builds the model again from it.

        Args:
            dataset: The training data.
            classes: If any, they replace the config's, with their sizes taken from the labels.
            imagenet: Whether the backbone will start from trained weights.
        """
        if not classes:
            return self.config
        if not hasattr(self.config, "with_classes"):
            raise InputError(f"--classes cannot change the classes of {type(self).__name__}")
        return self.config.with_classes(boxes_by_class(dataset, classes))

    def config_for(self, dataset: DetectionDataset, resumed: Config | None) -> Config:
        """Its config, without any assumption that the data breaks. `train` asks for this last.

        A run that is `resumed` must keep what it chose at its start, which that config shows.
        """
        return self.config

    def training_data(self, dataset: DetectionDataset, device: str = "auto") -> DetectionDataset:
        """The data set from which `train` draws batches, which it may derive on `device`."""
        return dataset

    def prepare(self, dataset: Any) -> None:
        """Takes what the model needs from its training data, and warns of what it cannot learn."""
        dataset = as_dataset(dataset, "train")
        warnings = [*dataset.check_training(self)]
        if self.needs_depth and dataset[0].depth is None:
            raise InputError(
                f"the model learns each pixel's depth, and {dataset.name} has no depth maps or "
                "LiDAR: add them, or pass --model.depth-from boxes to use the true boxes' faces"
            )
        classes = self.classes or dataset.classes
        images = [rows.relabelled(dataset.classes, classes) for rows in dataset.annotations()]
        for warning in [*warnings, *self.check_labels(images, dataset)]:
            log(warning)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        """Raises if it cannot learn each image's objects. Yields a warning for any it will miss."""
        yield from ()

    def check_new_start(self) -> None:
        """Raises if a run cannot start from random weights, and so needs `init`."""

    def load_imagenet(self) -> None:
        """Gives the backbone its pretrained weights, if it has any."""

    def load_matching(self, source: "Model[Any]") -> list[str]:
        """Copies the source's tensors whose names and shapes match. Returns the others' names."""
        own, given = self.state_dict(), self.adapted(source).items()
        matching = {name: t for name, t in given if name in own and own[name].shape == t.shape}
        return self.load_state_dict(matching, strict=False).missing_keys

    def adapted(self, source: "Model[Any]") -> dict[str, Tensor]:
        """The source's tensors for `load_matching`, rearranged if its classes are not these."""
        return source.state_dict()

    # Training

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Stacks samples at its input size and with its classes: a `DataLoader`'s `collate_fn`."""
        return collate(samples, self.classes, self.input_size)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted loss terms by name. `progress` runs from 0 to 1 over the training run."""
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
        """The parts that `compile_networks` compiles. Their inputs must keep their sizes."""
        return [*self.children()]

    def compile_networks(self) -> None:
        """Has `torch.compile` fuse the biases, sums and casts that lie between our kernels.

        On a GPU it also replays each network's forward and backward as CUDA graphs.
        """
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        for network in self.networks():
            network.compile(dynamic=False, mode=mode)

    # Inference

    def predict(self, images: Tensor, projections: Tensor) -> Instances:
        """The padded objects in images ``[B, 3, H, W]`` with projections ``[B, 3, 4]``."""
        raise InputError(f"{type(self).__name__} finds no objects: it has no `predict` method")

    def predict_eagerly(self, images: Tensor, projections: Tensor, **options: Any) -> Instances:
        """Like `predict`, but a model may wait for the device here, to pad the objects less."""
        return self.predict(images, projections, **options)

    def default_camera(self, size: tuple[int, int]) -> Camera:
        """The camera that it assumes for an image of (height, width) that comes without one."""
        raise InputError(
            "this model needs the image's camera: give it as --camera, or `camera`. "
            f"{LEVEL_CAMERAS}"
        )

    def camera_for(self, image: Tensor) -> Camera:
        """Like `default_camera`, for a model that estimates the camera from the image."""
        return self.default_camera((image.shape[1], image.shape[2]))

    def check_explained(self, image: ImageLike, scene: Scene) -> None:
        """Raises `UnexplainedImage` if it can tell that the scene is not what the image shows."""

    def inference_options(self, seed: int = 0, **options: Any) -> dict[str, Any]:
        """Checks a command's sampling options. Returns the keywords for `predict_images`."""
        if given := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{given[0]} is not an option of {type(self).__name__}'s inference")
        return {}

    def reconstruct(self, image: ImageLike, camera: Camera | None = None, **options: Any) -> Scene:
        """The scene in an image, with its objects by falling score.

        Raises:
            UnexplainedImage: if the model can tell that it has failed, unless `force` is True.
        """
        return self.reconstruct_batch([image], [camera], **options)[0]

    def reconstruct_batch(
        self,
        images: Sequence[ImageLike] | Tensor,
        cameras: Sequence[Camera | None] | Camera | None = None,
        *,
        force: bool = False,
        **options: Any,
    ) -> list[Scene]:
        """A scene for each image. `cameras` is one for each image, one for all, or None."""
        scenes = [found.scene for found in self.predict_images(images, cameras, **options)]
        for index, (image, scene) in enumerate(() if force else zip(images, scenes, strict=True)):
            try:
                self.check_explained(image, scene)
            except UnexplainedImage as error:
                if len(scenes) == 1:
                    raise
                raise UnexplainedImage(f"Image {index}: {error.reason}") from error
        return scenes

    @inference
    def predict_images(
        self,
        images: Sequence[ImageLike] | Tensor,
        cameras: Sequence[Camera | None] | Camera | None = None,
        **options: Any,
    ) -> list[Prediction]:
        """Like `reconstruct_batch`, with each scene's `Instances` too. It refuses none."""
        if isinstance(images, ImageLike) and not (isinstance(images, Tensor) and images.dim() == 4):
            raise InputError("images must be a list, or a tensor [B, 3, H, W]: got a single image")
        each = cameras if isinstance(cameras, Sequence) else [cameras] * len(images)
        if len(each) != len(images):
            raise InputError(f"there are {len(images)} images, but {len(each)} cameras")
        waiting, found = defaultdict[tuple[int, int], list[Any]](list), dict[int, Prediction]()

        def flush(size: tuple[int, int]) -> None:
            indices, pixels, views, given = zip(*waiting.pop(size), strict=True)
            predictions = self._predictions(pixels, views, **options)
            for index, camera, each in zip(indices, given, predictions, strict=True):
                found[index] = each._replace(scene=replace(each.scene, camera=camera))

        for index, (image, camera) in enumerate(zip(map(as_image, images), each, strict=True)):
            if camera is None:
                camera = self.camera_for(image)
            image, view = self._checked(image, camera)
            size = self.size_for(view)
            waiting[size].append((index, resize(image, size), view, camera))
            if len(waiting[size]) >= self.inference_batch_size(size):
                flush(size)
        for size in [*waiting]:
            flush(size)
        return [found[index] for index in range(len(images))]

    def inference_batch_size(self, size: tuple[int, int]) -> int:
        """How many images of this input size run together, so that memory stays bounded."""
        pixels = 2**18 if self.device.type == "cpu" else 2**21
        return min(max(pixels // (size[0] * size[1]), 1), 64)

    def inputs(self, images: Sequence[Tensor], cameras: Sequence[Camera]) -> tuple[Tensor, Tensor]:
        """The arguments of `predict`, on the model's device and at the first image's input size."""
        pairs = [self._checked(*pair) for pair in zip(images, cameras, strict=True)]
        views = [view for _, view in pairs]
        size = self.size_for(views[0])
        return self._stacked([resize(image, size) for image, _ in pairs], views)

    def adopt(self, scene: Scene) -> Scene:
        """For a `Renderer`: the scene in a form that it can draw, or an error that says why not."""
        require_type("scene", scene, Scene)
        return scene.with_class_spelling(self.classes)

    # Pictures

    def draw(self, sample: Sample, prediction: Prediction) -> Tensor:
        """A picture ``[3, H, W]`` of the predicted boxes, in the image and from above."""
        from diffpillars.viz.boxes import boxes_figure  # matplotlib is slow to import

        return boxes_figure(sample, prediction.scene, self.classes)

    def visualize(self, sample: Sample) -> Tensor | None:
        """A picture of the model's work on a sample, for the training log, or None."""
        if type(self).predict is Model.predict:
            return None
        return self.draw(sample, *self.predict_images([sample.image], sample.camera))

    def writers(self, pictures: bool) -> Mapping[str, Writer]:
        """The files that `detect` writes for this model, besides the data set's result files."""

        def write(sample: Sample, prediction: Prediction, path: Path) -> None:
            save_image(self.draw(sample, prediction), path)

        return {"pictures/{}.png": write} if pictures else {}

    @classmethod
    def _require_name(cls, name: str, module: str | None) -> type[Self]:
        if name != cls.__name__:
            raise ValueError(f"it holds a {name}, not a {cls.__name__}")
        return cls

    def _checked(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        """The `_prepared` image and camera, if the given ones can be used."""
        require_type("camera", camera, Camera)
        camera.check_image(image)
        camera.check_pose()
        self.size_for(camera)  # which may refuse the image's shape
        return self._prepared(image, camera)

    def _prepared(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        """What the model reads of an image, before it is resized, and the camera of that."""
        return image, camera

    def _stacked(
        self, images: Sequence[Tensor], cameras: Sequence[Camera]
    ) -> tuple[Tensor, Tensor]:
        """Images that already have the input size as a batch, and their projections."""
        _, height, width = images[0].shape
        projections = [camera.resized(width, height).projection() for camera in cameras]
        return torch.stack([*images]).to(self.device), torch.stack(projections).to(self.device)

    def _predictions(
        self, images: Sequence[Tensor], cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        """The predictions for images that already have the input size."""
        found = self.predict_eagerly(*self._stacked(images, cameras), **options)
        if isinstance(found, tuple):
            found = Instances(*found)
        require_type("what `predict` returns for a batch", found, Instances)
        found = found.map(Tensor.cpu)
        if found.labels.dim() != 2 or (found.labels >= len(self.classes)).any():
            raise InputError(
                f"`predict` must return labels [B, N] that index the model's classes, "
                f"{self.classes}, got {found.labels.unique().tolist()} in the shape "
                f"{list(found.labels.shape)}"
            )
        predictions, faces = [], self.templates and self.templates.faces
        for b, camera in enumerate(cameras):
            order = found.scores[b].argsort(descending=True, stable=True)
            rows = found.select(b, order[found.labels[b, order] >= 0])
            rows = rows.resized(images[b].shape[1:], camera.size)
            scene = Scene(camera, (), rows.scene_objects(self.classes), self.fingerprint)
            predictions.append(Prediction(scene, rows, faces))
        return predictions


def boxes_by_class(dataset: DetectionDataset, classes: Sequence[str]) -> dict[str, Tensor]:
    if len({"_".join(name.lower().split()) for name in classes}) < len(classes):
        raise InputError(f"--classes takes distinct names, got {' '.join(classes)}")
    objects, boxes = Instances.concatenate(dataset.annotations()), {}
    for name in classes:
        own = [i for i, other in enumerate(dataset.classes) if spelling(other, [name]) == name]
        boxes[name] = objects.boxes[torch.isin(objects.labels, torch.tensor(own))].double()
        if not boxes[name].any():
            raise InputError(
                f"no {name} label has a 3D box: the labels have {dataset.label_summary()}"
            )
    return boxes
