//! The store and the origins, joined.

mod options;
mod report;

pub use options::*;
pub use report::*;
