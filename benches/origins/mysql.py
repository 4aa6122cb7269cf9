"""Larder on MySQL, beside the same work done by hand with pymemcache, pymysql and memcached.

    cargo build --release
    LARDER_BIN=target/release/larder scripts/python benches/origins/mysql.py [PART...]

The parts are preload, multi-get, single-gets, freshness and millions; the default is all.
Every value that is timed is also checked. A figure is the median of its runs.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pymysql

from harness import Database, Larder, MariaDB, Memcached, MySQL, eventually

ROWS = 200_000
MANY_ROWS = 2_000_000
MEMORY_MIB = 1024
MIB = 1 << 20
RUNS = 3
KEYS_IN_A_GET = 500
COMMITS = 1000

Reader = Callable[[Sequence[int]], dict[str, bytes]]


def password(user: int) -> bytes:
    """As long as a bcrypt hash."""
    return b"%060d" % user


def create_users(database: Database, count: int) -> Database:
    database.execute("CREATE TABLE users (id BIGINT PRIMARY KEY, password VARCHAR(100) NOT NULL)")
    database.execute("CREATE TABLE numbers (n INT PRIMARY KEY)")
    database.insert("numbers", ((n,) for n in range(2000)))
    with database.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SET sql_log_bin = 0")
        cursor.execute(
            "INSERT INTO users SELECT id, LPAD(id, 60, '0') FROM (SELECT a.n * 2000 + b.n AS id "
            "FROM numbers a JOIN numbers b WHERE a.n * 2000 < %s) ids ORDER BY id",
            [count],
        )
    return database


def start_mysql() -> MySQL:
    """With room for the tables in memory, so that no read waits for the disk."""
    return MySQL("--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=1G")


def start_with_route(database: Database, route: str, *flags: object) -> Larder:
    """Without TLS, as pymysql connects."""
    backend = f"""
        [backend.db]
        type = "mysql"
        url = "{database.url()}?ssl-mode=disabled"
    """
    return Larder("-m", MEMORY_MIB, *flags, config=backend + route)


def start_larder(database: Database, settings: str = "") -> Larder:
    route = f"""
        [route.users]
        key = "user:{{id:int}}"
        backend = "db"
        table = "users"
        select = "password"
        ttl = "1h"
        {settings}
    """
    return start_with_route(database, route)


def wait_for_feed(route: str, *nodes: Larder) -> None:
    eventually(lambda: all(node.route_stats(route)["feed_state"] == "live" for node in nodes))


def through_larder(larder: Larder) -> Reader:
    client = larder.client(no_delay=True)
    return lambda users: dict(client.get_many([f"user:{user}" for user in users]))


def cache_aside(memcached: Memcached, database: Database) -> Reader:
    """What an application writes today: get, one SELECT for the misses, and set without waiting."""
    client, cursor = memcached.client(no_delay=True), database.connect().cursor()

    def read(users: Sequence[int]) -> dict[str, bytes]:
        found: dict[str, bytes] = client.get_many([f"user:{user}" for user in users])
        if missing := [user for user in users if f"user:{user}" not in found]:
            cursor.execute("SELECT id, password FROM users WHERE id IN %s", [missing])
            loaded = {f"user:{user}": value.encode() for user, value in cursor.fetchall()}
            client.set_many(loaded, expire=3600, noreply=True)
            found |= loaded
        return found

    return read


def report(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def start_table(*headings: str) -> None:
    print()
    report(*headings)
    report(*["---"] * len(headings))


def p50_and_p99(delays_ms: Sequence[float]) -> str:
    return f"{statistics.median(delays_ms):.1f} ms, {statistics.quantiles(delays_ms, n=100)[98]:.1f} ms"


def chosen_parts(description: str | None, names: list[str]) -> list[str]:
    """The parts that the command line names, or else all."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parts = parser.parse_args().parts or names
    if unknown := set(parts) - set(names):
        parser.error(f"no such part: {', '.join(unknown)}")
    return parts


def preload(database: Database, count: int, runs: int) -> None:
    def check(client: Any) -> None:
        sample = random.Random(1).sample(range(count), 1000)
        assert all(client.get(f"user:{user}") == password(user) for user in sample)

    def with_larder() -> tuple[float, int, int]:
        with start_larder(database, "preload = true") as larder:
            larder.wait_until_ready()
            assert larder.route_stat("users", "items") == count
            check(larder.client())
            return larder.route_stat("users", "preload_ms") / 1000, larder.peak_rss(), larder.stat("bytes")

    def by_hand() -> tuple[float, int, int]:
        with Memcached("-m", MEMORY_MIB) as memcached, database.connect() as connection:
            client, cursor = memcached.client(no_delay=True), connection.cursor(pymysql.cursors.SSCursor)
            started = time.perf_counter()
            cursor.execute("SELECT id, password FROM users")
            while rows := cursor.fetchmany(2000):
                client.set_many({f"user:{user}": value for user, value in rows}, expire=3600, noreply=True)
            client.version()  # answered only after every set
            took = time.perf_counter() - started
            check(client)
            return took, memcached.peak_rss(), memcached.stat("bytes")

    results = [sorted(side() for _ in range(runs))[runs // 2] for side in (with_larder, by_hand)]
    report(f"Preload {count:,} rows", *(f"{took:.2f} s" for took, _, _ in results))
    report(
        "... peak RSS (items)", *(f"{rss / MIB:.0f} MiB ({held / MIB:.0f} MiB)" for _, rss, held in results)
    )


def cold_reads(database: Database, work: str, *, connections: int, keys_in_a_get: int, keys: int) -> None:
    users = random.Random(2).sample(range(ROWS), keys)
    gets = [users[start : start + keys_in_a_get] for start in range(0, keys, keys_in_a_get)]
    expected = {f"user:{user}": password(user) for user in users}

    def rate(readers: list[Reader]) -> float:
        with ThreadPoolExecutor(connections) as pool:
            started = time.perf_counter()
            shares = list(pool.map(lambda n: list(map(readers[n], gets[n::connections])), range(connections)))
            took = time.perf_counter() - started
        assert {key: value for share in shares for found in share for key, value in found.items()} == expected
        return keys / took

    def with_larder() -> float:
        with start_larder(database) as larder:
            return rate([through_larder(larder) for _ in range(connections)])

    def by_hand() -> float:
        with Memcached("-m", MEMORY_MIB) as memcached:
            return rate([cache_aside(memcached, database) for _ in range(connections)])

    rates = (statistics.median(side() for _ in range(RUNS)) for side in (with_larder, by_hand))
    report(work, *(f"{keys_a_second:,.0f} keys/s" for keys_a_second in rates))


def freshness(database: Database, server: str) -> None:
    """From the return of a commit until both nodes give the new value."""

    def measure(nodes: list[Reader], invalidate: Callable[[str], object]) -> str:
        rng, delays = random.Random(3), []
        with database.connect() as connection, connection.cursor() as cursor:
            for _ in range(COMMITS):
                user, value = rng.randrange(2000), rng.randbytes(30).hex() + str(time.time_ns())
                # Twice, or cache-aside's unacknowledged `set` could land after the delete, and stay.
                assert all(read([user]) for read in nodes * 2)
                cursor.execute("UPDATE users SET password = %s WHERE id = %s", [value, user])
                committed = time.perf_counter()
                invalidate(f"user:{user}")
                for read in nodes:
                    while read([user]) != {f"user:{user}": value.encode()}:
                        assert time.perf_counter() - committed < 10, "the old value stayed"
                        time.sleep(0.0001)
                delays.append(1000 * (time.perf_counter() - committed))
        return p50_and_p99(delays)

    with start_larder(database, "watch = true") as one, start_larder(database, "watch = true") as other:
        wait_for_feed("users", one, other)
        with_larder = measure([through_larder(one), through_larder(other)], lambda _: None)
    with Memcached() as first, Memcached() as second:
        clients = [first.client(no_delay=True), second.client(no_delay=True)]
        nodes = [cache_aside(first, database), cache_aside(second, database)]
        by_hand = measure(nodes, lambda key: [client.delete(key) for client in clients])
    report(
        f"Commit to new value on two nodes, {server} (p50, p99)",
        with_larder,
        f"{by_hand}, if the writer deletes",
    )


def large_update(database: Database) -> None:
    count = MANY_ROWS // 2
    with start_larder(database, "watch = true") as larder:
        wait_for_feed("users", larder)
        started = time.perf_counter()
        database.execute("UPDATE users SET password = REVERSE(CONCAT('x', password)) WHERE id < %s", [count])
        committed = time.perf_counter()
        eventually(lambda: larder.route_stat("users", "feed_invalidations") == count, 120)
        behind, rss = time.perf_counter() - committed, larder.peak_rss() / MIB
    work = f"Follow an UPDATE of {count:,} rows that took {committed - started:.1f} s"
    report(work, f"{behind:.1f} s, peak RSS {rss:.0f} MiB", "no equivalent")


def main() -> None:
    parts = chosen_parts(__doc__, ["preload", "multi-get", "single-gets", "freshness", "millions"])
    start_table("Work", "Larder", "memcached and application code")
    with start_mysql() as server:
        database = create_users(server.create_database(), ROWS)
        if "preload" in parts:
            preload(database, ROWS, RUNS)
        if "multi-get" in parts:
            work = f"Cold multi-gets of {KEYS_IN_A_GET} keys, 4 connections"
            cold_reads(database, work, connections=4, keys_in_a_get=KEYS_IN_A_GET, keys=ROWS // 2)
        if "single-gets" in parts:
            cold_reads(
                database, "Cold single gets, 64 connections", connections=64, keys_in_a_get=1, keys=12_800
            )
        if "freshness" in parts:
            freshness(database, "MySQL")
            with MariaDB() as other:
                freshness(create_users(other.create_database(), 2000), "MariaDB")
        if "millions" in parts:
            database = create_users(server.create_database(), MANY_ROWS)
            preload(database, MANY_ROWS, 1)
            large_update(database)


if __name__ == "__main__":
    main()
