"""What is asked of a data set beyond its samples: its landmarks, and the options that it takes."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import Subset

from diffpillars.datasets.apollo import Streets
from diffpillars.datasets.base import DetectionDataset, EvaluationOptions
from diffpillars.datasets.catalog import as_dataset
from diffpillars.datasets.clevr import SyntheticClevr
from diffpillars.datasets.landmarks import Landmarks, landmarks_of
from diffpillars.errors import InputError

STREETS = Streets(2)


class Cars(DetectionDataset):
    def __init__(self):
        self.templates = STREETS.templates

    def __len__(self):
        return len(STREETS)

    def __getitem__(self, index):
        return STREETS[index]


class MarkedCars(Cars):
    def landmarks(self):
        return Landmarks(torch.full((79, 66), 3), (0, 1, 2, 3))


@pytest.mark.parametrize("whole", [STREETS, MarkedCars()])
def test_a_data_set_and_its_subsets_have_its_own_landmarks(whole):
    for data in (whole, Subset(whole, [1]), Subset(Subset(whole, [1]), [0])):
        found = landmarks_of(as_dataset(data, "train"))
        assert found.vertices.equal(whole.landmarks().vertices)
        assert found.wheels == whole.landmarks().wheels


def test_other_data_sets_vote_if_they_have_templates():
    voted, wheels = landmarks_of(Cars())
    is_known = voted >= 0
    assert is_known.any() and not wheels
    assert (voted == STREETS.landmarks().vertices)[is_known].float().mean() > 0.9
    with pytest.raises(InputError, match="no template meshes"):
        landmarks_of(SyntheticClevr(1))


@pytest.mark.parametrize("dataset", [Cars(), STREETS, SyntheticClevr(1)])
def test_an_option_that_the_scoring_does_not_take_is_refused(dataset):
    options = EvaluationOptions(range(1), True, 50, (), False, {})
    dataset.check_options(options)
    with pytest.raises(InputError, match="does not take `classes`"):
        STREETS.evaluator(SimpleNamespace(), options._replace(classes=["Car"]))
    with pytest.raises(InputError, match="does not take `all_objects=True`"):
        dataset.evaluator(SimpleNamespace(), options._replace(all_objects=True))
