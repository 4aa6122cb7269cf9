//! `type = "directory"`: files under a folder.

mod files;

use std::path::PathBuf;

pub use self::files::DirectoryBackend;
use super::{BackendSetup, ObjectNames, Origin, OriginType, RouteSetup, RouteSource};
use crate::document::{Result, Table, values};

pub(super) const TYPE: OriginType = OriginType {
    name: "directory",
    backend_keys: &["path"],
    route_keys: ObjectNames::KEYS,
    route_advice: ObjectNames::ADVICE,
    max_loads: 64,
    read,
};

struct Directory(PathBuf);

fn read(table: &Table, backend: &BackendSetup) -> Result<Box<dyn Origin>> {
    let path = backend.folder.join(table.require("path", "data")?.parse(values::not_empty)?);
    Ok(Box::new(Directory(path.components().collect())))
}

impl Origin for Directory {
    fn location(&self) -> String {
        self.0.display().to_string()
    }

    fn add_route(&mut self, table: &Table, route: &RouteSetup) -> Result<RouteSource> {
        let names = ObjectNames::read(table, route.key)?;
        if route.watch {
            return Err(
                table.problem_at("watch", "a directory has no change feed; remove this, and rely on `ttl`")
            );
        }
        Ok(RouteSource::new(DirectoryBackend::new(self.0.clone(), names.clone()), names))
    }
}
