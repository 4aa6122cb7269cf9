"""Times pymemcache's `get`, one at a time, on Larder and on memcached in turn. Linux, two cores or more.

LARDER_BIN=target/release/larder MEMCACHED=/path/to/memcached scripts/python benches/clients/round_trip.py
"""

import os
import statistics
import time
from pathlib import Path

import harness
from harness.caches import Cache

ROUNDS = 9
TURN_SECONDS = 0.2
KEYS = [f"user:{n}" for n in range(1000)]


def threads(server: Cache) -> list[Path]:
    return list(Path(f"/proc/{server.pid}/task").iterdir())


def cpu_seconds(server: Cache) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads(server)) / 1e9


def take_turn(server: Cache, cores: set[int], work_seconds: float) -> tuple[float, float]:
    """A round trip and the server's CPU for it, in µs. The client works for a while between requests."""
    for thread in threads(server):
        os.sched_setaffinity(int(thread.name), cores)
    client = server.client(timeout=None)
    client.set_many(dict.fromkeys(KEYS, b"v" * 100))
    cpu, start, count = cpu_seconds(server), time.perf_counter(), 0
    while (now := time.perf_counter()) < start + TURN_SECONDS:
        while work_seconds and time.perf_counter() < now + work_seconds:
            pass
        assert client.get(KEYS[count % len(KEYS)])
        count += 1
    cpu = cpu_seconds(server) - cpu
    client.close()
    return ((now - start) / count - work_seconds) * 1e6, cpu / count * 1e6


def main() -> None:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    cases = [
        ("On different cores", {first}, {second}, 0.0),
        ("Not pinned", {first, second}, {first, second}, 0.0),
        ("On the same core", {first}, {first}, 0.0),
        ("On different cores, 100 µs of work between requests", {first}, {second}, 100e-6),
    ]
    with (
        harness.Larder() as larder,
        harness.Larder("--busy-poll", 0) as sleeper,
        harness.Memcached() as memcached,
    ):
        print("| µs a round trip (of server CPU) | Larder | With `busy_poll = 0` | memcached | Ratio |")
        print("|---|---|---|---|---|")
        for name, client_cores, server_cores, work in cases:
            os.sched_setaffinity(0, client_cores)
            servers = [larder, sleeper, memcached]
            rounds = [[take_turn(server, server_cores, work) for server in servers] for _ in range(ROUNDS)]
            medians = [
                [statistics.median(figures) for figures in zip(*turns, strict=True)]
                for turns in zip(*rounds, strict=True)
            ]
            cells = " | ".join(f"{trip:.1f} ({cpu:.1f})" for trip, cpu in medians)
            print(f"| {name} | {cells} | **{medians[2][0] / medians[0][0]:.2f}** |")


if __name__ == "__main__":
    main()
