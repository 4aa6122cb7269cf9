"""What every server shares: a port, a folder, a log, a safe environment and a certain end."""

import atexit
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from harness.waiting import eventually

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"
ACCESS_KEY = "dummyuser"
SECRET_KEY = "dummysecret"
REGION = "us-east-1"

# Below the range that Linux gives to outgoing connections, so none of them takes a port
# between our choosing it and a server's binding it, or while that server restarts.
_PORTS = iter(random.SystemRandom().sample(range(12000, 32000), 20000))


class Missing(Exception):
    """A program is not installed."""


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Missing(f"{name} is not installed")


def free_port() -> int:
    """A loopback port that is free now and is never handed out again."""
    for port in _PORTS:
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port
    raise RuntimeError("no free port is left")


@functools.cache
def _dead_end() -> socket.socket:
    """A port of ours that refuses every connection."""
    holder = socket.socket()
    holder.bind((HOST, 0))
    atexit.register(holder.close)
    return holder


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The caller's environment, with nothing left in it that could reach a real account."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "LARDER_", "MINIO_")) and not name.upper().endswith("_PROXY")
    }
    return {
        **inherited,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": f"http://{HOST}:{_dead_end().getsockname()[1]}",
        **(extra or {}),
    }


def as_root(*flags: str) -> list[str]:
    """The flags without which a server refuses to run as root, if that is who we are."""
    return list(flags) if os.geteuid() == 0 else []


class Server:
    """A child process that serves one loopback port. It can be stopped and started again."""

    def __init__(self, port: int | None = None) -> None:
        self.port = port or free_port()
        # Short, because the path of a Unix socket is limited to about 100 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="larder-"))
        self._log = self.folder / "log"
        self._log.touch()
        self._command: list[str] = []
        self._env: dict[str, str] = {}
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)

    def launch(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> Self:
        self._command = [str(word) for word in command]
        self._env = environment(env)
        self.start()
        return self

    def start(self, *flags: str) -> None:
        """Starts the process, again on the same port and data, and waits until it answers."""
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*self._command, *flags],
                cwd=self.folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            eventually(lambda: not self.running or self._answers(), timeout=120)
        except AssertionError:
            self.kill()
        if not self.running:
            ending = f"exited with status {self.process.returncode}"
            raise RuntimeError(f"{self._command[0]} did not start, and {ending}:\n{self.log[-4000:]}")

    def _answers(self) -> bool:
        # Asking the process, not the port, adds no connection to the server's counters.
        return self.port in self.listening_ports()

    def listening_ports(self) -> set[int]:
        try:
            sockets = psutil.Process(self.pid).net_connections("tcp")
        except psutil.NoSuchProcess:
            return set()
        return {s.laddr[1] for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr}

    @property
    def process(self) -> subprocess.Popen[bytes]:
        assert self._process, "the server was never launched"
        return self._process

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def address(self) -> tuple[str, int]:
        return HOST, self.port

    @property
    def hostport(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def log(self) -> str:
        """All that the process has written to stdout and stderr."""
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text: str, count: int = 1, timeout: float = 20) -> None:
        eventually(lambda: self.log.count(text) >= count, timeout, what=f"{text!r} in the log")

    def rss(self) -> int:
        return psutil.Process(self.pid).memory_info().rss

    def peak_rss(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def cpu_seconds(self) -> float:
        times = psutil.Process(self.pid).cpu_times()
        return times.user + times.system

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def stop(self, timeout: float = 60) -> int:
        """Asks for a clean stop and returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.process.wait(timeout)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart(self, *flags: str) -> None:
        """The flags are added for this one run."""
        self.stop()
        self.start(*flags)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.running:
            self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
