"""`stale`, revalidation and refreshing ahead, against a real S3 server."""

import time

import pytest

from harness import Fault, eventually
from objects import cached, poster, route

TTL = 1


@pytest.fixture
def proxy(bucket, start_proxy):
    return start_proxy(bucket.server.port)


@pytest.fixture
def start_expired(start_larder, bucket, proxy):
    """Starts a Larder that holds posters/a past its ttl."""

    def start(stale="1h"):
        bucket.put("posters/a", poster("old", 200_000))
        larder = start_larder(config=bucket.backend(port=proxy.port) + route(ttl=TTL, stale=stale))
        assert larder.client().get("posters/a") == poster("old", 200_000)
        time.sleep(TTL + 0.2)
        return larder

    return start


def test_a_stale_value_is_served_at_once_and_revalidated_once(start_expired, bucket, proxy):
    larder = start_expired()
    client = larder.client()
    bucket.put("posters/a", "new")
    asked = proxy.count(b"/posters/a")

    proxy.fail(Fault.HANG)
    assert all(client.get("posters/a") == poster("old", 200_000) for _ in range(20))
    eventually(lambda: proxy.held)
    assert proxy.count(b"/posters/a") == asked + 1
    assert larder.route_stat("posters", "stale_hits") == 20

    proxy.heal()
    eventually(lambda: client.get("posters/a") == b"new")


def test_an_unchanged_object_is_not_downloaded_again(start_expired, proxy):
    larder = start_expired()
    downloaded = proxy.bytes_from_origin

    assert larder.client().get("posters/a") == poster("old", 200_000)
    eventually(lambda: larder.route_stat("posters", "unchanged"))

    assert larder.client().get("posters/a") == poster("old", 200_000)
    assert proxy.bytes_from_origin - downloaded < 5000
    assert larder.route_stat("posters", "errors") == 0


def test_a_value_outlives_its_origin_until_stale_runs_out(start_expired, proxy):
    larder = start_expired(stale="4s")
    client = larder.client()
    proxy.fail(Fault.REFUSE)

    assert client.get("posters/a") == poster("old", 200_000)
    eventually(lambda: larder.route_stat("posters", "errors"))
    assert client.get("posters/a") == poster("old", 200_000)
    eventually(lambda: client.get("posters/a") is None)


def test_a_value_goes_when_the_origin_says_it_is_gone(start_expired, bucket):
    larder = start_expired()
    bucket.delete("posters/a")

    larder.client().get("posters/a")
    eventually(lambda: not cached(larder))
    assert larder.client().get("posters/a") is None


@pytest.mark.parametrize("command", ["delete posters/a", "purge posters/", "flush_all"])
def test_a_removed_value_is_neither_served_stale_nor_revived_by_a_304(start_expired, bucket, proxy, command):
    larder = start_expired()
    wire = larder.connect()
    proxy.fail(Fault.HANG)
    wire.get("posters/a")
    eventually(lambda: proxy.held, what="the revalidation")

    bucket.put("posters/a", "new")
    assert wire.ask(command) in (b"DELETED", b"NOT_FOUND", b"OK")
    proxy.heal()

    assert wire.get("posters/a") == b"new"


def test_a_key_in_steady_use_is_refreshed_before_it_can_miss(start_larder, bucket):
    bucket.put("posters/a", "old")
    larder = start_larder(config=bucket.backend() + route(ttl="8s"))
    client = larder.client()
    assert client.get("posters/a") == b"old"
    bucket.put("posters/a", "new")

    eventually(lambda: client.get("posters/a") == b"new")
    assert larder.route_stat("posters", "misses") == 1
