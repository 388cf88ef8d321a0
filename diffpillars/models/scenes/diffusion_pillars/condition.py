"""The renderer's condition: a scene's objects, drawn as pillars or as solids for one camera."""

import torch
from torch import Tensor

from diffpillars.images import Size
from diffpillars.models.scenes.diffusion_pillars.config import DiffusionPillarsConfig
from diffpillars.models.scenes.diffusion_pillars.pillars import GEOMETRY_CHANNELS, draw_pillars
from diffpillars.models.scenes.diffusion_pillars.sizes import SIZE_STEP, working_size
from diffpillars.models.scenes.diffusion_pillars.solids import draw_solids
from diffpillars.runtime.precision import autocast_dtype, no_autocast
from diffpillars.structures import Camera, Instances, Scene
from diffpillars.structures.instances import class_indices


def condition_channels(config: DiffusionPillarsConfig) -> int:
    features = len(config.layout.classes) + config.layout.appearance
    if config.solids.bevels:
        return config.solids.channels(features)
    if config.pillar_geometry:
        return features + GEOMETRY_CHANNELS
    return features


def draw_condition(
    config: DiffusionPillarsConfig,
    objects: Instances,
    appearance: Tensor,
    background: Tensor,
    lamps: Tensor,
    projections: Tensor,
    size: Size,
) -> Tensor:
    """The condition ``[B, C, H, W]`` of a batch. Empty `lamps` stand in their usual places."""
    classes = config.layout.classes
    lamps = config.solids.lamps_or_usual(lamps)
    dtype = autocast_dtype(projections.device)
    with no_autocast(projections.device):
        if config.solids.bevels:
            return draw_solids(
                objects,
                appearance,
                background,
                lamps,
                projections,
                size,
                classes,
                config.solids,
                dtype,
            )
        return draw_pillars(
            objects, appearance, background, projections, size, len(classes), config.pillar_geometry
        )


def scene_condition(
    config: DiffusionPillarsConfig, scene: Scene, camera: Camera, device: torch.device
) -> Tensor:
    """The condition ``[C, H, W]`` of one scene, as near the camera's size as the config allows."""
    least_width = config.image_size[0]
    width = min(max(camera.width, least_width), config.render_zoom * least_width)
    size = working_size(camera.size, round(width / SIZE_STEP) * SIZE_STEP)
    projections = camera.with_size(size).projection()[None].to(device)
    labels = class_indices(scene.labels, config.layout.classes)
    objects = Instances(scene.boxes, labels, scene.scores).map(lambda field: field[None].to(device))
    vectors = [scene.background, *(item.appearance for item in scene.objects)]
    table = torch.tensor([vectors], device=device)
    background = table[:, 0]
    appearance = table[:, 1:]
    lamps = scene.lamp_positions[None].to(device)
    return draw_condition(config, objects, appearance, background, lamps, projections, size)[0]
