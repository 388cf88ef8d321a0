import threading
from contextlib import suppress
from pathlib import Path

import tyro

from diffpillars.cli.options import Force, ModelOptions, command


def studio(
    file: tyro.conf.Positional[Path | None] = None,
    *,
    options: ModelOptions,
    camera: Path | None = None,
    force: Force = False,
    host: str = "127.0.0.1",
    port: int = 8080,
) -> None:
    """Serves a scene editor for a browser, until Ctrl-C.

    Args:
        file: An image or a scene file to start with. By default, the demo's image.
        camera: The image's camera. Without one, it is estimated from the image.
        host: The address to listen on. There is no password, so any but loopback is open to others.
        port: The port to listen on, or 0 for any free one.
    """
    from diffpillars.studio import open_studio  # which loads PyTorch

    opened = open_studio(options.load(), file, camera, host, port, force, **options.sampling)
    with opened as server, suppress(KeyboardInterrupt):
        shared = "" if server.is_private else " Anyone who can reach it sees and edits the scene."
        print(f"The studio is at {server.url} until Ctrl-C.{shared}", flush=True)
        threading.Event().wait()


main = command("studio", studio)
