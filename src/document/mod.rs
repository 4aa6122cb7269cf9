//! Reading a TOML document: tables that know their lines, variables, and values as people spell them.
//!
//! It lies below `origin`, so that each origin reads its own settings.

mod table;
pub mod values;
mod variables;

pub use table::{Entry, Problem, Result, Table, nearest, parse, suggest};
pub use variables::Variables;
