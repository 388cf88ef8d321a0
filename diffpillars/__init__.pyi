from . import editing, experiments, models, transforms
from .api.demo import run_demo
from .api.detection import detect
from .api.evaluation import evaluate
from .api.exporting import export_onnx
from .api.importing import import_checkpoint
from .api.rendering import render_files
from .api.sampling import sample_files
from .api.training import train
from .datasets.apollo import Apollo, Streets, generate_streets, score_a3dp
from .datasets.base import DetectionDataset
from .datasets.catalog import open_dataset
from .datasets.clevr import Clevr, SyntheticClevr, generate_clevr
from .datasets.derived import DerivedData
from .datasets.kitti import Kitti, score_kitti
from .datasets.pascal3d import Pascal3D
from .errors import InputError, TrainingStopped, UnexplainedImage
from .images import load_image, save_animation, save_image
from .metrics.evaluator import Evaluator
from .metrics.occupancy import RayIoU
from .models.base import Model, Objective, load_matching
from .models.catalog import build_model, load_model, preset
from .models.detection import DetectionMixin
from .models.detector import Detector, DetectorConfig
from .models.recipe import Recipe, TrainConfig
from .models.scenes.diffusion_pillars import DiffusionPillars
from .models.scenes.prior import ScenePrior
from .models.setup import RunSetup
from .nn.bca import BCA, GlobalTokens
from .structures import (
    Batch,
    Camera,
    Instances,
    Prediction,
    Renderer,
    Sample,
    Scene,
    SceneObject,
    Size,
)
from .training.callbacks import TrainingStep
from .transforms import Stretch, Transform
from .viz.notebook import show

__version__: str
__all__ = [
    "BCA",
    "Apollo",
    "Batch",
    "Camera",
    "Clevr",
    "DerivedData",
    "DetectionDataset",
    "DetectionMixin",
    "Detector",
    "DetectorConfig",
    "DiffusionPillars",
    "Evaluator",
    "GlobalTokens",
    "InputError",
    "Instances",
    "Kitti",
    "Model",
    "Objective",
    "Pascal3D",
    "Prediction",
    "RayIoU",
    "Recipe",
    "Renderer",
    "RunSetup",
    "Sample",
    "Scene",
    "SceneObject",
    "ScenePrior",
    "Size",
    "Streets",
    "Stretch",
    "SyntheticClevr",
    "TrainConfig",
    "TrainingStep",
    "TrainingStopped",
    "Transform",
    "UnexplainedImage",
    "build_model",
    "detect",
    "editing",
    "evaluate",
    "experiments",
    "export_onnx",
    "generate_clevr",
    "generate_streets",
    "import_checkpoint",
    "load_image",
    "load_matching",
    "load_model",
    "models",
    "open_dataset",
    "preset",
    "render_files",
    "run_demo",
    "sample_files",
    "save_animation",
    "save_image",
    "score_a3dp",
    "score_kitti",
    "show",
    "train",
    "transforms",
]  # fmt: skip
