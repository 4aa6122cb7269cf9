"""Who is let in, on the wire: -Y, -S, -B and -c."""

import pytest

from harness import eventually
from harness.binary import Op, Status, read_reply, request, storing
from transcript import converse

CONFIG = """
[backend.files]
type = "directory"
path = "{folder}"

[route.files]
key = "{{name}}.txt"
backend = "files"
ttl = "1h"
wait = "20s"
"""


@pytest.fixture
def start_locked(start_larder, tmp_path):
    (tmp_path / "secret.txt").write_text("classified")
    passwords = tmp_path / "passwords"
    passwords.write_text("ada:s3cret\n")

    def start(flag):
        flags = ["-Y", passwords] if flag == "-Y" else [flag]
        env = {"MEMCACHED_SASL_PWDB": str(passwords)}
        return start_larder(*flags, config=CONFIG.format(folder=tmp_path), env=env)

    return start


def call(wire, *arguments):
    wire.send(request(*arguments))
    return read_reply(wire)


def test_nothing_happens_before_a_text_login(start_locked):
    larder = start_locked("-Y")
    with larder.connect() as wire:
        commands = ["get secret.txt other", "mg secret.txt v", "prefetch secret.txt", "explain secret.txt"]
        commands += ["stats", "keys", "flush_all", "purge s", "add k 0 0 1\r\nx", "ms k 10\r\nada s3cret"]
        assert {wire.ask(command) for command in commands} == {b"CLIENT_ERROR unauthenticated"}
        for wrong in ["ada wrong", "ada s3cre", "bob s3cret", "ada "]:
            assert wire.set("k", wrong) == b"CLIENT_ERROR authentication failure"

        assert wire.set("k", "ada s3cret") == b"STORED"
        stats = wire.stats()
        assert (stats["curr_items"], stats["auth_errors"], wire.stats("routes")["files:loads"]) == (
            "0",
            "4",
            "0",
        )
        converse(wire, "get k secret.txt => VALUE secret.txt 0 10|classified|END")

    with larder.connect() as binary:
        assert binary.ask(request(Op.GET, b"secret.txt")) == b"CLIENT_ERROR unauthenticated"
    assert "s3cret" not in larder.log


def test_sasl(start_locked):
    larder = start_locked("-S")
    with larder.connect() as wire:
        assert call(wire, Op.VERSION).value == b"1.6.45"
        assert call(wire, Op.SASL_LIST).value == b"PLAIN"
        assert call(wire, Op.SASL_AUTH, b"PLAIN", b"\0ada\0wrong").status == Status.AUTH
        assert call(wire, Op.SASL_AUTH, b"CRAM-MD5", b"\0ada\0s3cret").status == Status.AUTH
        assert call(wire, Op.SASL_AUTH, b"PLAIN", b"\0ada\0s3cret").value == b"Authenticated"
        assert call(wire, Op.GET, b"secret.txt").value == b"classified"

    for packet in [(Op.GET, b"secret.txt"), (Op.SET, b"k", b"v", storing()), (Op.STAT,), (Op.FLUSH,)]:
        with larder.connect() as wire:
            assert call(wire, *packet).status == Status.AUTH
            assert wire.rest() == b""
    with larder.connect() as text:
        text.send("get secret.txt\r\n")
        assert text.rest() == b""


def test_one_protocol_can_be_required(start_larder):
    with start_larder("-B", "binary").connect() as wire:
        wire.send("version\r\n")
        assert wire.rest() == b""
    with start_larder("-B", "ascii").connect() as wire:
        assert wire.ask(request(Op.NOOP)) == b"ERROR"


def test_connections_past_the_limit_are_told_so(start_larder, cleanup):
    larder = start_larder("-c", 5)
    admitted = [cleanup(larder.connect()) for _ in range(5)]
    assert {wire.ask("mn") for wire in admitted} == {b"MN"}
    with larder.connect() as extra:
        assert extra.rest() == b"ERROR Too many open connections\r\n"
    assert admitted[0].stats()["rejected_connections"] == "1"

    admitted.pop().close()
    eventually(lambda: admitted[0].stats()["curr_connections"] == "4")
    with larder.connect() as wire:
        assert wire.ask("mn") == b"MN"
