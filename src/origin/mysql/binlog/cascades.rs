//! The tables that can change a watched one through foreign keys, without an event of its own.

use super::server::Server;
use crate::origin::Error;
use crate::origin::mysql::schema;
use crate::origin::mysql::sql::{TableName, Token, Tokens};

/// Bounds the walk up a chain of foreign keys. InnoDB cascades 15 levels at most.
const MAX_PARENTS: usize = 256;

/// A table whose changes cascade into the watched one, perhaps through others.
pub struct Parent {
    pub name: TableName,
    pub on_delete: bool,
    pub on_update: bool,
    /// The positions of the columns whose update cascades, if they are known.
    pub referenced: Option<Vec<usize>>,
}

#[derive(Debug, PartialEq, Eq)]
struct ForeignKey {
    parent: TableName,
    referenced: Vec<String>,
    on_delete: bool,
    on_update: bool,
}

/// The parents of `table`, or else the first table on the way whose definition the user may not see.
pub async fn parents(server: &Server, table: &TableName) -> Result<Result<Vec<Parent>, TableName>, Error> {
    let (mut parents, mut children, mut next) = (Vec::new(), vec![table.clone()], 0);
    while let Some(child) =
        children.get(next).filter(|_| next < MAX_PARENTS && !server.logs_cascades()).cloned()
    {
        next += 1;
        let Some(definition) = schema::definition(&server.database, &child).await? else {
            return Ok(Err(child));
        };
        for key in cascading_keys(&definition, &child.database) {
            let columns = schema::columns(&server.database, &key.parent).await?;
            parents.push(Parent {
                name: key.parent.clone(),
                on_delete: key.on_delete,
                on_update: key.on_update,
                referenced: key
                    .referenced
                    .iter()
                    .map(|name| Some(schema::find(&columns, name)?.position))
                    .collect(),
            });
            if !children.contains(&key.parent) {
                children.push(key.parent);
            }
        }
    }
    Ok(Ok(parents))
}

/// The foreign keys in a `SHOW CREATE TABLE` that change its rows.
fn cascading_keys(definition: &str, database: &str) -> Vec<ForeignKey> {
    let tokens: Vec<Token> = Tokens::new(definition).without_places().collect();
    let key = |clause: &[Token]| {
        let mut parts = clause.splitn(3, |token| matches!(token, Token::Symbol('(' | ')')));
        let names =
            |part: &[Token]| part.iter().filter_map(Token::name).map(String::from).collect::<Vec<_>>();
        let (mut parent, referenced) = (names(parts.next()?), names(parts.next()?));
        let rules = parts.next()?.split(|token| matches!(token, Token::Symbol(_))).next()?;
        let cascades =
            |event| rules.windows(2).any(|rule| rule[0].is(event) && rule[1].is_any(&["CASCADE", "SET"]));
        let parent =
            TableName { table: parent.pop()?, database: parent.pop().unwrap_or_else(|| database.into()) };
        Some(ForeignKey { parent, referenced, on_delete: cascades("DELETE"), on_update: cascades("UPDATE") })
    };
    let clauses = tokens.split(|token| token.is("REFERENCES")).skip(1);
    clauses.filter_map(key).filter(|key| key.on_delete || key.on_update).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_keys_that_change_rows_cascade() {
        let definition = "CREATE TABLE `t` (`references` int COMMENT 'REFERENCES x (y) ON DELETE CASCADE',
            CONSTRAINT `a` FOREIGN KEY (`a`) REFERENCES `plain` (`id`) ON DELETE RESTRICT,
            CONSTRAINT `b` FOREIGN KEY (`b`, `c`) REFERENCES `far`.`p` (`x`, `y`) ON UPDATE SET NULL,
            CONSTRAINT `d` FOREIGN KEY (`d`) REFERENCES `q` (`id`) ON DELETE CASCADE ON UPDATE NO ACTION)";
        let summary = |key: &ForeignKey| {
            format!("{} {:?} {} {}", key.parent, key.referenced, key.on_delete, key.on_update)
        };
        let keys: Vec<String> = cascading_keys(definition, "app").iter().map(summary).collect();
        assert_eq!(keys, [r#"`far`.`p` ["x", "y"] false true"#, r#"`app`.`q` ["id"] true false"#]);
    }
}
