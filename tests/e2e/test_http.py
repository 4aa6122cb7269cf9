"""Metrics, health checks and the status page."""

import json
import subprocess

import pytest

from harness import Fault, eventually, find_program
from objects import request, route, samples


@pytest.fixture
def busy(start_larder, bucket):
    """A Larder that has loaded one poster, served it three times more, and missed another."""
    bucket.put("posters/private-name", "private-value")
    bucket.put("news/1", "news")
    routes = route(watch=True) + route("news", "news/{n}", preload=True)
    larder = start_larder(config=bucket.backend() + 'events_token = "private-token"\n' + routes, http=True)
    larder.wait_until_ready()
    client = larder.client()
    for key in ["posters/private-name"] * 4 + ["posters/missing"]:
        client.get(key)
    return larder


def test_promtool_accepts_the_metrics(busy, start_larder):
    for larder in (busy, start_larder(http=True)):
        metrics = request(larder.http_port, "/metrics").body
        result = subprocess.run(
            [find_program("promtool"), "check", "metrics"], input=metrics, capture_output=True
        )
        assert (result.returncode, result.stderr) == (0, b"")
        assert b"larder_get_hits_total" in metrics


def test_metrics_count_what_happened(busy):
    found = samples(busy)

    assert (found["larder_get_hits_total",], found["larder_get_misses_total",]) == (3, 2)
    assert found["larder_items",] == 2
    assert found["larder_memory_limit_bytes",] == busy.stat("limit_maxbytes")
    assert found["larder_route_hits_total", "posters"] == 3
    assert found["larder_route_hit_ratio", "posters"] == 0.6
    assert found["larder_route_origin_latency_seconds_count", "posters"] == 2
    assert found["larder_route_origin_latency_seconds_bucket", "+Inf", "posters"] == 2
    assert found["larder_route_origin_latency_seconds_sum", "posters"] > 0
    assert found["larder_route_feed_up", "posters"] == 1
    assert found["larder_route_feed_lag_seconds", "posters"] == 0
    assert found["larder_route_preload_keys", "news"] == 1
    assert ("larder_route_feed_up", "news") not in found


def test_no_page_shows_a_key_a_value_or_a_token(busy):
    for path in ("/", "/status.js", "/status.json", "/metrics", "/healthz", "/readyz"):
        reply = request(busy.http_port, path)
        assert reply.status == 200
        assert b"private-" not in reply.body
    assert request(busy.http_port, "/posters/private-name").status == 404
    assert request(busy.http_port, "/metrics", "POST").status == 405


def test_readyz_waits_for_the_first_preload(start_larder, bucket, start_proxy):
    bucket.put("posters/a", "value")
    proxy = start_proxy(bucket.server.port)
    proxy.fail(Fault.HANG)
    larder = start_larder(config=bucket.backend(port=proxy.port) + route(preload=True), http=True)

    assert request(larder.http_port, "/healthz").status == 200
    assert request(larder.http_port, "/readyz").status == 503
    proxy.heal()
    eventually(lambda: request(larder.http_port, "/readyz").status == 200)
    assert json.loads(request(larder.http_port, "/status.json").body)["cache"]["items"] == 1


def test_health_is_reported_while_the_cache_port_is_full(start_larder, cleanup):
    larder = start_larder("-c", 40, http=True)
    wires = [cleanup(larder.connect()) for _ in range(41)]

    assert b"Too many open connections" in wires[-1].rest()
    assert request(larder.http_port, "/healthz").status == 200


def test_the_status_page_charts_live_traffic_by_itself(busy, browser, cleanup):
    page = cleanup(browser.new_page())
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda sent: urls.append(sent.url))
    page.goto(busy.http_url)
    client = busy.client()

    def lines_are_drawn():
        client.delete("posters/private-name")
        client.get_many(["posters/private-name", "news/1"])
        return page.locator("svg:has(path[d*=L])").count() == 4

    eventually(lines_are_drawn, interval=0.1)
    assert page.locator("tr", has_text="posters").inner_text().count("feed live") == 1
    assert "preload done" in page.locator("tr", has_text="news").inner_text()
    assert all(url.startswith(busy.http_url) for url in urls)
    assert errors == []

    busy.stop()
    page.get_by_text("unreachable").wait_for()
