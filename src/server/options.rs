//! What a server is made from.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// `-t`
    pub threads: usize,
    /// `-B`
    pub protocols: Protocols,
    /// `-F` turns off `flush_all` and `purge`.
    pub flush_enabled: bool,
    /// `-X` turns off the commands that list keys.
    pub dump_enabled: bool,
    /// `-A`
    pub shutdown_enabled: bool,
    /// `-c`, for the cache port and the gateway each.
    pub max_connections: usize,
    /// `-o idle_timeout`
    pub idle_timeout: Option<Duration>,
    /// How long a worker polls for a client that keeps coming straight back. Zero turns that off.
    pub busy_poll: Duration,
    /// `-v`, as `stats settings` shows it.
    pub verbosity: u8,
    /// `-D` turns on `stats detail`, for the part of each key before this byte.
    pub prefix_delimiter: Option<u8>,
    /// `-o track_sizes` turns on `stats sizes`.
    pub track_sizes: bool,
}

impl Default for ServerOptions {
    fn default() -> Self {
        ServerOptions {
            threads: 4,
            protocols: Protocols::Auto,
            flush_enabled: true,
            dump_enabled: true,
            shutdown_enabled: false,
            max_connections: 1024,
            idle_timeout: None,
            busy_poll: Duration::from_micros(50),
            verbosity: 0,
            prefix_delimiter: None,
            track_sizes: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocols {
    /// A connection's first byte decides.
    Auto,
    Text,
    Binary,
}
