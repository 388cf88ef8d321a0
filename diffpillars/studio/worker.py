"""The model's work, which takes turns on one thread."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from diffpillars.structures import Camera, Scene


class Worker:
    """Runs a `Renderer` for any thread. One thread keeps PyTorch's pools and caches warm."""

    def __init__(self, model: Any, sampling: Mapping[str, Any]) -> None:
        self._model, self._sampling = model, sampling
        self._thread = ThreadPoolExecutor(max_workers=1)

    def reconstruct(self, pixels: Tensor, camera: Camera | None, force: bool) -> Scene:
        options = {**self._sampling, "force": force}
        return self._thread.submit(self._model.reconstruct, pixels, camera, **options).result()

    def adopt(self, scene: Scene) -> Scene:
        return self._thread.submit(self._model.adopt, scene).result()

    def render(self, scene: Scene, camera: Camera) -> Tensor:
        job = self._thread.submit(self._model.render, scene, camera, **self._sampling)
        return job.result().cpu()

    def close(self) -> None:
        self._thread.shutdown()
