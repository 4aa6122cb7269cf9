"""`watch` on S3: events from SQS (moto) and from a webhook (MinIO and SeaweedFS)."""

import itertools
import json
from urllib.parse import urlsplit

import pytest

import harness
from harness import HOST, Fault, eventually
from objects import cached, credentials_from, put_all, request, route, write_credentials

TOKEN = "a-long-random-token"
WATCHED = route(watch=True, publish=True, missing_ttl="1h", stale="1h")
NAMES = (f"events{n}" for n in itertools.count())


def event(bucket, *keys, name="ObjectCreated:Put"):
    subjects = ({"bucket": {"name": bucket}, "object": {"key": key}} for key in keys)
    return json.dumps({"Records": [{"eventName": name, "s3": subject} for subject in subjects]})


class Queue:
    def __init__(self, moto):
        self.sqs = harness.aws_client("sqs", moto.endpoint)
        self.url = self.sqs.create_queue(QueueName=next(NAMES))["QueueUrl"]
        self.arn = self.attribute("QueueArn")
        self.port = moto.port

    def attribute(self, name):
        return self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=[name])["Attributes"][name]

    def send(self, body):
        self.sqs.send_message(QueueUrl=self.url, MessageBody=body)

    def is_empty(self):
        counts = ("ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible")
        return all(self.attribute(name) == "0" for name in counts)

    def setting(self, port=None):
        return f'events_queue = "http://{HOST}:{port or self.port}{urlsplit(self.url).path}"\n'


def feed_state(larder):
    return larder.route_stats("posters")["feed_state"]


@pytest.fixture
def queue(moto_server):
    return Queue(moto_server)


@pytest.fixture
def start_following(start_larder):
    def start(bucket, queue, port=None):
        larder = start_larder(config=bucket.backend() + queue.setting(port) + WATCHED, gateway=True)
        eventually(lambda: feed_state(larder) == "live")
        return larder

    return start


def assert_changes_are_followed(larder, bucket):
    """The two names are each other's misspelling, and the gateway can ask for one with a space."""

    def read(path):
        reply = request(larder.gateway_port, path)
        return reply.body if reply.status == 200 else None

    for name, path in [("posters/a b", "/posters/a%20b"), ("posters/a+b", "/posters/a+b")]:
        assert read(path) is None
        for body in (b"created", b"replaced"):
            bucket.put(name, body)
            eventually(lambda path=path, body=body: read(path) == body)
        bucket.delete(name)
        eventually(lambda path=path: read(path) is None)
    assert larder.route_stat("posters", "feed_invalidations") >= 6


def test_a_queue_drops_what_changes(start_following, moto_server, queue):
    bucket = moto_server.create_bucket()
    bucket.notify(queue.arn)  # this sends a test event, which has no records

    assert_changes_are_followed(start_following(bucket, queue), bucket)
    eventually(queue.is_empty)


def test_sns_reaches_every_node_wrapped_or_raw(start_following, moto_server):
    bucket, sns = moto_server.create_bucket(), harness.aws_client("sns", moto_server.endpoint)
    bucket.put("posters/a", "old")
    topic = sns.create_topic(Name=next(NAMES))["TopicArn"]
    moto_server.client.put_bucket_notification_configuration(
        Bucket=bucket.name,
        NotificationConfiguration={
            "TopicConfigurations": [{"TopicArn": topic, "Events": ["s3:ObjectCreated:*"]}]
        },
    )
    clients = []
    for raw in ("false", "true"):
        queue = Queue(moto_server)
        sns.subscribe(
            TopicArn=topic, Protocol="sqs", Endpoint=queue.arn, Attributes={"RawMessageDelivery": raw}
        )
        clients.append(start_following(bucket, queue).client())
        assert clients[-1].get("posters/a") == b"old"

    bucket.put("posters/a", "new")
    eventually(lambda: all(client.get("posters/a") == b"new" for client in clients))


def test_odd_messages_drop_only_what_they_name(start_following, bucket, queue):
    keys = [f"posters/{name}" for name in ("expired", "bridge+d", "twice", "elsewhere", "read")]
    put_all(bucket, dict.fromkeys(keys, "value"))
    larder = start_following(bucket, queue)
    assert len(larder.client().get_many(keys)) == len(keys)

    for message in [
        "not JSON",
        json.dumps({"Event": "s3:TestEvent"}),
        event("another-bucket", "posters/elsewhere"),
        event(bucket.name, "posters/read", name="s3:ObjectAccessed:Get"),
        event(bucket.name, "unrouted", "posters/twice", "posters/twice"),
        event(bucket.name, "posters/expired", name="LifecycleExpiration:Delete"),
        json.dumps({"detail": {"bucket": {"name": bucket.name}, "object": {"key": "posters/bridge+d"}}}),
    ]:
        queue.send(message)

    eventually(queue.is_empty)
    assert cached(larder) == {"posters/elsewhere", "posters/read"}
    assert "not an S3 event notification" in larder.log


def test_a_dead_queue_is_loud_and_loses_nothing(start_following, bucket, queue, start_proxy):
    bucket.put("posters/a", "old")
    proxy = start_proxy(queue.port)
    larder = start_following(bucket, queue, proxy.port)
    assert larder.client().get("posters/a") == b"old"

    proxy.fail(Fault.REFUSE)
    larder.wait_for_log("the change feed is down")
    assert feed_state(larder) == "down"
    bucket.put("posters/a", "new")
    queue.send(event(bucket.name, "posters/a"))

    proxy.heal()
    eventually(lambda: larder.client().get("posters/a") == b"new", timeout=40)
    eventually(lambda: feed_state(larder) == "live")


def test_minio_s_webhook_drops_what_changes(start_larder, cleanup):
    port = harness.free_port()
    minio = cleanup(harness.MinIO(webhook=f"http://{HOST}:{port}/events/media", token=TOKEN))
    bucket = minio.create_bucket()
    config = bucket.backend() + f'events_token = "{TOKEN}"\n' + WATCHED
    larder = start_larder(config=config, http=port, gateway=True)
    bucket.notify(minio.WEBHOOK)

    assert_changes_are_followed(larder, bucket)


def test_seaweedfs_s_webhook_drops_what_changes(start_larder, cleanup):
    port = harness.free_port()
    seaweed = cleanup(harness.SeaweedFS(webhook=f"http://{HOST}:{port}/events/media", token=TOKEN))
    bucket = seaweed.create_bucket()
    larder = start_larder(
        config=bucket.backend() + f'events_token = "{TOKEN}"\n' + WATCHED, http=port, gateway=True
    )
    assert_changes_are_followed(larder, bucket)

    client = larder.client()
    seaweed.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    for body in (b"first", b"second"):
        bucket.put("posters/versioned", body)
        eventually(lambda body=body: client.get("posters/versioned") == body)
    bucket.delete("posters/versioned")
    eventually(lambda: client.get("posters/versioned") is None)
    assert "refused an event" not in larder.log and larder.route_stat("posters", "feed_purges") == 0


def test_a_queued_event_in_an_unknown_shape_purges(start_following, bucket, queue):
    bucket.put("posters/a", "old")
    larder = start_following(bucket, queue)
    assert larder.client().get("posters/a") == b"old"
    queue.send(json.dumps({"kind": "storage#object", "name": "posters/a"}))
    larder.wait_for_log("purged route posters: an event came in a shape that Larder does not know")
    assert cached(larder) == set()


def test_the_queue_is_read_with_rewritten_credentials(start_larder, bucket, queue, start_proxy, tmp_path):
    proxy, file = start_proxy(queue.port), tmp_path / "credentials"
    larder = start_larder(
        config=bucket.backend() + queue.setting(proxy.port) + WATCHED, env=credentials_from(file)
    )
    larder.wait_for_log("the change feed is down")
    for user in ("first", "second"):
        write_credentials(file, user, "secret")
        queue.send(event(bucket.name, "posters/a"))
        eventually(
            lambda user=user: proxy.count(f"Credential={user}/".encode()) and feed_state(larder) == "live", 30
        )


@pytest.fixture
def start_listening(start_larder, bucket):
    """Returns a Larder with a webhook, and a function that posts an event about posters/a to it."""

    def start(port=None):
        bucket.put("posters/a", "old")
        larder = start_larder(
            config=bucket.backend(port=port) + f'events_token = "{TOKEN}"\n' + WATCHED, http=True
        )

        def post(path="/events/media", body=None, authorization=f"Bearer {TOKEN}"):
            headers = {"Authorization": authorization} if authorization else {}
            return request(
                larder.http_port, path, "POST", body or event(bucket.name, "posters/a"), **headers
            ).status

        return larder, post

    return start


def test_the_webhook_needs_its_token(start_listening):
    larder, post = start_listening()
    larder.client().get("posters/a")

    for authorization in (None, "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN):
        assert post(authorization=authorization) == 401
    assert post("/events/other") == 404
    assert request(larder.http_port, "/events/media").status == 405
    with harness.Wire((HOST, larder.http_port)) as wire:
        head = f"POST /events/media HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9999999\r\n"
        assert wire.ask(head).startswith(b"HTTP/1.1 413")
    assert cached(larder) == {"posters/a"}
    assert TOKEN[:-1] not in larder.log

    assert post() == 200
    assert cached(larder) == set()


def test_the_webhook_refuses_an_unknown_shape_and_takes_a_name_that_is_not_encoded(start_listening, bucket):
    larder, post = start_listening()
    bucket.put("posters/a+b", "old")
    assert larder.client().get("posters/a+b") == b"old"

    assert post(body=json.dumps({"kind": "storage#object", "name": "posters/a+b"})) == 400
    larder.wait_for_log("refused an event: the message is not an S3 event notification in a known shape")
    assert cached(larder) == set()
    assert post(body="not JSON") == 400

    assert larder.client().get("posters/a+b") == b"old"
    assert post(body=event(bucket.name, "posters/a+b")) == 200
    assert cached(larder) == set()


def test_an_event_cancels_a_load_under_way(start_listening, bucket, start_proxy):
    proxy = start_proxy(bucket.server.port)
    larder, post = start_listening(proxy.port)
    eventually(lambda: proxy.count(b"if-none-match:") and not proxy.held, what="the start-up check")
    early = larder.connect()
    proxy.fail(Fault.HANG, after=400)
    early.send("get posters/a\r\n")
    eventually(lambda: proxy.count(b"/posters/a") == 2 and proxy.held)

    bucket.put("posters/a", "new")
    assert post() == 200
    proxy.heal()
    early.values()

    assert larder.client().get("posters/a") == b"new"


def test_a_reload_changes_the_token(start_listening):
    larder, post = start_listening()
    larder.reload(larder.config_path.read_text().replace(TOKEN, "rotated"))

    eventually(lambda: post(authorization="Bearer rotated") == 200)
    assert post() == 401
    assert feed_state(larder) == "live"
