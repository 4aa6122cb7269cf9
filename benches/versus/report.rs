//! Chooses the scenarios to run, and prints each one's row of a Markdown table as soon as it is known.

use anyhow::Result;

use crate::chart::Bar;

pub struct Report {
    filters: Vec<String>,
    only_list: bool,
    /// Printed before the table's first row, so that a table with none stays out of sight.
    heading: Option<String>,
    pub bars: Vec<Bar>,
    pub failures: usize,
}

impl Report {
    pub fn new(filters: Vec<String>, only_list: bool) -> Self {
        Report { filters, only_list, heading: None, bars: Vec::new(), failures: 0 }
    }

    /// Starts a table. `columns` follow the scenario's name, and are separated by `|`.
    pub fn table(&mut self, title: &str, columns: &str) {
        let rule = "---|".repeat(columns.split('|').count());
        self.heading = Some(format!("\n### {title}\n\n| Scenario | {columns} |\n|---|{rule}"));
    }

    /// Runs a scenario, if it is chosen. It returns its cells, separated by `|`.
    pub fn row(&mut self, name: &str, scenario: impl FnOnce(&mut Vec<Bar>) -> Result<String>) {
        if !self.filters.is_empty() && !self.filters.iter().any(|filter| name.contains(filter)) {
            return;
        }
        if self.only_list {
            return println!("{name}");
        }
        if let Some(heading) = self.heading.take() {
            println!("{heading}");
        }
        match scenario(&mut self.bars) {
            Ok(cells) => println!("| {name} | {cells} |"),
            Err(error) => {
                println!("| {name} | FAILED: {error:#} |");
                self.failures += 1;
            }
        }
    }
}

pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2].midpoint(figures[(figures.len() - 1) / 2])
}

/// A whole number with its thousands separated.
pub fn count(figure: f64) -> String {
    indicatif::HumanCount(figure.round() as u64).to_string()
}
