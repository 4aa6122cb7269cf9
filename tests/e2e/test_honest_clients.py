"""Clients that pause, crawl or come in a crowd are served, as memcached serves them."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import HOST, Wire, eventually
from harness.caches import larder_binary
from harness.fake_s3 import Exchange, FakeS3
from harness.process import environment, free_port
from objects import MIB, cached, directory, is_within_memory_bound, poster, request, route
from test_careless_clients import LARGE, OUT_OF_MEMORY, assert_within_bound, fill

UPLOAD = b"set upload 0 0 1000000\r\n%b\r\n" % LARGE


@pytest.fixture
def connect(cleanup):
    return lambda larder, count: [cleanup(larder.connect()) for _ in range(count)]


@pytest.fixture
def s3(cleanup):
    return cleanup(FakeS3())


def narrow(wire):
    """Keeps the kernel from taking on the client's behalf what it has yet to read."""
    wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    return wire


@contextlib.contextmanager
def meanwhile(step):
    """Calls `step` with 0, 1, 2 and so on, 20 times a second, for however long the block takes."""
    done = threading.Event()

    def repeat():
        for number in itertools.count():
            step(number)
            if done.wait(0.05):
                return number + 1

    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(repeat)
        try:
            yield steps
        finally:
            done.set()
        steps.result()


def trickle(wires):
    """Keeps an upload going on each, by 100 bytes a step."""
    return meanwhile(lambda n: [wire.send(UPLOAD[100 * n : 100 * (n + 1)]) for wire in wires])


@pytest.mark.parametrize(("clients", "megabytes"), [(20, 64), (200, 1024)])
def test_clients_may_pause_inside_a_large_set(start_larder, connect, clients, megabytes):
    wires = connect(start_larder("-m", megabytes), clients)
    for wire in wires:
        wire.send(UPLOAD[:900_000])
    time.sleep(1.5)
    for wire in wires:
        wire.send(UPLOAD[900_000:])
    assert {wire.line() for wire in wires} == {b"STORED"}


def test_clients_may_pause_before_reading_a_large_reply(larder, connect):
    wires = [narrow(wire) for wire in connect(larder, 200)]
    values = {b"k%d" % n: poster(n, 1_000_000) for n in range(6)}
    assert {wires[0].set(*item) for item in values.items()} == {b"STORED"}
    for wire in wires:
        wire.send(b"get %b\r\n" % b" ".join(values))
    time.sleep(0.7)
    assert all(wire.values() == values for wire in wires)


def test_a_server_that_was_stopped_blames_no_client(larder, connect):
    """There are more uploads than there is room for, so their memory is wanted all along."""
    [wire, *wires] = connect(larder, 41)
    fill(wire, b"filler", 4000)
    with trickle(wires) as steps:
        eventually(lambda: int(wire.stats()["client_bytes"]) > 30_000_000)
        larder.signal(signal.SIGSTOP)
        time.sleep(2)
        larder.signal(signal.SIGCONT)

    def finish(wire):
        wire.send(UPLOAD[100 * steps.result() :])
        return wire.line()

    with ThreadPoolExecutor(len(wires)) as pool:
        assert set(pool.map(finish, wires)) == {b"STORED"}


def test_a_busy_crowd_with_large_values_is_served_without_an_error(larder):
    until = time.monotonic() + 4

    def work(seed):
        rng, hits = random.Random(seed), 0
        with contextlib.closing(larder.client()) as client:
            while time.monotonic() < until:
                assert client.set(f"k{rng.randrange(100)}", LARGE[: rng.randrange(100_000, 1_000_000)])
                found = client.get_many([f"k{n}" for n in rng.sample(range(100), 20)])
                assert all(LARGE.startswith(value) for value in found.values())
                hits += len(found)
        return hits

    with ThreadPoolExecutor(200) as pool:
        assert sum(pool.map(work, range(200))) > 0
    assert larder.stat("stall_kicks") == 0
    assert is_within_memory_bound(larder, 64)


@pytest.mark.parametrize("uploads", [20, 60])
def test_smaller_commands_do_not_wait_behind_slow_uploads(larder, connect, uploads):
    [wire, *wires] = connect(larder, uploads + 1)
    fill(wire, b"filler", 4000)
    with trickle(wires):
        eventually(lambda: int(wire.stats()["client_bytes"]) >= 20_000_000)
        # The uploads never finish, so a command that waited for one would fail.
        assert wire.set("medium", LARGE[:100_000]) == b"STORED"
        assert wire.get_many(*(b"%0250d" % n for n in range(1000)), "medium") == {b"medium": LARGE[:100_000]}


def test_a_stalled_upload_loses_its_value_and_keeps_its_connection(start_larder, connect):
    larder = start_larder("-m", 8, "-I", "4m")
    stalled, other = connect(larder, 2)
    value = LARGE * 4
    assert stalled.set("key", "old") == b"STORED"
    stalled.send(b"set key 0 0 %d\r\n%b" % (len(value), value[:1000]))
    eventually(lambda: int(other.stats()["client_bytes"]) >= len(value))
    assert other.set("other", value) == b"STORED"
    stalled.send(value[1000:] + b"\r\n")
    assert stalled.line() == OUT_OF_MEMORY
    assert stalled.get("key") is None
    assert other.stats()["store_no_memory"] == "1"


def test_only_a_reader_that_has_stopped_is_closed_and_only_when_its_memory_is_wanted(start_larder, connect):
    larder = start_larder("-I", "32m")
    slow, stopped, wire = (narrow(wire) for wire in connect(larder, 3))
    value = LARGE * 20
    for key, reader in [("slow", slow), ("stopped", stopped)]:
        assert wire.set(key, value) == b"STORED"
        assert reader.ask(f"get {key}").startswith(b"VALUE")
        assert wire.ask(f"delete {key}") == b"DELETED"

    def crawl(until):
        """Reads at 200 KB/s, which the kernel does not wake a writer for in five seconds."""
        pieces = []
        while not until():
            pieces.append(slow.read(20_000))
            time.sleep(0.1)
        return b"".join(pieces)

    end = time.monotonic() + 6
    read = crawl(lambda: time.monotonic() > end)
    assert larder.stat("stall_kicks") == 0
    with ThreadPoolExecutor(1) as pool:
        stored = pool.submit(wire.set, "third", value)
        read += crawl(stored.done)
    assert stored.result() == b"STORED"
    assert larder.stat("stall_kicks") == 1
    assert read + slow.read(len(value) - len(read)) == value
    assert len(stopped.rest()) < len(value)


def test_a_slow_reader_of_a_deleted_object_stops_no_load(start_larder, connect, tmp_path):
    (tmp_path / "posters").mkdir()
    files = {"film": LARGE * 15, "byte": b"1", "poster": LARGE[:180_000], "sequel": LARGE * 15}
    for name, content in files.items():
        (tmp_path / "posters" / name).write_bytes(content)
    reader, wire = connect(start_larder(config=directory(tmp_path) + route()), 2)
    fill(wire, b"filler", 4000)
    assert narrow(reader).ask("get posters/film").startswith(b"VALUE")
    assert wire.ask("delete posters/film") == b"DELETED"
    for name in ["byte", "poster", "sequel"]:
        assert wire.get(f"posters/{name}") == files[name]
    assert reader.read(15_000_000) == files["film"]


def test_readers_that_hold_all_the_room_stop_no_small_set_or_load(start_larder, connect, tmp_path):
    (tmp_path / "posters").mkdir()
    (tmp_path / "posters/a").write_bytes(poster(1))
    wire, *readers = connect(start_larder("-I", "16m", config=directory(tmp_path) + route()), 4)
    fill(wire, b"filler", 4000)
    for n in range(3):
        assert wire.set(f"film{n}", LARGE * 12) == b"STORED"
    for n, reader in enumerate(readers):
        assert narrow(reader).ask(f"get film{n}").startswith(b"VALUE")
    # They keep reading, but would need a minute to finish, so a command that waited for one would fail.
    with meanwhile(lambda _: [reader.read(10_000) for reader in readers]) as steps:
        assert wire.set("large", LARGE) == b"STORED"
        assert wire.get("posters/a") == poster(1)
    rest = (LARGE * 12)[10_000 * steps.result() :]
    assert all(reader.read(len(rest)) == rest for reader in readers)


def test_one_cold_get_may_be_larger_than_the_cache(start_larder, connect, tmp_path):
    (tmp_path / "posters").mkdir()
    keys = [f"posters/{n}" for n in range(150)]
    for key in keys:
        (tmp_path / key).write_bytes(LARGE)
    [wire] = connect(start_larder(config=directory(tmp_path) + route()), 1)
    fill(wire, b"filler", 4000)
    assert list(wire.get_many(*keys).values()) == [LARGE] * len(keys)


def test_even_if_its_first_key_is_slow(start_larder, connect, s3):
    s3.objects = {f"posters/{n}": LARGE[n:] for n in range(150)}
    s3.fail(lambda exchange: exchange.hold() if exchange.key == "posters/0" else exchange.serve())
    larder = start_larder(config=s3.backend() + 'timeout = "60s"\n' + route(wait="60s"))
    wire, other = connect(larder, 2)
    wire.send(f"get {' '.join(s3.objects)}\r\n")
    # The later values cannot be sent yet, and must not keep the memory that the rest need.
    eventually(lambda: len(set(s3.requests)) == 150, 50, what="the later keys to be asked for")
    # A value that was let go may be cached again by the time that its turn comes.
    assert other.set("posters/1", s3.objects["posters/1"]) == b"STORED"
    s3.heal()
    assert list(wire.values().items()) == [(key.encode(), value) for key, value in s3.objects.items()]


def test_browsers_that_keep_their_connections_leave_room_for_their_loads(start_larder, cleanup, tmp_path):
    (tmp_path / "posters").mkdir()
    larder = start_larder("-m", 16, config=directory(tmp_path) + route(publish=True), gateway=True)
    fill(cleanup(larder.connect()), b"filler", 4000, 20 * MIB)
    browsers = [cleanup(Wire((HOST, larder.gateway_port))) for _ in range(400)]
    for n in range(len(browsers)):
        (tmp_path / f"posters/{n}").write_bytes(poster(n))
    for n, browser in enumerate(browsers):
        browser.send(f"GET /posters/{n} HTTP/1.1\r\nHost: larder\r\n\r\n")
    assert {browser.line() for browser in browsers} == {b"HTTP/1.1 200 OK"}


@pytest.mark.parametrize("slow_loads", [2, 10])
def test_one_backend_does_not_wait_behind_another(start_larder, connect, s3, tmp_path, slow_loads):
    s3.objects = {f"films/{n}": bytes(9 * MIB) for n in range(slow_loads)}
    s3.fail(Exchange.drip)
    (tmp_path / "posters").mkdir()
    config = s3.backend("slow") + 'timeout = "60s"\n' + route("films", "films/{n}", backend="slow")
    [wire] = connect(start_larder(config=config + directory(tmp_path) + route()), 1)
    fill(wire, b"filler", 4000)
    assert wire.ask("prefetch " + " ".join(s3.objects)) == b"OK"
    eventually(lambda: int(wire.stats()["load_bytes"]) >= 18 * MIB)
    for size in [20_000, 3_000_000]:
        (tmp_path / f"posters/{size}").write_bytes(poster(1, size))
        assert wire.get(f"posters/{size}") == poster(1, size)


def test_loads_that_queue_for_a_hung_origin_leave_half_of_the_items(start_larder, connect, s3):
    s3.fail(Exchange.hold)
    larder = start_larder("-m", 16, config=s3.backend() + route(wait="100ms"))
    [wire] = connect(larder, 1)
    fill(wire, b"filler", 1000, total=20 * MIB)
    before = larder.stat("curr_items")
    for start in range(0, 32_000, 4000):
        assert wire.get_many(*(f"posters/{n}" for n in range(start, start + 4000))) == {}
    print(f"{larder.stat('curr_items') / before:.0%} of the items were kept")
    assert larder.stat("curr_items") > before / 2


def test_a_prefetch_rule_on_many_small_objects_stays_within_memory(start_larder, connect, tmp_path):
    (tmp_path / "posters").mkdir()
    (tmp_path / "posters/7").write_text("poster")
    (tmp_path / "list").write_text(json.dumps([{"i": 7}] * 61_000, separators=(",", ":")))
    rule = 'prefetch = [{ each = "$[*].i", key = "posters/{value}" }]\n'
    larder = start_larder(config=directory(tmp_path) + route() + route("lists", "l{name}") + rule)
    [wire] = connect(larder, 1)
    fill(wire, b"filler", 4000)
    assert wire.get("list")
    eventually(lambda: cached(larder, "posters/") == {"posters/7"})
    assert is_within_memory_bound(larder, 64)


def test_many_workers_stay_within_memory(start_larder, connect):
    larder = start_larder("-t", 128)
    wires = connect(larder, 128)
    fill(wires[0], b"filler", 4000)
    for wire in wires:
        assert wire.set("large", LARGE) == wire.set("medium", LARGE[:7000]) == b"STORED"
        assert len(wire.get_many(*["medium"] * 200, "large")) == 2
        fill(wire, b"more", 100, total=MIB // 4)
    assert_within_bound(larder)


def test_a_client_that_waits_for_a_load_is_not_idle(start_larder, connect, s3):
    s3.objects = {"posters/a": b"poster"}
    s3.fail(Exchange.hold)
    larder = start_larder("-o", "idle_timeout=1", config=s3.backend() + route(publish=True), gateway=True)
    waiting, idle = connect(larder, 2)
    waiting.send("get posters/a\r\n")
    with ThreadPoolExecutor(1) as pool:
        browser = pool.submit(request, larder.gateway_port, "/posters/a")
        assert idle.rest() == b""
        time.sleep(1)
        s3.heal()
        assert browser.result().body == b"poster"
    assert waiting.values() == {b"posters/a": b"poster"}
    assert waiting.rest() == b""


def test_a_lowered_limit_is_reached_in_the_background(start_larder, connect):
    [wire] = connect(start_larder("-m", 512), 1)
    fill(wire, b"filler", 4000, total=400 * MIB)
    wire.send("cache_memlimit 64\r\nset key 0 0 1\r\nv\r\nstats\r\n")
    assert (wire.line(), wire.line()) == (b"OK", b"STORED")
    stats = dict(line.split()[1:] for line in iter(wire.line, b"END"))
    # A worker that evicted it all by itself would not have got this far.
    assert int(stats[b"limit_maxbytes"]) == 64 * MIB < int(stats[b"memory_used"])
    eventually(lambda: int(wire.stats()["memory_used"]) <= 64 * MIB, 120)


def test_a_log_that_nobody_reads_stops_neither_clients_nor_a_stop(cleanup):
    reading, writing = os.pipe()
    cleanup(os.fdopen(reading, "rb"))
    log = cleanup(os.fdopen(writing, "wb", 0))
    log.write(bytes(fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)))
    address = (HOST, free_port())
    server = subprocess.Popen([larder_binary(), "-v", "-p", str(address[1])], stderr=log, env=environment())
    cleanup(contextlib.ExitStack()).callback(lambda: (server.kill(), server.wait()))

    def serves():
        with contextlib.suppress(ConnectionRefusedError), Wire(address) as wire:
            # Closing with a reply unread resets the connection, which -v logs.
            wire.send("mn\r\n")
            return wire.socket.recv(1) == b"M"

    eventually(serves)
    assert all(serves() for _ in range(200))
    server.terminate()
    assert server.wait(30) == 0


@pytest.mark.parametrize("port", ["tcp", "unix", "gateway"])
def test_an_unread_reply_arrives_intact_after_all_memory_has_turned_over(
    start_larder, cleanup, tmp_path, port
):
    """A value that is read often is sent by reference, so the kernel points at its pages until it is read."""
    larder = start_larder(
        "-m", 16, config=directory(tmp_path) + route(publish=True), gateway=True, unix=port == "unix"
    )
    wire, readers = cleanup(larder.connect()), []
    for seed, size in enumerate([60_000, 180_000, 1_000_000]):
        value = poster(seed, size)
        assert wire.set("posters/a", value) == b"STORED"
        assert all(wire.get("posters/a") == value for _ in range(40))
        if port == "gateway":
            reader = cleanup(Wire((HOST, larder.gateway_port)))
            reader.send("GET /posters/a HTTP/1.1\r\nHost: x\r\n\r\n")
        else:
            reader = cleanup(larder.connect())
            reader.send("get posters/a\r\n")
        assert reader.socket.recv(1, socket.MSG_PEEK)
        readers.append((reader, value))
    assert wire.set("posters/a", LARGE) == b"STORED"
    for size in [900_000, 50_000, 2000]:
        fill(wire, b"%d" % size, size, total=40 * MIB)
    for reader, value in readers:
        while reader.line() and port == "gateway":
            pass
        assert reader.read(len(value)) == value


def test_an_idle_server_seldom_wakes(larder, connect):
    [wire] = connect(larder, 1)
    fill(wire, b"filler", 4000)
    assert all(wire.get("nothing") is None for _ in range(1000))

    def wake_ups():
        statuses = (path.read_text() for path in Path(f"/proc/{larder.pid}/task").glob("*/status"))
        return sum(int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for status in statuses)

    def is_quiet():
        count, cpu, start = wake_ups(), larder.cpu_seconds(), time.monotonic()
        time.sleep(1)
        return (wake_ups() - count) / (time.monotonic() - start) < 7 and larder.cpu_seconds() - cpu < 0.05

    eventually(is_quiet)
