"""S3 servers: MinIO, SeaweedFS, and moto where neither is installed."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.process import ACCESS_KEY, HOST, REGION, SECRET_KEY, Missing, Server, find_program, free_port

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def aws_client(service: Any, endpoint: str) -> Any:
    """A boto3 client with dummy credentials."""
    return boto3.client(
        service,
        endpoint_url=endpoint,
        region_name=REGION,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        config=Config(max_pool_connections=64, proxies={}, retries={"total_max_attempts": 1}),
    )


class S3Server(Server):
    def __init__(self) -> None:
        super().__init__()
        self.endpoint = f"http://{self.hostport}"
        self.client: S3Client = aws_client("s3", self.endpoint)
        self._names = (f"bucket{n}" for n in itertools.count())

    def _answers(self) -> bool:
        try:
            return super()._answers() and "Buckets" in self.client.list_buckets()
        except (BotoCoreError, ClientError):
            return False

    def create_bucket(self, name: str | None = None) -> "Bucket":
        name = name or next(self._names)
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)


class MinIO(S3Server):
    """With `webhook`, buckets that call `notify(MinIO.WEBHOOK)` post their events to that URL."""

    WEBHOOK = "arn:minio:sqs::CACHE:webhook"

    def __init__(self, *, webhook: str | None = None, token: str = "") -> None:
        minio = find_program("minio")
        super().__init__()
        env = {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
        }
        if webhook:
            env |= {
                "MINIO_NOTIFY_WEBHOOK_ENABLE_CACHE": "on",
                "MINIO_NOTIFY_WEBHOOK_ENDPOINT_CACHE": webhook,
                "MINIO_NOTIFY_WEBHOOK_AUTH_TOKEN_CACHE": token,
            }
        self.launch([minio, "server", "data", "--address", self.hostport, "--certs-dir", "certs"], env)


class SeaweedFS(S3Server):
    """It takes its one account from the AWS_* variables, as it does under Compose.

    With `webhook`, it posts the events of all buckets to that URL.
    """

    def __init__(self, *, webhook: str | None = None, token: str = "") -> None:
        weed = find_program("weed")
        super().__init__()
        if webhook:
            settings = f'enabled = true\nendpoint = "{webhook}"\nbearer_token = "{token}"\n'
            (self.folder / "notification.toml").write_text(f"[notification.webhook]\n{settings}")
        ports = [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
        self._grpc = {part: free_port() for part in ("master", "volume", "filer", "s3")}
        ports += [f"-{part}.port.grpc={port}" for part, port in self._grpc.items()]
        self.launch(
            [
                weed,
                "server",
                f"-dir={self.folder}",
                f"-ip={HOST}",
                f"-ip.bind={HOST}",
                *ports,
                "-master.telemetry=false",
                "-master.volumeSizeLimitMB=64",
                "-volume.max=100",
                "-volume.preStopSeconds=0",
                f"-filer.localSocket={self.folder}/filer.sock",
                "-s3",
                f"-s3.port={self.port}",
                "-s3.port.iceberg=0",
                f"-s3.localSocket={self.folder}/s3.sock",
            ]
        )

    def close(self) -> None:
        super().close()
        for part, port in self._grpc.items():  # no flag moves these into our folder
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


class Moto(S3Server):
    """S3, SQS and SNS in this process. It has no process to signal, measure or restart."""

    def __init__(self) -> None:
        from moto.server import ThreadedMotoServer  # slow to import, and seldom needed

        super().__init__()
        self._server = ThreadedMotoServer(HOST, self.port, verbose=False)
        self._server.start()

    def close(self) -> None:
        self._server.stop()
        super().close()


def start_s3_server() -> S3Server:
    """MinIO where it is installed, otherwise moto."""
    try:
        return MinIO()
    except Missing:
        return Moto()


class Bucket:
    def __init__(self, server: S3Server, name: str) -> None:
        self.server = server
        self.name = name

    def backend(self, name: str = "media", port: int | None = None) -> str:
        """A backend's section of the configuration. Give a proxy's `port` to go through it."""
        endpoint = f"http://{HOST}:{port or self.server.port}"
        return f'[backend.{name}]\ntype = "s3"\nbucket = "{self.name}"\nendpoint = "{endpoint}"\n'

    def put(self, key: str, body: bytes | str) -> None:
        self.server.client.put_object(Bucket=self.name, Key=key, Body=body)

    def get(self, key: str) -> bytes:
        return self.server.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key: str) -> None:
        self.server.client.delete_object(Bucket=self.name, Key=key)

    def notify(self, queue_arn: str) -> None:
        """Sends an event to the queue for each object that is written or removed."""
        self.server.client.put_bucket_notification_configuration(
            Bucket=self.name,
            NotificationConfiguration={
                "QueueConfigurations": [
                    {"QueueArn": queue_arn, "Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}
                ]
            },
        )
