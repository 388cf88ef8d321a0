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
    out: Path = Path("out/studio"),
    fresh: bool = False,
) -> None:
    """Serves a scene editor for a browser, until Ctrl-C. The same command goes on with its work.

    Args:
        file: An image or a scene file to start with. By default, the demo's image.
        camera: The image's camera. Without one, it is estimated from the image.
        host: The address to listen on. Nothing is encrypted, so prefer loopback and ssh.
        port: The port to listen on, or 0 for any free one.
        out: Every edit is kept in a folder under this one.
        fresh: Start from the file itself, in a new folder. Earlier work stays where it is.
    """
    from diffpillars.studio import open_studio  # which loads PyTorch

    model = options.load()
    opened = open_studio(
        model, file, camera, host, port, force, out=out, fresh=fresh, **options.sampling
    )
    with opened as running, suppress(KeyboardInterrupt):
        print(f"The studio is at {running.url} until Ctrl-C.")
        if not running.is_private:
            print("Anyone who has this address, or can watch the network, can see and edit it.")
        if running.resumed_from:
            print(f"It goes on from {running.resumed_from}. Pass --fresh to start again.")
        print(f"Every edit is kept in {running.folder}", flush=True)
        threading.Event().wait()


main = command("studio", studio)
