"""The base class of the data sets whose cars have poses and meshes, and are scored by A3DP."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from diffpillars.datasets.apollo.evaluation import RESULT_FILES, A3dpEvaluator
from diffpillars.datasets.apollo.labels import KEYPOINT_FLIP, WHEELS
from diffpillars.datasets.base import DetectionDataset, EvaluationOptions, Writer
from diffpillars.datasets.landmarks import Landmarks, voted_landmarks
from diffpillars.errors import InputError
from diffpillars.structures import Camera, Instances, MeshPredictor, Predictor, Sample
from diffpillars.structures.meshes import Mesh

IMAGE_SUFFIXES = ".jpg", ".jpeg", ".png"


def image_paths(folder: Path, frames: Sequence[str], images: Mapping[str, Path]) -> list[Path]:
    """Each frame's file among the folder's `images`, which must lack none."""
    if missing := [frame for frame in frames if frame not in images]:
        raise InputError(
            f"{folder} has no image for {len(missing)} of the {len(frames)} frames, such as "
            f"{missing[0]}"
        )
    return [images[frame] for frame in frames]


class CarDataset(DetectionDataset):
    """A data set of cars with poses, template ids and keypoints. Their 3D boxes are zero."""

    classes = ("car",)
    is_static = True
    result_files = RESULT_FILES
    templates: Mesh
    keypoint_flip: tuple[int, ...] = KEYPOINT_FLIP

    def landmarks(self) -> Landmarks:
        return voted_landmarks(self)._replace(wheels=WHEELS)

    def check_training(self, model: Predictor) -> Iterator[str]:
        if model.classes:
            self._faces_of(model)  # which refuses a model without meshes
        yield from ()

    def writers(self, model: Predictor) -> Mapping[str, Writer]:
        return self.result_files if isinstance(model, MeshPredictor) else {}

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> A3dpEvaluator:
        self.check_options(options)
        faces = self._faces_of(model)
        return A3dpEvaluator(self.templates, faces)

    def _sample(self, image: Tensor, camera: Camera, cars: Instances) -> Sample:
        return Sample(image, camera, cars, self.classes, keypoint_flip=self.keypoint_flip)

    def _faces_of(self, model: Predictor) -> Tensor:
        if not isinstance(model, MeshPredictor):
            raise InputError(
                f"{self.name} labels its cars with poses and meshes, and has no 3D boxes: it needs "
                "a model that predicts meshes, such as BAAM or GSNet"
            )
        return model.templates.faces
