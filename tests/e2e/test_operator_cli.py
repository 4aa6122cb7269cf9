"""`larder stats`, `explain`, `keys`, `purge`, `warm` and `ready`, against running servers."""

import json
import socket
import subprocess

import pytest

from harness import HOST, Fault, environment, eventually, free_port, larder_binary, run_larder

FILES = 700


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origin")
    for number in range(FILES):
        (folder / f"{number}.txt").write_text(f"file {number}")
    (folder / "a b%é").write_text("odd name")
    (folder / "large").write_bytes(bytes(2000))
    return f"""
        [backend.files]
        type = "directory"
        path = "{folder}"

        [route.files]
        key = "f:{{name}}"
        object = "{{name}}"
        backend = "files"
        ttl = "1h"
        wait = "20s"
        max_size = 1000
    """


@pytest.fixture
def server(start_larder, config):
    return start_larder(config=config)


def text(*arguments, status=0, **options):
    result = run_larder(*arguments, **options)
    assert result.returncode == status, result
    return result.stdout + result.stderr


def data(*arguments, status=0, **options):
    result = run_larder(*arguments, "--json", **options)
    assert result.returncode == status, result
    return json.loads(result.stdout)


def test_stats_shows_each_route_and_the_hot_keys(server):
    wire = server.connect()
    for _ in range(4):
        wire.get("f:1.txt")
    row = next(line for line in text("stats", "-s", server.hostport).splitlines() if "files" in line)
    assert row.split()[:6] == ["files", "3", "1", "75.0%", "1", "0"]

    for _ in range(100):
        wire.get_many(*["f:1.txt"] * 200, "f:2.txt")
    [answer] = data("stats", "--hot", "-s", server.hostport)
    assert answer["server"] == server.hostport and answer["stats"]["curr_items"] == 2
    assert answer["routes"]["files"]["loads"] == 2
    assert answer["hot_keys"][0]["key"] == "f:1.txt"
    assert "f:1.txt" in text("stats", "--hot", "-s", server.hostport)


def test_a_watch_goes_on_through_a_restart_and_ends_with_its_reader(server):
    command = [larder_binary(), "stats", "--watch", "20ms", "--json", "-s", server.hostport]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as watch:
        readings = (json.loads(line)[0] for line in watch.stdout)
        assert next(readings)["stats"]["pid"] == server.pid
        server.stop()
        assert any("error" in reading for reading in readings)
        server.start()
        assert next(reading for reading in readings if "stats" in reading)["stats"]["pid"] == server.pid
        watch.stdout.close()
        assert watch.wait(30) == 0


def test_explain_says_why_and_never_shows_the_value(server):
    def explain(key):
        return text("explain", key, "-s", server.hostport)

    assert "no route matches" in explain("other")
    assert "not cached" in explain("f:1.txt")
    server.connect().get_many("f:1.txt", "f:large")
    assert ": cached" in explain("f:1.txt") and "file 1" not in explain("f:1.txt")
    assert "max_size" in explain("f:large")
    assert data("explain", "f:1.txt", "-s", server.hostport)[0]["route"] == "files"


def test_keys_lists_a_prefix(larder):
    wire = larder.connect()
    for key, ttl in [("a:1", 0), ("a:2", 90), ("b:1", 0)]:
        wire.set(key, "12345", ttl)
    first, second = sorted(data("keys", "a:", "-s", larder.hostport), key=lambda row: row["key"])
    assert first == {"server": larder.hostport, "key": "a:1", "bytes": 5, "ttl": None}
    assert 0 < second["ttl"] <= 90
    assert text("keys", "b", "-s", larder.hostport).split() == ["BYTES", "TTL", "KEY", "5", "never", "b:1"]
    assert [len(data("keys", *more, "-s", larder.hostport)) for more in ([], ["--limit", 2], ["c"])] == [
        3,
        2,
        0,
    ]


def test_a_dry_run_counts_what_a_purge_then_drops_on_every_server(start_larder):
    servers = [start_larder(), start_larder()]
    for count, server in enumerate(servers, 11):
        for key in [f"old:{n}" for n in range(count)] + ["new:1"]:
            server.connect().set(key, "xx")
    both = ["-s", servers[0].hostport, "-s", servers[1].hostport]

    assert [(row["keys"], row["bytes"]) for row in data("purge", "old:", "--dry-run", *both)] == [
        (11, 22),
        (12, 24),
    ]
    assert "would purge 12 keys" in text("purge", "old:", "--dry-run", *both)
    assert [row["purged"] for row in data("purge", "old:", *both)] == [True, True]
    assert [row["key"] for row in data("keys", *both)] == ["new:1", "new:1"]


@pytest.mark.parametrize("prefix", ["", "a b", "a\r\nflush_all", "k" * 251])
def test_a_prefix_is_one_word(larder, prefix):
    larder.connect().set("a", "kept")
    assert "1 to 250 bytes" in text("purge", prefix, "-s", larder.hostport, status=1)
    assert larder.connect().get("a") == b"kept"


def test_a_failed_server_is_named_and_the_others_are_still_served(start_larder, cleanup):
    good, forbidding = start_larder(), start_larder("-F", "-X")
    silent = f"{HOST}:{cleanup(socket.create_server((HOST, 0))).getsockname()[1]}"
    dead = f"{HOST}:{free_port()}"
    good.connect().set("k", "v")
    servers = ["-s", f"{dead},{forbidding.hostport},{silent},{good.hostport}", "--timeout", "3s"]

    listed = {row["server"]: row for row in data("keys", *servers, status=1)}
    assert listed[good.hostport]["key"] == "k" and "not allowed" in listed[forbidding.hostport]["error"]
    output = text("purge", "k", *servers, status=1)
    assert f"{dead}: cannot connect" in output and f"{silent}: it was silent for 3s" in output
    assert f"{forbidding.hostport}: it answered" in output and good.connect().get("k") is None


def test_memcached_is_told_apart(memcached):
    for command in (["ready"], ["purge", "k"], ["stats"]):
        assert "is it Larder?" in text(*command, "-s", memcached.hostport, status=1)


def test_warm_loads_a_prefix_on_every_server(start_larder, config):
    servers = [start_larder(config=config), start_larder(config=config)]
    both = ["-s", servers[0].hostport, "-s", servers[1].hostport]
    assert [row["cached"] for row in data("warm", "f:1", *both)] == [111, 111]
    assert [server.route_stat("files", "items") for server in servers] == [111, 111]
    assert data("warm", "f:a", *both)[0]["cached"] == 1

    answer, _ = data("warm", "f:", *both, status=1)
    assert (answer["cached"], answer["failed"]) == (FILES + 1, 1) and "max_size" in answer["error"]
    assert "no keys" in text("warm", "g:", *both, status=1)


def test_warm_reads_keys_from_a_file_or_standard_input(server, tmp_path):
    (tmp_path / "keys").write_bytes("\ufefff:1.txt\r\n\r\nf:a b%é\r\nf:absent\r\nf:1.txt".encode())
    [answer] = data("warm", "--file", tmp_path / "keys", "-s", server.hostport)
    assert (answer["cached"], answer["absent"], answer["failed"]) == (2, 1, 0)
    listed = "".join(row["key"] + "\n" for row in data("keys", "-s", server.hostport))
    assert "2 cached" in text("warm", "--file", "-", "--encoded", "-s", server.hostport, stdin=listed)
    assert "no route matches" in text("warm", "--file", "-", "-s", server.hostport, stdin="g:1", status=1)
    assert "line 2" in text("warm", "--file", "-", "-s", server.hostport, stdin="k\n" + "k" * 251, status=1)


def test_warm_outwaits_a_slow_origin(start_larder, bucket, start_proxy):
    for number in range(5):
        bucket.put(f"p/{number}", b"poster")
    proxy = start_proxy(bucket.server.port, delay=0.3)
    route = '[route.p]\nkey = "p/{name}"\nbackend = "media"\nttl = "1h"\nwait = "10ms"'
    larder = start_larder(config=bucket.backend(port=proxy.port) + route)
    assert data("warm", "p/", "-s", larder.hostport)[0]["cached"] == 5
    assert larder.route_stat("p", "items") == 5


def test_ready_fails_until_the_preload_ends(start_larder, bucket, start_proxy):
    bucket.put("p/1", b"poster")
    proxy = start_proxy(bucket.server.port)
    proxy.fail(Fault.REFUSE)
    route = '[route.p]\nkey = "p/{name}"\nbackend = "media"\nttl = "1h"\npreload = true'
    larder = start_larder(config=bucket.backend(port=proxy.port) + route)
    assert "not ready" in text("ready", "-s", larder.hostport, status=1)
    proxy.heal()
    assert ": ready" in text("ready", "--wait", "50s", env={"LARDER_SERVER": f"localhost:{larder.port}"})


@pytest.mark.parametrize("way", ["unix", "binary", "text login", "sasl", "sasl over mutual tls"])
def test_every_command_works_through_every_door(start_larder, config, certificates, tmp_path, way):
    users = tmp_path / "users"
    users.write_text(f"ann@{socket.gethostname()}:pass word\n" if "sasl" in way else "ann:pass word\n")
    flags = {"unix": [], "binary": ["-B", "binary"], "text login": ["-Y", users]}.get(way, ["-S"])
    client = []
    if "tls" in way:
        flags += [*certificates.flags, "-o", f"ssl_verify_mode=2,ssl_ca_cert={certificates.ca}"]
        client += ["--tls-ca", certificates.ca, "--tls-cert", certificates.client_cert]
        client += ["--tls-key", certificates.client_key]
    larder = start_larder(*flags, config=config, unix=way == "unix", env={"MEMCACHED_SASL_PWDB": str(users)})
    larder.wait_for_log("listening on")
    bare = ["-s", larder.socket_path or larder.hostport]
    client += [*bare, "--user", "ann"]
    env = {"LARDER_PASSWORD": "pass word"}

    assert data("ready", *client, env=env)[0]["state"] == "ready"
    assert data("warm", "f:2", *client, env=env)[0]["cached"] == 111
    assert data("stats", "--hot", *client, env=env)[0]["routes"]["files"]["items"] == 111
    assert data("explain", "f:2.txt", *client, env=env)[0]["route"] == "files"
    # Nothing more: a login sent to a server that wants none would be stored.
    assert len(data("keys", *client, env=env)) == 111
    assert data("purge", "f:", *client, env=env)[0]["purged"]
    eventually(lambda: data("keys", *client, env=env) == [])

    if way not in ("unix", "binary"):
        assert "refused the user or password" in text(
            "ready", *client, env={"LARDER_PASSWORD": "x"}, status=1
        )
        assert ("--tls" if "tls" in way else "--user") in text("ready", *bare, status=1)
        assert "locked" in text("ready", "--or-locked", *bare)


def test_a_servers_certificate_is_verified(start_larder, certificates):
    server = ["-s", start_larder(*certificates.flags).hostport]
    assert "UnknownIssuer" in text("ready", "--tls", *server, status=1)
    assert "not valid for" in text(
        "ready", "--tls-ca", certificates.ca, "--tls-name", "other", *server, status=1
    )


def test_completions_offer_commands_and_flags():
    def complete(*words):
        script = (
            f"{text('completions', 'bash')}\nCOMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}\n"
        )
        script += f'_larder larder {words[-1]} {words[-2]}; echo "${{COMPREPLY[@]}}"'
        return subprocess.check_output(["bash"], input=script, text=True).split()

    assert complete("larder", "pu") == ["purge"]
    assert complete("larder", "purge", "--dr") == ["--dry-run"]
    assert all("purge" in text("completions", shell) for shell in ("zsh", "fish"))
