//! One `[backend.NAME]`: the keys of every type. The type reads the rest.

use std::path::Path;

use itertools::Itertools;

use super::Settings;
use crate::cache::OriginOptions;
use crate::document::values::{self, one_of};
use crate::document::{Result, Table};
use crate::origin::{BackendSetup, Origin, OriginType, TYPES};

const MOST_LOADS: usize = 10_000;
const COMMON_KEYS: [&str; 3] = ["type", "timeout", "max_loads"];

pub struct Backend {
    pub limits: OriginOptions,
    pub kind: OriginType,
    pub origin: Box<dyn Origin>,
}

impl Backend {
    pub(super) fn read(name: &str, table: &Table, folder: &Path, settings: &Settings) -> Result<Backend> {
        let types = TYPES.iter().map(|kind| (kind.name, *kind)).collect_vec();
        let Some(kind) = table.optional("type", |text| one_of(&types, text))? else {
            let names = TYPES.iter().map(|kind| format!("{:?}", kind.name)).join(" or ");
            return Err(table.problem(format!("`type` is missing; add type = {names}")));
        };
        table.allow_only(&[kind.backend_keys, &COMMON_KEYS].concat())?;
        let defaults = OriginOptions::new(name);
        let timeout = table.optional("timeout", values::delay)?.unwrap_or(defaults.timeout);
        let max_loads =
            table.optional("max_loads", values::number(1..=MOST_LOADS))?.unwrap_or(kind.max_loads);
        let (memory, has_http) = (settings.memory(), settings.http.is_some());
        let origin =
            (kind.read)(table, &BackendSetup { name, folder, timeout, max_loads, memory, has_http })?;
        Ok(Backend { limits: OriginOptions { timeout, max_loads, ..defaults }, kind, origin })
    }
}
