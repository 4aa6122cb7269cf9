"""The `stats` family holds true values, in the forms that memcached's monitors read."""

import re
import subprocess
import time

from harness import eventually, find_program
from harness.binary import Op, exchange, request
from transcript import converse

# What the Prometheus exporter and memcached's own tests read.
FIELDS = """
    pid uptime time pointer_size bytes limit_maxbytes curr_items total_items evictions reclaimed
    cmd_get cmd_set cmd_flush cmd_touch bytes_read bytes_written curr_connections total_connections
    rejected_connections accepting_conns listen_disabled_num time_in_listen_disabled_us conn_yields
    store_too_large store_no_memory get_hits get_misses get_expired get_flushed delete_hits delete_misses
    incr_hits incr_misses decr_hits decr_misses touch_hits touch_misses cas_hits cas_misses cas_badval threads
"""


def test_the_fields_that_monitors_need(larder):
    stats = larder.stats()
    assert [name for name in FIELDS.split() if not stats.get(name, "").isdigit()] == []
    assert [name for name in stats if ":" in name] == []
    assert re.fullmatch(r"\d+\.\d{6} \d+\.\d{6}", f"{stats['rusage_user']} {stats['rusage_system']}")
    assert (stats["version"], int(stats["pid"]), int(stats["limit_maxbytes"])) == (
        "1.6.45",
        larder.pid,
        64 << 20,
    )
    assert abs(int(stats["time"]) - time.time()) < 60


def test_settings_follow_the_flags(start_larder):
    larder = start_larder("-m", 32, "-c", 50, "-I", "2m", "-b", 77, "-t", 3, "-M", "-C", "-F", "-A")
    expected = {
        "maxbytes": str(32 << 20),
        "maxconns": "50",
        "tcpport": str(larder.port),
        "item_size_max": str(2 << 20),
        "tcp_backlog": "77",
        "num_threads": "3",
        "evictions": "off",
        "cas_enabled": "no",
        "flush_enabled": "no",
        "shutdown_command": "yes",
        "binding_protocol": "auto-negotiate",
        "domain_socket": "NULL",
        "auth_enabled_sasl": "no",
        "client_flags_size": "4",
    }
    settings = larder.stats("settings")
    assert {name: settings.get(name) for name in expected} == expected


def test_counters_count_as_memcacheds_do(larder):
    with larder.connect() as wire:
        converse(
            wire,
            """
            set k 0 0 1|1|add k 0 0 1|1|cas k 0 0 1 0|1|cas no 0 0 1 1|1 => STORED|NOT_STORED|EXISTS|NOT_FOUND
            get k k no => VALUE k 0 1|1|VALUE k 0 1|1|END
            gat 100 k no|mg k T100|touch no 1 => VALUE k 0 1|1|END|HD|NOT_FOUND
            incr k 1|decr no 1|delete no => 2|NOT_FOUND|NOT_FOUND
            set big 0 0 1048576|{MIB} => {TOO_LARGE}
            """,
        )
        expected = {"cmd_set": 4, "cmd_get": 3, "get_hits": 2, "get_misses": 1, "cmd_touch": 4}
        expected |= {"touch_hits": 2, "touch_misses": 2, "cas_badval": 1, "cas_misses": 1, "cas_hits": 0}
        expected |= {"incr_hits": 1, "decr_misses": 1, "delete_misses": 1, "store_too_large": 1}
        stats = wire.stats()
        assert {name: int(stats[name]) for name in expected} == expected
        assert int(stats["bytes_read"]) > 1 << 20

        assert wire.ask("stats reset") == b"RESET"
        stats = wire.stats()
        assert ({stats[name] for name in expected}, stats["curr_items"]) == ({"0"}, "1")


def test_an_empty_server(larder):
    with larder.connect() as wire:
        converse(
            wire,
            """
            stats items => END
            stats slabs => STAT active_slabs 0|STAT total_malloced 0|END
            stats sizes => STAT sizes_status disabled|END
            stats nonsense => ERROR
            stats cachedump 64 0 => CLIENT_ERROR Illegal slab id
            """,
        )
        assert "uptime" in wire.fields("stats ")


def test_items_are_listed_under_one_class(larder):
    with larder.connect() as wire:
        wire.set("small", "a", flags=5)
        wire.set("large", "b" * 100_000, ttl=1000)
        assert wire.stats("items")["items:1:number"] == "2"
        assert wire.stats("slabs")["active_slabs"] == "1"

        large, small = sorted(wire.listing("stats cachedump 1 0"))
        assert small == b"ITEM small [1 b; 0 s]"
        assert (
            abs(int(re.fullmatch(rb"ITEM large \[100000 b; (\d+) s\]", large)[1]) - time.time() - 1000) < 60
        )
        assert len(wire.listing("stats cachedump 1 1")) == 1
        assert wire.listing("stats cachedump 2 0") == wire.listing("stats cachedump 0 0") == []

        ok, large, small = sorted(wire.listing("lru_crawler metadump all"))
        assert (ok, large.split()[0]) == (b"OK", b"key=large")
        assert re.fullmatch(rb"key=small exp=-1 la=\d+ cas=\d+ fetch=no cls=1 size=\d+ flags=5 ?", small)


def test_connections_are_counted_and_listed(larder):
    with larder.connect() as wire, larder.connect() as other:
        assert other.ask("mn") == b"MN"
        assert wire.stats()["curr_connections"] == "2"
        addresses = [value for name, value in wire.stats("conns").items() if name.endswith(":addr")]
        assert "tcp:{}:{}".format(*other.socket.getsockname()) in addresses
    eventually(lambda: larder.stat("curr_connections") == 1)


def test_the_backlog_applies_to_a_unix_socket(start_larder):
    larder = start_larder("-b", 77, unix=True)
    assert larder.stats("settings")["tcp_backlog"] == "77"
    assert list(larder.stats("conns").values())[:2] == [f"unix:{larder.socket_path}", "conn_listening"]


def test_without_the_crawler_a_read_finds_what_has_lapsed(start_larder):
    with start_larder("-o", "no_lru_crawler").connect() as wire:
        converse(wire, "set a 0 -1 1|a|get a|set b 0 0 1|b|flush_all|get b => STORED|END|STORED|OK|END")
        assert (wire.stats()["get_expired"], wire.stats()["get_flushed"]) == ("1", "1")
        converse(wire, "set b 0 0 1|c|get b => STORED|VALUE b 0 1|c|END")


def test_commands_are_counted_by_prefix_on_request(larder, start_larder):
    with larder.connect() as wire, larder.connect() as binary:
        converse(
            wire,
            """
            get off:1|stats detail on => END|OK
            set a:1 0 0 1 noreply|x|mg a:1|mg a:2|md b:1|mg plain => HD|EN|NF|EN
            stats detail off|get a:3 => OK|END
            stats detail dump => PREFIX a get 2 hit 1 set 1 del 0|PREFIX b get 0 hit 0 set 0 del 1|END
            """,
        )
        dump, _ = exchange(binary, request(Op.STAT, b"detail dump"))
        assert (dump.key, dump.value.count(b"PREFIX")) == (b"detailed", 2)
        converse(wire, "stats reset|stats detail dump => RESET|END")
    with start_larder("-D", "/").connect() as wire:
        wire.get_many(*(f"{n:04}/k" for n in range(2000)))
        dump = wire.listing("stats detail dump")
        assert (len(dump), dump[-1]) == (1024, b"PREFIX 1999 get 1 hit 0 set 0 del 0")
    with start_larder("-X").connect() as wire:
        converse(wire, "stats detail dump => CLIENT_ERROR stats detail not allowed")


def test_sizes_are_a_histogram_of_the_items(start_larder):
    larder = start_larder("-o", "track_sizes")
    larder.client().set_many({f"{n:04}": b"x" * (10 if n < 3000 else 1000) for n in range(3005)})
    (small, many), (large, few) = larder.stats("sizes").items()
    assert (many, few, int(small) % 32) == ("3000", "5", 0)
    assert 14 < int(small) < 100 and 1004 < int(large) < 1100


def test_memcached_tool_shows_the_one_class(larder):
    larder.client().set_many({"one": "1", "two": "2"})
    command = [find_program("/usr/share/memcached/scripts/memcached-tool"), larder.hostport]
    heading, row = subprocess.check_output(command, text=True).splitlines()
    shown = dict(zip(heading.split(), row.split(), strict=True))
    assert (shown["#"], shown["Pages"], shown["Count"], shown["Full?"]) == ("1", "1", "2", "no")
    assert "add two 0 0 1\n2\n" in subprocess.check_output([*command, "dump"], text=True)


def test_libmemcacheds_tools(larder):
    def run(tool, *arguments):
        command = [find_program(tool), f"--servers={larder.hostport}", *arguments]
        return subprocess.check_output(command, text=True)

    larder.client().set_many({"one": "1", "two": "2"})
    assert "curr_items: 2" in run("memcstat")
    assert "curr_items: 2" in run("memcstat", "--binary")
    assert sorted(run("memcdump").split()) == ["one", "two"]
    assert run("memccat", "two").strip() == "2"
