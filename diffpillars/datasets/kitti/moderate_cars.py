"""Counts of the cars at KITTI's moderate difficulty, and of a model's matches with them."""

from diffpillars.datasets.base import DetectionDataset
from diffpillars.datasets.kitti.dataset import Kitti
from diffpillars.datasets.kitti.evaluation import KittiEvaluator
from diffpillars.datasets.kitti.labels import DIFFICULTIES
from diffpillars.errors import InputError
from diffpillars.metrics.evaluator import Evaluator


def count_moderate_cars(dataset: DetectionDataset) -> int:
    """How many cars the benchmark counts at the moderate difficulty, in a `Kitti` data set."""
    if not isinstance(dataset, Kitti):
        raise InputError(f"{dataset.name} is not in KITTI's layout")
    labels = dataset.labels
    return int(((labels.names == "car") & labels.within(DIFFICULTIES["moderate"])).sum())


def moderate_car_matches(evaluator: Evaluator) -> dict[str, int]:
    """A finished `KittiEvaluator`'s matches and false positives of moderate cars, at 3D IoU 0.7."""
    if not isinstance(evaluator, KittiEvaluator):
        raise InputError(f"{type(evaluator).__name__} does not score by KITTI's rules")
    wanted = "strict", "Car", "3d", "moderate"
    for curve in evaluator.scores.curves:
        if (curve.setting, curve.name, curve.metric, curve.difficulty) == wanted:
            return {"found": curve.hits, "false_positives": curve.false_positives}
    return {"found": 0, "false_positives": 0}
