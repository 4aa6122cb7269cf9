"""The classic text protocol, as memcached 1.6.45 speaks it. See transcript.py for the notation."""

import socket
import time

import pytest

from harness import eventually
from transcript import NAMES, converse, say

SCRIPTS = {
    "spaces separate tokens, in any number": """
        set  k   16 0 1 |a => STORED
        get   k  |get k => VALUE k 16 1|a|END|VALUE k 16 1|a|END
        flush_all |get k => OK|END
    """,
    "commands are lower case": """
        GET k => ERROR
        frobnicate => ERROR
        get\tk => ERROR
        mn| get k => MN|ERROR
    """,
    "too few arguments": """
        |version => {BADFMT}|VERSION 1.6.45
        get => {BADFMT}
        gets => {BADFMT}
        gat 1 => {BADFMT}
        set k 0 0 => {BADFMT}
        cas k 0 0 => {BADFMT}
        incr k => {BADFMT}
        touch k => {BADFMT}
        delete => {BADFMT}
    """,
    "keys are bytes": """
        set a\tb\x01\x00\xff\xfe 0 0 1|a => STORED
        get a\tb\x01\x00\xff\xfe => VALUE a\tb\x01\x00\xff\xfe 0 1|a|END
        get a\tb\x01 => END
    """,
    "a key has at most 250 bytes": """
        set {KEY250} 0 0 1|a => STORED
        get {KEY250} => VALUE {KEY250} 0 1|a|END
        set {KEY251} 0 0 1|b => {BADFMT}
        delete {KEY251} => {BADFMT}
        incr {KEY251} 1 => {BADFMT}
        touch {KEY251} 1 => {BADFMT}
        get {KEY250} => VALUE {KEY250} 0 1|a|END
    """,
    "bad flags or expiry skip the block": """
        set k 0 0 3|old => STORED
        set k x 0 9|flush_all => {BADFMT}
        set k 0 x 9|flush_all => {BADFMT}
        cas k 0 0 9 |flush_all => {BADFMT}
        set k -1 0 9|flush_all => {BADFMT}
        get k => VALUE k 0 3|old|END
    """,
    "a bad length skips nothing": """
        set k 0 0 x => {BADFMT}
        set k 0 0 -1 => {BADFMT}
        set k 0 0 +1 => {BADFMT}
        set k 0 0 2147483647 => {BADFMT}
    """,
    "a block must end in CRLF": """
        set k 0 0 3|old => STORED
        set k 0 0 3|newXYget k => CLIENT_ERROR bad data chunk|VALUE k 0 3|old|END
    """,
    "empty values, 32-bit flags and extra tokens": """
        set k 4294967295 0 0| => STORED
        get k => VALUE k 4294967295 0||END
        set k 0 0 1 extra|a => STORED
    """,
    "a value may look like protocol": """
        set k 0 0 12|END|get k| => STORED
        get k => VALUE k 0 12|END|get k||END
    """,
    "add and replace": """
        replace k 0 0 1|a => NOT_STORED
        add k 0 0 1|b => STORED
        add k 0 0 1|c => NOT_STORED
        replace k 0 0 1|d => STORED
        get k => VALUE k 0 1|d|END
    """,
    "only set replaces flags and expiry": """
        append k 0 0 1|2 => NOT_STORED
        prepend k 0 0 1|2 => NOT_STORED
        set k 7 100 1|2 => STORED
        append k 8 0 1|3 => STORED
        prepend k 9 500 1|1 => STORED
        incr k 1000 => 1123
        decr k 1 => 1122
        mg k f t v => VA 4 f7 t~100|1122
        set k 0 0 1|a => STORED
        mg k f t => HD f0 t-1
    """,
    "too large: set drops the old value and replace keeps it": """
        set k 0 0 3|old => STORED
        replace k 0 0 1048576|{MIB} => {TOO_LARGE}
        get k => VALUE k 0 3|old|END
        set k 0 0 1048576|{MIB} => {TOO_LARGE}
        get k => END
    """,
    "noreply silences everything": """
        set k 0 0 1 noreply|a =>
        add k 0 0 1 noreply|b =>
        cas k 0 0 1 0 noreply|b =>
        incr k 1 noreply =>
        incr k x noreply =>
        touch k 0 noreply =>
        touch k x noreply =>
        set k x 0 1 noreply|c =>
        set {KEY251} 0 0 1 noreply|c =>
        set big 0 0 1048576 noreply|{MIB} =>
        delete gone noreply =>
        verbosity 0 noreply =>
        get k => VALUE k 0 1|a|END
        flush_all noreply =>
        get k => END
    """,
    "cas": """
        cas k 0 0 1 1|a => NOT_FOUND
        set k 0 0 1|a => STORED
        cas k 0 0 1 0|b => EXISTS
        cas k 0 0 1 18446744073709551615|b => EXISTS
        gets k => VALUE k 0 1 #|a|END
    """,
    "delete takes a zero": """
        set a 0 0 1 noreply|a|set b 0 0 1 noreply|b =>
        delete a 0 => DELETED
        delete a => NOT_FOUND
        delete b 0 noreply =>
        get a b => END
    """,
    "a repeated key is returned each time": """
        set k 0 0 1|a => STORED
        get k nope k => VALUE k 0 1|a|VALUE k 0 1|a|END
    """,
    "an expiry over 30 days is a Unix time": """
        set k 0 2592000 1|a => STORED
        mg k t => HD t~2592000
        set k 0 2592001 1|b => STORED
        get k => END
        set k 0 {in_an_hour} 1|c => STORED
        mg k t => HD t~3600
    """,
    "a negative expiry erases": """
        set k 0 0 1|a => STORED
        set k 0 -1 1|b => STORED
        get k => END
    """,
    "libmemcached's test for existence leaves nothing behind": """
        add k 0 2678400 0| => STORED
        add k 0 2678400 0| => STORED
        set k 0 0 1|a => STORED
        add k 0 2678400 0| => NOT_STORED
        get k => VALUE k 0 1|a|END
    """,
    "touch and gat": """
        touch k 10 => NOT_FOUND
        set k 0 100 1|a => STORED
        touch k 500 => TOUCHED
        mg k t => HD t~500
        gats 0 k nope => VALUE k 0 1 #|a|END
        mg k t => HD t-1
        gat x k => CLIENT_ERROR invalid exptime argument
        touch k x => CLIENT_ERROR invalid exptime argument
        gat -1 k => VALUE k 0 1|a|END
        get k => END
    """,
    "flush_all spares the next write": """
        set a 0 0 1|a|flush_all|set b 0 0 1|b => STORED|OK|STORED
        get a b => VALUE b 0 1|b|END
        flush_all x => CLIENT_ERROR invalid exptime argument
    """,
    "incr wraps and decr stops at zero": """
        incr k 1 => NOT_FOUND
        decr k 1 => NOT_FOUND
        set k 0 0 20|18446744073709551615 => STORED
        incr k 2 => 1
        decr k 5 => 0
    """,
    "what counts as a number": """
        set k 0 0 2 noreply| 5|incr k 1 => 6
        set k 0 0 2 noreply|+5|incr k 1 => 6
        set k 0 0 5 noreply|5 abc|incr k 1 => 6
        set k 0 0 3 noreply|007|get k => VALUE k 0 3|007|END
        set k 0 0 0 noreply||incr k 1 => {NON_NUMERIC}
        set k 0 0 2 noreply|-1|incr k 1 => {NON_NUMERIC}
        set k 0 0 20 noreply|18446744073709551616|incr k 1 => {NON_NUMERIC}
        set k 0 0 3 noreply|1.5|decr k 1 => {NON_NUMERIC}
        incr k -1 => CLIENT_ERROR invalid numeric delta argument
        incr k +1 => CLIENT_ERROR invalid numeric delta argument
        incr k 18446744073709551616 => CLIENT_ERROR invalid numeric delta argument
        get k => VALUE k 0 3|1.5|END
    """,
    "administration": """
        version => VERSION 1.6.45
        verbosity 0 => OK
        cache_memlimit 64 => OK
        shutdown => SERVER_ERROR: shutdown not enabled
    """,
    "memcached's quirks are not copied": """
        set k 4294967296 0 1|a => {BADFMT}
        set k 0 2147483648 2|10|decr k 1|get k => STORED|9|VALUE k 0 1|9|END
        ms k 1048576 ME|{MIB}|mg k => {TOO_LARGE}|HD
        delete noreply => NOT_FOUND
    """,
    "unlike 1.6.45, delete refuses stray words": """
        set k 0 0 1|a => STORED
        delete k a b c => ERROR
        get k => VALUE k 0 1|a|END
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_conversation(wire, name):
    converse(wire, SCRIPTS[name], in_an_hour=int(time.time()) + 3600)


def test_a_line_may_end_in_a_bare_lf(wire):
    assert say(wire, b"set k 0 0 1\na\r\nget k\n") == b"STORED\r\nVALUE k 0 1\r\na\r\nEND\r\n"


@pytest.mark.parametrize(
    "data",
    [b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"POST /k HTTP/1.0\r\n\r\nflush_all\r\n", b"x" * 40_000],
    ids=["http get", "http post", "endless line"],
)
def test_what_is_not_the_protocol_closes_the_connection(wire, empty_larder, data):
    wire.set("k", "safe")
    wire.send(data)
    assert wire.rest() == b""
    with empty_larder.connect() as other:
        assert other.get("k") == b"safe"


@pytest.mark.parametrize("command", ["get", "gets"])
def test_a_get_line_may_be_very_long(wire, command):
    keys = [f"{n:040}" for n in range(10_000)]
    wire.set(keys[-1], "last")
    wire.send(f"{command} {' '.join(keys)}\r\n")
    assert wire.values() == {keys[-1].encode(): b"last"}


def test_one_long_key_fails_the_whole_get(wire):
    wire.set("k", "a")
    reply = say(wire, f"get k {NAMES['KEY251']} k\r\n".encode())
    assert reply.strip() == NAMES["BADFMT"].encode()


@pytest.mark.parametrize("ending", ["quit", "half-close"])
def test_pending_replies_are_sent_before_closing(wire, ending):
    value = b"v" * 500_000
    wire.set("k", value)
    wire.send(b"get k\r\n" * 10 + (b"quit\r\n" if ending == "quit" else b""))
    if ending == "half-close":
        wire.socket.shutdown(socket.SHUT_WR)
    assert wire.rest() == b"VALUE k 0 500000\r\n%b\r\nEND\r\n" % value * 10


def test_an_abandoned_upload_keeps_the_old_value(wire, empty_larder):
    wire.set("k", "old")
    with empty_larder.connect() as other:
        other.send(b"set k 0 0 100000\r\n" + b"x" * 50_000)
        other.socket.shutdown(socket.SHUT_WR)
        assert other.rest() == b""
    assert wire.get("k") == b"old"


@pytest.mark.parametrize(("flags", "overhead"), [(0, 59), (1, 63)])
def test_the_largest_value_that_memcached_takes_fits(wire, flags, overhead):
    largest = b"x" * ((1 << 20) - overhead - len("key"))
    assert wire.set("key", largest, flags=flags) == b"STORED"
    assert wire.ask(b"append key 0 0 100\r\n" + b"y" * 100) == b"NOT_STORED"
    assert wire.get("key") == largest


def test_a_token_from_before_a_restart_matches_nothing(start_larder):
    values = {f"key{n}": b"value" for n in range(300)}

    def tokens_of_a_new_server():
        client = start_larder().client()
        assert client.set_many(values) == []
        return [int(token) for _, token in client.gets_many(values).values()]

    before, after = tokens_of_a_new_server(), tokens_of_a_new_server()
    assert len({*before, *after}) == 600
    assert max(before + after) < 2**31, "some clients hold a token in 32 bits"


def test_writes_change_the_cas_token_and_touches_do_not(wire):
    def token():
        return wire.ask("mg k c").removeprefix(b"HD c").decode()

    wire.set("k", "1")
    seen = [token()]
    converse(wire, "touch k 100 => TOUCHED\ngats 200 k => VALUE k 0 1 {cas}|1|END", cas=seen[0])
    assert token() == seen[0]
    for write in ["incr k 1", "decr k 0", "append k 0 0 1\r\n0", "set k 0 0 2\r\n10", "cas k 0 0 1 {}\r\nz"]:
        wire.ask(write.format(seen[-1]))
        seen.append(token())
    assert len(set(seen)) == len(seen)
    converse(wire, "cas k 0 0 1 {old}|y => EXISTS\nget k => VALUE k 0 1|z|END", old=seen[-2])


def test_a_ttl_runs_out(wire):
    wire.set("brief", "a", ttl=1)
    wire.set("lasting", "b", ttl=1000)
    eventually(lambda: wire.get_many("brief", "lasting") == {b"lasting": b"b"})


def test_a_delayed_flush_takes_the_writes_made_while_it_waits(larder):
    with larder.connect() as wire:
        script = "set a 0 0 1|a|flush_all 3|set b 0 0 1|b|mg a|mg b => STORED|OK|STORED|HD|HD"
        converse(wire, script)
        eventually(lambda: not wire.get_many("a", "b"))
        converse(wire, "set c 0 0 1|c|mg c => STORED|HD")


@pytest.mark.parametrize(
    ("flag", "script"),
    [
        ("-F", "set k 0 0 1|a|flush_all|mg k => STORED|CLIENT_ERROR flush_all not allowed|HD"),
        ("-C", "set k 0 0 1|a|gets k|cas k 0 0 1 0|b => STORED|VALUE k 0 1 0|a|END|EXISTS"),
    ],
)
def test_flags_that_turn_commands_off(start_larder, flag, script):
    with start_larder(flag).connect() as wire:
        converse(wire, script)


def test_a_full_cache_that_may_not_evict_refuses_writes(start_larder):
    with start_larder("-M", "-m", 8).connect() as wire:
        replies = [wire.set(f"k{n}", b"x" * 50_000) for n in range(300)]
        assert set(replies) == {b"STORED", b"SERVER_ERROR out of memory storing object"}
        assert all(wire.get(f"k{n}") for n, reply in enumerate(replies) if reply == b"STORED")
