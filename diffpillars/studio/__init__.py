"""The scene editor in a browser."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from diffpillars.errors import InputError
from diffpillars.rendering import DEMO_CAMERA, DEMO_IMAGE, as_renderer
from diffpillars.structures import Camera
from diffpillars.studio.app import create_app
from diffpillars.studio.files import is_json, open_file
from diffpillars.studio.history import History
from diffpillars.studio.server import LocalServer
from diffpillars.studio.worker import Worker


@contextmanager
def open_studio(
    model: Any = None,
    file: str | Path | None = None,
    camera: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8080,
    force: bool = False,
    **sampling: Any,
) -> Iterator[LocalServer]:
    """Serves the editor within the block, at the `url` of what it yields.

    The arguments are the options of `diffpillars studio`.
    """
    if camera and (file is None or is_json(file)):
        raise InputError("--camera goes with an image")
    file, camera = (Path(file), camera) if file else (DEMO_IMAGE, DEMO_CAMERA)
    model, known = as_renderer(model), Camera.load(camera) if camera else None
    with closing(Worker(model, model.inference_options(**sampling))) as worker:
        history = History(open_file(worker, file, file.stem, known, force))
        with closing(LocalServer(create_app(worker, history), host, port)) as server:
            yield server
