"""Reading through to a real S3 server and to a directory."""

import gzip

import pytest

import harness
from harness import Fault, eventually, run_larder
from objects import MIB, cached, directory, poster, put_all, route


def test_a_miss_is_answered_from_the_bucket_and_then_from_memory(start_larder, bucket, start_proxy):
    bucket.put("recs/7.json", b'{"posters": []}')
    proxy = start_proxy(bucket.server.port)
    recs = route("recs", "recs:{id:int}", object="recs/{id}.json", type="str")
    larder = start_larder(config=bucket.backend(port=proxy.port) + recs)
    client = harness.caches.Client(("localhost", larder.port), timeout=30)

    assert [client.get("recs:7") for _ in range(3)] == [b'{"posters": []}'] * 3
    assert client.get_many(["recs:007", "recs:8"]) == {}
    assert (larder.stat("get_hits"), larder.stat("get_misses")) == (2, 3)
    assert larder.route_stat("recs", "loads") == 2
    assert larder.route_stat("recs", "errors") == 0
    assert f"s3://{bucket.name}/recs/7.json" in larder.connect().fields("explain recs:7").values()


def test_200_clients_on_one_cold_key_make_one_read(start_larder, bucket, start_proxy, cleanup):
    bucket.put("posters/new", poster(1))
    proxy = start_proxy(bucket.server.port)
    larder = start_larder(config=bucket.backend(port=proxy.port) + route())
    wires = [cleanup(larder.connect()) for _ in range(200)]

    proxy.fail(Fault.HANG)
    for wire in wires:
        wire.send("get posters/new\r\n")
    eventually(lambda: larder.route_stat("posters", "coalesced") == 199)
    proxy.heal()

    assert all(wire.values() == {b"posters/new": poster(1)} for wire in wires)
    assert larder.route_stat("posters", "loads") == 1
    # The start-up check asks whether the object has changed, which downloads nothing.
    assert proxy.count(b"/posters/new") - proxy.count(b"if-none-match:") == 1


def test_the_objects_of_a_multi_get_load_together(start_larder, bucket, start_proxy):
    posters = {f"posters/{n}": poster(n) for n in range(30)}
    put_all(bucket, posters)
    proxy = start_proxy(bucket.server.port)
    wire = start_larder(config=bucket.backend(port=proxy.port) + route()).connect()

    proxy.fail(Fault.HANG)
    wire.send(f"get {' '.join(posters)}\r\n")
    eventually(lambda: proxy.held >= 30, what="30 requests at once")
    proxy.heal()

    assert [(key.decode(), value) for key, value in wire.values().items()] == list(posters.items())


def test_a_3_mib_poster_is_cached_with_default_flags(start_larder, bucket):
    bucket.put("posters/big", poster(1, 3 * MIB))
    larder = start_larder(config=bucket.backend() + route())

    assert [larder.client().get("posters/big") for _ in range(2)] == [poster(1, 3 * MIB)] * 2
    assert larder.route_stat("posters", "loads") == 1


def test_an_object_over_max_size_fails_with_the_fix(start_larder, bucket):
    put_all(bucket, {"posters/fits": poster(1, MIB), "posters/over": poster(2, MIB + 1)})
    larder = start_larder(config=bucket.backend() + route(max_size="1MiB"))

    assert set(larder.client().get_many(["posters/fits", "posters/over"])) == {"posters/fits"}
    larder.wait_for_log("raise max_size")


def test_objects_come_back_as_stored(start_larder, bucket):
    packed = gzip.compress(b"text")
    bucket.server.client.put_object(Bucket=bucket.name, Key="posters/gz", Body=packed, ContentEncoding="gzip")
    bucket.put("posters/empty", b"")
    larder = start_larder(config=bucket.backend() + route())

    assert larder.connect().get_many("posters/gz", "posters/empty") == {
        b"posters/gz": packed,
        b"posters/empty": b"",
    }
    assert cached(larder) == {"posters/gz", "posters/empty"}


def test_names_are_never_encoded_twice(start_larder, bucket):
    names = [f"posters/{name}" for name in ("a+b", "a%2Bb", "100%", "why?", "#1", "café/映画", "a&b=c")]
    put_all(bucket, {name: name for name in names})
    wire = start_larder(config=bucket.backend() + route()).connect()

    assert wire.get_many(*names) == {name.encode(): name.encode() for name in names}
    assert wire.get(b"posters/\xff") is None


def test_dot_and_empty_segments_never_reach_the_server(start_larder, bucket, start_proxy):
    put_all(bucket, {"posters/a": "public", "secret": "secret"})
    proxy = start_proxy(bucket.server.port)
    larder = start_larder(
        config=bucket.backend(port=proxy.port) + route(key="p:{name}", object="posters/{name}")
    )

    assert larder.connect().get_many("p:../secret", "p:./a", "p:/a", "p:a/", "p:x/../a", "p:..") == {}
    assert larder.connect().get("p:..\\secret") is None  # SeaweedFS would serve it
    assert proxy.count(b"secret") == proxy.count(b"/./") == proxy.count(b"/..") == proxy.count(b"//a") == 0
    assert larder.route_stat("posters", "errors") == 0


def test_only_no_such_key_is_remembered_as_absent(start_larder, s3_server):
    late = harness.Bucket(s3_server, "made-late")
    larder = start_larder(config=late.backend() + route(missing_ttl="1h"))
    client = larder.client()
    larder.wait_for_log("NoSuchBucket")

    assert client.get("posters/a") is None
    s3_server.create_bucket(late.name).put("posters/a", "here")
    assert client.get("posters/a") == b"here"

    assert client.get("posters/b") is None
    late.put("posters/b", "too late")
    assert client.get("posters/b") is None


def test_an_endpoint_with_a_host_name_is_addressed_by_path(start_larder, bucket):
    bucket.put("posters/a", "found")
    larder = start_larder(config=bucket.backend().replace(harness.HOST, "localhost") + route())

    assert larder.client().get("posters/a") == b"found"


def test_an_origin_that_hangs_does_not_delay_start_up(start_larder, bucket, start_proxy):
    bucket.put("posters/a", "found")
    proxy = start_proxy(bucket.server.port)
    proxy.fail(Fault.HANG)
    larder = start_larder(config=bucket.backend(port=proxy.port) + 'timeout = "10m"\n' + route())
    eventually(lambda: proxy.held)

    assert larder.client().set("plain", "value")
    proxy.heal()
    assert larder.client().get("posters/a") == b"found"


@pytest.mark.parametrize(
    ("change", "env", "words"),
    [
        (('bucket = "', 'bucket = "no-such-'), {}, "NoSuchBucket"),
        (("endpoint", "# endpoint"), {"AWS_REGION": ""}, "no AWS region"),
    ],
)
def test_check_names_the_mistake(bucket, tmp_path, change, env, words):
    bucket.put("posters/a", "found")
    config = tmp_path / "larder.toml"
    config.write_text(bucket.backend() + route())
    assert run_larder("check", "--config", config).returncode == 0

    config.write_text(bucket.backend().replace(*change) + route())
    result = run_larder("check", "--config", config, env=env)
    assert result.returncode != 0
    assert words in result.stdout + result.stderr


def test_wrong_credentials_are_named_but_not_shown(start_larder, cleanup):
    bucket = cleanup(harness.MinIO()).create_bucket()
    larder = start_larder(config=bucket.backend() + route(), env={"AWS_SECRET_ACCESS_KEY": "wrong-secret"})

    larder.wait_for_log("SignatureDoesNotMatch")
    assert "correct the AWS credentials" in larder.log
    assert "wrong-secret" not in larder.log


def test_a_directory_serves_its_files_and_nothing_beside_them(start_larder, tmp_path):
    public = tmp_path / "public"
    (public / "posters").mkdir(parents=True)
    (public / "posters/big").write_bytes(poster(1, 3 * MIB))
    (tmp_path / "secret").write_text("secret")
    (public / "posters/link").symlink_to("../../secret")
    larder = start_larder(config=directory(public) + route())

    keys = ["posters/big", "posters/link", "posters/../../secret", "posters/missing"]
    assert larder.client().get_many(keys) == {"posters/big": poster(1, 3 * MIB)}
    larder.wait_for_log("leads out of the folder")
