"""The types that data sets, models and evaluators exchange. The world has z up."""

from diffpillars.structures.batch import Batch, collate
from diffpillars.structures.camera import Camera
from diffpillars.structures.instances import Instances
from diffpillars.structures.prediction import Prediction, Predictor, Renderer
from diffpillars.structures.sample import Sample
from diffpillars.structures.scene import Scene, SceneObject

__all__ = [
    "Batch",
    "Camera",
    "Instances",
    "Prediction",
    "Predictor",
    "Renderer",
    "Sample",
    "Scene",
    "SceneObject",
    "collate",
]
