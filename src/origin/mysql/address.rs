//! A `mysql://` URL, read once for both drivers: sqlx for rows and mysql_async for the binlog.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use url::Url;

const EXAMPLE: &str = "write mysql://user:password@host:3306/database, and percent-encode \
                       any of @ : / ? # % in the password";

/// It holds the password, so it has no `Debug`, and `Display` leaves the credentials out.
#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub socket: Option<PathBuf>,
    pub user: String,
    pub password: Option<String>,
    pub database: Option<String>,
    pub ssl_mode: MySqlSslMode,
    pub ssl_ca: Option<PathBuf>,
    /// A client certificate and its key.
    pub ssl_identity: Option<(PathBuf, PathBuf)>,
}

impl Address {
    /// Paths in the URL are relative to `folder`. An error never repeats any part of the URL,
    /// because a badly escaped password can land in any of them.
    pub(super) fn parse(url: &str, folder: &Path) -> Result<Address, String> {
        let url =
            Url::parse(url.trim()).map_err(|error| format!("the URL is not valid ({error}); {EXAMPLE}"))?;
        let stray_password = url.fragment().is_some() || url.path().contains('@');
        let host = url.host_str().filter(|_| matches!(url.scheme(), "mysql" | "mariadb") && !stray_password);
        let host = host.ok_or_else(|| format!("this is not a MySQL URL; {EXAMPLE}"))?;
        let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
            Ok(text) => Ok(Some(text.into_owned()).filter(|text| !text.is_empty())),
            Err(_) => Err(format!("the URL does not decode to UTF-8; {EXAMPLE}")),
        };
        let (mut mode, mut ssl_ca, mut cert, mut key, mut socket) = (None, None, None, None, None);
        for (name, value) in url.query_pairs() {
            let path = Some(folder.join(&*value));
            match &*name.to_ascii_lowercase().replace(['-', '_'], "") {
                "sslmode" => mode = Some(value.replace('-', "_").parse::<MySqlSslMode>()),
                "sslca" => ssl_ca = path,
                "sslcert" => cert = path,
                "sslkey" => key = path,
                "socket" => socket = path,
                "charset" if value.starts_with("utf8") => {}
                _ => {
                    return Err("the URL has an unknown parameter; it takes ssl-mode, ssl-ca, ssl-cert, \
                                ssl-key and socket"
                        .into());
                }
            }
        }
        if cert.is_some() != key.is_some() {
            return Err("give ssl-cert and ssl-key together".into());
        }
        // Whoever names a certificate authority expects it to be used.
        let implied = if ssl_ca.is_some() { MySqlSslMode::VerifyIdentity } else { MySqlSslMode::Preferred };
        let ssl_mode = mode
            .unwrap_or(Ok(implied))
            .map_err(|_| "ssl-mode is one of disabled, preferred, required, verify_ca and verify_identity")?;
        Ok(Address {
            host: host.trim_matches(['[', ']']).into(),
            port: url.port().unwrap_or(3306),
            socket,
            user: decode(url.username())?.unwrap_or_else(|| "root".into()),
            password: decode(url.password().unwrap_or_default())?,
            database: decode(url.path().trim_matches('/'))?,
            ssl_mode,
            ssl_ca,
            ssl_identity: cert.zip(key),
        })
    }

    pub(super) fn connect_options(&self) -> MySqlConnectOptions {
        let mut options = MySqlConnectOptions::new()
            .host(&self.host)
            .port(self.port)
            .username(&self.user)
            .ssl_mode(self.ssl_mode)
            // In a route's query, `||` means what it means in any other client.
            .pipes_as_concat(false)
            .no_engine_substitution(false)
            .disable_statement_logging();
        if let Some(socket) = &self.socket {
            options = options.socket(socket);
        }
        if let Some(password) = &self.password {
            options = options.password(password);
        }
        if let Some(database) = &self.database {
            options = options.database(database);
        }
        if let Some(ca) = &self.ssl_ca {
            options = options.ssl_ca(ca);
        }
        if let Some((cert, key)) = &self.ssl_identity {
            options = options.ssl_client_cert(cert).ssl_client_key(key);
        }
        options
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.socket {
            Some(socket) => write!(f, "{}", socket.display())?,
            None if self.host.contains(':') => write!(f, "[{}]:{}", self.host, self.port)?,
            None => write!(f, "{}:{}", self.host, self.port)?,
        }
        self.database.iter().try_for_each(|database| write!(f, "/{database}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Address, String> {
        Address::parse(url, Path::new("/etc/larder"))
    }

    #[test]
    fn a_url_is_decoded_and_shown_without_credentials() {
        let address = parse("mysql://app:p%40ss@[::1]/movies?ssl_ca=ca.pem").unwrap();
        assert_eq!(address.password.as_deref(), Some("p@ss"));
        assert_eq!(address.ssl_ca.as_deref(), Some(Path::new("/etc/larder/ca.pem")));
        assert!(matches!(address.ssl_mode, MySqlSslMode::VerifyIdentity));
        assert_eq!(address.to_string(), "[::1]:3306/movies");
    }

    #[test]
    fn a_bad_url_is_refused_without_repeating_it() {
        for url in [
            "postgres://app:secret@db/movies",
            "mysql://app:secret/x@db/movies",
            "mysql://app:12/secret@db/movies",
            "mysql://app:12#secret@db/movies",
            "mysql://app:12?secret@db/movies",
            "mysql://app:secret@db/movies?ssl-mod=required",
            "mysql://app@db/movies?ssl-mode=secret",
            "mysql://app@db/movies?ssl-key=secret",
        ] {
            let error = parse(url).err().expect(url);
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
