//! Larder: a drop-in memcached replacement that fills itself from S3 and MySQL.

pub mod cache;
pub mod cli;
pub mod clock;
pub mod command;
pub mod config;
pub mod feeds;
pub mod http;
pub mod memory;
pub mod net;
pub mod origin;
pub mod protocol;
pub mod security;
pub mod server;
pub mod store;
pub mod template;
