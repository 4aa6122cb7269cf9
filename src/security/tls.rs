//! rustls configurations from PEM files: the server's (`-Z`), and the operator commands'.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};

use super::{ciphers, read};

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

/// Trusts `authorities`, or else the system's, and shows the certificate and key of `identity`.
pub fn client_config(authorities: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<ClientConfig> {
    let trusted = match authorities {
        Some(file) => roots(file)?,
        None => {
            let mut system = RootCertStore::empty();
            system.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            system
        }
    };
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(trusted);
    match identity {
        Some((chain, key)) => builder
            .with_client_auth_cert(certificates(chain)?, private_key(key, false)?)
            .with_context(|| unusable_pair(chain, key)),
        None => Ok(builder.with_no_client_auth()),
    }
}

fn unusable_pair(chain: &Path, key: &Path) -> String {
    format!("cannot use the certificate in {} with the key in {}", chain.display(), key.display())
}

/// The PEM parser's own errors quote lines, and a file may hold a key.
fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    let chain = parsed.map_err(|_| anyhow!("{} is not a well-formed PEM file", file.display()))?;
    ensure!(!chain.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(chain)
}

fn private_key(file: &Path, der: bool) -> Result<PrivateKeyDer<'static>> {
    let bytes = read(file)?;
    let (key, format) = if der {
        (PrivateKeyDer::try_from(bytes).ok(), "DER")
    } else {
        (PrivateKeyDer::from_pem_slice(&bytes).ok(), "PEM")
    };
    key.with_context(|| format!("{} holds no unencrypted {format} private key", file.display()))
}

fn roots(file: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(file)? {
        roots
            .add(certificate)
            .with_context(|| format!("cannot trust a certificate in {}", file.display()))?;
    }
    Ok(roots)
}
