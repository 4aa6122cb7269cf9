//! Where `-S` finds its passwords: the variables that memcached and Cyrus SASL read.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Passwords;

#[derive(Clone, Debug, Default)]
pub struct SaslOptions {
    /// `MEMCACHED_SASL_PWDB`
    pub password_file: Option<PathBuf>,
    /// `SASL_CONF_PATH`: `memcached.conf`, or its folder.
    pub settings: Option<PathBuf>,
}

impl SaslOptions {
    pub fn from_env() -> SaslOptions {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        SaslOptions { password_file: path("MEMCACHED_SASL_PWDB"), settings: path("SASL_CONF_PATH") }
    }

    pub(super) fn load(&self) -> Result<Passwords> {
        if let Some(path) = &self.settings {
            require_plain(&if path.is_dir() { path.join("memcached.conf") } else { path.clone() })?;
        }
        let file = self.password_file.as_ref().context(
            "-S needs MEMCACHED_SASL_PWDB to name a file of user:password lines; a sasldb cannot be read",
        )?;
        // Cyrus SASL adds the host's name to a user that has no realm, so files are written that way.
        let host = nix::sys::utsname::uname()?;
        Ok(Passwords::read(file)?.with_default_realm(host.nodename().as_bytes()))
    }
}

/// An operator who ruled PLAIN out must not get it silently.
fn require_plain(settings: &Path) -> Result<()> {
    let text = crate::tls::read(settings).context("SASL_CONF_PATH")?;
    for line in String::from_utf8_lossy(&text).to_lowercase().lines() {
        if let Some((name, mechanisms)) = line.split_once(':')
            && name.trim() == "mech_list"
        {
            ensure!(
                mechanisms.split_whitespace().any(|mechanism| mechanism == "plain"),
                "{}: mech_list leaves out PLAIN, the only mechanism that Larder has; add it, and use -Z to \
                 protect the password",
                settings.display()
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_mechanism_list_must_allow_plain() {
        let folder = tempfile::tempdir().unwrap();
        let (file, settings) = (folder.path().join("users"), folder.path().join("memcached.conf"));
        fs::write(&file, "zulip@localhost:secret\n").unwrap();
        for path in [settings.as_path(), folder.path()] {
            let options = SaslOptions { password_file: Some(file.clone()), settings: Some(path.into()) };
            fs::write(&settings, "mech_list: cram-md5 PLAIN\n").unwrap();
            assert!(options.load().unwrap().verify(b"zulip@localhost", b"secret"));
            fs::write(&settings, "mech_list: cram-md5\n").unwrap();
            assert!(options.load().unwrap_err().to_string().contains("leaves out PLAIN"));
        }
    }

    #[test]
    fn there_is_no_sasl_without_a_password_file() {
        assert!(SaslOptions::default().load().unwrap_err().to_string().contains("MEMCACHED_SASL_PWDB"));
    }
}
