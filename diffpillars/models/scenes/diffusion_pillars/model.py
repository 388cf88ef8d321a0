"""The whole model: its training losses, and inference from and to scenes."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffpillars.datasets.base import DetectionDataset
from diffpillars.diffusion.denoiser import Denoiser, DenoiserOutput
from diffpillars.diffusion.samplers import Sampler, timesteps
from diffpillars.errors import require_type
from diffpillars.images import ImageLike, Size, as_image, resize
from diffpillars.io.weights import weights_file
from diffpillars.models.base import Model
from diffpillars.models.detection import DetectionMixin
from diffpillars.models.detector import check_max_objects
from diffpillars.models.inference import inference
from diffpillars.models.protocols import refuse_options
from diffpillars.models.scenes.diffusion_pillars.condition import (
    condition_channels,
    draw_condition,
    scene_condition,
)
from diffpillars.models.scenes.diffusion_pillars.config import DiffusionPillarsConfig
from diffpillars.models.scenes.diffusion_pillars.lamps import LampFinder
from diffpillars.models.scenes.diffusion_pillars.layout import Layout
from diffpillars.models.scenes.diffusion_pillars.losses import detection_losses
from diffpillars.models.scenes.diffusion_pillars.pictures.camera_estimation import camera_of
from diffpillars.models.scenes.diffusion_pillars.pictures.crops import without_doubtful_objects
from diffpillars.models.scenes.diffusion_pillars.pictures.refusals import require_trusted
from diffpillars.models.scenes.diffusion_pillars.scene_prior import prior_for
from diffpillars.models.scenes.diffusion_pillars.scenes import (
    BEVMaps,
    SampledScene,
    decode_scenes,
    drawable,
)
from diffpillars.models.scenes.diffusion_pillars.transform import WorkingSize
from diffpillars.models.setup import RunSetup
from diffpillars.nn.bev_encoder import BEVEncoder
from diffpillars.runtime.precision import has_fast_bf16, no_autocast
from diffpillars.structures import (
    Batch,
    Camera,
    Instances,
    Prediction,
    Renderer,
    Sample,
    Scene,
)

PICTURE_STEPS = 4  # sampling steps for the training log's picture
LAYOUT_LIMIT = 8.0  # no residual of a plausible box comes near this
MIN_TRAINING_SLOTS = 32  # for predicted boxes, or as many as the batch has true ones


class DiffusionPillars(DetectionMixin, Renderer, Model[DiffusionPillarsConfig]):
    """Finds an editable scene in an image, and renders scenes from any camera.

    `reconstruct`, `reconstruct_batch` and `render` take three keywords: `steps` (1 to 1,000) and
    `sampler` ("ddim" or "ancestral"), which default to the config's, and `seed`. Without a camera,
    it estimates CLEVR's, which is marked `estimated`.
    """

    schema = DiffusionPillarsConfig
    channels_last = True
    saves_float16 = True
    infers_in_float32 = False
    inference_fields = "layout.max_objects", "detector.steps", "renderer.steps"

    def __init__(self, config: DiffusionPillarsConfig) -> None:
        super().__init__(config)
        self.layout = Layout(config.layout, config.encoder.grid)
        appearance = config.layout.appearance
        self.encoder = BEVEncoder(config.encoder)
        self.detector = Denoiser(
            config.detector, self.layout.channels, config.encoder.channels, LAYOUT_LIMIT, appearance
        )
        self.renderer = Denoiser(config.renderer, 3, condition_channels(config), limit=1.0)
        self.renderer.requires_grad_(config.losses.image > 0)
        lamps = len(config.solids.lamps) if config.solids.bevels else 0
        self.lamp_finder = LampFinder(lamps, config.encoder.grid) if lamps else None

    @classmethod
    def from_pretrained(cls, path: str | Path | None = None) -> Self:
        """The bundled weights, "paper" or those of a file, on the CPU and in evaluation mode."""
        return super().from_pretrained(weights_file(path))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.layout.classes

    @property
    def symmetry(self) -> tuple[int, ...]:
        return self.config.layout.symmetry

    @property
    def input_transform(self) -> WorkingSize:
        return WorkingSize(self.config.image_size[0], self.renders_clevr)

    @property
    def renders_clevr(self) -> bool:
        """Whether these weights are known to render CLEVR closely, as the bundled ones are."""
        return "renders-clevr" in self.weights_tags

    def networks(self) -> list[nn.Module]:
        return [self.encoder.backbone, self.detector.unet, self.renderer.unet]

    def load_imagenet(self) -> None:
        self.config.encoder.backbone.load_imagenet(self.encoder.backbone)

    @property
    def generated_data(self) -> str:
        return "clevr"

    def fit_config(self, setup: RunSetup) -> DiffusionPillarsConfig:
        return super().fit_config(setup).resumed(setup)

    def check_labels(self, images: Sequence[Instances], dataset: DetectionDataset) -> Iterator[str]:
        config = self.config
        boxes = Instances.concatenate(images).boxes
        yield from config.encoder.check_boxes(boxes)
        if config.solids.bevels:
            config.solids.require_visible(boxes)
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
            terms["lamps"] = F.mse_loss(found, config.solids.lamps_or_usual(batch.lamps))
        weights = config.losses.weights(progress)
        return {name: weights[name] * value for name, value in terms.items()}

    def loss_phase(self, progress: float) -> tuple[float, ...]:
        return tuple(self.config.losses.weights(progress).values())

    def _image_loss(self, batch: Batch, estimate: DenoiserOutput) -> Tensor:
        """The renderer's loss on the render targets, with the appearances found in the inputs."""
        config = self.config
        with no_autocast(self.device):
            if config.pillar_boxes == "predicted":
                targets = batch
                slots = max(MIN_TRAINING_SLOTS, batch.instances.count)
                boxes, labels, _ = self.layout.decode(estimate.clean.detach(), slots)
                drawn = boxes
            else:
                targets = batch.render_targets or batch
                boxes, labels, _ = batch.instances
                padding = batch.instances.count - targets.instances.count
                drawn = F.pad(targets.instances.boxes, (0, 0, 0, padding))
            scores, _ = self.layout.pool(self.layout.class_scores(estimate.clean), boxes)
            objects = Instances(drawn, labels, scores.gather(2, labels.clamp(0)[..., None])[..., 0])
            appearance, background = self.layout.pool(estimate.extra, boxes)
        size = Size.of(targets.images)
        condition = draw_condition(
            config, objects, appearance, background, targets.lamps, targets.projections, size
        )
        return self.renderer.denoising_loss(2 * targets.images - 1, condition)[1]

    def camera_for(self, image: Tensor) -> Camera:
        """The image's camera, which weights that render CLEVR estimate, whichever these are."""
        with no_autocast(self.device):
            return camera_of(image, self if self.renders_clevr else _bundled())

    def check_explained(self, image: ImageLike, scene: Scene) -> None:
        """Refuses a wrong scene. Of weights that may render poorly, only an estimated camera."""
        if self.renders_clevr:
            require_trusted(as_image(image), scene.camera, self, scene)
        elif scene.camera.estimated:
            require_trusted(as_image(image), scene.camera, _bundled())

    def inference_options(self, seed: int = 0, **options: Any) -> dict[str, Any]:
        steps = options.pop("steps", None)
        sampler = options.pop("sampler", None)
        refuse_options(self, options)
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

    def predict(
        self, images: Tensor, projections: Tensor, *, min_score: float | None = None, **options: Any
    ) -> Instances:
        """The boxes alone. This waits for the device, to count them."""
        layout = self.sample_layout(images, projections, **options).layout
        with no_autocast(self.device):
            return self.layout.decode(layout, min_score=min_score)

    @torch.no_grad()
    def decode(self, maps: BEVMaps, cameras: Sequence[Camera]) -> list[Prediction]:
        """Each image's scene, with its objects' appearances, its background and its lamps."""
        return decode_scenes(maps, self.layout, cameras, self.fingerprint)

    def visualize(self, sample: Sample, **options: Any) -> Tensor:
        """A figure of every stage, from the image to edited renders."""
        from diffpillars.models.scenes.diffusion_pillars import figure  # slow to import

        return figure.pipeline_figure(self, sample, {"steps": PICTURE_STEPS} | options)

    def _predictions(
        self, images: Tensor, projections: Tensor, cameras: Sequence[Camera], **options: Any
    ) -> list[Prediction]:
        min_score = options.pop("min_score", None)
        maps = self.sample_layout(images, projections, **options)
        found = decode_scenes(maps, self.layout, cameras, self.fingerprint, min_score)
        return [without_doubtful_objects(each) for each in found]

    def adopt(self, scene: Scene) -> Scene:
        """The scene with appearances that these weights can read, or an error that says why not.

        The bundled weights translate the scenes of earlier bundled weights.
        """
        return drawable(super().adopt(scene), self.config, self.fingerprint)

    @torch.no_grad()
    def pillars(self, scene: Scene, camera: Camera | None = None) -> Tensor:
        """The renderer's input ``[C, h, w]``. Its first channels are the class scores."""
        scene = self.adopt(scene)
        camera = scene.camera if camera is None else camera
        require_type("camera", camera, Camera)
        return scene_condition(self.config, scene, camera, self.device)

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
        return prior_for(self, prior)

    def _find_lamps(self, images: Tensor, projections: Tensor) -> Tensor:
        usual = self.config.solids.usual_lamps(self.device).expand(len(images), -1, -1)
        return usual + self.lamp_finder(images, projections) if self.lamp_finder else usual


@cache
def _bundled() -> DiffusionPillars:
    return DiffusionPillars.from_pretrained()
