"""Reading rows through Larder, on MySQL and on MariaDB."""

import base64
import decimal
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymemcache import serde
from pymemcache.exceptions import MemcacheServerError
from pymysql.cursors import DictCursor

from harness import run_larder
from mysql_routes import create_user, create_users, passwords, route, server_count, users_route
from objects import is_within_memory_bound

MIB = 1 << 20

# A type, a literal, the bytes that it gives alone, and its JSON.
COLUMNS = [
    ("TINYINT", "-128", b"-128", -128),
    ("BOOLEAN", "TRUE", b"1", 1),
    ("TINYINT(1) UNSIGNED", "200", b"200", 200),
    ("SMALLINT UNSIGNED", "65535", b"65535", 65535),
    ("MEDIUMINT", "-5", b"-5", -5),
    ("INT UNSIGNED", "4000000000", b"4000000000", 4000000000),
    ("BIGINT", "-9223372036854775808", b"-9223372036854775808", -(2**63)),
    ("BIGINT UNSIGNED", "18446744073709551615", b"18446744073709551615", 2**64 - 1),
    ("BIT(10)", "b'1000000001'", b"513", 513),
    ("YEAR", "1999", b"1999", 1999),
    ("FLOAT", "0.1", b"0.1", decimal.Decimal("0.1")),
    ("DOUBLE", "-2.5e-3", b"-0.0025", decimal.Decimal("-0.0025")),
    (
        "DECIMAL(30,2)",
        "12345678901234567890.10",
        b"12345678901234567890.10",
        decimal.Decimal("12345678901234567890.1"),
    ),
    ("DECIMAL(6,2) ZEROFILL", "0.5", b"0000.50", decimal.Decimal("0.5")),
    ("DATE", "'2024-02-29'", b"2024-02-29", "2024-02-29"),
    ("DATE", "'0000-00-00'", b"0000-00-00", "0000-00-00"),
    ("DATETIME", "'2024-02-29 00:00:00'", b"2024-02-29 00:00:00", "2024-02-29 00:00:00"),
    ("DATETIME(3)", "'2024-02-29 01:02:03.120'", b"2024-02-29 01:02:03.120", "2024-02-29 01:02:03.120"),
    (
        "TIMESTAMP(6) NULL",
        "'2024-01-01 05:00:00.000001'",
        b"2024-01-01 03:00:00.000001",
        "2024-01-01 03:00:00.000001",
    ),
    ("TIME", "'-838:59:59'", b"-838:59:59", "-838:59:59"),
    ("TIME", "'00:00:00'", b"00:00:00", "00:00:00"),
    ("CHAR(5)", "''", b"", ""),
    ("VARCHAR(20)", "'a\"b\\\\c\\n🎬'", 'a"b\\c\n🎬'.encode(), 'a"b\\c\n🎬'),
    ("VARCHAR(20) CHARACTER SET latin1", "'café'", "café".encode(), "café"),
    ("VARCHAR(20) COLLATE utf8mb4_bin", "'café'", "café".encode(), "café"),
    ("TEXT COLLATE utf8mb4_bin", "'123'", b"123", "123"),
    ("LONGTEXT", "'long'", b"long", "long"),
    ("ENUM('a','b')", "'b'", b"b", "b"),
    ("SET('a','b','c')", "'a,c'", b"a,c", "a,c"),
    ("JSON", "'{\"a\": [1, null]}'", b'{"a": [1, null]}', {"a": [1, None]}),
    ("BINARY(3)", "x'ff'", b"\xff\0\0", "/wAA"),
    ("VARBINARY(9)", "x'00ff'", b"\0\xff", "AP8="),
    ("BLOB", "x'c328000d0a'", b"\xc3(\0\r\n", "wygADQo="),
]


def test_every_column_type_comes_out_as_a_person_expects(each_database, start_larder):
    names = [f"c{n}" for n in range(len(COLUMNS))]
    types, literals, alone, in_json = zip(*COLUMNS, strict=True)
    with each_database.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SET sql_mode = '', time_zone = '+02:00'")
        columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
        cursor.execute(f"CREATE TABLE t (id INT PRIMARY KEY, {columns})")
        cursor.execute(f"INSERT INTO t VALUES (1, {', '.join(literals)})")
        cursor.execute("INSERT INTO t (id) VALUES (2)")
    config = create_user(each_database, "SELECT ON t").removesuffix('"\n') + '?timezone=UTC"\n'
    config += "".join(route(name, name + ":{id:int}", table="t", select=name) for name in names)
    config += route("row", "row:{id:int}", table="t", select=names)
    config += route("query", "query:{id:int}", query=f"SELECT {', '.join(names)} FROM t WHERE id = :id")
    client = start_larder(config=config).client()

    assert [client.get(f"{name}:1") for name in names] == list(alone)
    assert client.get_many([f"{name}:2" for name in names]) == {}
    for kind in ("row", "query"):
        row = json.loads(client.get(f"{kind}:1"), parse_float=decimal.Decimal)
        assert list(row.items()) == list(zip(names, in_json, strict=True))
        assert json.loads(client.get(f"{kind}:2")) == dict.fromkeys(names)


def test_type_sets_the_flags_that_pymemcache_decodes(database, start_larder):
    create_users(database, 8)
    config = users_route(type="str") + route("ids", "id:{id:int}", table="users", select="id", type="int")
    client = start_larder(config=database.backend() + config).client(serde=serde.pickle_serde)
    assert client.get_many(["user:7", "id:7"]) == {"user:7": "pw7", "id:7": 7}


def test_an_integer_key_has_one_spelling(each_database, start_larder):
    create_users(each_database, 2)
    config = users_route() + route("text", "text:{id}", table="users", select="password")
    larder = start_larder(config=each_database.backend() + config)
    aliases = ["1abc", "01", "1.0", "+1", "1e0", "abc", "-0", "18446744073709551615", "1'OR'1'='1"]
    keys = [f"{prefix}:{alias}" for prefix in ("user", "text") for alias in [*aliases, "1"]]
    assert larder.client().get_many(keys) == {"user:1": b"pw1", "text:1": b"pw1"}
    assert larder.route_stat("text", "errors") == 0


@pytest.mark.parametrize("collation", ["utf8mb4_general_ci", "utf8mb4_unicode_ci", "utf8mb4_bin"])
def test_a_text_key_has_one_spelling(each_database, start_larder, collation):
    each_database.execute(f"CREATE TABLE t (name VARCHAR(20) COLLATE {collation} PRIMARY KEY, v INT)")
    each_database.insert("t", [("cafe", 1), ("🎬", 2), ("padded ", 3), ("o'neil\\", 4)])
    config = each_database.backend() + route("t", "t:{name}", table="t", select="v")
    wire = start_larder(config=config).connect()
    aliases = ["t:CAFE", "t:café", "t:ca\u200bfe", "t:\uff43afe", "t:🍿", "t:padded", b"t:caf\xe9"]
    assert [wire.get(alias) for alias in aliases] == [None] * len(aliases)
    found = wire.get_many(*aliases, "t:cafe", "t:🎬", "t:o'neil\\")
    assert found == {b"t:cafe": b"1", "t:🎬".encode(): b"2", b"t:o'neil\\": b"4"}


def test_an_integer_capture_is_compared_with_a_text_column_as_text(each_database, start_larder):
    each_database.execute("CREATE TABLE t (code VARCHAR(20) PRIMARY KEY, v VARCHAR(20))")
    each_database.insert("t", [("01", "padded"), ("1x", "junk"), ("word", "zero"), ("2", "two")])
    each_database.insert("t", ((f"filler{n}", "") for n in range(3000)))
    larder = start_larder(config=each_database.backend() + route("t", "t:{code:int}", table="t", select="v"))
    assert larder.client().get("t:2") == b"two"
    scanned = server_count(each_database, "Handler_read_rnd_next")
    assert larder.client().get_many(["t:0", "t:1"]) == {}
    assert server_count(each_database, "Handler_read_rnd_next") - scanned < 3000


def test_a_key_that_the_column_cannot_hold_spares_its_batch(each_database, start_larder):
    each_database.execute("CREATE TABLE t (name VARCHAR(20) CHARACTER SET latin1 PRIMARY KEY, v INT)")
    each_database.insert("t", [("café", 0), *((f"n{n}", n) for n in range(20))])
    each_database.execute("CREATE TABLE days (day DATE PRIMARY KEY, v INT)")
    each_database.insert("days", [("2024-02-29", 29)])
    config = route("t", "t:{name}", table="t", select="v") + route(
        "days", "d:{day}", table="days", select="v"
    )
    larder = start_larder(config=each_database.backend() + config)
    good = {f"t:n{n}".encode(): b"%d" % n for n in range(20)} | {
        "t:café".encode(): b"0",
        b"d:2024-02-29": b"29",
    }
    assert larder.connect().get_many("t:🎬", "d:soon", *good, "t:日本", "d:2024-2-29", "d:20240229") == good
    assert larder.route_stat("t", "errors") == larder.route_stat("days", "errors") == 0


def test_several_key_columns(each_database, start_larder):
    each_database.execute(
        "CREATE TABLE t (a VARCHAR(9), b VARCHAR(9), n INT, v VARCHAR(9), PRIMARY KEY (n, a, b))"
    )
    each_database.insert("t", [("x", "y", n, f"v{n}") for n in range(-5, 300)] + [("p:q", "r", 1, "hidden")])
    config = each_database.backend() + route("t", "t:{a}:{b}/{n:int}", table="t", select="v")
    client = start_larder(config=config).client()
    expected = {f"t:x:y/{n}": f"v{n}".encode() for n in range(-5, 300)}
    assert client.get_many([*expected, "t:y:x/1", "t:X:y/1", "t:p:q:r/1"]) == expected


def test_names_that_need_quoting(each_database, start_larder):
    each_database.execute("CREATE TABLE `order-lines` (`key` INT PRIMARY KEY, `a``b c` TEXT)")
    each_database.insert("`order-lines`", [(1, "one")])
    config = route("t", "t:{key:int}", table=f"{each_database.name}.order-lines", select=["a`b c", "key"])
    assert (
        start_larder(config=each_database.backend() + config).client().get("t:1")
        == b'{"a`b c":"one","key":1}'
    )


def test_a_key_with_several_rows_is_an_error_and_not_a_guess(each_database, start_larder):
    each_database.execute("CREATE TABLE t (name VARCHAR(9), v TEXT, KEY (name))")
    wide = {f"t:w{n}": b"%05d" % n * 4000 for n in range(20)}
    each_database.insert("t", [("twice", 1), ("once", 2), ("ONCE", 3), ("twice", 4)])
    each_database.insert("t", ((key[2:], value) for key, value in wide.items()))
    config = route("t", "t:{name}", table="t", select="v", missing_ttl="1h")
    config += route("q", "q:{name}", query="SELECT v FROM t WHERE name = :name", on_error="error")
    larder = start_larder(config=each_database.backend() + config)
    client = larder.client()
    assert client.get_many(["t:twice", "t:once", "t:ONCE", *wide]) == {"t:once": b"2", "t:ONCE": b"3", **wide}
    larder.wait_for_log("several rows match")
    with pytest.raises(MemcacheServerError):
        client.get("q:twice")
    each_database.execute("DELETE FROM t WHERE v = '4'")
    assert client.get("t:twice") == b"1"


def test_queries(each_database, start_larder):
    each_database.execute("CREATE TABLE m (id INT PRIMARY KEY, genre VARCHAR(9), year INT, plot TEXT)")
    each_database.insert("m", [(1, "noir", 1950, "a"), (2, "noir", 1958, None), (3, "noir", 1941, "c")])
    newest = "FROM m WHERE genre = :g AND year > :y ORDER BY year DESC"
    config = route("rows", "rows:{g}:{y:int}", query=f"SELECT id, plot AS story {newest}; -- all", rows="all")
    config += route("ids", "ids:{g}:{y:int}", query=f"SELECT id {newest}", rows="all")
    config += route("top", "top:{g}:{y:int}", query=f"SELECT plot {newest} LIMIT 1 # the first")
    config += route("count", "count", query="WITH x AS (SELECT * FROM m) SELECT COUNT(*) FROM x")
    config += route("or", "or:{n:int}", query="SELECT :n = 1 || :n = 2")
    client = start_larder(config=each_database.backend() + config).client()
    stories = [{"id": 2, "story": None}, {"id": 1, "story": "a"}, {"id": 3, "story": "c"}]
    assert json.loads(client.get("rows:noir:0")) == stories
    assert client.get("ids:noir:1945") == b"[2,1]"
    assert client.get("ids:'OR'1'='1:0") == b"[]"
    assert client.get_many(["top:noir:0", "top:noir:2000", "count", "or:2"]) == {"count": b"3", "or:2": b"1"}


def test_a_query_cannot_write(database, start_larder):
    create_users(database, 1)
    database.execute(
        "CREATE FUNCTION wipe(n INT) RETURNS INT DETERMINISTIC BEGIN DELETE FROM users; RETURN n; END"
    )
    config = create_user(database, f"ALL ON {database.name}.*") + route(
        "w", "w:{n:int}", query="SELECT wipe(:n)"
    )
    larder = start_larder(config=config)
    assert larder.client().get("w:1") is None
    larder.wait_for_log("never writes")
    assert database.execute("SELECT COUNT(*) FROM users") == [(1,)]


def test_server_defaults_cannot_freeze_or_shorten_results(each_database, start_larder):
    create_users(each_database, 20)
    with each_database.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SET GLOBAL autocommit = 0, GLOBAL sql_select_limit = 3")
        try:
            client = start_larder(config=each_database.backend() + "max_loads = 1\n" + users_route()).client()
            assert client.get_many(passwords(range(10))) == passwords(range(10))
            cursor.execute("UPDATE users SET password = 'new' WHERE id = 15")
            assert client.get("user:15") == b"new"
        finally:
            cursor.execute("SET GLOBAL autocommit = 1, GLOBAL sql_select_limit = DEFAULT")


def test_a_session_has_the_servers_time_zone_unless_the_url_names_one(each_database, start_larder):
    each_database.execute("SET GLOBAL time_zone = '+09:00'")
    try:
        each_database.execute(
            "CREATE TABLE sessions (id INT PRIMARY KEY, expires DATETIME, made TIMESTAMP NULL)"
        )
        each_database.execute(
            "INSERT INTO sessions VALUES (1, NOW() - INTERVAL 8 HOUR, NULL), "
            "(2, NOW() + INTERVAL 1 HOUR, '2024-01-01 09:00:00')"
        )
        each_database.execute("CREATE VIEW open AS SELECT * FROM sessions WHERE expires > NOW()")
        routes = route("q", "q:{id:int}", query="SELECT id FROM sessions WHERE id = :id AND expires > NOW()")
        routes += route("v", "v:{id:int}", table="open", select="made")
        client = start_larder(config=each_database.backend() + routes).client()
        assert client.get_many(["q:1", "v:1", "q:2", "v:2"]) == {"q:2": b"2", "v:2": b"2024-01-01 09:00:00"}

        def in_zone(zone):
            return start_larder(
                config=each_database.backend().removesuffix('"\n') + f'?timezone={zone}"\n' + routes
            )

        assert in_zone("+01:00").client().get("v:2") == b"2024-01-01 01:00:00"
        assert "correct timezone" in in_zone("Nowhere/Land").wait_for_state("v", "failing")
    finally:
        each_database.execute("SET GLOBAL time_zone = DEFAULT")


@pytest.mark.parametrize("name_type", ["VARCHAR(20)", "TEXT"])
def test_the_labels_of_a_star_follow_its_table(each_database, start_larder, name_type):
    each_database.execute(f"CREATE TABLE users (id INT PRIMARY KEY, name {name_type})")
    each_database.insert("users", ((n, "Ada") for n in range(9)))
    config = route("users", "user:{id:int}", query="SELECT * FROM users WHERE id = :id")
    larder = start_larder(config=each_database.backend() + config)
    for n, change in enumerate(
        [
            "COMMENT ''",
            "ADD pw_hash VARCHAR(9) DEFAULT 'the hash' AFTER id",
            "RENAME COLUMN pw_hash TO secret",
            "DROP secret, ADD token VARCHAR(9) DEFAULT 'a token' FIRST",
            "ADD bio TEXT",
            "DROP token, DROP bio",
        ]
    ):
        each_database.execute(f"ALTER TABLE users {change}")
        with each_database.connect() as connection, connection.cursor(DictCursor) as cursor:
            cursor.execute(f"SELECT * FROM users WHERE id = {n}")
            assert list(json.loads(larder.client().get(f"user:{n}")).items()) == list(
                cursor.fetchone().items()
            )
    assert larder.route_stat("users", "errors") == 0


def test_a_clash_of_collations_is_a_failure_and_never_an_absence(each_database, start_larder):
    columns = "a VARCHAR(9) COLLATE utf8mb4_general_ci, b VARCHAR(9) COLLATE utf8mb4_unicode_ci"
    each_database.execute(f"CREATE TABLE t ({columns}, v INT)")
    each_database.insert("t", [("x", "y", 1), ("é", "y", 2)])
    each_database.execute("CREATE VIEW named AS SELECT CONCAT(a, b) AS name, v FROM t")
    config = each_database.backend() + route("t", "t:{name}", table="named", select="v", missing_ttl="1h")
    config += route("q", "q:{name}", query="SELECT v FROM named WHERE name = :name", missing_ttl="1h")
    larder = start_larder(config=config)
    wire = larder.connect()
    assert wire.get_many("t:éy", "t:xy", "q:xy") == {}
    for name in ("t", "q"):
        assert "one collation with COLLATE" in larder.wait_for_state(name, "failing")
        assert larder.route_stat(name, "absent") == 0
    assert "0 of 2 routes work" in run_larder("check", "--config", larder.config_path).stdout

    each_database.execute("ALTER VIEW named AS SELECT CONCAT(a, b COLLATE utf8mb4_bin) AS name, v FROM t")
    assert [wire.get(key) for key in ("t:éy", "t:xy", "q:xy")] == [b"2", b"1", b"1"]


def test_a_changed_column_type_is_read_rightly(each_database, start_larder):
    each_database.execute("CREATE TABLE t (id INT PRIMARY KEY, v INT)")
    each_database.insert("t", [(1, 10), (2, 20)])
    client = start_larder(
        config=each_database.backend() + route("t", "t:{id:int}", table="t", select="v")
    ).client()
    assert client.get("t:1") == b"10"
    each_database.execute("ALTER TABLE t MODIFY v DECIMAL(5,1), MODIFY id VARCHAR(9)")
    assert client.get("t:2") == b"20.0"


def test_500_cold_rows_take_a_handful_of_queries(each_database, start_larder):
    create_users(each_database, 1000)
    client = start_larder(config=each_database.backend() + users_route()).client()
    assert client.get("user:999") == b"pw999"
    before = server_count(each_database, "Com_stmt_execute")
    assert client.get_many(passwords(range(500))) == passwords(range(500))
    assert server_count(each_database, "Com_stmt_execute") - before <= 10


def test_lists_of_any_length_share_a_few_prepared_statements(database, start_larder):
    create_users(database, 6000)
    client = start_larder(config=database.backend() + "max_loads = 1\n" + users_route()).client()
    before = server_count(database, "Com_stmt_prepare")
    for length in range(1, 100):
        wanted = passwords(range(length * (length - 1) // 2, length * (length + 1) // 2))
        assert client.get_many(wanted) == wanted
    assert server_count(database, "Com_stmt_prepare") - before < 30


def test_200_clients_on_one_cold_row_make_one_read(database, start_larder, cleanup):
    create_users(database, 2)
    larder = start_larder(config=database.backend() + users_route())
    wires = [cleanup(larder.connect()) for _ in range(200)]
    for wire in wires:
        wire.send("get user:1\r\n")
    assert [wire.values() for wire in wires] == [{b"user:1": b"pw1"}] * 200
    assert larder.route_stat("users", "origin_requests") == 1


def test_large_values_in_every_form(each_database, start_larder):
    rng = random.Random(1)
    blobs = [rng.randbytes(size) for size in (0, 8191, 8192, 32768, 32769, 300_000, 3 * MIB)]
    text = 'é"\n🎬' * 200_000
    each_database.execute("CREATE TABLE t (id INT PRIMARY KEY, data LONGBLOB, text LONGTEXT)")
    for n, blob in enumerate(blobs):
        each_database.insert("t", [(n, blob, text[: len(blob)])])
    create_users(each_database, 20_000)
    config = route("blob", "blob:{id:int}", table="t", select="data")
    config += route("text", "text:{id:int}", table="t", select="text")
    config += route("row", "row:{id:int}", table="t", select=["data", "text"])
    config += route("query", "query:{id:int}", query="SELECT data FROM t WHERE id = :id")
    config += route("all", "all", query="SELECT data, text FROM t ORDER BY id DESC", rows="all")
    config += route("ids", "ids", query="SELECT id FROM users ORDER BY id", rows="all")
    client = start_larder("-m", 128, config=each_database.backend() + config).client()

    rows = [{"data": base64.b64encode(blob).decode(), "text": text[: len(blob)]} for blob in blobs]
    found = client.get_many(
        [f"{kind}:{n}" for kind in ("blob", "text", "row", "query") for n in range(len(blobs))]
    )
    for n, blob in enumerate(blobs):
        assert found[f"blob:{n}"] == found[f"query:{n}"] == blob
        assert found[f"text:{n}"].decode() == rows[n]["text"]
        assert json.loads(found[f"row:{n}"]) == rows[n]
    assert json.loads(client.get("all")) == rows[::-1]
    assert json.loads(client.get("ids")) == list(range(20_000))


def test_a_large_row_keeps_the_types_of_its_columns(each_database, start_larder):
    each_database.execute(
        "CREATE TABLE t (name VARCHAR(9), doc JSON, old LONGTEXT CHARACTER SET latin1, nothing BLOB, "
        "day DATE, bits BIT(9), place POINT, KEY (name))"
    )
    doc, old = list(range(100_000)), "é" * 400_000
    for name in ("a", "A"):
        each_database.execute(
            "INSERT INTO t VALUES (%s, %s, %s, NULL, '2024-02-29', 257, POINT(0, 0))",
            [name, json.dumps(doc), name + old],
        )
    config = route("t", "t:{name}", table="t", select=["doc", "old", "nothing", "day", "bits", "place"])
    client = start_larder(config=create_user(each_database, "SELECT ON t") + config).client()
    place = base64.b64encode(bytes(4) + b"\1\1" + bytes(19)).decode()
    expected = {
        "doc": doc,
        "old": "A" + old,
        "nothing": None,
        "day": "2024-02-29",
        "bits": 257,
        "place": place,
    }
    assert json.loads(client.get("t:A")) == expected


def test_a_value_over_max_size_is_refused_without_being_sent(database, start_larder, start_proxy):
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, data LONGBLOB)")
    database.execute("INSERT INTO t VALUES (1, REPEAT('x', 8000000)), (2, 'small')")
    proxy = start_proxy(database.server.port)
    config = route("t", "t:{id:int}", table="t", select="data", max_size="1MiB")
    config += route(
        "q", "q:{id:int}", query="SELECT data FROM t WHERE id >= :id", rows="all", max_size="1MiB"
    )
    larder = start_larder(config=database.backend(port=proxy.port) + config)
    assert larder.client().get_many(["t:1", "t:2", "q:1"]) == {"t:2": b"small"}
    larder.wait_for_log("raise max_size")
    assert proxy.bytes_from_origin < MIB


@pytest.mark.parametrize(
    ("source", "size", "count"),
    [
        ({"table": "t", "select": "data"}, 8 * MIB, 60),
        ({"query": "SELECT data FROM t WHERE id = :id"}, 16 * MIB, 10),
    ],
    ids=["table", "query"],
)
def test_many_large_rows_at_once_stay_within_memory(database, start_larder, source, size, count):
    database.execute("CREATE TABLE ids (id INT PRIMARY KEY)")
    database.insert("ids", ((n,) for n in range(count)))
    database.execute(f"CREATE VIEW t AS SELECT id, REPEAT(UNHEX(HEX(65 + id)), {size}) AS data FROM ids")
    config = database.backend() + 'timeout = "2m"\n' + route("t", "t:{id:int}", **source, wait="2m")
    larder = start_larder("-m", 64, config=config)

    def read(n):
        return larder.client(timeout=120).get(f"t:{n}") == bytes([65 + n]) * size

    with ThreadPoolExecutor(count) as pool:
        assert all(pool.map(read, range(count)))
    assert is_within_memory_bound(larder, 64)


def test_explain_shows_the_statement_and_no_secret(database, start_larder):
    create_users(database, 8)
    wire = start_larder(config=database.backend() + users_route()).connect()
    assert wire.get("user:7") == b"pw7"
    explained = " ".join(wire.fields("explain user:7").values())
    assert f"SELECT `password` FROM `{database.name}`.`users` WHERE `id` = ? [7]" in explained
    assert "pw7" not in explained and database.server.PASSWORD not in explained


def test_a_star_beside_a_long_expression(each_database, start_larder):
    each_database.execute("CREATE TABLE notes (id INT PRIMARY KEY, body TEXT, title VARCHAR(600))")
    each_database.insert("notes", [(1, "b", "t")])
    query = "SELECT *, CONCAT(title, title, :id) AS long_one FROM notes WHERE id = :id"
    client = start_larder(config=each_database.backend() + route("n", "n:{id:int}", query=query)).client()
    assert json.loads(client.get("n:1")) == {"id": 1, "body": "b", "title": "t", "long_one": "tt1"}
