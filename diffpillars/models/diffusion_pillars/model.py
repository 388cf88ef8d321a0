"""The whole model: its training losses, and inference from and to scenes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.data.clevr import nominal_camera
from diffpillars.data.samples import (
    SIZE_STEP,
    Batch,
    class_indices,
    resize,
    working_size,
    working_view,
)
from diffpillars.diffusion.denoiser import Denoiser, DiffusionConfig, Estimate
from diffpillars.diffusion.samplers import Sampler
from diffpillars.errors import InputError, require_type
from diffpillars.files import ASSETS, as_image
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.models.diffusion_pillars.layout import Layout, LayoutConfig, Objects
from diffpillars.models.diffusion_pillars.losses import LossConfig, detection_losses
from diffpillars.models.diffusion_pillars.pillars import GEOMETRY_CHANNELS, draw_pillars
from diffpillars.models.weights import load_weights, save_weights
from diffpillars.nn.bev_encoder import BEVEncoder, EncoderConfig

BUNDLED_WEIGHTS = ASSETS / "clevr-tiny.safetensors"
LAYOUT_LIMIT = 8.0  # no residual of a plausible box comes near this


@dataclass(frozen=True)
class ModelConfig:
    image_size: tuple[int, int]
    """Width and height of generated training images. Others are resized to this width."""
    encoder: EncoderConfig
    layout: LayoutConfig
    detector: DiffusionConfig
    renderer: DiffusionConfig
    losses: LossConfig
    pillar_geometry: bool = True
    """Also tell the renderer where each ray hits, and from which side."""
    pillar_boxes: Literal["true", "predicted"] = "true"
    """Which boxes the renderer sees in training. With predicted ones it draws the input view."""

    def __post_init__(self) -> None:
        if any(side % SIZE_STEP or not 32 <= side <= 2048 for side in self.image_size):
            raise InputError(
                f"image_size needs multiples of {SIZE_STEP} from 32 to 2048, got {self.image_size}"
            )
        if self.detector.unet.patch != 1:
            raise InputError(f"the detector's patch must be 1, got {self.detector.unet.patch}")


class DiffusionPillars(nn.Module):
    """Images are sRGB tensors ``[3, H, W]`` in [0, 1]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.fingerprint: str | None = None  # of the weights file that this was loaded from
        self.layout = Layout(config.layout, config.encoder.grid)
        appearance = config.layout.appearance
        pillars = len(self.classes) + appearance + GEOMETRY_CHANNELS * config.pillar_geometry
        self.encoder = BEVEncoder(config.encoder)
        self.detector = Denoiser(
            config.detector, self.layout.channels, config.encoder.channels, LAYOUT_LIMIT, appearance
        )
        self.renderer = Denoiser(config.renderer, 3, pillars, limit=1.0)

    @classmethod
    def from_pretrained(cls, path: str | Path | None = None) -> Self:
        """The bundled weights, or those of a file, on the CPU and in evaluation mode."""
        model, fingerprint = load_weights(Path(path or BUNDLED_WEIGHTS), cls, ModelConfig)
        model.fingerprint = fingerprint
        return model

    def save(self, path: str | Path) -> None:
        save_weights(self, self.config, Path(path))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.layout.classes

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def compile_networks(self) -> None:
        """Has `torch.compile` fuse the biases, sums and casts that lie between our kernels.

        On a GPU it also replays each network's forward and backward as CUDA graphs.
        """
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        for network in (self.encoder.backbone, self.detector.unet, self.renderer.unet):
            network.compile(dynamic=False, mode=mode)

    def losses(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """The weighted terms of equation 10, when this share of the run is done."""
        config, (inputs, targets) = self.config, batch
        true = self.layout.encode(inputs.boxes, inputs.labels)
        features = self.encoder(inputs.images, inputs.projections)
        estimate, layout_loss = self.detector.train_on(true, features)

        with torch.autocast(self.device.type, enabled=False):  # coordinates need float32
            terms = detection_losses(estimate.clean, true, config.layout.heading == "sine")
            boxes, labels = inputs.boxes, inputs.labels
            drawn = F.pad(targets.boxes, (0, 0, 0, boxes.shape[1] - targets.boxes.shape[1]))
            if config.pillar_boxes == "predicted":
                boxes, labels, _ = self.layout.decode(estimate.clean.detach())
                drawn, targets = boxes, inputs
            scores, _ = self.layout.pool(self.layout.class_scores(estimate.clean), boxes)
            objects = Objects(drawn, labels, scores.gather(2, labels.clamp(0)[..., None])[..., 0])
            appearance, background = self.layout.pool(estimate.extra, boxes)
            size = targets.images.shape[2], targets.images.shape[3]
            pillars = self._draw(objects, appearance, background, targets.projections, size)

        _, image_loss = self.renderer.train_on(2 * targets.images - 1, pillars)
        weights = config.losses.weights(progress)
        terms |= {"layout": layout_loss, "image": image_loss}
        return {name: weights[name] * value for name, value in terms.items()}

    @torch.no_grad()
    def sample_layout(
        self,
        images: Sequence[Tensor],
        cameras: Sequence[Camera],
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> Estimate:
        """The bird's-eye maps of images that share one shape: geometry, and appearance."""
        for image, camera in zip(images, cameras, strict=True):
            require_type("camera", camera, Camera)
            if image.shape[1:] != camera.size:
                raise InputError(
                    f"the image is {image.shape[2]} x {image.shape[1]}, but its camera is "
                    f"{camera.width} x {camera.height}"
                )
        size, projections = self._working_view(cameras)
        batch = torch.stack([resize(image, size) for image in images]).to(self.device)
        features = self.encoder(batch, projections)
        return self.detector.sample(features, [seed] * len(images), steps, sampler)

    @torch.no_grad()
    def decode(self, maps: Estimate, cameras: Sequence[Camera]) -> list[Scene]:
        """The scenes in bird's-eye maps, with their objects by falling score."""
        with torch.autocast(self.device.type, enabled=False):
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
            scenes.append(Scene(camera, tuple(background[b].tolist()), items, self.fingerprint))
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

    def check(self, scene: Scene) -> None:
        """Raises unless these weights can render the scene."""
        require_type("scene", scene, Scene)
        if scene.weights and self.fingerprint and scene.weights != self.fingerprint:
            raise InputError(
                f"the scene was made by weights {scene.weights}, and its appearances mean nothing "
                f"to weights {self.fingerprint}: render with the former, or detect again"
            )
        class_indices(scene, self.classes)
        working_size(scene.camera.size, self.config.image_size[0])
        vectors = {f"object {i}'s appearance": o.appearance for i, o in enumerate(scene.objects)}
        for name, vector in (vectors | {"the background": scene.background}).items():
            if len(vector) != self.config.layout.appearance:
                raise InputError(
                    f"{name} must have {self.config.layout.appearance} values, got {len(vector)}"
                )

    @torch.no_grad()
    def pillars(self, scene: Scene, camera: Camera | None = None) -> Tensor:
        """The renderer's condition ``[C, h, w]``. Its first channels are the class scores."""
        self.check(scene)
        camera = scene.camera if camera is None else camera
        require_type("camera", camera, Camera)
        size, projections = self._working_view([camera])
        fields = scene.boxes, class_indices(scene, self.classes), scene.scores
        objects = Objects(*(field[None].to(self.device) for field in fields))
        vectors = [scene.background, *(item.appearance for item in scene.objects)]
        table = torch.tensor([vectors], device=self.device)
        return self._draw(objects, table[:, 1:], table[:, 0], projections, size)[0]

    @torch.no_grad()
    def render(
        self,
        scene: Scene,
        camera: Camera | None = None,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
    ) -> Tensor:
        """The scene from its own camera or another: sampled at the model's width, then resized."""
        image, _ = self.renderer.sample(self.pillars(scene, camera)[None], [seed], steps, sampler)
        return resize(((image[0] + 1) / 2).clamp(0, 1), (camera or scene.camera).size)

    def _working_view(self, cameras: Sequence[Camera]) -> tuple[tuple[int, int], Tensor]:
        size, projections = working_view(cameras, self.config.image_size[0])
        return size, projections.to(self.device)

    def _draw(
        self,
        objects: Objects,
        appearance: Tensor,
        background: Tensor,
        projections: Tensor,
        size: tuple[int, int],
    ) -> Tensor:
        style = len(self.classes), self.config.pillar_geometry
        return draw_pillars(objects, appearance, background, projections, size, *style)
