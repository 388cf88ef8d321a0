"""Repeat factor sampling (Gupta et al., 2019), which draws images of rare classes more often."""

from collections import Counter

import numpy as np

from diffpillars.datasets.base import DetectionDataset


def with_repeats(dataset: DetectionDataset, threshold: float, seed: int) -> list[int]:
    """Each image's index, √(threshold / f) times if its rarest class is in a share f of the images.

    Every image is there at least once. A fraction is rounded at random, once for the whole run.
    """
    images = dataset.annotations()
    if len(images) != len(dataset):  # it lists only some, so every sample must be read
        samples = map(dataset.read, range(len(dataset)))
        images = [each.instances.relabelled(each.classes, dataset.classes) for each in samples]
    classes = [{*rows.labels.tolist()} for rows in images]
    counts = Counter(label for labels in classes for label in labels)
    rarest = np.array([min(map(counts.__getitem__, x), default=len(images)) for x in classes])
    factors = np.sqrt(threshold * len(images) / rarest).clip(min=1)
    repeats = factors + np.random.default_rng([seed, 4]).random(len(images))
    return np.arange(len(images)).repeat(repeats.astype(int)).tolist()
