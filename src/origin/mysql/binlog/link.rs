//! The replication connection: asking for the binlog, and telling a lost link from a gap.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use mysql_common::packets::ComBinlogDump;
use tokio::time::timeout;

use super::batch::Place;
use super::login::log_in;
use super::packets::{OK, Packets, SILENCE, serialize};
use super::server::Server;
use crate::origin::mysql::fault::Failure;
use crate::origin::mysql::session::{ServerIdentity, Variables, WHO_ARE_YOU};
use crate::origin::{Error, Interruption};

/// Heartbeats come each second. Without the capability, MariaDB ends the stream at an XA transaction.
/// The server's own limit on rows could cut short its answer to who it is.
const SETTINGS: &str = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, \
                        @master_binlog_checksum = 'ALL', @source_binlog_checksum = 'ALL', \
                        @mariadb_slave_capability = 4, sql_select_limit = 100";
/// The server cannot send from this place: its file is purged, or was never there.
const CANNOT_READ_BINLOG: u16 = 1236;
const NEEDS_PRIVILEGE: u16 = 1227;

/// A connection that has yet to ask for the binlog.
pub struct Link {
    packets: Packets,
    pub server: ServerIdentity,
}

/// The bytes of each event, cut short at the limit.
pub struct Events(BoxStream<'static, Result<Vec<u8>, Failure>>);

impl Link {
    pub async fn connect(server: &Server) -> Result<Link, Error> {
        let address = server.database.address();
        let connect = async {
            let mut packets = log_in(address).await?;
            packets.query(SETTINGS).await?;
            let server = Variables::new(packets.query(WHO_ARE_YOU).await?).identity();
            Ok(Link { packets, server })
        };
        Ok(timeout(SILENCE, connect).await.unwrap_or_else(|_| Err(Failure::silence(SILENCE, address)))?)
    }

    pub async fn request(
        mut self,
        server: &Server,
        from: &Place,
        event_limit: usize,
    ) -> Result<Events, Interruption> {
        let offset =
            from.offset.try_into().map_err(|_| Interruption::Gap("a binlog file has passed 4 GiB".into()))?;
        // A second reader with the same id would throw the first out.
        let request =
            ComBinlogDump::new(fastrand::u32(1 << 31..)).with_filename(from.file.as_bytes()).with_pos(offset);
        self.packets.command(&serialize(&request)).await.map_err(interruption)?;
        // The first event only repeats the request, and cannot be read before the file's description.
        match self.packets.read().await {
            Err(failure) if failure.number == Some(NEEDS_PRIVILEGE) => {
                return Err(server.needs_privileges().into());
            }
            first => first.map_err(interruption)?,
        };
        let events = stream::try_unfold(self.packets, move |mut packets| async move {
            let mut packet = packets.read_up_to(event_limit).await?;
            Ok((packet.remove(0) == OK).then_some((packet, packets)))
        });
        Ok(Events(events.boxed()))
    }
}

impl Events {
    /// It is safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<u8>, Interruption> {
        let event = self.0.try_next().await.map_err(interruption)?;
        event.ok_or_else(|| Error::outage("the server ended the binlog stream").into())
    }
}

fn interruption(failure: Failure) -> Interruption {
    match failure.number {
        Some(CANNOT_READ_BINLOG) => Interruption::Gap(failure.error.message),
        _ => failure.error.into(),
    }
}
