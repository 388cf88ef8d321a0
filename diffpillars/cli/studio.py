import threading
from contextlib import closing, suppress
from pathlib import Path

import tyro

from diffpillars.cli.demo import CAMERA, IMAGE
from diffpillars.cli.options import Model, command
from diffpillars.errors import InputError
from diffpillars.geometry import Camera
from diffpillars.studio.editor import Editor
from diffpillars.studio.page import Page
from diffpillars.studio.server import LocalServer


def studio(
    file: tyro.conf.Positional[Path | None] = None,
    *,
    options: Model,
    camera: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8080,
) -> None:
    """Serves a scene editor for a browser, until Ctrl-C.

    Args:
        file: An image or a scene file to start with. By default, the demo's image.
        camera: The image's camera. Without one, CLEVR's nominal camera is assumed.
        host: The address to listen on. There is no password, so others could use any but loopback.
        port: 0 takes any free one.
    """
    if camera and (file is None or file.suffix.lower() == ".json"):
        raise InputError("--camera goes with an image")
    file, camera = (file, camera) if file else (IMAGE, CAMERA)
    model = options.load_renderer()
    editor = Editor(model, options.sampling(model), file, Camera.load(camera) if camera else None)
    server = LocalServer(host, port)
    with closing(Page(server, editor)), suppress(KeyboardInterrupt):
        shared = "" if server.is_private else " Anyone who can reach it sees and edits the scene."
        print(f"The studio is at {server.url} until Ctrl-C.{shared}", flush=True)
        threading.Event().wait()


main = command("studio", studio)
