"""SIGHUP: routes, backends, feeds, passwords and certificates change, and the cache stays."""

import contextlib
import http.client
import shutil
import ssl

import pytest

from harness import HOST, Certificates, eventually
from mysql_routes import create_users, users_route


def files(path, *routes):
    text = f'[backend.files]\ntype = "directory"\npath = "{path}"\n'
    for name, ttl in routes:
        text += f'[route.{name}]\nkey = "{name}:{{k}}"\nobject = "{{k}}"\nbackend = "files"\n'
        text += f'ttl = "{ttl}"\nwait = "20s"\n'
    return text


def reload(larder, config=None, outcome="reloaded"):
    before = larder.log.count(outcome)
    larder.reload(config)
    larder.wait_for_log(outcome, before + 1)


def test_only_changed_routes_lose_their_entries(start_larder, tmp_path):
    (tmp_path / "x").write_text("old")
    larder = start_larder(config=files(tmp_path, ("kept", "1h"), ("changed", "1h"), ("removed", "1h")))
    wire = larder.connect()
    wire.set("plain", "mine")
    keys = ["plain", "kept:x", "changed:x", "removed:x", "added:x"]
    assert [wire.get(key) for key in keys] == [b"mine", b"old", b"old", b"old", None]

    (tmp_path / "x").write_text("new")
    reload(larder, files(tmp_path, ("added", "1h"), ("kept", "2h"), ("changed", "1h")) + "flags = 1")
    assert [wire.get(key) for key in keys] == [b"mine", b"old", b"new", None, b"new"]
    assert "purged route changed: a reload changed what it loads" in larder.log
    assert larder.route_stat("changed", "loads") == larder.route_stat("changed", "misses") == 2

    reload(larder, files(tmp_path, ("kept", "1s")))
    eventually(lambda: wire.get("kept:x") == b"new")


def test_a_backend_that_moves_takes_its_routes_along(start_larder, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x").write_text(name)
    larder = start_larder(config=files(tmp_path / "a", ("r", "1h")))
    assert larder.connect().get("r:x") == b"a"
    reload(larder, files(tmp_path / "b", ("r", "1h")))
    assert larder.connect().get("r:x") == b"b"


def test_a_bad_file_is_refused_and_the_old_one_stays(start_larder, tmp_path):
    (tmp_path / "x").write_text("value")
    larder = start_larder(config=files(tmp_path, ("r", "1h")))
    larder.wait_for_log("listening on")
    reload(larder, files(tmp_path, ("other", "soon")), outcome="reload refused")
    assert "larder.toml:8: route.other.ttl" in larder.log
    larder.config_path.unlink()
    reload(larder, outcome="reload refused")
    assert larder.connect().get("r:x") == b"value"


def test_server_settings_wait_for_a_restart(start_larder, tmp_path):
    larder = start_larder(config='memory = "8MiB"')
    larder.wait_for_log("listening on")
    reload(larder, 'memory = "1GiB"')
    assert "restart" in larder.log and larder.stat("limit_maxbytes") == 8 << 20
    greedy = 'memory = "1GiB"\n' + files(tmp_path, ("r", "1h")) + 'reserve = "100MiB"'
    reload(larder, greedy, outcome="reload refused")


def test_a_watched_route_keeps_its_entries_and_its_feed(start_larder, database):
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, password VARCHAR(20))")
    database.insert("users", [(1, "one"), (2, "two")])
    route = '[route.users]\nkey = "user:{id:int}"\nbackend = "db"\ntable = "users"\nselect = "password"\n'
    config = database.backend() + route + 'ttl = "1h"\nwait = "20s"\n'
    larder = start_larder(config=config)
    wire = larder.connect()
    assert wire.get("user:1") == b"one"

    reload(larder, config + "watch = true")
    eventually(lambda: larder.route_stats("users")["feed_state"] == "live")
    assert wire.get_many("user:1", "user:2") == {b"user:1": b"one", b"user:2": b"two"}
    reload(larder)
    database.execute("UPDATE users SET password = 'changed' WHERE id = 1")
    eventually(lambda: wire.get("user:1") == b"changed")
    assert wire.fields("explain user:2")["cached"] == "yes"

    reload(larder, config + 'watch = true\nstale = "1m"')
    assert larder.route_stats("users")["feed_state"] == "live"
    assert wire.get("user:2") == b"two"
    database.execute("UPDATE users SET password = 'again' WHERE id = 2")
    eventually(lambda: wire.get("user:2") == b"again")


def test_new_limits_leave_a_preloaded_and_watched_route_as_it_is(start_larder, database):
    create_users(database, 100)
    larder = start_larder(config=database.backend() + users_route(watch=True, preload=True))
    larder.wait_for_state("users", "ok")
    larder.wait_until_ready()
    client = larder.client()
    assert client.get("user:1") == b"pw1"
    kept = ("items", "hits", "loads", "feed_purges", "feed_state", "preload_passes", "state")
    before = larder.route_stats("users")

    limits = 'timeout = "5s"\nmax_loads = 3\n'
    reload(
        larder, database.backend() + limits + users_route(watch=True, preload=True, wait="9s", reserve="1MiB")
    )
    assert larder.stat("ready")
    database.execute("DELETE FROM users WHERE id = 2")
    eventually(lambda: larder.route_stat("users", "absent"))
    after = larder.route_stats("users")
    assert {name: after[name] for name in kept} == {name: before[name] for name in kept} | {
        "items": "99",
        "loads": "1",
    }


def test_the_gateways_cors_and_the_webhooks_token_change(start_larder):
    def config(name):
        backend = f'[backend.media]\ntype = "s3"\nbucket = "b"\nevents_token = "{name}"'
        return f'gateway_cors = "https://{name}.example"\n{backend}'

    def request(port, method, path, **headers):
        with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.request(method, path, "{}" if method == "POST" else None, headers)
            return connection.getresponse()

    def admits(name):
        event = request(larder.http_port, "POST", "/events/media", Authorization=f"Bearer {name}")
        page = request(larder.gateway_port, "GET", "/key", Origin=f"https://{name}.example")
        return event.status < 300, "Access-Control-Allow-Origin" in page.headers

    larder = start_larder(config=config("old"), http=True, gateway=True)
    assert (admits("old"), admits("new")) == ((True, True), (False, False))
    reload(larder, config("new"))
    assert (admits("old"), admits("new")) == ((False, False), (True, True))
    assert "restart" not in larder.log


def test_passwords_change_and_a_bad_file_changes_nothing(start_larder, tmp_path):
    users = tmp_path / "users"
    users.write_text("ann:first\n")
    larder = start_larder("-Y", users)

    def accepted(password):
        return larder.connect().set("login", f"ann {password}") == b"STORED"

    assert accepted("first")
    users.write_text("ann:second\n")
    reload(larder)
    assert accepted("second") and not accepted("first")
    users.write_text("third\n")
    reload(larder, outcome="reload refused")
    assert accepted("second")
    assert not any(password in larder.log for password in ("first", "second", "third"))


def test_a_new_certificate_is_served_and_connections_stay(start_larder, tmp_path):
    old, new = Certificates(tmp_path / "old"), Certificates(tmp_path / "new")
    larder = start_larder(*old.flags)
    wire = larder.connect(old.context())
    assert wire.set("k", "v") == b"STORED"

    shutil.copy(new.server_cert, old.server_cert)
    reload(larder, outcome="reload refused")
    assert larder.connect(old.context()).get("k") == b"v"

    shutil.copy(new.server_key, old.server_key)
    reload(larder)
    assert larder.connect(new.context()).get("k") == wire.get("k") == b"v"
    with pytest.raises(ssl.SSLCertVerificationError):
        larder.connect(old.context())
