"""How much memory is needed and what is in it: on the wire, in `larder stats` and over HTTP."""

import json
import random
import subprocess

import pytest

from harness import Larder, eventually, find_program, run_larder
from harness.binary import Op, exchange, request, storing
from objects import request as fetch
from objects import samples

CONFIG = '[route.pages]\nkey = "page:{id}"\n[route.sessions]\nkey = "session:{id}"\n'
MULTIPLES = ["0.5x", "1x", "2x", "4x"]


def page(number):
    """About 1 KB that compresses well."""
    return json.dumps([{"id": number + n, "title": "A film", "rating": n % 5} for n in range(22)]).encode()


@pytest.fixture(scope="module")
def busy():
    """A Larder that has read, at random, pages that would take twice its memory. It is idle now."""
    with Larder("-m", 8, config=CONFIG, http=True) as larder:
        client, chance = larder.client(), random.Random(1)
        pages = {f"page:{n}": page(n) for n in range(16_000)}
        names = list(pages)
        for _ in range(1000):
            wanted = chance.sample(names, 200)
            found = client.get_many(wanted)
            client.set_many({key: pages[key] for key in wanted if key not in found})
        client.set_many({f"private:{n}": page(n) for n in range(500)})
        yield larder
        assert "panicked at" not in larder.log


def families(larder):
    """The fields of `stats families`, by family."""
    found = {}
    for name, value in larder.stats("families").items():
        family, _, field = name.rpartition(":")
        found.setdefault(family, {})[field] = value
    return found


def test_an_idle_server_has_nothing_to_tell(larder):
    assert larder.stats("sizing") == larder.stats("families") == {}
    assert "SIZING" not in run_larder("stats", "-s", larder.hostport).stdout


def test_sizing_gives_a_hit_ratio_for_four_sizes(busy):
    sizing = busy.stats("sizing")
    assert list(sizing) == MULTIPLES
    half, same, double, fourfold = map(float, sizing.values())
    assert 0 < half < same < double <= 1 and same < fourfold <= 1
    assert same == pytest.approx(busy.stat("get_hits") / busy.stat("cmd_get"), abs=0.15)


def test_families_are_routes_and_shapes_with_the_largest_first(busy):
    found = families(busy)
    pages, private = found["pages"], found["private:*"]
    assert next(iter(found)) == "pages" and (pages["kind"], private["kind"]) == ("route", "shape")
    assert int(pages["items"]) == busy.route_stat("pages", "items") and int(private["items"]) > 100
    assert 0.2 < float(pages["hit_ratio"]) < 0.8 and "hit_ratio" not in private
    assert int(pages["saved_bytes"]) == 0 and int(pages["savable_bytes"]) > int(pages["bytes"]) / 2


def test_replies_keep_their_order_on_both_protocols(busy):
    with busy.connect() as wire:
        wire.send("stats families\r\n" * 3 + "mn\r\n")
        assert list(iter(wire.line, b"MN")).count(b"END") == 3
    with busy.connect() as wire:
        for group, name in [(b"families", b"pages:items"), (b"sizing", b"2x")]:
            *fields, end = exchange(wire, request(Op.STAT, group))
            assert name in [field.key for field in fields] and not end.key


def test_no_key_can_break_the_reply_or_pass_for_a_route(start_larder):
    larder = start_larder(config=CONFIG)
    with larder.connect() as wire:
        for key in (b"page:1", b"pages", b"<b>%:1", b"a b\r\nEND\r\n\x1b\xff:1"):
            exchange(wire, request(Op.SET, key, b"value", extras=storing()))

    found = {name: (fields["kind"], fields["items"]) for name, fields in families(larder).items()}
    routes = {"pages": ("route", "1"), "sessions": ("route", "0")}
    assert found == routes | {"<b>%25:*": ("shape", "1"), "*": ("shape", "2")}


@pytest.mark.parametrize(
    ("flags", "setting", "compressed", "raw"),
    [([], "true", "sessions", "pages"), (["--compress"], "false", "pages", "sessions")],
)
def test_compression_saves_memory_only_where_it_is_on(start_larder, flags, setting, compressed, raw):
    larder = start_larder("-m", 8, *flags, config=f"{CONFIG}compress = {setting}\n")
    written = {f"{family}:{n}": page(n) for n in range(4000) for family in ("page", "session")}
    assert larder.client().set_many(written) == []

    eventually(lambda: int(families(larder)[compressed]["saved_bytes"]), 60, interval=0.2)
    untouched = families(larder)[raw]
    assert int(untouched["saved_bytes"]) == 0
    assert (int(untouched["savable_bytes"]) == 0) == (setting == "false")


@pytest.mark.parametrize("protocol", ["ascii", "binary"])
def test_families_are_forbidden_with_the_other_listings(start_larder, protocol):
    larder = start_larder("-X", "-B", protocol, config=CONFIG)
    with larder.connect() as wire:
        if protocol == "ascii":
            wire.set("private:1", "value")
            assert wire.ask("stats families") == b"CLIENT_ERROR stats families not allowed"
        else:
            exchange(wire, request(Op.SET, b"private:1", b"value", extras=storing()))
            (refusal,) = exchange(wire, request(Op.STAT, b"families"))
            assert refusal.status != 0

    shown = run_larder("stats", "-s", larder.hostport)
    assert shown.returncode == 0 and "sessions" in shown.stdout and "private" not in shown.stdout


def test_larder_stats_shows_both(busy):
    rows = [line.split() for line in run_larder("stats", "-s", busy.hostport).stdout.splitlines() if line]
    assert ["private:*", "shape"] in [row[:2] for row in rows]
    assert [row[:2] for row in rows[-4:]] == [
        ["0.5x", "4.00"],
        ["1x", "8.00"],
        ["2x", "16.00"],
        ["4x", "32.00"],
    ]

    (answer,) = json.loads(run_larder("stats", "--json", "-s", busy.hostport).stdout)
    assert list(answer["sizing"]) == MULTIPLES and answer["sizing"]["2x"] > answer["sizing"]["1x"]
    assert answer["families"]["pages"]["kind"] == "route" and answer["families"]["private:*"]["items"] > 0


def test_the_metrics_carry_the_curve_and_named_routes_only(busy):
    found = samples(busy)
    curve = {multiple: found["larder_sizing_hit_ratio", multiple] for multiple in MULTIPLES}
    assert curve == pytest.approx({name: float(it) for name, it in busy.stats("sizing").items()}, abs=0.02)
    assert found["larder_route_compression_savable_bytes", "pages"] > 0
    assert found["larder_route_compression_saved_bytes", "pages"] == 0
    assert found["larder_route_items", "pages"] > 0 and found["larder_route_healthy", "sessions"] == 1
    assert ("larder_route_loads_total", "pages") not in found

    metrics = fetch(busy.http_port, "/metrics").body
    assert b"private" not in metrics + fetch(busy.http_port, "/status.json").body
    result = subprocess.run(
        [find_program("promtool"), "check", "metrics"], input=metrics, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_the_status_page_draws_the_curve_and_the_contents(busy, start_larder, browser, cleanup):
    tab, errors = cleanup(browser.new_page()), []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(start_larder(http=True).http_url)
    tab.get_by_text("too few reads").wait_for()

    tab.goto(busy.http_url)
    points = eventually(
        lambda: tab.evaluate("document.querySelector('#sizing polyline')?.getAttribute('points')")
    )
    half, same, double, _ = (float(point.split(",")[1]) for point in points.split())
    assert half > same > double
    assert "8 MiB (now)" in tab.locator("#sizing").text_content()
    contents = tab.locator("#contents").inner_text()
    assert contents.index("pages") < contents.index("other keys") and "would save" in contents
    assert "private" not in tab.content() and errors == []
