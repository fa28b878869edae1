//! The context in which a format opens its shards: options in, notes and problems out.

use std::sync::Arc;

use feedline_core::{Error, Fault, Result, Schema};
use feedline_store::sharded::Shard;
use feedline_store::{Address, Metadata, Object, Origin, Replicas};

use crate::options::ReadOptions;

pub type Opened = (Schema, Vec<Box<dyn Shard>>);

/// The part of the `where` condition that Hive partition paths have already decided.
#[derive(Clone, Default)]
pub struct Pruning {
    /// The partition keys. Comparisons on these are true for every row of the opened files.
    pub keys: Vec<String>,
    /// Whether no file matched, so that one was opened only for its schema.
    pub matches_nothing: bool,
}

#[derive(Clone)]
pub struct Opening<'a> {
    pub options: &'a ReadOptions,
    /// The folder that the objects' names are relative to.
    pub root: Address,
    /// For each opened path, the folder itself or the file's parent.
    pub folders: Vec<Address>,
    pub origin: Origin,
    /// The root and its mirrors, if it has any.
    pub replicas: Option<Arc<Replicas>>,
    /// The folder of a COCO file's images, if it was given.
    pub images: Option<Address>,
    /// The classes of all splits, if one has been chosen.
    pub classes: Option<Vec<String>>,
    pub metadata: Option<Metadata>,
    pub pruning: Pruning,
    /// Whether a corrupt shard is skipped, rather than an error.
    pub is_lenient: bool,
    /// The name of each skipped shard, and the reason.
    pub damaged: Vec<(String, String)>,
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

impl<'a> Opening<'a> {
    /// Runs `work` with other options, and keeps the notes and problems that it reports.
    pub fn with_options<T>(
        &mut self,
        options: &ReadOptions,
        work: impl FnOnce(&mut Opening<'_>) -> T,
    ) -> T {
        let mut inner = Opening { options, ..self.clone() };
        let result = work(&mut inner);
        self.damaged = inner.damaged;
        self.notes = inner.notes;
        self.problems = inner.problems;
        result
    }

    pub fn columns(&self) -> Option<&'a [String]> {
        self.options.columns.as_deref()
    }

    /// Pairs each object with its index, skipping corrupt ones if lenient. Fails if none is left.
    pub fn sound<T>(
        &mut self,
        objects: &[Arc<Object>],
        indexes: Vec<Result<T, Fault>>,
    ) -> Result<Vec<(Arc<Object>, T)>> {
        self.options.progress.check()?;
        let mut valid = Vec::new();
        for (object, index) in objects.iter().zip(indexes) {
            match index {
                Ok(index) => valid.push((object.clone(), index)),
                Err(fault) if self.is_lenient && fault.is_bad_data() => {
                    let reason = format!("{}: {}", object.place(), fault.reason());
                    self.damaged.push((object.name.clone(), reason));
                }
                Err(fault) => return Err(open_failure(&object.place(), &fault)),
            }
        }
        match self.damaged.first() {
            Some((_, reason)) if valid.is_empty() => Err(Error::BadData(reason.clone())),
            _ => Ok(valid),
        }
    }
}

/// The error for a `fault` at `location`: bad data if the file is corrupt, else a source error.
pub fn open_failure(location: &str, fault: &Fault) -> Error {
    let message = format!("{location}: {}", fault.reason());
    if fault.is_bad_data() { Error::BadData(message) } else { Error::Source(message) }
}
