//! Which servers a command talks to, and with what credentials.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::cli::variable;
use crate::config::address::{Address, Endpoint};
use crate::document::values;
use crate::tls::{self, Verify};

const DEFAULT_PORT: u16 = 11211;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Servers {
    /// HOST[:PORT] or a socket's path; may repeat, and a name stands for all its addresses
    #[arg(short, long, value_name = "ADDRESS", env = "LARDER_SERVER", default_value = "localhost")]
    #[arg(value_delimiter = ',')]
    server: Vec<Endpoint>,
    /// Log in (-Y or -S) with the password in LARDER_PASSWORD or --password-file
    #[arg(long, value_name = "NAME", env = "LARDER_USER")]
    user: Option<String>,
    /// A file that holds the password alone
    #[arg(long, value_name = "FILE", env = "LARDER_PASSWORD_FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// Use TLS; any --tls-* option implies it
    #[arg(long)]
    tls: bool,
    /// Trust this authority, not the system's
    #[arg(long, value_name = "FILE", env = "LARDER_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Show this client certificate
    #[arg(long, value_name = "FILE", env = "LARDER_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// Its key, if that is in another file
    #[arg(long, value_name = "FILE", env = "LARDER_TLS_KEY", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The name on the server's certificate, if not the one in --server
    #[arg(long, value_name = "NAME", env = "LARDER_TLS_NAME")]
    tls_name: Option<String>,
    /// Give up on a server that is silent this long
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = values::delay)]
    timeout: Duration,
}

/// One server.
pub struct Target {
    pub label: String,
    pub place: Place,
    pub tls: Option<(TlsConnector, ServerName<'static>)>,
    pub login: Option<Login>,
    pub timeout: Duration,
}

pub enum Place {
    /// The first of these that accepts.
    Tcp(Vec<SocketAddr>),
    Unix(PathBuf),
    /// The name did not resolve, which fails this server and no other.
    Unknown(String),
}

#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl Servers {
    pub fn targets(&self) -> Result<Vec<Target>> {
        let (login, connector) = (self.login()?, self.connector()?);
        let mut targets = Vec::new();
        for endpoint in &self.server {
            let (places, host) = match endpoint {
                Endpoint::Unix(path) => {
                    (vec![(path.display().to_string(), Place::Unix(path.clone()))], "localhost")
                }
                Endpoint::Tcp(address) => (places(address), &*address.host),
            };
            let name = || ServerName::try_from(self.tls_name.as_deref().unwrap_or(host).to_owned());
            let tls = connector.clone().map(|connector| name().map(|name| (connector, name))).transpose()?;
            targets.extend(places.into_iter().map(|(label, place)| Target {
                label,
                place,
                tls: tls.clone(),
                login: login.clone(),
                timeout: self.timeout,
            }));
        }
        Ok(targets.into_iter().unique_by(|target| target.label.clone()).collect())
    }

    /// There is no flag for the password itself, because every user of a machine can read a command line.
    fn login(&self) -> Result<Option<Login>> {
        let Some(user) = self.user.clone() else { return Ok(None) };
        let password = match &self.password_file {
            Some(file) => {
                fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?
            }
            None => variable("LARDER_PASSWORD").unwrap_or_default(),
        };
        let password = password.trim_end_matches(['\r', '\n']).to_owned();
        ensure!(
            !password.is_empty(),
            "--user needs a password; set LARDER_PASSWORD, or pass --password-file"
        );
        Ok(Some(Login { user, password }))
    }

    fn connector(&self) -> Result<Option<TlsConnector>> {
        if !self.tls && self.tls_ca.is_none() && self.tls_cert.is_none() && self.tls_name.is_none() {
            return Ok(None);
        }
        let identity =
            self.tls_cert.as_deref().map(|chain| (chain, self.tls_key.as_deref().unwrap_or(chain)));
        let roots = self.tls_ca.as_deref().map_or_else(|| Ok(tls::system_roots()), tls::roots)?;
        Ok(Some(Arc::new(tls::client_config(Verify::ChainAndName(roots), identity)?).into()))
    }
}

fn places(address: &Address) -> Vec<(String, Place)> {
    let named = Address { port: address.port.or(Some(DEFAULT_PORT)), ..address.clone() }.to_string();
    match address.resolve(DEFAULT_PORT) {
        Ok(found) => spread(named, found),
        Err(error) => vec![(named, Place::Unknown(error.to_string()))],
    }
}

/// Each address of a name is a server, except that the two loopbacks of `localhost` are one.
fn spread(named: String, found: Vec<SocketAddr>) -> Vec<(String, Place)> {
    let one_host =
        found.iter().all(|at| at.ip().is_loopback()) && found.iter().map(|at| at.is_ipv4()).all_unique();
    if found.len() == 1 || one_host {
        return vec![(named, Place::Tcp(found))];
    }
    found.into_iter().map(|at| (at.to_string(), Place::Tcp(vec![at]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(found: &[&str]) -> Vec<String> {
        let found = found.iter().map(|at| at.parse().unwrap()).collect();
        spread("name:1".into(), found).into_iter().map(|(label, _)| label).collect()
    }

    #[test]
    fn a_name_stands_for_each_of_its_servers_once() {
        assert_eq!(labels(&["192.0.2.1:1"]), ["name:1"]);
        assert_eq!(labels(&["192.0.2.1:1", "192.0.2.2:1"]), ["192.0.2.1:1", "192.0.2.2:1"]);
        assert_eq!(labels(&["127.0.0.2:1", "127.0.0.3:1"]), ["127.0.0.2:1", "127.0.0.3:1"]);
        assert_eq!(labels(&["[::1]:1", "127.0.0.1:1"]), ["name:1"]);
    }
}
