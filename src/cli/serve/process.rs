//! The process around the server: its limits, user and files. All of it comes before any thread.

use std::ffi::CString;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{self, User};
use tracing::warn;

/// Makes room for `wanted` descriptors, as far as this user may.
pub fn raise_descriptor_limit(wanted: u64, connections: usize) -> Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if soft < wanted && setrlimit(Resource::RLIMIT_NOFILE, wanted, hard.max(wanted)).is_err() {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("cannot raise the limit on open files")?;
        warn!(
            "-c {connections} needs {wanted} open files, but the limit is {hard}; raise ulimit -n or lower -c"
        );
    }
    Ok(())
}

pub fn allow_core_files() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_CORE)?;
    setrlimit(Resource::RLIMIT_CORE, hard, hard).context("-r: cannot raise the limit on core files")
}

/// `-u`. As in memcached, it means nothing to a process that is not root's.
pub fn leave_root(name: Option<&str>) -> Result<()> {
    if !unistd::getuid().is_root() && !unistd::geteuid().is_root() {
        return Ok(());
    }
    let Some(name) = name.map(str::trim) else {
        warn!("running as root; pass -u USER to run as someone else");
        return Ok(());
    };
    let user = User::from_name(name)?.with_context(|| format!("-u: there is no user named {name:?}"))?;
    if user.uid.is_root() {
        return Ok(());
    }
    unistd::initgroups(&CString::new(name)?, user.gid)
        .and_then(|()| unistd::setgid(user.gid))
        .and_then(|()| unistd::setuid(user.uid))
        .with_context(|| format!("-u: cannot become {name}"))
}

/// `-d`. The working directory stays, so that relative paths still hold at a reload.
pub fn detach(keep_log: bool) -> Result<()> {
    unistd::daemon(true, keep_log).context("-d: cannot run in the background")
}

/// A file that describes the running server, and goes when it stops.
pub struct RunFile(PathBuf);

impl RunFile {
    /// As in memcached, the cache serves even where this cannot be written.
    pub fn write(path: &Path, contents: impl Display) -> Option<RunFile> {
        let written = fs::write(path, format!("{contents}\n"));
        written.inspect_err(|error| warn!("cannot write {}: {error}", path.display())).ok()?;
        Some(RunFile(path.into()))
    }
}

impl Drop for RunFile {
    fn drop(&mut self) {
        // Whoever removed it first did no harm.
        let _ = fs::remove_file(&self.0);
    }
}
