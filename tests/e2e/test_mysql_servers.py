"""Which server Larder talks to, and how much it asks of it: switchovers, replicas and full servers."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from harness import HOST, Fault, eventually, run_larder
from mysql_routes import create_user, create_users, passwords, route, server_count, users_route, wait_for_feed

SLOW_QUERY = route(
    "q", "user:{id:int}", query="SELECT password FROM users WHERE id = :id AND SLEEP(0.02) = 0"
)


def connections_of(database, user="larder"):
    sql = "SELECT COUNT(*) FROM information_schema.processlist WHERE user = %s AND db = %s"
    return database.execute(sql, [user, database.name])[0][0]


@pytest.mark.parametrize("kind", [harness.MySQL, harness.MariaDB])
def test_reads_and_the_feed_follow_a_switchover(kind, cleanup, start_larder, start_proxy):
    old, new = (cleanup(kind()).create_database("app") for _ in range(2))
    for database in (old, new):
        create_users(database, 3)
    proxy = start_proxy(old.server.port)
    watching = start_larder(config=old.backend(port=proxy.port) + users_route(watch=True))
    unwatching = start_larder(config=old.backend(port=proxy.port) + users_route(ttl="2s"))
    wait_for_feed(watching)
    clients = [watching.client(), unwatching.client()]
    assert [client.get("user:1") for client in clients] == [b"pw1"] * 2

    new.execute("UPDATE users SET password = 'new' WHERE id = 1")
    proxy.target = new.server.port
    eventually(lambda: [client.get("user:1") for client in clients] == [b"new"] * 2, 20)
    watching.wait_for_log(
        "purged route users: the feed has a gap: the backend's address has reached another server"
    )
    wait_for_feed(watching)
    assert clients[0].get("user:2") == b"pw2"
    new.execute("UPDATE users SET password = 'followed' WHERE id = 2")
    eventually(lambda: clients[0].get("user:2") == b"followed")
    eventually(lambda: connections_of(old) == 0)


def test_connections_that_are_replaced_purge_nothing(database, watch):
    create_users(database, 4)
    users = watch(database, users_route(watch=True))
    sql = "SELECT id FROM information_schema.processlist WHERE user = 'larder' AND db = %s"
    first = set(database.execute(sql, [database.name]))
    assert first
    eventually(lambda: not first & set(database.execute(sql, [database.name])), 20, interval=0.2)
    users.catch_up()
    assert users.purges() == 1 and "is down" not in users.larder.log


def replicate(source, replica):
    """Starts replication from where the source is now. The replica stays writable."""
    login = f"'{HOST}', {{0}}_PORT = {source.port}, {{0}}_USER = 'root'"
    if isinstance(source, harness.MariaDB):
        file, position, *_ = source.execute("SHOW MASTER STATUS")[0]
        word, change, start = "MASTER", "CHANGE MASTER", "START SLAVE"
    else:
        file, position, *_ = source.execute("SHOW BINARY LOG STATUS")[0]
        word, change, start = "SOURCE", "CHANGE REPLICATION SOURCE", "START REPLICA"
    place = f"{word}_LOG_FILE = '{file}', {word}_LOG_POS = {position}"
    replica.execute(f"{change} TO {word}_HOST = {login.format(word)}, {place}")
    replica.execute(start)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(harness.MariaDB, []), (harness.MySQL, ["--log-replica-updates=OFF"])],
    ids=["mariadb", "mysql"],
)
def test_a_replica_that_logs_no_changes_is_not_live(kind, flags, cleanup, start_larder):
    source, replica = (cleanup(kind(f"--server-id={n}", *flags)).create_database("app") for n in (1, 2))
    for database in (source, replica):
        create_users(database, 3)
    larder = start_larder(config=replica.backend() + users_route(watch=True, feed_down_ttl="1s"))
    wait_for_feed(larder)
    assert larder.client().get("user:1") == b"pw1"

    replicate(source.server, replica.server)
    source.execute("UPDATE users SET password = 'new' WHERE id = 1")
    assert re.search("--log-(slave|replica)-updates", larder.wait_for_state("users", "feed_down"))
    eventually(lambda: larder.client().get("user:1") == b"new")
    assert run_larder("check", "--config", larder.config_path).returncode == 1


def test_a_replica_that_logs_its_changes_is_followed(cleanup, start_larder):
    servers = (cleanup(harness.MariaDB(f"--server-id={n}", "--log-slave-updates")) for n in (1, 2))
    source, replica = (server.create_database("app") for server in servers)
    for database in (source, replica):
        create_users(database, 3)
    replicate(source.server, replica.server)
    replica.execute("SET GLOBAL read_only = ON")
    larder = start_larder(config=replica.backend() + users_route(watch=True))
    larder.wait_for_state("users", "ok")
    assert larder.client().get("user:1") == b"pw1"
    source.execute("UPDATE users SET password = 'new' WHERE id = 1")
    eventually(lambda: larder.client().get("user:1") == b"new")


def test_a_long_transaction_on_a_replica_without_gtids_holds_back_no_earlier_commit(cleanup, start_larder):
    servers = (cleanup(harness.MySQL(f"--server-id={n}", "--gtid-mode=OFF")) for n in (1, 2))
    source, replica = (server.create_database("app") for server in servers)
    for database in (source, replica):
        create_users(database, 3)
    larder = start_larder(config=replica.backend() + 'timeout = "1m"\n' + users_route(watch=True))
    wait_for_feed(larder)
    assert larder.client().get("user:1") == b"pw1"
    replicate(source.server, replica.server)
    replica.execute("STOP REPLICA SQL_THREAD")
    for n in (1, 2):
        source.execute(f"UPDATE users SET password = 'new' WHERE id = {n}")
    with replica.connect() as blocker, blocker.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT * FROM users WHERE id = 2 FOR UPDATE")
        replica.execute("START REPLICA SQL_THREAD")
        eventually(lambda: larder.client().get("user:1") == b"new")


def test_changes_made_while_the_binlog_was_off_are_made_up_for(cleanup, start_larder):
    database = cleanup(harness.MariaDB()).create_database()
    create_users(database, 3)
    larder = start_larder(config=database.backend() + users_route(watch=True))
    wait_for_feed(larder)
    assert larder.client().get("user:1") == b"pw1"
    database.server.restart("--skip-log-bin")
    larder.wait_for_log("the binlog, which is off")
    database.execute("UPDATE users SET password = 'new' WHERE id = 1")
    database.server.restart()
    wait_for_feed(larder)
    assert larder.client().get("user:1") == b"new"


def test_a_galera_node_that_logs_only_its_own_writes_is_not_live(cleanup, start_larder):
    server = harness.MariaDB(
        "--wsrep-on=ON",
        "--wsrep-new-cluster",
        "--wsrep-provider=/usr/lib/galera/libgalera_smm.so",
        "--wsrep-cluster-address=gcomm://",
        f"--wsrep-node-address={HOST}",
        f"--wsrep-provider-options=gmcast.listen_addr=tcp://{HOST}:{harness.free_port()};gcache.size=1M",
    )
    database = cleanup(server).create_database()
    create_users(database, 3)
    larder = start_larder(config=database.backend() + users_route(watch=True))
    assert "--log-slave-updates" in larder.wait_for_state("users", "feed_down")


def test_a_cascade_that_the_user_cannot_see_is_not_live(mariadb_server, start_larder):
    database = mariadb_server.create_database()
    database.execute("CREATE TABLE teams (id INT PRIMARY KEY)")
    database.execute(
        "CREATE TABLE users (id INT PRIMARY KEY, password INT REFERENCES teams (id) ON DELETE CASCADE)"
    )
    backend = create_user(database, "SELECT ON users", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")
    larder = start_larder(config=backend + users_route(watch=True))
    database.execute(larder.wait_for_state("users", "feed_down").split("; run ")[1])
    larder.wait_for_state("users", "ok")


def test_while_the_feed_is_down_a_revoked_password_soon_stops_working(
    each_database, start_larder, start_proxy
):
    create_users(each_database, 3)
    proxy = start_proxy(each_database.server.port)
    backend = create_user(each_database, "SELECT ON users").replace(
        str(each_database.server.port), str(proxy.port)
    )
    larder = start_larder(config=backend + users_route(watch=True, on_error="error"), gateway=True)
    client = larder.client()
    assert client.get_many(["user:1", "user:2"]) == passwords([1, 2])
    each_database.execute("UPDATE users SET password = 'revoked' WHERE id = 1")
    eventually(lambda: client.get("user:1") == b"revoked", 10)

    proxy.fail(Fault.REFUSE)
    assert [client.get("user:2") for _ in range(20)] == [b"pw2"] * 20
    assert larder.route_stat("users", "errors")


def test_three_cold_nodes_leave_a_stock_server_to_the_application(database, start_larder):
    create_users(database, 100)
    nodes = [start_larder(config=database.backend() + SLOW_QUERY) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        reads = [pool.submit(node.client().get_many, passwords(range(100))) for node in nodes]
        peak = 0
        while not all(read.done() for read in reads):
            peak = max(peak, connections_of(database))
    assert [read.result() for read in reads] == [passwords(range(100))] * 3
    assert 3 < peak <= 3 * 9
    eventually(lambda: connections_of(database) <= 3, 8)


def test_a_full_server_gets_connections_back_and_every_key_is_still_loaded(cleanup, start_larder):
    database = cleanup(harness.MariaDB("--max-connections=10")).create_database()
    create_users(database, 400)
    application = [cleanup(database.connect()) for _ in range(4)]
    larder = start_larder(config=database.backend() + SLOW_QUERY)
    assert larder.client().get_many(passwords(range(200))) == passwords(range(200))
    assert larder.client().get_many(passwords(range(200, 400))) == passwords(range(200, 400))
    with application[0].cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM information_schema.processlist WHERE user = 'larder'")
        assert cursor.fetchone()[0] <= 3
    assert server_count(database, "Aborted_connects") + server_count(
        database, "Connection_errors_max_connections"
    )


def test_a_full_server_is_not_sent_a_slow_query_twice(mariadb_server, start_larder):
    database = mariadb_server.create_database()
    create_users(database, 5)
    backend = create_user(database, "SELECT ON users", suffix="WITH MAX_USER_CONNECTIONS 4")
    larder = start_larder(config=backend + SLOW_QUERY.replace("0.02", "1.5"))
    larder.wait_for_state("q", "ok")
    before = server_count(database, "Aborted_clients")
    assert larder.client().get_many(passwords(range(5))) == passwords(range(5))
    # A query that is sent again leaves its first connection without a goodbye.
    assert server_count(database, "Aborted_clients") == before


def test_a_missing_grant_does_not_cost_a_connection_for_each_miss(database, start_larder):
    create_users(database, 3)
    backend = create_user(database, "SELECT (id) ON users")
    client = start_larder(config=backend + SLOW_QUERY).client()
    before = server_count(database, "Connections")
    assert [client.get(f"user:{n}") for n in range(50)] == [None] * 50
    assert server_count(database, "Connections") - before < 10


def test_an_offline_server_is_left_alone(mysql_server, start_larder, start_proxy):
    database = mysql_server.create_database()
    create_users(database, 256)
    proxy = start_proxy(mysql_server.port)
    larder = start_larder(config=database.backend(port=proxy.port) + users_route(missing_ttl="1h"))
    larder.wait_for_state("users", "ok")
    client, before = larder.client(), proxy.connections
    database.execute("SET GLOBAL offline_mode = ON")
    try:
        assert client.get_many(passwords(range(256))) == {}
        assert proxy.connections - before <= 2
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            assert client.get_many(passwords(range(256))) == {}
        assert proxy.connections - before <= 10
        assert "offline mode" in larder.wait_for_state("users", "origin_down")
    finally:
        database.execute("SET GLOBAL offline_mode = OFF")
    eventually(lambda: client.get_many(passwords(range(256))) == passwords(range(256)))


def test_a_session_is_set_up_with_plain_single_statements(each_database, start_larder, start_proxy):
    """ProxySQL locks a session to its hostgroup at a SET that it cannot parse, and at `@@`."""
    create_users(each_database, 3)
    proxy = start_proxy(each_database.server.port)
    backend = (
        each_database.backend(port=proxy.port).removesuffix('"\n') + '?ssl-mode=disabled&timezone=UTC"\n'
    )
    assert start_larder(config=backend + users_route()).client().get("user:1") == b"pw1"
    statements = re.findall(rb"\0\0\0\x03([ -~]+?)(?=.\0\0\0)", proxy.sent, re.DOTALL)
    assert sum(statement.startswith(b"SET ") for statement in statements) >= 5
    assert [statement for statement in statements if re.search(rb";|/\*|@", statement)] == []
