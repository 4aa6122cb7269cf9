//! The end-to-end suite in `tests/e2e`, as one test that plain `cargo test` reports as ignored.

use std::process::Command;

#[test]
#[ignore = "needs MySQL, an S3 server and real clients: run scripts/test"]
fn end_to_end() {
    let binary = std::env::var_os("LARDER_BIN").unwrap_or(env!("CARGO_BIN_EXE_larder").into());
    let status = Command::new("scripts/test").arg("tests/e2e").env("LARDER_BIN", binary).status();
    assert!(status.unwrap().success());
}
