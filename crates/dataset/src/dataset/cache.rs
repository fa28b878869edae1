//! Adding a cache to a dataset.

use std::collections::{HashMap, HashSet};
use std::slice;
use std::sync::Arc;

use feedline_cache::{Cache, CacheOptions, CacheStats, Machine, SharedHandle};
use feedline_core::{Access, Result, Source, machine};

use super::Dataset;
use super::views::CachingView;
use crate::pipeline::{AutoCache, BranchShare, CachePoint, Edit, Pipeline};

/// A dataset's composition is estimated from this many indices, plus some for each branch.
const PROBES: u64 = 4096;
const PROBES_PER_BRANCH: u64 = 16;
const EXAMPLES: usize = 8;

/// Creates a cache for about `entries` samples, or returns the one that `handle` refers to if that
/// is still valid. `max_memory` limits its default budget.
pub fn new_cache(
    options: &CacheOptions,
    is_automatic: bool,
    entries: u64,
    max_memory: Option<u64>,
    handle: Option<SharedHandle>,
) -> Result<Arc<Cache>> {
    let memory = machine::allowed_memory() as u64;
    let default_budget = (machine::default_memory() as u64).min(max_memory.unwrap_or(u64::MAX));
    let ranks = machine::local_ranks() as u64;
    let machine = Machine { memory, default_budget, ranks, cores: machine::workers(None)? };
    Cache::new(options, is_automatic, entries, machine, handle)
}

/// Why a change to `source` could go unnoticed.
fn why_unversioned(source: &dyn Source) -> &'static str {
    match (source.summary().format, source.storage().is_remote()) {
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
    /// The same samples, each of which is computed once and then cached.
    ///
    /// `options` sets the budgets in memory and on disk, and when entries expire. Transforms that
    /// are added later run in every epoch, so put the random ones there.
    ///
    /// Fails if a transform before it is random, unless `options.allow_random` is set.
    pub fn cache(&self, options: &CacheOptions) -> Result<Self> {
        self.caching().cached_in(new_cache(options, false, self.len(), None, None)?)
    }

    /// Evenly spaced indices of the dataset, grouped by their branch.
    pub(super) fn indices_by_branch(&self) -> Vec<Vec<u64>> {
        let branches = self.pipeline.programs.len();
        let mut found = vec![Vec::new(); branches];
        for index in self.spaced_indices(PROBES + PROBES_PER_BRANCH * branches as u64) {
            found[self.locate(index).branch].push(index);
        }
        found
    }

    /// At most `count` evenly spaced indices.
    pub(super) fn spaced_indices(&self, count: u64) -> impl Iterator<Item = u64> {
        let len = u128::from(self.len());
        let count = len.min(count.into());
        (0..count).map(move |number| (number * len / count) as u64)
    }

    fn shares(&self) -> Vec<BranchShare> {
        let len = self.len();
        let programs = &self.pipeline.programs;
        let found = self.indices_by_branch();
        let probes: usize = found.iter().map(Vec::len).sum();
        let mut places = HashMap::<String, usize>::new();
        let share = |(branch, indices): (usize, Vec<u64>)| {
            let source = &programs[branch].branch.source;
            let fraction = indices.len() as f64 / probes.max(1) as f64;
            // Rows that are far apart would each cost a block.
            let examples: Vec<u64> =
                match indices.first().filter(|_| source.storage().access() > Access::Objects) {
                    Some(&first) => (first..len).take(EXAMPLES).collect(),
                    None => indices.iter().copied().step_by(indices.len() / EXAMPLES + 1).collect(),
                };
            let located = examples.into_iter().map(|index| self.locate(index));
            let examples = located.filter(|at| at.branch == branch);
            let rows = ((fraction * len as f64).ceil() as u64).min(source.rows()).max(1);
            let twin = *places.entry(source.identity().place).and_modify(|n| *n += 1).or_default();
            BranchShare { twin, rows, fraction, examples: examples.map(|at| at.row).collect() }
        };
        found.into_iter().enumerate().map(share).collect()
    }

    /// The caches of all `parts`, each once.
    pub(super) fn caches_of(parts: &[Dataset]) -> Vec<Arc<Cache>> {
        let mut seen = HashSet::new();
        let caches = parts.iter().flat_map(|part| &part.caches);
        caches.filter(|cache| seen.insert(Arc::as_ptr(cache))).cloned().collect()
    }
}

impl<'a> CachingView<'a> {
    /// The dataset with `cache` added. An automatic one skips the branches that already have a
    /// cache.
    pub fn cached_in(self, cache: Arc<Cache>) -> Result<Dataset> {
        self.0.derive_with(move |whole| {
            let mut branches = Vec::new();
            for (program, share) in whole.pipeline.programs.iter().zip(whole.shares()) {
                let mut branch = program.branch.clone();
                if !cache.is_automatic() {
                    let point = CachePoint::at_end(&cache, &branch, &share)?;
                    // An older point of the same cache is dropped, or a sample would wait for its
                    // own claim.
                    branch.edits.retain(|stage| match (stage, &point) {
                        (Edit::Cache(old), Some(new)) => {
                            !old.collection.is_same_as(&new.collection)
                        }
                        _ => true,
                    });
                    branch.edits.extend(point.map(Edit::Cache));
                } else if !program.has_cache() {
                    branch.auto = Some(Arc::new(AutoCache::new(&cache, &branch, &share)));
                }
                branches.push(branch);
            }
            let pipeline = Arc::new(Pipeline::compile(branches)?);
            pipeline.programs.iter().for_each(|program| program.route_bytes());
            let caches = [&whole.caches[..], slice::from_ref(&cache)].concat();
            Ok(Dataset { pipeline, caches, ..whole.clone() })
        })
    }

    pub fn caches(self) -> &'a [Arc<Cache>] {
        &self.0.caches
    }

    /// The combined statistics of its caches, if it has any.
    pub fn cache_stats(self) -> Option<CacheStats> {
        self.0.caches.iter().map(|cache| cache.stats()).reduce(CacheStats::and)
    }

    /// Its caches' warnings. Each is returned only once.
    pub fn take_cache_warnings(self) -> impl Iterator<Item = String> {
        self.0.caches.iter().filter_map(|cache| cache.take_warning())
    }

    /// Records that its caches were warmed on purpose. Fails with the reason if they cannot outlive
    /// this process.
    pub fn set_warmed(self) -> std::result::Result<(), &'static str> {
        for branch in self.0.pipeline.branches() {
            for point in branch.cache_points() {
                if !point.collection.label().persists {
                    return Err(why_unversioned(&*branch.source));
                }
                point.collection.set_warmed();
            }
        }
        Ok(())
    }

    /// Lines for `explain()` on where each branch is cached.
    pub fn explain_caches(self) -> Vec<String> {
        let lines = self.0.pipeline.programs.iter().map(|program| program.explain_caches());
        feedline_core::units::distinct(lines).concat()
    }
}
