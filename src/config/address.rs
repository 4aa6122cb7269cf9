//! Addresses as people write them, and memcached's `-l` syntax around them.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use itertools::Itertools;

use crate::document::values::{Result, one_of};
use crate::server::Protocols;

/// `host`, `host:port`, `::1` or `[::1]:port`. A port alone, `9150` or `:9150`, is on loopback.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Address> {
        let fix = || "write an address such as \"127.0.0.1:11211\" or \"[::1]:11211\"".to_string();
        let text = text.trim();
        let is_ipv6 = |host: &str| host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        let (host, port) = match text.rsplit_once(':') {
            _ if is_ipv6(text) || text.ends_with(']') => (text, None),
            Some((host, port)) => (host, Some(port)),
            None if text.bytes().all(|byte| byte.is_ascii_digit()) => ("", Some(text)),
            None => (text, None),
        };
        let host = match host.trim_start_matches('[').trim_end_matches(']') {
            "" => "127.0.0.1",
            "*" => "0.0.0.0",
            host if is_ipv6(host) || host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c)) => host,
            _ => return Err(fix()),
        };
        Ok(Address { host: host.into(), port: port.map(str::parse).transpose().map_err(|_| fix())? })
    }
}

impl Address {
    /// For listeners that have no usual port.
    pub fn with_port(text: &str) -> Result<Address> {
        let address = text.parse().ok().filter(|address: &Address| address.port.is_some());
        address.ok_or("write a host and a port, such as \"127.0.0.1:9150\"".into())
    }

    pub fn resolve(&self, default_port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok((&*self.host, self.port.unwrap_or(default_port)).to_socket_addrs()?.unique().collect())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => self.host.fmt(f),
        }
    }
}

/// Where a server is reached. Text with a `/` in it is a Unix socket's path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Tcp(Address),
    Unix(PathBuf),
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Endpoint> {
        if text.contains('/') && !text.contains("://") {
            Ok(Endpoint::Unix(text.trim().into()))
        } else {
            text.parse().map(Endpoint::Tcp)
        }
    }
}

/// One item of `-l`: `[notls:|btls:|mtls:][proto[NAME]:][tag[NAME]:]ENDPOINT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    pub endpoint: Endpoint,
    pub tls: Option<ListenTls>,
    pub protocols: Option<Protocols>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenTls {
    Off,
    /// TLS that asks for no client certificate.
    Basic,
    /// TLS that requires one.
    Mutual,
}

impl From<Endpoint> for Listen {
    fn from(endpoint: Endpoint) -> Listen {
        Listen { endpoint, tls: None, protocols: None }
    }
}

impl Listen {
    /// Reads a comma-separated list.
    pub fn list(text: &str) -> Result<Vec<Listen>> {
        let items = text.split([',', ';']).map(str::trim).filter(|item| !item.is_empty());
        let list: Vec<_> = items.map(Listen::parse).try_collect()?;
        if list.is_empty() { Err("name an address, such as \"127.0.0.1\"".into()) } else { Ok(list) }
    }

    fn parse(mut text: &str) -> Result<Listen> {
        let (mut tls, mut chosen) = (None, None);
        while let Some((prefix, rest)) = text.split_once(':') {
            // memcached takes `name_value_` for `name[value]`, which shells would expand.
            let argument =
                |name| prefix.strip_prefix(name)?.strip_prefix(['[', '_'])?.strip_suffix([']', '_']);
            match (prefix, argument("proto")) {
                ("notls", _) => tls = Some(ListenTls::Off),
                ("btls", _) => tls = Some(ListenTls::Basic),
                ("mtls", _) => tls = Some(ListenTls::Mutual),
                (_, Some(name)) => chosen = Some(protocols(name)?),
                // Only memcached's proxy reads tags.
                _ if argument("tag").is_some() => {}
                _ => break,
            }
            text = rest;
        }
        Ok(Listen { endpoint: text.parse()?, tls, protocols: chosen })
    }
}

pub fn protocols(name: &str) -> Result<Protocols> {
    use Protocols::{Auto, Binary, Text};
    one_of(&[("auto", Auto), ("ascii", Text), ("binary", Binary), ("negotiating", Auto)], name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_in_every_usual_form() {
        for (text, host, port) in [
            ("10.0.0.1", "10.0.0.1", None),
            (" cache-1.internal:11212", "cache-1.internal", Some(11212)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("[fe80::1%eth0]:7", "fe80::1%eth0", Some(7)),
            (":9150", "127.0.0.1", Some(9150)),
            ("9150", "127.0.0.1", Some(9150)),
        ] {
            assert_eq!(text.parse(), Ok(Address { host: host.into(), port }), "{text}");
        }
        for text in ["", "host:", "host:70000", "http://host:80", "user:secret@host:80", "a b"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn listeners_take_memcacheds_prefixes() {
        let list = Listen::list("notls:[::1]:1, mtls:proto[ascii]:tag_tools_:localhost:2,/run/s,").unwrap();
        assert_eq!((list[0].tls, &list[0].endpoint), (Some(ListenTls::Off), &"[::1]:1".parse().unwrap()));
        assert_eq!((list[1].tls, list[1].protocols), (Some(ListenTls::Mutual), Some(Protocols::Text)));
        assert_eq!(list[1].endpoint, "localhost:2".parse().unwrap());
        assert_eq!(list[2..], [Endpoint::Unix("/run/s".into()).into()]);
        assert!(Listen::list("proto[proxy]:localhost").is_err());
    }
}
