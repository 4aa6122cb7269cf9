//! A client's socket, whichever of TCP, TLS and Unix it is.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use socket2::{SockAddr, Socket, Type};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore};

/// A server that says nothing for this long has failed.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Where a server listens.
pub struct Endpoint {
    address: SockAddr,
    tls: Option<Arc<ClientConfig>>,
}

impl Endpoint {
    pub fn plain(address: SockAddr) -> Self {
        Endpoint { address, tls: None }
    }

    pub fn tls(address: SockAddr, certificate: &Path) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(certificate)?)?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Endpoint { address, tls: Some(Arc::new(config)) })
    }

    /// The stream blocks until told otherwise.
    pub fn connect(&self) -> Result<Stream> {
        let mut socket = Socket::new(self.address.domain(), Type::STREAM, None)?;
        if !self.address.is_unix() {
            socket.set_tcp_nodelay(true)?;
            // Closing with a reset leaves no port in TIME_WAIT, which 10,000 connections a turn would fill.
            socket.set_linger(Some(Duration::ZERO))?;
        }
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(&self.address)?;
        let Some(config) = &self.tls else { return Ok(Stream { socket, tls: None }) };
        let mut tls = ClientConnection::new(config.clone(), Ipv4Addr::LOCALHOST.into())?;
        tls.complete_io(&mut socket)?;
        Ok(Stream { socket, tls: Some(Box::new(tls)) })
    }
}

pub struct Stream {
    socket: Socket,
    tls: Option<Box<ClientConnection>>,
}

impl Stream {
    /// Returns the descriptor to poll.
    pub fn stop_blocking(&self) -> io::Result<RawFd> {
        self.socket.set_nonblocking(true)?;
        Ok(self.socket.as_raw_fd())
    }

    /// Whether a read that does not fill its buffer proves the socket empty, which saves a system call.
    pub fn short_read_drains(&self) -> bool {
        self.tls.is_none()
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).write(bytes),
            None => self.socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).flush(),
            None => Ok(()),
        }
    }
}
