"""Three nodes pooled as memcached's are. One is killed, and no wrong value is served."""

import contextlib

import pymemcache
import pytest

import harness
from harness import eventually

ROWS = 300
KEYS = [f"user:{n}" for n in range(ROWS)]
ROUTE = """
[route.users]
key = "user:{id:int}"
backend = "db"
table = "users"
select = "name"
ttl = "1h"
wait = "10s"
watch = true
"""


def through_twemproxy(nodes, cleanup):
    nutcracker = harness.find_program("nutcracker")
    proxy = cleanup(harness.Server())
    pool = {
        "listen": proxy.hostport,
        "hash": "md5",
        "distribution": "ketama",
        "auto_eject_hosts": "true",
        "server_failure_limit": 1,
        "server_retry_timeout": 600_000,
    }
    lines = ["pool:", *(f"  {name}: {value}" for name, value in pool.items()), "  servers:"]
    # Named, so that the ring does not depend on which ports were free.
    lines += [f"    - {node.hostport}:1 node{n}" for n, node in enumerate(nodes)]
    (proxy.folder / "pool.yml").write_text("\n".join(lines) + "\n")
    proxy.launch([nutcracker, "-c", "pool.yml", "-a", harness.HOST, "-s", harness.free_port()])
    return pymemcache.Client(proxy.address, timeout=30)


def through_hash_client(nodes, cleanup):
    return pymemcache.HashClient(
        [node.address for node in nodes], retry_attempts=0, dead_timeout=600, timeout=30
    )


@pytest.mark.parametrize("connect", [through_twemproxy, through_hash_client])
def test_losing_a_node_serves_no_wrong_value(connect, database, start_larder, cleanup):
    def table(version):
        return {key: f"{version} {n}".encode() for n, key in enumerate(KEYS)}

    def has_all(version, may_also_be=()):
        """Whether a round of reads is complete. A read may fail or miss, but never be wrong."""
        found = {}
        for start in range(0, ROWS, 30):
            with contextlib.suppress(pymemcache.MemcacheError, OSError):
                found |= client.get_many(KEYS[start : start + 30])
        allowed = [table(each) for each in (version, *may_also_be)]
        assert [key for key, value in found.items() if all(value != rows[key] for rows in allowed)] == []
        return found == table(version)

    database.execute("CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(20))")
    database.insert("users", enumerate(table("first").values()))
    nodes = [start_larder(config=database.backend() + ROUTE) for _ in range(3)]
    for node in nodes:
        eventually(lambda node=node: node.route_stats("users")["feed_state"] == "live")
    client = connect(nodes, cleanup)

    assert has_all("first")
    held = [node.route_stat("users", "items") for node in nodes]
    assert sum(held) == ROWS and min(held) > 0

    nodes.pop().kill()
    eventually(lambda: has_all("first"), what="the survivors to load the lost keys")
    assert sum(node.route_stat("users", "items") for node in nodes) == ROWS

    # The keys that moved are kept fresh by their new owners.
    database.execute("UPDATE users SET name = CONCAT('second ', id)")
    eventually(lambda: has_all("second", may_also_be=["first"]))
    assert has_all("second")
