"""The scene editor in a browser."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from diffpillars.errors import InputError
from diffpillars.rendering import DEMO_CAMERA, DEMO_IMAGE, as_renderer
from diffpillars.structures import Camera
from diffpillars.studio.editor import Editor
from diffpillars.studio.page import Page
from diffpillars.studio.server import LocalServer


@contextmanager
def open_studio(
    model: Any = None,
    file: str | Path | None = None,
    camera: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8080,
    **sampling: Any,
) -> Iterator[LocalServer]:
    """Serves the editor within the block, at the `url` of what it yields.

    The arguments are the options of `diffpillars studio`.
    """
    if camera and (file is None or Path(file).suffix.lower() == ".json"):
        raise InputError("--camera goes with an image")
    file, camera = (Path(file), camera) if file else (DEMO_IMAGE, DEMO_CAMERA)
    model, known = as_renderer(model), Camera.load(camera) if camera else None
    editor = Editor(model, model.inference_options(**sampling), file, known)
    server = LocalServer(host, port)
    with closing(Page(server, editor)):
        yield server
