"""The installed Chromium, headless, under Playwright."""

import contextlib
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

from harness.process import HOST, find_program


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    path = find_program("chromium")
    loopback_only = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}, EXCLUDE localhost"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic", "--no-proxy-server", loopback_only]
        )
        with contextlib.closing(browser):
            yield browser
