"""`larder check` on MySQL routes: each mistake is named, with its fix."""

import pytest

from harness import run_larder
from mysql_routes import create_user, create_users, route, users_route


@pytest.fixture
def check(tmp_path):
    """Gives whether the check passed, and what it printed."""

    def run(config):
        (tmp_path / "larder.toml").write_text(config)
        done = run_larder("check", "--config", tmp_path / "larder.toml")
        printed = " ".join((done.stdout + done.stderr).split())
        assert "dummy-db-password" not in printed
        return done.returncode == 0, printed

    return run


def test_a_sound_configuration_passes_with_least_privileges(each_database, check):
    create_users(each_database, 3)
    config = create_user(each_database, "SELECT ON users", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")
    config += users_route(watch=True) + route("q", "q:{p}", query="SELECT id FROM users WHERE password = :p")
    passed, printed = check(config)
    assert passed and "warning" not in printed.lower(), printed


def test_mistakes_in_routes(each_database, check):
    create_users(each_database, 3)
    each_database.execute("CREATE TABLE points (x DOUBLE PRIMARY KEY)")
    for config, words in [
        (users_route(table="userz"), ["userz", "correct the table's name"]),
        (users_route(select="passwd"), ["passwd", "correct the column's name"]),
        (route("r", "u:{uid}", table="users", select="password"), ["uid", "named after a column"]),
        (route("r", "p:{x}", table="points", select="x"), ["DOUBLE", "use another column"]),
        (route("r", "q:{id}", query="SELECT nope FROM users WHERE id = :id"), ["nope"]),
        (route("r", "q:{id}", query="SELECT id FROM users WERE id = :id"), ["SQL syntax"]),
        (route("r", "q:{id}", query="SELECT id, id FROM users WHERE id = :id"), ["rename one with AS"]),
        (route("r", "q:{id}", query="DELETE FROM users WHERE id = :id"), ["one SELECT"]),
    ]:
        passed, printed = check(each_database.backend() + config)
        assert not passed and all(word in printed for word in words), printed


def test_mistakes_in_the_account(each_database, check):
    create_users(each_database, 3)
    backend = each_database.backend()
    for config, words in [
        (backend.replace("dummy-db", "wrong"), "check the user and the password"),
        (backend.replace(f"/{each_database.name}", "/nowhere"), "a database that exists"),
        (create_user(each_database, "SELECT (id) ON users"), "GRANT SELECT"),
    ]:
        passed, printed = check(config + users_route())
        assert not passed and words in printed, printed


def test_a_poor_key_is_a_warning_with_the_statement_that_mends_it(each_database, check):
    each_database.execute("CREATE TABLE t (a INT, b INT, v INT, day DATE UNIQUE, KEY (b))")
    table = f"`{each_database.name}`.`t`"
    for column, problem in [("a", "has no index"), ("b", "is not unique")]:
        passed, printed = check(
            each_database.backend() + route("r", f"t:{{{column}}}", table="t", select="v")
        )
        assert passed and problem in printed and f"ALTER TABLE {table} ADD UNIQUE (`{column}`)" in printed
    passed, printed = check(
        each_database.backend() + route("r", "t:{day}", table="t", select="v", watch=True)
    )
    assert passed and "purges route r" in printed


@pytest.mark.parametrize("privilege", ["REPLICATION SLAVE", "REPLICATION CLIENT"])
def test_a_missing_binlog_privilege_comes_with_its_grant(each_database, check, privilege):
    create_users(each_database, 3)
    config = create_user(each_database, "SELECT ON users", f"{privilege} ON *.*") + users_route(watch=True)
    passed, printed = check(config)
    grant = f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO '{each_database.name}_user'@'127.0.0.1'"
    assert not passed and grant in printed, printed
    each_database.execute(grant)
    assert check(config)[0]


def test_binlog_settings(mariadb_server, check, cleanup):
    database = mariadb_server.create_database()
    create_users(database, 3)
    database.execute("SET GLOBAL binlog_format = 'MIXED', GLOBAL binlog_row_image = 'MINIMAL'")
    try:
        passed, printed = check(database.backend() + users_route(watch=True))
    finally:
        database.execute("SET GLOBAL binlog_format = 'ROW', GLOBAL binlog_row_image = 'FULL'")
    assert not passed and "binlog_format = 'ROW'" in printed and "binlog_row_image = 'FULL'" in printed

    for flag, fix in [("--skip-log-bin", "with --log-bin"), ("--binlog-do-db=other", "--binlog-do-db")]:
        database = cleanup(type(mariadb_server)(flag)).create_database()
        create_users(database, 3)
        passed, printed = check(database.backend() + users_route(watch=True))
        assert not passed and fix in printed, printed


def test_a_mistake_is_logged_at_start_up_and_mends_without_a_restart(database, start_larder):
    larder = start_larder(config=database.backend() + users_route(missing_ttl="1h"))
    larder.wait_for_log("correct the table's name")
    assert larder.client().get("user:1") is None
    create_users(database, 3)
    assert larder.client().get("user:1") == b"pw1"
