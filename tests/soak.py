"""Runs Larder for a long time under mixed sizes, TTLs and origin faults.

It fails on a wrong value, a panic, or an RSS that passes its bound or keeps growing. Each client
owns its keys, so it knows exactly what each read may return.
"""

import argparse
import contextlib
import functools
import itertools
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

from harness import Bucket, Database, Fault, Larder, Proxy, eventually, start_s3_server, start_sql_server

MIB = 1 << 20
MEMORY = 64
RSS_BOUND = (MEMORY * 1.1 + 32) * MIB
# How much higher RSS may typically be in the last third of the run than in the middle one.
RSS_DRIFT = 3 * MIB

CLIENTS = 4
PLAIN_KEYS = 30_000
ROWS = 500
OBJECTS = 40
# The traffic moves between these mixes of value sizes, so that memory must move too.
SIZE_MIXES = [range(0, 600), range(0, 9000), range(6000, 60_000), range(0, 1_000_000)]
MIX_SECONDS = 20
FAULT_SECONDS = 6
NOISE = random.Random(0).randbytes(4 * MIB)

ROUTES = """
[route.rows]
key = "row:{id:int}"
backend = "db"
table = "soak"
select = "body"
ttl = "15s"
missing_ttl = "2s"
reserve = "2MiB"

[route.objects]
key = "objects/{name}"
backend = "media"
ttl = "20s"
stale = "1m"
"""


@dataclass(frozen=True)
class Written:
    """A value as slices of NOISE, and a moment by which it has certainly expired."""

    pieces: tuple[slice, ...]
    gone_by: float = float("inf")

    @property
    def value(self) -> bytes:
        return b"".join(NOISE[piece] for piece in self.pieces)


class Client:
    def __init__(self, number: int, larder: Larder, database: Database, bucket: Bucket) -> None:
        self.counts: Counter[str] = Counter()
        self._random = random.Random(number)
        self._wire = larder.connect()
        self._database = database
        self._bucket = bucket
        self._prefix = f"plain:{number}:"
        self._rows = [f"row:{number * ROWS + n}" for n in range(ROWS)]
        self._objects = [f"objects/{number}-{n}" for n in range(OBJECTS)]
        self._written: dict[str, Written] = {}
        self._recent = [self._any_key() for _ in range(2000)]
        database.insert("soak", [(key.removeprefix("row:"), self._invent(key, 2000)) for key in self._rows])
        for key in self._objects:
            bucket.put(key, self._invent(key, 400_000))

    def run(self, rate: float, stop: threading.Event) -> None:
        steps: dict[Callable[[], None], float] = {
            self.write: 30,
            self.read: 40,
            self.extend: 8,
            self.swap: 4,
            self.delete: 4,
            self.read_routed: 6,
            self.change_row: 0.5,
            self.change_object: 0.2,
            self.purge: 0.1,
        }
        while not stop.wait(1 / rate):
            self._random.choices(list(steps), list(steps.values()))[0]()

    def read_from_healed_origins(self) -> None:
        for key in self._rows[:20] + self._objects:
            self._invalidate(key)
            eventually(functools.partial(self._check, [key], "routed"), what=key)

    def _any_key(self) -> str:
        return f"{self._prefix}{self._random.randrange(PLAIN_KEYS)}"

    def _recent_key(self) -> str:
        return self._recent[-1 - int(self._random.random() ** 3 * 2000)]

    def _piece(self, size: int) -> slice:
        start = self._random.randrange(MIB)
        return slice(start, start + size)

    def _invent(self, key: str, largest: int) -> bytes:
        self._written[key] = Written((self._piece(self._random.randrange(largest)),))
        return self._written[key].value

    def _check(self, keys: Iterable[str], kind: str) -> int:
        """Reads the keys and returns how many hit. A miss is always allowed; a wrong value never."""
        keys, asked = set(keys), time.monotonic()
        found = self._wire.get_many(*keys)
        for name, value in found.items():
            key = name.decode()
            assert key in keys, f"{key} was not asked for"
            assert key in self._written, f"{key} was deleted or never written"
            assert asked < self._written[key].gone_by, f"{key} has outlived its TTL"
            assert value == self._written[key].value, f"{key} has a wrong value"
        self.counts.update({f"{kind} hits": len(found), f"{kind} misses": len(keys) - len(found)})
        return len(found)

    def write(self) -> None:
        """One large value, or a pipeline of small ones."""
        sizes = SIZE_MIXES[int(time.monotonic() / MIX_SECONDS) % len(SIZE_MIXES)]
        ttl = self._random.choice([0, 0, 1, 3, 30, 3600])
        count = min(100, 1 + 100_000 // sizes.stop)
        batch = {self._any_key(): self._piece(self._random.choice(sizes)) for _ in range(count)}
        self._wire.send(
            b"".join(
                b"set %b 0 %d %d\r\n%b\r\n" % (key.encode(), ttl, piece.stop - piece.start, NOISE[piece])
                for key, piece in batch.items()
            )
        )
        for key, piece in batch.items():
            assert (reply := self._wire.line()) == b"STORED", reply
            self._written[key] = Written((piece,), time.monotonic() + (ttl or float("inf")))
        self._recent = [*self._recent[len(batch) :], *batch]
        self.counts["writes"] += len(batch)

    def read(self) -> None:
        self._check((self._recent_key() for _ in range(self._random.randint(1, 4))), "plain")

    def extend(self) -> None:
        key, piece = self._recent_key(), self._piece(self._random.randrange(6000))
        command = self._random.choice([b"append", b"prepend"])
        reply = self._wire.ask(
            b"%b %b 0 0 %d\r\n%b" % (command, key.encode(), len(NOISE[piece]), NOISE[piece])
        )
        assert reply in (b"STORED", b"NOT_STORED"), reply
        if reply == b"STORED":
            old = self._written[key]
            pieces = (*old.pieces, piece) if command == b"append" else (piece, *old.pieces)
            self._written[key] = Written(pieces, old.gone_by)
        self._check([key], "plain")

    def swap(self) -> None:
        key = self._recent_key()
        if (reply := self._wire.ask(f"mg {key} c")) != b"EN":
            value, token = self._invent(key, 20_000), reply.removeprefix(b"HD c")
            reply = self._wire.ask(b"cas %b 0 0 %d %b\r\n%b" % (key.encode(), len(value), token, value))
            assert reply in (b"STORED", b"NOT_FOUND"), reply
            self._check([key], "plain")

    def delete(self) -> None:
        key = self._recent_key()
        self._invalidate(key)
        self._written.pop(key, None)

    def purge(self) -> None:
        prefix = f"{self._prefix}{self._random.randrange(10, 30)}"
        assert self._wire.ask(f"purge {prefix}") == b"OK"
        for key in [key for key in self._written if key.startswith(prefix)]:
            del self._written[key]
        self.counts["purges"] += 1

    def read_routed(self) -> None:
        self._check(
            [*self._random.sample(self._rows, 8), self._random.choice(self._objects), "row:-1"], "routed"
        )

    def change_row(self) -> None:
        key = self._random.choice(self._rows)
        arguments = (self._invent(key, 2000), key.removeprefix("row:"))
        self._database.execute("UPDATE soak SET body = %s WHERE id = %s", arguments)
        self._invalidate(key)

    def change_object(self) -> None:
        key = self._random.choice(self._objects)
        self._bucket.put(key, self._invent(key, self._random.choice([100_000, 3 * MIB])))
        self._invalidate(key)

    def _invalidate(self, key: str) -> None:
        assert (reply := self._wire.ask(f"delete {key}")) in (b"DELETED", b"NOT_FOUND"), reply
        self.counts["deletes"] += 1


def trouble_origins(proxies: list[Proxy], stop: threading.Event) -> int:
    """Gives each origin each fault in turn, with a spell of health between. Returns how many."""
    faults = 0
    for fault, proxy in itertools.cycle(itertools.product(Fault, proxies)):
        if stop.wait(FAULT_SECONDS * 2):
            break
        proxy.fail(fault, after=random.choice([0, 500, 50_000]))
        stop.wait(FAULT_SECONDS)
        proxy.heal()
        faults += 1
    return faults


def soak(larder: Larder, clients: list[Client], proxies: list[Proxy], seconds: int, rate: float) -> None:
    stop, rss = threading.Event(), []
    with ThreadPoolExecutor(len(clients) + 1) as pool:
        faults = pool.submit(trouble_origins, proxies, stop)
        running = [pool.submit(client.run, rate / len(clients), stop) for client in clients]
        try:
            for second in range(1, seconds + 1):
                for failed in wait(running, 1, FIRST_EXCEPTION).done:
                    failed.result()
                rss.append(larder.rss())
                if second % 60 == 0:
                    print(f"{second // 60} min: RSS {rss[-1] / MIB:.1f} MiB", flush=True)
        finally:
            stop.set()
    for finished in running:
        finished.result()
    counts = sum((client.counts for client in clients), Counter[str]())
    for client in clients:
        client.read_from_healed_origins()

    middle, last = (statistics.median(rss[seconds * n // 3 : seconds * (n + 1) // 3]) for n in (1, 2))
    counts.update({"origin faults": faults.result(), "evictions": larder.stat("evictions")})
    print(", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())))
    print(f"Median RSS {middle / MIB:.1f} MiB in the middle third and {last / MIB:.1f} MiB in the last")
    print(f"Peak RSS {larder.peak_rss() / MIB:.1f} MiB, of {RSS_BOUND / MIB:.1f} MiB allowed")
    assert counts["plain hits"] and counts["routed hits"], "nothing was checked"
    assert larder.peak_rss() <= RSS_BOUND, "RSS passed its bound"
    assert last <= middle + RSS_DRIFT, "RSS is growing"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--rate", type=float, default=1000, help="most steps a second; default: %(default)s")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        database = stack.enter_context(start_sql_server()).create_database()
        database.execute("CREATE TABLE soak (id INT PRIMARY KEY, body BLOB NOT NULL)")
        bucket = stack.enter_context(start_s3_server()).create_bucket()
        sql, s3 = (stack.enter_context(Proxy(origin.server.port)) for origin in (database, bucket))
        config = database.backend(port=sql.port) + bucket.backend(port=s3.port) + ROUTES
        larder = stack.enter_context(Larder("-m", MEMORY, config=config))
        clients = [Client(number, larder, database, bucket) for number in range(CLIENTS)]
        try:
            soak(larder, clients, [sql, s3], arguments.minutes * 60, arguments.rate)
            assert "panicked at" not in larder.log, "Larder panicked"
        except Exception:
            print(larder.log[-8000:])
            raise
    print("No wrong value, no panic, and flat RSS.")


if __name__ == "__main__":
    main()
