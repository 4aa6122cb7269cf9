//! Files of `user:password` lines, and checking a login against them in constant time.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq};

pub struct Passwords {
    accounts: Vec<Account>,
}

#[derive(Clone)]
struct Account {
    user: Vec<u8>,
    password: Vec<u8>,
}

impl Passwords {
    pub fn read(file: &Path) -> Result<Passwords> {
        Passwords::parse(&crate::tls::read(file)?)
            .with_context(|| format!("password file {}", file.display()))
    }

    /// A password runs from the first colon to the end of its line. Empty lines are skipped.
    pub fn parse(text: &[u8]) -> Result<Passwords> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let mut accounts = Vec::new();
        for (line, number) in text.split(|&byte| byte == b'\n').zip(1..) {
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            match memchr::memchr(b':', line) {
                _ if line.trim_ascii().is_empty() => {}
                Some(colon) if colon > 0 && colon + 1 < line.len() => {
                    accounts.push(Account { user: line[..colon].into(), password: line[colon + 1..].into() });
                }
                _ => bail!("line {number} is not user:password; write both, with a colon between them"),
            }
        }
        ensure!(!accounts.is_empty(), "it names no user; add a line of the form user:password");
        Ok(Passwords { accounts })
    }

    /// Lets `user@realm` also log in as `user`.
    pub(super) fn with_default_realm(mut self, realm: &[u8]) -> Passwords {
        let suffix = [b"@", realm].concat();
        let short = |account: &Account| {
            Some(Account { user: account.user.strip_suffix(&*suffix)?.into(), ..account.clone() })
        };
        self.accounts.extend(self.accounts.iter().filter_map(short).collect::<Vec<_>>());
        self
    }

    /// Takes a time that depends on the number of accounts and the length of the attempt alone.
    pub fn verify(&self, user: &[u8], password: &[u8]) -> bool {
        let matches = |account: &Account| same(user, &account.user) & same(password, &account.password);
        self.accounts.iter().fold(Choice::from(0), |any, account| any | matches(account)).into()
    }
}

/// Comparing the slices themselves would return early on unequal lengths, and so reveal the secret's.
fn same(attempt: &[u8], secret: &[u8]) -> Choice {
    let mut equal = attempt.len().ct_eq(&secret.len());
    let mut at = 0u64;
    for byte in attempt {
        equal &= byte.ct_eq(&secret[at as usize]);
        at += 1;
        at.conditional_assign(&0, at.ct_eq(&(secret.len() as u64)));
    }
    equal
}

impl fmt::Debug for Passwords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Passwords({} accounts)", self.accounts.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_pair_logs_in() {
        let passwords = Passwords::parse(b"\xef\xbb\xbfann:open:sesame\r\n\nbob:hunter2").unwrap();
        assert!(passwords.verify(b"ann", b"open:sesame"));
        assert!(passwords.verify(b"bob", b"hunter2"));
        let wrong = [
            ("ann", "open"),
            ("ann", "hunter2"),
            ("bob", "hunter2hunter2"),
            ("bob", ""),
            ("bo", "hunter2"),
            ("", ""),
        ];
        for (user, password) in wrong {
            assert!(!passwords.verify(user.as_bytes(), password.as_bytes()), "{user}:{password}");
        }
    }

    #[test]
    fn a_bad_line_is_numbered_and_not_quoted() {
        for bad in ["hunter2", ":hunter2", "hunter2:"] {
            let error = Passwords::parse(format!("ann:pw\n{bad}\n").as_bytes()).unwrap_err().to_string();
            assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
        }
        assert!(Passwords::parse(b"\n").unwrap_err().to_string().contains("no user"));
    }

    #[test]
    fn the_default_realm_may_be_left_out() {
        let passwords = Passwords::parse(b"ann@here:a\nbob@there:b").unwrap().with_default_realm(b"here");
        assert!(passwords.verify(b"ann", b"a") && passwords.verify(b"ann@here", b"a"));
        assert!(passwords.verify(b"bob@there", b"b") && !passwords.verify(b"bob", b"b"));
    }
}
