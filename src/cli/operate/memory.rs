//! The part of `larder stats` that says what is in memory, and how much of it is needed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::{BinaryBytes, HumanCount};
use itertools::Itertools;
use serde::Serialize;

use super::connection::Connection;
use super::outcomes::{Figures, percent, table};

/// The table stops here. `--json` has all of them.
const FAMILIES_SHOWN: usize = 20;

#[derive(Serialize)]
pub struct MemoryReport {
    /// Hit ratios by multiple of the memory, such as `2x`.
    sizing: BTreeMap<String, f64>,
    families: BTreeMap<String, Figures>,
}

impl MemoryReport {
    pub async fn ask(server: &mut Connection) -> Result<MemoryReport> {
        let sizing = server.optional_fields(b"stats sizing").await?.into_iter();
        Ok(MemoryReport {
            sizing: sizing.filter_map(|(multiple, ratio)| Some((multiple, ratio.parse().ok()?))).collect(),
            families: Figures::by_owner(&server.optional_fields(b"stats families").await?),
        })
    }

    /// Tables, for a server whose memory is `limit` bytes.
    pub fn describe(&self, limit: u64) -> String {
        self.describe_families() + &self.describe_sizing(limit)
    }

    fn describe_families(&self) -> String {
        if self.families.is_empty() {
            return String::new();
        }
        let by_size = self.families.iter().sorted_by_key(|(_, figures)| Reverse(figures.number("bytes")));
        let rows = by_size.take(FAMILIES_SHOWN).map(|(name, figures)| {
            let size = |field| match figures.number(field) {
                0 => "-".into(),
                bytes => BinaryBytes(bytes).to_string(),
            };
            vec![
                name.clone(),
                figures.word("kind").unwrap_or_default().into(),
                HumanCount(figures.number("items")).to_string(),
                size("bytes"),
                figures.ratio("hit_ratio").map_or("-".into(), percent),
                size("saved_bytes"),
                size("savable_bytes"),
            ]
        });
        let header = ["FAMILY", "KIND", "~ITEMS", "~SIZE", "~RATIO", "~SAVED", "~SAVABLE"];
        let mut text = format!("\n{}\n", table(&header, |column| column >= 2, rows));
        if self.families.len() > FAMILIES_SHOWN {
            text += &format!("  and {} smaller ones\n", self.families.len() - FAMILIES_SHOWN);
        }
        text
    }

    fn describe_sizing(&self, limit: u64) -> String {
        if self.sizing.is_empty() {
            return String::new();
        }
        let rows = self.sizing.iter().map(|(name, ratio)| {
            let multiple: f64 = name.trim_end_matches('x').parse().unwrap_or_default();
            vec![name.clone(), BinaryBytes((limit as f64 * multiple) as u64).to_string(), percent(*ratio)]
        });
        format!("\n{}\n", table(&["SIZING", "MEMORY", "~RATIO"], |column| column > 0, rows))
    }
}
