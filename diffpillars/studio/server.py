"""A viser server that keeps to this machine."""

import ipaddress
import re
import socket
from functools import partial
from unittest import mock

import viser
import websockets.asyncio.server as sockets

from diffpillars.errors import InputError

OWN_PAGES = re.compile(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


class LocalServer(viser.ViserServer):
    """On loopback, it also refuses the pages of other sites, which a browser would let connect."""

    def __init__(self, host: str, port: int) -> None:
        try:  # viser would wait for ever on an address that it cannot have
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, port), family=family) as probe:
                address, port = probe.getsockname()[:2]
        except (OSError, OverflowError) as error:
            raise InputError(
                f"cannot listen on {host}:{port}, so pass another --host or --port: {error}"
            ) from error
        self.is_private = ipaddress.ip_address(address).is_loopback
        origins = [OWN_PAGES, None] if self.is_private else None
        with mock.patch.object(sockets, "serve", partial(sockets.serve, origins=origins)):
            super().__init__(address, port, label="diffpillars studio", verbose=False)
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.get_port()}"

    def request_share_url(self, verbose: bool = True) -> None:
        """viser's would open a tunnel to the internet, whenever a page asked."""
