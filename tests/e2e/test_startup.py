"""The server's command line and process: addresses, users, daemons, signals and refusals."""

import os
import pwd
import re
import resource
import signal
import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import HOST, ROOT, Wire, environment, eventually, free_port, larder_binary, run_larder


def listening(pid):
    sockets = psutil.Process(pid).net_connections("tcp")
    return {tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}


def loopbacks():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return [HOST]
    return [HOST, "::1"]


@pytest.fixture
def spawn(cleanup, tmp_path):
    """Starts a command that the harness's own flags would not fit, and returns it with its log."""

    def start(*command, **options):
        log = tmp_path / "log"
        stream = cleanup(log.open("w"))
        child = subprocess.Popen(
            map(str, command), env=environment(), stdout=stream, stderr=stream, **options
        )
        children.append(child)
        eventually(lambda: "listening on" in log.read_text() or child.poll() is not None)
        return child, log.read_text()

    children = []
    yield start
    for child in children:
        child.kill()
        child.wait()


def test_the_demo_serves_values_that_nobody_set(start_larder):
    larder = start_larder(config=ROOT / "config/demo.toml")
    client = larder.client()
    assert b"Metropolis" in client.get("movie:1")
    assert client.get("movie:99") is None
    assert client.get("featured") == b'{"movies": [2, 3, 5]}\n'
    eventually(lambda: larder.route_stat("movies", "items") == 4)
    assert re.search(rf"listening on {larder.hostport}.*movies \(movie:\{{id:int\}}\), featured", larder.log)


def test_the_default_addresses_are_the_loopbacks(larder):
    assert larder.connect().ask("version").startswith(b"VERSION")
    assert listening(larder.pid) == {(host, larder.port) for host in loopbacks()}


def test_listen_takes_several_addresses_and_ports(start_larder):
    other = free_port()
    larder = start_larder("-l", f"{HOST},127.0.0.2:{other}", "-l", "localhost")
    assert larder.connect().set("k", "v") == b"STORED"
    assert Wire(("127.0.0.2", other)).get("k") == b"v"
    assert listening(larder.pid) - {("::1", larder.port)} == {larder.address, ("127.0.0.2", other)}


@pytest.mark.parametrize("port", [0, -1])
def test_an_ephemeral_port_is_announced(spawn, tmp_path, port):
    child, log = spawn(larder_binary(), "-p", port, "--address-file", tmp_path / "addresses")
    real = int(re.search(r"listening on 127\.0\.0\.1:(\d+)", log)[1])
    assert listening(child.pid) == {(host, real) for host in loopbacks()}
    assert (tmp_path / "addresses").read_text().splitlines()[0] == f"{HOST}:{real}"


def test_a_unix_socket_turns_tcp_off(start_larder):
    larder = start_larder("-a", "660", "-l", HOST, unix=True)
    larder.wait_for_log("listening on")
    assert larder.connect().set("k", "v") == b"STORED"
    assert stat.S_IMODE(larder.socket_path.stat().st_mode) == 0o660
    assert listening(larder.pid) == set()


def test_a_charts_arguments_take_effect(start_larder):
    larder = start_larder(
        "memcached", "-m 128", "-I 2m", "-c 50", "-t 2", "--extended=modern,track_sizes", "-f1.1"
    )
    settings = larder.stats("settings")
    assert [settings[name] for name in ("item_size_max", "maxconns")] == [str(2 << 20), "50"]
    assert (larder.stat("limit_maxbytes"), larder.stat("threads")) == (128 << 20, 2)
    assert larder.log.count("-f, -o modern") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["-U", 11211], "no UDP"),
        (["-l", "not..valid"], "not..valid"),
        (["--config", "/nonexistent/larder.toml"], "cannot read /nonexistent/larder.toml"),
        (["-Y", "/nonexistent/users"], "cannot read /nonexistent/users"),
        (["-Z"], "ssl_chain_cert"),
        (["-S"], "MEMCACHED_SASL_PWDB"),
    ],
)
def test_a_refused_start_says_why_and_exits_1(arguments, cause):
    result = run_larder("-p", free_port(), *arguments)
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize("flag", ["-l", "--http", "--gateway"])
def test_a_port_in_use_is_named(larder, flag):
    result = run_larder("-p", free_port(), flag, larder.hostport)
    assert result.returncode == 1 and f"cannot listen on {larder.hostport}" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_stops_it_cleanly_with_clients_connected(start_larder, tmp_path, number):
    larder = start_larder("-P", tmp_path / "pid")
    wire = larder.connect()
    assert wire.set("k", "v") == b"STORED"
    assert int((tmp_path / "pid").read_text()) == larder.pid
    larder.signal(number)
    assert larder.process.wait(30) == 0
    assert wire.rest() == b"" and not (tmp_path / "pid").exists()


def test_a_daemon_leaves_its_terminal_and_still_reads_through(tmp_path):
    port, pidfile = free_port(), tmp_path / "pid"
    assert run_larder("-d", "-P", pidfile, "-p", port, "--config", ROOT / "config/demo.toml").returncode == 0
    pid = int(eventually(lambda: pidfile.exists() and pidfile.read_text()))
    try:
        wire = Wire((HOST, port))
        assert int(wire.stats()["pid"]) == os.getsid(pid) == pid
        assert b"Metropolis" in wire.get("movie:1")
    finally:
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: not pidfile.exists())


def test_user_is_obeyed_by_root_and_ignored_by_others(start_larder):
    larder = start_larder("-u nobody")
    larder.wait_for_log("listening on")
    process = psutil.Process(larder.pid)
    expected = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    assert set(process.uids()) == {expected.pw_uid}
    if os.geteuid() == 0:
        assert set(process.gids()) == {expected.pw_gid}
        assert "0" not in re.search(r"Groups:(.*)", Path(f"/proc/{larder.pid}/status").read_text())[1].split()
        assert "no user named" in run_larder("-p", free_port(), "-u", "no-such-user").stderr


def test_the_descriptor_limit_rises_to_fit_the_connections(spawn):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    child, _ = spawn("prlimit", f"--nofile=100:{hard}", larder_binary(), "-p", free_port(), "-c", 500)
    assert resource.prlimit(child.pid, resource.RLIMIT_NOFILE)[0] > 500


def test_help_puts_larders_options_first_and_names_what_memcacheds_tests_look_for():
    text = run_larder("-h").stdout
    assert text.index("--config <") < text.index("--port")
    assert all(word in text for word in ("unix-socket", "enable-ssl", "enable-sasl"))
    assert run_larder("-i").stdout == (ROOT / "LICENSE").read_text()


def test_it_answers_to_the_name_memcached(tmp_path):
    (tmp_path / "memcached").symlink_to(larder_binary())
    assert subprocess.check_output([tmp_path / "memcached", "-V"], text=True).split()[:2] == [
        "memcached",
        "1.6.45",
    ]
    assert run_larder("-V").stdout.startswith("larder ")
