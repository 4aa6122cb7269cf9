"""An S3 endpoint that follows a script, for the replies that no real server gives on demand."""

import contextlib
import hashlib
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import unquote, urlsplit

from harness.process import HOST, free_port

BUCKET = "fake"


class Exchange(BaseHTTPRequestHandler):
    """One request, and the ways to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "FakeS3"

    def do_GET(self) -> None:
        self.key = unquote(urlsplit(self.path).path).removeprefix(f"/{BUCKET}/")
        with contextlib.suppress(OSError):  # a client that gave up
            self.server.answer(self)

    def begin(self, status: int, headers: Mapping[str, object]) -> None:
        self.server.answered(self)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status: int, body: bytes = b"", headers: Mapping[str, object] | None = None) -> None:
        self.begin(status, {"Content-Length": len(body), **(headers or {})})
        self.wfile.write(body)

    def refuse(self, status: int, code: str, headers: Mapping[str, object] | None = None) -> None:
        """An error as AWS words it, with the request's own credentials echoed in it."""
        echo = f"<CanonicalRequest>{self.headers['x-amz-security-token']}</CanonicalRequest>"
        body = f"<Error><Code>{code}</Code><Message>Scripted.</Message>{echo}</Error>"
        self.reply(status, body.encode(), headers)

    def serve(self) -> None:
        """What a sound server would do."""
        body = self.server.objects.get(self.key)
        if body is None:
            return self.refuse(404, "NoSuchKey")
        etag = f'"{len(body)}-{hashlib.sha1(body[:4096]).hexdigest()}"'
        if self.headers["If-None-Match"] == etag:
            return self.begin(304, {"ETag": etag})
        self.reply(200, body, {"ETag": etag})

    def hold(self) -> None:
        """Says nothing until the server is healed, and then serves."""
        self.server.healed.wait()
        self.serve()

    def drip(self) -> None:
        body = self.server.objects.get(self.key, b"")
        self.begin(200, {"Content-Length": len(body)})
        sent = 0
        while not self.server.healed.wait(0.1):
            sent += self.wfile.write(body[sent : sent + 1])
        self.wfile.write(body[sent:])

    def cut(self) -> None:
        body = self.server.objects.get(self.key, b"")
        self.begin(200, {"Content-Length": len(body)})
        self.wfile.write(body[: len(body) // 2])
        self.close_connection = True

    def reset(self) -> None:
        self.cut()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def throttle(self) -> None:
        self.refuse(503, "SlowDown")

    def log_message(self, format: str, *args: object) -> None:
        pass


class FakeS3(ThreadingHTTPServer):
    """Serves `objects` until `fail` gives it a script. Listings are empty."""

    request_queue_size = 1024

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.port = free_port()
        super().__init__((HOST, self.port), Exchange)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.objects: dict[str, bytes] = {}
        # The keys that were asked for. Larder's own start-up check is not among them.
        self.requests: list[str] = []
        self.peak_unanswered = 0
        self._unanswered: set[Exchange] = set()
        self.healed = threading.Event()
        self._script: Callable[[Exchange], None] = Exchange.serve
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def backend(self, name: str = "media", port: int | None = None) -> str:
        """A backend's section of the configuration. Give a proxy's `port` to go through it."""
        where = f'bucket = "{BUCKET}"\nendpoint = "http://{HOST}:{port or self.port}"'
        return f'[backend.{name}]\ntype = "s3"\n{where}\n'

    def fail(self, script: Callable[[Exchange], None]) -> None:
        self.healed.clear()
        self._script = script

    def heal(self) -> None:
        self._script = Exchange.serve
        self.healed.set()

    def answer(self, exchange: Exchange) -> None:
        if "list-type=2" in exchange.path:
            return exchange.reply(200, b"<ListBucketResult></ListBucketResult>")
        if "larder-check-" not in exchange.key:
            with self._lock:
                self.requests.append(exchange.key)
                self._unanswered.add(exchange)
                self.peak_unanswered = max(self.peak_unanswered, self.unanswered)
        self._script(exchange)

    def answered(self, exchange: Exchange) -> None:
        with self._lock:
            self._unanswered.discard(exchange)

    @property
    def unanswered(self) -> int:
        return len(self._unanswered)

    def handle_error(self, request: object, client_address: object) -> None:
        pass  # connections are broken on purpose

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.heal()
        self.shutdown()
        self.server_close()
