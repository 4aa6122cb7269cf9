"""The image's entrypoint and health check, run without Docker. Every server is told to use loopback."""

import os
import socket
import subprocess

import bmemcached
import pytest

from harness import HOST, ROOT, Server, Wire, environment, larder_binary

ENTRYPOINT = ROOT / "deploy/docker/docker-entrypoint.sh"


@pytest.fixture
def image(tmp_path):
    """The environment and programs that the Dockerfile sets up."""
    for name in ("larder", "memcached"):
        (tmp_path / name).symlink_to(larder_binary())
    return {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "LARDER_CONTAINER": "1",
        "LARDER_ADDRESS_FILE": str(tmp_path / "address"),
        "LARDER_LISTEN": HOST,
    }


@pytest.fixture
def container(image, cleanup):
    def start(*arguments, **env):
        server = cleanup(Server())
        command = [ENTRYPOINT, *(str(word).replace("PORT", str(server.port)) for word in arguments)]
        server.launch(command, {**image, **env}).wait_for_log("listening on")
        return server

    return start


def health(image):
    return subprocess.run([ROOT / "deploy/docker/larder-healthcheck"], env=environment(image)).returncode


@pytest.mark.parametrize("program", [[], ["memcached"], ["larder"]])
def test_arguments_are_taken_as_memcacheds_image_takes_them(container, image, program):
    assert health(image) == 1
    server = container(*program, "-m 128", "-p", "PORT")
    stats = Wire(server.address).stats()
    assert (int(stats["pid"]), int(stats["limit_maxbytes"])) == (server.pid, 128 << 20)
    assert health(image) == 0
    server.kill()
    assert health(image) == 1


def test_operator_commands_and_other_programs_run(image):
    def run(*arguments):
        return subprocess.check_output([ENTRYPOINT, *arguments], env=environment(image), text=True)

    assert "2 of 2 routes work" in run("check", "--config", ROOT / "config/demo.toml")
    assert run("sh", "-c", "echo hello") == "hello\n"


def test_a_shell_that_sets_up_sasl_and_runs_memcached_works(container, image, tmp_path):
    script = f"""
        echo 'mech_list: plain' > "$SASL_CONF_PATH"
        echo "zulip@{socket.gethostname()}:secret" > "$MEMCACHED_SASL_PWDB"
        echo "zulip@localhost:secret" >> "$MEMCACHED_SASL_PWDB"
        exec memcached -S -p PORT
    """
    files = {"SASL_CONF_PATH": str(tmp_path / "memcached.conf"), "MEMCACHED_SASL_PWDB": str(tmp_path / "db")}
    server = container("sh", "-euc", script, **files)
    assert bmemcached.Client([server.hostport], "zulip@localhost", "secret").set("k", "v")
    assert bmemcached.Client([server.hostport], "zulip", "secret").get("k") == "v"
    assert health(image) == 0
