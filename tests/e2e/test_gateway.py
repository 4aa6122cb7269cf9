"""Published routes over HTTP."""

import re
import socket
import time

import pytest

from harness import HOST, Wire, eventually
from harness.fake_s3 import Exchange, FakeS3
from objects import MIB, directory, is_within_memory_bound, poster, request, route

POSTER = poster(1, 300_000)
PUBLISHED = route(publish=True)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "posters/private").mkdir(parents=True)
    (tmp_path / "posters/a.jpg").write_bytes(POSTER)
    (tmp_path / "posters/private/key").write_text("secret")
    (tmp_path / "secret").write_text("secret")
    return tmp_path


@pytest.fixture
def start_gateway(start_larder, files):
    """Returns a Larder whose `get(path, ...)` asks its gateway."""

    def start(*flags, top="", routes=PUBLISHED):
        larder = start_larder(*flags, config=top + directory(files) + routes, gateway=True)
        larder.get = lambda *words, **headers: request(larder.gateway_port, *words, **headers)
        return larder

    return start


def test_the_gateway_and_the_cache_port_share_one_cache(start_larder, bucket):
    bucket.put("posters/a b+é.jpg", POSTER)
    bucket.put("posters/b.jpg", POSTER)
    larder = start_larder(config=bucket.backend() + PUBLISHED, gateway=True)

    assert request(larder.gateway_port, "/posters/a%20b+%C3%A9.jpg?v=2").body == POSTER
    assert request(larder.gateway_port, "/posters/b.jpg").body == POSTER
    assert larder.client().get("posters/b.jpg") == POSTER
    assert larder.route_stat("posters", "loads") == 2

    larder.client().set("posters/b.jpg", "written")
    assert request(larder.gateway_port, "/posters/b.jpg").body == b"written"


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.JPG", "image/jpeg"), ("a.json", "application/json"), ("a.b/none", "application/octet-stream")],
)
def test_the_content_type_follows_the_extension(start_gateway, name, kind):
    larder = start_gateway()
    larder.client().set(f"posters/{name}", "")

    reply = larder.get(f"/posters/{name}")
    assert (reply.status, reply.headers["Content-Type"], reply.body) == (200, kind, b"")


def test_head_has_the_headers_of_get_and_no_body(start_gateway):
    larder = start_gateway()
    with Wire((HOST, larder.gateway_port)) as wire:
        wire.send("HEAD /posters/a.jpg HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        head, _, body = wire.rest().partition(b"\r\n\r\n")

    assert body == b""
    assert b"content-length: 300000" in head
    assert larder.get("/posters/a.jpg").headers["ETag"].encode() in head


def test_the_etag_is_the_same_on_every_node_and_follows_the_content(start_gateway):
    one, other = start_gateway(), start_gateway()
    etag = one.get("/posters/a.jpg").headers["ETag"]

    for tags in (etag, f"W/{etag}", f'"other", {etag}', "*"):
        reply = other.get("/posters/a.jpg", If_None_Match=tags)
        assert (reply.status, reply.body, reply.headers["ETag"]) == (304, b"", etag)
        assert "max-age" in reply.headers["Cache-Control"]

    other.client().set("posters/a.jpg", POSTER[:-1] + b"!")
    assert other.get("/posters/a.jpg", If_None_Match=etag).status == 200
    assert other.get("/posters/a.jpg", If_Match=etag).status == 412


def test_cache_control_gives_the_time_left(start_gateway):
    larder = start_gateway(routes=route(publish=True, ttl="1h", stale="1d"))
    pattern = r"public, max-age=(\d+), stale-while-revalidate=(\d+), stale-if-error=\2"

    def seconds():
        return map(int, re.fullmatch(pattern, larder.get("/posters/a.jpg").headers["Cache-Control"]).groups())

    fresh, stale = seconds()
    assert 3500 < fresh <= 3600
    assert 86300 < stale <= 86400
    eventually(lambda: next(seconds()) < fresh)


def test_ranges(start_gateway):
    larder = start_gateway()
    etag = larder.get("/posters/a.jpg").headers["ETag"]

    for asked, start, end in [("0-0", 0, 1), ("4095-299100", 4095, 299101), ("-10", 299990, 300000)]:
        reply = larder.get("/posters/a.jpg", Range=f"bytes={asked}", If_Range=etag)
        assert (reply.status, reply.body) == (206, POSTER[start:end])
        assert reply.headers["Content-Range"] == f"bytes {start}-{end - 1}/300000"

    outside = larder.get("/posters/a.jpg", Range="bytes=300000-")
    assert (outside.status, outside.headers["Content-Range"]) == (416, "bytes */300000")
    assert outside.headers["Cache-Control"] == "no-store"
    assert larder.get("/posters/a.jpg", Range="bytes=0-9", If_Range='"older"').body == POSTER


def test_failures_have_their_own_status_and_are_not_cacheable(start_larder, cleanup):
    s3 = cleanup(FakeS3())
    hasty = route("hasty", "hasty/{name}", publish=True, wait="100ms")
    larder = start_larder(config=s3.backend() + PUBLISHED + hasty, gateway=True)

    for script, path, status in [
        (Exchange.serve, "/posters/a", 404),
        (Exchange.throttle, "/posters/a", 502),
        (Exchange.hold, "/hasty/a", 504),
    ]:
        s3.fail(script)
        reply = request(larder.gateway_port, path)
        assert (reply.status, reply.headers["Cache-Control"]) == (status, "no-store")
        assert b"fake" not in reply.body


def test_unpublished_keys_are_unreachable_by_any_spelling(start_gateway):
    private = route("private", "posters/private/{name}") + route("rest", "{path}")
    larder = start_gateway(routes=PUBLISHED + private)
    assert larder.client().get_many(["secret", "posters/private/key"]).keys() == {
        "secret",
        "posters/private/key",
    }
    absent = larder.get("/posters/missing")

    for path in [
        *("/secret", "//secret", "/%73ecret", "/secret?posters/a.jpg", "/secret#/posters/a.jpg"),
        *(
            "/posters/../secret",
            "/posters/%2e%2e/secret",
            "/posters/..%2fsecret",
            "/posters/%252e%252e/secret",
        ),
        *(
            "/posters/private/key",
            "/posters/private%2Fkey",
            "/posters//private/key",
            "/posters/./private/key",
        ),
        *(
            "/posters/x/../private/key",
            "/posters/a%20secret",
            "/posters/a%0d%0aget%20secret",
            "/posters/a%00",
        ),
        *(f"http://{HOST}/secret", "/", "/metrics", "/healthz", "/posters/" + "n" * 300),
    ]:
        reply = larder.get(path)
        assert (reply.status, reply.body) == (404, absent.body), path


def test_nothing_but_reading_is_allowed(start_gateway):
    larder = start_gateway()
    for method in ("PUT", "POST", "DELETE", "PURGE", "OPTIONS"):
        reply = larder.get("/posters/a.jpg", method)
        assert (reply.status, reply.headers["Allow"]) == (405, "GET, HEAD")


def test_a_reload_can_withdraw_a_route(start_gateway, files):
    larder = start_gateway()
    assert larder.get("/posters/a.jpg").status == 200

    larder.reload(directory(files) + route())
    eventually(lambda: larder.get("/posters/a.jpg").status == 404)


def test_stored_content_runs_no_script(start_gateway, files, browser, cleanup):
    script = "<script>document.documentElement.setAttribute('ran', 'yes')</script>"
    (files / "posters/a.html").write_text(f"<p>page</p>{script}")
    (files / "posters/a.svg").write_text(f'<svg xmlns="http://www.w3.org/2000/svg">{script}</svg>')
    (files / "posters/a.txt").write_text(f"<html>{script}")
    larder = start_gateway()
    page = cleanup(browser.new_page())

    page.set_content(script)
    assert page.evaluate("document.documentElement.getAttribute('ran')") == "yes"
    for name in ("a.html", "a.svg", "a.txt"):
        assert page.goto(f"{larder.gateway_url}/posters/{name}").status == 200
        assert page.evaluate("[document.documentElement.getAttribute('ran'), origin]") == [None, "null"]


@pytest.mark.parametrize(
    ("setting", "readable"),
    [(None, False), ('"*"', True), ('["SITE"]', True), ('["https://other.example"]', False)],
)
def test_cors_lets_only_the_named_sites_read(start_gateway, browser, cleanup, setting, readable):
    site = cleanup(FakeS3())
    site.fail(lambda exchange: exchange.reply(200, b"<p>site</p>", {"Content-Type": "text/html"}))
    origin = f"http://{HOST}:{site.port}"
    larder = start_gateway(top=f"gateway_cors = {setting}\n".replace("SITE", origin) if setting else "")
    page = cleanup(browser.new_page())
    page.goto(origin)

    # The second request needs a preflight, and the first reply's ETag.
    revalidate = """async (url) => {
        const etag = (await fetch(url)).headers.get("ETag");
        return (await fetch(url, { headers: { "If-None-Match": etag } })).status;
    }"""
    outcome = page.evaluate(
        f"(url) => ({revalidate})(url).catch(() => 0)", f"{larder.gateway_url}/posters/a.jpg"
    )
    assert outcome == (304 if readable else 0)


def test_connections_are_limited_and_idle_ones_closed(start_gateway, cleanup):
    limited = start_gateway("-c", 40)
    wires = [cleanup(Wire((HOST, limited.gateway_port))) for _ in range(41)]
    assert wires[-1].rest().startswith(b"HTTP/1.1 503")
    assert wires[0].ask("HEAD /posters/a.jpg HTTP/1.1\r\nHost: x\r\n") == b"HTTP/1.1 200 OK"
    assert limited.client().set("the-cache-port", "has a limit of its own")

    with Wire((HOST, start_gateway("-o", "idle_timeout=1").gateway_port), timeout=20) as idle:
        idle.send("GET /posters/a.jpg HTTP/1.1\r\n")
        assert idle.rest() == b""


def test_a_connection_is_sound_after_it_has_been_idle(start_gateway):
    larder = start_gateway()
    ask = "GET /posters/a.jpg HTTP/1.1\r\nHost: x\r\nRange: bytes=%d-%d\r\n\r\n"

    def answer(wire):
        while wire.line():
            pass
        return wire.read(10)

    with Wire((HOST, larder.gateway_port)) as wire, Wire((HOST, larder.gateway_port)) as quiet:
        quiet.send(ask % (0, 9))
        assert answer(quiet) == POSTER[:10]
        held = larder.stat("client_bytes")
        eventually(lambda: larder.stat("client_bytes") == 0, what=f"{held} bytes of buffers to be given up")
        quiet.send(ask % (10, 19))
        assert answer(quiet) == POSTER[10:20]

        # Half of a pipelined request is in the buffers when they are given up.
        wire.send(ask % (0, 9) + ask % (10, 19) + (ask % (20, 29))[:25])
        assert answer(wire) + answer(wire) == POSTER[:20]
        time.sleep(1.5)
        wire.send((ask % (20, 29))[25:])
        assert answer(wire) == POSTER[20:30]


def test_oversized_headers_are_refused(start_gateway):
    with Wire((HOST, start_gateway().gateway_port)) as wire:
        assert wire.ask(f"GET /posters/a.jpg HTTP/1.1\r\nCookie: {'x' * 20_000}\r\n").startswith(
            b"HTTP/1.1 431"
        )


def test_readers_that_stall_cannot_hold_the_memory(start_gateway, files, cleanup):
    (files / "posters/0").write_bytes(poster(1, 6 * MIB))
    for n in range(1, 13):
        (files / f"posters/{n}").hardlink_to(files / "posters/0")
    larder = start_gateway("-m", 64)

    # Memory for five is found at once. The others get theirs as those are closed, five seconds later.
    for n in range(12):
        stalled = cleanup(socket.socket())
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.settimeout(30)
        stalled.connect((HOST, larder.gateway_port))
        stalled.sendall(b"GET /posters/%d HTTP/1.1\r\nHost: x\r\n\r\n" % n)
        assert stalled.recv(15) == b"HTTP/1.1 200 OK"

    assert larder.get("/posters/12").body == poster(1, 6 * MIB)
    assert is_within_memory_bound(larder, 64)
