"""The scene editor in a browser."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from diffpillars.errors import InputError
from diffpillars.rendering import DEMO_CAMERA, DEMO_IMAGE, as_renderer
from diffpillars.structures import Camera
from diffpillars.studio.app import create_app
from diffpillars.studio.editor import Editor
from diffpillars.studio.files import is_json, open_file
from diffpillars.studio.folder import Start, work_folder
from diffpillars.studio.server import LocalServer
from diffpillars.studio.worker import Worker


class Studio(NamedTuple):
    url: str  # with the secret that the page needs
    is_private: bool  # it listens on loopback only
    folder: Path  # where the edits are kept
    resumed_from: Path | None  # the scene file of the earlier work with which it goes on


@contextmanager
def open_studio(
    model: Any = None,
    file: str | Path | None = None,
    camera: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8080,
    force: bool = False,
    *,
    out: str | Path = "out/studio",
    fresh: bool = False,
    **sampling: Any,
) -> Iterator[Studio]:
    """Serves the editor within the block, at the `url` of what it yields.

    The arguments are the options of `diffpillars studio`.
    """
    if camera and (file is None or is_json(file)):
        raise InputError("--camera goes with an image")
    if file is None:
        file = DEMO_IMAGE
        camera = DEMO_CAMERA
    file = Path(file)
    out = Path(out).absolute()
    model = as_renderer(model)
    known = Camera.load(camera) if camera else None
    with ExitStack() as stack:
        worker = stack.enter_context(closing(Worker(model, model.inference_options(**sampling))))
        draft = open_file(worker, file, file, out, known, force)
        start = Start.of(file, known)
        folder, earlier = stack.enter_context(work_folder(out, start, port, fresh, worker.adopt))
        editor = stack.enter_context(closing(Editor(earlier or draft, folder)))
        app = create_app(worker, editor, out)
        server = stack.enter_context(closing(LocalServer(app, host, port, folder.secret)))
        folder.register(server.port)
        server.start()
        yield Studio(server.url, server.is_private, folder.path, folder.current)
