//! The streams that clients arrive on.

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    /// Acknowledges what has been read, now that no reply will. A client with Nagle's algorithm
    /// on, such as pymemcache, would otherwise hold its next command back for 40 ms.
    fn acknowledge(&self) {}

    /// About how much memory the stream itself holds in the middle of a command or a reply.
    fn backlog(&self) -> usize {
        0
    }
}

impl Transport for TcpStream {
    #[cfg(target_os = "linux")]
    fn acknowledge(&self) {
        let _ = socket2::SockRef::from(self).set_tcp_quickack(true);
    }
}

impl Transport for UnixStream {}
