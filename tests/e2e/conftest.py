"""Fixtures. Servers are shared by the whole run; each test gets a database or bucket of its own.

A test that restarts a shared server leaves it running. One that needs other flags makes its own.
"""

import contextlib
import os

import pytest

import harness
from harness.databases import find_mysqld
from mysql_routes import Watcher


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing program skips the test. Under CI, every skip fails."""
    if call.excinfo and call.excinfo.errisinstance(harness.Missing):
        reason = str(call.excinfo.value)
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.skip(reason), call.when).excinfo
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped under CI: {report.longrepr}"
    return report


@pytest.fixture
def cleanup():
    """`cleanup(thing)` enters a context manager and leaves it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def start_larder(cleanup):
    """Takes the arguments of `harness.Larder`. A panic fails the test, and a failure shows the log."""
    started = []

    def start(*flags, **options):
        started.append(cleanup(harness.Larder(*flags, **options)))
        return started[-1]

    yield start
    for server in started:
        print(server.log[-8000:])
    assert not any("panicked at" in server.log for server in started)


@pytest.fixture
def watch(start_larder):
    """Takes the arguments of `mysql_routes.Watcher`."""
    return lambda *arguments, **options: Watcher(start_larder, *arguments, **options)


@pytest.fixture
def larder(start_larder):
    """Larder with no flags and no routes."""
    return start_larder()


@pytest.fixture(scope="module")
def shared_larder():
    with harness.Larder() as server:
        yield server
        assert "panicked at" not in server.log


@pytest.fixture
def empty_larder(shared_larder):
    """Quicker than `larder`: one server for the whole file, flushed before each test."""
    with shared_larder.connect() as wire:
        assert wire.ask("flush_all") == b"OK"
    return shared_larder


@pytest.fixture
def wire(empty_larder, cleanup):
    """A raw connection to `empty_larder`."""
    return cleanup(empty_larder.connect())


@pytest.fixture
def memcached(cleanup):
    return cleanup(harness.Memcached())


@pytest.fixture
def start_proxy(cleanup):
    """Takes the arguments of `harness.Proxy`."""
    return lambda target, **options: cleanup(harness.Proxy(target, **options))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return harness.Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def mysql_server():
    with harness.MySQL() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with harness.MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def sql_server(request):
    """MySQL where it is installed, otherwise MariaDB."""
    try:
        find_mysqld()
    except harness.Missing:
        return request.getfixturevalue("mariadb_server")
    return request.getfixturevalue("mysql_server")


@pytest.fixture
def database(sql_server):
    return sql_server.create_database()


@pytest.fixture(params=["mysql", "mariadb"])
def each_database(request):
    """Runs the test twice: with a database on MySQL, and with one on MariaDB."""
    return request.getfixturevalue(f"{request.param}_server").create_database()


@pytest.fixture(scope="session")
def s3_server():
    """MinIO where it is installed, otherwise moto."""
    with harness.start_s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    return s3_server.create_bucket()


@pytest.fixture(scope="session")
def moto_server():
    """For SQS and SNS: `harness.aws_client("sqs", moto_server.endpoint)`."""
    with harness.Moto() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """A Playwright browser."""
    from harness.browser import chromium

    with chromium() as browser:
        yield browser
