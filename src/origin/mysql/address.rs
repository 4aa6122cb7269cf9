//! A `mysql://` URL, read once for both kinds of connection: sqlx's for rows, and the binlog's.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use tokio_rustls::rustls::ClientConfig;
use url::Url;

use crate::tls::{self, Verify};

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
    /// Without one, a session has the server's own, as any client's has.
    pub time_zone: Option<String>,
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
        let mut time_zone = None;
        for (name, value) in url.query_pairs() {
            let path = Some(folder.join(&*value));
            match &*name.to_ascii_lowercase().replace(['-', '_'], "") {
                "sslmode" => mode = Some(value.replace('-', "_").parse::<MySqlSslMode>()),
                "sslca" => ssl_ca = path,
                "sslcert" => cert = path,
                "sslkey" => key = path,
                "socket" => socket = path,
                "timezone" => time_zone = Some(zone_name(&value)?),
                "charset" if value.starts_with("utf8") => {}
                _ => {
                    return Err("the URL has an unknown parameter; it takes ssl-mode, ssl-ca, ssl-cert, \
                                ssl-key, socket and timezone"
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
            time_zone,
        })
    }

    /// Finds a missing file now, while the configuration can still be refused.
    pub(super) fn with_readable_files(self) -> Result<Address, String> {
        let identity = self.ssl_identity.iter().flat_map(|(cert, key)| [cert, key]);
        for path in self.ssl_ca.iter().chain(identity) {
            tls::read(path).map_err(|error| format!("{error:#}"))?;
        }
        Ok(self)
    }

    /// What sqlx makes of the same settings, for the binlog's connection. `None` means plain text.
    pub(super) fn tls_config(&self) -> anyhow::Result<Option<ClientConfig>> {
        let roots = || {
            let mut roots = tls::system_roots();
            roots.extend(
                self.ssl_ca.as_deref().map(tls::roots).transpose()?.into_iter().flat_map(|own| own.roots),
            );
            anyhow::Ok(roots)
        };
        let verify = match self.ssl_mode {
            MySqlSslMode::Disabled => return Ok(None),
            MySqlSslMode::Preferred | MySqlSslMode::Required => Verify::Nothing,
            MySqlSslMode::VerifyCa => Verify::Chain(roots()?),
            MySqlSslMode::VerifyIdentity => Verify::ChainAndName(roots()?),
        };
        let identity = self.ssl_identity.as_ref().map(|(cert, key)| (cert.as_path(), key.as_path()));
        tls::client_config(verify, identity).map(Some)
    }

    pub(super) fn connect_options(&self) -> MySqlConnectOptions {
        let mut options = MySqlConnectOptions::new()
            .host(&self.host)
            .port(self.port)
            .username(&self.user)
            .ssl_mode(self.ssl_mode)
            // The driver would set all of these. A route's query must mean what it means in any other client.
            .timezone(None)
            .set_names(false)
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

/// A name such as `Asia/Tokyo` or an offset such as `+09:00`, with nothing that could end an SQL string.
fn zone_name(text: &str) -> Result<String, String> {
    // A `+` in a URL's query arrives as a space.
    let zone = text.replace(' ', "+");
    if zone.is_empty() || !zone.chars().all(|c| c.is_ascii_alphanumeric() || "+-:/_".contains(c)) {
        return Err("timezone is an offset such as +09:00, or a name such as UTC or Asia/Tokyo".into());
    }
    // A server knows names only if its time zone tables have been filled.
    Ok(if zone.eq_ignore_ascii_case("UTC") { "+00:00".into() } else { zone })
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
            "mysql://app@db/movies?timezone=secret'",
        ] {
            let error = parse(url).err().expect(url);
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
