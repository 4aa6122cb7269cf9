//! Sockets, their patience and the registry of connections, shared by the cache port and HTTP.

mod clients;
mod listener;
mod records;
mod socket;
mod splice;
mod stream;
mod tls;
mod watchdog;

pub use clients::{Client, ClientReport, Clients, Traffic};
pub use listener::{Accepted, Acceptor, Endpoint, Listener};
pub use socket::Socket;
pub use stream::Stream;
pub use tls::accept_tls;
pub use watchdog::{Awaited, Verdict, Watchdog};
