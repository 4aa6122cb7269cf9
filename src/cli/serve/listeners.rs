//! Turns the planned addresses into listening sockets.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;

use super::flags::Flags;
use super::plan::Plan;
use crate::config::address::{Address, Endpoint, ListenTls};
use crate::net::{self, Listener};

pub struct Listeners {
    pub cache: Vec<Listener>,
    pub http: Vec<Listener>,
    pub gateway: Vec<Listener>,
}

impl Listeners {
    /// Call it while still root, which low ports need.
    pub fn bind_tcp(plan: &Plan, flags: &Flags) -> Result<Listeners> {
        let mut binder = Binder::new(flags);
        let mut cache = Vec::new();
        for (addresses, tls) in plan.addresses.tcp() {
            let encrypted = plan.security.tls.is_some() && tls != Some(ListenTls::Off);
            cache.extend(binder.bind(&addresses)?.into_iter().map(|listener| listener.with_tls(encrypted)));
        }
        let web = |address: &Option<Address>| Binder::new(flags).bind(address.as_slice());
        Ok(Listeners { cache, http: web(&plan.settings.http)?, gateway: web(&plan.settings.gateway)? })
    }

    /// Call it after leaving root, so that the sockets belong to the user that `-a` speaks of.
    pub fn bind_unix(&mut self, plan: &Plan, flags: &Flags) -> Result<()> {
        for listen in plan.settings.listen.iter().flatten() {
            if let Endpoint::Unix(path) = &listen.endpoint {
                let bound = Listener::unix(path, flags.unix_mask, flags.listen_backlog);
                self.cache.push(bound.with_context(|| format!("cannot listen on {}", path.display()))?);
            }
        }
        Ok(())
    }
}

/// Binds the addresses of one service, each once.
struct Binder {
    default_port: u16,
    backlog: u32,
    /// The free port that the first address got, which the others share.
    ephemeral: u16,
    bound: Vec<SocketAddr>,
}

impl Binder {
    fn new(flags: &Flags) -> Binder {
        Binder { default_port: flags.port, backlog: flags.listen_backlog, ephemeral: 0, bound: Vec::new() }
    }

    /// An address that this machine lacks, such as `::1`, is skipped as long as another is served.
    fn bind(&mut self, addresses: &[Address]) -> Result<Vec<Listener>> {
        let (mut listeners, mut served, mut lacking) = (Vec::new(), false, None);
        for address in addresses {
            for mut at in
                address.resolve(self.default_port).with_context(|| format!("cannot resolve {address}"))?
            {
                if at.port() == 0 {
                    at.set_port(self.ephemeral);
                }
                match self.bind_once(at) {
                    Ok(listener) => {
                        listeners.extend(listener);
                        served = true;
                    }
                    Err(error) if is_lacking(&error) => lacking = Some(refusal(at, &error)),
                    Err(error) => return Err(refusal(at, &error)),
                }
            }
        }
        lacking.filter(|_| !served).map_or(Ok(listeners), Err)
    }

    fn bind_once(&mut self, mut at: SocketAddr) -> io::Result<Option<Listener>> {
        if self.bound.contains(&at) {
            return Ok(None);
        }
        let listener = Listener::tcp(at, self.backlog)?;
        if let (0, net::Endpoint::Tcp(real)) = (at.port(), listener.address()) {
            self.ephemeral = real.port();
            at.set_port(self.ephemeral);
        }
        self.bound.push(at);
        Ok(Some(listener))
    }
}

fn is_lacking(error: &io::Error) -> bool {
    error.kind() == ErrorKind::AddrNotAvailable || error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32)
}

fn refusal(at: SocketAddr, error: &io::Error) -> anyhow::Error {
    let fix = match error.kind() {
        ErrorKind::AddrInUse => "stop what is there, such as a memcached, or choose another port",
        ErrorKind::PermissionDenied => "choose a port from 1024 up",
        _ => "name an address of this machine",
    };
    anyhow!("cannot listen on {at}: {error}; {fix}")
}
