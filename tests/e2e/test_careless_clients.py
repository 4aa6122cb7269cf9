"""Whatever some clients do, Larder stays within its memory and serves the others."""

import contextlib
import glob
import itertools
import os
import random
import resource
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import Crowd, Missing, eventually

MIB = 1 << 20
MEMORY = 64
RSS_BOUND = (MEMORY * 1.1 + 32) * MIB
# The resident code of a release build, at most. What a debug build has beyond it is not counted.
RELEASE_CODE = 18 * MIB
CROWD = 900
LARGE = random.Random(1).randbytes(1_000_000)
OUT_OF_MEMORY = b"SERVER_ERROR out of memory storing object"
# How long a crowd goes on pushing at a server that has stopped reading from it.
PUSHING = 4


def fill(wire, prefix, size, total=70 * MIB):
    """Writes more than the cache holds, and returns the keys."""
    keys = [b"%b:%d" % (prefix, n) for n in range(total // (size + 30))]
    value, batch = LARGE[:size], 1 + MIB // (size + 30)
    for start in range(0, len(keys), batch):
        sets = (
            b"set %b 0 0 %d noreply\r\n%b\r\n" % (key, size, value) for key in keys[start : start + batch]
        )
        wire.send(b"".join(sets))
    assert wire.get(keys[-1]) == value
    return keys


def assert_within_bound(larder):
    code = larder.peak_code()
    peak = larder.peak_rss() - max(0, code - RELEASE_CODE)
    print(f"peak RSS {peak / MIB:.1f} MiB, with {min(code, RELEASE_CODE) / MIB:.1f} MiB of code")
    assert peak <= RSS_BOUND


def behave(wire):
    """What a well-behaved client does, and expects to work."""
    for key, value in [("small", os.urandom(50)), ("large", os.urandom(8) + LARGE)]:
        assert wire.set(key, value) == b"STORED"
        assert wire.get(key) == value


def binary_set(key, size):
    return struct.pack("!BBHBxxxI12x8x", 0x80, 1, len(key), 8, 8 + len(key) + size) + key


CARELESS = {
    "never read large replies": b"get large\r\n" * 20,
    "never read many small replies": b"get medium\r\n" * 2000,
    "never read a multi-get": b"get" + b" medium" * 10_000 + b"\r\n",
    "stall in text uploads": b"set upload 0 0 1000000\r\n" + LARGE[:900_000],
    "stall in meta uploads": b"ms upload 1000000\r\n" + LARGE[:900_000],
    "stall in binary uploads": binary_set(b"upload", 1_000_000) + LARGE[:900_000],
    "send endless get lines": b"get" + (b" " + b"k" * 200) * 40_000,
}


def withstand(larder, messages, tls=None, crowd_tls=None):
    """Sets a crowd on a full cache, beside one client that behaves."""
    with larder.connect(tls) as wire:
        fill(wire, b"filler", 4000)
        assert wire.set("medium", LARGE[:7000]) == b"STORED"
        behave(wire)
        before = int(wire.stats()["bytes"])
        with Crowd(larder.port, CROWD, crowd_tls) as crowd:
            eventually(lambda: int(wire.stats()["curr_connections"]) > CROWD, what="the crowd to be let in")
            for _ in crowd.send(messages, PUSHING):
                behave(wire)
            for _ in range(3):
                behave(wire)
            with larder.connect(tls) as newcomer:
                behave(newcomer)
            assert crowd.bytes_sent > 0
            # Nothing has been added since, so this is about the least that there has been.
            stats = wire.stats()
            print(f"{int(stats['bytes']) / before:.0%} of the items were kept")
            assert int(stats["bytes"]) >= before - MEMORY * MIB / 2
        eventually(lambda: int(wire.stats()["curr_connections"]) == 1, what="the crowd to be let go")
        # What the crowd held must be free for items again.
        fill(wire, b"refill", 4000)
    assert_within_bound(larder)


@pytest.mark.parametrize("habit", CARELESS)
def test_a_careless_crowd_neither_takes_the_memory_nor_stops_the_service(start_larder, habit):
    withstand(start_larder("-m", MEMORY), itertools.repeat(CARELESS[habit]))


def test_nor_does_one_with_every_habit_over_tls(start_larder, certificates):
    larder = start_larder("-m", MEMORY, *certificates.flags)
    withstand(larder, itertools.cycle(CARELESS.values()), certificates.context(), certificates.context())


def test_nor_does_one_that_stalls_in_long_tls_handshakes(start_larder, certificates):
    larder = start_larder("-m", MEMORY, *certificates.flags)
    unfinished_hello = b"\x01\x00\xff\x00".ljust(60_000, b"\0")
    pieces = (unfinished_hello[start : start + 15_000] for start in range(0, 60_000, 15_000))
    records = b"".join(struct.pack("!BHH", 22, 0x0301, len(piece)) + piece for piece in pieces)
    withstand(larder, itertools.repeat(records), certificates.context())


def test_nor_does_one_that_also_starts_60_loads_of_8_mib(start_larder, bucket):
    film = LARGE.ljust(8 * MIB)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: bucket.put(f"films/{n}", film), range(60)))
    route = 'key = "films/{n:int}"\nbackend = "media"\nttl = "1h"\nwait = "10s"'
    larder = start_larder("-m", MEMORY, config=f"{bucket.backend()}[route.films]\n{route}")
    loads = (b"get films/%d\r\n" % n for n in range(60))
    withstand(larder, itertools.chain(loads, itertools.cycle(CARELESS.values())))
    with larder.connect() as wire:
        assert eventually(lambda: wire.get("films/0")) == film
    assert_within_bound(larder)


@pytest.mark.parametrize(
    "request_,reply",
    [
        (b"set upload 0 0 1000000\r\n%b\r\n" % LARGE, b"STORED\r\n"),
        (b"get" + (b" " + b"k" * 200) * 500 + b"\r\n", b"END\r\n"),
    ],
    ids=["uploads", "long gets"],
)
def test_a_crowd_that_only_has_to_wait_for_memory_is_served_in_full(start_larder, cleanup, request_, reply):
    larder = start_larder("-m", MEMORY)
    crowd = cleanup(Crowd(larder.port, CROWD))
    for _ in crowd.send(itertools.repeat(request_), 120):
        pass
    for member in crowd.sockets:
        member.settimeout(60)
        assert member.recv(100) == reply
    assert_within_bound(larder)


def test_unread_replies_do_not_keep_overwritten_values_alive(start_larder, cleanup):
    larder = start_larder("-m", MEMORY)
    wire = cleanup(larder.connect())
    fill(wire, b"filler", 4000)
    for reader in cleanup(Crowd(larder.port, 300)).sockets:
        behave(wire)
        reader.settimeout(30)
        reader.sendall(b"get large\r\n")
        assert reader.recv(5) == b"VALUE"
    assert_within_bound(larder)


@pytest.mark.parametrize("tls,most", [(False, 4000), (True, 20_000)], ids=["plain", "tls"])
def test_idle_connections_hold_no_buffers(start_larder, cleanup, certificates, tls, most):
    larder = start_larder("-m", MEMORY, *certificates.flags * tls)
    context = certificates.context() if tls else None

    def leave_idle(connections):
        for _ in range(connections):
            wire = cleanup(larder.connect(context))
            assert wire.set("key", LARGE[:100_000]) == b"STORED"
            assert wire.set("key", LARGE[:7000]) == b"STORED"
            assert wire.get_many(*["key"] * 20, *["k" * 200] * 200) == {b"key": LARGE[:7000]}
        return larder.rss()

    before = leave_idle(100)
    each = (leave_idle(800) - before) / 800
    print(f"{each:.0f} bytes for each connection")
    assert each < most


@pytest.mark.parametrize("command", [b"incr count 1 noreply\r\n", b"ma count q\r\n"])
def test_a_greedy_pipeline_does_not_starve_its_neighbour(start_larder, cleanup, command):
    larder = start_larder("-t", 1)
    greedy, neighbour = cleanup(larder.connect()), cleanup(larder.connect())
    for wire in greedy, neighbour:
        assert wire.set("count", "0") == b"STORED"

    # With the server stopped, the order is certain: megabytes of pipeline, then one request.
    larder.signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(larder.pid).status() == psutil.STATUS_STOPPED)
    greedy.socket.setblocking(False)
    pipeline, sent = memoryview(command * 200_000), 0
    with contextlib.suppress(BlockingIOError):
        while sent < len(pipeline):
            sent += greedy.socket.send(pipeline[sent:])
    neighbour.send("get count\r\n")
    larder.signal(signal.SIGCONT)

    commands = sent // len(command)
    assert int(neighbour.values()[b"count"]) < commands / 4
    eventually(lambda: int(neighbour.get("count")) == commands)


def test_running_out_of_descriptors_neither_spins_nor_exits(start_larder, cleanup):
    larder = start_larder(http=True)
    wire = cleanup(larder.connect())
    behave(wire)
    process = psutil.Process(larder.pid)
    limit = process.num_fds() + 10
    process.rlimit(resource.RLIMIT_NOFILE, (limit, limit))

    with Crowd(larder.port, 50), Crowd(larder.http_port, 20):
        larder.wait_for_log("Too many open files")
        cpu = larder.cpu_seconds()
        time.sleep(1)  # the span over which the server's CPU is measured
        assert larder.cpu_seconds() - cpu < 0.2
        assert larder.log.count("Too many open files") < 10
        behave(wire)
    behave(cleanup(larder.connect()))


def test_a_step_of_the_wall_clock_neither_expires_nor_revives(start_larder, cleanup, tmp_path):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    if not libraries:
        raise Missing("libfaketime is not installed")
    offset = tmp_path / "offset"
    offset.write_text("+0")
    faked = {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    wire = cleanup(start_larder(env=faked).connect())

    def step_to(seconds):
        (tmp_path / "next").write_text(f"{seconds:+}")
        (tmp_path / "next").replace(offset)
        eventually(lambda: abs(int(wire.stats()["time"]) - time.time() - seconds) < 60, what="the step")

    def seconds_left(key):
        return int(wire.ask(f"mg {key} t").removeprefix(b"HD t"))

    wire.set("lasting", "v", ttl=1000)
    wire.set("brief", "v", ttl=1)
    step_to(86_400)
    assert 900 < seconds_left("lasting") <= 1000
    wire.set("absolute", "v", ttl=int(time.time()) + 86_400 + 1000)
    assert 900 < seconds_left("absolute") <= 1000

    wire.set("straddling", "v", ttl=2)
    eventually(lambda: wire.get("brief") is None)
    step_to(-86_400)
    assert wire.get("brief") is None
    eventually(lambda: wire.get("straddling") is None)
    assert 900 < seconds_left("lasting") <= 1000


@pytest.mark.parametrize("command", [b"get", b"gets", b"gat 100", b"gats 100"])
def test_one_command_reads_10000_of_the_longest_keys(larder, cleanup, command):
    wire = cleanup(larder.connect())
    keys = [b"%0250d" % n for n in range(10_000)]
    stored = {key: key[-5:] for key in keys[::2]}
    wire.send(b"".join(b"set %b 0 0 5 noreply\r\n%b\r\n" % item for item in stored.items()))
    # All is sent before anything is read, as clients do it.
    wire.send(b"%b %b\r\n" % (command, b" ".join(keys)))
    assert list(wire.values().items()) == list(stored.items())


def test_the_longest_lines_leave_no_memory_behind_in_any_worker(start_larder, cleanup):
    workers = 8
    larder = start_larder("-m", MEMORY, "-t", workers)
    wires = [cleanup(larder.connect()) for _ in range(workers)]
    for wire in wires * 2:
        assert wire.get_many(*[b"k" * 250] * 16_000) == {}
    fill(wires[0], b"filler", 4000)
    assert_within_bound(larder)


def test_shifting_value_sizes_strands_no_memory(start_larder, cleanup):
    larder = start_larder("-m", MEMORY)
    wire = cleanup(larder.connect())
    for phase, size in enumerate([200, 10_000, 900_000, 3000, 70_000, 200]):
        keys = fill(wire, b"%d" % phase, size)
        held = sum(len(wire.get_many(*keys[start : start + 50])) for start in range(0, len(keys), 50))
        assert held * size > MEMORY * MIB * 0.6, f"{held} values of {size} B"
    assert_within_bound(larder)


def with_files(start_larder, folder, *flags):
    config = f"""
        [backend.files]
        type = "directory"
        path = "{folder}"

        [route.files]
        key = "f{{id:int}}"
        backend = "files"
        ttl = "1h"
    """
    return start_larder("-m", MEMORY, *flags, config=config)


def test_a_prefetch_of_half_a_million_keys_stays_within_memory(start_larder, cleanup, tmp_path):
    larder = with_files(start_larder, tmp_path)
    wire = cleanup(larder.connect())
    fill(wire, b"filler", 4000)
    assert wire.ask(b"prefetch " + b" ".join(b"f%d" % n for n in range(500_000))) == b"OK"
    assert larder.route_stat("files", "prefetch_dropped") > 0
    assert_within_bound(larder)


def test_replies_that_waited_for_a_load_leave_no_large_buffer(start_larder, cleanup, tmp_path):
    workers = 12
    larder = with_files(start_larder, tmp_path, "-t", workers)
    wires = [cleanup(larder.connect()) for _ in range(workers)]
    wires[0].set("medium", LARGE[:7000])
    for wire in wires:
        assert list(wire.get_many("f1", *["medium"] * 1000)) == [b"medium"]
    fill(wires[0], b"filler", 4000)
    assert_within_bound(larder)


def test_prepending_to_a_huge_value_does_not_hold_it_twice(start_larder, cleanup):
    larder = start_larder("-m", MEMORY, "-I", "32m")
    wire = cleanup(larder.connect())
    fill(wire, b"filler", 4000)
    assert wire.set("huge", LARGE * 30) == b"STORED"
    assert wire.ask("prepend huge 0 0 5\r\nfirst") == b"STORED"
    assert wire.get("huge") == b"first" + LARGE * 30
    assert_within_bound(larder)
