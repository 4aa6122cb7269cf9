"""A raw connection, for tests in which the exact bytes matter."""

import socket
import ssl
from pathlib import Path
from typing import Self

Text = bytes | str


def to_bytes(text: Text) -> bytes:
    return text.encode() if isinstance(text, str) else text


class Wire:
    """Lines come back without their CRLF. A read that the server cuts short raises EOFError."""

    def __init__(
        self, address: tuple[str, int] | Path, *, tls: ssl.SSLContext | None = None, timeout: float = 30
    ) -> None:
        if isinstance(address, Path):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(timeout)
            self.socket.connect(str(address))
        else:
            self.socket = socket.create_connection(address, timeout)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self._reader = self.socket.makefile("rb")

    def send(self, data: Text) -> None:
        self.socket.sendall(to_bytes(data))

    def read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise EOFError(f"closed after {len(data)} of {length} bytes: {data[:200]!r}")
        return data

    def raw_line(self) -> bytes:
        line = self._reader.readline()
        if not line.endswith(b"\n"):
            raise EOFError(f"closed after {line[:200]!r}")
        return line

    def line(self) -> bytes:
        return self.raw_line().removesuffix(b"\n").removesuffix(b"\r")

    def ask(self, command: Text) -> bytes:
        """Sends one command, adding its last CRLF, and returns the first line of the reply."""
        self.send(to_bytes(command) + b"\r\n")
        return self.line()

    def listing(self, command: Text) -> list[bytes]:
        """The lines of a reply that finishes with END."""
        lines = []
        line = self.ask(command)
        while line != b"END":
            assert not line.startswith((b"ERROR", b"CLIENT_ERROR", b"SERVER_ERROR")), line
            lines.append(line)
            line = self.line()
        return lines

    def stats(self, group: str = "") -> dict[str, str]:
        return self.fields(f"stats {group}".strip())

    def fields(self, command: Text) -> dict[str, str]:
        """A reply of STAT lines, by name."""
        lines = (line.decode().removeprefix("STAT ").partition(" ") for line in self.listing(command))
        return {name: value for name, _, value in lines}

    def set(self, key: Text, value: Text, ttl: int = 0, flags: int = 0) -> bytes:
        data = to_bytes(value)
        return self.ask(b"set %b %d %d %d\r\n%b" % (to_bytes(key), flags, ttl, len(data), data))

    def get(self, key: Text) -> bytes | None:
        return self.get_many(key).get(to_bytes(key))

    def get_many(self, *keys: Text) -> dict[bytes, bytes]:
        self.send(b"get %b\r\n" % b" ".join(map(to_bytes, keys)))
        return self.values()

    def values(self) -> dict[bytes, bytes]:
        """Reads the reply to a `get` that has been sent."""
        found = {}
        while (line := self.line()) != b"END":
            assert line.startswith(b"VALUE "), line
            _, key, _, length, *_ = line.split(b" ")
            found[key] = self.read(int(length) + 2)[:-2]
        return found

    def rest(self) -> bytes:
        """All that arrives until the server closes the connection."""
        data = b""
        try:
            while chunk := self._reader.read1():
                data += chunk
        except ConnectionResetError:
            pass  # how a close looks when the server had not read all that we sent
        return data

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
