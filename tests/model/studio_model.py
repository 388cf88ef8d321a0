"""A model for the studio's tests, which answers at once unless a test makes it slow."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import torch

from diffpillars import Camera, Model, Scene, SceneObject
from diffpillars.errors import UnexplainedImage
from diffpillars.rendering import DEMO_CAMERA

PATIENCE = 60  # seconds
DEMO_OBJECTS = [  # a label, x, y, the size and the yaw of each, as they stand in the demo's image
    ("sphere", -1.65, -1.75, 1.4, 0.0),
    ("cube", 2.6, -1.4, 1.4, 0.06),
    ("sphere", -1.15, 1.03, 1.4, 0.0),
    ("cube", -2.88, 0.68, 1.4, -0.1),
    ("cylinder", 0.26, -1.5, 0.7, 0.0),
    ("cylinder", -2.9, -2.33, 0.7, 0.0),
    ("cube", 2.07, 1.68, 0.7, 0.45),
]
ADDED = "sphere", 0.5, 3.0, 0.7, 0.0


def standing(label, x, y, size, yaw):
    return SceneObject(label, 1.0, (x, y, size / 2, size, size, size, yaw))


class QuickModel(Model):
    """Finds the demo's objects in any picture but a blank one, and is its own scene prior."""

    def __init__(self):
        super().__init__()
        self._is_at_work = threading.Event()
        self._may_finish = threading.Event()
        self._may_finish.set()

    @contextmanager
    def slow(self):
        """No scene is found or drawn until the block ends. Yields a wait for that work to begin."""

        def wait():
            assert self._is_at_work.wait(PATIENCE)

        self._is_at_work.clear()
        self._may_finish.clear()
        try:
            yield wait
        finally:
            self._may_finish.set()

    def reconstruct(self, image, camera=None, force=False):
        self._work()
        if image.min() == image.max() and not force:
            raise UnexplainedImage("It is blank.")
        guess = Camera.load(DEMO_CAMERA).resized(image.shape[2], image.shape[1])
        objects = [standing(*each) for each in DEMO_OBJECTS]
        return Scene(camera or replace(guess, estimated=True), (), objects)

    def render(self, scene, camera):
        return torch.full((3, *camera.size), 0.4)

    def scene_prior(self, prior):
        return self

    def sample_scenes(self, seeds, keep):
        self._work()
        keep = keep or Scene(Camera.load(DEMO_CAMERA), (), ())
        return [keep.add(standing(*ADDED)) for _ in seeds]

    def _work(self):
        self._is_at_work.set()
        self._may_finish.wait()
