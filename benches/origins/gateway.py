"""Times gateway hits with wrk, on loopback.

cargo build --release && LARDER_BIN=target/release/larder scripts/python benches/origins/gateway.py
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import harness

SECONDS = 3
CONNECTIONS = 32
CASES = [
    ("1 KB", 1_000, []),
    ("180 KB", 180_000, []),
    ("3 MiB", 3 << 20, []),
    ("304 for 3 MiB", 3 << 20, ["--header", "If-None-Match: *"]),
]
CONFIG = """
[backend.files]
type = "directory"
path = "{folder}"

[route.posters]
key = "{{name}}"
backend = "files"
ttl = "1h"
publish = true
"""


def main() -> None:
    wrk = [harness.find_program("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "--latency"]
    with (
        tempfile.TemporaryDirectory() as folder,
        harness.Larder(config=CONFIG.format(folder=folder), gateway=True) as larder,
    ):
        print("| Reply | Requests/s | Bytes/s | p99 | Server CPU per request |\n|---|---|---|---|---|")
        for name, size, flags in CASES:
            Path(folder, f"{size}.jpg").write_bytes(os.urandom(size))
            assert larder.client().get(f"{size}.jpg")
            cpu = larder.cpu_seconds()
            output = subprocess.check_output([*wrk, *flags, f"{larder.gateway_url}/{size}.jpg"], text=True)
            cpu = larder.cpu_seconds() - cpu
            assert "Non-2xx" not in output and "Socket errors" not in output, output
            figures = re.search(
                r"99%\s+(\S+)\s+(\d+) requests.*sec:\s+(\S+).*sec:\s+(\S+)", output, re.DOTALL
            )
            assert figures, output
            p99, requests, rate, volume = figures.groups()
            print(f"| {name} | {float(rate):,.0f} | {volume} | {p99} | {cpu / int(requests) * 1e6:.1f} µs |")


if __name__ == "__main__":
    main()
