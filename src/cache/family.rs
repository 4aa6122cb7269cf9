//! A route with no origin. Its keys are plain memcached's, so it has figures and rules but nothing to run.

use super::route::counters_of;
use super::{FamilyOptions, Health, RouteReport};
use crate::store::{RouteId, Rules, Totals};

pub struct NamedFamily {
    pub id: RouteId,
    pub options: FamilyOptions,
}

impl NamedFamily {
    pub fn rules(&self) -> Rules {
        let FamilyOptions { key, reserve, compress, .. } = self.options.clone();
        Rules { reserve, compress, ..Rules::family(self.id, key) }
    }

    pub fn report(&self, totals: &Totals) -> RouteReport {
        let FamilyOptions { name, compress, .. } = self.options.clone();
        let report = RouteReport { name, compress, health: Health::Ok, ..RouteReport::default() };
        report.with_stored(&counters_of(totals, self.id))
    }
}
