//! The server's command line: Larder's few flags, and all of memcached's.
//!
//! Charts pass `"-m 128"` as one argument, so every value is trimmed.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use itertools::Itertools;

use crate::config::address::{self, Address};
use crate::config::settings;
use crate::document::values;
use crate::server::Protocols;
use crate::store::Policy;

const LARDER: &str = "Larder's options";
const NETWORK: &str = "memcached's options: network";
const STORAGE: &str = "memcached's options: storage";
const SECURITY: &str = "memcached's options: security";
const PROCESS: &str = "memcached's options: process";

const EXTENDED: &str = "\
Comma-separated: idle_timeout=SECONDS, no_lru_crawler, track_sizes, and for -Z: ssl_chain_cert=FILE, ssl_key=FILE, \
ssl_keyformat=PEM|DER, ssl_ca_cert=FILE, ssl_verify_mode=0..3, ssl_min_version=0..3, ssl_ciphers=LIST, \
ssl_session_cache. Options that tune memcached's internals are accepted and do nothing";

#[derive(Args, Debug)]
pub struct Flags {
    /// TOML file of routes and backends [env: LARDER_CONFIG]
    #[arg(long, value_name = "FILE", value_parser = path, help_heading = LARDER)]
    pub config: Option<PathBuf>,
    /// What goes when memory is full: lru (default), lfu, fifo or ttl
    #[arg(long, value_name = "POLICY", value_parser = settings::policy, help_heading = LARDER)]
    #[arg(overrides_with = "disable_evictions")]
    pub eviction: Option<Policy>,
    /// Compress values in memory; --compress=false overrides the file
    #[arg(long, value_name = "BOOL", value_parser = values::switch, help_heading = LARDER)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub compress: Option<bool>,
    /// How long to poll for a client that keeps coming straight back; 0 never does [default: 50us]
    #[arg(long, value_name = "TIME", value_parser = settings::busy_poll, help_heading = LARDER)]
    pub busy_poll: Option<Duration>,
    /// Serve metrics, health checks and the status page here
    #[arg(long, value_name = "HOST:PORT", value_parser = Address::with_port, help_heading = LARDER)]
    pub http: Option<Address>,
    /// Serve published routes to browsers here
    #[arg(long, value_name = "HOST:PORT", value_parser = Address::with_port, help_heading = LARDER)]
    pub gateway: Option<Address>,
    /// Web origins whose scripts may read the gateway, or *
    #[arg(long, value_name = "ORIGIN", value_parser = settings::web_origin, help_heading = LARDER)]
    #[arg(value_delimiter = ',')]
    pub gateway_cors: Option<Vec<String>>,
    /// Write the cache's addresses to this file [env: LARDER_ADDRESS_FILE]
    #[arg(long, value_name = "FILE", value_parser = path, help_heading = LARDER)]
    pub address_file: Option<PathBuf>,

    /// TCP port; 0 or -1 takes a free one
    #[arg(short, long, default_value = "11211", value_parser = port, help_heading = NETWORK)]
    #[arg(allow_negative_numbers = true)]
    pub port: u16,
    /// HOST or HOST:PORT, comma-separated or repeated [default: 127.0.0.1 and ::1]
    #[arg(short, long, value_name = "ADDRESS", help_heading = NETWORK)]
    pub listen: Vec<String>,
    /// Listen on a Unix socket, and not on TCP
    #[arg(short = 's', long, value_name = "FILE", value_parser = path, help_heading = NETWORK)]
    pub unix_socket: Option<PathBuf>,
    /// The socket's permissions, in octal
    #[arg(short = 'a', long, value_name = "MODE", default_value = "700", value_parser = mode)]
    #[arg(help_heading = NETWORK)]
    pub unix_mask: u32,
    /// Connections at once [default: 1024]
    #[arg(short, long, value_name = "N", value_parser = values::number(1..=1usize << 24))]
    #[arg(help_heading = NETWORK)]
    pub conn_limit: Option<usize>,
    /// Connections waiting to be accepted
    #[arg(short = 'b', long, value_name = "N", default_value = "1024", help_heading = NETWORK)]
    #[arg(value_parser = values::number(0..=u32::MAX))]
    pub listen_backlog: u32,
    /// auto (default), ascii or binary
    #[arg(short = 'B', long, value_name = "NAME", value_parser = address::protocols, help_heading = NETWORK)]
    pub protocol: Option<Protocols>,

    /// Memory in MiB, or with a unit such as 2g [default: 64]
    #[arg(short, long, alias = "memory", value_name = "SIZE", value_parser = memory, help_heading = STORAGE)]
    pub memory_limit: Option<usize>,
    /// The largest item that a client may store, from 1k to half of -m
    #[arg(short = 'I', long, value_name = "SIZE", default_value = "1m", value_parser = item_size)]
    #[arg(help_heading = STORAGE)]
    pub max_item_size: usize,
    /// Refuse writes when full: --eviction ttl
    #[arg(short = 'M', long, help_heading = STORAGE)]
    pub disable_evictions: bool,
    /// Keep no CAS tokens
    #[arg(short = 'C', long, help_heading = STORAGE)]
    pub disable_cas: bool,

    /// Serve TLS; name the certificate with -o ssl_chain_cert
    #[arg(short = 'Z', long, help_heading = SECURITY)]
    pub enable_ssl: bool,
    /// Require a login on the text protocol, from a file of user:password lines
    #[arg(short = 'Y', long, value_name = "FILE", value_parser = path, help_heading = SECURITY)]
    pub auth_file: Option<PathBuf>,
    /// Require SASL PLAIN on the binary protocol, from the file in MEMCACHED_SASL_PWDB
    #[arg(short = 'S', long, conflicts_with = "auth_file", help_heading = SECURITY)]
    pub enable_sasl: bool,
    /// Refuse flush_all and purge
    #[arg(short = 'F', long, help_heading = SECURITY)]
    pub disable_flush_all: bool,
    /// Refuse the commands that list keys
    #[arg(short = 'X', long, help_heading = SECURITY)]
    pub disable_dumping: bool,
    /// Allow the shutdown command
    #[arg(short = 'A', long, help_heading = SECURITY)]
    pub enable_shutdown: bool,

    /// Worker threads [default: 4]
    #[arg(short, long, value_name = "N", value_parser = settings::threads, help_heading = PROCESS)]
    pub threads: Option<usize>,
    /// When started as root, become this user
    #[arg(short, long, value_name = "NAME", help_heading = PROCESS)]
    pub user: Option<String>,
    /// Run in the background
    #[arg(short, long, help_heading = PROCESS)]
    pub daemon: bool,
    /// Write the process id to this file
    #[arg(short = 'P', long, value_name = "FILE", value_parser = path, help_heading = PROCESS)]
    pub pidfile: Option<PathBuf>,
    /// Raise the limit on core files
    #[arg(short = 'r', long, help_heading = PROCESS)]
    pub enable_coredumps: bool,
    /// Log more; -vv logs more still
    #[arg(short, long, action = ArgAction::Count, help_heading = PROCESS)]
    pub verbose: u8,
    /// Count commands by the part of the key before this character, for stats detail
    #[arg(short = 'D', value_name = "CHAR", value_parser = delimiter, help_heading = PROCESS)]
    #[arg(allow_hyphen_values = true)]
    pub prefix_delimiter: Option<u8>,
    #[arg(short = 'o', long, value_name = "OPTIONS", help = EXTENDED, help_heading = PROCESS)]
    pub extended: Vec<String>,
    /// Print the licence
    #[arg(short = 'i', long, help_heading = PROCESS)]
    pub license: bool,

    // Features that Larder lacks.
    #[arg(short = 'U', long, hide = true, allow_negative_numbers = true)]
    pub udp_port: Option<String>,
    #[arg(short = 'e', long, hide = true)]
    pub memory_file: Option<String>,

    // Tuning of memcached's internals.
    #[arg(short = 'f', long, hide = true)]
    slab_growth_factor: Option<String>,
    #[arg(short = 'n', long, hide = true)]
    slab_min_size: Option<String>,
    #[arg(short = 'R', long, hide = true)]
    max_reqs_per_event: Option<String>,
    #[arg(short = 'N', long, alias = "napi_ids", hide = true)]
    napi_ids: Option<String>,
    #[arg(short = 'L', long, hide = true)]
    enable_largepages: bool,
    #[arg(short = 'k', long, hide = true)]
    lock_memory: bool,
    /// There is no `watch` command to turn off.
    #[arg(short = 'W', long, hide = true)]
    disable_watch: bool,

    #[arg(hide = true)]
    pub stray: Vec<String>,
}

impl Flags {
    /// Those that were given and have no effect.
    pub fn inert(&self) -> impl Iterator<Item = &'static str> {
        let given = [
            ("-f", self.slab_growth_factor.is_some()),
            ("-n", self.slab_min_size.is_some()),
            ("-R", self.max_reqs_per_event.is_some()),
            ("-N", self.napi_ids.is_some()),
            ("-L", self.enable_largepages),
            ("-k", self.lock_memory),
            ("-W", self.disable_watch),
            ("-l beside -s", self.unix_socket.is_some() && !self.listen.is_empty()),
            ("words that follow no flag", self.stray.iter().any(|word| word != "memcached")),
        ];
        given.into_iter().filter_map(|(name, given)| given.then_some(name))
    }
}

fn path(text: &str) -> Result<PathBuf, Infallible> {
    Ok(text.trim().into())
}

fn port(text: &str) -> values::Result<u16> {
    values::number(-1..=i32::from(u16::MAX))(text).map(|port| port.max(0) as u16)
}

fn mode(text: &str) -> values::Result<u32> {
    let mode = u32::from_str_radix(text.trim(), 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or("write permissions in octal, such as 660".into())
}

fn delimiter(text: &str) -> values::Result<u8> {
    text.trim().bytes().exactly_one().or(Err("write one ASCII character, such as :".into()))
}

fn memory(text: &str) -> values::Result<usize> {
    settings::memory_in(1 << 20, text)
}

fn item_size(text: &str) -> values::Result<usize> {
    let bytes = values::size(text.trim())?;
    (1 << 10..=1 << 30).contains(&bytes).then_some(bytes).ok_or("write a size from 1k to 1024m".into())
}
