"""What the tests of S3, directories and HTTP share."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from email.message import Message

from prometheus_client.parser import text_string_to_metric_families

from harness import HOST

MIB = 1 << 20
RELEASE_CODE = 20 * MIB


def route(name="posters", key="posters/{name}", **settings):
    """A route on the backend `media`. Its `wait` outlasts a busy machine unless it is given."""
    settings = {"key": key, "backend": "media", "ttl": "1h", "wait": "20s", **settings}
    lines = (f"{setting} = {json.dumps(value)}\n" for setting, value in settings.items())
    return f"[route.{name}]\n{''.join(lines)}"


def directory(path):
    return f'[backend.media]\ntype = "directory"\npath = "{path}"\n'


def poster(seed, size=20_000):
    return random.Random(seed).randbytes(size)


def put_all(bucket, objects):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(bucket.put, objects, objects.values()))


def credentials_from(file):
    """The environment of a Larder that has no AWS credentials but those in `file`."""
    return {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SHARED_CREDENTIALS_FILE": str(file)}


def write_credentials(file, user, secret):
    file.write_text(f"[default]\naws_access_key_id = {user}\naws_secret_access_key = {secret}\n")


def cached(larder, prefix=""):
    """The keys in memory. Unlike a read, this loads nothing."""
    with larder.connect() as wire:
        return {line.split()[1].decode() for line in wire.listing(f"keys {prefix}")}


def is_within_memory_bound(larder, megabytes):
    """Peak RSS against -m + 10% + 32 MiB. A debug build's code is counted as a release build's would be."""
    return larder.peak_rss() - max(0, larder.peak_code() - RELEASE_CODE) <= (megabytes * 1.1 + 32) * MIB


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes


def request(port, path, method="GET", body=None, **headers):
    """Sends `path` exactly as written. Header names use _ for -."""
    connection = http.client.HTTPConnection(HOST, port, timeout=30)
    try:
        connection.request(method, path, body, {name.replace("_", "-"): v for name, v in headers.items()})
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())
    finally:
        connection.close()


def samples(larder):
    """The metrics, each by its name and the values of its labels."""
    families = text_string_to_metric_families(request(larder.http_port, "/metrics").body.decode())
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
