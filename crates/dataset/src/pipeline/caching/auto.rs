//! Choosing where in a branch to cache, by timing a few samples at every allowed cache point.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use feedline_cache::{Cache, Hit, Question};
use feedline_core::{Access, Context, Fault, FilesRead, Step, Value, lower_median};

use super::point::{objection, transforms_of};
use super::{BranchShare, CacheLayer, CachePoint, Input, RowKey};
use crate::pipeline::chain::Chain;
use crate::pipeline::{Branch, Edit, Program, Row};

/// The trial ends after this time if three samples are measured, so that the median ignores one
/// whose thread was descheduled. With fewer, it ends after eight times as long.
const TRIAL_TIME: Duration = Duration::from_millis(250);
/// Work of more seconds than this is timed only once, unless it leaves seek indexes.
const MAX_REPEAT: f64 = 5e-3;
/// A cache point must save this many seconds per sample, and this fraction, more than any earlier
/// one.
const MIN_SAVING: f64 = 20e-6;
const MIN_SHARE: f64 = 0.1;
/// Prefetching hides a server's latency, so only the bytes count. These are seconds per byte.
const REMOTE_READ: f64 = 1e-8;
const MEMORY_READ: f64 = 1e-10;
const UNDECIDED: usize = usize::MAX;

/// An automatic cache, with the points at which it might cache a branch.
pub struct AutoCache {
    pub cache: Arc<Cache>,
    /// Each with the number of stages that come before it.
    pub cache_points: Vec<(usize, Arc<CachePoint>)>,
    /// Why there are no later ones.
    pub end: Option<String>,
    share: BranchShare,
    /// One more than the number of the chosen cache point, or 0 for none.
    choice: AtomicUsize,
}

pub struct Candidate {
    pub layer: CacheLayer,
    /// The transforms since the previous candidate.
    pub chain: Chain,
}

/// The measurements of one sample at one cache point.
struct Measure {
    entry: Arc<Hit>,
    bytes: f64,
    bytes_read: f64,
    /// The seconds that the rest of the pipeline takes, as far as any cache point could save them.
    rest: f64,
    /// Whether the preceding transform has read a file from a server.
    has_fetched: bool,
}

struct Measured {
    key: RowKey,
    uncached: f64,
    measures: Vec<Measure>,
}

impl AutoCache {
    pub fn new(cache: &Arc<Cache>, branch: &Branch, share: &BranchShare) -> Self {
        let why_not = |transform: &Step| {
            let problem = match transform {
                Step::Callable(callable)
                    if callable.is_source() && cache.options().version.is_none() =>
                {
                    "may be random or change, unless the cache has a version"
                }
                Step::Callable(_) => {
                    objection(transform).and(Some("is not an fl.pure with a version"))?
                }
                _ => objection(transform).and(Some("is random"))?,
            };
            Some(format!("{} {problem}", transform.name()))
        };
        let refusal = branch.source.constraints().objection;
        let allowed = |len: &usize| {
            refusal.is_none()
                && transforms_of(&branch.edits[..*len])
                    .all(|transform| why_not(transform).is_none())
        };
        let after_transforms = (1..=branch.deferred_start())
            .filter(|&len| matches!(branch.edits[len - 1], Edit::Step(_)));
        // Before the items of a Python dataset, there are only their numbers.
        let is_source = |transform: &Step| matches!(transform, Step::Callable(callable) if callable.is_source());
        let first = (!transforms_of(&branch.edits).any(is_source)).then_some(0);
        let point = |len| {
            let point =
                CachePoint::new(cache, &*branch.source, &branch.edits[..len], share, false)?;
            Some((len, point))
        };
        let lens = first
            .into_iter()
            .chain(after_transforms)
            .take_while(allowed)
            .filter(|&len| !splits_fused_ops(&branch.edits[..len]));
        let cache_points = lens.filter_map(point).collect();
        let end =
            refusal.map(Into::into).or_else(|| transforms_of(&branch.edits).find_map(why_not));
        Self {
            cache: cache.clone(),
            cache_points,
            end,
            share: share.clone(),
            choice: UNDECIDED.into(),
        }
    }

    fn question(&self) -> Question<'_> {
        self.cache.question(self.cache_points.iter().map(|(_, point)| &point.collection).collect())
    }

    /// The chosen cache point, if this process knows the decision. `Some(None)` means no caching.
    #[inline]
    pub fn choice(&self) -> Option<Option<usize>> {
        Some(self.choice.load(Relaxed))
            .filter(|&choice| choice != UNDECIDED)
            .map(|choice| choice.checked_sub(1))
    }

    /// Like `choice`, but also finds the decision of another process or an earlier run.
    pub fn recall(&self) -> Option<Option<usize>> {
        self.choice().or_else(|| self.question().answer().inspect(|&choice| self.settle(choice)))
    }

    fn settle(&self, choice: Option<usize>) {
        self.choice.store(choice.map_or(0, |at| at + 1), Relaxed);
    }
}

/// Whether a cache after `edits` would separate an op from one that it must be fused with.
fn splits_fused_ops(edits: &[Edit]) -> bool {
    let ops = edits.iter().filter_map(Edit::op);
    ops.fold(None, |awaited, op| op.fuses_until().or(awaited.filter(|&name| name != op.name())))
        .is_some()
}

fn timed(work: impl FnOnce() -> Result<(), Fault>) -> Result<f64, Fault> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}

/// A first run also pays for fresh buffers, and has no seek indexes yet.
fn timed_as_in_later_epochs(
    cx: &mut Context,
    mut work: impl FnMut(&mut Context) -> Result<(), Fault>,
) -> Result<f64, Fault> {
    let seek_indexes = cx.seek_indexes.insert(Arc::default()).clone();
    seek_indexes.set_room(usize::MAX);
    let first = timed(|| work(cx))?;
    let is_repeated = seek_indexes.bytes() > 0 || first < MAX_REPEAT;
    let best = if is_repeated { timed(|| work(cx))?.min(first) } else { first };
    cx.seek_indexes = None;
    Ok(best)
}

impl Program {
    /// Runs the trial and decides. `own` is the row that the caller is about to load, if known.
    #[cold]
    pub(super) fn choose(&self, auto: &AutoCache, own: Option<u64>) -> Option<usize> {
        let source = &self.branch.source;
        let mut question = auto.question();
        let examples = &auto.share.examples;
        // Whatever it saves, a second run should not fetch the data again.
        let fallback = (source.storage().has_remote_files()
            || source.storage().access() == Access::Objects)
            .then_some(0)
            .filter(|_| !auto.cache_points.is_empty());
        let may_try_others = question.begin_trial();
        let samples =
            if question.answer().is_some() || fallback.is_some() && auto.cache_points.len() == 1 {
                Vec::new()
            } else if may_try_others {
                self.run_trial(auto)
            } else {
                // A timeout or a crash is then attributed to the right sample, and another one tries
                // again.
                vec![self.measure(auto, own.or(examples.last().copied())?).ok()?]
            };
        let choice = question.settle(self.best_point(auto, &samples, fallback), |at| {
            let layer = &self.candidates[at].layer;
            for sample in samples.iter().filter(|_| layer.point.bytes.is_none()) {
                let claim = layer.key(sample.key).and_then(|key| layer.point.collection.offer(key));
                if let Some((claim, measure)) = claim.zip(sample.measures.get(at)) {
                    claim.store_copy(&measure.entry);
                }
            }
        });
        auto.settle(choice);
        self.route_bytes();
        choice
    }

    fn run_trial(&self, auto: &AutoCache) -> Vec<Measured> {
        let started = Instant::now();
        let mut samples = Vec::new();
        for &row in &auto.share.examples {
            // A bad sample is reported when its own turn comes.
            samples.extend(self.measure(auto, row).ok());
            if started.elapsed() > TRIAL_TIME * if samples.len() < 3 { 8 } else { 1 } {
                break;
            }
        }
        samples
    }

    fn best_point(
        &self,
        auto: &AutoCache,
        samples: &[Measured],
        fallback: Option<usize>,
    ) -> Option<usize> {
        let measures = samples.iter().map(|sample| sample.measures.len()).min().unwrap_or(0);
        let has_fetched =
            |&at: &usize| samples.iter().any(|sample| sample.measures[at].has_fetched);
        let mut choice = (0..measures).rfind(has_fetched).or(fallback);
        let mut best = 0.0;
        for at in choice.unwrap_or(0)..measures {
            let (saving, uncached) = self.saving(auto, at, samples);
            if choice == Some(at) || saving > best + MIN_SAVING.max(MIN_SHARE * (uncached - best)) {
                (choice, best) = (Some(at), saving);
            }
        }
        choice
    }

    /// The seconds that the cache point `at` would save per sample, and what one takes uncached.
    fn saving(&self, auto: &AutoCache, at: usize, samples: &[Measured]) -> (f64, f64) {
        let mean = |of: fn(&Measure) -> f64| {
            samples.iter().map(|sample| of(&sample.measures[at])).sum::<f64>()
                / samples.len() as f64
        };
        let used = mean(|measure| measure.bytes_read);
        let size = mean(|measure| measure.bytes);
        let collection = &auto.cache_points[at].1.collection;
        let total = size * auto.share.rows as f64;
        let [in_memory, on_disk] =
            collection.capacity().map(|bytes| bytes as f64 * auto.share.fraction);
        let is_in_memory =
            on_disk == 0.0 || auto.cache.options().memory.is_some() && total <= in_memory;
        let read = if is_in_memory {
            used * MEMORY_READ
        } else {
            collection.price_on_disk(used, size, total)
        };
        let median =
            |of: &dyn Fn(&Measured) -> f64| lower_median(samples.iter().map(of)).unwrap_or(0.0);
        let saved = median(&|sample| sample.uncached - sample.measures[at].rest) - read;
        let uncached = median(&|sample| sample.uncached);
        (saved * ((in_memory + on_disk) / total).min(1.0), uncached)
    }

    /// Only native transforms run more than once, and only as far as the next callable.
    fn measure(&self, auto: &AutoCache, number: u64) -> Result<Measured, Fault> {
        let source = &*self.branch.source;
        let mut cx = Context::default();
        let mut row = Row::default();
        let key = self.key_of(number)?;
        cx.sample_seed = key.key_hash;
        let mut read = timed(|| self.read(number, &mut cx, &mut row))?;
        let is_lazy = row.values.iter().any(|value| matches!(value, Value::Stored(_)));
        let raw_bytes = source
            .size(number)
            .unwrap_or_else(|| row.values.iter().map(|value| value.byte_len() as u64).sum());
        if source.storage().is_remote() {
            read = raw_bytes as f64 * REMOTE_READ;
        } else if source.storage().access() == Access::Blocks {
            read /= source.blocks().first().map_or(1, |block| block.rows) as f64;
        } else if source
            .files()
            .local_file(number)
            .is_some_and(|file| auto.cache.shares_disk_with(&file))
        {
            // Readahead hides the wait for a cold file, and a cached copy would have the same wait.
            // If the bytes are passed on unchanged, there is nothing else for a copy to save.
            let is_bulk = |value: &Value| 2 * value.byte_len() as u64 >= raw_bytes;
            let is_plain =
                row.values.iter().any(|value| matches!(value, Value::Bytes(_)) && is_bulk(value));
            read = if is_plain { 0.0 } else { timed(|| self.read(number, &mut cx, &mut row))? };
        }
        let asks_servers = self.candidates[0].layer.asks_servers();
        cx.files_read = Some(FilesRead { asks_servers, files: Vec::new() });
        let mut measures = Vec::new();
        let mut calls = Vec::new();
        let mut cost = read;
        for Candidate { layer, chain } in &self.candidates {
            let known = cx.files_read.as_ref().map_or(0, |read| read.files.len());
            let seconds = timed(|| chain.run(&mut row, &mut cx, None))?;
            let mut files = cx.files_read.iter().flat_map(|read| &read.files[known..]);
            let access = source.schema().home.0.as_deref();
            let has_fetched = access.is_some_and(|own| {
                files.any(|file| own.is_remote(file.root.as_deref(), &file.path))
            });
            cost += seconds;
            let Ok(packed) = layer.pack(&row, &cx) else { break };
            let entry = packed.to_hit(Duration::from_secs_f64(cost))?;
            let bytes = packed.bytes() as f64;
            let mut again = Context::default();
            let mut other = Row::default();
            again.sample_seed = cx.sample_seed;
            again.table_folder.clone_from(&cx.table_folder);
            let mut bytes_read = 0;
            let rest = timed_as_in_later_epochs(&mut again, |cx| {
                let before = entry.bytes_read();
                layer.restore(&entry, source, &Input::Unread(number), cx, &mut other)?;
                layer.rest.run_head(&mut other, cx, None)?;
                bytes_read = entry.bytes_read() - before;
                Ok(())
            })?;
            calls.push((!chain.callables.is_empty()).then_some(seconds));
            measures.push(Measure {
                bytes_read: bytes_read as f64,
                entry,
                bytes,
                rest,
                has_fetched,
            });
            row.reopen();
        }
        // A cache point's `rest` also includes the callables that follow its own native transforms.
        let mut beyond = 0.0;
        for (measure, call) in measures.iter_mut().zip(calls).rev() {
            measure.rest += beyond;
            beyond = call.map_or(beyond, |seconds| seconds + measure.rest);
        }
        // A crop may avoid most of the reading, so the uncached pipeline is timed as it really
        // runs.
        let uncached =
            match measures.first().filter(|_| self.candidates[0].chain.is_empty() && !is_lazy) {
                Some(raw) => read + raw.rest,
                None if self.whole.head.is_empty() && !is_lazy => read + beyond,
                None => {
                    timed_as_in_later_epochs(&mut cx, |cx| {
                        self.read(number, cx, &mut row)?;
                        self.whole.run_head(&mut row, cx, None)
                    })? + beyond
                }
            };
        Ok(Measured { key, uncached, measures })
    }
}
