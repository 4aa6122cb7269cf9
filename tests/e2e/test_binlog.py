"""`watch` on MySQL and MariaDB: what each kind of change drops, and what it leaves."""

import itertools
import random
import threading

import pytest

import harness
from harness import Fault, eventually
from mysql_routes import (
    EVERY_USER,
    create_user,
    create_users,
    kill_binlog_readers,
    passwords,
    route,
    users_route,
    wait_for_feed,
)

MIB = 1 << 20


@pytest.fixture
def users(each_database, watch):
    create_users(each_database, 4)
    return watch(each_database, users_route(watch=True))


def is_mariadb(database):
    return isinstance(database.server, harness.MariaDB)


def test_two_nodes_follow_updates_inserts_and_deletes(each_database, watch):
    create_users(each_database, 4)
    routes = users_route(watch=True, missing_ttl="1h", stale="1h")
    routes += route("owners", "owner:{password}", table="users", select="id", watch=True, missing_ttl="1h")
    nodes = [watch(each_database, routes) for _ in range(2)]
    keys = [*passwords(range(5)), "owner:pw1", "owner:new"]
    for node in nodes:
        assert node.client.get_many(keys) == passwords(range(4)) | {"owner:pw1": b"1"}
    each_database.execute("UPDATE users SET password = 'new' WHERE id = 1")
    each_database.execute("DELETE FROM users WHERE id = 2")
    each_database.execute("INSERT INTO users VALUES (4, 'pw4')")
    for node in nodes:
        node.catch_up()
        assert node.client.get_many(keys) == passwords([0, 3, 4]) | {"user:1": b"new", "owner:new": b"1"}
        stats = node.larder.route_stats("users")
        assert (stats["feed_state"], stats["feed_invalidations"], stats["feed_purges"]) == ("live", "3", "1")
        assert int(stats["feed_lag_ms"]) >= 0


def test_a_commit_drops_its_old_and_new_keys_and_no_others(users):
    assert users.dropped_by("UPDATE users SET id = 4 WHERE id = 1") == {"user:1", "user:4"}
    assert users.dropped_by("BEGIN", "DELETE FROM users", "ROLLBACK") == set()
    transaction = [
        "BEGIN",
        "DELETE FROM users WHERE id = 0",
        "SAVEPOINT s",
        "REPLACE users VALUES (2, 'x')",
        "COMMIT",
    ]
    assert users.dropped_by(*transaction) == {"user:0", "user:2"}


def test_activity_on_other_tables_drops_nothing(users):
    other = users.database.server.create_database()
    create_users(other, 4)
    name = users.database.name
    assert not users.dropped_by(
        "CREATE TABLE orders (id INT PRIMARY KEY, user BIGINT, note TEXT, "
        "FOREIGN KEY (user) REFERENCES users (id))",
        "INSERT INTO orders VALUES (1, 1, 'users')",
        "ALTER TABLE orders COMMENT 'users'",
        "ANALYZE TABLE users",
        "XA START 'other'",
        "DELETE FROM orders",
        "XA END 'other'",
        "XA PREPARE 'other'",
        "XA COMMIT 'other'",
        "FLUSH BINARY LOGS",
        f"UPDATE {other.name}.users SET password = 'x'",
        "CREATE TABLE copy SELECT * FROM users",
        "CREATE TABLE 订单 (id INT) COMMENT 'users'",
        f"USE {other.name}",
        "TRUNCATE users",
        f"TRUNCATE {name}.orders",
        f"DROP DATABASE {other.name}",
    )


def test_what_comes_only_as_text_purges_the_route(users):
    users.run(
        "CREATE TABLE spare LIKE users",
        "CREATE FUNCTION bump() RETURNS INT DETERMINISTIC "
        "BEGIN UPDATE users SET password = 'f'; RETURN 1; END",
    )
    as_text = "SET binlog_format = 'STATEMENT'"
    for statements in [
        [as_text, "/* app */ UPDATE users SET password = 'x' WHERE id = 1"],
        [as_text, "SELECT bump()"],
        ["USE mysql", f"/* tool */ TRUNCATE `{users.database.name}`.`users`"],
        ["RENAME TABLE users TO old, spare TO users"],
        ["DROP TABLE users"],
        ["CREATE TABLE users LIKE old"],
    ]:
        assert users.dropped_by(*statements) == EVERY_USER, statements
    assert users.dropped_by("INSERT INTO users VALUES (3, 'back')") == {"user:3"}


def test_a_statement_that_cannot_be_proved_harmless_purges(users):
    """Larder's user sees none of these triggers, views and routines, which lie in another database."""
    far, table = users.database.server.create_database().name, f"{users.database.name}.users"
    write = f"UPDATE {table} SET password = CONCAT(password, '+')"
    users.run(
        f"USE {far}",
        "CREATE TABLE plain (n INT)",
        "CREATE TABLE bans (n INT)",
        f"CREATE TRIGGER ban AFTER INSERT ON bans FOR EACH ROW {write}",
        f"CREATE VIEW people AS SELECT * FROM {table}",
        f"CREATE FUNCTION bump() RETURNS INT DETERMINISTIC BEGIN {write}; RETURN 1; END",
        "CREATE PROCEDURE ban() INSERT INTO bans VALUES (2)",
    )
    statements = [
        "INSERT INTO bans VALUES (1)",
        "UPDATE people SET password = 'view'",
        "INSERT INTO plain VALUES (bump())",
        "CALL ban()",
    ]
    if is_mariadb(users.database):
        statements += [f"ANALYZE {write}", "SET STATEMENT sql_mode = '' FOR INSERT INTO bans VALUES (3)"]
    for binlog_format, statement in itertools.product(["MIXED", "STATEMENT"], statements):
        dropped = users.dropped_by(f"USE {far}", f"SET binlog_format = '{binlog_format}'", statement)
        assert dropped >= set(passwords(range(4))), statement
    users.larder.wait_for_log("purged route users: a write was logged as a statement")


@pytest.mark.parametrize(
    ("charset", "encoding", "table"), [("gbk", "gbk", "订单"), ("latin1", "cp1252", "café")]
)
def test_a_statement_counts_in_any_character_set(each_database, watch, charset, encoding, table):
    each_database.execute(f"CREATE TABLE {table} (id INT PRIMARY KEY)")
    each_database.insert(table, [(1,)])
    orders = watch(each_database, route("orders", "order:{id:int}", table=table, select="id", watch=True))
    assert orders.get("order:1") == b"1"
    orders.run(f"SET NAMES {charset}", f"TRUNCATE {table}".encode(encoding))
    assert orders.get("order:1") is None


def test_columns_are_mapped_again_after_ddl(users):
    assert users.dropped_by("ALTER TABLE users ADD COLUMN age INT DEFAULT 2 FIRST") == EVERY_USER
    assert users.dropped_by("UPDATE users SET password = 'x' WHERE id = 1") == {"user:1"}
    users.run("SET sql_log_bin = 0", "ALTER TABLE users ADD COLUMN height INT DEFAULT 3 FIRST")
    assert users.dropped_by("UPDATE users SET password = 'y' WHERE id = 1") == EVERY_USER
    assert users.dropped_by("UPDATE users SET password = 'z' WHERE id = 1") == {"user:1"}
    users.run("SET sql_log_bin = 0", "ALTER TABLE users MODIFY id BIGINT FIRST")
    assert users.dropped_by("UPDATE users SET password = 'w' WHERE id = 1") == EVERY_USER


def test_minimal_row_images(each_database, watch):
    each_database.execute("CREATE TABLE t (a INT, b TEXT, name VARCHAR(9) UNIQUE, id INT PRIMARY KEY)")
    each_database.insert("t", [(0, "", "ann", 1), (0, "", "bob", 2)])
    routes = route("ids", "id:{id:int}", table="t", select="a", watch=True)
    routes += route("names", "name:{name}", table="t", select="a", watch=True)
    watcher, minimal = watch(each_database, routes), "SET binlog_row_image = 'MINIMAL'"
    keys, names = ["id:1", "id:2", "id:3", "name:ann", "name:bob"], {"name:ann", "name:bob"}
    assert watcher.dropped_by(minimal, "UPDATE t SET a = 2 WHERE id = 1", keys=keys) == {"id:1"} | names
    assert watcher.dropped_by(minimal, "UPDATE t SET id = 3 WHERE id = 1", keys=keys) == {"id:1", "id:3"}
    assert watcher.dropped_by("UPDATE t SET a = 5 WHERE id = 2", keys=keys) == {"id:2", "name:bob"}


# A key column's type, a literal, its key, and whether it can be traced, or else purges the route.
KEY_TYPES = [
    ("TINYINT", "-128", "-128", True),
    ("TINYINT UNSIGNED", "255", "255", True),
    ("MEDIUMINT", "-5", "-5", True),
    ("MEDIUMINT UNSIGNED", "16777215", "16777215", True),
    ("INT UNSIGNED", "4000000000", "4000000000", True),
    ("BIGINT", "-9223372036854775808", "-9223372036854775808", True),
    ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615", True),
    ("VARCHAR(200)", "'Café🎬'", "Café🎬", True),
    ("CHAR(100)", "'ab'", "ab", True),
    ("VARBINARY(9)", "'ab'", "ab", True),
    ("BINARY(2)", "'ab'", "ab", True),
    ("VARCHAR(9) CHARACTER SET latin1", "'plain'", "plain", True),
    ("VARCHAR(9) CHARACTER SET latin1", "'café'", "café", False),
    ("ENUM('a','b')", "'b'", "b", False),
    ("DATE", "'2024-02-29'", "2024-02-29", False),
]


def test_key_values_are_spelt_as_select_spells_them(each_database, watch):
    routes = ""
    for n, (column, literal, _, _) in enumerate(KEY_TYPES):
        each_database.execute(
            f"CREATE TABLE t{n} (d DECIMAL(9,2), j JSON, at DATETIME(3), v INT, k {column} UNIQUE)"
        )
        each_database.execute(
            f"INSERT INTO t{n} VALUES (-1.5, '[1]', NOW(), 1, {literal}), (0, NULL, NULL, 1, NULL)"
        )
        routes += route(f"t{n}", f"t{n}:{{k}}", table=f"t{n}", select="v", watch=True)
    watcher = watch(each_database, routes)
    for n, (column, _, key, traced) in enumerate(KEY_TYPES):
        assert watcher.get(f"t{n}:{key}") == b"1", column
        purged = watcher.dropped_by(f"UPDATE t{n} SET v = 2", keys=[f"t{n}:7"])
        assert (watcher.get(f"t{n}:{key}"), not purged) == (b"2", traced), column


def test_a_padded_binary_key_and_a_key_of_two_columns(each_database, watch):
    each_database.execute("CREATE TABLE t (n INT, k BINARY(3), v INT, PRIMARY KEY (n, k))")
    each_database.insert("t", [(1, "a", 1)])
    watcher = watch(each_database, route("t", "t:{k}:{n:int}", table="t", select="v", watch=True))
    wire = watcher.larder.connect()
    # "t:a\0\0:1", which only base64 can carry.
    assert (wire.ask("mg dDphAAA6MQ== b v"), wire.line()) == (b"VA 1", b"1")
    assert watcher.dropped_by("UPDATE t SET v = 2", keys=["t:abc:1"]) == set()
    assert (wire.ask("mg dDphAAA6MQ== b v"), wire.line()) == (b"VA 1", b"2")


def test_foreign_key_cascades(each_database, watch):
    cascade = "ON DELETE CASCADE ON UPDATE CASCADE"
    for statement in [
        "CREATE TABLE firms (id INT PRIMARY KEY)",
        "CREATE TABLE teams (name TEXT, id INT PRIMARY KEY, firm INT, "
        f"FOREIGN KEY (firm) REFERENCES firms (id) {cascade})",
        "CREATE TABLE users (id INT PRIMARY KEY, team INT, "
        f"FOREIGN KEY (team) REFERENCES teams (id) {cascade})",
        "INSERT INTO firms VALUES (1)",
        "INSERT INTO teams VALUES ('', 1, 1)",
        "INSERT INTO users VALUES (1, 1)",
    ]:
        each_database.execute(statement)
    grants = (f"SELECT ON {each_database.name}.*", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")
    users = watch(
        each_database, users_route(select="team", watch=True), backend=create_user(each_database, *grants)
    )
    assert users.get("user:1") == b"1"
    users.run("UPDATE teams SET id = 2")
    assert users.get("user:1") == b"2"
    users.run("DELETE FROM firms")
    assert users.get("user:1") is None
    assert not users.dropped_by("INSERT INTO teams VALUES ('', 3, NULL)", "UPDATE teams SET name = 'renamed'")


def test_compressed_events(users):
    users.run("ALTER TABLE users MODIFY password TEXT", "CREATE TABLE other (v TEXT)")
    update = "UPDATE users SET password = REPEAT('x', 2000) WHERE id = 1"
    if is_mariadb(users.database):
        users.run("SET GLOBAL log_bin_compress = ON")
        try:
            assert users.dropped_by("INSERT INTO other VALUES (REPEAT('x', 2000))") == set()
            assert users.dropped_by(update) == EVERY_USER
            # A compressed statement is an event of an unknown type.
            assert users.dropped_by(f"TRUNCATE users /* {'x' * 2000} */") == EVERY_USER
        finally:
            users.run("SET GLOBAL log_bin_compress = OFF")
    else:
        assert users.dropped_by("SET binlog_transaction_compression = ON", update) == {"user:1"}
        users.client.set("user:2", b"kept")
        users.database.execute("SET GLOBAL binlog_transaction_compression = ON")
        try:
            users.catch_up()
            kill_binlog_readers(users.database.server)
            users.catch_up()
        finally:
            users.database.execute("SET GLOBAL binlog_transaction_compression = OFF")
        assert users.get("user:2") == b"kept"


def test_an_xa_transaction_counts_when_it_commits(users):
    with users.database.connect() as connection, connection.cursor() as cursor:
        for statement in ["XA START 'x'", "UPDATE users SET password = 'xa' WHERE id = 1", "XA END 'x'"]:
            cursor.execute(statement)
        cursor.execute("XA PREPARE 'x'")
        users.catch_up()
        assert users.get("user:1") == b"pw1"
        cursor.execute("XA COMMIT 'x'")
    users.catch_up()
    assert users.get("user:1") == b"xa"
    one_phase = ["XA START 'y'", "DELETE FROM users WHERE id = 2", "XA END 'y'", "XA COMMIT 'y' ONE PHASE"]
    assert users.dropped_by(*one_phase) == {"user:2"}


def test_a_tagged_gtid(mysql_server, watch):
    database = mysql_server.create_database()
    create_users(database, 4)
    users = watch(database, users_route(watch=True))
    assert users.dropped_by("SET gtid_next = 'AUTOMATIC:batch'", "DELETE FROM users WHERE id = 2") == {
        "user:2"
    }


def test_a_file_loaded_as_a_statement_purges(mariadb_server, watch):
    database = mariadb_server.create_database()
    create_users(database, 4)
    users, rows = watch(database, users_route(watch=True)), mariadb_server.folder / "rows.tsv"
    rows.write_text("4\tloaded\n")
    load = f"LOAD DATA INFILE '{rows}' INTO TABLE users"
    assert users.dropped_by("SET binlog_format = 'STATEMENT'", load) == EVERY_USER
    assert users.get("user:4") == b"loaded"


def test_an_unlogged_write_is_bounded_by_ttl(database, watch):
    create_users(database, 2)
    users = watch(database, users_route(watch=True, ttl="2s"))
    assert users.get("user:1") == b"pw1"
    users.run("SET sql_log_bin = 0", "UPDATE users SET password = 'hidden'")
    eventually(lambda: users.get("user:1") == b"hidden")
    assert users.larder.route_stat("users", "feed_invalidations") == 0


@pytest.fixture
def slow_commits(each_database):
    """Makes each commit wait between the binlog and visibility, for a replica that never answers."""
    if is_mariadb(each_database):
        setting = "SET GLOBAL rpl_semi_sync_master_"
        each_database.execute(setting + "wait_point = AFTER_SYNC")
    else:
        setting = "SET GLOBAL rpl_semi_sync_source_"
        if not each_database.execute("SHOW VARIABLES LIKE 'rpl_semi_sync_source_enabled'"):
            each_database.execute("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'")

    def delay(milliseconds):
        each_database.execute(setting + "enabled = OFF")
        each_database.execute(setting + f"timeout = {milliseconds}")
        each_database.execute(setting + "enabled = ON")

    yield delay
    each_database.execute(setting + "enabled = OFF")


def read_during(watcher, key, statement):
    """Reads `key` without a pause while the statement commits, so that any early drop is refilled."""
    writer = threading.Thread(target=watcher.database.execute, args=[statement])
    writer.start()
    while writer.is_alive():
        watcher.get(key)


def test_an_event_that_arrives_before_its_commit_is_visible(users, slow_commits):
    slow_commits(1500)
    read_during(users, "user:1", "UPDATE users SET password = 'new' WHERE id = 1")
    users.catch_up()
    assert users.get("user:1") == b"new"


def test_a_feed_that_starts_while_a_commit_is_not_yet_visible(each_database, start_larder, slow_commits):
    create_users(each_database, 2)
    slow_commits(2000)
    writer = threading.Thread(target=each_database.execute, args=["UPDATE users SET password = 'new'"])
    writer.start()
    eventually(lambda: any("semi-sync" in str(row) for row in each_database.execute("SHOW PROCESSLIST")))
    client = start_larder(config=each_database.backend() + users_route(watch=True)).client()
    while writer.is_alive():
        client.get("user:1")
    eventually(lambda: client.get("user:1") == b"new")


@pytest.fixture(scope="module")
def server_without_gtids():
    with harness.MySQL("--gtid-mode=OFF", "--plugin-load-add=semisync_source.so") as server:
        yield server


@pytest.fixture
def without_gtids(server_without_gtids):
    database = server_without_gtids.create_database()
    create_users(database, 4)
    return database


def delay_next_commit(database):
    for setting in ("enabled = OFF", "timeout = 2000", "enabled = ON"):
        database.execute(f"SET GLOBAL rpl_semi_sync_source_{setting}")


def test_without_gtids_a_slow_commit_is_waited_for(without_gtids, watch):
    users = watch(without_gtids, users_route(watch=True))
    assert users.dropped_by("DELETE FROM users WHERE id = 2") == {"user:2"}
    # The second is logged as a statement, and so has no key to lock or to ask about.
    for statement, value in [
        ("UPDATE users SET password = 'new' WHERE id = 1", b"new"),
        ("TRUNCATE users", None),
    ]:
        delay_next_commit(without_gtids)
        read_during(users, "user:1", statement)
        users.catch_up()
        assert users.get("user:1") == value


def test_without_gtids_a_feed_starts_after_the_commit_under_way(without_gtids, start_larder):
    delay_next_commit(without_gtids)
    writer = threading.Thread(target=without_gtids.execute, args=["UPDATE users SET password = 'new'"])
    writer.start()
    eventually(lambda: any("semi-sync" in str(row) for row in without_gtids.execute("SHOW PROCESSLIST")))
    larder = start_larder(config=without_gtids.backend() + users_route(watch=True))
    while writer.is_alive():
        larder.client().get("user:1")
    wait_for_feed(larder)
    assert larder.client().get("user:1") == b"new"


def test_without_gtids_a_server_that_is_always_committing_holds_nothing_up(without_gtids, watch):
    without_gtids.execute("CREATE TABLE busy (n INT)")
    users, done = watch(without_gtids, users_route(watch=True)), threading.Event()

    def write():
        with without_gtids.connect() as connection, connection.cursor() as cursor:
            while not done.wait(random.random() / 100):
                cursor.execute("INSERT INTO busy VALUES (1)")

    writers = [threading.Thread(target=write) for _ in range(6)]
    without_gtids.execute("SET GLOBAL binlog_group_commit_sync_delay = 20000")
    try:
        for writer in writers:
            writer.start()
        for n in range(10):
            read_during(users, "user:1", f"UPDATE users SET password = '{n}' WHERE id = 1")
            users.catch_up()
            assert users.get("user:1") == b"%d" % n
    finally:
        done.set()
        without_gtids.execute("SET GLOBAL binlog_group_commit_sync_delay = 0")
    assert users.purges() == 1


def test_what_was_loaded_before_the_feed_connected_is_not_trusted(each_database, start_larder):
    create_users(each_database, 2)
    larder = start_larder(config=create_user(each_database, "SELECT ON users") + users_route(watch=True))
    larder.wait_for_log("GRANT REPLICATION SLAVE, REPLICATION CLIENT")
    wait_for_feed(larder, state="down")
    assert larder.client().get("user:1") == b"pw1"
    each_database.execute("UPDATE users SET password = 'new'")
    each_database.execute(
        f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {each_database.name}_user@127.0.0.1"
    )
    wait_for_feed(larder)
    assert larder.client().get("user:1") == b"new"


@pytest.fixture
def distant(each_database, watch, start_proxy):
    """A watcher behind a proxy. `user:0` is gone only if the route has been purged."""
    create_users(each_database, 3000)
    proxy, routes = start_proxy(each_database.server.port), users_route(watch=True, feed_down_ttl="1h")
    watcher = watch(each_database, routes, backend=each_database.backend(port=proxy.port))
    assert watcher.get("user:1") == b"pw1"
    watcher.client.set("user:0", b"kept")
    return watcher, proxy


def test_a_lost_link_is_loud_and_resumes_without_a_purge(distant):
    users, proxy = distant
    users.run("FLUSH BINARY LOGS", "DELETE FROM users WHERE id = 5")
    proxy.fail(Fault.REFUSE)
    wait_for_feed(users.larder, state="down")
    users.larder.wait_for_log("the change feed is down")
    users.database.execute("UPDATE users SET password = 'new' WHERE id = 1")
    users.database.execute("FLUSH BINARY LOGS")
    proxy.heal()
    users.catch_up()
    assert users.client.get_many(["user:0", "user:1"]) == {"user:0": b"kept", "user:1": b"new"}


def test_a_link_cut_inside_a_transaction_resumes_at_its_start(distant):
    users, proxy = distant
    assert users.get("user:2999") == b"pw2999"
    proxy.fail(Fault.HANG, after=30_000)
    users.database.execute("UPDATE users SET password = 'new' WHERE id > 0")
    eventually(lambda: proxy.held)
    proxy.fail(Fault.REFUSE)
    proxy.heal()
    users.catch_up()
    assert users.client.get_many(["user:0", "user:2999"]) == {"user:0": b"kept", "user:2999": b"new"}


def test_a_silent_link_is_given_up(distant):
    users, proxy = distant
    proxy.fail(Fault.HANG)
    users.larder.wait_for_log("not even a heartbeat")
    wait_for_feed(users.larder, state="down")
    proxy.heal()
    users.catch_up()
    assert users.get("user:0") == b"kept"


@pytest.mark.parametrize("loss", ["purged", "reset"])
def test_a_gap_in_the_binlog_purges(distant, loss):
    users, proxy = distant
    database = users.database
    reset = "RESET MASTER" if is_mariadb(database) else "RESET BINARY LOGS AND GTIDS"
    proxy.fail(Fault.REFUSE)
    wait_for_feed(users.larder, state="down")
    database.execute("UPDATE users SET password = 'new' WHERE id = 1")
    kill_binlog_readers(database.server)

    def forget():
        database.execute("FLUSH BINARY LOGS")
        database.execute(f"PURGE BINARY LOGS TO '{database.execute('SHOW BINARY LOGS')[-1][0]}'")
        return not set(files) & {row[0] for row in database.execute("SHOW BINARY LOGS")}

    files = [row[0] for row in database.execute("SHOW BINARY LOGS")]
    if loss == "purged":
        eventually(forget)
    else:
        database.execute(reset)
    proxy.heal()
    users.larder.wait_for_log("has a gap")
    wait_for_feed(users.larder)
    eventually(lambda: users.client.get_many(["user:0", "user:1"]) == {"user:0": b"pw0", "user:1": b"new"})


def test_a_row_too_large_to_hold_purges_only_its_own_route(users):
    users.run("ALTER TABLE users ADD COLUMN photo LONGBLOB", "CREATE TABLE uploads (file LONGBLOB)")
    before = users.larder.peak_rss()
    sixteen_mib = "CONCAT(REPEAT('x', 10 << 20), REPEAT('y', 6 << 20))"
    assert not users.dropped_by("INSERT INTO uploads VALUES (REPEAT('x', 5 << 20))")
    assert not users.dropped_by(
        f"INSERT INTO uploads VALUES ({sixteen_mib})", "UPDATE uploads SET file = REVERSE(file)"
    )
    assert users.larder.peak_rss() - before < 12 * MIB
    assert users.dropped_by("UPDATE users SET photo = REPEAT('x', 5 << 20) WHERE id = 1") == EVERY_USER
    users.larder.wait_for_log("purged route users: a changed row is too large")
    assert users.larder.route_stat("marks", "feed_purges") == 1


def test_a_compressed_column_does_not_hide_the_key(mariadb_server, watch):
    database = mariadb_server.create_database()
    database.execute(
        "CREATE TABLE users (bio TEXT COMPRESSED, password VARCHAR(999) COMPRESSED, id INT PRIMARY KEY)"
    )
    database.insert("users", [("x" * 900, "y" * 900, n) for n in range(5)])
    users = watch(database, users_route(watch=True))
    assert users.dropped_by("UPDATE users SET password = REPEAT('z', 900) WHERE id = 1") == {"user:1"}
    assert users.get("user:1") == b"z" * 900


def test_a_feed_that_started_before_select_was_granted_learns_its_table(each_database, watch):
    create_users(each_database, 4)
    each_database.execute("CREATE TABLE marks (id INT PRIMARY KEY)")
    backend = create_user(each_database, "SELECT ON marks", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")
    users = watch(each_database, users_route(watch=True), backend=backend)
    wait_for_feed(users.larder, state="down")
    users.run(f"GRANT SELECT ON users TO {each_database.name}_user@'127.0.0.1'")
    wait_for_feed(users.larder)
    assert users.dropped_by("UPDATE users SET password = 'new' WHERE id = 1") == {"user:1"}


def test_writes_to_thousands_of_other_tables_take_no_memory(mariadb_server, watch):
    database = mariadb_server.create_database()
    create_users(database, 4)
    columns = ", ".join(f"c{n} VARCHAR(9)" for n in range(200))
    tables = [f"{'t' * 50}{n}" for n in range(3000)]
    users = watch(database, users_route(watch=True))
    users.run(*(f"CREATE TABLE {table} (id INT, {columns}) ENGINE = MEMORY" for table in tables))
    # There are more tables than the server keeps open, so each write has a table map of its own.
    writes = [f"INSERT INTO {table} (id) VALUES (1)" for table in tables]
    users.run(*writes)
    before = users.larder.rss()
    assert not users.dropped_by(*writes * 4)
    assert users.larder.rss() - before < 2 * MIB
    database.execute(f"DROP DATABASE {database.name}")


def test_an_update_of_a_million_rows_takes_bounded_memory(mariadb_server, watch):
    database = mariadb_server.create_database()
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, password INT)")
    database.execute("INSERT INTO users SELECT seq, 0 FROM seq_0_to_1000000")
    users = watch(database, users_route(watch=True))
    sample = [f"user:{n}" for n in range(1, 1_000_001, 999)]
    assert users.client.get_many(sample) == dict.fromkeys(sample, b"0")
    users.client.set("user:0", b"kept")
    before = users.larder.peak_rss()
    database.execute("UPDATE users SET password = 1 WHERE id > 0")
    users.catch_up(timeout=150)
    assert users.larder.peak_rss() - before < 8 * MIB
    assert users.client.get_many(["user:0", *sample]) == dict.fromkeys(sample, b"1") | {"user:0": b"kept"}
    assert users.larder.route_stat("users", "feed_invalidations") == 1_000_000
    database.execute("DROP TABLE users")
