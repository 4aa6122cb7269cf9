"""Generated queries, random transactions and racing readers: at rest, every entry equals the database.

A purge or a miss would hide a stale entry. So each round starts with every key cached, changes only a few
rows of one or two tables, and is checked before the next. `WATCH_SEEDS="1 2 3"` tries other seeds.
"""

import contextlib
import json
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from generated_queries import DEFINITION, IDS, TABLES, generate_routes, row, transaction
from harness import eventually
from mysql_routes import Watcher, create_user, route

SEEDS = [int(seed) for seed in os.environ.get("WATCH_SEEDS", "20240301").split()]
ROUTES_OF_EACH_KIND = 3
ROUNDS = 36
READERS = 2
# While readers race, some rows are held up for this many seconds, so that the feed overtakes them.
SLOW_REPLY = 0.04


def rows_in(value):
    """A `query` route's array, or a `table` route's one object or miss, as a multiset of rows."""
    parsed = json.loads(value or "[]")
    return Counter(tuple(row.values()) for row in (parsed if isinstance(parsed, list) else [parsed]))


def feed_states(larder):
    return {state for name, state in larder.stats("routes").items() if name.endswith(":feed_state")}


class Oracle:
    """The database's answers. It prepares each query as Larder does: MySQL gets a few wrong with literals."""

    def __init__(self, cursor, routes):
        self.cursor = cursor
        values = {value for each in routes for parameters in each.keys.values() for value in parameters}
        self.variables = {value: f"@v{n}" for n, value in enumerate(values)}
        cursor.execute("SET NAMES utf8mb4 COLLATE utf8mb4_unicode_ci")
        for value, variable in self.variables.items():
            cursor.execute(f"SET {variable} = %s", [value])
        for each in routes:
            cursor.execute(f"PREPARE {each.name} FROM %s", [each.sql])

    def rows(self, each, key):
        self.cursor.execute(f"EXECUTE {each.name} USING {', '.join(map(self.variables.get, each.keys[key]))}")
        return Counter(self.cursor.fetchall())


class Trial:
    def __init__(self, watcher, proxy, oracle, rng):
        self.watcher, self.proxy, self.oracle, self.rng = watcher, proxy, oracle, rng
        self.readers = [watcher.larder.client(allow_unicode_keys=True) for _ in range(READERS)]
        # Each key's value and CAS at the last check. The CAS stays the same until the key is loaded again.
        self.entries = {}
        self.history = []
        # By kind of query: the entries that were checked, that were still cached, and that had a new value.
        self.checked, self.kept, self.changed = Counter(), Counter(), Counter()

    def check(self, routes):
        """Compares each key of `routes` with the database, and leaves it cached."""
        found = self.watcher.client.gets_many([key for each in routes for key in each.keys])
        for each in routes:
            for key in each.keys:
                value, cas = found.get(key, (None, None))
                assert rows_in(value) == self.oracle.rows(each, key), self.describe(each, key)
                if key in self.entries:
                    self.checked[each.kind] += 1
                    self.kept[each.kind] += cas is not None and cas == self.entries[key][1]
                    self.changed[each.kind] += rows_in(value) != rows_in(self.entries[key][0])
                self.entries[key] = value, cas

    def describe(self, each, key):
        with self.watcher.larder.connect() as wire:
            explanation = [line.decode() for line in wire.listing(f"explain {key}".encode())]
        return "\n".join([f"{key} ({each.kind}): {each.sql}", *explanation, "after", *self.history])

    @contextlib.contextmanager
    def racing_readers(self, keys):
        stopping, delays = threading.Event(), random.Random(self.rng.random())

        def read(client, rng):
            while not stopping.wait(0.001):
                client.get_many(rng.sample(keys, 8))

        self.proxy.reply_delay = lambda reply: delays.choice([0, SLOW_REPLY]) if b"out0" in reply else 0
        with ThreadPoolExecutor(READERS) as pool:
            tasks = [pool.submit(read, client, random.Random(self.rng.random())) for client in self.readers]
            try:
                yield
            finally:
                stopping.set()
            for task in tasks:
                task.result()
        self.proxy.reply_delay = None

    def play_round(self, routes, tables):
        affected = [each for each in routes if each.tables & set(tables)]
        transactions = [transaction(self.rng, tables) for _ in range(2)]
        self.history = [statement for statements in transactions for statement in statements]
        with self.racing_readers([key for each in affected for key in each.keys]):
            # The loads that the first transaction causes race the second.
            for statements in transactions:
                for statement in statements:
                    self.oracle.cursor.execute(statement)
                self.watcher.catch_up()
        # The feed may have applied the last mark in the middle of a batch, but not this one.
        self.watcher.catch_up()
        self.check(affected)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_entry_equals_the_database_at_rest(each_database, start_larder, start_proxy, cleanup, seed):
    database, rng = each_database, random.Random(seed)
    cursor = cleanup(database.connect()).cursor()
    routes, views = generate_routes(rng, ROUTES_OF_EACH_KIND)
    for table in TABLES:
        cursor.execute(f"CREATE TABLE {table} ({DEFINITION})")
        cursor.execute(f"INSERT INTO {table} VALUES {', '.join(row(rng, id) for id in rng.sample(IDS, 6))}")
    for view in views:
        cursor.execute(view)

    proxy = start_proxy(database.server.port)
    backend = create_user(database, "SELECT, SHOW VIEW, REPLICATION SLAVE, REPLICATION CLIENT ON *.*")
    # Without TLS, so that the proxy can tell rows from events.
    backend = backend.replace(f":{database.server.port}/", f":{proxy.port}/")
    backend = backend.removesuffix('"\n') + '?ssl-mode=disabled"\n'
    config = "".join(
        route(each.name, each.template, watch=True, writes=None, **each.settings) for each in routes
    )

    def start_and_wait(**options):
        """Learning the plans of so many routes takes longer on a busy machine than a `Watcher` waits."""
        larder = start_larder(**options)
        eventually(lambda: feed_states(larder) == {"live"}, 120, interval=0.2, what="every feed to be live")
        return larder

    watcher = Watcher(start_and_wait, database, config, backend=backend)

    trial = Trial(watcher, proxy, Oracle(cursor, routes), rng)
    trial.check(routes)
    for number in range(ROUNDS):
        # Changing both sides of a join at once makes a lookup see other rows than the change did.
        second = [rng.choice(TABLES)] if rng.random() < 0.2 else []
        trial.play_round(routes, [TABLES[number % len(TABLES)], *second])

    checked, kept, changed = (counts.total() for counts in (trial.checked, trial.kept, trial.changed))
    print(
        f"{len(routes)} routes, {len(trial.entries)} keys: {checked} checks, {kept} kept, {changed} changed"
    )
    trial.check(routes)
    # The test proves nothing if Larder drops everything, or if the changes alter no answers.
    assert kept > checked / 3 and changed > checked / 10
