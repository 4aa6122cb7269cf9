"""Shorthand for the MySQL tests."""

import itertools
import json

from harness import eventually


def route(name, key, **settings):
    """A route's section of the configuration, on the backend `db`. A setting of None is left out."""
    # A watched route keeps what a test writes to it, so that the test can see which entries are dropped.
    writes = "keep" if settings.get("watch") else None
    settings = {"key": key, "backend": "db", "ttl": "1h", "wait": "20s", "writes": writes, **settings}
    lines = (f"{setting} = {json.dumps(value)}\n" for setting, value in settings.items() if value is not None)
    return f"[route.{name}]\n{''.join(lines)}"


def users_route(**settings):
    return route("users", "user:{id:int}", **{"table": "users", "select": "password", **settings})


def create_users(database, count):
    """Users 0 to `count` - 1, whose passwords are `pw0` and so on."""
    database.execute("CREATE TABLE users (id BIGINT PRIMARY KEY, password VARCHAR(100))")
    database.insert("users", ((n, f"pw{n}") for n in range(min(count, 1000))))
    for made in (1000 << n for n in range(20) if 1000 << n < count):
        database.execute(
            f"INSERT INTO users SELECT id + {made}, CONCAT('pw', id + {made}) FROM users "
            f"WHERE id < {count - made}"
        )


def passwords(ids):
    return {f"user:{n}": f"pw{n}".encode() for n in ids}


def server_count(database, name):
    return int(database.execute("SHOW GLOBAL STATUS LIKE %s", [name])[0][1])


def wait_for_feed(larder, name="users", state="live"):
    eventually(lambda: larder.route_stats(name)["feed_state"] == state, 30, what=f"a feed that is {state}")


def kill_binlog_readers(server):
    """Ends every replication connection, from the server's side."""
    with server.connect() as connection, connection.cursor() as cursor:
        cursor.execute("SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'")
        for (reader,) in cursor.fetchall():
            try:
                cursor.execute(f"KILL {reader}")
            except connection.OperationalError as error:
                assert error.args[0] == 1094, error  # it had already gone


def create_user(database, *grants, suffix=""):
    """Makes a user with these grants alone, and returns a backend's section that logs in as it."""
    name, server = f"{database.name}_user", database.server
    database.execute(f"CREATE USER {name}@'127.0.0.1' IDENTIFIED BY '{server.PASSWORD}' {suffix}")
    for grant in grants:
        database.execute(f"GRANT {grant} TO {name}@'127.0.0.1'")
    return database.backend().replace(f"//{server.USER}:", f"//{name}:")


MARKS = itertools.count()
EVERY_USER = set(passwords(range(5)))


class Watcher:
    """A Larder with watched routes, and a table of its own through which it sees the feed catch up."""

    def __init__(self, start_larder, database, routes, *flags, backend=None):
        database.execute("CREATE TABLE IF NOT EXISTS marks (id INT PRIMARY KEY)")
        marks = route("marks", "mark:{id:int}", table="marks", select="id", watch=True, feed_down_ttl="1h")
        self.database = database
        self.larder = start_larder(*flags, config=(backend or database.backend()) + routes + marks)
        self.client = self.larder.client(allow_unicode_keys=True)
        self.get = self.client.get
        wait_for_feed(self.larder, "marks")

    def catch_up(self, timeout=30):
        """Returns once every earlier commit has been applied."""
        mark = next(MARKS)
        self.client.set(f"mark:{mark}", b"waiting")
        self.database.execute(f"INSERT INTO marks VALUES ({mark})")
        eventually(lambda: self.get(f"mark:{mark}") != b"waiting", timeout, interval=0.005, what="the feed")

    def purges(self):
        return self.larder.route_stat("users", "feed_purges")

    def run(self, *statements):
        """Runs the statements on one connection, and waits for the feed."""
        with self.database.connect() as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
        self.catch_up()

    def dropped_by(self, *statements, keys=EVERY_USER):
        """Which of `keys` the statements drop from the cache."""
        assert self.client.set_many(dict.fromkeys(keys, b"untouched")) == []
        self.run(*statements)
        return {key for key in keys if self.get(key) != b"untouched"}
