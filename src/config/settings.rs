//! The settings that a flag, a `LARDER_*` variable and the top of the file can each give.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use itertools::Itertools;

use super::address::{Address, Endpoint, Listen};
use crate::document::Variables;
use crate::document::values::{self, Result};
use crate::document::{self, Table};
use crate::store::Policy;

const DEFAULT_MEMORY: usize = 64 << 20;
/// Twice the default item limit, as in memcached.
const LEAST_MEMORY: usize = 2 << 20;
const MOST_MEMORY: usize = 1 << 40;
const MOST_THREADS: usize = 256;
const LONGEST_BUSY_POLL: Duration = Duration::from_millis(1);
const POLICIES: [(&str, Policy); 4] =
    [("lru", Policy::Lru), ("lfu", Policy::Lfu), ("fifo", Policy::Fifo), ("ttl", Policy::Ttl)];

/// What one source says. `None` leaves the choice to the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub memory: Option<usize>,
    pub eviction: Option<Policy>,
    pub compress: Option<bool>,
    pub listen: Option<Vec<Listen>>,
    pub threads: Option<usize>,
    pub busy_poll: Option<Duration>,
    pub http: Option<Address>,
    pub gateway: Option<Address>,
    pub gateway_cors: Option<Vec<String>>,
}

impl Settings {
    pub(super) const KEYS: [&str; 9] = [
        "memory",
        "eviction",
        "compress",
        "listen",
        "threads",
        "busy_poll",
        "http",
        "gateway",
        "gateway_cors",
    ];

    /// Each setting of `self`, or else of `weaker`.
    pub fn or(self, weaker: Settings) -> Settings {
        Settings {
            memory: self.memory.or(weaker.memory),
            eviction: self.eviction.or(weaker.eviction),
            compress: self.compress.or(weaker.compress),
            listen: self.listen.or(weaker.listen),
            threads: self.threads.or(weaker.threads),
            busy_poll: self.busy_poll.or(weaker.busy_poll),
            http: self.http.or(weaker.http),
            gateway: self.gateway.or(weaker.gateway),
            gateway_cors: self.gateway_cors.or(weaker.gateway_cors),
        }
    }

    pub fn memory(&self) -> usize {
        self.memory.unwrap_or(DEFAULT_MEMORY)
    }

    /// `LARDER_MEMORY` and so on. There is no `LARDER_PORT`: Kubernetes sets that for a Service named larder.
    pub fn from_variables(variables: Variables) -> anyhow::Result<Settings> {
        let mut settings = Settings::default();
        for key in Settings::KEYS {
            let name = format!("LARDER_{}", key.to_uppercase());
            let text = variables(&name).unwrap_or_default();
            settings.set(key, text.trim()).map_err(|fix| anyhow!("{name}: {fix}"))?;
        }
        Ok(settings)
    }

    pub(super) fn from_table(top: &Table, folder: &Path) -> document::Result<Settings> {
        let mut settings = Settings::default();
        for (key, entry) in top.entries().filter(|(key, _)| Settings::KEYS.contains(key)) {
            let items = if matches!(key, "listen" | "gateway_cors") { entry.items() } else { vec![entry] };
            for item in items {
                item.parse(|text| settings.set(key, text))?;
            }
        }
        for listen in settings.listen.iter_mut().flatten() {
            if let Endpoint::Unix(path) = &mut listen.endpoint {
                *path = folder.join(&path);
            }
        }
        Ok(settings)
    }

    /// Empty text sets nothing, which is what Compose passes for an unset `${NAME:-}`. Lists grow.
    fn set(&mut self, key: &str, text: &str) -> Result<()> {
        match key {
            _ if text.is_empty() => {}
            "memory" => self.memory = Some(memory_in(1, text)?),
            "eviction" => self.eviction = Some(policy(text)?),
            "compress" => self.compress = Some(values::switch(text)?),
            "listen" => self.listen.get_or_insert_default().extend(Listen::list(text)?),
            "threads" => self.threads = Some(threads(text)?),
            "busy_poll" => self.busy_poll = Some(busy_poll(text)?),
            "http" => self.http = Some(Address::with_port(text)?),
            "gateway" => self.gateway = Some(Address::with_port(text)?),
            _ => {
                let origins: Vec<_> = text.split(',').map(web_origin).try_collect()?;
                self.gateway_cors.get_or_insert_default().extend(origins);
            }
        }
        Ok(())
    }
}

pub fn memory_in(bare_unit: u64, text: &str) -> Result<usize> {
    let bytes = values::size_in(bare_unit, text.trim())?;
    let fits = (LEAST_MEMORY..=MOST_MEMORY).contains(&bytes);
    fits.then_some(bytes).ok_or("write a size from 2MiB to 1TiB, with its unit, such as \"512MiB\"".into())
}

pub fn policy(text: &str) -> Result<Policy> {
    values::one_of(&POLICIES, text)
}

pub fn threads(text: &str) -> Result<usize> {
    values::number(1..=MOST_THREADS)(text)
}

pub fn busy_poll(text: &str) -> Result<Duration> {
    let window = humantime::parse_duration(text.trim()).ok().filter(|&window| window <= LONGEST_BUSY_POLL);
    window.ok_or("write a time of at most 1ms, such as \"50us\", or 0 to turn polling off".into())
}

/// `*`, or an origin in the spelling that browsers send.
pub fn web_origin(text: &str) -> Result<String> {
    let spelled = |url: url::Url| {
        // Not `Url::origin`, which has none for the schemes of phone apps, such as capacitor://localhost.
        let host = url.host_str().filter(|host| !host.contains('*') && matches!(url.path(), "" | "/"))?;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        Some(format!("{}://{host}{port}", url.scheme()))
    };
    let origin = if text.trim() == "*" { Some("*".into()) } else { text.parse().ok().and_then(spelled) };
    origin.ok_or("write an origin with no path, such as \"https://movies.example\", or \"*\" for all".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_polling_window_has_a_unit_unless_it_is_zero() {
        assert_eq!(busy_poll("0").unwrap(), Duration::ZERO);
        assert_eq!(busy_poll("80us").unwrap(), Duration::from_micros(80));
        assert!(busy_poll("50").is_err() && busy_poll("50ms").is_err());
    }

    #[test]
    fn origins_are_spelled_as_browsers_send_them() {
        assert_eq!(web_origin(" HTTPS://Movies.example:443/").unwrap(), "https://movies.example");
        for origin in ["*", "http://localhost:8000", "capacitor://localhost"] {
            assert_eq!(web_origin(origin).unwrap(), origin);
        }
        for origin in ["movies.example", "localhost:8000", "https://movies.example/app", "https://*.example"]
        {
            assert!(web_origin(origin).is_err(), "{origin}");
        }
    }
}
