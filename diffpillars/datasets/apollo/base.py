"""What ApolloCar3D and the generated streets share: cars with poses and meshes, scored by A3DP."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from diffpillars.datasets.apollo.evaluation import RESULT_FILES, A3dpEvaluator
from diffpillars.datasets.apollo.labels import KEYPOINT_FLIP
from diffpillars.datasets.base import (
    DetectionDataset,
    EvaluationOptions,
    Writer,
    refuse_kitti_rules,
)
from diffpillars.errors import InputError
from diffpillars.structures import Camera, Instances, Predictor, Sample
from diffpillars.structures.meshes import Mesh


class CarDataset(DetectionDataset):
    """Its cars are labelled with poses, template ids and keypoints. Their 3D boxes are zero."""

    classes, is_static = ("car",), True
    result_files = RESULT_FILES
    templates: Mesh

    def check_training(self, model: Predictor) -> Iterator[str]:
        if model.classes:
            self._faces_of(model)
        yield from ()

    def writers(self, model: Predictor) -> Mapping[str, Writer]:
        return self.result_files if model.templates else {}

    def evaluator(self, model: Predictor, options: EvaluationOptions) -> A3dpEvaluator:
        refuse_kitti_rules(self, options)
        faces = self._faces_of(model)
        return A3dpEvaluator(self.templates, faces)

    def _sample(self, image: Tensor, camera: Camera, cars: Instances) -> Sample:
        return Sample(image, camera, cars, self.classes, keypoint_flip=KEYPOINT_FLIP)

    def _faces_of(self, model: Predictor) -> Tensor:
        if model.templates is None:
            raise InputError(
                f"{self.name} labels its cars with poses and meshes, and has no 3D boxes: it needs "
                "a model that predicts meshes, such as BAAM"
            )
        return model.templates.faces
