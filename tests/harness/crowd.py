"""Many connections that send what they are told to and never read."""

import contextlib
import resource
import selectors
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from typing import Self

from harness.process import HOST

# The kernel would otherwise hold megabytes for each connection, which the server should be holding.
KERNEL_BUFFER = 8192
PIECE = 64 * 1024


class Crowd:
    def __init__(self, port: int, size: int, tls: ssl.SSLContext | None = None) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.sockets: list[socket.socket] = []
        self.bytes_sent = 0
        for _ in range(size):
            member = socket.socket()
            member.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, KERNEL_BUFFER)
            member.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIECE)
            member.settimeout(30)
            member.connect((HOST, port))
            if tls:
                member = tls.wrap_socket(member, server_hostname="localhost")
            member.setblocking(False)
            self.sockets.append(member)

    def send(self, messages: Iterable[bytes], seconds: float) -> Iterator[None]:
        """Sends one message on each connection, a piece at a time in turn.

        It yields after each round, so that the caller can do other things meanwhile, and ends when
        all have been sent or cut off, or after `seconds`.
        """
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            for member, message in zip(self.sockets, messages, strict=False):
                selector.register(member, selectors.EVENT_WRITE, memoryview(message))
            while selector.get_map() and time.monotonic() < deadline:
                for key, _ in selector.select(0.05):
                    if rest := self._send_piece(key.fileobj, key.data):
                        selector.modify(key.fileobj, selectors.EVENT_WRITE, rest)
                    else:
                        selector.unregister(key.fileobj)
                yield

    def _send_piece(self, member: object, unsent: memoryview) -> memoryview | None:
        assert isinstance(member, socket.socket)
        try:
            with contextlib.suppress(BlockingIOError, ssl.SSLWantWriteError):
                sent = member.send(unsent[:PIECE])
                self.bytes_sent += sent
                return unsent[sent:]
        except OSError:
            return None
        return unsent

    def close(self) -> None:
        for member in self.sockets:
            member.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
