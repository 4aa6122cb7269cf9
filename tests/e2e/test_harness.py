"""The proxy's faults are what they claim to be, since the fault tests rest on them."""

import time

import pytest

from harness import HOST, Fault, Wire, eventually


@pytest.fixture
def proxy(memcached, start_proxy):
    with memcached.connect() as wire:
        wire.set("k", "0123456789")
    return start_proxy(memcached.port)


@pytest.fixture
def wire(proxy, cleanup):
    return cleanup(Wire((HOST, proxy.port)))


def test_it_delays_and_counts(proxy, wire):
    proxy.delay = 0.05
    started = time.monotonic()
    assert wire.get("k") == b"0123456789"
    assert time.monotonic() - started >= 0.05
    assert (proxy.connections, proxy.count(b"get k"), proxy.bytes_from_origin) == (1, 1, 31)


def test_hang_holds_the_reply_until_healed(proxy, wire):
    proxy.fail(Fault.HANG)
    wire.send("get k\r\n")
    eventually(lambda: proxy.held == 1)
    assert proxy.bytes_from_origin == 0
    proxy.heal()
    assert wire.values() == {b"k": b"0123456789"}


def test_drip_slows_the_rest_of_the_reply(proxy, wire):
    proxy.fail(Fault.DRIP, after=28)
    started = time.monotonic()
    assert wire.get("k") == b"0123456789"
    assert time.monotonic() - started >= 0.29


def test_cut_closes_in_mid_reply(proxy, wire):
    proxy.fail(Fault.CUT, after=5)
    wire.send("get k\r\n")
    assert wire.rest() == b"VALUE"


def test_reset_resets(proxy, wire):
    proxy.fail(Fault.RESET)
    with pytest.raises(ConnectionResetError):
        wire.get("k")


def test_refuse_lasts_until_healed(proxy):
    proxy.fail(Fault.REFUSE)
    with pytest.raises(ConnectionRefusedError):
        Wire((HOST, proxy.port))
    proxy.heal()
    with Wire((HOST, proxy.port)) as wire:
        assert wire.get("k") == b"0123456789"
