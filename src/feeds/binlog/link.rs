//! The replication connection: opening it, and telling a lost link from a gap in the binlog.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use mysql_async::binlog::events::{Event, TableMapEvent};
use mysql_async::prelude::Queryable;
use mysql_async::{
    BinlogStream, BinlogStreamRequest, ClientIdentity, Conn, DriverError, OptsBuilder, SslOpts,
};
use sqlx::mysql::MySqlSslMode;

use super::server::{Position, Server};
use crate::origin::Error;
use crate::origin::mysql::Address;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A link that has missed this many heartbeats is dead.
pub const SILENCE: Duration = HEARTBEAT.saturating_mul(4);
pub const SMALLEST_EVENT_LIMIT: usize = 4 << 20;
/// The most that a server sends.
pub const LARGEST_EVENT_LIMIT: usize = 1 << 30;

/// The server cannot send from this position: its file is purged, or was never there.
const CANNOT_READ_BINLOG: u16 = 1236;
/// A missing REPLICATION SLAVE shows up as the first of these, which suggests a wrong password.
const ACCESS_DENIED: [u16; 2] = [1045, 1227];

/// Why the feed stopped.
pub struct Broken {
    pub error: Error,
    /// It cannot go on from where it was.
    pub gap: bool,
}

impl Broken {
    pub fn gap(message: impl Into<String>) -> Broken {
        Broken { error: Error::outage(message), gap: true }
    }

    pub fn silence() -> Broken {
        Error::outage(format!("the server sent nothing, not even a heartbeat, for {SILENCE:?}")).into()
    }
}

impl From<Error> for Broken {
    fn from(error: Error) -> Broken {
        Broken { error, gap: false }
    }
}

impl From<mysql_async::Error> for Broken {
    fn from(error: mysql_async::Error) -> Broken {
        match error {
            mysql_async::Error::Server(error) => {
                let gap = error.code == CANNOT_READ_BINLOG;
                Broken { error: Error::outage(format!("MySQL error {}: {}", error.code, error.message)), gap }
            }
            mysql_async::Error::Io(error) if error.to_string().contains("max_allowed_packet") => {
                Broken::gap("an event is too large to read; the limit is 1/32 of memory, and at least 4 MiB")
            }
            mysql_async::Error::Io(error) if error.to_string().contains("not valid for name") => {
                let fix =
                    "watch checks the name even with verify_ca, so connect by a name in the certificate";
                Error::mistake(format!("{error}; {fix}")).into()
            }
            mysql_async::Error::Io(error) => Error::outage(error.to_string()).into(),
            // The driver's own words may quote the packet, and so a value.
            _ => Error::outage("the connection closed, or carried something that is not a binlog").into(),
        }
    }
}

pub struct Link(BinlogStream);

impl Link {
    /// Asks for the binlog from `position`. `event_limit` bounds the driver's buffer.
    pub async fn open(server: &Server, position: &Position, event_limit: usize) -> Result<Link, Broken> {
        let open = async {
            let mut connection = connect(server.database.address(), event_limit).await?;
            // Without the capability, MariaDB ends the stream at an XA transaction.
            let nanoseconds = HEARTBEAT.as_nanos();
            let settings = format!(
                "SET @master_heartbeat_period = {nanoseconds}, @source_heartbeat_period = {nanoseconds}, \
                 @mariadb_slave_capability = 4"
            );
            connection.query_drop(settings).await?;
            // A second reader with the same id would throw the first out.
            let request = BinlogStreamRequest::new(fastrand::u32(1 << 31..));
            let request = request.with_filename(position.file.as_bytes()).with_pos(position.offset);
            let mut link = match connection.get_binlog_stream(request).await {
                Err(mysql_async::Error::Server(error)) if ACCESS_DENIED.contains(&error.code) => {
                    return Err(server.needs_privileges().into());
                }
                stream => Link(stream?),
            };
            // The first event only repeats the position, and MariaDB garbles the file's name in it.
            link.next().await?;
            Ok(link)
        };
        tokio::time::timeout(SILENCE, open).await.unwrap_or_else(|_| Err(Broken::silence()))
    }

    /// The next event. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Event, Broken> {
        // The driver unwraps as it parses.
        match AssertUnwindSafe(self.0.next()).catch_unwind().await {
            Ok(Some(event)) => Ok(event?),
            Ok(None) => Err(Error::outage("the server ended the binlog stream").into()),
            Err(_) => Err(Broken::gap("an event could not be read")),
        }
    }

    pub fn table_map(&self, table_id: u64) -> Option<&TableMapEvent<'static>> {
        self.0.get_tme(table_id)
    }
}

async fn connect(address: &Address, event_limit: usize) -> mysql_async::Result<Conn> {
    let options = OptsBuilder::default()
        .ip_or_hostname(&address.host)
        .tcp_port(address.port)
        .socket(address.socket.as_ref().map(|path| path.to_string_lossy()))
        // Or the driver may leave the address that it was given for the server's own socket.
        .prefer_socket(false)
        .user(Some(&address.user))
        .pass(address.password.as_ref())
        .max_allowed_packet(Some(event_limit));
    match Conn::new(options.clone().ssl_opts(tls(address))).await {
        Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
            if matches!(address.ssl_mode, MySqlSslMode::Preferred) =>
        {
            Conn::new(options).await
        }
        connected => connected,
    }
}

/// The same trust as sqlx gives the same URL: the system's authorities, and `ssl-ca`.
fn tls(address: &Address) -> Option<SslOpts> {
    let identity =
        address.ssl_identity.clone().map(|(cert, key)| ClientIdentity::new(cert.into(), key.into()));
    let options = SslOpts::default().with_client_identity(identity);
    match address.ssl_mode {
        MySqlSslMode::Disabled => None,
        _ if address.socket.is_some() => None,
        MySqlSslMode::Preferred | MySqlSslMode::Required => {
            Some(options.with_danger_accept_invalid_certs(true))
        }
        // The driver's switch for skipping the name has no effect with this rustls.
        MySqlSslMode::VerifyCa | MySqlSslMode::VerifyIdentity => {
            let system =
                rustls_native_certs::load_native_certs().certs.into_iter().map(|cert| cert.to_vec().into());
            let roots = system.chain(address.ssl_ca.clone().map(Into::into)).collect();
            Some(options.with_disable_built_in_roots(true).with_root_certs(roots))
        }
    }
}
