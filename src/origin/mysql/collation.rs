//! Which spellings a collation takes for equal, learned from the server's own weights.

use itertools::Itertools;
use sqlx::mysql::MySqlRow;

use super::cell;
use super::database::{Database, Sink, Statement};
use crate::groups::Collation;
use crate::origin::Error;

/// These weigh each character by itself. Those for one language also weigh pairs, such as `ch` and `aa`.
const PLAIN: [&str; 8] = [
    "bin",
    "0900_bin",
    "general_ci",
    "general_cs",
    "general_mysql500_ci",
    "unicode_ci",
    "unicode_520_ci",
    "0900_ai_ci",
];
const UCA_14: &str = "uca1400_ai_ci";

/// A collation whose weights are equal wherever those of `name` are, and can be had character by character.
pub fn foldable(name: &str) -> Option<String> {
    let (charset, rules) = name.split_once('_')?;
    // Accents and case only add later levels to a weight, which tell more texts apart.
    let rules = match &*rules.replace("nopad_", "") {
        "0900_as_ci" | "0900_as_cs" => "0900_ai_ci".into(),
        "uca1400_ai_ci" | "uca1400_ai_cs" | "uca1400_as_ci" | "uca1400_as_cs" => UCA_14.into(),
        rules if PLAIN.contains(&rules) || (charset, rules) == ("latin1", "swedish_ci") => rules.to_owned(),
        _ => return None,
    };
    Some(format!("{charset}_{rules}"))
}

/// Asks for the weight of every character of the Basic Multilingual Plane. `name` is from [`foldable`].
pub async fn learn(database: &Database, name: &str) -> Result<Collation, Error> {
    let digits = format!("({})", (0..16).map(|digit| format!("SELECT {digit} AS n")).join(" UNION ALL "));
    let charset = name.split('_').next().unwrap_or_default();
    let sql = format!(
        "SELECT CAST(n AS UNSIGNED), WEIGHT_STRING(CONVERT(CHAR(n USING utf32) USING {charset}) COLLATE {name}) \
         FROM (SELECT a.n * 4096 + b.n * 256 + c.n * 16 + d.n AS n FROM {digits} a, {digits} b, {digits} c, {digits} d) \
         AS characters WHERE n NOT BETWEEN 55296 AND 57343 ORDER BY n"
    );
    let mut weights = Weights { collation: Collation::default(), has_contractions: name.ends_with(UCA_14) };
    database
        .in_time(database.run(&Statement { sql: sql.into(), params: &[], keep: false }, &mut weights))
        .await?;
    Ok(weights.collation)
}

struct Weights {
    collation: Collation,
    has_contractions: bool,
}

impl Sink for Weights {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        let character =
            cell::raw(row, 0).and_then(|number| char::from_u32(cell::little_endian(number) as u32));
        if let Some((character, weight)) = character.zip(cell::raw(row, 1)) {
            // Unicode's own contractions all have a combining mark, a middle dot, or a letter of South Asia.
            let may_contract =
                weight.is_empty() || matches!(character, '\u{b7}' | '\u{387}' | '\u{900}'..'\u{1d00}');
            if !(self.has_contractions && may_contract) {
                self.collation.add(character, weight);
            }
        }
        Ok(())
    }
}
