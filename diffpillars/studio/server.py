"""A web server that answers only the studio's own page."""

import ipaddress
import socket
import threading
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
    """Serves an application at `url` until it is closed. `is_private` means on loopback."""

    def __init__(self, app: Flask, host: str, port: int) -> None:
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
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        self._names = {"localhost", host.lower(), socket.gethostname().lower()}
        app.before_request(self._refuse_strangers)
        app.after_request(_with_headers)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _refuse_strangers(self) -> None:
        """Another site's page can add no header, unless its own name leads to this address."""
        if not self._is_own(request.host):
            abort(403, "Open the studio by its IP address, or start it with this name as --host.")
        is_foreign = request.origin is not None and request.origin != request.host_url.rstrip("/")
        if is_foreign or (request.path.startswith("/api/") and "X-Studio" not in request.headers):
            abort(403, "Only the studio's own page may ask this.")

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
