"""MySQL behind a proxy that hangs, drips, cuts, resets and refuses, and MySQL restarting."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Fault, eventually
from mysql_routes import create_users, passwords, route, server_count, users_route

# Service is back within 5 s of the origin. The rest is for a busy machine.
RECOVERY = 10


def blob(n):
    return b"%04d" % n * 5000


@pytest.fixture
def proxy(database, start_proxy):
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, data BLOB)")
    database.insert("t", ((n, blob(n)) for n in range(100)))
    return start_proxy(database.server.port)


def blob_route(**settings):
    return route("t", "t:{id:int}", table="t", select="data", **settings)


@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.name)
def test_a_fault_gives_misses_and_then_passes(database, start_larder, proxy, fault):
    backend = database.backend(port=proxy.port) + 'timeout = "1s"\nmax_loads = 4\n'
    larder = start_larder(config=backend + blob_route(wait="200ms", missing_ttl="1h"))
    client = larder.client()
    eventually(lambda: client.get("t:0") == blob(0))

    # The fault strikes in the middle of a row, on more loads than there may be connections.
    proxy.fail(fault, after=10_000)
    for n in range(1, 9):
        assert client.get_many(["t:0", f"t:{n}"]) == {"t:0": blob(0)}
    eventually(lambda: larder.route_stat("t", "errors") >= 5)
    assert larder.route_stat("t", "items") == 1

    proxy.heal()
    expected = {f"t:{n}": blob(n) for n in range(100)}
    eventually(lambda: client.get("t:1") == blob(1), RECOVERY)
    eventually(lambda: client.get_many(expected) == expected)
    assert proxy.open_connections <= 5
    assert database.server.PASSWORD not in larder.log


def test_a_dead_origin_is_not_hammered(database, start_larder, proxy):
    larder = start_larder(config=database.backend(port=proxy.port) + blob_route())
    client = larder.client()
    assert client.get("t:0") == blob(0)
    proxy.fail(Fault.RESET)
    eventually(lambda: client.get("t:1") is None and "backend db is down" in larder.log)
    before = proxy.connections
    assert [client.get(f"t:{n}") for n in range(1, 500)] == [None] * 499
    assert proxy.connections - before < 30
    larder.wait_for_log(f"cannot reach MySQL at 127.0.0.1:{proxy.port}")
    proxy.heal()
    eventually(lambda: client.get("t:1") == blob(1), RECOVERY)


def test_connections_that_died_while_idle_cost_no_miss(database, start_larder, proxy):
    larder = start_larder(config=database.backend(port=proxy.port) + blob_route())
    client = larder.client()
    for n in range(5):
        assert client.get(f"t:{n}") == blob(n)
        proxy.drop_connections()
    assert larder.route_stat("t", "errors") == 0


def test_a_warm_lookup_is_one_round_trip(database, start_larder):
    create_users(database, 200)
    client = start_larder(config=database.backend() + users_route()).client()
    assert client.get("user:199") == b"pw199"
    counters = ("Com_admin_commands", "Com_stmt_prepare")
    before = [server_count(database, name) for name in counters]
    assert [client.get(key) for key in passwords(range(100))] == list(passwords(range(100)).values())
    assert all(server_count(database, name) - was < 20 for name, was in zip(counters, before, strict=True))


def test_the_server_stops_a_query_that_larder_has_given_up(each_database, start_larder):
    create_users(each_database, 3)
    config = each_database.backend() + 'timeout = "500ms"\n' + users_route()
    config += route("slow", "slow:{n:int}", query="SELECT password FROM users WHERE SLEEP(100) = :n")
    client = start_larder(config=config).client()
    assert client.get("slow:5") is None
    with each_database.connect() as connection, connection.cursor() as cursor:
        cursor.execute("LOCK TABLES users WRITE")
        assert client.get("user:1") is None
        running = (
            "SELECT 1 FROM information_schema.processlist WHERE user = 'larder' AND db = %s AND info > ''"
        )
        eventually(lambda: not each_database.execute(running, [each_database.name]))
    eventually(lambda: client.get("user:1") == b"pw1", RECOVERY)


def test_bad_keys_cannot_open_the_breaker(each_database, start_larder):
    each_database.execute("CREATE TABLE t (name VARCHAR(20) CHARACTER SET latin1, v TEXT, KEY (name))")
    each_database.insert(
        "t", [("twice", ""), ("twice", ""), ("big", "x" * 5000), *((n, n) for n in range(30))]
    )
    config = route("t", "t:{name}", table="t", select="v", max_size="1KiB")
    config += route("q", "q:{name}", query="SELECT v FROM t WHERE name = :name")
    config += route("r", "r:{pattern}", query="SELECT 'a' REGEXP :pattern")
    config += route("o", "o:{n:int}", query="SELECT 9223372036854775807 + :n")
    wire = start_larder(config=each_database.backend() + config).connect()
    for n, bad in zip(range(30), itertools.cycle(["t:🎬", "t:twice", "t:big", "q:🎬", "r:(", "o:5"])):
        assert [wire.get(bad) for _ in range(12)] == [None] * 12
        assert wire.get(f"t:{n}") == b"%d" % n


def test_a_cold_start_under_load_stays_within_max_loads(database, start_larder, start_proxy):
    create_users(database, 400)
    proxy = start_proxy(database.server.port, delay=0.005)
    config = route("q", "user:{id:int}", query="SELECT password FROM users WHERE id = :id")
    larder = start_larder(config=database.backend(port=proxy.port) + "max_loads = 4\n" + config)
    pages = [passwords(range(start, start + 20)) for start in range(0, 400, 20)]
    with ThreadPoolExecutor(20) as pool:
        for _ in range(2):
            assert list(pool.map(lambda page: larder.client().get_many(page), pages)) == pages
            larder.client().flush_all()
    # The check at start-up has a connection too.
    assert 2 <= proxy.peak_waiting <= 5 and proxy.connections <= 5


def test_a_restart_under_load(each_database, start_larder):
    create_users(each_database, 1000)
    larder = start_larder(config=each_database.backend() + users_route(wait="300ms", missing_ttl="1h"))
    done = threading.Event()

    def hammer(start):
        client, reads = larder.client(), 0
        while not done.wait(0.005):
            n = start + reads % 100
            client.delete(f"user:{n}")
            assert client.get(f"user:{n}") in (None, b"pw%d" % n)
            reads += 1
        return reads

    with ThreadPoolExecutor(4) as pool:
        readers = pool.map(hammer, range(0, 400, 100))
        try:
            eventually(lambda: larder.route_stat("users", "loads") > 50)
            each_database.server.stop()
            try:
                eventually(lambda: larder.route_stat("users", "errors"))
            finally:
                each_database.server.start()
            eventually(lambda: larder.client().get("user:999") == b"pw999", RECOVERY)
        finally:
            done.set()
        assert all(readers)
    assert larder.client().get_many(passwords(range(1000))) == passwords(range(1000))
