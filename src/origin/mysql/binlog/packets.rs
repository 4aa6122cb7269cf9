//! MySQL's packets on a socket, in bounded memory and time.
//!
//! The drivers that read binlogs hold each event whole, and every table map for ever. So the feed has
//! its own connection, which only frames packets. `mysql_common` writes and parses what is in them.

use std::io;
use std::time::Duration;

use mysql_common::io::ParseBuf;
use mysql_common::proto::MySerialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::origin::Error;
use crate::origin::mysql::address::Address;
use crate::origin::mysql::fault::Failure;

/// A link on which nothing arrives for this long is dead. The server sends a heartbeat each second.
pub const SILENCE: Duration = Duration::from_secs(4);
const READ_BUFFER: usize = 64 << 10;
/// A part of this length is followed by another.
const FULL_PART: usize = 0xff_ffff;
/// The limit for packets that are not events.
const LONGEST_REPLY: usize = 64 << 10;
const COM_QUERY: u8 = 3;
pub const OK: u8 = 0;
pub const EOF: u8 = 0xfe;
const ERROR: u8 = 0xff;

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub struct Packets {
    pub address: Address,
    socket: BufReader<Box<dyn Socket>>,
    sequence: u8,
}

impl Packets {
    pub async fn connect(address: &Address) -> Result<Packets, Failure> {
        let connect = async {
            io::Result::Ok(match &address.socket {
                Some(path) => Box::new(UnixStream::connect(path).await?) as Box<dyn Socket>,
                None => {
                    let stream = TcpStream::connect((&*address.host, address.port)).await?;
                    stream.set_nodelay(true)?;
                    Box::new(stream)
                }
            })
        };
        let socket = connect.await.map_err(|error| Failure::io(&error, address))?;
        Ok(Packets {
            address: address.clone(),
            socket: BufReader::with_capacity(READ_BUFFER, socket),
            sequence: 0,
        })
    }

    pub async fn start_tls(self, config: ClientConfig) -> Result<Packets, Failure> {
        let address = &self.address;
        let name =
            ServerName::try_from(address.host.clone()).map_err(|error| Failure::tls(error, address))?;
        let secured =
            TlsConnector::from(std::sync::Arc::new(config)).connect(name, self.socket.into_inner()).await;
        let socket: Box<dyn Socket> = Box::new(secured.map_err(|error| Failure::io(&error, address))?);
        Ok(Packets { socket: BufReader::with_capacity(READ_BUFFER, socket), ..self })
    }

    /// The next packet, unless it is an error. Of one that is over `limit`, the rest is read and thrown away.
    pub async fn read_up_to(&mut self, limit: usize) -> Result<Vec<u8>, Failure> {
        let mut packet = Vec::new();
        loop {
            let mut header = Vec::with_capacity(4);
            self.take(4, &mut header, 4).await?;
            let len = u32::from_le_bytes([header[0], header[1], header[2], 0]) as usize;
            self.sequence = header[3].wrapping_add(1);
            packet.reserve_exact(len.min(limit - packet.len()));
            self.take(len, &mut packet, limit).await?;
            if len < FULL_PART {
                break;
            }
        }
        match packet[..] {
            [] => Err(self.garbled()),
            [ERROR, low, high, ref rest @ ..] => {
                // An error that comes instead of the greeting has no SQL state.
                let (state, message) =
                    rest.strip_prefix(b"#").and_then(|rest| rest.split_at_checked(5)).unwrap_or((b"", rest));
                let text = String::from_utf8_lossy;
                Err(Failure::refusal(u16::from_le_bytes([low, high]), &text(state), &text(message)))
            }
            _ => Ok(packet),
        }
    }

    pub async fn read(&mut self) -> Result<Vec<u8>, Failure> {
        self.read_up_to(LONGEST_REPLY).await
    }

    /// Reads `len` bytes, and appends them to `out` as long as that stays within `limit`.
    async fn take(&mut self, mut len: usize, out: &mut Vec<u8>, limit: usize) -> Result<(), Failure> {
        while len > 0 {
            if self.socket.buffer().is_empty() {
                let silence = |_| {
                    Error::outage(format!("the server sent nothing, not even a heartbeat, for {SILENCE:?}"))
                };
                let filled = timeout(SILENCE, self.socket.fill_buf()).await.map_err(silence)?;
                if filled.map_err(|error| Failure::io(&error, &self.address))?.is_empty() {
                    return Err(Failure::io(&io::ErrorKind::UnexpectedEof.into(), &self.address));
                }
            }
            let buffered = self.socket.buffer();
            let taken = len.min(buffered.len());
            out.extend_from_slice(&buffered[..taken.min(limit - out.len())]);
            self.socket.consume(taken);
            len -= taken;
        }
        Ok(())
    }

    /// Sends the next packet of the exchange that is under way.
    pub async fn write(&mut self, payload: &[u8]) -> Result<(), Failure> {
        let [low, middle, high, _] = (payload.len() as u32).to_le_bytes();
        let packet = [&[low, middle, high, self.sequence], payload].concat();
        self.sequence = self.sequence.wrapping_add(1);
        let send = async {
            self.socket.write_all(&packet).await?;
            self.socket.flush().await
        };
        send.await.map_err(|error| Failure::io(&error, &self.address))
    }

    /// Starts a new exchange.
    pub async fn command(&mut self, payload: &[u8]) -> Result<(), Failure> {
        self.sequence = 0;
        self.write(payload).await
    }

    /// Runs a statement whose result, if it has one, is small and has no NULL.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>, Failure> {
        self.command(&[&[COM_QUERY], sql.as_bytes()].concat()).await?;
        let mut rows = Vec::new();
        if self.read().await?[0] == OK {
            return Ok(rows);
        }
        // The columns' definitions come first.
        while self.read().await?[0] != EOF {}
        loop {
            let packet = self.read().await?;
            if packet[0] == EOF {
                return Ok(rows);
            }
            let mut cells = ParseBuf(&packet);
            let cells = std::iter::from_fn(|| cells.checked_eat_lenenc_str());
            rows.push(cells.map(|cell| String::from_utf8_lossy(cell).into_owned()).collect());
        }
    }

    pub fn garbled(&self) -> Failure {
        Failure::garbled(&self.address)
    }
}

pub fn serialize(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}
