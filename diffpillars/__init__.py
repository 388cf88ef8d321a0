"""DiffusionPillars: one image, to 3D boxes, to an editable scene that diffusion re-renders."""

from diffpillars import editing
from diffpillars.errors import InputError
from diffpillars.files import load_image, save_animation, save_image
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.metrics.kitti import score_kitti
from diffpillars.models.diffusion_pillars import DiffusionPillars

__all__ = [
    "Camera",
    "DiffusionPillars",
    "InputError",
    "Scene",
    "SceneObject",
    "editing",
    "load_image",
    "save_animation",
    "save_image",
    "score_kitti",
]
