"""The model's work, which takes turns on one thread."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any

from torch import Tensor

from diffpillars.errors import InputError
from diffpillars.rendering import prior_of
from diffpillars.structures import Camera, Scene

FILL_TRIES = 32  # the prior may find a scene complete, so several are drawn at once


class Worker:
    """Runs a `Renderer` for any thread. One thread keeps PyTorch's pools and caches warm."""

    def __init__(self, model: Any, sampling: Mapping[str, Any]) -> None:
        self._model, self._sampling = model, sampling
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._seeds = count(sampling.get("seed", 0))

    def reconstruct(self, pixels: Tensor, camera: Camera | None, force: bool) -> Scene:
        options = {**self._sampling, "force": force}
        return self._thread.submit(self._model.reconstruct, pixels, camera, **options).result()

    def adopt(self, scene: Scene) -> Scene:
        return self._thread.submit(self._model.adopt, scene).result()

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
        raise InputError(f"the prior finds this scene of {len(scene.objects)} objects full")

    def _sample(self, keep: Scene | None, tries: int) -> list[tuple[int, Scene]]:
        prior, seeds = prior_of(self._model), [*islice(self._seeds, tries)]
        return [*zip(seeds, prior.sample_scenes(seeds, keep), strict=True)]

    def close(self) -> None:
        self._thread.shutdown()
