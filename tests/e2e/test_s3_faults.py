"""An S3 that misbehaves: a scripted one, and the real one restarted under load."""

import base64
import json
import ssl
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymemcache.exceptions import MemcacheServerError

import harness
from harness import Fault, eventually, run_larder
from harness.fake_s3 import Exchange, FakeS3
from harness.process import ACCESS_KEY, SECRET_KEY
from objects import (
    MIB,
    cached,
    credentials_from,
    is_within_memory_bound,
    poster,
    put_all,
    request,
    route,
    write_credentials,
)

POSTERS = {f"posters/{n}": poster(n) for n in range(300)}
# The fake lists nothing, so this warning ends the start-up check.
CHECKED = "matches this route yet"


@pytest.fixture
def s3(cleanup):
    server = cleanup(FakeS3())
    server.objects = dict(POSTERS)
    return server


def breaker_is_open(larder):
    return larder.route_stats("posters")["breaker_open"] == "1"


def unframed(exchange):
    exchange.begin(200, {"Connection": "close"})
    exchange.wfile.write(b"the first half")


def unfinished_chunks(exchange):
    exchange.begin(200, {"Transfer-Encoding": "chunked", "Connection": "close"})
    exchange.wfile.write(b"4\r\nhalf\r\n")


def corrupt(exchange):
    checksum = base64.b64encode(zlib.crc32(b"sound").to_bytes(4)).decode()
    exchange.reply(200, b"sOund", {"x-amz-checksum-crc32": checksum})


def endless(status):
    def script(exchange):
        exchange.begin(status, {"Transfer-Encoding": "chunked", "Connection": "close"})
        for _ in range(2000):
            exchange.wfile.write(b"10000\r\n%b\r\n" % bytes(0x10000))

    return script


FAILURES = {
    "hang": (Exchange.hold, "timeout"),
    "drip": (Exchange.drip, "timeout"),
    "cut": (Exchange.cut, "reading s3://fake/posters/1"),
    "reset": (Exchange.reset, "fake"),
    "throttle": (Exchange.throttle, "HTTP 503 SlowDown"),
    "internal error": (lambda exchange: exchange.refuse(500, "InternalError"), "HTTP 500 InternalError"),
    "no length": (unframed, "may be cut short"),
    "unfinished chunks": (unfinished_chunks, "reading s3://fake/posters/1"),
    "wrong checksum": (corrupt, "checksum"),
    "partial content": (lambda exchange: exchange.reply(206, b"part"), "not a whole object"),
    "304 unasked": (lambda exchange: exchange.begin(304, {}), "HTTP 304"),
    "404 from a web server": (
        lambda exchange: exchange.reply(404, b"<html>Not found</html>"),
        "an S3 server",
    ),
    "404 with no body": (lambda exchange: exchange.reply(404), "an S3 server"),
    "403": (lambda exchange: exchange.refuse(403, "AccessDenied"), "s3:ListBucket"),
    "endless object": (endless(200), "max_size"),
    "endless error": (endless(500), "length limit"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_is_a_logged_miss_that_leaves_nothing_behind(start_larder, s3, failure):
    script, cause = FAILURES[failure]
    config = s3.backend() + 'timeout = "2s"\n' + route(missing_ttl="1h")
    larder = start_larder(config=config, env={"AWS_SESSION_TOKEN": "session-secret"})
    client = larder.client()
    larder.wait_for_log(CHECKED)
    eventually(lambda: client.get("posters/0"))
    errors = larder.route_stat("posters", "errors")

    s3.fail(script)
    assert client.get_many(["posters/0", "posters/1"]) == {"posters/0": POSTERS["posters/0"]}
    assert larder.route_stat("posters", "errors") == errors + 1
    assert cached(larder) == {"posters/0"}
    larder.wait_for_log(cause)
    assert "session-secret" not in larder.log

    s3.heal()
    assert client.get("posters/1") == POSTERS["posters/1"]


def test_chunks_need_no_length(start_larder, s3):
    def chunked(exchange):
        exchange.begin(200, {"Transfer-Encoding": "chunked"})
        exchange.wfile.write(b"3\r\nall\r\n5\r\n here\r\n0\r\n\r\n")

    s3.fail(chunked)
    assert start_larder(config=s3.backend() + route()).client().get("posters/1") == b"all here"


@pytest.mark.parametrize(
    "headers",
    [
        [("Content-Disposition", 'attachment; filename="caf\xe9.jpg"'), ("x-amz-meta-title", "caf\xe9")],
        [("ETag", '"caf\xe9"')],
        [("Content-Type", "a/b"), ("Content-Type", "c/d"), ("ETag", '"1"'), ("ETag", '"2"')],
        [("Last-Modified", "yesterday"), ("Expires", "0"), ("x-amz-tagging-count", "few")],
        [(f"x-amz-meta-{n}", "x") for n in range(300)],
        [("x-amz-meta-note", "a\x01b"), ("x-amz-meta-a b", "c")],
    ],
    ids=["latin-1", "latin-1 etag", "repeated", "malformed", "hundreds", "illegal"],
)
def test_no_header_can_fail_a_load(start_larder, s3, headers):
    def script(exchange):
        exchange.send_response(200)
        for name, value in [*headers, ("Content-Length", "6")]:
            exchange.send_header(name, value)
        exchange.end_headers()
        exchange.wfile.write(b"poster")

    s3.fail(script)
    assert start_larder(config=s3.backend() + route()).client().get("posters/1") == b"poster"


def test_a_real_object_with_a_latin_1_header(start_larder, cleanup):
    minio = cleanup(harness.MinIO())
    bucket = minio.create_bucket()
    allow_anyone(bucket, "s3:PutObject")
    disposition = 'attachment; filename="caf\xe9.jpg"'
    path = f"/{bucket.name}/posters/1"
    assert request(minio.port, path, "PUT", b"poster", Content_Disposition=disposition).status == 200
    assert minio.client.head_object(Bucket=bucket.name, Key="posters/1")["ContentDisposition"] == disposition
    assert start_larder(config=bucket.backend() + route()).client().get("posters/1") == b"poster"


def allow_anyone(bucket, action):
    objects = f"arn:aws:s3:::{bucket.name}/*"
    grant = {"Effect": "Allow", "Principal": "*", "Action": action, "Resource": objects}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
    bucket.server.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)


def test_a_public_bucket_needs_no_credentials(start_larder, cleanup, tmp_path):
    bucket = cleanup(harness.MinIO()).create_bucket()
    bucket.put("posters/1", "poster")
    allow_anyone(bucket, "s3:GetObject")
    env = credentials_from(tmp_path / "none")
    larder = start_larder(config=bucket.backend() + "anonymous = true\n" + route(), env=env)
    larder.wait_for_state("posters", "ok")
    assert larder.client().get("posters/1") == b"poster"
    assert run_larder("check", "--config", larder.config_path, env=env).returncode == 0


def test_a_rewritten_credentials_file_is_read_again(start_larder, cleanup, tmp_path):
    bucket, file = cleanup(harness.MinIO()).create_bucket(), tmp_path / "credentials"
    bucket.put("posters/1", "poster")
    write_credentials(file, ACCESS_KEY, "revoked")
    larder = start_larder(config=bucket.backend() + route(), env=credentials_from(file))
    assert larder.client().get("posters/1") is None
    assert "correct the AWS credentials" in larder.wait_for_state("posters", "failing")
    write_credentials(file, ACCESS_KEY, SECRET_KEY)
    assert larder.client().get("posters/1") == b"poster"


def test_an_https_endpoint_must_have_a_trusted_certificate(start_larder, cleanup, certificates):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.server_cert, certificates.server_key)
    s3 = cleanup(FakeS3(tls))
    s3.objects = {"posters/big": poster(1, 3 * MIB)}
    config = s3.backend().replace("http:", "https:") + route()

    trusting = start_larder(config=config, env={"SSL_CERT_FILE": str(certificates.ca)})
    assert trusting.client().get("posters/big") == poster(1, 3 * MIB)
    wary = start_larder(config=config)
    assert wary.client().get("posters/big") is None
    wary.wait_for_log("invalid peer certificate")


def test_a_proxy_named_by_the_environment_is_used(start_larder, s3):
    nobody = harness.free_port()
    env = {"HTTP_PROXY": f"http://{harness.HOST}:{s3.port}"}
    larder = start_larder(config=s3.backend(port=nobody) + route(), env=env)

    assert larder.client().get("posters/1") == POSTERS["posters/1"]


def test_a_passing_throttle_is_retried(start_larder, s3):
    s3.fail(lambda exchange: exchange.throttle() if len(s3.requests) < 3 else exchange.serve())
    assert start_larder(config=s3.backend() + route()).client().get("posters/1") == POSTERS["posters/1"]


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (403, "AccessDenied", "AWS answers 403 for keys that are only missing"),
        (301, "PermanentRedirect", 'set region = "eu-west-1"'),
        (400, "AuthorizationHeaderMalformed", 'set region = "eu-west-1"'),
    ],
)
def test_check_explains_what_aws_refuses(s3, tmp_path, status, code, words):
    s3.fail(lambda exchange: exchange.refuse(status, code, {"x-amz-bucket-region": "eu-west-1"}))
    (tmp_path / "larder.toml").write_text(s3.backend() + route())

    result = run_larder("check", "--config", tmp_path / "larder.toml")
    assert result.returncode != 0
    assert words in result.stdout + result.stderr


@pytest.mark.parametrize("script", [Exchange.hold, Exchange.drip])
def test_a_command_answers_after_wait_and_the_load_goes_on(start_larder, s3, script):
    strict = route("strict", "strict/{name}", object="posters/{name}", wait="200ms", on_error="error")
    larder = start_larder(config=s3.backend() + 'timeout = "10m"\n' + route(wait="200ms") + strict)
    keys = list(POSTERS)[:30]
    s3.fail(script)

    assert larder.client().get_many(keys) == {}
    with pytest.raises(MemcacheServerError):
        larder.client().get("strict/1")

    s3.heal()
    eventually(lambda: cached(larder, "posters/") == set(keys))
    assert len(s3.requests) == 31


def test_a_waiting_client_does_not_delay_the_hits_of_others(start_larder, s3):
    larder = start_larder("-t", 1, config=s3.backend() + 'timeout = "10m"\n' + route(wait="10m"))
    waiting, other = larder.connect(), larder.connect()
    other.get("posters/0")

    s3.fail(Exchange.hold)
    waiting.send("get posters/1\r\n")
    eventually(lambda: "posters/1" in s3.requests)
    assert other.get("posters/0") == POSTERS["posters/0"]

    s3.heal()
    assert waiting.values() == {b"posters/1": POSTERS["posters/1"]}


def test_the_breaker_spares_a_throttling_origin(start_larder, s3):
    larder = start_larder(config=s3.backend() + route())
    client = larder.client()
    s3.fail(Exchange.throttle)

    assert all(client.get(key) is None for key in POSTERS)
    assert breaker_is_open(larder)
    assert len(s3.requests) < len(POSTERS) / 3

    s3.heal()
    eventually(lambda: client.get("posters/1") == POSTERS["posters/1"], timeout=5)
    assert client.get_many(POSTERS) == POSTERS


@pytest.mark.parametrize("fault", [Fault.REFUSE, Fault.HANG])
def test_service_is_back_soon_after_the_origin(start_larder, s3, start_proxy, fault):
    proxy = start_proxy(s3.port)
    larder = start_larder(config=s3.backend(port=proxy.port) + 'timeout = "1s"\n' + route(wait="100ms"))
    client = larder.client()
    proxy.fail(fault)
    eventually(lambda: not client.get_many(list(POSTERS)[:50]) and breaker_is_open(larder))

    proxy.heal()
    eventually(lambda: client.get("posters/299") == POSTERS["posters/299"], timeout=5)
    eventually(lambda: client.get_many(POSTERS) == POSTERS)


def test_bad_keys_cannot_open_the_breaker(start_larder, bucket):
    put_all(bucket, {"posters/good": "good", "posters/huge": bytes(2000)})
    larder = start_larder(config=bucket.backend() + route(max_size="1KiB"))
    wire = larder.connect()

    for n in range(20):
        for name in (b"huge", b"../%d" % n, b"\xff%d" % n, b"a\\..\\%d" % n, b"good/%d" % n, b"\x01%d" % n):
            assert wire.get(b"posters/" + name) is None

    assert not breaker_is_open(larder)
    assert wire.get("posters/good") == b"good"


def test_max_loads_holds_on_a_cold_start_and_after_flush_all(start_larder, s3, cleanup):
    larder = start_larder(config=s3.backend() + 'max_loads = 8\ntimeout = "60s"\n' + route(wait="60s"))
    larder.wait_for_log(CHECKED)
    pages = {cleanup(larder.connect()): list(POSTERS)[n::20] for n in range(20)}

    for misses in (len(POSTERS), 2 * len(POSTERS)):
        s3.fail(Exchange.hold)
        for wire, keys in pages.items():
            wire.send(f"get {' '.join(keys)}\r\n")
        eventually(lambda misses=misses: s3.unanswered >= 8 and larder.stat("get_misses") == misses)
        s3.heal()

        for wire, keys in pages.items():
            assert wire.values() == {key.encode(): POSTERS[key] for key in keys}
        assert s3.peak_unanswered == 8
        assert larder.client().flush_all()


def test_the_queue_behind_max_loads_is_bounded(start_larder, s3):
    larder = start_larder(config=s3.backend() + 'max_loads = 4\ntimeout = "10m"\n' + route(wait="10ms"))
    larder.wait_for_log(CHECKED)
    s3.fail(Exchange.hold)

    with larder.connect() as wire:
        for batch in range(10):
            assert wire.get_many(*(f"posters/{batch}-{n}" for n in range(5000))) == {}

    larder.wait_for_log("loads already wait")
    assert len(s3.requests) <= 4
    assert is_within_memory_bound(larder, 64)
    larder.kill()  # or the whole queue would now be served


def test_60_loads_of_8_mib_stay_within_the_memory_bound(start_larder, s3):
    body = poster(1, 8 * MIB)
    s3.objects = {f"posters/{n}": body for n in range(60)}
    larder = start_larder("-m", 64, config=s3.backend() + 'timeout = "120s"\n' + route(wait="120s"))
    s3.fail(Exchange.hold)

    def read(key):
        # pymemcache reads 4 KiB at a time, and 60 threads of that can look stalled on a busy machine.
        with harness.Wire(larder.address, timeout=120) as wire:
            return wire.get(key) == body

    with ThreadPoolExecutor(60) as pool:
        reads = [pool.submit(read, key) for key in s3.objects]
        eventually(lambda: len(s3.requests) == 60)
        s3.heal()
        with larder.connect() as polite:
            assert polite.set("small", "value") == b"STORED"
        assert [read.result() for read in reads] == [True] * 60

    assert is_within_memory_bound(larder, 64)


def test_no_wrong_value_is_served_while_the_real_server_restarts(start_larder, cleanup):
    minio = cleanup(harness.MinIO())
    bucket = minio.create_bucket()
    posters = {f"posters/{n}": poster(n, 300_000) for n in range(12)}
    put_all(bucket, posters)
    larder = start_larder(config=bucket.backend() + route(wait="2s"))
    done = threading.Event()

    def churn(keys):
        client = larder.client()
        while not done.is_set():
            assert all(value == posters[key] for key, value in client.get_many(keys).items())
            client.delete_many(keys)
            time.sleep(0.005)

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(churn, list(posters)[n::3]) for n in range(3)]
        try:
            eventually(lambda: larder.route_stat("posters", "loads") > 50)
            minio.kill()
            eventually(lambda: breaker_is_open(larder))
            minio.start()
            eventually(lambda: larder.client().get("posters/0"), timeout=5)
        finally:
            done.set()
        for reader in readers:
            reader.result()

    eventually(lambda: larder.client().get_many(posters) == posters)
