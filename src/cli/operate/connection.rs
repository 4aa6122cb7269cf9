//! A logged-in connection to one server, over which text commands are sent and their lines read.
//!
//! A server that speaks only the binary protocol (`-S`) carries the same lines inside packets.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use itertools::Itertools;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};

use super::servers::{Login, Place, Target};
use crate::protocol::binary::{HEADER, REQUEST, RESPONSE, TEXT_COMMAND};

/// Bounds a line or packet of a reply, should something other than Larder be listening.
const LONGEST_REPLY: usize = 16 << 20;
const NOT_LARDER: &str = "its reply is not one of Larder's";
const GET: u8 = 0x00;
const NOOP: u8 = 0x0a;
const SASL_AUTH: u8 = 0x21;
const AUTH_ERROR: u16 = 0x20;
const UNKNOWN_COMMAND: u16 = 0x81;

/// The server is there, but wants something that the command line did not offer.
#[derive(Debug, thiserror::Error)]
pub enum Locked {
    #[error("it needs a login; pass --user, with LARDER_PASSWORD or --password-file")]
    Login,
    #[error(
        "it closed the connection unanswered; if it uses TLS, pass --tls, and --tls-cert if it checks clients"
    )]
    Closed,
}

/// The server answered, but not as was wanted. The connection can still be used.
#[derive(Debug, thiserror::Error)]
enum Refused {
    #[error("it does not know this command; is it Larder?")]
    Unknown,
    #[error("it answered: {0}")]
    With(String),
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    timeout: Duration,
    /// On the binary protocol: text that has been unpacked and not yet read.
    unpacked: Option<VecDeque<u8>>,
}

/// `STAT` lines, in the order sent.
pub type Fields = Vec<(String, String)>;

impl Connection {
    pub async fn open(target: &Target) -> Result<Connection> {
        within(target.timeout, async {
            // Ask before logging in: to a server without -Y, a login is a `set` that stores the password.
            let mut text = Connection::dial(target).await?;
            match text.ask(b"mn").await.as_deref() {
                Ok(b"MN") => {}
                Ok(b"CLIENT_ERROR unauthenticated") => text.log_in(target.login.as_ref()).await?,
                Ok(other) if other.is_ascii() && !other.contains(&0) => return Err(refusal(other)),
                _ => return Connection::dial(target).await?.go_binary(target.login.as_ref()).await,
            }
            Ok(text)
        })
        .await
    }

    async fn dial(target: &Target) -> Result<Connection> {
        let mut stream: Box<dyn Stream> = match &target.place {
            Place::Unix(path) => Box::new(UnixStream::connect(path).await.context("cannot connect")?),
            Place::Tcp(addresses) => {
                let stream = TcpStream::connect(&addresses[..]).await.context("cannot connect")?;
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
            Place::Unknown(cause) => bail!("cannot resolve the name: {cause}"),
        };
        if let Some((connector, name)) = &target.tls {
            stream = Box::new(connector.connect(name.clone(), stream).await.context("TLS handshake")?);
        }
        Ok(Connection { stream: BufReader::new(stream), timeout: target.timeout, unpacked: None })
    }

    async fn log_in(&mut self, login: Option<&Login>) -> Result<()> {
        let Login { user, password } = login.ok_or(Locked::Login)?;
        let command = format!("set login 0 0 {}\r\n{user} {password}", user.len() + 1 + password.len());
        ensure!(self.ask(command.as_bytes()).await? == b"STORED", "it refused the user or password");
        Ok(())
    }

    async fn go_binary(mut self, login: Option<&Login>) -> Result<Connection> {
        self.unpacked = Some(VecDeque::new());
        let request = match login {
            Some(Login { user, password }) => {
                packet(SASL_AUTH, b"PLAIN", format!("\0{user}\0{password}").as_bytes())
            }
            None => packet(NOOP, b"", b""),
        };
        let exchange = async {
            self.write(&request).await?;
            self.read_packet().await
        };
        match exchange.await.map_err(|_| Locked::Closed)? {
            (AUTH_ERROR, _) if login.is_none() => Err(Locked::Login.into()),
            // The second is a server with `-B binary` and no `-S`.
            (0 | UNKNOWN_COMMAND, _) => Ok(self),
            _ => bail!("it refused the user or password"),
        }
    }

    /// Sends command lines together, without waiting for replies.
    pub async fn send(&mut self, commands: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        let frame = |command: &[u8]| match self.unpacked {
            Some(_) => packet(TEXT_COMMAND, b"", command),
            None => [command, b"\r\n"].concat(),
        };
        let bytes = commands.into_iter().map(|command| frame(command.as_ref())).concat();
        self.write(&bytes).await
    }

    /// Sends one command, and reads the first line of its reply.
    pub async fn ask(&mut self, command: &[u8]) -> Result<Vec<u8>> {
        self.send([command]).await?;
        self.line().await
    }

    /// Sends a command whose reply is `STAT` lines.
    pub async fn fields(&mut self, command: &[u8]) -> Result<Fields> {
        self.send([command]).await?;
        self.read_fields().await
    }

    /// The same for a command that `-X` may forbid, or an older server may not know. Either gives no fields.
    pub async fn optional_fields(&mut self, command: &[u8]) -> Result<Fields> {
        self.fields(command)
            .await
            .or_else(|error| if error.is::<Refused>() { Ok(Vec::new()) } else { Err(error) })
    }

    pub async fn read_fields(&mut self) -> Result<Fields> {
        let mut fields = Vec::new();
        while let Some(line) = self.item("STAT ").await? {
            let (name, value) = line.split_once(' ').unwrap_or((&line, ""));
            fields.push((name.into(), value.into()));
        }
        Ok(fields)
    }

    /// Reads keys, which loads them, and tells which were found. Their values are not kept.
    pub async fn read_keys(&mut self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let (keys, mut hits) = (keys.iter().map(AsRef::as_ref), Vec::new());
        if self.unpacked.is_none() {
            self.send(keys.clone().map(|key| format!("mg {} b", BASE64_STANDARD.encode(key)))).await?;
            for _ in keys {
                hits.push(self.line().await?.starts_with(b"HD"));
            }
            return Ok(hits);
        }
        self.write(&keys.clone().map(|key| packet(GET, key, b"")).concat()).await?;
        while hits.len() < keys.len() {
            let skip = async |stream: &mut BufReader<_>| {
                let Header { opcode, status, length } = Header::read(stream).await?;
                tokio::io::copy_buf(&mut stream.take(length as u64), &mut tokio::io::sink())
                    .await
                    .map_err(lost)?;
                // Any other is the empty packet that ends the last text command.
                Ok((opcode == GET).then_some(status == 0))
            };
            hits.extend(within(self.timeout, skip(&mut self.stream)).await?);
        }
        Ok(hits)
    }

    /// What follows `tag` on the next line of a listing, or `None` at its `END`.
    pub async fn item(&mut self, tag: &str) -> Result<Option<String>> {
        let line = self.line().await?;
        match line.strip_prefix(tag.as_bytes()) {
            // Whatever is listening, it sends no escape sequence to the operator's terminal.
            Some(rest) => Ok(Some(String::from_utf8_lossy(rest).replace(char::is_control, " "))),
            None if line == b"END" => Ok(None),
            None => Err(refusal(&line)),
        }
    }

    pub async fn line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        let timeout = self.timeout;
        let read = async {
            while !line.ends_with(b"\n") {
                ensure!(line.len() < LONGEST_REPLY, NOT_LARDER);
                self.read_toward_newline(&mut line).await?;
            }
            Ok(())
        };
        within(timeout, read).await?;
        line.truncate(line.trim_ascii_end().len());
        Ok(line)
    }

    async fn read_toward_newline(&mut self, line: &mut Vec<u8>) -> Result<()> {
        match &mut self.unpacked {
            None => {
                let read = (&mut self.stream).take(LONGEST_REPLY as u64).read_until(b'\n', line).await;
                ensure!(read.map_err(lost)? > 0, "it closed the connection");
            }
            Some(text) if !text.is_empty() => drop(std::io::BufRead::read_until(text, b'\n', line)?),
            // The empty packet that ends a reply adds nothing: the text has its own ending.
            Some(_) => match self.read_packet().await? {
                (0, body) => self.unpacked = Some(body.into()),
                (UNKNOWN_COMMAND, _) => return Err(refusal(b"ERROR")),
                (_, body) => return Err(refusal(&body)),
            },
        }
        Ok(())
    }

    /// A reply's status and body.
    async fn read_packet(&mut self) -> Result<(u16, Vec<u8>)> {
        let Header { status, length, .. } = Header::read(&mut self.stream).await?;
        ensure!(length <= LONGEST_REPLY, NOT_LARDER);
        let mut body = vec![0; length];
        self.stream.read_exact(&mut body).await.map_err(lost)?;
        Ok((status, body))
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        within(self.timeout, async {
            self.stream.write_all(bytes).await.map_err(lost)?;
            self.stream.flush().await.map_err(lost)
        })
        .await
    }
}

struct Header {
    opcode: u8,
    status: u16,
    length: usize,
}

impl Header {
    async fn read(stream: &mut BufReader<Box<dyn Stream>>) -> Result<Header> {
        let mut header = [0; HEADER];
        stream.read_exact(&mut header).await.map_err(lost)?;
        let [magic, opcode, _, _, _, _, s0, s1, l0, l1, l2, l3, ..] = header;
        ensure!(magic == RESPONSE, NOT_LARDER);
        Ok(Header {
            opcode,
            status: u16::from_be_bytes([s0, s1]),
            length: u32::from_be_bytes([l0, l1, l2, l3]) as usize,
        })
    }
}

fn packet(opcode: u8, key: &[u8], value: &[u8]) -> Vec<u8> {
    let mut header = [0; HEADER];
    header[..2].copy_from_slice(&[REQUEST, opcode]);
    header[2..4].copy_from_slice(&(key.len() as u16).to_be_bytes());
    header[8..12].copy_from_slice(&((key.len() + value.len()) as u32).to_be_bytes());
    [&header, key, value].concat()
}

/// An unwanted reply, as an error.
pub fn refusal(line: &[u8]) -> anyhow::Error {
    match line {
        b"ERROR" => Refused::Unknown.into(),
        _ => Refused::With(String::from_utf8_lossy(line).replace(char::is_control, " ")).into(),
    }
}

/// Keeps a socket's `io::Error` apart from standard output's, which ends the whole command.
fn lost(error: std::io::Error) -> anyhow::Error {
    anyhow!("the connection was lost: {error}")
}

async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| anyhow!("it was silent for {}", humantime::format_duration(timeout));
    tokio::time::timeout(timeout, work).await.map_err(late)?
}
