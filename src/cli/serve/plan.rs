//! Flags, variables and the file, merged and checked against each other: all that a server starts from.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use itertools::Itertools;

use super::extended::Extended;
use super::flags::Flags;
use crate::command::Cas;
use crate::config::address::{Address, Endpoint, Listen, ListenTls};
use crate::config::{Config, Settings};
use crate::document::Variables;
use crate::document::values::show_size;
use crate::security::{AuthOptions, ClientCertificates, SaslOptions, SecurityOptions, TlsOptions};
use crate::server::{Protocols, ServerOptions};
use crate::store::{Policy, StoreOptions};

/// Set by the container image, whose loopback nobody else can reach.
const IN_CONTAINER: &str = "LARDER_CONTAINER";

pub struct Plan {
    pub file: Option<PathBuf>,
    pub config: Config,
    /// What the flags and variables say, which no reload changes.
    overrides: Settings,
    pub settings: Settings,
    pub addresses: Addresses,
    pub address_file: Option<PathBuf>,
    pub store: StoreOptions,
    pub server: ServerOptions,
    pub security: SecurityOptions,
    /// Options that were given and have no effect.
    pub inert: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Addresses {
    Named(Vec<Listen>),
    Loopback,
    /// The container image's default. It never goes with routes.
    Everywhere,
}

impl Plan {
    pub fn new(flags: &Flags, variables: Variables) -> Result<Plan> {
        let udp_is_off = flags.udp_port.as_ref().is_none_or(|port| port.trim() == "0");
        ensure!(udp_is_off, "-U: Larder has no UDP; remove the flag, or pass -U 0");
        ensure!(flags.memory_file.is_none(), "-e: Larder has no restartable memory file; remove the flag");
        let extended = Extended::parse(&flags.extended)?;

        let named = |name| variables(name).filter(|value| !value.is_empty());
        let file = flags.config.clone().or(named("LARDER_CONFIG").map(PathBuf::from));
        let overrides = settings_of(flags)?.or(Settings::from_variables(variables)?);
        let config = file.as_ref().map(|file| Config::read(file, &overrides, variables));
        let config = config.transpose()?.unwrap_or_default();
        let settings = overrides.clone().or(config.settings.clone());

        let listen = settings.listen.as_deref().unwrap_or_default();
        let defaults = ServerOptions::default();
        let server = ServerOptions {
            threads: settings.threads.unwrap_or(defaults.threads),
            protocols: protocols(flags, listen)?,
            flush_enabled: !flags.disable_flush_all,
            dump_enabled: !flags.disable_dumping,
            shutdown_enabled: flags.enable_shutdown,
            max_connections: flags.conn_limit.unwrap_or(defaults.max_connections),
            idle_timeout: extended.idle_timeout,
            busy_poll: settings.busy_poll.unwrap_or(defaults.busy_poll),
            verbosity: flags.verbose,
            prefix_delimiter: flags.prefix_delimiter,
            track_sizes: extended.track_sizes,
        };
        let store = StoreOptions {
            memory: settings.memory(),
            threads: server.threads,
            policy: settings.eviction.unwrap_or(Policy::Lru),
            compress: settings.compress.unwrap_or(false),
            max_item: flags.max_item_size,
            cas_enabled: !flags.disable_cas,
            cas_seed: Cas::from_clock(),
            sweep: !extended.no_sweep,
            ..StoreOptions::default()
        };
        ensure!(
            store.max_item <= store.memory / 2,
            "-I ({}) is more than half of the memory ({}); lower -I or raise -m",
            show_size(store.max_item),
            show_size(store.memory)
        );
        let auth = match &flags.auth_file {
            Some(file) => AuthOptions::Text(file.clone()),
            None if flags.enable_sasl => AuthOptions::Sasl(SaslOptions::from_env()),
            None => AuthOptions::Open,
        };
        let plan = Plan {
            security: SecurityOptions { tls: tls(flags.enable_ssl, extended.tls, listen)?, auth },
            addresses: match &settings.listen {
                Some(listen) => Addresses::Named(listen.clone()),
                None if named(IN_CONTAINER).is_some() => Addresses::Everywhere,
                None => Addresses::Loopback,
            },
            address_file: flags.address_file.clone().or(named("LARDER_ADDRESS_FILE").map(PathBuf::from)),
            inert: flags.inert().map(String::from).chain(extended.inert).unique().collect(),
            file,
            config,
            overrides,
            settings,
            store,
            server,
        };
        plan.admit(&plan.config)?;
        Ok(plan)
    }

    /// Reads the file again, for the server that this plan started.
    pub fn reread(&self, variables: Variables) -> Result<Config> {
        let Some(file) = &self.file else { return Ok(Config::default()) };
        let running = Settings { memory: Some(self.store.memory), ..self.settings.clone() };
        let config = Config::read(file, &running, variables)?;
        self.admit(&config)?;
        Ok(config)
    }

    /// Whether a restart would change settings that a reload cannot.
    pub fn is_outdated_by(&self, config: &Config) -> bool {
        let gateway_cors = self.settings.gateway_cors.clone();
        Settings { gateway_cors, ..self.settings_with(config) } != self.settings
    }

    /// The settings that a start with `config` would have.
    pub fn settings_with(&self, config: &Config) -> Settings {
        self.overrides.clone().or(config.settings.clone())
    }

    fn admit(&self, config: &Config) -> Result<()> {
        ensure!(
            self.addresses != Addresses::Everywhere || config.routes.is_empty(),
            "routes show the origin's data to whoever can connect, so a container must be told where to \
             listen: pass -l 127.0.0.1 for a sidecar, or -l 0.0.0.0 on a private network (or set `listen`)"
        );
        Ok(())
    }
}

impl Addresses {
    /// The TCP addresses, in groups of which at least one must exist on this machine.
    pub fn tcp(&self) -> Vec<(Vec<Address>, Option<ListenTls>)> {
        let hosts = |hosts: [&str; 2]| hosts.map(|host| Address { host: host.into(), port: None }).into();
        let named = |listen: &Listen| match &listen.endpoint {
            Endpoint::Tcp(address) => Some((vec![address.clone()], listen.tls)),
            Endpoint::Unix(_) => None,
        };
        match self {
            Addresses::Named(list) => list.iter().filter_map(named).collect(),
            Addresses::Loopback => vec![(hosts(["127.0.0.1", "::1"]), None)],
            Addresses::Everywhere => vec![(hosts(["0.0.0.0", "::"]), None)],
        }
    }
}

fn settings_of(flags: &Flags) -> Result<Settings> {
    let listen = match &flags.unix_socket {
        Some(path) => Some(vec![Endpoint::Unix(path.clone()).into()]),
        None if flags.listen.is_empty() => None,
        None => Some(Listen::list(&flags.listen.join(",")).map_err(|fix| anyhow!("-l: {fix}"))?),
    };
    Ok(Settings {
        memory: flags.memory_limit,
        eviction: if flags.disable_evictions { Some(Policy::Ttl) } else { flags.eviction },
        compress: flags.compress,
        listen,
        threads: flags.threads,
        busy_poll: flags.busy_poll,
        http: flags.http.clone(),
        gateway: flags.gateway.clone(),
        gateway_cors: flags.gateway_cors.clone(),
    })
}

/// Each way of logging in belongs to one protocol, so it turns the other off.
fn protocols(flags: &Flags, listen: &[Listen]) -> Result<Protocols> {
    let asked: Vec<_> = listen.iter().map(|listen| listen.protocols.or(flags.protocol)).dedup().collect();
    let asked = match asked[..] {
        [] => flags.protocol,
        [same] => same,
        _ => bail!("-l: every listener speaks the same protocols; remove proto[...], and use -B"),
    };
    match (asked, flags.enable_sasl, flags.auth_file.is_some()) {
        (None | Some(Protocols::Binary), true, _) => Ok(Protocols::Binary),
        (_, true, _) => bail!("-S protects only the binary protocol; remove -B, or pass -B binary"),
        (None | Some(Protocols::Text), _, true) => Ok(Protocols::Text),
        (_, _, true) => bail!("-Y protects only the text protocol; remove -B, or pass -B ascii"),
        _ => Ok(asked.unwrap_or(Protocols::Auto)),
    }
}

/// Whatever asks for TLS either gets it or stops the start.
fn tls(enabled: bool, options: Option<TlsOptions>, listen: &[Listen]) -> Result<Option<TlsOptions>> {
    let mode = |listen: &Listen| match listen.tls {
        Some(ListenTls::Basic) => Some(ClientCertificates::Unasked),
        Some(ListenTls::Mutual) => Some(ClientCertificates::Required),
        _ => None,
    };
    let is_unix = |listen: &Listen| matches!(listen.endpoint, Endpoint::Unix(_));
    if !enabled {
        let asked = options.is_some() || listen.iter().any(|listen| mode(listen).is_some());
        ensure!(!asked, "TLS options are given but TLS is off; add -Z");
        return Ok(None);
    }
    ensure!(
        listen.is_empty() || !listen.iter().all(is_unix),
        "-Z does not apply to a Unix socket; remove it, and limit access with -a"
    );
    let mut options = options.unwrap_or_default();
    let encrypted = listen.iter().filter(|listen| listen.tls != Some(ListenTls::Off) && !is_unix(listen));
    let modes = encrypted.map(|listen| mode(listen).unwrap_or(options.client_certificates));
    match modes.dedup().collect::<Vec<_>>()[..] {
        [] => {}
        [same] => options.client_certificates = same,
        _ => bail!("-l: every TLS listener treats client certificates alike; use mtls: on all or on none"),
    }
    Ok(Some(options))
}

#[cfg(test)]
mod tests;
