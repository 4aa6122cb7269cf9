"""MySQL and MariaDB, each with a row-format binlog."""

import itertools
import os
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pymysql

from harness.process import HOST, Missing, Server, as_root, find_program


class SqlServer(Server):
    """`root` has no password. `larder` has the least that watched routes need."""

    USER = "larder"
    PASSWORD = "dummy-db-password"

    def __init__(self, initialise: Sequence[str], serve: Sequence[str]) -> None:
        super().__init__()
        self._names = (f"db{n}" for n in itertools.count())
        common = ["--no-defaults", *as_root("--user=root"), f"--datadir={self.folder}/data"]
        subprocess.run([initialise[0], *common, *initialise[1:]], check=True, capture_output=True)
        self.launch(
            [
                serve[0],
                *common,
                f"--bind-address={HOST}",
                f"--port={self.port}",
                f"--socket={self.folder}/sql.sock",
                f"--pid-file={self.folder}/sql.pid",
                "--server-id=1",
                "--log-bin=binlog",
                "--max-connections=500",
                *serve[1:],
            ]
        )
        self.execute(f"CREATE USER {self.USER}@'{HOST}' IDENTIFIED BY '{self.PASSWORD}'")
        privileges = "SELECT, SHOW VIEW, EXECUTE, REPLICATION SLAVE, REPLICATION CLIENT"
        self.execute(f"GRANT {privileges} ON *.* TO {self.USER}@'{HOST}'")

    def _answers(self) -> bool:
        try:
            return super()._answers() and bool(self.execute("SELECT 1"))
        except pymysql.OperationalError:
            return False

    def connect(self, database: str | None = None) -> "pymysql.Connection[pymysql.cursors.Cursor]":
        """A connection as root, with autocommit."""
        return pymysql.connect(
            host=HOST, port=self.port, user="root", database=database, autocommit=True, ssl_disabled=True
        )

    def execute(self, sql: str, arguments: object = None, database: str | None = None) -> list[Any]:
        """Runs one statement on a connection of its own, so it works across restarts."""
        with self.connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(sql, arguments)
            return list(cursor.fetchall())

    def create_database(self, name: str | None = None) -> "Database":
        name = name or next(self._names)
        self.execute(f"CREATE DATABASE {name} CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci")
        return Database(self, name)


class MySQL(SqlServer):
    def __init__(self, *flags: str) -> None:
        mysqld = find_mysqld()
        super().__init__(
            [mysqld, "--initialize-insecure"],
            [mysqld, "--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON", *flags],
        )


class MariaDB(SqlServer):
    def __init__(self, *flags: str) -> None:
        super().__init__(
            [
                find_program("mariadb-install-db"),
                "--auth-root-authentication-method=normal",
                "--skip-test-db",
            ],
            [find_program("mariadbd"), "--binlog-format=ROW", "--character-set-server=utf8mb4", *flags],
        )


def find_mysqld() -> str:
    """Debian's MariaDB answers to the name mysqld too, so look past it."""
    for folder in os.get_exec_path():
        path = Path(folder, "mysqld")
        if path.exists() and "maria" not in path.resolve().name:
            return str(path)
    raise Missing("MySQL is not installed")


def start_sql_server() -> SqlServer:
    """MySQL where it is installed, otherwise MariaDB."""
    try:
        return MySQL()
    except Missing:
        return MariaDB()


class Database:
    def __init__(self, server: SqlServer, name: str) -> None:
        self.server = server
        self.name = name

    def url(self, port: int | None = None) -> str:
        """The URL for Larder. Give a proxy's `port` to go through it."""
        server = self.server
        return f"mysql://{server.USER}:{server.PASSWORD}@{HOST}:{port or server.port}/{self.name}"

    def backend(self, name: str = "db", port: int | None = None) -> str:
        """A backend's section of the configuration; more of its keys may follow."""
        return f'[backend.{name}]\ntype = "mysql"\nurl = "{self.url(port)}"\n'

    def connect(self) -> "pymysql.Connection[pymysql.cursors.Cursor]":
        return self.server.connect(self.name)

    def execute(self, sql: str, arguments: object = None) -> list[Any]:
        return self.server.execute(sql, arguments, self.name)

    def insert(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        rows = list(rows)
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.executemany(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(rows[0]))})", rows)
