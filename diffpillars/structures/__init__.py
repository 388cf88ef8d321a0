"""The types that data sets, models and evaluators exchange. The world has z up."""

from diffpillars.images import Size
from diffpillars.structures.batch import Batch, collate
from diffpillars.structures.camera import Camera
from diffpillars.structures.instances import Instances
from diffpillars.structures.prediction import Prediction
from diffpillars.structures.roles import MeshPredictor, Predictor, Renderer
from diffpillars.structures.sample import Sample
from diffpillars.structures.scene import Scene, SceneObject

__all__ = [
    "Batch",
    "Camera",
    "Instances",
    "MeshPredictor",
    "Prediction",
    "Predictor",
    "Renderer",
    "Sample",
    "Scene",
    "SceneObject",
    "Size",
    "collate",
]
