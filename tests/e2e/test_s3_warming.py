"""Preload, prefetch and reserves, with objects as the origin."""

import json

import pytest

from harness import Fault, eventually
from objects import MIB, cached, directory, poster, put_all, route

USERS = """
[route.users]
key = "user:{id:int}"
backend = "db"
table = "users"
select = "password"
ttl = "1h"
wait = "20s"
"""
RECS = route("recs", "recs:{id:int}", object="recs/{id}.json") + (
    'prefetch = [{ each = "$.posters[*]", key = "posters/{value}" }]\n'
)


@pytest.fixture
def users(database):
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, password VARCHAR(64))")
    database.insert("users", [(n, f"hash-{n:058}") for n in range(5000)])
    return database.backend("db") + USERS


def test_a_prefix_is_preloaded_past_the_first_page_of_its_listing(start_larder, bucket):
    objects = {f"recs/{n}.json": f"[{n}]" for n in range(1050)}
    put_all(bucket, objects | {"recs/007.json": "an alias", "recs/notes.txt": "", "other/1.json": ""})
    recs = route("recs", "recs:{id:int}", object="recs/{id}.json", preload=True)
    larder = start_larder(config=bucket.backend() + recs)
    larder.wait_until_ready()

    expected = {f"recs:{n}": b"[%d]" % n for n in range(1050)}
    assert cached(larder) == set(expected)
    assert larder.client().get_many(expected) == expected
    assert larder.route_stat("recs", "misses") == 0
    assert larder.route_stat("recs", "preload_keys") == 1050
    assert len(larder.connect().listing("origin_keys recs:104")) == 11


def test_a_directory_is_preloaded(start_larder, tmp_path):
    posters = {f"posters/{n % 7}/{n}": poster(n, 9000) for n in range(300)}
    for name, body in posters.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(body)
    larder = start_larder(config=directory(tmp_path) + route(preload=True))
    larder.wait_until_ready()

    assert larder.client().get_many(posters) == posters
    assert larder.route_stat("posters", "misses") == 0


def test_a_preload_outlasts_an_outage_and_spares_a_newer_write(start_larder, bucket, start_proxy):
    put_all(bucket, {f"posters/{n}": "origin" for n in range(20)})
    proxy = start_proxy(bucket.server.port)
    proxy.fail(Fault.REFUSE)
    larder = start_larder(config=bucket.backend(port=proxy.port) + route(preload=True))
    eventually(lambda: larder.route_stats("posters")["preload_state"] == "retrying")
    larder.client().set("posters/3", "written")

    proxy.heal()
    eventually(lambda: larder.route_stats("posters")["preload_state"] == "done")

    assert len(cached(larder)) == 20
    assert larder.client().get("posters/3") == b"written"


def test_a_preload_runs_again_without_downloading_what_has_not_changed(start_larder, bucket, start_proxy):
    put_all(bucket, {f"posters/{n}": poster(n, 200_000) for n in range(5)})
    proxy = start_proxy(bucket.server.port)
    larder = start_larder(config=bucket.backend(port=proxy.port) + route(preload=True, ttl="4s", stale="1h"))
    larder.wait_until_ready()
    downloaded = proxy.bytes_from_origin
    bucket.put("posters/added", "new")
    bucket.put("posters/4", "changed")

    eventually(lambda: "posters/added" in cached(larder) and larder.route_stat("posters", "unchanged") >= 5)
    assert proxy.bytes_from_origin - downloaded < 100_000
    # The listing's ETags tell what has not changed. The start-up check asks for the first object.
    assert [proxy.count(b"/posters/%d" % n) for n in range(1, 5)] == [1, 1, 1, 2]
    assert larder.client().get("posters/4") == b"changed"


def test_a_preload_that_does_not_fit_stops(start_larder, tmp_path):
    (tmp_path / "posters").mkdir()
    for n in range(100):
        (tmp_path / f"posters/{n}").write_bytes(bytes(MIB))
    larder = start_larder("-m", 32, config=directory(tmp_path) + route(preload=True, max_size="2MiB"))
    larder.wait_until_ready()

    assert larder.route_stats("posters")["preload_state"] == "full"
    assert larder.route_stat("posters", "items") > 10
    assert larder.route_stat("posters", "evictions") == 0


def test_a_preload_that_has_been_evicted_is_no_longer_done(start_larder, tmp_path):
    (tmp_path / "posters").mkdir()
    for n in range(100):
        (tmp_path / f"posters/{n}").write_bytes(poster(n))
    config = directory(tmp_path) + route(preload=True)
    larder = start_larder("-m", 16, "--eviction", "fifo", config=config)
    larder.wait_until_ready()
    client = larder.client()

    def state():
        """It is the same after the counters have been cleared."""
        before = larder.route_stats("posters")["preload_state"]
        assert larder.connect().ask("stats reset") == b"RESET"
        assert larder.route_stats("posters")["preload_state"] == before
        return before

    assert client.delete("posters/0")
    assert state() == "done"

    for n in range(400):
        client.set(f"other:{n}", poster(n, 100_000))
    assert state() == "evicted"

    client.flush_all()
    eventually(lambda: larder.route_stat("posters", "preload_passes") == 2)
    assert state() == "done"


def test_a_login_prefetches_the_posters_of_the_home_page(start_larder, bucket, users):
    posters = {f"posters/{n}.jpg": poster(n) for n in range(30)}
    recs = json.dumps({"posters": [f"{n}.jpg" for n in range(30)]})
    put_all(bucket, posters | {"recs/7.json": recs, "posters/unwanted.jpg": ""})
    larder = start_larder(config=bucket.backend() + users + 'prefetch = ["recs:{id}"]\n' + RECS + route())

    assert larder.client().get("user:7").endswith(b"07")
    eventually(lambda: cached(larder) == {"user:7", "recs:7", *posters})

    assert larder.client().get_many(posters) == posters
    stats = larder.route_stats("posters")
    assert [stats[name] for name in ("misses", "loads", "prefetch_issued", "prefetch_used")] == ["0"] + 3 * [
        "30"
    ]


def test_malformed_json_is_counted_and_still_served(start_larder, bucket):
    bucket.put("recs/7.json", '{"posters": [')
    larder = start_larder(config=bucket.backend() + RECS + route())

    assert larder.client().get("recs:7") == b'{"posters": ['
    eventually(lambda: larder.route_stat("recs", "prefetch_malformed") == 1)


def test_a_get_joins_the_prefetch_of_its_key(start_larder, bucket, start_proxy):
    bucket.put("posters/a", poster(1))
    proxy = start_proxy(bucket.server.port)
    larder = start_larder(config=bucket.backend(port=proxy.port) + route())
    wire = larder.connect()

    proxy.fail(Fault.HANG)
    assert wire.ask("prefetch posters/a") == b"OK"
    eventually(lambda: proxy.count(b"/posters/a"))
    wire.send("get posters/a\r\n")
    eventually(lambda: larder.route_stat("posters", "misses"))
    proxy.heal()

    assert wire.values() == {b"posters/a": poster(1)}
    assert larder.route_stat("posters", "loads") == 1


def test_reserved_rows_outlast_ten_cache_sizes_of_posters(start_larder, bucket, users):
    posters = {f"posters/{n}": poster(n, MIB // 2) for n in range(16)}
    put_all(bucket, posters)
    # Forty routes on the same objects make 320 MiB of distinct keys out of an 8 MiB bucket.
    copies = (route(f"copy{n}", f"{n}/{{name}}", object="posters/{name}", max_size="1MiB") for n in range(40))
    reserved = 'preload = true\nreserve = "4MiB"\nmax_size = "1MiB"\n'
    larder = start_larder("-m", 32, config=bucket.backend() + users + reserved + "".join(copies))
    larder.wait_until_ready()
    client = larder.client()

    for copy in range(40):
        for _ in range(2):  # the second read makes a poster worth more than an idle row
            assert len(client.get_many([f"{copy}/{n}" for n in range(16)])) == 16

    assert larder.stat("evictions") > 500
    assert len(client.get_many([f"user:{n}" for n in range(5000)])) == 5000
    assert larder.route_stat("users", "misses") == 0
