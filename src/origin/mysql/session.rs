//! Opening a connection for reads, and telling which server it reached.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection};

use super::address::Address;
use super::cell;

/// Prepared statements on each connection. The server allows 16,382 for all of its clients.
const STATEMENTS: usize = 48;

/// It has no `@@`, for which ProxySQL would tie the session to one of its own connections.
pub const WHO_ARE_YOU: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN \
                               ('hostname', 'port', 'server_id', 'server_uuid', 'version')";

/// Tells one server from another behind the same address. It stays the same across a restart.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ServerIdentity(String);

/// The rows of a `SHOW VARIABLES` or `SHOW STATUS`, by name in lower case.
pub struct Variables(HashMap<String, String>);

impl Variables {
    pub fn new(rows: impl IntoIterator<Item = Vec<String>>) -> Variables {
        let pair = |row: Vec<String>| Some((row.first()?.to_lowercase(), row.get(1)?.clone()));
        Variables(rows.into_iter().filter_map(pair).collect())
    }

    /// One that the server lacks is empty.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.get(name).eq_ignore_ascii_case(value)
    }

    pub fn is_mariadb(&self) -> bool {
        self.get("version").contains("MariaDB")
    }

    /// From the answer to [`WHO_ARE_YOU`].
    pub fn identity(&self) -> ServerIdentity {
        ServerIdentity(["hostname", "port", "server_id", "server_uuid"].map(|name| self.get(name)).join(" "))
    }
}

/// The server stops any statement of this session that outlasts `timeout`, which dropping the
/// connection would not do.
pub async fn open(address: &Address, timeout: Duration) -> sqlx::Result<(MySqlConnection, ServerIdentity)> {
    let options = address.connect_options().statement_cache_capacity(STATEMENTS);
    let mut connection = MySqlConnection::connect_with(&options).await?;
    let time_zone =
        address.time_zone.as_ref().map(|zone| format!(", time_zone = '{zone}'")).unwrap_or_default();
    // These undo server defaults that would give old, uncommitted or missing rows. Each is a plain
    // statement by itself, because ProxySQL locks the session to a hostgroup at a SET that it cannot parse.
    for statement in [
        "SET NAMES utf8mb4".into(),
        format!("SET autocommit = 1, sql_select_limit = {}{time_zone}", u64::MAX),
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED".into(),
        "SET SESSION TRANSACTION READ ONLY".into(),
    ] {
        connection.execute(AssertSqlSafe(statement)).await?;
    }
    let server = Variables::new(connection.fetch_all(WHO_ARE_YOU).await?.iter().map(cell::texts));
    let milliseconds = timeout.as_millis().clamp(1, u32::MAX.into());
    let time_limit = match server.is_mariadb() {
        true => format!("SET max_statement_time = {}.{:03}", milliseconds / 1000, milliseconds % 1000),
        false => format!("SET max_execution_time = {milliseconds}"),
    };
    connection.execute(AssertSqlSafe(time_limit)).await?;
    Ok((connection, server.identity()))
}
