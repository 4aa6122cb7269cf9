//! Listening sockets. Binding needs no runtime, so it can come before forking or dropping root.

use std::fmt;
use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tracing::warn;

use super::socket::Kind;
use super::{Client, Clients};
use crate::throttle::Throttle;

/// When descriptors run out, the socket stays readable: trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix { path: PathBuf, mode: u32 },
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Endpoint::Tcp(address) => address.fmt(f),
            Endpoint::Unix { path, .. } => path.display().fmt(f),
        }
    }
}

pub struct Listener {
    socket: Socket,
    endpoint: Arc<Endpoint>,
    backlog: u32,
    tls: bool,
}

impl Listener {
    pub fn tcp(address: SocketAddr, backlog: u32) -> io::Result<Listener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these.
        socket.set_tcp_nodelay(true)?;
        socket.set_keepalive(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        Listener::listen(socket, Endpoint::Tcp(bound), backlog)
    }

    /// Replaces a socket that an earlier run left at `path`, but no other kind of file.
    pub fn unix(path: &Path, mode: u32, backlog: u32) -> io::Result<Listener> {
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        // Nobody can connect before `listen`, so there is no moment with a wider mode.
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        Listener::listen(socket, Endpoint::Unix { path: path.into(), mode }, backlog)
    }

    fn listen(socket: Socket, endpoint: Endpoint, backlog: u32) -> io::Result<Listener> {
        socket.listen(backlog.try_into().unwrap_or(i32::MAX))?;
        socket.set_nonblocking(true)?;
        Ok(Listener { socket, endpoint: Arc::new(endpoint), backlog, tls: false })
    }

    pub fn with_tls(self, tls: bool) -> Listener {
        Listener { tls, ..self }
    }

    pub fn uses_tls(&self) -> bool {
        self.tls
    }

    /// With the real port, if any was asked for.
    pub fn address(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn backlog(&self) -> u32 {
        self.backlog
    }

    /// Call this inside a runtime.
    pub fn into_acceptor(self, clients: Arc<Clients>) -> io::Result<Acceptor> {
        let socket = match *self.endpoint {
            Endpoint::Tcp(_) => Bound::Tcp(TcpListener::from_std(self.socket.into())?),
            Endpoint::Unix { .. } => Bound::Unix(UnixListener::from_std(self.socket.into())?),
        };
        Ok(Acceptor { socket, endpoint: self.endpoint, clients, complaints: Throttle::default() })
    }
}

enum Bound {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Bound {
    async fn accept(&self) -> io::Result<(Socket, Option<SocketAddr>)> {
        match self {
            Bound::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                Ok((stream.into_std()?.into(), Some(peer)))
            }
            Bound::Unix(listener) => Ok((listener.accept().await?.0.into_std()?.into(), None)),
        }
    }
}

pub struct Acceptor {
    socket: Bound,
    endpoint: Arc<Endpoint>,
    clients: Arc<Clients>,
    complaints: Throttle,
}

impl Acceptor {
    /// The next connection within the limit. One beyond it is sent `refusal`, and closed.
    pub async fn accept(&mut self, refusal: &[u8]) -> (Accepted, Client) {
        loop {
            match self.socket.accept().await {
                Ok((socket, peer)) => match self.clients.admit(&socket, peer, &self.endpoint) {
                    Some(client) => return (Accepted { socket, is_tcp: peer.is_some() }, client),
                    None => _ = socket.send(refusal),
                },
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if let Some(more) = self.complaints.admit() {
                        warn!(
                            "cannot accept on {}: {error}; raise `ulimit -n` or lower -c{more}",
                            self.endpoint
                        );
                    }
                    self.clients.note_pause(ACCEPT_PAUSE);
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

/// A connection that belongs to no runtime yet.
pub struct Accepted {
    socket: Socket,
    is_tcp: bool,
}

impl Accepted {
    /// Call this inside the runtime that is to serve it.
    pub fn register(self) -> io::Result<super::Socket> {
        Ok(super::Socket::new(if self.is_tcp {
            Kind::Tcp(TcpStream::from_std(self.socket.into())?)
        } else {
            Kind::Unix(UnixStream::from_std(self.socket.into())?)
        }))
    }
}
