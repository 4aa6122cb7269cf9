//! The memcached port.

mod options;

pub use options::*;
