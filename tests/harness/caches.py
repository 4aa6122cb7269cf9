"""Larder and memcached."""

import contextlib
import os
import signal
import ssl
import subprocess
import textwrap
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
from pymemcache.client.base import Client

from harness.process import HOST, ROOT, Server, as_root, environment, find_program, free_port
from harness.waiting import eventually
from harness.wire import Wire


def larder_binary() -> str:
    return os.path.abspath(os.environ.get("LARDER_BIN", ROOT / "target/debug/larder"))


def run_larder(
    *arguments: object, env: Mapping[str, str] | None = None, stdin: str = "", timeout: float = 60
) -> subprocess.CompletedProcess[str]:
    """Runs a command that ends by itself: an operator's command, or a start-up that must fail."""
    return subprocess.run(
        [larder_binary(), *map(str, arguments)],
        env=environment(env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


class Cache(Server):
    """A server that speaks memcached's protocols."""

    def connect(self, tls: ssl.SSLContext | None = None) -> Wire:
        return Wire(self.address, tls=tls)

    def client(self, **options: Any) -> Any:
        """A pymemcache client that waits for the reply to each write."""
        return Client(self.address, **{"timeout": 30, "default_noreply": False, **options})

    def stats(self, group: str = "") -> dict[str, str]:
        with self.connect() as wire:
            return wire.stats(group)

    def stat(self, name: str) -> int:
        return int(self.stats()[name])


class Memcached(Cache):
    """The binary named by MEMCACHED, or else the one on PATH."""

    def __init__(self, *flags: object) -> None:
        binary = find_program(os.environ.get("MEMCACHED", "memcached"))
        super().__init__()
        self.launch([binary, "-l", HOST, "-p", self.port, *as_root("-u", "root"), *flags])


class Larder(Cache):
    """Larder on its default, loopback addresses.

    `config` is the text of a file, which is written to `folder`, or the path of one. `http` and
    `gateway` are a port, or True for any. With `unix`, it listens on `socket_path` instead.
    """

    def __init__(
        self,
        *flags: object,
        config: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        http: bool | int = False,
        gateway: bool | int = False,
        unix: bool = False,
    ) -> None:
        super().__init__(port)
        self.socket_path = self.folder / "larder.sock" if unix else None
        self.config_path = config if isinstance(config, Path) else self.folder / "larder.toml"
        self.http_port = free_port() if http is True else int(http)
        self.gateway_port = free_port() if gateway is True else int(gateway)

        command: list[object] = [larder_binary()]
        command += ["-s", self.socket_path] if unix else ["-p", self.port]
        if isinstance(config, str):
            self.config_path.write_text(textwrap.dedent(config))
        if config is not None:
            command += ["--config", self.config_path]
        if http:
            command += ["--http", f"{HOST}:{self.http_port}"]
        if gateway:
            command += ["--gateway", f"{HOST}:{self.gateway_port}"]
        self.launch([*command, *flags], env)

    def start(self, *flags: str) -> None:
        super().start(*flags)
        self._peak_code = 0
        threading.Thread(target=self._watch_code, args=(self.process,), daemon=True).start()

    def _watch_code(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(psutil.Error):
            while process.returncode is None:
                self.peak_code()
                time.sleep(0.1)

    def peak_code(self) -> int:
        """The most code that has been resident. The kernel may drop it at any time, but `peak_rss` stays."""
        code = psutil.Process(self.pid).memory_info().shared
        self._peak_code = max(self._peak_code, code)
        return self._peak_code

    def _answers(self) -> bool:
        if self.socket_path:
            return self.socket_path.exists()
        return self.listening_ports() >= {self.port, self.http_port, self.gateway_port} - {0}

    def connect(self, tls: ssl.SSLContext | None = None) -> Wire:
        return Wire(self.socket_path or self.address, tls=tls)

    @property
    def http_url(self) -> str:
        return f"http://{HOST}:{self.http_port}"

    @property
    def gateway_url(self) -> str:
        return f"http://{HOST}:{self.gateway_port}"

    def route_stats(self, route: str) -> dict[str, str]:
        """One route's fields of `stats routes`."""
        fields = ((name.rpartition(":"), value) for name, value in self.stats("routes").items())
        return {field: value for (owner, _, field), value in fields if owner == route}

    def route_stat(self, route: str, field: str) -> int:
        return int(self.route_stats(route)[field])

    def wait_for_state(self, route: str, state: str, timeout: float = 30) -> str:
        """Waits for a route's health, and returns its reason."""
        what = f"route {route} to be {state}"
        stats = eventually(
            lambda: s if (s := self.route_stats(route))["state"] == state else None, timeout, what=what
        )
        return stats.get("reason", "")

    def wait_until_ready(self, timeout: float = 60) -> None:
        """Waits for the first preload of every route."""
        eventually(lambda: self.stat("ready"), timeout, what="the preloads")

    def reload(self, config: str | None = None) -> None:
        """Sends SIGHUP, after replacing the configuration if one is given. It does not wait."""
        if config is not None:
            self.config_path.write_text(textwrap.dedent(config))
        self.signal(signal.SIGHUP)
