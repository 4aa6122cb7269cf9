//! What an event that is only SQL text may have done. When in doubt, it touched the table.

use crate::origin::mysql::TableName;
use crate::origin::mysql::sql::{Token, Tokens, same_name};

#[derive(Debug, PartialEq, Eq)]
pub enum Statement<'a> {
    Begin,
    /// COMMIT or ROLLBACK. What is logged before a ROLLBACK could not be undone.
    End,
    /// The rows of the XA transaction with this id have been logged, but are not yet committed.
    XaEnd(&'a str),
    XaCommit(&'a str),
    /// It changes no row of any table that is already there.
    Harmless,
    /// It changes rows of the tables that it names.
    Write,
    /// It may also change their columns.
    Definition,
    /// It defines the table that this part of the text names, and only reads any other.
    Creation(&'a str),
    /// A stored function, which could have written anywhere.
    Opaque,
}

impl Statement<'_> {
    pub fn of(sql: &str) -> Statement<'_> {
        let mut tokens = Tokens::new(sql);
        let [first, second] = [(); 2].map(|()| tokens.next().unwrap_or((Token::String, 0..0)));
        let ((first, _), (second, place)) = (first, second);
        let xid = sql[place.end..].trim();
        if first.is("BEGIN") || first.is("XA") && second.is("START") {
            Statement::Begin
        } else if first.is_any(&["COMMIT", "ROLLBACK"]) && !second.is("TO") {
            Statement::End
        } else if first.is("XA") && second.is("END") {
            Statement::XaEnd(xid)
        } else if first.is("XA") && second.is("COMMIT") {
            Statement::XaCommit(xid)
        } else if first.is_any(&[
            "XA",
            "ROLLBACK",
            "SAVEPOINT",
            "GRANT",
            "REVOKE",
            "FLUSH",
            "ANALYZE",
            "OPTIMIZE",
        ]) || first.is_any(&["CREATE", "ALTER", "DROP", "RENAME"])
            && second.is_any(&["USER", "ROLE"])
        {
            Statement::Harmless
        } else if first.is_any(&["INSERT", "UPDATE", "DELETE", "REPLACE", "LOAD", "TRUNCATE"]) {
            Statement::Write
        } else if first.is_any(&["SELECT", "DO"]) {
            Statement::Opaque
        } else if first.is("CREATE") && second.is("TABLE") {
            let body = tokens
                .find(|(token, _)| *token == Token::Symbol('(') || token.is_any(&["LIKE", "AS", "SELECT"]));
            Statement::Creation(&sql[..body.map_or(sql.len(), |(_, place)| place.start)])
        } else {
            Statement::Definition
        }
    }
}

/// Whether `sql`, run in `database`, names the table, or drops the table's database.
pub fn names(sql: &str, database: &str, table: &TableName) -> bool {
    let finds = |tokens: Tokens| {
        let (mut earlier, mut last) = (Token::String, Token::String);
        let mut drops = false;
        tokens.without_places().any(|token| {
            let qualifier = earlier.name().filter(|_| last == Token::Symbol('.'));
            let found = token.name().is_some_and(|name| {
                table.could_be(qualifier.unwrap_or(database), name)
                    || drops && same_name(name, &table.database)
            });
            drops |= last.is_any(&["DROP", "REPLACE"]) && token.is_any(&["DATABASE", "SCHEMA"]);
            earlier = std::mem::replace(&mut last, token);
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
            ("GRANT SELECT ON users TO a", Statement::Harmless),
            ("/* x */ update users set n = 1", Statement::Write),
            ("SELECT `app`.`bump`()", Statement::Opaque),
            ("CREATE TABLE copy LIKE users", Statement::Creation("CREATE TABLE copy ")),
            ("", Statement::Definition),
        ] {
            assert_eq!(Statement::of(sql), expected, "{sql}");
        }
    }
}
