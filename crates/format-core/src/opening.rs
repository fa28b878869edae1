//! What the formats share while they open shards.

use std::sync::Arc;

use feedline_core::{Error, Fault, Result, Schema};
use feedline_store::sharded::Shard;
use feedline_store::{Address, Metadata, Object, Origin, Replicas};

use crate::compression::Expansion;
use crate::options::ReadOptions;

pub type Opened = (Schema, Vec<Box<dyn Shard>>);

/// What the paths of a table's files have settled of the `where` condition.
#[derive(Clone, Default)]
pub struct Pruning {
    /// The partition keys. Comparisons of these hold for all rows of the files that were opened.
    pub keys: Vec<String>,
    /// Whether they hold for no file, so that one was opened only for its schema.
    pub matches_nothing: bool,
}

#[derive(Clone)]
pub struct Opening<'a> {
    pub options: &'a ReadOptions,
    /// The folder that the objects' names start from.
    pub root: Address,
    /// For each path that was opened, the folder that it is or lies in.
    pub folders: Vec<Address>,
    pub origin: Origin,
    /// That folder and its mirrors, if it has any.
    pub replicas: Option<Arc<Replicas>>,
    /// The folder of a COCO file's images, if it was given.
    pub images: Option<Address>,
    /// The classes of all splits, if one has been chosen.
    pub classes: Option<Vec<String>>,
    pub metadata: Option<Metadata>,
    pub pruning: Pruning,
    /// Whether a damaged shard is left out, and not an error.
    pub is_lenient: bool,
    /// The name of each that was, and what is wrong with it.
    pub damaged: Vec<(String, String)>,
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

impl<'a> Opening<'a> {
    pub fn new(options: &'a ReadOptions, root: Address, origin: Origin) -> Self {
        let (damaged, notes, problems) = Default::default();
        Self {
            options,
            root,
            origin,
            folders: Vec::new(),
            replicas: None,
            images: None,
            classes: None,
            metadata: None,
            pruning: Pruning::default(),
            is_lenient: options.skip_incomplete || options.tolerates_damage,
            damaged,
            notes,
            problems,
        }
    }

    /// Does `work` under other options, and keeps what it reports.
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

    pub fn expansion(&self) -> Expansion {
        self.options.expansion()
    }

    pub fn columns(&self) -> Option<&'a [String]> {
        self.options.columns.as_deref()
    }

    /// The objects whose index could be made, each with it. There is at least one.
    pub fn sound<T>(
        &mut self,
        objects: &[Arc<Object>],
        indexes: Vec<Result<T, Fault>>,
    ) -> Result<Vec<(Arc<Object>, T)>> {
        self.options.progress.check()?;
        let mut sound = Vec::new();
        for (object, index) in objects.iter().zip(indexes) {
            let told = |fault: &Fault| format!("{}: {}", object.place(), fault.reason());
            match index {
                Ok(index) => sound.push((object.clone(), index)),
                Err(fault) if self.is_lenient && fault.is_bad_data() => {
                    self.damaged.push((object.name.clone(), told(&fault)))
                }
                Err(fault) if fault.is_bad_data() => return Err(Error::BadData(told(&fault))),
                Err(fault) => return Err(Error::Source(told(&fault))),
            }
        }
        match self.damaged.first() {
            Some((_, why)) if sound.is_empty() => Err(Error::BadData(why.clone())),
            _ => Ok(sound),
        }
    }
}
