//! The user that Larder logs in as, for advice that names the `GRANT` to run.

use std::fmt::Display;

use crate::origin::Error;
use crate::origin::mysql::database::Database;

/// The user, as a `GRANT` names it.
pub struct Account(String);

impl Account {
    pub async fn of(database: &Database) -> Result<Account, Error> {
        let user = database.ask("SELECT CURRENT_USER()", &[]).await?.concat().concat();
        let (user, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
        Ok(Account(format!("'{}'@'{host}'", user.replace('\'', "''"))))
    }

    pub fn grant(&self, privileges: &str, on: impl Display) -> String {
        format!("GRANT {privileges} ON {on} TO {}", self.0)
    }
}
