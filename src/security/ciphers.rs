//! OpenSSL's cipher list syntax (`-o ssl_ciphers`), over the TLS 1.2 suites that rustls has.
//!
//! As in OpenSSL, the list does not touch TLS 1.3, and a word that names no suite selects none.

use anyhow::{Result, ensure};
use tokio_rustls::rustls::{CipherSuite, SupportedCipherSuite};

/// The words that every suite below answers to.
const COMMON: &str = "ALL DEFAULT HIGH TLSv1.2 ECDH ECDHE EECDH kECDHE kEECDH";

const SUITES: [(CipherSuite, &str); 6] = [
    (
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        "ECDHE-ECDSA-AES256-GCM-SHA384 ECDSA aECDSA AES AES256 AESGCM",
    ),
    (
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        "ECDHE-ECDSA-AES128-GCM-SHA256 ECDSA aECDSA AES AES128 AESGCM",
    ),
    (
        CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
        "ECDHE-ECDSA-CHACHA20-POLY1305 ECDSA aECDSA CHACHA20",
    ),
    (
        CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        "ECDHE-RSA-AES256-GCM-SHA384 aRSA AES AES256 AESGCM",
    ),
    (
        CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        "ECDHE-RSA-AES128-GCM-SHA256 aRSA AES AES128 AESGCM",
    ),
    (CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256, "ECDHE-RSA-CHACHA20-POLY1305 aRSA CHACHA20"),
];

/// Removes the TLS 1.2 suites that `list` does not allow.
pub(super) fn restrict(suites: &mut Vec<SupportedCipherSuite>, list: &str) -> Result<()> {
    let refused: Vec<_> =
        SUITES.iter().filter(|(_, names)| !allows(list, names)).map(|(suite, _)| *suite).collect();
    ensure!(
        refused.len() < SUITES.len(),
        "ssl_ciphers allows none of Larder's ciphers; allow ECDHE+AESGCM or ECDHE+CHACHA20"
    );
    suites.retain(|suite| !refused.contains(&suite.suite()));
    Ok(())
}

fn allows(list: &str, names: &str) -> bool {
    let selects = |term: &str| {
        term.split('+').all(|word| COMMON.split(' ').chain(names.split(' ')).any(|name| name == word))
    };
    let mut allowed = false;
    for term in list.split([':', ' ']) {
        match term.split_at_checked(1) {
            Some(("!", term)) if selects(term) => return false,
            Some(("-", term)) if selects(term) => allowed = false,
            _ => allowed |= selects(term),
        }
    }
    allowed
}

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::crypto::aws_lc_rs::DEFAULT_CIPHER_SUITES;

    use super::*;

    fn tls12_suites(list: &str) -> Result<usize> {
        let mut suites = DEFAULT_CIPHER_SUITES.to_vec();
        restrict(&mut suites, list)?;
        assert_eq!(suites.iter().filter(|suite| suite.tls13().is_some()).count(), 3);
        Ok(suites.len() - 3)
    }

    #[test]
    fn lists_select_as_in_openssl() {
        assert_eq!(tls12_suites("HIGH:!aNULL:!MD5").unwrap(), 6);
        assert_eq!(tls12_suites("ECDHE-RSA-AES128-GCM-SHA256:RC4").unwrap(), 1);
        assert_eq!(tls12_suites("!AES128:ECDHE+AESGCM").unwrap(), 2);
        assert_eq!(tls12_suites("ALL:-AES:AES256+aRSA").unwrap(), 3);
        assert!(tls12_suites("RC4:3DES").is_err());
    }
}
