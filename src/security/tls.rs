//! The server's rustls configuration (`-Z`).

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, ServerConfig};

use super::ciphers;
use crate::tls::{certificates, private_key, roots, unusable_pair};

/// memcached's `ssl_*` options.
#[derive(Clone, Debug, Default)]
pub struct TlsOptions {
    pub chain: Option<PathBuf>,
    /// Without one, the key is in `chain`.
    pub key: Option<PathBuf>,
    pub key_is_der: bool,
    pub client_certificates: ClientCertificates,
    pub client_authorities: Option<PathBuf>,
    pub ciphers: Option<String>,
    pub only_tls13: bool,
    pub session_cache: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientCertificates {
    #[default]
    Unasked,
    /// A client may have none, but one that it shows must be good.
    Optional,
    Required,
}

impl TlsOptions {
    pub(super) fn server_config(&self) -> Result<ServerConfig> {
        let chain = self.chain.as_ref().context("-Z needs a certificate; add -o ssl_chain_cert=FILE")?;
        let key_file = self.key.as_ref().unwrap_or(chain);
        let mut provider = aws_lc_rs::default_provider();
        if let Some(list) = &self.ciphers {
            ciphers::restrict(&mut provider.cipher_suites, list)?;
        }
        let provider = Arc::new(provider);

        let clients = if self.client_certificates == ClientCertificates::Unasked {
            WebPkiClientVerifier::no_client_auth()
        } else {
            let file = self.client_authorities.as_ref();
            let file =
                file.context("checking client certificates needs their CA; add -o ssl_ca_cert=FILE")?;
            let verifier = WebPkiClientVerifier::builder_with_provider(roots(file)?.into(), provider.clone());
            match self.client_certificates {
                ClientCertificates::Optional => verifier.allow_unauthenticated().build()?,
                _ => verifier.build()?,
            }
        };

        let versions = if self.only_tls13 { &[&rustls::version::TLS13] } else { rustls::ALL_VERSIONS };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(clients)
            .with_single_cert(certificates(chain)?, private_key(key_file, self.key_is_der)?)
            .with_context(|| unusable_pair(chain, key_file))?;
        if !self.session_cache {
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(config)
    }
}
