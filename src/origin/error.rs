//! What goes wrong with an origin: failed requests, and what a check finds.

/// A failed load. The message names the cause and the fix, and holds no credential or value.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub fault: Fault,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The origin is unreachable, slow or throttling. Only this kind opens the breaker.
    Outage,
    /// The origin answered that the configuration is wrong: no such table, access denied.
    Mistake,
    /// Only this key failed: too large, several rows.
    Key,
}

impl Error {
    pub fn outage(message: impl Into<String>) -> Error {
        Error { fault: Fault::Outage, message: message.into() }
    }

    pub fn mistake(message: impl Into<String>) -> Error {
        Error { fault: Fault::Mistake, message: message.into() }
    }

    pub fn key(message: impl Into<String>) -> Error {
        Error { fault: Fault::Key, message: message.into() }
    }
}

/// Something that a check found, with its fix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Finding {
    /// The route cannot work like this.
    Error(String),
    /// It works, but badly.
    Warning(String),
    /// What it will do.
    Note(String),
}

impl From<Error> for Finding {
    fn from(error: Error) -> Finding {
        Finding::Error(error.message)
    }
}

impl Finding {
    pub fn message(&self) -> &str {
        let (Finding::Error(message) | Finding::Warning(message) | Finding::Note(message)) = self;
        message
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Finding::Error(_))
    }

    pub fn log(&self, subject: &str) {
        match self {
            Finding::Error(message) => tracing::error!("{subject}: {message}"),
            Finding::Warning(message) => tracing::warn!("{subject}: {message}"),
            Finding::Note(message) => tracing::debug!("{subject}: {message}"),
        }
    }
}
