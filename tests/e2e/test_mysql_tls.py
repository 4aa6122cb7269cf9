"""The ways of connecting. Reads and the binlog use different drivers, so each test tries both."""

import pytest

import harness
from harness import eventually
from mysql_routes import create_user, create_users, users_route, wait_for_feed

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
    for mode, value in [("verify_identity", None), ("verify_ca", b"pw1")]:
        larder = start_larder(
            config=with_parameters(database.backend(), f"ssl-mode={mode}&ssl-ca={certificates.ca}")
        )
        assert larder.client().get("user:1") == value
    larder.wait_for_log("watch checks the name even with verify_ca")
