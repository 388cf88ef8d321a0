"""A web server that answers only the studio's own page, at the address that holds its secret."""

import ipaddress
import socket
import threading
from secrets import compare_digest
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from werkzeug.serving import WSGIRequestHandler, make_server

from diffpillars.errors import InputError

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, *args: Any, **options: Any) -> None:
        """The page asks for the state every second, which would fill the terminal."""


class LocalServer:
    """Listens at `url`, and serves an application from `start` until it is closed.

    `is_private` means on loopback. Every account on the machine can connect there, so requests
    under /api/ need the `secret`. The page reads it from `url`, and sends it as a header: a cookie
    would also go to the servers on the machine's other ports.
    """

    def __init__(self, app: Flask, host: str, port: int, secret: str) -> None:
        try:  # Werkzeug would end the process on an address that it cannot have
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"cannot listen on {host}:{port}, so pass another --host or --port: {error}"
            ) from error
        with listener:
            address, port = listener.getsockname()[:2]
            self._server = make_server(
                address, port, app, True, request_handler=_QuietHandler, fd=listener.fileno()
            )
        self.is_private = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/?token={secret}"
        self.port = port
        self._secret = secret
        self._names = {"localhost", host.lower(), socket.gethostname().lower()}
        self._thread = threading.Thread(
            target=self._server.serve_forever, args=(0.05,), daemon=True
        )
        app.before_request(self._refuse_strangers)
        app.after_request(_with_headers)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._server.shutdown()
        self._server.server_close()

    def _refuse_strangers(self) -> None:
        """Another site's page can add no header, unless its own name leads to this address."""
        if not self._is_own(request.host):
            abort(403, "Open the studio by its IP address, or start it with this name as --host.")
        if request.origin is not None and request.origin != request.host_url.rstrip("/"):
            abort(403, "Only the studio's own page may ask this.")
        given = request.headers.get("X-Studio", "").encode()
        if request.path.startswith("/api/") and not compare_digest(given, self._secret.encode()):
            abort(403, "Open the whole address that `diffpillars studio` printed, with its token.")

    def _is_own(self, host: str) -> bool:
        """Whether a Host header means this machine. Any port will do, as ssh may forward one."""
        name = ""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return ipaddress.ip_address(name).is_loopback or not self.is_private
        except ValueError:
            return bool(name) and name in self._names


def _with_headers(response: Response) -> Response:
    response.headers.update(HEADERS)
    return response
