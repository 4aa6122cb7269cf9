//! What a driver's error means for the cache, in words that are safe to log.

use std::io;

use sqlx::mysql::MySqlDatabaseError;
use tokio_rustls::rustls::{self, AlertDescription};

use super::address::Address;
use crate::origin::{Error, Fault};

const TLS_FIX: &str = "check ssl-mode and ssl-ca in the backend's url";
const CIPHER_FIX: &str = "Larder speaks TLS 1.3, and TLS 1.2 with ECDHE but not DHE; add an ECDHE cipher such as \
                          ECDHE-RSA-AES128-GCM-SHA256 to the server's ssl_cipher, or use ssl-mode=disabled";
pub const LOGIN_FIX: &str = "Larder logs in with caching_sha2_password, mysql_native_password or sha256_password; \
                             give its user one of those with ALTER USER";

/// A failed statement.
#[derive(Clone, Debug)]
pub struct Failure {
    pub error: Error,
    /// The server's error number, if it gave one.
    pub number: Option<u16>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure { error, number: None }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        failure.error
    }
}

impl Failure {
    pub fn new(error: &sqlx::Error, address: &Address) -> Failure {
        match error {
            sqlx::Error::Database(error) => {
                let error = error.downcast_ref::<MySqlDatabaseError>();
                Failure::refusal(error.number(), error.code().unwrap_or_default(), error.message())
            }
            sqlx::Error::Tls(error) | sqlx::Error::Configuration(error) => Failure::tls(error, address),
            sqlx::Error::Io(error) => Failure::io(error, address),
            // The driver's own words may quote the packet, and so a value.
            _ => Failure::garbled(address),
        }
    }

    /// The same for an attempt to connect, which fails for every key alike.
    pub fn to_connect(error: &sqlx::Error, address: &Address) -> Failure {
        let failure = match error {
            // No value has been sent yet, and the driver's words name the login method that it lacks.
            sqlx::Error::Protocol(cause) => {
                Error::mistake(format!("cannot log in to MySQL at {address}: {cause}; {LOGIN_FIX}")).into()
            }
            _ => Failure::new(error, address),
        };
        failure.of_every_key(Fault::Outage)
    }

    /// An error that is not known is taken for one key's. This says what it is where it cannot be that.
    pub fn of_every_key(mut self, fault: Fault) -> Failure {
        if self.error.fault == Fault::Key {
            self.error.fault = fault;
        }
        self
    }

    pub fn refusal(number: u16, state: &str, message: &str) -> Failure {
        Failure { error: refusal(number, state, message), number: Some(number) }
    }

    pub fn io(error: &io::Error, address: &Address) -> Failure {
        let failed =
            |fix| Error::mistake(format!("TLS with MySQL at {address} failed: {error}; {fix}")).into();
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(
                rustls::Error::PeerIncompatible(_)
                | rustls::Error::AlertReceived(
                    AlertDescription::HandshakeFailure
                    | AlertDescription::InsufficientSecurity
                    | AlertDescription::ProtocolVersion,
                ),
            ) => failed(CIPHER_FIX),
            Some(_) => failed(TLS_FIX),
            None => Error::outage(format!("cannot reach MySQL at {address}: {error}")).into(),
        }
    }

    pub fn tls(cause: impl std::fmt::Display, address: &Address) -> Failure {
        Error::mistake(format!("TLS with MySQL at {address} failed: {cause}; {TLS_FIX}")).into()
    }

    pub fn garbled(address: &Address) -> Failure {
        Error::outage(format!("the server at {address} sent a reply that is not valid MySQL")).into()
    }

    pub fn silence(waited: std::time::Duration, address: &Address) -> Failure {
        let waited = humantime::format_duration(waited);
        Error::outage(format!("MySQL at {address} did not answer within {waited}")).into()
    }

    /// Whether the server could not convert text to a column's character set or collation.
    pub fn is_about_charsets(&self) -> bool {
        self.is_about_collations() || matches!(self.number, Some(1300 | 1366 | 3854 | 3988))
    }

    pub fn is_about_collations(&self) -> bool {
        matches!(self.number, Some(1267 | 1270 | 1271))
    }

    /// Whether the server took text for a date or time, which it was not.
    pub fn is_about_dates(&self) -> bool {
        matches!(self.number, Some(1292 | 1525))
    }

    /// Whether the server, or this user, has no connection to spare.
    pub fn is_server_full(&self) -> bool {
        matches!(self.number, Some(1040 | 1203 | 1226))
    }

    /// Whether a new connection might do better: this one was closed, killed or timed out while idle.
    pub fn blames_connection(&self) -> bool {
        match self.number {
            Some(number) => matches!(number, 1053 | 1927 | 4031),
            None => self.error.fault == Fault::Outage,
        }
    }
}

/// An error that the server sent. Only listed numbers are outages, so no key can open the breaker.
fn refusal(number: u16, state: &str, message: &str) -> Error {
    let said = format!("MySQL error {number}: {message}");
    let mistake = |fix: &str| Error::mistake(format!("{said}; {fix}"));
    match number {
        1045 | 1130 | 1698 | 1820 | 1862 | 3118 | 4151 => mistake(
            "check the user and the password in the backend's url, and that the user may use TLS or must",
        ),
        1044 | 1142 | 1143 => mistake("GRANT SELECT on the table to the backend's user"),
        1046 | 1049 => mistake("end the backend's url with the name of a database that exists"),
        1146 | 1356 => mistake("correct the table's name in the route"),
        1054 => {
            mistake("correct the column's name in the route; each capture in the key is named after a column")
        }
        1792 => mistake("Larder never writes to an origin, so a route's query must only read"),
        1298 => mistake("correct timezone in the backend's url, or fill the server's time zone tables"),
        3159 => mistake("add ?ssl-mode=required to the backend's url"),
        1040 | 1203 | 1226 => Error::outage(format!("{said}; lower max_loads, or allow more connections")),
        // Out of memory or threads, shutting down, lock waits, killed, out of statements, too slow, offline.
        1037 | 1041 | 1053 | 1129 | 1135 | 1205 | 1213 | 1317 | 1461 | 1927 | 1969 | 3024 | 3032 | 4031 => {
            Error::outage(said)
        }
        _ if state.starts_with("08") => Error::outage(said),
        // A pattern that is not valid, which may have come from the key.
        1139 => Error::key(format!("MySQL error {number}: a regular expression is not valid")),
        _ if state.starts_with("42") => Error::mistake(said),
        // What follows a quote may be a value.
        _ => Error::key(said.split(['\'', '"']).next().unwrap_or_default().trim_end_matches([' ', ':'])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_error_fails_one_key_and_quotes_no_value() {
        let error = refusal(1292, "22007", "Truncated incorrect DOUBLE value: 'hunter2'");
        assert_eq!(error.fault, Fault::Key);
        assert_eq!(error.message, "MySQL error 1292: Truncated incorrect DOUBLE value");
        assert_eq!(refusal(3024, "HY000", "too slow").fault, Fault::Outage);
        assert_eq!(refusal(1064, "42000", "bad syntax").fault, Fault::Mistake);
    }
}
