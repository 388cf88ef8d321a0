"""DiffusionPillars: one image, to 3D boxes, to an editable scene that diffusion re-renders."""

from diffpillars import editing
from diffpillars.data.apollo import Apollo
from diffpillars.data.kitti import Kitti
from diffpillars.errors import InputError
from diffpillars.geometry import Camera, Scene, SceneObject
from diffpillars.images import load_image, save_animation, save_image
from diffpillars.metrics.cars import score_a3dp
from diffpillars.metrics.kitti import score_kitti
from diffpillars.models.catalog import load_model
from diffpillars.models.diffusion_pillars import DiffusionPillars
from diffpillars.nn.bca import BCA, GlobalTokens

__all__ = [
    "BCA",
    "Apollo",
    "Camera",
    "DiffusionPillars",
    "GlobalTokens",
    "InputError",
    "Kitti",
    "Scene",
    "SceneObject",
    "editing",
    "load_image",
    "load_model",
    "save_animation",
    "save_image",
    "score_a3dp",
    "score_kitti",
]
