//! Certificates from PEM files, and the rustls configuration of every connection that Larder opens itself.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// What a client asks of the server's certificate.
pub enum Verify {
    Nothing,
    /// It comes from one of these authorities, whatever name it bears.
    Chain(RootCertStore),
    ChainAndName(RootCertStore),
}

/// `identity` is the client's own certificate and key.
pub fn client_config(verify: Verify, identity: Option<(&Path, &Path)>) -> Result<ClientConfig> {
    let provider = aws_lc_rs::default_provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let any_name = |roots| Arc::new(AnyName { roots, algorithms });
    let builder = match verify {
        Verify::Nothing => builder.dangerous().with_custom_certificate_verifier(any_name(None)),
        Verify::Chain(roots) => builder.dangerous().with_custom_certificate_verifier(any_name(Some(roots))),
        Verify::ChainAndName(roots) => builder.with_root_certificates(roots),
    };
    match identity {
        Some((chain, key)) => builder
            .with_client_auth_cert(certificates(chain)?, private_key(key, false)?)
            .with_context(|| unusable_pair(chain, key)),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// Accepts a certificate for any name and, without `roots`, from any authority.
#[derive(Debug)]
struct AnyName {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

pub fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

/// A file of certificates, keys or passwords.
pub fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

pub fn unusable_pair(chain: &Path, key: &Path) -> String {
    format!("cannot use the certificate in {} with the key in {}", chain.display(), key.display())
}

/// The PEM parser's own errors quote lines, and a file may hold a key.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    let chain = parsed.map_err(|_| anyhow!("{} is not a well-formed PEM file", file.display()))?;
    ensure!(!chain.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(chain)
}

pub fn private_key(file: &Path, der: bool) -> Result<PrivateKeyDer<'static>> {
    let bytes = read(file)?;
    let (key, format) = if der {
        (PrivateKeyDer::try_from(bytes).ok(), "DER")
    } else {
        (PrivateKeyDer::from_pem_slice(&bytes).ok(), "PEM")
    };
    key.with_context(|| format!("{} holds no unencrypted {format} private key", file.display()))
}

pub fn roots(file: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(file)? {
        roots
            .add(certificate)
            .with_context(|| format!("cannot trust a certificate in {}", file.display()))?;
    }
    Ok(roots)
}
