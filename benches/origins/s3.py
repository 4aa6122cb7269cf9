"""Larder beside memcached, pymemcache and boto3, with S3 30 ms away.

cargo build --release && LARDER_BIN=target/release/larder scripts/python benches/origins/s3.py
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from pymemcache.client.base import Client

import harness

DELAY = 0.030
PAGE = 30
CROWD = 200
PAUSE_AFTER_LOGIN = 0.250
ROUTES = """
[route.users]
key = "user:{id:int}"
backend = "db"
table = "users"
select = "password"
ttl = "5m"
prefetch = ["recs:{id}"]

[route.recs]
key = "recs:{id:int}"
backend = "media"
object = "recs/{id}.json"
ttl = "1d"
prefetch = [{ each = "$.posters[*]", key = "posters/{value}" }]

[route.posters]
key = "posters/{name}"
backend = "media"
ttl = "7d"
"""


def run_proxy(target: int, pipe: Connection) -> None:
    with harness.Proxy(target, delay=DELAY) as proxy:
        pipe.send(proxy.port)
        while text := pipe.recv():
            pipe.send(proxy.count(text))


class Distance:
    """The delaying proxy, in a process of its own so that it shares no GIL with the clients."""

    def __init__(self, target: int) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        self._process = spawn.Process(target=run_proxy, args=(target, theirs), daemon=True)
        self._process.start()
        self.port: int = self._pipe.recv()

    def reads_of(self, key: str) -> int:
        self._pipe.send(f"/{key}".encode())
        return int(self._pipe.recv())

    def close(self) -> None:
        self._pipe.send(None)
        self._process.join()


class Movies:
    """The origins: for each user a row, a list of recommendations, and a page of posters."""

    def __init__(self, bucket: harness.Bucket, database: harness.Database, users: int) -> None:
        rng = random.Random(1)
        self.pages = [[f"posters/{user}-{n}.jpg" for n in range(PAGE)] for user in range(users)]
        # The median is 180 KB, and 4% are over 1 MiB.
        sizes = {key: int(180_000 * rng.lognormvariate(0, 1)) for page in self.pages for key in page}
        self.posters = {key: rng.randbytes(min(size, 4 << 20)) for key, size in sizes.items()}
        for key, body in self.posters.items():
            bucket.put(key, body)
        for user, page in enumerate(self.pages):
            names = [key.removeprefix("posters/") for key in page]
            bucket.put(f"recs/{user}.json", json.dumps({"posters": names}))
        database.execute("CREATE TABLE users (id INT PRIMARY KEY, password VARCHAR(64))")
        database.insert("users", [(user, "hash") for user in range(users)])

    def milliseconds(self, read: Callable[[Sequence[str]], dict[str, bytes]], page: Sequence[str]) -> float:
        started = time.perf_counter()
        found = read(page)
        took = time.perf_counter() - started
        assert found == {key: self.posters[key] for key in page}, "a poster is missing or wrong"
        return took * 1000


class CacheAside:
    """What an application does with memcached: read, fetch what missed, write it back."""

    def __init__(self, memcached: harness.Memcached, bucket: str, port: int) -> None:
        self._s3 = harness.aws_client("s3", f"http://{harness.HOST}:{port}")
        self._bucket = bucket
        self._client = Client(memcached.address, no_delay=True)
        self._threads = ThreadPoolExecutor(PAGE)

    def fetch(self, key: str) -> bytes:
        return bytes(self._s3.get_object(Bucket=self._bucket, Key=key)["Body"].read())

    def _read(
        self, keys: Sequence[str], fetch_all: Callable[[list[str]], Iterator[bytes]]
    ) -> dict[str, bytes]:
        found: dict[str, bytes] = self._client.get_many(keys)
        missing = [key for key in keys if key not in found]
        fetched = dict(zip(missing, fetch_all(missing), strict=True))
        self._client.set_many(fetched)
        return found | fetched

    def with_threads(self, keys: Sequence[str]) -> dict[str, bytes]:
        return self._read(keys, lambda missing: self._threads.map(self.fetch, missing))

    def in_a_loop(self, keys: Sequence[str]) -> dict[str, bytes]:
        return self._read(keys, lambda missing: map(self.fetch, missing))

    def flush(self) -> None:
        self._client.flush_all(noreply=False)


def stampede(address: tuple[str, int], read: Callable[[Any], object]) -> None:
    together = threading.Barrier(CROWD)

    def join(_: int) -> None:
        with contextlib.closing(Client(address)) as client:
            client.version()
            together.wait()
            assert read(client)

    with ThreadPoolExecutor(CROWD) as threads:
        list(threads.map(join, range(CROWD)))


def set_then_get(address: tuple[str, int]) -> Iterator[float]:
    """With pymemcache's defaults: `noreply`, and Nagle's algorithm on."""
    client = Client(address)
    for n in range(50):
        started = time.perf_counter()
        client.set("session", n)
        assert client.get("session") == b"%d" % n
        yield (time.perf_counter() - started) * 1000


def spread(samples: Sequence[float]) -> str:
    digits = 0 if min(samples) >= 10 else 2
    low, median, high = (f"{pick(samples):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{median} ms ({low} to {high})"


def report(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def cold_pages(movies: Movies, larder: harness.Larder, aside: CacheAside) -> None:
    client = larder.client()
    ours, threads = [], []
    for page in [movies.pages[0], *movies.pages]:
        client.flush_all()
        ours.append(movies.milliseconds(client.get_many, page))
        aside.flush()
        threads.append(movies.milliseconds(aside.with_threads, page))
    loop = movies.milliseconds(aside.in_a_loop, movies.pages[0])
    report(
        "First cold page, opening its connections", f"{threads[0]:.0f} ms with threads", f"{ours[0]:.0f} ms"
    )
    theirs = f"{spread(threads[1:])} with threads; {loop:.0f} ms in a loop"
    report(f"Cold page of {PAGE} posters", theirs, spread(ours[1:]))


def pages_after_login(movies: Movies, larder: harness.Larder, aside: CacheAside) -> None:
    client = larder.client()
    client.flush_all()
    aside.flush()
    hits_before = larder.route_stat("posters", "hits")
    ours, theirs = [], []
    for user, page in enumerate(movies.pages):
        asked = time.perf_counter()
        assert client.get(f"user:{user}") == b"hash"
        time.sleep(max(0, asked + PAUSE_AFTER_LOGIN - time.perf_counter()))
        ours.append(movies.milliseconds(client.get_many, page))
        theirs.append(movies.milliseconds(aside.with_threads, page))
    hits = f"{larder.route_stat('posters', 'hits') - hits_before} of {len(movies.posters)} hits"
    report(
        f"The page {PAUSE_AFTER_LOGIN * 1000:.0f} ms after login", spread(theirs), f"{spread(ours)}, {hits}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=15, help="pages to time; each has posters of its own")
    pages = parser.parse_args().pages
    with contextlib.ExitStack() as stack:
        bucket = stack.enter_context(harness.MinIO()).create_bucket()
        database = stack.enter_context(harness.start_sql_server()).create_database()
        movies = Movies(bucket, database, pages)
        distance = stack.enter_context(contextlib.closing(Distance(bucket.server.port)))
        config = bucket.backend(port=distance.port) + database.backend("db") + ROUTES
        larder = stack.enter_context(harness.Larder("-m", 1024, config=config))
        memcached = stack.enter_context(harness.Memcached("-m", 1024))
        aside = CacheAside(memcached, bucket.name, distance.port)
        assert larder.client().get("recs:-1") is None and aside.fetch("recs/0.json")

        report("Median (range)", f"memcached {memcached.stats()['version']} and boto3", "Larder")
        report("---", "---", "---")
        cold_pages(movies, larder, aside)
        pages_after_login(movies, larder, aside)

        theirs, ours = "posters/crowd-a.jpg", "posters/crowd-b.jpg"
        for key in (theirs, ours):
            bucket.put(key, bytes(180_000))
        stampede(
            memcached.address, lambda client: client.get(theirs) or client.set(theirs, aside.fetch(theirs))
        )
        stampede(larder.address, lambda client: client.get(ours))
        report(
            f"S3 reads when {CROWD} clients miss one key",
            *(str(distance.reads_of(k)) for k in (theirs, ours)),
        )

        report(
            "`set`, then `get`", *(spread(list(set_then_get(cache.address))) for cache in (memcached, larder))
        )


if __name__ == "__main__":
    main()
