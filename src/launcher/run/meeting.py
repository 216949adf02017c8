"""How the nodes of a job talk that has no script around them: each has one connection to node 0."""

import json
import select
import socket
from contextlib import suppress
from typing import Any

PORT = 29399
_KEEP_ALIVE = {
    socket.TCP_KEEPIDLE: 20,
    socket.TCP_KEEPINTVL: 10,
    socket.TCP_KEEPCNT: 4,
}  # a dead node shows in a minute
_LONGEST = 2**20

Message = dict[str, Any]


class Line:
    """Messages in JSON, one a line. Those that came before it broke can still be received."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.buffer, self.is_broken = connection, b"", False
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: Message) -> None:
        with suppress(OSError):  # the next `receive` finds that out
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def has_message(self, seconds: float | None = 0) -> bool:
        """Waits so long for one. With None, until one comes or the line breaks."""
        while b"\n" not in self.buffer and not self.is_broken and select.select([self.connection], [], [], seconds)[0]:
            part = b""
            with suppress(OSError):
                part = self.connection.recv(2**16)
            self.buffer += part
            self.is_broken = not part or len(self.buffer) > _LONGEST
        return b"\n" in self.buffer

    @property
    def is_lost(self) -> bool:
        return not self.has_message() and self.is_broken

    def receive(self, seconds: float | None = None) -> Message:
        """Empty if none comes. Anything in the cluster may connect, such as a scanner of ports."""
        if self.has_message(seconds):
            text, _, self.buffer = self.buffer.partition(b"\n")
            with suppress(ValueError, TypeError):
                return dict(json.loads(text))
        return {}

    def close(self) -> None:
        self.connection.close()


def listen() -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", PORT), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    return socket.create_server(("", PORT), backlog=socket.SOMAXCONN)


def answer(server: socket.socket, seconds: float) -> Line | None:
    return Line(server.accept()[0]) if select.select([server], [], [], seconds)[0] else None


def call(head: str) -> Line | None:
    try:
        return Line(socket.create_connection((head, PORT), timeout=5))
    except OSError:  # also while its name is not yet known
        return None
