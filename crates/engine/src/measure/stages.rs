//! What a pipeline's timers stand for.

use feedline_core::{COLLATE, READ, Step};
use serde::Serialize;

use crate::pipeline::{Pipeline, objection, steps_of};

/// What a stage does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StageKind {
    /// Reading from the source, and waiting for it.
    Read,
    /// Looking in a cache, and adding to it.
    Cache,
    /// A native op.
    Op,
    /// User code.
    Callable,
    /// Filling and finishing batches.
    Collate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub timer: usize,
    pub name: String,
    pub kind: StageKind,
    /// Whether a cache could spare later epochs its work.
    pub is_cacheable: bool,
}

/// Whether `cache="auto"` would keep its results. Those of a Python dataset need a version.
pub fn is_cached_unasked(step: &Step) -> bool {
    objection(step).is_none() && !matches!(step, Step::Callable(callable) if callable.is_source())
}

impl Stage {
    /// All of `pipeline`, in the order in which they run.
    pub fn all_of(pipeline: &Pipeline) -> Vec<Stage> {
        let stage = |(timer, (position, name)): (usize, &(usize, String))| {
            let step = pipeline.branches().find_map(|branch| {
                let steps: Vec<&Step> = steps_of(&branch.edits).take(*position).collect();
                let own =
                    *steps.get(position.checked_sub(1)?).filter(|step| step.name() == name)?;
                Some((own, steps.iter().all(|step| is_cached_unasked(step))))
            });
            let (kind, is_cacheable) = match (timer, step) {
                (READ, _) => (StageKind::Read, true),
                (COLLATE, _) => (StageKind::Collate, false),
                (_, Some((Step::Op(_), is_fixed))) => (StageKind::Op, is_fixed),
                (_, Some((_, is_fixed))) => (StageKind::Callable, is_fixed),
                (_, None) => (StageKind::Cache, false),
            };
            Stage { timer, name: name.clone(), kind, is_cacheable }
        };
        let mut stages: Vec<Stage> = pipeline.timers.iter().enumerate().map(stage).collect();
        stages.sort_by_key(|stage| pipeline.timers[stage.timer].0);
        stages
    }
}
