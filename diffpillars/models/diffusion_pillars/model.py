"""The whole model: its training losses, and inference from and to scenes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.data.clevr import nominal_camera
from diffpillars.data.samples import (
    SIZE_STEP,
    Batch,
    Objects,
    class_indices,
    projections_at,
    resize,
    working_size,
)
from diffpillars.devices import full_precision, product_dtype
from diffpillars.diffusion.denoiser import Denoiser, Estimate
from diffpillars.diffusion.samplers import Sampler
from diffpillars.errors import InputError, require_type
from diffpillars.files import ASSETS
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.images import as_image
from diffpillars.models.base import Model, check_max_objects, inference
from diffpillars.models.diffusion_pillars.config import ModelConfig
from diffpillars.models.diffusion_pillars.lamps import LampFinder
from diffpillars.models.diffusion_pillars.layout import Layout
from diffpillars.models.diffusion_pillars.losses import detection_losses
from diffpillars.models.diffusion_pillars.pillars import GEOMETRY_CHANNELS, draw_pillars
from diffpillars.models.diffusion_pillars.solids import draw_solids
from diffpillars.models.diffusion_pillars.translation import translators
from diffpillars.nn.bev_encoder import BEVEncoder

BUNDLED_WEIGHTS = ASSETS / "clevr-small.safetensors"
LAYOUT_LIMIT = 8.0  # no residual of a plausible box comes near this
MIN_TRAINING_SLOTS = 32  # for predicted boxes, or as many as the batch has true ones


class Maps(NamedTuple):
    """What the model reads from a batch of images."""

    clean: Tensor  # [B, channels, Y, X]: the layout
    extra: Tensor  # [B, appearance, Y, X]
    lamps: Tensor  # [B, L, 3]


class DiffusionPillars(Model[ModelConfig]):
    """Images are sRGB tensors ``[3, H, W]`` in [0, 1]."""

    schema = ModelConfig
    former_caps = (("max_objects", 32),)

    def __init__(self, config: ModelConfig) -> None:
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

    def networks(self) -> list[nn.Module]:
        return [self.encoder.backbone, self.detector.unet, self.renderer.unet]

    def load_imagenet(self) -> None:
        self.config.encoder.backbone.load_imagenet(self.encoder.backbone)

    def check_objects(self, objects: Sequence[SceneObject]) -> str | None:
        warning, solids = self.config.encoder.check_objects(objects), self.config.solids
        if solids.bevels and (hidden := sum(solids.buries(item.box[:3]) for item in objects)):
            raise InputError(
                f"{hidden} boxes lie below z = 0 or behind --model.solids.backdrop, where the "
                "renderer cannot see them: move the backdrop, or use clevr-tiny, which assumes "
                "no ground"
            )
        return warning

    def check_images(self, images: Sequence[Sequence[SceneObject]]) -> list[str | None]:
        limit = check_max_objects(images, self.config.layout.max_objects, "layout.max-objects")
        return [*super().check_images(images), limit, self.layout.check_spacing(images)]

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted terms of equation 10, when this share of the run is done."""
        config, inputs = self.config, batch.inputs
        true = self.layout.encode(inputs.boxes, inputs.labels)
        features, _ = self.encoder(inputs.images, inputs.projections)
        estimate, layout_loss = self.detector.train_on(true, features)

        is_sine = config.layout.heading == "sine"
        terms = detection_losses(estimate.clean, true, is_sine, config.losses.box_beta)
        terms["layout"] = layout_loss
        if config.losses.image > 0:
            terms["image"] = self._image_loss(batch, estimate)
        if self.lamp_finder:
            found = self._find_lamps(inputs.images, inputs.projections)
            terms["lamps"] = F.mse_loss(found, self._or_usual(inputs.lamps))
        weights = config.losses.weights(progress)
        return {name: weights[name] * value for name, value in terms.items()}

    def loss_phase(self, progress: float) -> tuple[float, ...]:
        return tuple(self.config.losses.weights(progress).values())

    def _image_loss(self, batch: Batch, estimate: Estimate) -> Tensor:
        """Draws the targets with the appearances found in the inputs, under their true lamps."""
        config, (inputs, targets) = self.config, batch
        with full_precision(self.device):
            boxes, labels = inputs.boxes, inputs.labels
            drawn = F.pad(targets.boxes, (0, 0, 0, boxes.shape[1] - targets.boxes.shape[1]))
            if config.pillar_boxes == "predicted":
                slots = max(MIN_TRAINING_SLOTS, boxes.shape[1])
                boxes, labels, _ = self.layout.decode(estimate.clean.detach(), slots)
                drawn, targets = boxes, inputs
            scores, _ = self.layout.pool(self.layout.class_scores(estimate.clean), boxes)
            objects = Objects(drawn, labels, scores.gather(2, labels.clamp(0)[..., None])[..., 0])
            appearance, background = self.layout.pool(estimate.extra, boxes)
        size = targets.images.shape[2], targets.images.shape[3]
        lamps = self._or_usual(targets.lamps)
        pillars = self._draw(objects, appearance, background, lamps, targets.projections, size)
        return self.renderer.train_on(2 * targets.images - 1, pillars)[1]

    @inference
    def sample_layout(
        self,
        images: Sequence[Tensor],
        cameras: Sequence[Camera],
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> Maps:
        """The bird's-eye maps of images that share one shape: geometry, and appearance."""
        batch, projections = self.inputs(images, cameras)
        features, _ = self.encoder(batch, projections)
        estimate = self.detector.sample(features, [seed] * len(images), steps, sampler)
        return Maps(*estimate, self._find_lamps(batch, projections))

    @torch.no_grad()
    def decode(self, maps: Maps, cameras: Sequence[Camera]) -> list[Scene]:
        """The scenes in bird's-eye maps, with their objects by falling score."""
        with full_precision(self.device):
            objects = self.layout.decode(maps.clean)
            appearance, background = self.layout.pool(maps.extra, objects.boxes)
        scenes = []
        for b, camera in enumerate(cameras):
            rows = zip(*(t[b].tolist() for t in (*objects, appearance)), strict=True)
            items = tuple(
                SceneObject(self.classes[label], score, box, looks)
                for box, label, score, looks in rows
                if label >= 0
            )
            floor, lamps = background[b].tolist(), maps.lamps[b].tolist()
            scenes.append(Scene(camera, tuple(floor), items, self.fingerprint, tuple(lamps)))
        return scenes

    def reconstruct(
        self,
        image: Tensor | Image.Image | str | Path,
        camera: Camera | None = None,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> Scene:
        """Finds an image's objects. Without a camera it assumes CLEVR's, marked `nominal`."""
        image = as_image(image)
        cameras = [nominal_camera(image.shape[2], image.shape[1]) if camera is None else camera]
        maps = self.sample_layout([image], cameras, steps=steps, sampler=sampler, seed=seed)
        return self.decode(maps, cameras)[0]

    def adopt(self, scene: Scene) -> Scene:
        """The scene with appearances that these weights can read, or an error that says why not.

        The bundled weights translate the scenes of earlier bundled weights.
        """
        require_type("scene", scene, Scene)
        scene = scene.spelled_as(self.classes)
        translator, length = None, self.config.layout.appearance
        if scene.weights and self.fingerprint and scene.weights != self.fingerprint:
            if not (translator := translators().get((scene.weights, self.fingerprint))):
                raise InputError(
                    f"the scene was made by weights {scene.weights}, and its appearances mean "
                    f"nothing to weights {self.fingerprint}: render with the former, "
                    "or detect again"
                )
            length = translator.old
        class_indices(scene, self.classes)
        self._or_usual(scene.lamp_positions[None])
        self.input_size(scene.camera.size)
        vectors = {f"object {i}'s appearance": o.appearance for i, o in enumerate(scene.objects)}
        for name, vector in (vectors | {"the background": scene.background}).items():
            if len(vector) != length:
                raise InputError(f"{name} must have {length} values, got {len(vector)}")
        return translator(scene, self.fingerprint) if translator else scene

    @torch.no_grad()
    def pillars(self, scene: Scene, camera: Camera | None = None) -> Tensor:
        """The renderer's condition ``[C, h, w]``. Its first channels are the class scores."""
        scene = self.adopt(scene)
        camera = scene.camera if camera is None else camera
        require_type("camera", camera, Camera)
        least = self.config.image_size[0]
        width = min(max(camera.width, least), self.config.render_zoom * least)
        size = working_size(camera.size, round(width / SIZE_STEP) * SIZE_STEP)
        projections = projections_at([camera], size).to(self.device)
        fields = scene.boxes, class_indices(scene, self.classes), scene.scores
        objects = Objects(*(field[None].to(self.device) for field in fields))
        vectors = [scene.background, *(item.appearance for item in scene.objects)]
        table = torch.tensor([vectors], device=self.device)
        lamps = self._or_usual(scene.lamp_positions[None].to(self.device))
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
        image, _ = self.renderer.sample(self.pillars(scene, camera)[None], [seed], steps, sampler)
        return resize(((image[0] + 1) / 2).clamp(0, 1), (camera or scene.camera).size)

    def _find_lamps(self, images: Tensor, projections: Tensor) -> Tensor:
        usual = self.config.solids.usual_lamps(self.device).expand(len(images), -1, -1)
        return usual + self.lamp_finder(images, projections) if self.lamp_finder else usual

    def _or_usual(self, lamps: Tensor) -> Tensor:
        """``[B, L, 3]``. Where a scene does not say, its lamps stand in their usual places."""
        usual = self.config.solids.usual_lamps(self.device)
        if not (lamps.shape[1] and len(usual)):
            return usual.expand(len(lamps), -1, -1)
        if lamps.shape[1] != len(usual):
            raise InputError(f"the model knows {len(usual)} lamps, got {lamps.shape[1]}")
        return lamps

    def _draw(
        self,
        objects: Objects,
        appearance: Tensor,
        background: Tensor,
        lamps: Tensor,
        projections: Tensor,
        size: tuple[int, int],
    ) -> Tensor:
        config, looks, view = self.config, (objects, appearance, background), (projections, size)
        dtype = product_dtype(self.device)
        with full_precision(self.device):
            if config.solids.bevels:
                return draw_solids(*looks, lamps, *view, self.classes, config.solids, dtype)
            return draw_pillars(*looks, *view, len(self.classes), config.pillar_geometry)
