//! Who may talk to the cache: TLS and passwords, read from the files that memcached would read.
//!
//! [`SecurityOptions`] names the files and [`Security`] holds what was in them, so a reload is
//! one more call to [`SecurityOptions::load`]. No error here quotes a file's contents.

mod ciphers;
mod passwords;
mod sasl;
mod tls;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tokio_rustls::rustls::ServerConfig;

pub use passwords::Passwords;
pub use sasl::SaslOptions;
pub use tls::{ClientCertificates, TlsOptions};

#[derive(Clone, Debug, Default)]
pub struct Security {
    pub tls: Option<Arc<ServerConfig>>,
    pub auth: Auth,
}

#[derive(Clone, Debug, Default)]
pub enum Auth {
    #[default]
    Open,
    /// `-Y`: the first `set` of a text connection carries `user password`.
    Text(Arc<Passwords>),
    /// `-S`: SASL PLAIN on the binary protocol.
    Sasl(Arc<Passwords>),
}

#[derive(Clone, Debug, Default)]
pub struct SecurityOptions {
    pub tls: Option<TlsOptions>,
    pub auth: AuthOptions,
}

#[derive(Clone, Debug, Default)]
pub enum AuthOptions {
    #[default]
    Open,
    Text(PathBuf),
    Sasl(SaslOptions),
}

impl SecurityOptions {
    /// Reads the certificates and passwords as they are now.
    pub fn load(&self) -> Result<Security> {
        let auth = match &self.auth {
            AuthOptions::Open => Auth::Open,
            AuthOptions::Text(file) => Auth::Text(Arc::new(Passwords::read(file)?)),
            AuthOptions::Sasl(options) => Auth::Sasl(Arc::new(options.load()?)),
        };
        let tls = self.tls.as_ref().map(TlsOptions::server_config).transpose()?;
        Ok(Security { tls: tls.map(Arc::new), auth })
    }
}
