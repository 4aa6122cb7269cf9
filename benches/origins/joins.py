"""Watched joins on MySQL: how fresh they are, what they save, what a hit costs, and how fast they follow.

    cargo build --release
    LARDER_BIN=target/release/larder scripts/python benches/origins/joins.py [PART...]

The parts are freshness, workload, hits and lag; the default is all, which takes under two minutes.
"""

import contextlib
import itertools
import json
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pymysql.cursors import Cursor

from harness import Database, Larder, MariaDB, Wire
from mysql import (
    COMMITS,
    chosen_parts,
    p50_and_p99,
    report,
    start_mysql,
    start_table,
    start_with_route,
    wait_for_feed,
)

FEW_USERS = 1000
MANY_USERS = 20_000
FOLLOWS_EACH = 20
POSTS_EACH = 5
FEED_LENGTH = 20

OPERATIONS_A_SECOND = 1000
WRITE_SHARE = 0.05
WARM_UP_SECONDS = 2
WORKLOAD_SECONDS = 4

CONNECTIONS = 10
TURNS = 100

COMMITS_A_SECOND = 100
ROWS_IN_A_COMMIT = 100
LAG_SECONDS = 4

WATCH = 'ttl = "1h"\nwatch = true'
UNWATCHED = 'ttl = "1h"'


@dataclass(frozen=True)
class Route:
    name: str
    captures: str
    query: str

    def key(self, *values: object) -> str:
        return ":".join(map(str, (self.name, *values)))

    def start(self, database: Database, settings: str, *flags: object) -> Larder:
        route = f"""
            [route.{self.name}]
            key = "{self.key(self.captures)}"
            backend = "db"
            query = "{self.query}"
            rows = "all"
            {settings}
        """
        larder = start_with_route(database, route, *flags)
        if settings == WATCH:
            wait_for_feed(self.name, larder)
        return larder


# A post does not name the feeds that it belongs in, so Larder looks them up in `follows`.
FEED = Route(
    "feed",
    "{user:int}",
    "SELECT p.title FROM follows f JOIN posts p ON p.author = f.followee "
    f"WHERE f.follower = :user ORDER BY p.id DESC LIMIT {FEED_LENGTH}",
)
# A post names its one key.
LATEST = Route(
    "latest", "{user:int}", "SELECT title FROM posts WHERE author = :user ORDER BY id DESC LIMIT 5"
)
# A row names a group of keys: every page, or every spelling. So each hit checks a version stamp.
PAGES = Route(
    "posts",
    "{user:int}:{page:int}",
    "SELECT title FROM posts WHERE author = :user ORDER BY id DESC LIMIT 3 OFFSET :page",
)
EMAIL = Route("email", "{email}", "SELECT id FROM users WHERE email = :email")


class Network:
    """Users who post, and who each follow a few others at random."""

    def __init__(self, database: Database, users: int) -> None:
        self.database, self.users = database, range(users)
        rng = random.Random(1)
        follows = [(user, other) for user in self.users for other in rng.sample(self.users, FOLLOWS_EACH)]
        self.followers: list[list[int]] = [[] for _ in self.users]
        for follower, followee in follows:
            self.followers[followee].append(follower)
        self._titles = (f"Post number {n}" for n in itertools.count())

        for table in (
            "users (id INT PRIMARY KEY, email VARCHAR(100) NOT NULL UNIQUE)",
            "follows (follower INT, followee INT, PRIMARY KEY (follower, followee))",
            "posts (id INT AUTO_INCREMENT PRIMARY KEY, author INT, title VARCHAR(100), KEY (author))",
        ):
            database.execute(f"CREATE TABLE {table}")
        database.insert("users", ((user, f"user{user}@example.com") for user in self.users))
        database.insert("follows", sorted(follows))
        database.execute("CREATE INDEX followee ON follows (followee)")
        with self.writer() as cursor:
            self.post(cursor, [*self.users] * POSTS_EACH)
        database.execute("ANALYZE TABLE users, follows, posts")

    @contextlib.contextmanager
    def writer(self) -> Iterator[Cursor]:
        with self.database.connect() as connection, connection.cursor() as cursor:
            yield cursor

    def post(self, cursor: Cursor, authors: Sequence[int]) -> str:
        """Commits a post by each author, and returns the title of the last."""
        rows = list(zip(authors, self._titles, strict=False))
        cursor.executemany("INSERT INTO posts (author, title) VALUES (%s, %s)", rows)
        return rows[-1][1]

    def feeds(self) -> list[list[str]]:
        """Every user's right feed, worked out without the route's query."""
        feeds: list[list[str]] = [[] for _ in self.users]
        for author, title in self.database.execute("SELECT author, title FROM posts ORDER BY id"):
            self.deliver(feeds, author, title)
        return feeds

    def deliver(self, feeds: list[list[str]], author: int, title: str) -> None:
        for follower in self.followers[author]:
            feeds[follower] = [title, *feeds[follower]][:FEED_LENGTH]


def titles(wire: Wire, key: str) -> list[str]:
    value = wire.get(key)
    assert value, f"{key} did not load"
    return list(json.loads(value))


def ms_until_first(wire: Wire, key: str, title: str, committed: float) -> float:
    """From a commit until a list starts with its post."""
    while titles(wire, key)[:1] != [title]:
        assert time.perf_counter() - committed < 30, "the old value stayed"
        time.sleep(0.0001)
    return 1000 * (time.perf_counter() - committed)


def paced(a_second: int, seconds: int) -> Iterator[int]:
    """Counts at a steady rate. After a slow step, it catches up."""
    started = time.perf_counter()
    for step in range(a_second * seconds):
        if (early := started + step / a_second - time.perf_counter()) > 0:
            time.sleep(early)
        yield step


def freshness(network: Network, server: str) -> None:
    """From the return of a post's commit until a follower's cached feed starts with it."""
    rng, delays = random.Random(2), []
    with FEED.start(network.database, WATCH) as larder, larder.connect() as wire, network.writer() as cursor:
        purges = larder.route_stat(FEED.name, "feed_purges")
        for author in rng.choices([user for user in network.users if network.followers[user]], k=COMMITS):
            key = FEED.key(rng.choice(network.followers[author]))
            assert titles(wire, key)
            title = network.post(cursor, [author])
            delays.append(ms_until_first(wire, key, title, time.perf_counter()))
        report(server, p50_and_p99(delays), larder.route_stat(FEED.name, "feed_purges") - purges)


def workload(network: Network, name: str, settings: str, *, purge: bool = False) -> None:
    """One client reads feeds, by Zipf's law, and posts as any user. Each policy gets the same requests.

    A read is stale if it lacks a post whose commit had returned, however recently.
    """
    rng, feeds = random.Random(3), network.feeds()
    popularity = list(itertools.accumulate(1 / (user + 1) for user in network.users))

    def statements() -> int:
        cursor.execute("SHOW GLOBAL STATUS LIKE 'Questions'")
        return int(cursor.fetchall()[0][1])

    def run(seconds: int) -> tuple[int, int, int]:
        reads = writes = stale = 0
        for _ in paced(OPERATIONS_A_SECOND, seconds):
            if rng.random() < WRITE_SHARE:
                author = rng.choice(network.users)
                network.deliver(feeds, author, network.post(cursor, [author]))
                if purge:
                    assert wire.ask(f"purge {FEED.name}:") == b"OK"
                writes += 1
            else:
                (user,) = rng.choices(network.users, cum_weights=popularity)
                stale += titles(wire, FEED.key(user)) != feeds[user]
                reads += 1
        return reads, writes, stale

    with (
        FEED.start(network.database, settings) as larder,
        larder.connect() as wire,
        network.writer() as cursor,
    ):
        assert all(titles(wire, FEED.key(user)) == feeds[user] for user in network.users)
        run(WARM_UP_SECONDS)
        hits, loads = (larder.route_stat(FEED.name, field) for field in ("hits", "loads"))
        before = statements()
        reads, writes, stale = run(WORKLOAD_SECONDS)
        # All that the server was asked, less the posts and the question itself, came from Larder.
        queries = statements() - before - writes - 1
        hits = larder.route_stat(FEED.name, "hits") - hits
        loads = larder.route_stat(FEED.name, "loads") - loads
        if settings == WATCH:
            time.sleep(0.1)
            assert all(titles(wire, FEED.key(user)) == feeds[user] for user in network.users)
    load = f"{1000 * queries / reads:.0f} ({1000 * loads / reads:.0f})"
    report(name, f"{hits / reads:.1%}", load, f"{stale} of {reads:,} ({stale / reads:.1%})")


def hit_cost(network: Network, route: Route, keys: list[str]) -> None:
    """Two servers differ only in `watch`, and take turns to answer every key. Every reply is checked."""
    random.Random(4).shuffle(keys)
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(route.start(network.database, settings, "-t", 1))
            for settings in (UNWATCHED, WATCH)
        ]
        pools = [[stack.enter_context(server.connect()) for _ in range(CONNECTIONS)] for server in servers]
        values: dict[bytes, bytes] = {}
        for pool, some in itertools.product(pools, chunks(keys, 100)):
            values |= pool[0].get_many(*some)
        assert len(values) == len(keys) and b"[]" not in values.values()

        def exchange(gets: list[list[str]]) -> tuple[bytes, bytes]:
            request = reply = b""
            for get in gets:
                request += f"get {' '.join(get)}\r\n".encode()
                for key in map(str.encode, get):
                    reply += b"VALUE %b 0 %d\r\n%b\r\n" % (key, len(values[key]), values[key])
                reply += b"END\r\n"
            return request, reply

        for shape, depth, keys_in_a_get in (("pipeline 16", 16, 1), ("32 keys a get", 1, 32)):
            exchanges = [
                exchange(chunks(some, keys_in_a_get)) for some in chunks(keys, depth * keys_in_a_get)
            ]
            loads = [server.route_stat(route.name, "loads") for server in servers]
            before = [server.cpu_seconds() for server in servers]
            for pool in pools * TURNS:
                for first in range(0, len(exchanges), CONNECTIONS):
                    in_flight = list(zip(pool, exchanges[first : first + CONNECTIONS], strict=False))
                    for wire, (request, _) in in_flight:
                        wire.send(request)
                    assert all(wire.read(len(reply)) == reply for wire, (_, reply) in in_flight)
            plain, watched = (
                1e9 * (server.cpu_seconds() - cpu) / (TURNS * len(keys))
                for server, cpu in zip(servers, before, strict=True)
            )
            assert loads == [server.route_stat(route.name, "loads") for server in servers], (
                "not all were hits"
            )
            work = f"`{route.key(route.captures)}`, {shape}"
            report(work, f"{plain:.0f} ns", f"{watched:.0f} ns", f"{watched / plain - 1:+.0%}")


def chunks(keys: list[str], size: int) -> list[list[str]]:
    return [keys[start : start + size] for start in range(0, len(keys), size)]


def lag(network: Network, name: str, route: Route, markers: range) -> None:
    """From the return of each commit in a stream until its last row shows.

    That row is by a marker: a user whose cached list no other row changes. With one list for all commits,
    a load for an early commit would show the later ones too, and hide the lag.
    """
    rng = random.Random(5)
    network.database.insert("follows", ((marker, marker) for marker in markers))
    with (
        route.start(network.database, WATCH) as larder,
        larder.connect() as wire,
        network.writer() as cursor,
        ThreadPoolExecutor(1) as reader,
    ):
        assert not any(titles(wire, route.key(marker)) for marker in markers)
        purges, cpu = larder.route_stat(route.name, "feed_purges"), larder.cpu_seconds()
        started, waits = time.perf_counter(), []
        for step in paced(COMMITS_A_SECOND, LAG_SECONDS):
            title = network.post(cursor, [*rng.sample(network.users, ROWS_IN_A_COMMIT - 1), markers[step]])
            key = route.key(markers[step])
            waits.append(reader.submit(ms_until_first, wire, key, title, time.perf_counter()))
        took = time.perf_counter() - started
        delays = [wait.result() for wait in waits]
        report(
            name,
            f"{len(delays) * ROWS_IN_A_COMMIT / took:,.0f}",
            p50_and_p99(delays),
            f"{delays[-1]:.1f} ms",
            f"{(larder.cpu_seconds() - cpu) / took:.0%}",
            larder.route_stat(route.name, "feed_purges") - purges,
        )


def main() -> None:
    parts = chosen_parts(__doc__, ["freshness", "workload", "hits", "lag"])
    with start_mysql() as server:
        if "freshness" in parts:
            start_table("Commit to fresh feed", "p50, p99", "Purges")
            freshness(Network(server.create_database(), FEW_USERS), "MySQL")
            with MariaDB() as other:
                freshness(Network(other.create_database(), FEW_USERS), "MariaDB")
        if "workload" in parts:
            start_table("Policy", "Hit ratio", "Queries for 1,000 reads (of which loads)", "Stale reads")
            network = Network(server.create_database(), FEW_USERS)
            workload(network, "`watch`", WATCH)
            workload(network, '`ttl = "1h"` alone', UNWATCHED)
            workload(network, '`ttl = "1s"` alone', 'ttl = "1s"')
            workload(network, "`purge` after each write", UNWATCHED, purge=True)
        if "hits" in parts or "lag" in parts:
            network = Network(server.create_database(), MANY_USERS)
        if "hits" in parts:
            start_table("Server CPU for a hit", "Without `watch`", "With", "Change")
            hit_cost(network, PAGES, [PAGES.key(user, user % 2) for user in network.users])
            hit_cost(network, EMAIL, [EMAIL.key(f"User{user}@Example.com") for user in network.users])
        if "lag" in parts:
            start_table(
                "New posts", "Rows a second", "Lag: p50, p99", "Last commit", "Larder's CPU", "Purges"
            )
            commits = COMMITS_A_SECOND * LAG_SECONDS
            markers = range(MANY_USERS, MANY_USERS + 2 * commits)
            lag(network, "Each names its key", LATEST, markers[:commits])
            lag(network, f"One join from about {FOLLOWS_EACH} feeds each", FEED, markers[commits:])


if __name__ == "__main__":
    main()
