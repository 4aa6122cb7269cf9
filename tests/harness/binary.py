"""Packets of memcached's binary protocol."""

import enum
import struct
from dataclasses import dataclass

from harness.wire import Wire

HEADER = struct.Struct(">BBHBBHIIQ")

Op = enum.IntEnum(
    "Op",
    "GET SET ADD REPLACE DELETE INCR DECR QUIT FLUSH GETQ NOOP VERSION GETK GETKQ APPEND PREPEND "
    "STAT SETQ ADDQ REPLACEQ DELETEQ INCRQ DECRQ QUITQ FLUSHQ APPENDQ PREPENDQ VERBOSITY TOUCH GAT GATQ "
    "UNUSED_1F SASL_LIST SASL_AUTH SASL_STEP GATK GATKQ",
    start=0,
)


class Status(enum.IntEnum):
    OK = 0
    NOT_FOUND = 1
    EXISTS = 2
    TOO_LARGE = 3
    INVALID = 4
    NOT_STORED = 5
    NON_NUMERIC = 6
    AUTH = 0x20
    UNKNOWN_COMMAND = 0x81
    NO_MEMORY = 0x82


@dataclass
class Reply:
    op: int
    status: int
    opaque: int
    cas: int
    extras: bytes
    key: bytes
    value: bytes


def request(
    op: int, key: bytes = b"", value: bytes = b"", extras: bytes = b"", *, cas: int = 0, opaque: int = 0
) -> bytes:
    body = extras + key + value
    return HEADER.pack(0x80, op, len(key), len(extras), 0, 0, len(body), opaque, cas) + body


def storing(flags: int = 0, expiry: int = 0) -> bytes:
    """The extras of set, add and replace."""
    return struct.pack(">II", flags, expiry)


def counting(delta: int, initial: int = 0, expiry: int = 0) -> bytes:
    """The extras of incr and decr."""
    return struct.pack(">QQI", delta, initial, expiry)


def expiring(expiry: int) -> bytes:
    """The extras of touch, gat and flush."""
    return struct.pack(">I", expiry)


def read_reply(wire: Wire) -> Reply:
    magic, op, key_length, extras_length, _, status, length, opaque, cas = HEADER.unpack(
        wire.read(HEADER.size)
    )
    assert magic == 0x81, f"a reply began with {magic:#x}"
    body = wire.read(length)
    key_end = extras_length + key_length
    return Reply(op, status, opaque, cas, body[:extras_length], body[extras_length:key_end], body[key_end:])


def exchange(wire: Wire, *requests: bytes) -> list[Reply]:
    """Sends a pipeline closed by a NOOP, and returns the replies that come before the NOOP's."""
    last = 0xFFFFFFFF
    wire.send(b"".join(requests) + request(Op.NOOP, opaque=last))
    replies = []
    while (reply := read_reply(wire)).opaque != last:
        replies.append(reply)
    return replies
