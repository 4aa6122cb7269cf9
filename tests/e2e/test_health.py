"""A route's one state, readiness, and routes that share an origin in trouble."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
import mysql_routes
from harness import Fault, eventually, run_larder
from harness.fake_s3 import FakeS3
from mysql_routes import create_users, users_route
from objects import directory, put_all, request, route

# A route's state turns within 20 s. The rest is for a busy machine.
TURN = 25


def is_healthy(larder, name):
    lines = request(larder.http_port, "/metrics").body.decode().splitlines()
    (value,) = (
        line.split()[1] for line in lines if line.startswith(f'larder_route_healthy{{route="{name}"}}')
    )
    return {0: False, 1: True}[float(value)]


def test_an_origin_that_stops_behind_a_warm_cache_shows_and_so_does_its_return(start_larder, cleanup):
    minio = cleanup(harness.MinIO())
    bucket = minio.create_bucket()
    bucket.put("posters/a", "poster")
    larder = start_larder(config=bucket.backend() + route(), http=True)
    assert larder.client().get("posters/a") == b"poster"
    assert is_healthy(larder, "posters")

    minio.kill()
    assert "Connection refused" in larder.wait_for_state("posters", "origin_down", TURN)
    assert not is_healthy(larder, "posters")
    shown = run_larder("stats", "-s", larder.hostport).stdout
    assert "origin down" in shown and "Connection refused" in shown
    assert larder.client().get("posters/a") == b"poster"
    eventually(lambda: not larder.client().get("posters/b") and larder.route_stat("posters", "breaker_open"))

    minio.start()
    assert larder.wait_for_state("posters", "ok", TURN) == ""
    assert is_healthy(larder, "posters") and not larder.route_stat("posters", "breaker_open")


def test_a_renamed_column_shows_with_or_without_reads(database, start_larder):
    create_users(database, 3)
    config = database.backend() + users_route(watch=True)
    config += mysql_routes.route("idle", "idle:{id:int}", query="SELECT password FROM users WHERE id = :id")
    config += mysql_routes.route("ids", "id:{id:int}", table="users", select="id")
    larder = start_larder(config=config, http=True)
    for name in ("users", "idle", "ids"):
        larder.wait_for_state(name, "ok")

    database.execute("ALTER TABLE users RENAME COLUMN password TO hash")
    assert larder.client().get("user:1") is None
    for name in ("users", "idle"):
        assert "correct the column's name" in larder.wait_for_state(name, "failing", TURN)
    assert [is_healthy(larder, name) for name in ("users", "idle", "ids")] == [False, False, True]

    database.execute("ALTER TABLE users RENAME COLUMN hash TO password")
    for name in ("users", "idle"):
        larder.wait_for_state(name, "ok", TURN)


def test_a_mistake_that_only_a_load_shows_stays_until_it_is_put_right(database, start_larder):
    create_users(database, 3)
    database.execute(
        "CREATE FUNCTION password_of(user INT) RETURNS TEXT READS SQL DATA "
        "RETURN (SELECT hash FROM users WHERE id = user)"
    )
    config = mysql_routes.route("q", "q:{id:int}", query="SELECT password_of(:id) AS password")
    larder = start_larder(config=database.backend() + config)
    larder.wait_for_state("q", "ok")
    assert larder.client().get("q:1") is None
    eventually(lambda: larder.route_stat("q", "errors") == 2, TURN, what="a second try, after a probe")
    larder.wait_for_state("q", "failing", 1)
    database.execute("ALTER TABLE users RENAME COLUMN password TO hash")
    larder.wait_for_state("q", "ok", TURN)


def test_a_key_that_fails_leaves_its_route_healthy(start_larder, tmp_path):
    (tmp_path / "big").write_bytes(bytes(2000))
    larder = start_larder(config=directory(tmp_path) + route(object="{name}", max_size="1KiB"))
    larder.wait_for_state("posters", "ok")
    assert [larder.client().get("posters/big") for _ in range(10)] == [None] * 10
    assert larder.route_stats("posters")["state"] == "ok"


def test_every_purge_of_a_route_is_logged_with_its_cause(database, watch):
    create_users(database, 4)
    users = watch(database, users_route(watch=True))
    for _ in range(3):
        users.run("TRUNCATE users")
    wire = users.larder.connect()
    assert [wire.ask(command) for command in ("purge user:", "purge user:1", "flush_all")] == [b"OK"] * 3
    users.larder.wait_for_log("purged route users: a client sent flush_all")
    assert [
        line.split("purged route users: ")[1]
        for line in users.larder.log.splitlines()
        if "purged route users" in line
    ] == [
        "the feed does not know what changed before it connected",
        *["DDL or TRUNCATE named its table"] * 3,
        "a client sent purge",
        "a client sent flush_all",
    ]


def test_a_node_that_starts_while_its_origin_is_down_gets_ready_and_stays_so(
    database, start_larder, start_proxy
):
    create_users(database, 100)
    proxy = start_proxy(database.server.port)
    proxy.fail(Fault.REFUSE)
    started = time.monotonic()
    larder = start_larder(config=database.backend(port=proxy.port) + users_route(preload=True), http=True)
    eventually(lambda: request(larder.http_port, "/readyz").status == 200, TURN, interval=0.1)
    assert time.monotonic() - started >= 10

    proxy.heal()
    eventually(lambda: not larder.stat("ready") or larder.route_stats("users")["preload_state"] == "done")
    assert larder.stat("ready") and larder.route_stat("users", "items") == 100


@pytest.fixture(params=["s3", "mysql"])
def behind_proxy(request, start_proxy):
    """A route `r` of `r:0` to `r:199`, one load each, and the proxy before its origin."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        put_all(bucket, {f"r:{n}": f"pw{n}" for n in range(200)})
        proxy = start_proxy(bucket.server.port)
        return bucket.backend(port=proxy.port) + 'timeout = "5m"\n' + route(
            "r", "r:{id:int}", wait="50ms"
        ), proxy
    database = request.getfixturevalue("database")
    create_users(database, 200)
    proxy = start_proxy(database.server.port)
    query = mysql_routes.route(
        "r", "r:{id:int}", query="SELECT password FROM users WHERE id = :id", wait="50ms"
    )
    return database.backend(port=proxy.port) + 'timeout = "5m"\n' + query, proxy


def test_loads_that_a_silent_hang_swallowed_do_not_keep_their_slots(start_larder, behind_proxy):
    config, proxy = behind_proxy
    client = start_larder(config=config).client()
    eventually(lambda: len(client.get_many([f"r:{n}" for n in range(50)])) == 50)

    proxy.fail(Fault.SWALLOW)
    assert client.get_many([f"r:{n}" for n in range(50, 150)]) == {}
    time.sleep(2)
    proxy.heal()
    # Without a second attempt, these would wait for the timeout of five minutes.
    eventually(lambda: client.get_many(["r:50", "r:199"]) == {"r:50": b"pw50", "r:199": b"pw199"}, 10)


def test_a_slow_query_is_not_mistaken_for_a_hang(database, start_larder):
    config = mysql_routes.route("slow", "slow:{n:int}", query="SELECT SLEEP(:n)")
    larder = start_larder(config=database.backend() + config)
    larder.wait_for_state("slow", "ok")
    with ThreadPoolExecutor(1) as pool:
        read, threads = pool.submit(larder.client().get, "slow:4"), set()
        running = "SELECT id FROM information_schema.processlist WHERE db = %s AND state = 'User sleep'"
        running += " AND time > 1"
        while not read.done():
            threads.update(database.execute(running, [database.name]))
            time.sleep(0.05)
    assert read.result() == b"0" and len(threads) == 1


def test_hanging_prefetches_do_not_fail_the_route_beside_them(start_larder, cleanup):
    s3 = cleanup(FakeS3())
    s3.objects = {f"posters/{n}": b"poster" for n in range(100)}
    s3.fail(lambda exchange: exchange.hold() if exchange.key.startswith("slow/") else exchange.serve())
    larder = start_larder(config=s3.backend() + 'timeout = "1s"\n' + route() + route("slow", "slow/{name}"))
    wire = larder.connect()
    for n in range(100):
        assert wire.ask(f"prefetch slow/{n}") == b"OK"
        if n % 25 == 24:
            assert wire.get(f"posters/{n}") == b"poster"
        time.sleep(0.05)
    assert [larder.route_stats(name)["state"] for name in ("posters", "slow")] == ["ok", "origin_down"]
    assert larder.route_stat("posters", "errors") == 0


def test_a_preload_ends_while_readers_keep_every_slot_busy(start_larder, bucket, start_proxy):
    put_all(bucket, {f"posters/{n}": "poster" for n in range(50)})
    proxy, done = start_proxy(bucket.server.port, delay=0.03), threading.Event()
    config = bucket.backend(port=proxy.port) + "max_loads = 8\n"
    config += route("busy", "busy/{name}") + route("other", "other/{name}")
    larder = start_larder(config=config)

    def read(reader):
        client = larder.client()
        while not done.is_set():
            client.get_many([f"busy/{reader}", f"other/{reader}"])

    with ThreadPoolExecutor(12) as pool:
        readers = pool.map(read, range(12))
        try:
            eventually(lambda: larder.route_stat("busy", "loads") > 50)
            larder.reload(config + route(preload=True))
            eventually(lambda: larder.route_stats("posters").get("preload_state") == "done", 30)
        finally:
            done.set()
        list(readers)
    assert larder.route_stat("posters", "items") == 50
