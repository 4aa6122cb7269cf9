//! What the analysis of queries must know of MySQL's and MariaDB's SQL.

use sqlparser::dialect::MySqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;

use crate::origin::analysis::Dialect;

#[rustfmt::skip]
pub const DIALECT: Dialect = Dialect {
    parser: &MySqlDialect {},
    aggregates: &[
        "AVG", "BIT_AND", "BIT_OR", "BIT_XOR", "COUNT", "GROUP_CONCAT", "JSON_ARRAYAGG", "JSON_OBJECTAGG", "MAX",
        "MIN", "ST_COLLECT", "STD", "STDDEV", "STDDEV_POP", "STDDEV_SAMP", "SUM", "VAR_POP", "VAR_SAMP", "VARIANCE",
    ],
    volatile_functions: &[
        "CURDATE", "CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "CURTIME", "LOCALTIME", "LOCALTIMESTAMP",
        "NOW", "RAND", "SYSDATE", "UNIX_TIMESTAMP", "UTC_DATE", "UTC_TIME", "UTC_TIMESTAMP", "UUID", "UUID_SHORT",
    ],
    misread,
    hides_text: |sql| sql.contains("/*!") || sql.contains("/*M!"),
};

/// The parser binds the operators more tightly than AND, where the server binds them more loosely.
/// Variables and row numbers carry state from one row to the next.
fn misread(token: &Token) -> Option<&'static str> {
    match token {
        Token::StringConcat => Some("||; write OR or CONCAT"),
        Token::Assignment => Some("variables"),
        Token::Word(word) if word.keyword == Keyword::XOR => Some("XOR"),
        Token::Word(word) if word.value.eq_ignore_ascii_case("ROWNUM") => Some("ROWNUM"),
        _ => None,
    }
}
