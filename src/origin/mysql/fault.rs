//! What a driver's error means for the cache, in words that are safe to log.

use std::io::ErrorKind;

use sqlx::mysql::MySqlDatabaseError;

use super::Address;
use crate::origin::{Error, Fault};

/// A failed statement.
#[derive(Debug)]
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
    pub(super) fn new(error: &sqlx::Error, address: &Address) -> Failure {
        let tls = "check ssl-mode and ssl-ca in the backend's url";
        let error = match error {
            sqlx::Error::Database(error) => {
                let error = error.downcast_ref::<MySqlDatabaseError>();
                let (number, state) = (error.number(), error.code().unwrap_or_default());
                return Failure { error: refusal(number, state, error.message()), number: Some(number) };
            }
            // This is how rustls reports a certificate that it does not accept.
            sqlx::Error::Io(error) if error.kind() == ErrorKind::InvalidData => {
                Error::mistake(format!("TLS with MySQL at {address} failed: {error}; {tls}"))
            }
            sqlx::Error::Tls(error) | sqlx::Error::Configuration(error) => {
                Error::mistake(format!("TLS with MySQL at {address} failed: {error}; {tls}"))
            }
            sqlx::Error::Io(error) => Error::outage(format!("cannot reach MySQL at {address}: {error}")),
            // The driver's own words may quote the packet, and so a value.
            _ => Error::outage(format!("the server at {address} sent a reply that is not valid MySQL")),
        };
        error.into()
    }

    /// Whether the server could not compare a key with its column: an emoji against latin1, or
    /// text that is no date. One such key fails its whole batch.
    pub(super) fn is_unfit_key(&self) -> bool {
        matches!(self.number, Some(1267 | 1270 | 1271 | 1292 | 1300 | 1366 | 1525 | 3854 | 3988))
    }

    /// Whether a new connection might do better: this one was closed, killed or timed out while idle,
    /// or it lacks a privilege, and a later `GRANT` does not reach connections that are already open.
    pub(super) fn blames_connection(&self) -> bool {
        match self.number {
            Some(number) => matches!(number, 1053 | 1927 | 4031 | 1044 | 1142 | 1143 | 1227),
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
        3159 => mistake("add ?ssl-mode=required to the backend's url"),
        1040 | 1203 | 1226 => Error::outage(format!("{said}; lower max_loads, or allow more connections")),
        // Out of memory or threads, shutting down, lock waits, killed, out of statements, too slow.
        1037 | 1041 | 1053 | 1129 | 1135 | 1205 | 1213 | 1317 | 1461 | 1927 | 1969 | 3024 | 4031 => {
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
