"""Waiting for a condition rather than for a length of time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(
    check: Callable[[], T | None], timeout: float = 20, *, interval: float = 0.02, what: str = ""
) -> T:
    """Polls `check` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or check}; the last result was {result!r}")
        time.sleep(interval)
    return result
