"""The binary protocol, as memcached 1.6.45 speaks it."""

import subprocess

import pytest

from harness import HOST, find_program
from harness.binary import Op, Status, counting, exchange, expiring, read_reply, request, storing


@pytest.fixture
def call(wire):
    """Sends one request and returns its only reply."""

    def call(*arguments, **options):
        (reply,) = exchange(wire, request(*arguments, **options))
        return reply

    return call


def test_memccapable(larder):
    command = [find_program("memccapable"), "-h", HOST, "-p", str(larder.port), "-t", "30"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout.count("[pass]"), result.returncode) == (54, 0), result.stdout + result.stderr


def test_the_first_byte_fixes_the_protocol(empty_larder, call, wire):
    call(Op.SET, b"k", b"a", storing(flags=3))
    with empty_larder.connect() as text:
        assert text.ask("mg k f") == b"HD f3"
    wire.send(b"get k" + b" " * 40 + b"\r\n")
    assert wire.rest() == b""


def test_a_reply_repeats_the_opcode_and_opaque(call):
    reply = call(Op.REPLACEQ, b"k", b"a", storing(), opaque=0xDEADBEEF)
    assert (reply.op, reply.opaque, reply.status, reply.cas) == (Op.REPLACEQ, 0xDEADBEEF, Status.NOT_FOUND, 0)
    assert reply.value == b"Not found"


def test_the_statuses_of_conditional_writes(call):
    assert call(Op.APPEND, b"k", b"a").status == Status.NOT_STORED
    assert call(Op.PREPEND, b"k", b"a").status == Status.NOT_STORED
    assert call(Op.SET, b"k", b"a", storing(), cas=9).status == Status.NOT_FOUND
    assert call(Op.ADD, b"k", b"a", storing()).status == Status.OK
    assert call(Op.ADD, b"k", b"b", storing()).status == Status.EXISTS


@pytest.mark.parametrize(
    ("op", "value", "extras"),
    [(Op.SET, b"2", storing()), (Op.ADD, b"2", storing()), (Op.APPEND, b"2", b""), (Op.DELETE, b"", b"")],
    ids=["set", "add", "append", "delete"],
)
def test_a_cas_token_makes_a_write_conditional(call, op, value, extras):
    token = call(Op.SET, b"k", b"1", storing()).cas
    assert call(op, b"k", value, extras, cas=token + 1).status == Status.EXISTS
    done = call(op, b"k", value, extras, cas=token)
    assert done.status == Status.OK
    assert done.cas == call(Op.GET, b"k").cas != token


def test_hits_and_touches_carry_the_flags(call):
    call(Op.SET, b"k", b"a", storing(flags=0xCAFE))
    for op, extras, key, value in [
        (Op.GET, b"", b"", b"a"),
        (Op.GETK, b"", b"k", b"a"),
        (Op.TOUCH, expiring(100), b"", b""),
        (Op.GAT, expiring(100), b"", b"a"),
        (Op.GATK, expiring(100), b"k", b"a"),
    ]:
        reply = call(op, b"k", extras=extras)
        assert (reply.extras, reply.key, reply.value) == (b"\0\0\xca\xfe", key, value), op


def test_a_getk_miss_carries_the_key_and_no_text(call):
    reply = call(Op.GETK, b"k")
    assert (reply.status, reply.key, reply.value) == (Status.NOT_FOUND, b"k", b"")


def test_quiet_gets_hide_misses_and_quiet_writes_hide_success(wire):
    replies = exchange(
        wire,
        request(Op.SETQ, b"k", b"1", storing()),
        request(Op.APPENDQ, b"k", b"0"),
        request(Op.INCRQ, b"k", extras=counting(5)),
        request(Op.GETKQ, b"nope"),
        request(Op.GATQ, b"nope", extras=expiring(1)),
        request(Op.DELETEQ, b"nope"),
        request(Op.GETKQ, b"k"),
        request(Op.FLUSHQ),
        request(Op.GETQ, b"k"),
    )
    assert [(r.op, r.status) for r in replies] == [(Op.DELETEQ, Status.NOT_FOUND), (Op.GETKQ, Status.OK)]
    assert replies[1].value == b"15"


def test_counters(call):
    assert call(Op.INCR, b"k", extras=counting(1, 40, 0xFFFFFFFF)).status == Status.NOT_FOUND
    assert call(Op.INCR, b"k", extras=counting(1, 40)).value == (40).to_bytes(8)
    assert call(Op.INCR, b"k", extras=counting(2, 40)).value == (42).to_bytes(8)
    stored = call(Op.GET, b"k")
    assert (stored.value, stored.extras) == (b"42", bytes(4))
    assert call(Op.DECR, b"k", extras=counting(99)).value == bytes(8)
    call(Op.SET, b"k", b"x", storing())
    assert call(Op.INCR, b"k", extras=counting(1)).status == Status.NON_NUMERIC


def test_an_expiry_is_unsigned(call):
    call(Op.SET, b"k", b"a", storing(expiry=2**31 + 1000))
    assert call(Op.GET, b"k").value == b"a"


@pytest.mark.parametrize(
    "packet",
    [
        request(Op.GET, b"k", extras=bytes(4)),
        request(Op.GET),
        request(Op.GET, b"k" * 251),
        request(Op.SET, b"k", b"new"),
        request(Op.INCR, b"k", extras=bytes(8)),
        request(Op.DELETE, b"k", b"value"),
        request(Op.NOOP, b"k"),
    ],
    ids=["get extras", "no key", "long key", "set extras", "incr extras", "delete value", "noop key"],
)
def test_a_malformed_request_is_refused_and_closes(wire, call, empty_larder, packet):
    call(Op.SET, b"k", b"old", storing())
    wire.send(packet)
    assert read_reply(wire).status == Status.INVALID
    assert wire.rest() == b""
    assert empty_larder.client().get("k") == b"old"


def test_an_oversized_set_drops_the_old_value_and_keeps_the_connection(call):
    call(Op.SET, b"k", b"old", storing())
    assert call(Op.SET, b"k", bytes(1 << 20), storing()).status == Status.TOO_LARGE
    assert call(Op.GET, b"k").status == Status.NOT_FOUND


@pytest.mark.parametrize("op", [Op.VERBOSITY, 0x7F, Op.SASL_LIST, Op.SASL_AUTH])
def test_unknown_opcodes_and_sasl_without_the_flag(call, op):
    body = (b"PLAIN", b"\0user\0password") if op == Op.SASL_AUTH else ()
    assert call(op, *body).status == Status.UNKNOWN_COMMAND


def test_a_key_with_line_breaks_stays_one_line_in_text_replies(call, empty_larder):
    key = b"a b\r\nEND\r\n"
    call(Op.SET, key, b"v", storing())
    assert call(Op.GETK, key).key == key
    with empty_larder.connect() as text:
        for command in ["stats cachedump 1 0", "lru_crawler metadump all", "keys a"]:
            assert len([line for line in text.listing(command) if line != b"OK"]) == 1, command
            assert text.ask("mn") == b"MN"


def test_stat_sends_a_packet_for_each_field(wire, call):
    *fields, last = exchange(wire, request(Op.STAT))
    assert {field.key: field.value for field in fields}[b"version"] == call(Op.VERSION).value == b"1.6.45"
    assert (last.key, last.value, last.status) == (b"", b"", Status.OK)
    assert call(Op.STAT, b"nonsense").status == Status.NOT_FOUND


@pytest.mark.parametrize(("op", "reply_length"), [(Op.QUIT, 24), (Op.QUITQ, 0)])
def test_quit(wire, op, reply_length):
    wire.send(request(op))
    assert len(wire.rest()) == reply_length
