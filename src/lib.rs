//! Larder: a drop-in memcached replacement that fills itself from S3 and MySQL.
//!
//! Each row imports only from the rows below it. `docs/architecture.md` follows a hit and a miss.
//!
//! | Modules | Job |
//! |---|---|
//! | [`cli`], [`config`] | Arguments, the TOML file, and wiring the rest together |
//! | [`server`], [`http`] | The memcached port; metrics and the gateway |
//! | [`feeds`] | Running the origins' change feeds, and dropping what they name |
//! | [`net`], [`security`] | Listeners and open connections; TLS and passwords |
//! | [`cache`] | Loads, preloads, prefetches and health: the store and the origins, joined |
//! | [`protocol`], [`store`], [`origin`] | Peers: bytes to commands; the items; S3, MySQL and files |
//! | [`command`], [`template`], [`groups`], [`memory`], [`clock`] | What they all speak of |
//! | [`document`], [`tls`], [`throttle`], [`fatal`] | Reading TOML and certificates; repeated log lines; panics |
//!
//! To add an origin, see [`origin`].

pub mod cache;
pub mod cli;
pub mod clock;
pub mod command;
pub mod config;
pub mod document;
pub mod fatal;
pub mod feeds;
pub mod groups;
pub mod http;
pub mod memory;
pub mod net;
pub mod origin;
pub mod protocol;
pub mod security;
pub mod server;
pub mod store;
pub mod template;
pub mod throttle;
pub mod tls;
