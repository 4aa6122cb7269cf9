//! What an event that is only SQL text may have done. One that cannot be proved harmless purges.

use std::borrow::Cow;

use mysql_common::binlog::consts::StatusVarKey;
use mysql_common::binlog::events::{QueryEvent, StatusVarVal};
use mysql_common::collations::{Collation, CollationId};

use crate::origin::mysql::sql::{TableName, Token, Tokens, same_name};

pub const LOGGED_AS_TEXT: &str = "a write was logged as a statement, which may have reached any table";

#[derive(Debug, PartialEq, Eq)]
pub enum Statement<'a> {
    Begin,
    /// COMMIT or ROLLBACK. What is logged before a ROLLBACK could not be undone.
    End,
    /// The rows of the XA transaction with this id have been logged, but are not yet committed.
    XaEnd(&'a str),
    XaCommit(&'a str),
    /// It changes no row and no column.
    Harmless,
    /// The same, but it may let Larder see a table that it could not.
    Grant,
    /// It changes rows, and through triggers, views and functions those of tables that it does not name.
    Write,
    /// It changes only tables that this part of the text names.
    Definition(&'a str),
    Unknown,
}

/// The statement, if it can be read as UTF-8. It is logged in its client's character set, in some of
/// which a byte of a letter looks like a quote.
pub fn text<'a>(query: &'a QueryEvent<'a>) -> Option<Cow<'a, str>> {
    let is_utf8 = || {
        let charset = query.status_vars().get_status_var(StatusVarKey::Charset);
        charset.is_some_and(|charset| {
            matches!(charset.get_value(), Ok(StatusVarVal::Charset { charset_client, .. })
                if Collation::from(CollationId::from(charset_client)).charset().starts_with("utf8"))
        })
    };
    (query.query_raw().is_ascii() || is_utf8()).then(|| query.query())
}

impl Statement<'_> {
    pub fn of(sql: &str) -> Statement<'_> {
        let mut tokens = Tokens::new(sql);
        let [first, second] = [(); 2].map(|()| tokens.next().unwrap_or((Token::String, 0..0)));
        let ((first, _), (second, place)) = (first, second);
        let xid = sql[place.end..].trim();
        let defines = first.is_any(&["CREATE", "ALTER", "DROP", "RENAME"]);
        if (first.is("BEGIN") && !second.is("NOT")) || (first.is("XA") && second.is("START")) {
            Statement::Begin
        } else if first.is_any(&["COMMIT", "ROLLBACK"]) && !second.is("TO") {
            Statement::End
        } else if first.is("XA") && second.is("END") {
            Statement::XaEnd(xid)
        } else if first.is("XA") && second.is("COMMIT") {
            Statement::XaCommit(xid)
        } else if first.is_any(&["GRANT", "FLUSH"]) {
            Statement::Grant
        } else if first.is_any(&["XA", "ROLLBACK", "SAVEPOINT", "REVOKE", "OPTIMIZE"])
            // MariaDB's `ANALYZE UPDATE` runs the update.
            || (first.is("ANALYZE") && second.is_any(&["TABLE", "TABLES"]))
            || (first.is("SET") && second.is_any(&["PASSWORD", "DEFAULT"]))
            || (defines && second.is_any(&["USER", "ROLE"]))
        {
            Statement::Harmless
        } else if first
            .is_any(&["INSERT", "UPDATE", "DELETE", "REPLACE", "LOAD", "SELECT", "DO", "WITH", "ANALYZE"])
        {
            Statement::Write
        } else if first.is("CREATE") {
            Statement::of_creation(sql)
        } else if defines || first.is_any(&["TRUNCATE", "REPAIR"]) {
            Statement::Definition(sql)
        } else {
            Statement::Unknown
        }
    }

    fn of_creation(sql: &str) -> Statement<'_> {
        let is_preamble = |token: &Token| token.is_any(&["CREATE", "OR", "REPLACE", "TEMPORARY"]);
        let mut tokens = Tokens::new(sql).skip_while(|(token, _)| is_preamble(token));
        if !tokens.next().is_some_and(|(token, _)| token.is("TABLE")) {
            return Statement::Definition(sql);
        }
        if tokens.clone().any(|(token, _)| token.is("SELECT")) {
            // It runs a query, which may call a function that writes.
            return Statement::Unknown;
        }
        // What follows the new table's name only refers to other tables.
        let body = tokens.find(|(token, _)| *token == Token::Symbol('(') || token.is_any(&["LIKE", "AS"]));
        Statement::Definition(&sql[..body.map_or(sql.len(), |(_, place)| place.start)])
    }
}

/// Whether `sql`, run in `database`, names the table, or drops the table's database.
pub fn names(sql: &str, database: &str, table: &TableName) -> bool {
    let finds = |mut tokens: Tokens| {
        let (mut earlier, mut last) = (Token::String, Token::String);
        let mut drops = false;
        // `TRUNCATE .users` names the default database's table, where `app .users` does not.
        let (mut is_dot_detached, mut last_end) = (false, 0);
        tokens.any(|(token, place)| {
            let qualifier = earlier.name().filter(|_| last == Token::Symbol('.'));
            let found = token.name().is_some_and(|name| {
                table.could_be(qualifier.unwrap_or(database), name)
                    || is_dot_detached && table.could_be(database, name)
                    || drops && same_name(name, &table.database)
            });
            drops |= last.is_any(&["DROP", "REPLACE"]) && token.is_any(&["DATABASE", "SCHEMA"]);
            is_dot_detached = token == Token::Symbol('.') && last_end < place.start;
            (earlier, last_end) = (std::mem::replace(&mut last, token), place.end);
            found
        })
    };
    // Where a string ends depends on the writer's `sql_mode`.
    finds(Tokens::new(sql)) || sql.contains('\\') && finds(Tokens::new(sql).with_plain_backslashes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_users(sql: &str, database: &str) -> bool {
        names(sql, database, &TableName { database: "app".into(), table: "users".into() })
    }

    #[test]
    fn a_table_is_found_however_it_is_written() {
        for sql in [
            "/* tool */ TRUNCATE Users",
            "TRUNCATE .users",
            "RENAME TABLE a TO b, `c` TO `users`",
            "/*!40000 ALTER TABLE \"users\" DISABLE KEYS */",
            "UPDATE log JOIN app . users SET n = 1",
            "UPDATE (SELECT 'c:\\') d, users SET n = 1",
            "DROP SCHEMA IF EXISTS app",
        ] {
            assert!(names_users(sql, "app"), "{sql}");
        }
        assert!(names_users("DELETE FROM `app`.`users`", "other"));
    }

    #[test]
    fn other_tables_are_not_taken_for_it() {
        for sql in [
            "TRUNCATE users_old",
            "TRUNCATE other.users",
            "INSERT INTO app.log VALUES ('users') /* users */",
            "DROP DATABASE other",
        ] {
            assert!(!names_users(sql, "app"), "{sql}");
        }
        assert!(!names_users("TRUNCATE users", "other"));
    }

    #[test]
    fn statements_are_told_apart() {
        for (sql, expected) in [
            ("BEGIN", Statement::Begin),
            ("ROLLBACK", Statement::End),
            ("ROLLBACK TO `a`", Statement::Harmless),
            ("XA COMMIT X'61',X'',1", Statement::XaCommit("X'61',X'',1")),
            ("GRANT SELECT ON users TO a", Statement::Grant),
            ("ANALYZE TABLE users", Statement::Harmless),
            ("SET PASSWORD FOR a = 'x'", Statement::Harmless),
            ("/* x */ update other set n = 1", Statement::Write),
            ("ANALYZE FORMAT=JSON UPDATE users SET n = 1", Statement::Write),
            ("SELECT `app`.`bump`()", Statement::Write),
            ("CREATE TABLE copy LIKE users", Statement::Definition("CREATE TABLE copy ")),
            ("CREATE INDEX i ON users (n)", Statement::Definition("CREATE INDEX i ON users (n)")),
            ("CREATE TEMPORARY TABLE copy SELECT bump()", Statement::Unknown),
            ("SET STATEMENT sql_mode = '' FOR UPDATE other SET n = bump()", Statement::Unknown),
            ("", Statement::Unknown),
        ] {
            assert_eq!(Statement::of(sql), expected, "{sql}");
        }
    }
}
