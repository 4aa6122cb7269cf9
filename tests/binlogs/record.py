"""Records the binlogs that the decoder's unit tests read, from real servers.

scripts/python tests/binlogs/record.py
"""

from pathlib import Path

from harness import MariaDB, MySQL, SqlServer

# Each is one transaction. `src/origin/mysql/binlog/decoder/tests.rs` lists what they must yield.
ON_BOTH = [
    "INSERT INTO users VALUES ('a', -5), ('b', 2)",
    "UPDATE users SET id = 3 WHERE id = 2",
    "INSERT INTO other VALUES (REPEAT('x', 3000))",
    "UPDATE users SET note = REPEAT('x', 3000) WHERE id = 3",
    "BEGIN; INSERT INTO other VALUES ('y'); DELETE FROM users WHERE id = 3; COMMIT",
    "SET binlog_row_image = MINIMAL; UPDATE users SET note = 'm'; SET binlog_row_image = FULL",
    "TRUNCATE other",
    "TRUNCATE users",
    "SET binlog_format = STATEMENT; INSERT INTO other VALUES ('z'); SET binlog_format = ROW",
    "SET NAMES gbk; TRUNCATE 订单; SET NAMES utf8mb4",
    "TRUNCATE 订单",
]
COMPRESSED_TRANSACTION = (
    "SET binlog_transaction_compression = ON; INSERT INTO users VALUES (REPEAT('c', 900), 7)"
)
COMPRESSED_COLUMN = "INSERT INTO users VALUES (REPEAT('c', 900), 7)"


def record(server: SqlServer, note_type: str, last: str, name: str) -> None:
    database = server.create_database("app")
    database.execute(f"CREATE TABLE users (note {note_type}, id MEDIUMINT PRIMARY KEY)")
    database.execute("CREATE TABLE other (note TEXT)")
    database.execute("CREATE TABLE 订单 (id INT)")
    database.execute("FLUSH BINARY LOGS")
    file = database.execute("SHOW BINARY LOGS")[-1][0]
    with database.connect() as connection, connection.cursor() as cursor:
        for transaction in [*ON_BOTH, last]:
            for statement in transaction.split("; "):
                cursor.execute(statement.encode("gbk" if "gbk" in transaction else "utf-8"))  # type: ignore[call-overload]
    database.execute("FLUSH BINARY LOGS")
    Path(__file__).with_name(name).write_bytes((server.folder / "data" / file).read_bytes())


if __name__ == "__main__":
    with MySQL() as mysql:
        record(mysql, "TEXT", COMPRESSED_TRANSACTION, "mysql.bin")
    with MariaDB() as mariadb:
        record(mariadb, "TEXT COMPRESSED", COMPRESSED_COLUMN, "mariadb.bin")
