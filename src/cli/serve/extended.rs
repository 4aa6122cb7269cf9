//! memcached's `-o` options: those that work, those that only tune its internals, and those we lack.

use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::document::values::{self, not_empty, one_of};
use crate::security::{ClientCertificates, TlsOptions};

const INERT: &str = "\
    modern no_modern maxconns_fast no_maxconns_fast hashpower no_hashexpand hash_algorithm tail_repair_time \
    slab_reassign no_slab_reassign slab_automove no_slab_automove slab_automove_ratio slab_automove_window \
    slab_automove_freeratio slab_sizes slab_chunk_max no_chunked_items lru_crawler_sleep lru_crawler_tocrawl \
    lru_maintainer no_lru_maintainer hot_lru_pct warm_lru_pct hot_max_factor warm_max_factor temporary_ttl \
    watcher_logbuf_size worker_logbuf_size inline_ascii_resp no_inline_ascii_resp \
    resp_obj_mem_limit read_buf_mem_limit no_drop_privileges relaxed_privileges ssl_wbuf_size ssl_kernel_tls";

#[derive(Debug, Default)]
pub struct Extended {
    pub idle_timeout: Option<Duration>,
    pub no_sweep: bool,
    pub track_sizes: bool,
    /// Present once any option that configures TLS is.
    pub tls: Option<TlsOptions>,
    pub inert: Vec<String>,
}

impl Extended {
    pub fn parse(lists: &[String]) -> Result<Extended> {
        let mut extended = Extended::default();
        for option in lists.iter().flat_map(|list| list.split(',')).filter(|item| !item.trim().is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let name = name.trim();
            extended.set(name, value.trim()).map_err(|fix| anyhow!("-o {name}: {fix}"))?;
        }
        Ok(extended)
    }

    fn set(&mut self, name: &str, value: &str) -> values::Result<()> {
        let lacking = |feature: &str| Err(format!("Larder has no {feature}; remove the option"));
        match name {
            "idle_timeout" => self.idle_timeout = values::lifetime_or_off(value)?,
            "lru_crawler" => self.no_sweep = false,
            "no_lru_crawler" => self.no_sweep = true,
            "track_sizes" => self.track_sizes = true,
            _ if INERT.split(' ').any(|inert| inert == name) => self.inert.push(format!("-o {name}")),
            _ if name.starts_with("ssl_") => set_tls(self.tls.get_or_insert_default(), name, value)?,
            _ if name.starts_with("ext_") => return lacking("extstore (storage on disk)"),
            _ if name.starts_with("proxy_") => return lacking("built-in proxy"),
            // Both protect something, so they are not passed over.
            "drop_privileges" => return lacking("seccomp filter of its own (systemd and Docker apply one)"),
            "sock_cookie_id" => return lacking("socket marks for firewalls"),
            _ => return Err(UNKNOWN.into()),
        }
        Ok(())
    }
}

const UNKNOWN: &str = "unknown option; see larder --help";

fn set_tls(tls: &mut TlsOptions, name: &str, value: &str) -> values::Result<()> {
    use ClientCertificates::{Optional, Required, Unasked};
    match name {
        "ssl_chain_cert" => tls.chain = Some(not_empty(value)?.into()),
        "ssl_key" => tls.key = Some(not_empty(value)?.into()),
        "ssl_ca_cert" => tls.client_authorities = Some(not_empty(value)?.into()),
        "ssl_ciphers" => tls.ciphers = Some(not_empty(value)?),
        "ssl_session_cache" => tls.session_cache = true,
        "ssl_keyformat" => {
            tls.key_is_der = one_of(&[("PEM", false), ("DER", true), ("1", false), ("2", true)], value)?;
        }
        // 3 differs from 2 only on renegotiation, which rustls never does.
        "ssl_verify_mode" => {
            tls.client_certificates = [Unasked, Optional, Required, Required][values::number(0..=3)(value)?];
        }
        // 0 and 1 would allow TLS 1.0 and 1.1, which rustls does not speak.
        "ssl_min_version" => {
            let names = [("tlsv1.2", false), ("tlsv1.3", true)];
            let by_number = |_| values::number(0..=3)(value).map(|version| version == 3);
            tls.only_tls13 = one_of(&names, value).or_else(by_number)?;
        }
        _ => return Err(UNKNOWN.into()),
    }
    Ok(())
}
