"""Real clients, unchanged, doing real work, with MySQL and S3 behind the cache."""

import datetime
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bmemcached
import meta_memcache as meta
import pymemcache
import pytest
from django.core.cache.backends.memcached import PyMemcacheCache
from pymemcache import serde

import harness

POSTERS = {f"posters/{n}.jpg": random.Random(n).randbytes(20_000 * n) for n in range(1, 9)}
POSTERS["posters/large.jpg"] = random.Random(0).randbytes(3 << 20)


@pytest.fixture(scope="module")
def config(sql_server, s3_server):
    database, bucket = sql_server.create_database(), s3_server.create_bucket()
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(50), age INT)")
    database.insert("users", [(n, f"Zoë {n}", 20 + n) for n in range(100)])
    for key, body in POSTERS.items():
        bucket.put(key, body)

    def route(name, key, backend, *more):
        lines = [f"[route.{name}]", f'key = "{key}"', f'backend = "{backend}"', 'ttl = "1h"', 'wait = "20s"']
        return "\n".join([*lines, *more, ""])

    users = 'table = "users"'
    return "".join(
        [
            database.backend("db"),
            bucket.backend("media"),
            route("posters", "posters/{name}", "media"),
            route("users", "user:{id:int}", "db", users, 'select = ["name", "age"]'),
            route("names", "name:{id:int}", "db", users, 'select = "name"', 'type = "str"'),
            route("ages", "age:{id:int}", "db", users, 'select = "age"', 'type = "int"'),
            route("django", ":1:name:{id:int}", "db", users, 'select = "name"', 'type = "str"'),
            route("meta", "raw:{id:int}", "db", users, 'select = "name"', "flags = 16"),
        ]
    )


@pytest.fixture
def cache(start_larder, config):
    return start_larder(config=config)


def use_pymemcache(client):
    assert json.loads(client.get("user:7")) == {"name": "Zoë 7", "age": 27}
    assert client.get_many([*POSTERS, "posters/none.jpg", "user:999", "unrouted"]) == POSTERS

    client.set("k", "1")
    assert (client.incr("k", 41), client.add("k", "x", noreply=False)) == (42, False)
    value, token = client.gets("k")
    assert (value, client.cas("k", "new", token), client.cas("k", "newer", token)) == (b"42", True, False)

    client.set("name:3", "overridden")
    assert client.get("name:3") == b"overridden"
    client.delete("name:3")
    assert client.get("name:3") == "Zoë 3".encode()


@pytest.mark.parametrize("kind", [pymemcache.Client, pymemcache.PooledClient])
def test_pymemcache_finds_localhost(cache, kind):
    use_pymemcache(kind(("localhost", cache.port)))


def test_pymemcache_hashes_over_two_servers(start_larder, config):
    nodes = [start_larder(config=config) for _ in range(2)]
    client = pymemcache.HashClient([node.address for node in nodes])
    use_pymemcache(client)
    assert client.get_many([f"age:{n}" for n in range(100)]) == {
        f"age:{n}": b"%d" % (20 + n) for n in range(100)
    }
    held = [node.route_stat("ages", "items") for node in nodes]
    assert sum(held) == 100 and min(held) > 0


def test_pymemcache_over_tls(start_larder, config, certificates):
    cache = start_larder(*certificates.flags, config=config)
    use_pymemcache(pymemcache.Client(("localhost", cache.port), tls_context=certificates.context()))


def test_pymemcache_over_a_unix_socket(start_larder, config):
    use_pymemcache(pymemcache.Client(str(start_larder(config=config, unix=True).socket_path)))


def test_a_pool_of_threads_loses_no_increment(cache):
    client = pymemcache.PooledClient(cache.address, default_noreply=False)
    client.set("visits", 0)

    def visit(n):
        client.incr("visits", 1)
        return client.get(f"age:{n % 100}")

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(visit, range(800))) == [b"%d" % (20 + n % 100) for n in range(800)]
    assert client.get("visits") == b"800"


@pytest.mark.parametrize("codec", [serde.pickle_serde, serde.compressed_serde], ids=["pickle", "compressed"])
def test_pymemcaches_serdes(cache, codec):
    client = cache.client(serde=codec)
    loaded = {"name:7": "Zoë 7", "age:7": 27, "posters/1.jpg": POSTERS["posters/1.jpg"]}
    assert client.get_many(loaded) == loaded
    stored = {"date": datetime.date(2001, 2, 3), "text": "é" * 5000, "number": 2**70, "bytes": b"\r\n"}
    assert client.set_many(stored) == []
    assert client.get_many(stored) == stored


def test_pymemcaches_own_integration_suite(larder, tmp_path):
    suite = Path(pymemcache.__file__).parent / "test/test_integration.py"
    options = ["--server", harness.HOST, "--port", str(larder.port), "-k", "not tls"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", suite, *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]


def test_django(cache):
    django = PyMemcacheCache(cache.hostport, {})
    assert django.get("name:7") == "Zoë 7"
    assert django.get_many(["name:1", "name:2", "name:999"]) == {"name:1": "Zoë 1", "name:2": "Zoë 2"}
    assert django.get_or_set("name:999", "nobody") == "nobody"

    django.set("session", {"user": 7}, timeout=40 * 86400)
    assert (django.touch("session", 100), django.get("session")) == (True, {"user": 7})
    django.set("session", "gone at once", timeout=0)
    assert django.get("session") is None

    assert (django.add("hits", 1), django.add("hits", 5)) == (True, False)
    assert (django.incr("hits", 9), django.decr("hits")) == (10, 9)
    django.clear()
    assert (django.get("hits"), django.get("name:7")) == (None, "Zoë 7")


def test_a_binary_client_with_sasl(start_larder, config, tmp_path):
    passwords = tmp_path / "passwords"
    passwords.write_text("zulip:correct horse\n")
    cache = start_larder("-S", config=config, env={"MEMCACHED_SASL_PWDB": str(passwords)})

    for credentials in [(), ("zulip", "wrong")]:
        with pytest.raises(bmemcached.exceptions.MemcachedException):
            bmemcached.Client([cache.hostport], *credentials).get("age:7")

    client = bmemcached.Client([cache.hostport], "zulip", "correct horse")
    assert client.stats()[cache.hostport]["curr_items"] == b"0", "nothing was loaded for the others"
    assert client.get("age:7") == 27
    assert client.get_multi(["age:1", "age:999", "age:2"]) == {"age:1": 21, "age:2": 22}
    assert client.set_multi({"a": [1, 2], "b": "text"}) == []
    assert client.get_multi(["a", "b"]) == {"a": [1, 2], "b": "text"}
    _, token = client.gets("b")
    assert (client.cas("b", "new", token), client.cas("b", "newer", token)) == (True, False)
    assert (client.incr("n", 5, default=10), client.incr("n", 5)) == (10, 15)


def test_meta_memcache(cache):
    client = meta.CacheClient.cache_client_from_servers(
        servers=[meta.ServerAddress(*cache.address)],
        connection_pool_factory_fn=meta.connection_pool_factory_builder(recv_timeout=30),
    )
    assert client.get("raw:7") == "Zoë 7".encode()
    keys = [meta.Key(f"raw:{n}") for n in (1, 999, 2)]
    assert list(client.multi_get(keys).values()) == ["Zoë 1".encode(), None, "Zoë 2".encode()]
    # A routed key is loaded instead of leased.
    assert client.get_or_lease("raw:8", meta.LeasePolicy()) == "Zoë 8".encode()
    assert client.get_or_lease("report", meta.LeasePolicy()) is None

    assert client.set("report", {"rows": 3}, ttl=100)
    value, token = client.get_cas("report")
    assert value == {"rows": 3}
    assert client.set("report", "new", ttl=100, cas_token=token)
    assert not client.set("report", "newer", ttl=100, cas_token=token)

    # After an invalidation one reader is told to refresh it, and the others get the old value.
    assert client.delete("report", stale_policy=meta.StalePolicy(mark_stale_on_deletion_ttl=30))
    assert (client.get("report"), client.get("report")) == (None, "new")
    counts = [client.delta_initialize_and_get("n", 5, initial_value=10, initial_ttl=100) for _ in range(2)]
    assert counts == [10, 15]
