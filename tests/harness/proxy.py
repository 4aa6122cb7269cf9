"""A loopback TCP proxy that makes an origin distant or faulty, and counts what passes."""

import asyncio
import contextlib
import enum
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

from harness.process import HOST, free_port

CHUNK = 256 * 1024
DRIP_INTERVAL = 0.1
# How much of what clients send is kept for `count`.
RECORD_LIMIT = 16 << 20


class Fault(enum.Enum):
    HANG = "Requests get through, and replies are held until `heal`: also a gate for races."
    DRIP = "Replies come ten bytes a second."
    CUT = "The connection is closed in the middle of a reply."
    RESET = "The connection is reset in the middle of a reply."
    SWALLOW = "Requests vanish, and the connections that carried them never work again."
    REFUSE = "Open connections are reset and new ones refused."


@dataclass(eq=False)
class _Link:
    client: asyncio.StreamWriter
    origin: asyncio.StreamWriter
    # Reply bytes that have passed since the fault was set.
    passed: int = 0
    waiting: bool = False
    held: bool = False
    dead: bool = False

    def reset(self) -> None:
        if not self.client.is_closing():
            linger = struct.pack("ii", 1, 0)
            self.client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.client.transport.abort()
        self.origin.transport.abort()


class Proxy:
    """Forwards its own `port` to `target`, adding `delay` seconds to each request's round trip."""

    def __init__(self, target: int, *, delay: float = 0) -> None:
        self.port = free_port()
        self.delay = delay
        # For how many seconds to hold a piece of a reply, which the origin has already made.
        self.reply_delay: Callable[[bytes], float] | None = None
        self.connections = 0
        self.bytes_to_origin = 0
        self.bytes_from_origin = 0
        # The most connections that have been waiting for a reply at one time.
        self.peak_waiting = 0
        # Where new connections go. Those that are open stay where they are.
        self.target = target
        self._sent = bytearray()
        self._links: set[_Link] = set()
        self._fault: Fault | None = None
        self._after = 0
        self._listener: asyncio.Server | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.heal()

    @property
    def open_connections(self) -> int:
        return len(self._links)

    @property
    def held(self) -> int:
        """On how many connections HANG is holding a reply now."""
        return sum(link.held for link in self._links.copy())

    @property
    def sent(self) -> bytes:
        """All that clients have sent."""
        assert self.bytes_to_origin <= RECORD_LIMIT, "more was sent than is recorded"
        return bytes(self._sent)

    def count(self, text: bytes) -> int:
        """How often clients have sent `text`, such as b"GET /bucket/key"."""
        return self.sent.count(text)

    def fail(self, fault: Fault, *, after: int = 0) -> None:
        """Starts a fault. It strikes each connection once `after` more reply bytes have passed."""
        self._call(self._set_fault(fault, after))

    def heal(self) -> None:
        self._call(self._set_fault(None, 0))

    def drop_connections(self) -> None:
        """Resets the open connections and goes on accepting new ones."""
        self._call(self._reset_all())

    def close(self) -> None:
        self.fail(Fault.REFUSE)
        self._call(self._end_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _set_fault(self, fault: Fault | None, after: int) -> None:
        self._fault, self._after = fault, after
        for link in self._links:
            link.passed = 0
        if fault is Fault.REFUSE:
            if self._listener:
                self._listener.close()
            self._listener = None
            await self._reset_all()
        elif not self._listener:
            self._listener = await asyncio.start_server(
                self._serve, HOST, self.port, backlog=1024, limit=CHUNK
            )

    async def _reset_all(self) -> None:
        for link in self._links:
            link.reset()

    async def _end_tasks(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _serve(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self.connections += 1
        with contextlib.closing(client), contextlib.suppress(OSError, asyncio.CancelledError):
            replies, origin = await asyncio.open_connection(HOST, self.target, limit=CHUNK)
            link = _Link(client, origin)
            self._links.add(link)
            pumps = [
                asyncio.create_task(self._pump_requests(requests, link)),
                asyncio.create_task(self._pump_replies(replies, link)),
            ]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._links.remove(link)
                origin.close()
                for pump in pumps:
                    pump.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)

    async def _pump_requests(self, requests: asyncio.StreamReader, link: _Link) -> None:
        while data := await requests.read(CHUNK):
            link.dead |= self._fault is Fault.SWALLOW
            if link.dead:
                continue
            self.bytes_to_origin += len(data)
            self._sent += data[: RECORD_LIMIT - len(self._sent)]
            link.waiting = True
            self.peak_waiting = max(self.peak_waiting, sum(other.waiting for other in self._links))
            if self.delay:
                await asyncio.sleep(self.delay)
            link.origin.write(data)
            await link.origin.drain()

    async def _pump_replies(self, replies: asyncio.StreamReader, link: _Link) -> None:
        while data := await replies.read(CHUNK):
            if self.reply_delay:
                await asyncio.sleep(self.reply_delay(data))
            while data:
                length = await self._allowance(link, len(data))
                if not length:
                    return
                # A test reads these figures from another thread as soon as it has the bytes.
                link.passed += length
                link.waiting = False
                self.bytes_from_origin += length
                link.client.write(data[:length])
                data = data[length:]
                await link.client.drain()

    async def _allowance(self, link: _Link, wanted: int) -> int:
        """How many reply bytes may pass now, after any wait. Zero ends the connection."""
        while self._fault is Fault.HANG and link.passed >= self._after:
            link.held = True
            await asyncio.sleep(0.005)
        link.held = False
        if self._fault in (None, Fault.SWALLOW):
            return wanted
        if link.passed < self._after:
            return min(wanted, self._after - link.passed)
        if self._fault is Fault.DRIP:
            await asyncio.sleep(DRIP_INTERVAL)
            return 1
        if self._fault is not Fault.CUT:
            link.reset()
        return 0
