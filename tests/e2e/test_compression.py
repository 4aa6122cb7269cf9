"""With compression a cache holds more, and clients can tell no other difference."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Crowd, eventually
from harness.binary import Op, exchange
from harness.binary import request as packet
from objects import MIB, directory, is_within_memory_bound, request, route

GENRES = ["Drama", "Comedy", "Documentary", "Science fiction", "Western"]


def document(seed, films=3):
    rng = random.Random(seed)
    listing = [
        {
            "film_id": rng.randrange(1000),
            "genre": rng.choice(GENRES),
            "rental_duration_in_days": rng.randrange(8),
            "special_features": ["Trailers", "Deleted Scenes", "Behind the Scenes"][: rng.randrange(4)],
        }
        for _ in range(films)
    ]
    return json.dumps(listing).encode()


def fill(larder, prefix, count):
    """Writes documents no faster than a debug build on a busy machine compresses them."""
    client = larder.client()
    for start in range(0, count, 2000):
        assert client.set_many({f"{prefix}:{n}": document(n) for n in range(start, start + 2000)}) == []
        eventually(lambda: is_settled(larder), 60, what="the compressor")


def is_settled(larder):
    stats = larder.stats()
    raw = int(stats["curr_items"]) - int(stats["compressed_items"])
    return raw < 4000 or int(stats["bytes"]) < int(stats["limit_maxbytes"]) * 0.6


def test_it_is_off_unless_asked_for(start_larder):
    plain, compressing = start_larder("-m", 12, "-t", 1), start_larder("-m", 12, "-t", 1, "--compress")
    documents = {f"doc:{n}": document(n) for n in range(60_000)}
    assert plain.client().set_many(documents) == []
    fill(compressing, "doc", 60_000)
    assert compressing.client().get_many(documents) == documents
    assert plain.stat("curr_items") < 35_000
    assert (plain.stat("compressed_items"), plain.stat("compression_saved_bytes")) == (0, 0)


@pytest.mark.parametrize("films", [3, 200, 900])
def test_every_command_sees_the_value_that_was_written(start_larder, tmp_path, films):
    value = document(0, films)
    (tmp_path / "news").write_bytes(value)
    config = (
        "compress = true\n"
        + directory(tmp_path)
        + route("pages", "page/{name}", object="{name}", publish=True)
    )
    larder = start_larder("-m", 16, "-t", 1, config=config, gateway=True)
    client = larder.client()

    def load_pages(prefix):
        names = [f"{prefix}{n}" for n in range(1 + 400_000 // len(value))]
        for name in names:
            (tmp_path / name).write_bytes(value)
        assert len(client.get_many([f"page/{name}" for name in names])) == len(names)

    # The first values of a family teach it a dictionary.
    fill(larder, "doc", 2000)
    load_pages("before")
    keys = [f"doc:{n}x" for n in range(6)]

    with larder.connect() as wire:

        def look():
            sizes = [wire.ask(f"me {key}").rpartition(b" size=")[2] for key in keys]
            tokens = [wire.ask(f"mg {key} s f c t") for key in keys]
            etag = request(larder.gateway_port, "/page/news").headers["ETag"]
            return tokens, sizes, wire.listing("keys page/news")[0].split()[:3], etag

        for key in keys:
            assert wire.set(key, value, flags=7) == b"STORED"
        assert client.set("doc:0y", b"41" + b" " * 100)
        look()
        before = look()
        load_pages("after")
        raw = [*keys, "doc:0y", "page/news"]
        for batch in range(80):
            if raw := [key for key in raw if "saved_bytes" not in wire.fields(f"explain {key}")]:
                fill(larder, f"filler:{batch}", 2000)
        assert raw == []
        assert look() == before

        assert client.get_many([*keys, "page/news"]) == dict.fromkeys([*keys, "page/news"], value)
        with larder.connect() as binary:
            [reply] = exchange(binary, packet(Op.GET, keys[0].encode()))
        assert (reply.value, reply.extras) == (value, b"\0\0\0\7")
        assert request(larder.gateway_port, "/page/news").body == value
        assert request(larder.gateway_port, "/page/news", Range="bytes=100-199").body == value[100:200]

        assert client.append(keys[0], b"!") and client.prepend(keys[1], b"!")
        assert client.touch(keys[2], 100) and client.cas(keys[3], b"new", reply_token(wire, keys[3]))
        assert wire.ask(f"md {keys[4]} I") == b"HD"
        assert not client.add(keys[5], b"new")
        assert [wire.get(key) for key in keys] == [value + b"!", b"!" + value, value, b"new", value, value]
        assert client.incr("doc:0y", 1) == 42


def reply_token(wire, key):
    return wire.ask(f"mg {key} c").removeprefix(b"HD c")


def test_readers_of_large_values_get_them_all_within_the_memory_bound(start_larder):
    larder = start_larder("-m", 64, "--compress")
    client, page = larder.client(), document(0, 100) * 8
    pages = {f"page:{n}": b"%d" % n + page for n in range(1400)}
    assert len(page) * len(pages) > 100 * MIB
    for key, value in pages.items():
        assert client.set(key, value)
        eventually(lambda: larder.stat("bytes") < 40 * MIB, 60, what="the compressor")

    def read_all(_):
        return larder.client().get_many(pages) == pages

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(read_all, range(2)))
    with Crowd(larder.port, 300) as crowd:
        for _ in crowd.send((b"get page:%d\r\n" % n * 100 for n in range(300)), 5):
            pass
        eventually(lambda: larder.stat("cmd_get") >= 2 * len(pages) + 300, what="the crowd's reads")
        assert client.set("page:new", page) and client.get("page:new") == page
        assert client.set("small", b"value") and client.get("small") == b"value"
    eventually(lambda: larder.stat("curr_connections") <= 2, what="the crowd to be let go")
    assert is_within_memory_bound(larder, 64)
