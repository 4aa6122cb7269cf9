"""Preloading tables, and sharing queries between connections."""

import pytest

from harness import Fault, eventually
from mysql_routes import create_users, passwords, route, users_route, wait_for_feed


def cached_keys(larder, prefix):
    with larder.connect() as wire:
        return {line.split()[1].decode() for line in wire.listing(f"keys {prefix}")}


def test_a_preloaded_table_answers_without_the_origin(each_database, start_larder):
    create_users(each_database, 10_000)
    each_database.execute("INSERT INTO users VALUES (-1, NULL), (-2, 'pw-2')")
    larder = start_larder(config=each_database.backend() + users_route(preload=True))
    larder.wait_until_ready()
    stats = larder.route_stats("users")
    assert (stats["preload_state"], stats["preload_keys"], stats["items"]) == ("done", "10001", "10001")
    each_database.execute("DROP TABLE users")
    expected = passwords([-2, *range(10_000)])
    assert larder.client().get_many(expected) == expected


TABLES = {
    "an index in another order": ("a VARCHAR(9), b INT, PRIMARY KEY (b, a)", lambda n: (f"x{n % 7}", n // 7)),
    "text in mixed case": ("a VARCHAR(9) PRIMARY KEY, b INT", lambda n: (f"{'aB'[n % 2]}{n}", 0)),
    "an enum": ("a ENUM('z','m','a'), b INT, PRIMARY KEY (a, b)", lambda n: ("zma"[n % 3], n)),
    "the largest integers": ("a BIGINT UNSIGNED, b INT, UNIQUE (a)", lambda n: (2**64 - 1 - n, 0)),
    "no index": ("a VARCHAR(9), b INT", lambda n: (f"x{n % 7}", n)),
}


@pytest.mark.parametrize("kind", TABLES)
def test_paging_misses_no_row(each_database, start_larder, kind):
    columns, make_key = TABLES[kind]
    each_database.execute(f"CREATE TABLE t (v INT, {columns})")
    each_database.insert("t", ((n, *make_key(n)) for n in range(9000)))
    config = each_database.backend() + route("t", "t:{a}:{b:int}", table="t", select="v", preload=True)
    larder = start_larder(config=config)
    larder.wait_until_ready()
    expected = {"t:{}:{}".format(*make_key(n)): b"%d" % n for n in range(9000)}
    assert cached_keys(larder, "t:") == set(expected)
    assert larder.client().get_many(expected) == expected


def test_large_rows_are_preloaded_and_oversized_ones_skipped(database, start_larder):
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, data LONGBLOB)")
    database.insert(
        "t", [(1, b"a"), (2, b"b" * 20_000), (3, b"c" * 500_000), (4, b"d" * 2_000_000), (5, b"e")]
    )
    config = route("t", "t:{id:int}", table="t", select="data", preload=True, max_size="1MiB")
    larder = start_larder(config=database.backend() + config)
    larder.wait_until_ready()
    assert cached_keys(larder, "t:") == {"t:1", "t:2", "t:3", "t:5"}
    assert larder.client().get("t:3") == b"c" * 500_000


def test_a_preload_never_overwrites_a_newer_write_or_delete(database, start_larder, start_proxy):
    create_users(database, 4000)
    proxy = start_proxy(database.server.port)
    # Past the login and the schema, and well before the first page ends.
    proxy.fail(Fault.HANG, after=20_000)
    larder = start_larder(config=database.backend(port=proxy.port) + users_route(preload=True))
    eventually(lambda: proxy.held)
    client = larder.client()
    assert larder.stat("ready") == 0
    client.set("user:3990", b"written")
    database.execute("UPDATE users SET password = 'new' WHERE id = 3991")
    client.delete("user:3991")
    proxy.heal()
    larder.wait_until_ready()
    assert client.get_many(["user:3990", "user:3991"]) == {"user:3990": b"written", "user:3991": b"new"}


def test_a_preload_resumes_after_a_failure(database, start_larder, start_proxy):
    create_users(database, 40_000)
    proxy = start_proxy(database.server.port)
    # No connection lives long enough to carry the whole table, so starting again would never end.
    proxy.fail(Fault.CUT, after=300_000)
    larder = start_larder(config=database.backend(port=proxy.port) + users_route(preload=True))
    eventually(lambda: larder.route_stats("users")["preload_state"] == "done", 60)
    assert proxy.connections > 2
    assert larder.route_stat("users", "items") == 40_000


def test_a_preload_waits_for_an_origin_that_is_down_at_start_up(database, start_larder, start_proxy):
    create_users(database, 100)
    proxy = start_proxy(database.server.port)
    proxy.fail(Fault.REFUSE)
    larder = start_larder(config=database.backend(port=proxy.port) + users_route(preload=True))
    eventually(lambda: larder.route_stats("users")["preload_state"] == "retrying")
    assert larder.client().set("plain", b"works")
    proxy.heal()
    eventually(lambda: larder.route_stat("users", "items") == 100)


def test_a_preload_runs_again_before_ttl(database, start_larder):
    create_users(database, 100)
    larder = start_larder(config=database.backend() + users_route(preload=True, ttl="2s"))
    larder.wait_until_ready()
    database.execute("INSERT INTO users VALUES (100, 'pw100')")
    eventually(lambda: larder.route_stat("users", "preload_passes") >= 3)
    eventually(lambda: cached_keys(larder, "user:") == set(passwords(range(101))))


def test_a_table_does_not_expire_all_at_once(database, start_larder):
    create_users(database, 2000)
    larder = start_larder(config=database.backend() + users_route(preload=True))
    larder.wait_until_ready()
    left = [int(line.split()[3]) for line in larder.connect().listing("keys user:")]
    assert max(left) <= 3600 and len(set(left)) > 30


def test_a_preload_stops_rather_than_evict_its_own_rows(database, start_larder):
    create_users(database, 30_000)
    database.execute(
        "CREATE TABLE wide (id INT PRIMARY KEY, v TEXT) SELECT id, REPEAT('x', 1000) v FROM users"
    )
    config = route("wide", "w:{id:int}", table="wide", select="v", preload=True, max_size="1MiB")
    larder = start_larder("-m", 16, config=database.backend() + config)
    larder.wait_until_ready()
    assert larder.route_stats("wide")["preload_state"] == "full"
    assert 5000 < larder.route_stat("wide", "items") < 30_000
    assert larder.route_stat("wide", "evictions") < 1000
    assert larder.client().get("w:29999") == b"x" * 1000


def test_a_watched_route_warms_itself_again(each_database, start_larder):
    create_users(each_database, 500)
    larder = start_larder(config=each_database.backend() + users_route(preload=True, watch=True))
    wait_for_feed(larder)
    eventually(lambda: len(cached_keys(larder, "user:")) == 500)
    each_database.execute("INSERT INTO users VALUES (500, 'pw500')")
    eventually(lambda: "user:500" in cached_keys(larder, "user:"))
    purges = larder.route_stat("users", "feed_purges")
    each_database.execute("ALTER TABLE users ADD COLUMN age INT FIRST")
    eventually(lambda: larder.route_stat("users", "feed_purges") > purges)
    eventually(lambda: len(cached_keys(larder, "user:")) == 501)
    assert larder.route_stat("users", "misses") == 0


def test_single_misses_from_many_clients_share_queries(database, start_larder, start_proxy, cleanup):
    create_users(database, 200)
    proxy = start_proxy(database.server.port)
    larder = start_larder(config=database.backend(port=proxy.port) + users_route())
    assert larder.client().get("user:199") == b"pw199"
    wires = [cleanup(larder.connect()) for _ in range(128)]
    proxy.delay = 0.02
    for n, wire in enumerate(wires):
        wire.send(f"get user:{n}\r\n")
    assert [wire.values() for wire in wires] == [{b"user:%d" % n: b"pw%d" % n} for n in range(128)]
    assert larder.route_stat("users", "origin_requests") <= 64
