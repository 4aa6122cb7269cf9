"""The ways of connecting. Reads and the binlog connect separately, so each test tries both."""

import subprocess
import time

import pytest

import harness
from harness import eventually
from mysql_routes import create_user, create_users, passwords, users_route, wait_for_feed

GRANTS = ("SELECT ON users", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")


@pytest.fixture(scope="module", params=[harness.MySQL, harness.MariaDB], ids=["mysql", "mariadb"])
def tls_server(request, certificates):
    files = {"ca": certificates.ca, "cert": certificates.server_cert, "key": certificates.server_key}
    with request.param(*(f"--ssl-{name}={path}" for name, path in files.items())) as server:
        yield server


@pytest.fixture
def database(tls_server):
    database = tls_server.create_database()
    create_users(database, 3)
    return database


def with_parameters(backend, parameters):
    return backend.removesuffix('"\n') + f'?{parameters}"\n' + users_route(watch=True)


def assert_reads_and_follows(larder, database):
    wait_for_feed(larder)
    client = larder.client()
    assert client.get("user:1") == b"pw1"
    database.execute("UPDATE users SET password = 'new' WHERE id = 1")
    eventually(lambda: client.get("user:1") == b"new")


@pytest.mark.parametrize(
    "parameters",
    ["", "ssl-mode=required", "ssl-mode=verify_ca&ssl-ca={ca}", "ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}"],
)
def test_a_user_that_requires_tls(database, start_larder, certificates, parameters):
    backend = create_user(database, *GRANTS, suffix="REQUIRE SSL")
    config = with_parameters(backend, parameters.format(ca=certificates.ca))
    assert_reads_and_follows(start_larder(config=config), database)


def test_a_client_certificate(database, start_larder, certificates):
    backend = create_user(database, *GRANTS, suffix="REQUIRE X509")
    parameters = (
        f"ssl-ca={certificates.ca}&ssl-cert={certificates.client_cert}&ssl-key={certificates.client_key}"
    )
    assert_reads_and_follows(start_larder(config=with_parameters(backend, parameters)), database)


def test_a_certificate_from_another_authority_is_refused(database, start_larder, tmp_path):
    stranger = harness.Certificates(tmp_path)
    larder = start_larder(config=with_parameters(database.backend(), f"ssl-ca={stranger.ca}"))
    assert larder.client().get("user:1") is None
    larder.wait_for_log("check ssl-mode and ssl-ca")
    wait_for_feed(larder, state="down")


def test_a_first_login_without_tls(database, start_larder):
    """MySQL has not cached a new user's password, so it asks for it under its RSA key."""
    config = with_parameters(create_user(database, *GRANTS), "ssl-mode=disabled")
    assert_reads_and_follows(start_larder(config=config), database)


def test_a_unix_socket(database, start_larder):
    backend = f'[backend.db]\ntype = "mysql"\nurl = "mysql://root@localhost/{database.name}"\n'
    config = with_parameters(backend, f"socket={database.server.folder}/sql.sock")
    assert_reads_and_follows(start_larder(config=config), database)


def test_required_tls_does_not_fall_back_to_plain_text(mariadb_server, start_larder):
    if mariadb_server.execute("SELECT @@have_ssl") == [("YES",)]:
        pytest.skip("this MariaDB makes a certificate of its own")
    database = mariadb_server.create_database()
    create_users(database, 3)
    larder = start_larder(config=with_parameters(database.backend(), "ssl-mode=required"))
    assert larder.client().get("user:1") is None
    larder.wait_for_log("does not support TLS")


def test_a_certificate_for_another_name(cleanup, start_larder, certificates):
    flags = f"--ssl-cert={certificates.client_cert}", f"--ssl-key={certificates.client_key}"
    database = cleanup(harness.MariaDB(*flags)).create_database()
    create_users(database, 3)

    def start(mode):
        return start_larder(
            config=with_parameters(database.backend(), f"ssl-mode={mode}&ssl-ca={certificates.ca}")
        )

    strict = start("verify_identity")
    assert strict.client().get("user:1") is None
    wait_for_feed(strict, state="down")
    assert_reads_and_follows(start("verify_ca"), database)


def test_a_wrong_authority_is_not_tried_again_and_again(database, start_larder, start_proxy, tmp_path):
    proxy, stranger = start_proxy(database.server.port), harness.Certificates(tmp_path)
    config = with_parameters(database.backend(port=proxy.port), f"ssl-ca={stranger.ca}")
    client, deadline = start_larder(config=config).client(), time.monotonic() + 3
    while time.monotonic() < deadline:
        assert client.get_many(passwords(range(256))) == {}
    assert 1 <= proxy.connections <= 10


@pytest.mark.parametrize("mode", ["required", "disabled"])
def test_sha256_password(mysql_server, start_larder, mode):
    database = mysql_server.create_database()
    create_users(database, 3)
    backend = create_user(database, *GRANTS)
    user = f"{database.name}_user@'127.0.0.1'"
    database.execute(f"ALTER USER {user} IDENTIFIED WITH sha256_password BY '{mysql_server.PASSWORD}'")
    assert_reads_and_follows(start_larder(config=with_parameters(backend, f"ssl-mode={mode}")), database)


def test_a_login_method_that_larder_lacks_is_named(cleanup, start_larder):
    database = cleanup(harness.MariaDB("--plugin-load-add=auth_ed25519")).create_database()
    create_users(database, 3)
    password = f"PASSWORD('{database.server.PASSWORD}')"
    database.execute(f"ALTER USER larder@'127.0.0.1' IDENTIFIED VIA ed25519 USING {password}")
    reason = start_larder(config=database.backend() + users_route(watch=True)).wait_for_state(
        "users", "failing"
    )
    assert "ed25519" in reason and "ALTER USER" in reason


def test_a_server_with_only_dhe_is_named(cleanup, start_larder, tmp_path):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=db",
        "-keyout",
        key,
        "-out",
        cert,
    ]
    subprocess.run([harness.find_program("openssl"), *request], check=True, capture_output=True)
    flags = (
        f"--ssl-cert={cert}",
        f"--ssl-key={key}",
        "--tls-version=TLSv1.2",
        "--ssl-cipher=DHE-RSA-AES128-GCM-SHA256:TLS_AES_128_GCM_SHA256",
    )
    database = cleanup(harness.MariaDB(*flags)).create_database()
    create_users(database, 3)
    reason = start_larder(config=database.backend() + users_route()).wait_for_state("users", "failing")
    assert "not DHE" in reason and "ssl-mode=disabled" in reason
    assert_reads_and_follows(
        start_larder(config=with_parameters(database.backend(), "ssl-mode=disabled")), database
    )
