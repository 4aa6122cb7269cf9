"""Routes with no origin: named families of plain keys."""

import json

import pytest

from harness import run_larder
from mysql_routes import create_users, users_route
from objects import cached, directory, poster, request, route
from transcript import converse

SESSIONS = '[route.sessions]\nkey = "session:{id}"\n'


@pytest.fixture
def files(tmp_path):
    """A backend with two files, one of which is named as a session is."""
    for name in ("news", "session:1"):
        (tmp_path / name).write_text("from the origin")
    return directory(tmp_path)


def reload(larder, config):
    before = larder.log.count("reloaded")
    larder.reload(config)
    larder.wait_for_log("reloaded", before + 1)


# Under fifo the sessions are certain to go first, which shows that it is the reserve that keeps them.
@pytest.mark.parametrize(("policy", "reserved"), [("lru", True), ("fifo", True), ("fifo", False)])
def test_poster_reads_evict_sessions_unless_they_have_a_reserve(start_larder, tmp_path, policy, reserved):
    for n in range(4000):
        with (tmp_path / str(n)).open("wb") as file:
            file.truncate(40_000)
    config = directory(tmp_path) + route(object="{name}") + SESSIONS + 'reserve = "4MiB"\n' * reserved
    larder = start_larder("-m", 32, "--eviction", policy, config=config)
    client = larder.client()
    sessions = {f"session:{n}": poster(n, 300) for n in range(5000)}
    assert client.set_many(sessions) == []

    for first in range(0, 4000, 20):
        for _ in range(2):  # the second read makes a poster worth more than an idle session
            assert len(client.get_many([f"posters/{n}" for n in range(first, first + 20)])) == 20

    assert larder.route_stat("posters", "evictions") > 3000
    assert client.get_many(sessions) == (sessions if reserved else {})
    assert larder.route_stat("sessions", "evictions") == (0 if reserved else 5000)


def test_its_keys_are_plain_and_have_their_own_figures(start_larder, files):
    larder = start_larder(config=files + route("rest", "{name}") + SESSIONS)
    with larder.connect() as wire:
        converse(
            wire,
            """
            get session:1 => END
            add session:1 7 0 1|5|incr session:1 1|mg session:1 t f v => STORED|6|VA 1 t-1 f7|6
            set session:2 0 -1 1|x|get session:2 => STORED|END
            prefetch session:3|get news => OK|VALUE news 0 15|from the origin|END
            """,
        )
    stats = larder.route_stats("sessions")
    assert int(stats.pop("bytes")) > 0
    assert stats == {"state": "ok", "hits": "1", "misses": "2", "items": "1", "evictions": "0"}
    assert larder.route_stat("rest", "loads") == 1

    table = run_larder("stats", "-s", larder.hostport).stdout.splitlines()
    row = next(line.split() for line in table if "sessions" in line)
    assert row[:10] == ["sessions", "1", "2", "33.3%", "-", "-", "-", "-", "-", "1"]


def test_the_operators_commands_know_it(start_larder):
    larder = start_larder(config=SESSIONS.replace("{id}", "{id:int}"))
    larder.client().set_many({"session:1": "mine", "other": "kept"})

    def run(*arguments, **options):
        return run_larder(*arguments, "-s", larder.hostport, **options)

    def explain(key):
        return json.loads(run("explain", key, "--json").stdout)[0]

    assert [explain("session:1")[fact] for fact in ("verdict", "route")] == ["cached", "sessions"]
    assert explain("session:2")["verdict"] == "not cached, and its route has no origin to load it from"
    assert explain("session:x")["does_not_match"] == "session:{id:int}"

    assert "hold no keys under this prefix" in run("warm", "session:").stderr
    warmed = run("warm", "--file", "-", stdin="session:1\nsession:2\n")
    assert warmed.returncode == 1 and "1 cached, 0 absent from the origin, 1 failed" in warmed.stdout
    assert "its route has no origin" in warmed.stderr

    assert run("purge", "session:").returncode == 0
    assert cached(larder) == {"other"}

    checked = run_larder("check", larder.config_path)
    assert checked.returncode == 0 and "route sessions: session:{id:int} with no origin" in checked.stdout


def test_the_gateway_refuses_it_under_a_published_route(start_larder, files):
    larder = start_larder(config=files + route("rest", "{name}", publish=True) + SESSIONS, gateway=True)
    larder.client().set("session:1", "secret")
    assert request(larder.gateway_port, "/news").status == 200
    assert request(larder.gateway_port, "/session:1").status == 404


def test_a_change_at_an_origin_does_not_drop_its_keys(watch, database):
    create_users(database, 3)
    users = watch(database, users_route(watch=True) + '[route.mine]\nkey = "user:1"\n')
    assert users.dropped_by("UPDATE users SET password = 'new'", keys={"user:1", "user:2"}) == {"user:2"}


def test_no_reload_of_families_loses_a_plain_key(start_larder, files):
    larder = start_larder(config=files)
    client = larder.client()
    written = {"session:1": b"mine", "session:x": b"yours", "other": b"kept"}
    client.set_many(written)
    for config, items, hits in [
        (SESSIONS, 2, 2),
        (SESSIONS + 'reserve = "1MiB"\n', 2, 4),
        (files + route() + SESSIONS + "compress = true\n", 2, 6),
        (SESSIONS.replace("{id}", "{id:int}"), 1, 7),
    ]:
        reload(larder, config)
        assert client.get_many(written) == written
        assert [larder.route_stat("sessions", field) for field in ("items", "hits")] == [items, hits]

    reload(larder, files)
    assert client.get_many(written) == written and larder.stats("routes") == {}


def test_a_reload_can_give_it_an_origin_and_take_that_away(start_larder, files):
    larder = start_larder(config=SESSIONS)
    client = larder.client()
    client.set("session:1", "mine")
    assert client.get("session:1") == b"mine"

    reload(larder, files + route("sessions", "session:{id}"))
    assert client.get("session:1") == b"from the origin"

    reload(larder, SESSIONS)
    assert client.get("session:1") is None
    assert [larder.route_stat("sessions", field) for field in ("hits", "misses")] == [1, 2]


def test_the_settings_show_where_compression_is_on(start_larder, files):
    def shown(*flags, config=None):
        settings = start_larder(*flags, config=config).stats("settings")
        return {name: value for name, value in settings.items() if name.endswith("compress")}

    assert shown() == {"compress": "no"}
    assert shown("--compress") == {"compress": "yes"}
    config = "compress = true\n" + files + route() + SESSIONS + "compress = false\n"
    assert shown(config=config) == {"compress": "yes", "sessions:compress": "no"}
    assert shown(config=files + route(compress=True)) == {"compress": "no", "posters:compress": "yes"}
