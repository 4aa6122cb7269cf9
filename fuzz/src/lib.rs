//! Larder's lower layers, compiled from its own source files under its own name.
//!
//! Depending on the whole crate would instrument the AWS SDK and the MySQL drivers too, which no
//! target reaches. That makes the build many times longer and every run slower.

#[path = "../../src/clock.rs"]
pub mod clock;
#[path = "../../src/command.rs"]
pub mod command;
#[path = "../../src/groups.rs"]
pub mod groups;
#[path = "../../src/memory/mod.rs"]
pub mod memory;
#[path = "../../src/protocol/mod.rs"]
pub mod protocol;
#[path = "../../src/store/mod.rs"]
pub mod store;
#[path = "../../src/template.rs"]
pub mod template;
