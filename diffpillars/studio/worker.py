"""The model's work, which takes turns on one thread."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any

from torch import Tensor

from diffpillars.api.sampling import prior_of
from diffpillars.errors import InputError, UnexplainedImage
from diffpillars.structures import Camera, Scene

FILL_TRIES = 32  # the prior may find a scene complete, so several are drawn at once

# The library's own messages speak of weights and priors, which the page never introduces.
NO_ROOM = "there is no room for another object: delete some, and try again"
NO_PRIOR = "New scene and Fill in work only with the default model"
OTHER_MODEL = (
    "another model made this scene, and only that one can draw it: open the scene's image again, "
    "or start the studio with that model as --weights"
)


class Worker:
    """Runs a `Renderer` for any thread. One thread keeps PyTorch's pools and caches warm."""

    def __init__(self, model: Any, sampling: Mapping[str, Any]) -> None:
        self._model = model
        self._sampling = sampling
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._seeds = count(sampling.get("seed", 0))

    def reconstruct(self, pixels: Tensor, camera: Camera | None, force: bool) -> tuple[Scene, bool]:
        """The scene in an image, and whether only `force` let it pass."""
        try:
            return self._reconstruct(pixels, camera, force=False), False
        except UnexplainedImage:
            if not force:
                raise
        return self._reconstruct(pixels, camera, force=True), True

    def adopt(self, scene: Scene) -> Scene:
        try:
            return self._thread.submit(self._model.adopt, scene).result()
        except InputError as error:
            if scene.weights and scene.weights in str(error):
                raise InputError(OTHER_MODEL) from error
            raise

    def render(self, scene: Scene, camera: Camera) -> Tensor:
        job = self._thread.submit(self._model.render, scene, camera, **self._sampling)
        return job.result().cpu()

    def sample(self) -> tuple[int, Scene]:
        """The next seed, and the prior's scene for it."""
        return self._thread.submit(self._sample, None, 1).result()[0]

    def fill(self, scene: Scene) -> Scene:
        """The scene with the objects that the prior adds to it, which are at least one."""
        for _, filled in self._thread.submit(self._sample, scene, FILL_TRIES).result():
            if len(filled.objects) > len(scene.objects):
                return filled
        raise InputError(NO_ROOM)

    def _reconstruct(self, pixels: Tensor, camera: Camera | None, force: bool) -> Scene:
        options = {**self._sampling, "force": force}
        return self._thread.submit(self._model.reconstruct, pixels, camera, **options).result()

    def _sample(self, keep: Scene | None, tries: int) -> list[tuple[int, Scene]]:
        try:
            prior = prior_of(self._model)
        except InputError as error:
            raise InputError(NO_PRIOR) from error
        seeds = [*islice(self._seeds, tries)]
        try:
            return [*zip(seeds, prior.sample_scenes(seeds, keep), strict=True)]
        except InputError as error:  # it was given too many objects, or could not keep them apart
            raise InputError(NO_ROOM if keep else "no scene came of it: try again") from error

    def close(self) -> None:
        self._thread.shutdown()
