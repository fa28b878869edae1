//! Describing a branch's caches for `explain()`.

use super::CachePoint;
use crate::pipeline::Program;

impl CachePoint {
    fn explain(&self) -> String {
        let label = self.collection.label();
        let what = match label.steps.last().and_then(|transform| transform.split('(').next()) {
            _ if self.bytes.is_some() => "the remote files as they are".into(),
            Some(transform) if self.is_frozen => {
                format!("samples after {transform}, with frozen random parameters")
            }
            Some(transform) => format!("samples after {transform}"),
            None => "samples as they are read".into(),
        };
        let has_folder = self.collection.cache().dirs().iter().any(Option::is_some);
        let life = if label.persists || !has_folder {
            ""
        } else {
            "; only for this run, without version= or ttl="
        };
        format!("{what}{life}")
    }
}

impl Program {
    pub(crate) fn explain_caches(&self) -> Vec<String> {
        let Some(auto) = &self.branch.auto else {
            return self.branch.cache_points().map(CachePoint::explain).collect();
        };
        let choice = match auto.recall() {
            None => "to be chosen at the first sample".into(),
            Some(Some(at)) if auto.cache_points[at].1.collection.is_random() => {
                "nothing, since a transform gave two different results for one sample".into()
            }
            Some(Some(at)) => auto.cache_points[at].1.explain(),
            Some(None) if auto.cache_points.is_empty() => "nothing".into(),
            Some(None) => "nothing, since that would save no time".into(),
        };
        let end = auto.end.as_ref().map(|why| format!("  it could go no further: {why}"));
        std::iter::once(format!("auto: {choice}")).chain(end).collect()
    }
}
