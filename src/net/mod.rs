//! Sockets and the registry of connections, shared by the cache port and the HTTP listeners.

mod clients;
mod listener;
mod tls;
mod transport;

pub use clients::{Client, ClientReport, Clients, Traffic, Waiting};
pub use listener::{Accepted, Acceptor, Endpoint, Listener};
pub use tls::accept_tls;
pub use transport::Transport;
