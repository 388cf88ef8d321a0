"""Repeat factor sampling (Gupta et al., 2019), which draws images of rare classes more often."""

from collections import Counter

import numpy as np

from diffpillars.datasets.base import DetectionDataset

REPEAT_STREAM = 4  # of the run's seed, after the streams in `batches`


def with_repeats(dataset: DetectionDataset, threshold: float, seed: int) -> list[int]:
    """Each image's index, √(threshold / f) times if its rarest class is in a share f of the images.

    Every image is there at least once. A fraction is rounded at random, once for the whole run.
    """
    images = dataset.annotations()
    if len(images) != len(dataset):  # it lists only some, so every sample must be read
        samples = map(dataset.read, range(len(dataset)))
        images = [each.instances.relabelled(each.classes, dataset.classes) for each in samples]
    labels_by_image = [set(instances.labels.tolist()) for instances in images]
    counts = Counter(label for labels in labels_by_image for label in labels)
    rarest_counts = [
        min((counts[label] for label in labels), default=len(images)) for labels in labels_by_image
    ]
    factors = np.sqrt(threshold * len(images) / np.array(rarest_counts)).clip(min=1)
    repeats = factors + np.random.default_rng([seed, REPEAT_STREAM]).random(len(images))
    return np.arange(len(images)).repeat(repeats.astype(int)).tolist()
