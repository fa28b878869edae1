//! Adding a cache to a dataset.

use std::collections::{HashMap, HashSet};
use std::slice;
use std::sync::Arc;

use feedline_cache::{Cache, CacheOptions, CacheStats, Machine, Ticket};
use feedline_core::{Access, Progress, Result, Source};

use super::Dataset;
use crate::machine;
use crate::pipeline::{Auto, Edit, Mark, Pipeline, Share};

/// So many indices, and so many more for each branch, show how a dataset is made up.
const PROBES: u64 = 4096;
const PROBES_PER_BRANCH: u64 = 16;
const EXAMPLES: usize = 8;

/// A cache for about `entries` samples. With a `ticket` that is still good, it is that one.
/// `most_memory` limits its default budget.
#[doc(hidden)]
pub fn new_cache(
    options: &CacheOptions,
    is_automatic: bool,
    entries: u64,
    most_memory: Option<u64>,
    ticket: Option<Ticket>,
) -> Result<Arc<Cache>> {
    let (memory, default_budget) = (
        machine::allowed_memory() as u64,
        (machine::default_memory() as u64).min(most_memory.unwrap_or(u64::MAX)),
    );
    Cache::new(
        options,
        is_automatic,
        entries,
        Machine {
            memory,
            default_budget,
            ranks: machine::local_ranks() as u64,
            cores: machine::workers(None)?,
        },
        ticket,
    )
}

/// Why a change of `source` could go unseen.
fn why_unversioned(source: &dyn Source) -> &'static str {
    match (source.summary().format, source.is_remote()) {
        ("sql", _) => "a database does not say when its rows change",
        ("parquet" | "arrow", false) => {
            "its rows name other files by their paths, and a change to those would not be seen"
        }
        ("parquet" | "arrow", true) => {
            "its rows name other files by their paths, or its server sends neither an ETag nor a \
             modification time, so a change would not be seen"
        }
        ("coco", true) => "a change to its remote images would not be seen",
        (_, true) => {
            "its server sends neither an ETag nor a modification time, so a change would not be seen"
        }
        (_, false) => "it is read as arrays, in which a change would not be seen",
    }
}

impl Dataset {
    /// The same samples, each of which is made only once and then kept.
    ///
    /// Fails if a step before it is random, unless the options allow that.
    pub fn cache(&self, options: &CacheOptions) -> Result<Self> {
        self.cached_in(new_cache(options, false, self.len(), None, None)?)
    }

    /// The same with any cache. An automatic one leaves the parts that have their own as they are.
    #[doc(hidden)]
    pub fn cached_in(&self, cache: Arc<Cache>) -> Result<Self> {
        Self::derived(slice::from_ref(self), &Progress::default(), move |parts, _| {
            let (whole, mut branches) = (&parts[0], Vec::new());
            for (program, share) in whole.pipeline.programs.iter().zip(whole.shares()) {
                let mut branch = program.branch.clone();
                if !cache.is_automatic() {
                    let mark = Mark::at_end(&cache, &branch, &share)?;
                    // Otherwise a sample would wait for its own claim.
                    branch.edits.retain(|edit| match (edit, &mark) {
                        (Edit::Cache(old), Some(new)) => {
                            !old.collection.is_same_as(&new.collection)
                        }
                        _ => true,
                    });
                    branch.edits.extend(mark.map(Edit::Cache));
                } else if !program.has_cache() {
                    branch.auto = Some(Arc::new(Auto::new(&cache, &branch, &share)));
                }
                branches.push(branch);
            }
            let pipeline = Arc::new(Pipeline::compile(branches)?);
            pipeline.programs.iter().for_each(|program| program.route_bytes());
            Ok(Self {
                pipeline,
                caches: [&whole.caches[..], slice::from_ref(&cache)].concat(),
                ..whole.clone()
            })
        })
    }

    /// For each branch, the indices that it has among an even spread of the dataset's.
    pub(super) fn indices_by_branch(&self) -> Vec<Vec<u64>> {
        let (len, programs) = (self.len(), &self.pipeline.programs);
        let probes = len.min(PROBES + PROBES_PER_BRANCH * programs.len() as u64);
        let mut found = vec![Vec::new(); programs.len()];
        for index in (0..probes)
            .map(|probe| (u128::from(probe) * u128::from(len) / u128::from(probes)) as u64)
        {
            found[self.locate(index).branch].push(index);
        }
        found
    }

    fn shares(&self) -> Vec<Share> {
        let (len, programs) = (self.len(), &self.pipeline.programs);
        let found = self.indices_by_branch();
        let probes: usize = found.iter().map(Vec::len).sum();
        let mut places = HashMap::<String, usize>::new();
        let share = |(branch, indices): (usize, Vec<u64>)| {
            let (source, fraction) =
                (&programs[branch].branch.source, indices.len() as f64 / probes.max(1) as f64);
            // Rows that are far apart would each cost a block.
            let examples: Vec<u64> =
                match indices.first().filter(|_| source.access() > Access::Objects) {
                    Some(&first) => (first..len).take(EXAMPLES).collect(),
                    None => indices.iter().copied().step_by(indices.len() / EXAMPLES + 1).collect(),
                };
            let examples = examples
                .into_iter()
                .map(|index| self.locate(index))
                .filter(|at| at.branch == branch);
            let rows = ((fraction * len as f64).ceil() as u64).min(source.rows()).max(1);
            let twin = *places.entry(source.identity().place).and_modify(|n| *n += 1).or_default();
            Share { twin, rows, fraction, examples: examples.map(|at| at.row).collect() }
        };
        found.into_iter().enumerate().map(share).collect()
    }

    /// The caches of all `parts`, each once.
    pub(super) fn caches_of(parts: &[Dataset]) -> Vec<Arc<Cache>> {
        let mut seen = HashSet::new();
        parts
            .iter()
            .flat_map(|part| &part.caches)
            .filter(|cache| seen.insert(Arc::as_ptr(cache)))
            .cloned()
            .collect()
    }

    pub(crate) fn caches(&self) -> &[Arc<Cache>] {
        &self.caches
    }

    /// What its caches have done, if it has any.
    #[doc(hidden)]
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.caches.iter().map(|cache| cache.stats()).reduce(CacheStats::and)
    }

    /// What its caches have to tell. Each tells once.
    #[doc(hidden)]
    pub fn take_cache_warnings(&self) -> impl Iterator<Item = String> {
        self.caches.iter().filter_map(|cache| cache.take_warning())
    }

    /// Notes that its caches were filled on purpose. If they cannot outlive this process, it says why.
    #[doc(hidden)]
    pub fn mark_as_warmed(&self) -> std::result::Result<(), &'static str> {
        for program in &self.pipeline.programs {
            for mark in program.marks() {
                if !mark.collection.label().persists {
                    return Err(why_unversioned(&*program.branch.source));
                }
                mark.collection.mark_as_warmed();
            }
        }
        Ok(())
    }

    /// Where each branch is cached, in words.
    #[doc(hidden)]
    pub fn explain_caches(&self) -> Vec<String> {
        crate::report::distinct(
            self.pipeline.programs.iter().map(|program| program.explain_caches()),
        )
        .concat()
    }
}
