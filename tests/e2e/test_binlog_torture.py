"""Writers race readers on two nodes while the binlog link is killed and the server restarts.

Each row holds a version that only rises. Once a node's feed has applied a commit, no read that
starts later on that node may see an older version.
"""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pymysql

from harness import eventually
from mysql_routes import kill_binlog_readers, route, wait_for_feed

SEED = 20240229
ROWS = 24
WRITERS = 2
# How many more commits of a writer each node must apply, between one disturbance and the next.
COMMITS = 80


class Torture:
    def __init__(self, database, nodes):
        self.database = database
        self.nodes = nodes
        self.stopping = threading.Event()
        self.marks = itertools.count()
        self.committed = [0] * ROWS
        self.applied = [[0] * ROWS for _ in nodes]
        self.hits = 0
        self.stale = []

    def commit(self, cursor, sql):
        """Returns the cursor to use next, and whether the commit is known to have happened."""
        try:
            cursor = cursor or self.database.connect().cursor()
            cursor.execute(sql)
            return cursor, True
        except (pymysql.MySQLError, OSError):
            self.stopping.wait(0.05)
            return None, False

    def write(self, writer):
        rng, cursor = random.Random(SEED + writer), None
        for version in itertools.count(1):
            # Each row changes twice running, so that the reload after one change races the next.
            if version % 2:
                row = rng.randrange(writer, ROWS, WRITERS)
            cursor, done = self.commit(cursor, f"UPDATE t SET revision = {version} WHERE id = {row}")
            if done:
                self.committed[row] = version
            if self.stopping.wait(rng.uniform(0, 0.01)):
                return

    def follow(self, node):
        """A commit is applied once a later one has dropped its marker."""
        client, cursor = self.nodes[node].client(), None
        while not self.stopping.is_set():
            committed, mark = list(self.committed), next(self.marks)
            client.set(f"mark:{mark}", b"waiting")
            cursor, done = self.commit(cursor, f"INSERT INTO marks VALUES ({mark})")
            while done and not self.stopping.wait(0.002):
                if client.get(f"mark:{mark}") != b"waiting":
                    self.applied[node] = committed
                    break

    def read(self, node, reader):
        rng, client = random.Random(SEED + 100 + 10 * node + reader), self.nodes[node].client()
        while not self.stopping.wait(0.001):
            applied, rows = self.applied[node], rng.sample(range(ROWS), rng.choice([1, 8, ROWS]))
            for key, value in client.get_many([f"t:{row}" for row in rows]).items():
                self.hits += 1
                if int(value) < applied[int(key[2:])]:
                    self.stale.append((node, key, int(value), applied[int(key[2:])]))

    def go_on(self):
        goal = max(self.committed) + COMMITS
        eventually(lambda: min(map(max, self.applied)) >= goal, 60, what="the feeds to move on")

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(16) as pool:
            tasks = [pool.submit(self.write, writer) for writer in range(WRITERS)]
            for node in range(len(self.nodes)):
                tasks += [
                    pool.submit(self.follow, node),
                    *(pool.submit(self.read, node, n) for n in range(2)),
                ]
            try:
                yield
            finally:
                self.stopping.set()
            for task in tasks:
                task.result()


def test_no_read_is_older_than_the_feed(each_database, start_larder, start_proxy):
    database, server = each_database, each_database.server
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, revision INT)")
    database.execute("CREATE TABLE marks (id INT PRIMARY KEY)")
    database.insert("t", ((row, 0) for row in range(ROWS)))
    # Some rows are slow to arrive, so that the feed and later loads overtake them.
    proxy, rng = start_proxy(server.port), random.Random(SEED)
    proxy.reply_delay = lambda reply: rng.choice([0, 0, 0.06]) if b"revision" in reply else 0
    # Without TLS, so that the proxy can tell rows from events.
    config = database.backend(port=proxy.port).removesuffix('"\n') + '?ssl-mode=disabled"\n'
    config += route("t", "t:{id:int}", table="t", select="revision", watch=True, wait="5ms")
    config += route("marks", "mark:{id:int}", table="marks", select="id", watch=True, wait="1ms")
    nodes = [
        start_larder(config=config),
        start_larder(config=config.replace("watch", "preload = true\nwatch", 1)),
    ]
    for node in nodes:
        wait_for_feed(node, "t")

    def crash():
        server.kill()
        server.start()

    disturbances = [server.restart, crash, *[lambda: kill_binlog_readers(server)] * 4]
    random.Random(SEED).shuffle(disturbances)
    torture = Torture(database, nodes)
    with torture.running():
        for disturb in disturbances:
            torture.go_on()
            disturb()
        torture.go_on()

    assert torture.stale[:5] == []
    assert torture.hits > 1000 and min(torture.committed) > 0
    rows = {f"t:{row}": b"%d" % version for row, version in database.execute("SELECT * FROM t")}
    for client in (node.client() for node in nodes):
        eventually(lambda client=client: client.get_many(rows) == rows, what="every value to equal its row")
