"""`watch` on queries and views: which keys each kind of change loads again, and what Larder says of it."""

import json
import re
import time

import pytest

from harness import Fault, Larder, eventually, run_larder
from mysql_routes import create_user, create_users, route, users_route, wait_for_feed

FEED = (
    "SELECT p.title FROM follows f JOIN posts p ON p.author = f.followee "
    "WHERE f.follower = :user ORDER BY p.id DESC LIMIT 20"
)
USERS = range(1, 6)


def watched(key, query, **settings):
    return route("r", key, **{"query": query, "rows": "all", "watch": True, "writes": None, **settings})


def create_blog(database):
    """Five users with two posts each. Users 1 and 2 follow 3, and user 4 follows 5."""
    database.execute(
        "CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(50), name VARCHAR(50), logins INT, "
        "deleted INT, KEY (email)) COLLATE utf8mb4_unicode_ci"
    )
    database.execute(
        "CREATE TABLE posts (id INT PRIMARY KEY, author INT, title VARCHAR(50), views INT, KEY (author))"
    )
    database.execute(
        "CREATE TABLE follows (follower INT, followee INT, PRIMARY KEY (follower, followee), "
        "KEY by_followee (followee))"
    )
    database.insert("users", ((n, f"user{n}@example.com", f"name{n}", 0, 0) for n in USERS))
    database.insert("posts", ((n * 10 + i, n, f"post{n}{i}", 0) for n in USERS for i in (0, 1)))
    database.insert("follows", [(1, 3), (2, 3), (4, 5)])
    return database


@pytest.fixture
def blog(each_database):
    return create_blog(each_database)


def reloaded_by(watcher, keys, *statements):
    """Which of `keys`, all cached before, are loaded again after the statements."""
    loads = lambda: watcher.larder.route_stat("r", "loads")  # noqa: E731
    watcher.client.get_many(keys)
    watcher.run(*statements)
    reloaded = set()
    for key in keys:
        before = loads()
        watcher.get(key)
        if loads() > before:
            reloaded.add(key)
    return reloaded


def keys_of(template, values=USERS):
    return {template.format(value) for value in values}


@pytest.mark.parametrize(
    "source",
    [{"table": "users", "select": "name"}, {"query": "SELECT name FROM users WHERE id = :id"}],
    ids=["table", "query"],
)
def test_an_update_of_columns_that_are_not_read_drops_nothing(blog, watch, source):
    watcher, keys = watch(blog, route("r", "u:{id:int}", watch=True, **source)), keys_of("u:{}")
    assert reloaded_by(watcher, keys, "UPDATE users SET logins = logins + 1") == set()
    assert reloaded_by(watcher, keys, "UPDATE users SET logins = 0, name = IF(id = 2, 'new', name)") == {
        "u:2"
    }
    assert watcher.get("u:2") == b"new"


# A column's type, and two values that are nearly the same.
NEIGHBOURS = [
    ("MEDIUMINT", "-1", "-65537"),
    ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551614"),
    ("DECIMAL(40, 20)", "1.00000000000000000001", "1.00000000000000000002"),
    ("DECIMAL(5, 2)", "-0.01", "0.01"),
    ("FLOAT", "1.0000001", "1.0000002"),
    ("DOUBLE", "1e-300", "2e-300"),
    ("BIT(9)", "256", "0"),
    ("YEAR", "0", "2000"),
    ("DATE", "'2024-02-28'", "'2024-02-29'"),
    ("TIME", "'-01:00:00'", "'01:00:00'"),
    ("TIME(1)", "'-00:00:00.1'", "'-00:00:00.2'"),
    ("TIME(4)", "'-00:00:01.0001'", "'-00:00:01.0002'"),
    ("TIME(6)", "'838:00:00.000001'", "'838:00:00.000002'"),
    ("DATETIME(6)", "'2024-01-01 00:00:00.000001'", "'2024-01-01 00:00:00.000002'"),
    ("TIMESTAMP(3) NULL", "'2024-01-01 00:00:00.001'", "'2024-01-01 00:00:00.002'"),
    ("VARCHAR(9)", "'a'", "'A'"),
    ("TEXT", "''", "NULL"),
    ("ENUM('a', 'b')", "'a'", "'b'"),
    ("SET('a', 'b')", "'a'", "'a,b'"),
    ("JSON", """'{"a": [1, {"b": 2}]}'""", """'{"a": [1, {"b": 3}]}'"""),
    ("JSON", "'1'", "'true'"),
    ("POINT", "POINT(1, 2)", "POINT(1, 3)"),
]


def test_the_least_change_to_a_column_that_is_read_counts(each_database, watch):
    columns = ", ".join(f"c{n} {kind}" for n, (kind, _, _) in enumerate(NEIGHBOURS))
    each_database.execute(f"CREATE TABLE t (id INT PRIMARY KEY, unread INT, {columns})")
    each_database.execute(f"INSERT INTO t VALUES (1, 0, {', '.join(old for _, old, _ in NEIGHBOURS)})")
    select = [f"c{n}" for n in range(len(NEIGHBOURS))]
    watcher = watch(each_database, route("r", "t:{id:int}", table="t", select=select, watch=True))
    assert reloaded_by(watcher, ["t:1"], "UPDATE t SET unread = 1") == set()
    for n, (kind, _, new) in enumerate(NEIGHBOURS):
        assert reloaded_by(watcher, ["t:1"], f"UPDATE t SET c{n} = {new}") == {"t:1"}, kind
    assert watcher.larder.route_stat("r", "feed_purges") == 1


@pytest.mark.parametrize(
    "query",
    [
        "SELECT title FROM posts WHERE author = :user",
        "SELECT COUNT(*) FROM posts WHERE author = :user",
        "SELECT name, title FROM users JOIN posts ON author = users.id WHERE users.id = :user",
        "SELECT name, title FROM users LEFT JOIN posts ON author = users.id WHERE users.id = :user",
        "SELECT name, (SELECT COUNT(*) FROM posts WHERE author = u.id) AS n FROM users u WHERE id = :user",
    ],
    ids=["direct", "count", "join", "outer join", "correlated"],
)
def test_a_row_drops_the_keys_of_its_old_and_new_value(blog, watch, query):
    watcher, keys = watch(blog, watched("k:{user:int}", query)), keys_of("k:{}")
    assert reloaded_by(watcher, keys, "INSERT INTO posts VALUES (12, 1, 'new', 0)") == {"k:1"}
    assert reloaded_by(watcher, keys, "UPDATE posts SET author = 4 WHERE id = 20") == {"k:2", "k:4"}
    assert reloaded_by(watcher, keys, "UPDATE posts SET author = NULL WHERE id = 30") == {"k:3"}
    assert reloaded_by(watcher, keys, "DELETE FROM posts WHERE id IN (30, 50)") == {"k:5"}
    assert reloaded_by(watcher, keys, "UPDATE posts SET views = 1", "DELETE FROM follows") == set()


def test_a_row_drops_all_pages_of_its_user_and_nobody_elses(blog, watch):
    query = "SELECT title FROM posts WHERE author = :user ORDER BY id LIMIT 1 OFFSET :page"
    watcher = watch(blog, watched("posts:{user:int}:{page:int}", query))
    keys = {f"posts:{user}:{page}" for user in USERS for page in range(3)}
    assert reloaded_by(watcher, keys, "DELETE FROM posts WHERE id = 20") == keys_of("posts:2:{}", range(3))
    assert b"post21" in watcher.get("posts:2:0")


def test_a_row_one_join_away_drops_the_keys_that_a_lookup_finds(blog, watch):
    watcher, keys = watch(blog, watched("feed:{user:int}", FEED)), keys_of("feed:{}")
    assert reloaded_by(watcher, keys, "INSERT INTO posts VALUES (32, 3, 'new', 0)") == {"feed:1", "feed:2"}
    assert b"new" in watcher.get("feed:1")
    assert reloaded_by(watcher, keys, "INSERT INTO posts VALUES (12, 1, 'unread', 0)") == set()
    assert reloaded_by(watcher, keys, "INSERT INTO follows VALUES (5, 1)") == {"feed:5"}
    assert reloaded_by(watcher, keys, "UPDATE posts SET author = 5 WHERE id = 12") == {"feed:4", "feed:5"}

    blog.insert("follows", ((n, 2) for n in range(100, 10_101)))
    watcher.catch_up()
    assert reloaded_by(watcher, keys, "INSERT INTO posts VALUES (22, 2, 'famous', 0)") == keys
    watcher.larder.wait_for_log("purged route r: a change reaches over 10000 rows")

    watcher.run("ALTER TABLE follows DROP KEY by_followee")
    assert reloaded_by(watcher, keys, "INSERT INTO posts VALUES (33, 3, 'newer', 0)") == keys


def test_a_text_key_drops_every_spelling_that_matches(blog, watch):
    query = "SELECT name FROM users WHERE email = :email"
    watcher = watch(blog, watched("e:{email}", query, rows="one", missing_ttl="1h"))
    spellings = {"e:user1@example.com", "e:USER1@Example.com", "e:üsér1@example.com"}
    keys = spellings | keys_of("e:user{}@example.com") | {"e:NEW@example.com"}
    assert reloaded_by(watcher, keys, "UPDATE users SET name = 'new' WHERE id = 1") == spellings
    assert {watcher.get(key) for key in spellings} == {b"new"}
    moved = reloaded_by(watcher, keys, "UPDATE users SET email = 'new@example.com' WHERE id = 2")
    assert moved == {"e:user2@example.com", "e:NEW@example.com"}
    assert watcher.get("e:NEW@example.com") == b"name2"


@pytest.mark.parametrize("condition", ["author = :user OR author = 0", "author >= :user"])
def test_anything_else_purges_the_route(blog, watch, condition):
    watcher = watch(blog, watched("k:{user:int}", f"SELECT title FROM posts WHERE {condition}"))
    keys = keys_of("k:{}")
    assert reloaded_by(watcher, keys, "UPDATE posts SET title = 'new' WHERE id = 10") == keys
    assert reloaded_by(watcher, keys, "UPDATE posts SET views = 1", "DELETE FROM users") == set()


def test_a_view_is_followed_through_a_new_definition(blog, watch):
    blog.execute("CREATE VIEW people AS SELECT id, name FROM users WHERE NOT deleted")
    config = route("r", "p:{id:int}", table="people", select="name", watch=True, missing_ttl="1h")
    watcher, keys = watch(blog, config), keys_of("p:{}")
    assert reloaded_by(watcher, keys, "UPDATE users SET deleted = 1 WHERE id = 3") == {"p:3"}
    assert watcher.get("p:3") is None

    view = "ALTER VIEW people AS SELECT author AS id, MAX(title) AS name FROM posts GROUP BY author"
    assert reloaded_by(watcher, keys, view) == keys
    assert "p:3" in reloaded_by(watcher, keys, "UPDATE posts SET title = 'z' WHERE id = 30")
    assert watcher.get("p:3") == b"z"


def test_a_load_that_a_change_overtakes_is_not_stored(database, watch):
    create_blog(database)
    slow = (
        "SELECT title, GET_LOCK(DATABASE(), 20) + RELEASE_LOCK(DATABASE()) AS waited FROM posts "
        "WHERE author = :user ORDER BY id LIMIT 1 OFFSET :page"
    )
    watcher = watch(database, watched("posts:{user:int}:{page:int}", slow))
    early = watcher.larder.connect()
    with database.connect() as holder, holder.cursor() as cursor:
        cursor.execute("SELECT GET_LOCK(DATABASE(), 0)")
        early.send("get posts:1:0\r\n")
        eventually(lambda: any("User lock" in row for row in database.execute("SHOW PROCESSLIST")))
        watcher.run("UPDATE posts SET title = 'new' WHERE id = 10")
        late = watcher.larder.connect()
        late.send("get posts:1:0\r\n")
    assert b"post10" in early.values()[b"posts:1:0"]
    assert b"new" in late.values()[b"posts:1:0"]
    assert b"new" in watcher.get("posts:1:0")


def test_changes_made_while_the_feed_is_cut_off_drop_their_keys(database, start_proxy, watch):
    proxy = start_proxy(create_blog(database).server.port)
    watcher = watch(database, watched("feed:{user:int}", FEED), backend=database.backend(port=proxy.port))
    assert b"new" not in watcher.get("feed:1")
    proxy.fail(Fault.RESET)
    database.execute("INSERT INTO posts VALUES (32, 3, 'new', 0)")
    wait_for_feed(watcher.larder, "r", "down")
    proxy.heal()
    wait_for_feed(watcher.larder, "r")
    assert b"new" in watcher.get("feed:1")
    assert watcher.larder.route_stat("r", "feed_purges") == 1


def test_a_route_that_is_purged_all_the_time_is_preloaded_ever_less(database, watch):
    create_users(database, 3)
    watcher = watch(database, users_route(watch=True, preload=True))
    watcher.larder.wait_until_ready()
    before, started = watcher.larder.route_stat("users", "preload_passes"), time.monotonic()
    while time.monotonic() < started + 3:
        watcher.run("ALTER TABLE users COMMENT 'again'")
    # The rests before the passes are 0.2 s, 0.4 s, 0.8 s and so on.
    passes = watcher.larder.route_stat("users", "preload_passes") - before
    assert passes >= 1 and 0.2 * (2 ** (passes - 1) - 1) <= time.monotonic() - started
    assert watcher.get("user:1") == b"pw1"


def test_a_late_write_does_not_put_an_old_value_back(database, watch):
    create_users(database, 3)
    database.execute("UPDATE users SET password = '7' WHERE id = 2")
    kept = route("kept", "kept:{id:int}", table="users", select="password")
    watcher = watch(database, users_route(watch=True, writes=None) + kept)
    client = watcher.client
    watcher.run("UPDATE users SET password = 'new' WHERE id = 1")
    for write in (client.set, client.replace, client.append, client.prepend):
        assert client.get("user:1") == b"new"
        assert write("user:1", b"pw1", noreply=False)
    assert client.add("user:1", b"pw1", noreply=False)
    assert client.cas("user:1", b"pw1", client.gets("user:1")[1])
    assert client.get("user:1") == b"new"
    assert (client.get("user:2"), client.incr("user:2", 1), client.get("user:2")) == (b"7", 8, b"7")

    assert client.set("kept:1", b"mine", noreply=False) and client.get("kept:1") == b"mine"


def check(tmp_path, config):
    (tmp_path / "larder.toml").write_text(config)
    done = run_larder("check", "--json", "--config", tmp_path / "larder.toml")
    return json.loads(done.stdout)["routes"][0]


def test_check_and_explain_say_what_each_change_drops(blog, tmp_path, start_larder):
    config = blog.backend() + watched("feed:{user:int}", FEED.replace("p.title", "p.title, NOW() AS at"))
    report = check(tmp_path, config)
    follows, posts, now = report["notes"]
    assert not report["errors"] and not report["warnings"]
    assert "`follows` drops the key whose {user} is follower" in follows
    assert "`posts` (author, id, title) looks up the rows of" in posts
    assert now == "only ttl bounds what changes with NOW()"

    larder = start_larder(config=config)
    wait_for_feed(larder, "r")
    explained = larder.connect().fields("explain feed:1")
    assert [explained[f"watch_{n}"] for n in (1, 2, 3)] == report["notes"]

    blog.execute("ALTER TABLE follows DROP KEY by_followee")
    (warning,) = check(tmp_path, config)["warnings"]
    assert "purges route r" in warning and "INDEX" in warning and "followee" in warning


HIDING = {
    "stored function": "SELECT posts_of(:id) AS n",
    "GRANT SHOW VIEW": "SELECT name FROM people WHERE id = :id",
}
# Larder waits only briefly for the database's verdict. On a busy machine a test has to ask again.
TOO_SLOW = "is slow to say what its watched routes read"


@pytest.fixture
def restricted(blog):
    """A backend whose user can run the queries of HIDING, but cannot see what they read."""
    blog.execute(
        "CREATE FUNCTION posts_of(user INT) RETURNS INT READS SQL DATA "
        "RETURN (SELECT COUNT(*) FROM posts WHERE author = user)"
    )
    blog.execute("CREATE VIEW people AS SELECT id, name FROM users")
    return create_user(blog, "SELECT, EXECUTE ON *", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")


@pytest.mark.parametrize("reason", HIDING)
def test_what_hides_its_reads_is_refused_at_start_up(restricted, tmp_path, reason):
    config = restricted + watched("k:{id:int}", HIDING[reason])
    assert reason in " ".join(check(tmp_path, config)["errors"])

    def refusal():
        try:
            with Larder(config=config) as larder:
                larder.wait_for_log(TOO_SLOW)
        except RuntimeError as failure:
            return str(failure)

    said = eventually(refusal, 120)
    assert "exited with status 1" in said and "route r cannot be watched" in said and reason in said


def test_a_reload_that_brings_hidden_reads_is_refused(restricted, start_larder):
    sound = restricted + watched("k:{id:int}", "SELECT name FROM users WHERE id = :id")
    larder = start_larder(config=sound)

    def reload(config):
        """Returns what the reload logged."""
        start = len(larder.log)
        larder.reload(config)
        eventually(lambda: re.search("reloaded|reload refused", larder.log[start:]), 30)
        return larder.log[start:]

    def refusal():
        said = reload(restricted + watched("k:{id:int}", HIDING["stored function"]))
        if TOO_SLOW not in said:
            return said
        reload(sound)

    said = eventually(refusal, 120)
    assert "reload refused" in said and "stored function posts_of" in said
    assert json.loads(larder.client().get("k:1")) == ["name1"]
    wait_for_feed(larder, "r")


@pytest.mark.parametrize("fault", [Fault.REFUSE, Fault.HANG])
def test_hidden_reads_that_show_only_after_start_up_keep_the_feed_down(
    blog, restricted, start_larder, start_proxy, fault
):
    proxy = start_proxy(blog.server.port)
    proxy.fail(fault)
    backend = restricted.replace(f":{blog.server.port}/", f":{proxy.port}/")
    larder = start_larder(config=backend + watched("k:{id:int}", HIDING["GRANT SHOW VIEW"]))
    assert larder.client().set("plain", b"works")

    proxy.heal()
    eventually(lambda: "GRANT SHOW VIEW" in larder.route_stats("r").get("reason", ""), 60)
    assert larder.route_stats("r")["state"] == "feed_down"


def test_check_tells_a_list_from_a_missing_index_and_a_decimal_from_an_integer(blog, tmp_path):
    report = check(tmp_path, blog.backend() + route("r", "p:{author:int}", table="posts", select="title"))
    advice = " ".join(report["errors"] + report["warnings"])
    assert 'rows = "all"' in advice and "ADD UNIQUE" not in advice

    blog.execute("CREATE TABLE prices (id INT PRIMARY KEY, price DECIMAL(5, 2))")
    for source in (
        {"table": "prices", "select": "price"},
        {"query": "SELECT price FROM prices WHERE id = :id"},
    ):
        (error,) = check(tmp_path, blog.backend() + route("r", "p:{id:int}", type="int", **source))["errors"]
        assert "price" in error and 'type = "int"' in error
