"""The whole model: its training losses, and inference from and to scenes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.clevr.records import FOCAL_PER_WIDTH
from diffpillars.devices import autocast_dtype, has_fast_bf16, no_autocast
from diffpillars.diffusion.denoiser import Denoiser, DenoiserOutput
from diffpillars.diffusion.samplers import Sampler, timesteps
from diffpillars.errors import InputError, require_type
from diffpillars.images import ImageLike, as_image, resize
from diffpillars.models.base import Model, inference
from diffpillars.models.catalog import load_model
from diffpillars.models.detector import check_max_objects
from diffpillars.models.diffusion_pillars.camera_estimation import estimate_camera
from diffpillars.models.diffusion_pillars.config import (
    MAX_ASPECT,
    SIZE_STEP,
    DiffusionPillarsConfig,
    working_size,
)
from diffpillars.models.diffusion_pillars.crops import are_sure, is_estimated_crop
from diffpillars.models.diffusion_pillars.lamps import LampFinder
from diffpillars.models.diffusion_pillars.layout import Layout
from diffpillars.models.diffusion_pillars.losses import detection_losses
from diffpillars.models.diffusion_pillars.pillars import GEOMETRY_CHANNELS, draw_pillars
from diffpillars.models.diffusion_pillars.plain_picture import PlainPicture
from diffpillars.models.diffusion_pillars.refusals import require_trusted
from diffpillars.models.diffusion_pillars.scene_migration import translators
from diffpillars.models.diffusion_pillars.solids import draw_solids
from diffpillars.models.weights import BUNDLED_FINGERPRINT, BUNDLED_PRIOR, BUNDLED_WEIGHTS
from diffpillars.nn.bev_encoder import BEVEncoder
from diffpillars.structures import Batch, Camera, Instances, Prediction, Sample, Scene, SceneObject
from diffpillars.structures.instances import class_indices

MAX_SIDE = 4  # of an input that is scaled to CLEVR's focal length, in widths of `image_size`
PICTURE_STEPS = 4  # sampling steps for the training log's picture
LAYOUT_LIMIT = 8.0  # no residual of a plausible box comes near this
MIN_TRAINING_SLOTS = 32  # for predicted boxes, or as many as the batch has true ones


class BEVMaps(NamedTuple):
    """What the model infers from a batch of images."""

    layout: Tensor  # [B, channels, Y, X]
    appearance: Tensor  # [B, appearance, Y, X]
    lamps: Tensor  # [B, L, 3]


class SampledScene(NamedTuple):
    """A new scene, and its render from its own camera."""

    scene: Scene
    image: Tensor  # [3, H, W]


class DiffusionPillars(Model[DiffusionPillarsConfig]):
    """Finds an editable scene in an image, and renders scenes from any camera.

    `reconstruct`, `reconstruct_batch` and `render` take three keywords: `steps` (1 to 1,000) and
    `sampler` ("ddim" or "ancestral"), which default to the config's, and `seed`. Without a camera,
    it estimates CLEVR's, which is marked `estimated`.
    """

    schema = DiffusionPillarsConfig
    channels_last = saves_float16 = True
    infers_in_float32 = False
    inference_fields = "layout.max_objects", "renderer.steps"
    version_1_caps = (("max_objects", 32),)

    def __init__(self, config: DiffusionPillarsConfig) -> None:
        super().__init__(config)
        self.layout = Layout(config.layout, config.encoder.grid)
        appearance = config.layout.appearance
        features = len(self.classes) + appearance
        pillars = features + GEOMETRY_CHANNELS * config.pillar_geometry
        if config.solids.bevels:
            pillars = config.solids.channels(features)
        self.encoder = BEVEncoder(config.encoder)
        self.detector = Denoiser(
            config.detector, self.layout.channels, config.encoder.channels, LAYOUT_LIMIT, appearance
        )
        self.renderer = Denoiser(config.renderer, 3, pillars, limit=1.0)
        self.renderer.requires_grad_(config.losses.image > 0)
        lamps = len(config.solids.lamps) if config.solids.bevels else 0
        self.lamp_finder = LampFinder(lamps, config.encoder.grid) if lamps else None

    @classmethod
    def from_pretrained(cls, path: str | Path | None = None) -> Self:
        """The bundled weights, or those of a file, on the CPU and in evaluation mode."""
        return super().from_pretrained(path or BUNDLED_WEIGHTS)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.layout.classes

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return working_size(size, self.config.image_size[0])

    def size_for(self, camera: Camera) -> tuple[int, int]:
        """Where CLEVR is known to be meant, objects get the size that they had in training."""
        usual = self.input_size(camera.size)  # which also refuses a picture that is too long
        if not self._expects_clevr(camera):
            return usual
        steps = self.config.image_size[0] / SIZE_STEP  # in a whole frame's width
        height, width = (
            SIZE_STEP * round(min(FOCAL_PER_WIDTH * side / focal, MAX_SIDE) * steps)
            for side, focal in zip(camera.size, camera.focal[::-1], strict=True)
        )
        least = SIZE_STEP * math.ceil(max(height, width, 1) / MAX_ASPECT / SIZE_STEP)
        return max(height, least), max(width, least)

    def networks(self) -> list[nn.Module]:
        return [self.encoder.backbone, self.detector.unet, self.renderer.unet]

    def load_imagenet(self) -> None:
        self.config.encoder.backbone.load_imagenet(self.encoder.backbone)

    @property
    def generated_data(self) -> str:
        return "clevr"

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        config, boxes = self.config, Instances.concatenate(images).boxes
        yield from config.encoder.check_boxes(boxes)
        if config.solids.bevels and (
            hidden := sum(map(config.solids.hides, boxes[:, :3].tolist()))
        ):
            raise InputError(
                f"{hidden} boxes lie below z = 0 or behind --model.solids.backdrop, where the "
                "renderer cannot see them: move the backdrop, or use clevr-tiny, which assumes "
                "no ground"
            )
        yield from check_max_objects(images, config.layout.max_objects, "layout.max-objects")
        yield from self.layout.check_spacing(images)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted terms of equation 10, when this share of the run is done."""
        config = self.config
        true = self.layout.encode(batch.instances.boxes, batch.instances.labels)
        features, _ = self.encoder(batch.images, batch.projections)
        estimate, layout_loss = self.detector.denoising_loss(true, features)

        is_sine = config.layout.heading == "sine"
        terms = detection_losses(estimate.clean, true, is_sine, config.losses.box_beta)
        terms["layout"] = layout_loss
        if config.losses.image > 0:
            terms["image"] = self._image_loss(batch, estimate)
        if self.lamp_finder:
            found = self._find_lamps(batch.images, batch.projections)
            terms["lamps"] = F.mse_loss(found, self._lamps_or_usual(batch.lamps))
        weights = config.losses.weights(progress)
        return {name: weights[name] * value for name, value in terms.items()}

    def loss_phase(self, progress: float) -> tuple[float, ...]:
        return tuple(self.config.losses.weights(progress).values())

    def _image_loss(self, batch: Batch, estimate: DenoiserOutput) -> Tensor:
        """The renderer's loss on the render targets, with the appearances found in the inputs."""
        config, targets = self.config, batch.render_targets or batch
        with no_autocast(self.device):
            boxes, labels, _ = batch.instances
            drawn = F.pad(
                targets.instances.boxes, (0, 0, 0, labels.shape[1] - targets.instances.count)
            )
            if config.pillar_boxes == "predicted":
                slots = max(MIN_TRAINING_SLOTS, boxes.shape[1])
                boxes, labels, _ = self.layout.decode(estimate.clean.detach(), slots)
                drawn, targets = boxes, batch
            scores, _ = self.layout.pool(self.layout.class_scores(estimate.clean), boxes)
            objects = Instances(drawn, labels, scores.gather(2, labels.clamp(0)[..., None])[..., 0])
            appearance, background = self.layout.pool(estimate.extra, boxes)
        size = targets.images.shape[2], targets.images.shape[3]
        lamps = self._lamps_or_usual(targets.lamps)
        pillars = self._draw(objects, appearance, background, lamps, targets.projections, size)
        return self.renderer.denoising_loss(2 * targets.images - 1, pillars)[1]

    def camera_for(self, image: Tensor) -> Camera:
        """The bundled weights estimate it, whichever weights this model has."""
        size = image.shape[1], image.shape[2]
        self.input_size(size)  # which refuses a picture that is too long
        picture = PlainPicture.of(image)
        with no_autocast(self.device):
            estimate = estimate_camera(picture, self._judge())
        return picture.original_camera(estimate.camera, size)

    def check_explained(self, image: ImageLike, scene: Scene) -> None:
        """Other weights may render poorly, so of those only an estimated camera is checked."""
        if not self._expects_clevr(scene.camera):
            return
        picture = PlainPicture.of(as_image(image))
        camera = picture.own_camera(scene.camera)
        judge = self._judge()
        if judge is not self or is_estimated_crop(camera):  # whose scene lacks some cut objects
            scene = judge.scene_in(picture.image, camera)
        require_trusted(picture, replace(scene, camera=camera), judge)

    def scene_in(self, image: Tensor, camera: Camera) -> Scene:
        """All that the detector finds in the image as it is, with its margins and its tones."""
        inputs = self._stacked([resize(image, self.size_for(camera))], [camera])
        return self.decode(self.sample_layout(*inputs), [camera])[0].scene

    def _expects_clevr(self, camera: Camera) -> bool:
        """Other weights that are given a camera may have learned any kind of picture."""
        return camera.estimated or self.fingerprint == BUNDLED_FINGERPRINT

    def _judge(self) -> "DiffusionPillars":
        """The bundled weights, which are known to render CLEVR closely."""
        return self if self.fingerprint == BUNDLED_FINGERPRINT else _bundled()

    def _prepared(self, image: Tensor, camera: Camera) -> tuple[Tensor, Camera]:
        if not self._expects_clevr(camera):
            return image, camera
        picture = PlainPicture.of(image)
        return picture.image, picture.own_camera(camera)

    def inference_options(self, seed: int = 0, **options: Any) -> dict[str, Any]:
        steps, sampler = options.pop("steps", None), options.pop("sampler", None)
        super().inference_options(**options)
        if steps is not None:
            timesteps(steps)  # so that a bad count is not blamed on the first input file
        return {"steps": steps, "sampler": sampler, "seed": seed}

    @inference
    def sample_layout(
        self,
        images: Tensor,
        projections: Tensor,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> BEVMaps:
        """Runs the layout diffusion on a batch, as `inputs` gives it."""
        features, _ = self.encoder(images, projections)
        estimate = self.detector.sample(features, [seed] * len(images), steps, sampler)
        return BEVMaps(*estimate, self._find_lamps(images, projections))

    def predict(self, images: Tensor, projections: Tensor, **options: Any) -> Instances:
        """The boxes alone. This waits for the device, to count them."""
        layout = self.sample_layout(images, projections, **options).layout
        with no_autocast(self.device):
            return self.layout.decode(layout)

    @torch.no_grad()
    def decode(self, maps: BEVMaps, cameras: Sequence[Camera]) -> list[Prediction]:
        """Each image's scene, with its objects' appearances, its background and its lamps."""
        with no_autocast(self.device):
            found = self.layout.decode(maps.layout)
            appearance, background = self.layout.pool(maps.appearance, found.boxes)
        found, appearance, predictions = found.map(Tensor.cpu), appearance.cpu(), []
        for b, (floor, lamps) in enumerate(
            zip(background.tolist(), maps.lamps.tolist(), strict=True)
        ):
            rows = found.select(b, kept := found.labels[b] >= 0)
            columns = (field.tolist() for field in (*rows, appearance[b, kept]))
            items = tuple(
                SceneObject(self.classes[label], score, box, vector)
                for box, label, score, vector in zip(*columns, strict=True)
            )
            scene = Scene(cameras[b], floor, items, self.fingerprint, lamps)
            predictions.append(Prediction(scene, rows))
        return predictions

    def visualize(self, sample: Sample, **options: Any) -> Tensor:
        """A figure of every stage, from the image to edited renders."""
        from diffpillars.models.diffusion_pillars.figure import pipeline_figure  # slow to import

        return pipeline_figure(self, sample, {"steps": PICTURE_STEPS} | options)

    def _predictions(
        self, images: Sequence[Tensor], cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        maps = self.sample_layout(*self._stacked(images, cameras), **options)
        return [
            found.select(are_sure(found.scene)) if is_estimated_crop(found.scene.camera) else found
            for found in self.decode(maps, cameras)
        ]

    def adopt(self, scene: Scene) -> Scene:
        """The scene with appearances that these weights can read, or an error that says why not.

        The bundled weights translate the scenes of earlier bundled weights.
        """
        scene = super().adopt(scene)
        translator, length = None, self.config.layout.appearance
        if scene.weights and self.fingerprint and scene.weights != self.fingerprint:
            if not (translator := translators().get((scene.weights, self.fingerprint))):
                raise InputError(
                    f"the scene was made by weights {scene.weights}, and its appearances mean "
                    f"nothing to weights {self.fingerprint}: render with the former, "
                    "or detect again"
                )
            length = translator.old
        class_indices(scene.labels, self.classes)
        self._lamps_or_usual(scene.lamp_positions[None])
        self.input_size(scene.camera.size)
        vectors = {f"object {i}'s appearance": o.appearance for i, o in enumerate(scene.objects)}
        for name, vector in (vectors | {"the background": scene.background}).items():
            if len(vector) != length:
                raise InputError(f"{name} must have {length} values, got {len(vector)}")
        return translator(scene, self.fingerprint) if translator else scene

    @torch.no_grad()
    def pillars(self, scene: Scene, camera: Camera | None = None) -> Tensor:
        """The renderer's input ``[C, h, w]``. Its first channels are the class scores."""
        scene = self.adopt(scene)
        camera = scene.camera if camera is None else camera
        require_type("camera", camera, Camera)
        least = self.config.image_size[0]
        width = min(max(camera.width, least), self.config.render_zoom * least)
        size = working_size(camera.size, round(width / SIZE_STEP) * SIZE_STEP)
        projections = camera.resized(*size[::-1]).projection()[None].to(self.device)
        fields = scene.boxes, class_indices(scene.labels, self.classes), scene.scores
        objects = Instances(*(field[None].to(self.device) for field in fields))
        vectors = [scene.background, *(item.appearance for item in scene.objects)]
        table = torch.tensor([vectors], device=self.device)
        lamps = self._lamps_or_usual(scene.lamp_positions[None].to(self.device))
        return self._draw(objects, table[:, 1:], table[:, 0], lamps, projections, size)[0]

    @inference
    def render(
        self,
        scene: Scene,
        camera: Camera | None = None,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> Tensor:
        """The scene from its own camera or another, at that camera's size."""
        is_auto = self.infers_in_bf16 is None and has_fast_bf16(self.device)
        with torch.autocast(self.device.type, torch.bfloat16) if is_auto else nullcontext():
            condition = self.pillars(scene, camera)[None]
            image, _ = self.renderer.sample(condition, [seed], steps, sampler)
        return resize(((image[0] + 1) / 2).clamp(0, 1), (camera or scene.camera).size)

    def sample(
        self, seed: int = 0, keep: Scene | None = None, *, prior: Any = None, **options: Any
    ) -> SampledScene:
        """Draws a new scene from the scene prior, and renders it.

        Args:
            seed: Decides the scene and its render.
            keep: A scene whose objects, camera, background and lamps stay. The rest is filled in.
            prior: A prior, or its weights file. By default, the bundled one.
            options: The prior's `count` of objects, sampling `steps` and `sampler`.
        """
        keep = None if keep is None else self.adopt(keep)
        (scene,) = self.scene_prior(prior).sample_scenes([seed], keep, **options)
        return SampledScene(scene, self.render(scene, seed=seed))

    def scene_prior(self, prior: Any = None) -> Any:
        """The bundled prior, this one, or that of a file, if these weights suit it."""
        if not isinstance(prior, Model):
            prior = _bundled_prior(self.device) if prior is None else load_model(prior, self.device)
        if not hasattr(prior, "sample_scenes"):
            raise InputError(f"the prior is a {type(prior).__name__}, which draws no scenes")
        if prior.config.weights != self.fingerprint:
            raise InputError(
                f"the prior draws appearances for weights {prior.config.weights}, which mean "
                "nothing to these weights: sample with the bundled ones"
            )
        return prior

    def _find_lamps(self, images: Tensor, projections: Tensor) -> Tensor:
        usual = self.config.solids.usual_lamps(self.device).expand(len(images), -1, -1)
        return usual + self.lamp_finder(images, projections) if self.lamp_finder else usual

    def _lamps_or_usual(self, lamps: Tensor) -> Tensor:
        """The lamps' positions ``[B, L, 3]``, or their usual places if none are given."""
        usual = self.config.solids.usual_lamps(self.device)
        if not (lamps.shape[1] and len(usual)):
            return usual.expand(len(lamps), -1, -1)
        if lamps.shape[1] != len(usual):
            raise InputError(f"the model knows {len(usual)} lamps, got {lamps.shape[1]}")
        return lamps

    def _draw(
        self,
        objects: Instances,
        appearance: Tensor,
        background: Tensor,
        lamps: Tensor,
        projections: Tensor,
        size: tuple[int, int],
    ) -> Tensor:
        config, features, view = self.config, (objects, appearance, background), (projections, size)
        dtype = autocast_dtype(self.device)
        with no_autocast(self.device):
            if config.solids.bevels:
                return draw_solids(*features, lamps, *view, self.classes, config.solids, dtype)
            return draw_pillars(*features, *view, len(self.classes), config.pillar_geometry)


@cache
def _bundled_prior(device: torch.device) -> Model[Any]:
    return load_model(BUNDLED_PRIOR, device)


@cache
def _bundled() -> DiffusionPillars:
    return DiffusionPillars.from_pretrained()
