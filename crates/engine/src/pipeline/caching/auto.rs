//! Choosing where in a branch to cache, by timing a few samples at every place that is allowed.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use feedline_cache::{Cache, Hit, Question};
use feedline_core::{Access, Context, Fault, FilesRead, Step, Value};

use super::mark::{objection, steps_of};
use super::{Input, Mark, RowKey, Share, Stop};
use crate::pipeline::stretch::Stretch;
use crate::pipeline::{Branch, Edit, Program, Row};

/// The trial ends after this with three samples measured, which outvote one whose thread was set
/// aside. With fewer, it ends after eight times as long.
const TRIAL_TIME: Duration = Duration::from_millis(250);
/// Work of more seconds is timed only once, unless it leaves shortcuts.
const LONGEST_REPEAT: f64 = 5e-3;
/// A place must save this many seconds a sample, and this share, more than any earlier one.
const LEAST_SAVING: f64 = 20e-6;
const LEAST_SHARE: f64 = 0.1;
/// Reading ahead hides a server's delay, so only its bytes count, at so many seconds each.
const REMOTE_READ: f64 = 1e-8;
const MEMORY_READ: f64 = 1e-10;
const UNDECIDED: usize = usize::MAX;

/// The places at which a branch might be cached.
pub struct Auto {
    pub cache: Arc<Cache>,
    /// Each after the number of edits that come before it.
    pub marks: Vec<(usize, Arc<Mark>)>,
    /// Why there are no later ones.
    pub end: Option<String>,
    share: Share,
    /// One more than the chosen mark's number, or 0 for none.
    choice: AtomicUsize,
}

pub struct Candidate {
    pub stop: Stop,
    /// From the candidate before it.
    pub step: Stretch,
}

/// One sample at one place.
struct Measure {
    entry: Arc<Hit>,
    bytes: f64,
    bytes_read: f64,
    /// The seconds from here on, as far as any place could save them.
    rest: f64,
    /// Whether the step before it has read a file from a server.
    has_fetched: bool,
}

struct Measured {
    key: RowKey,
    uncached: f64,
    places: Vec<Measure>,
}

impl Auto {
    pub fn new(cache: &Arc<Cache>, branch: &Branch, share: &Share) -> Self {
        let objects_to = |step: &Step| match step {
            Step::Callable(callable)
                if callable.is_source() && cache.options().version.is_none() =>
            {
                Some(format!(
                    "{} may be random or change, unless the cache has a version",
                    step.name()
                ))
            }
            Step::Callable(_) => {
                objection(step).map(|_| format!("{} is not an fl.pure with a version", step.name()))
            }
            _ => objection(step).map(|_| format!("{} is random", step.name())),
        };
        let refusal = branch.source.terms().objection;
        let allowed = |len: &usize| {
            refusal.is_none()
                && steps_of(&branch.edits[..*len]).all(|step| objects_to(step).is_none())
        };
        let after_steps =
            (1..=branch.departure()).filter(|&len| matches!(branch.edits[len - 1], Edit::Step(_)));
        // Before the items of a Python dataset, there are only their numbers.
        let is_source =
            |step: &Step| matches!(step, Step::Callable(callable) if callable.is_source());
        let first = (!steps_of(&branch.edits).any(is_source)).then_some(0);
        let mark = |len| {
            Some((len, Mark::new(cache, &*branch.source, &branch.edits[..len], share, false)?))
        };
        Self {
            cache: cache.clone(),
            marks: first
                .into_iter()
                .chain(after_steps)
                .take_while(allowed)
                .filter_map(mark)
                .collect(),
            end: refusal.map(Into::into).or_else(|| steps_of(&branch.edits).find_map(objects_to)),
            share: share.clone(),
            choice: AtomicUsize::new(UNDECIDED),
        }
    }

    fn question(&self) -> Question<'_> {
        self.cache.question(self.marks.iter().map(|(_, mark)| &mark.collection).collect())
    }

    /// The mark to use, if this process knows. It may be none.
    #[inline]
    pub fn choice(&self) -> Option<Option<usize>> {
        Some(self.choice.load(Relaxed))
            .filter(|&choice| choice != UNDECIDED)
            .map(|choice| choice.checked_sub(1))
    }

    /// The same, if another process or an earlier run has chosen.
    pub fn recall(&self) -> Option<Option<usize>> {
        self.choice().or_else(|| self.question().answer().inspect(|&choice| self.settle(choice)))
    }

    fn settle(&self, choice: Option<usize>) {
        self.choice.store(choice.map_or(0, |at| at + 1), Relaxed);
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2]
}

fn timed(work: impl FnOnce() -> Result<(), Fault>) -> Result<f64, Fault> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64())
}

/// A first run also pays for fresh buffers, and has no shortcuts yet.
fn timed_as_in_later_epochs(
    cx: &mut Context,
    mut work: impl FnMut(&mut Context) -> Result<(), Fault>,
) -> Result<f64, Fault> {
    let shortcuts = cx.shortcuts.insert(Arc::default()).clone();
    shortcuts.set_room(usize::MAX);
    let first = timed(|| work(cx))?;
    let is_repeated = shortcuts.bytes() > 0 || first < LONGEST_REPEAT;
    let best = if is_repeated { timed(|| work(cx))?.min(first) } else { first };
    cx.shortcuts = None;
    Ok(best)
}

impl Program {
    /// `own` is the row that the caller is to make, if it knows.
    #[cold]
    pub(super) fn choose(&self, auto: &Auto, own: Option<u64>) -> Option<usize> {
        let (source, mut question, examples) =
            (&self.branch.source, auto.question(), &auto.share.examples);
        // Whatever it saves, a second run should not fetch the data again.
        let fallback = (source.has_remote_files() || source.access() == Access::Objects)
            .then_some(0)
            .filter(|_| !auto.marks.is_empty());
        let may_try_others = question.begin_trial();
        let samples = if question.answer().is_some() || fallback.is_some() && auto.marks.len() == 1
        {
            Vec::new()
        } else if may_try_others {
            self.hold_trial(auto)
        } else {
            // A time-out or a crash is then blamed on the right sample, and another tries again.
            vec![self.measure(auto, own.or(examples.last().copied())?).ok()?]
        };
        let choice = question.settle(self.best_place(auto, &samples, fallback), |at| {
            let stop = &self.candidates[at].stop;
            for sample in samples.iter().filter(|_| stop.mark.bytes.is_none()) {
                let claim = stop.key(sample.key).and_then(|key| stop.mark.collection.offer(key));
                if let Some((claim, place)) = claim.zip(sample.places.get(at)) {
                    claim.store_copy(&place.entry);
                }
            }
        });
        auto.settle(choice);
        self.route_bytes();
        choice
    }

    fn hold_trial(&self, auto: &Auto) -> Vec<Measured> {
        let (started, mut samples) = (Instant::now(), Vec::new());
        for &row in &auto.share.examples {
            // A bad sample is reported when its own turn comes.
            samples.extend(self.measure(auto, row).ok());
            if started.elapsed() > TRIAL_TIME * if samples.len() < 3 { 8 } else { 1 } {
                break;
            }
        }
        samples
    }

    fn best_place(
        &self,
        auto: &Auto,
        samples: &[Measured],
        fallback: Option<usize>,
    ) -> Option<usize> {
        let places = samples.iter().map(|sample| sample.places.len()).min().unwrap_or(0);
        let has_fetched = |&at: &usize| samples.iter().any(|sample| sample.places[at].has_fetched);
        let (mut choice, mut best) = ((0..places).rfind(has_fetched).or(fallback), 0.0);
        for at in choice.unwrap_or(0)..places {
            let (saving, uncached) = self.saving(auto, at, samples);
            if choice == Some(at)
                || saving > best + LEAST_SAVING.max(LEAST_SHARE * (uncached - best))
            {
                (choice, best) = (Some(at), saving);
            }
        }
        choice
    }

    /// The seconds that the place `at` would save of an average sample, and what one takes without.
    fn saving(&self, auto: &Auto, at: usize, samples: &[Measured]) -> (f64, f64) {
        let mean = |of: fn(&Measure) -> f64| {
            samples.iter().map(|sample| of(&sample.places[at])).sum::<f64>() / samples.len() as f64
        };
        let (used, size) = (mean(|place| place.bytes_read), mean(|place| place.bytes));
        let (collection, total) = (&auto.marks[at].1.collection, size * auto.share.rows as f64);
        let [in_memory, on_disk] =
            collection.room().map(|bytes| bytes as f64 * auto.share.fraction);
        let is_in_memory =
            on_disk == 0.0 || auto.cache.options().memory.is_some() && total <= in_memory;
        let read = if is_in_memory {
            used * MEMORY_READ
        } else {
            collection.price_on_disk(used, size, total)
        };
        let saved =
            median(samples.iter().map(|sample| sample.uncached - sample.places[at].rest)) - read;
        (
            saved * ((in_memory + on_disk) / total).min(1.0),
            median(samples.iter().map(|sample| sample.uncached)),
        )
    }

    /// Only native steps run more than once, and only as far as the next callable.
    fn measure(&self, auto: &Auto, number: u64) -> Result<Measured, Fault> {
        let (source, mut cx, mut row) = (&*self.branch.source, Context::default(), Row::default());
        let key = self.key_of(number)?;
        cx.sample_seed = key.key_hash;
        let mut read = timed(|| self.read(number, &mut cx, &mut row))?;
        let is_lazy = row.values.iter().any(|value| matches!(value, Value::Stored(_)));
        let raw_bytes = source
            .size(number)
            .unwrap_or_else(|| row.values.iter().map(|value| value.byte_len() as u64).sum());
        if source.is_remote() {
            read = raw_bytes as f64 * REMOTE_READ;
        } else if source.access() == Access::Blocks {
            read /= source.blocks().first().map_or(1, |block| block.rows) as f64;
        } else if source.local_file(number).is_some_and(|file| auto.cache.shares_disk_with(&file)) {
            // The wait for a cold file is hidden by reading ahead, and a copy would have the same.
            // Bytes that are passed on as they are leave nothing else for a copy to save.
            let is_bulk = |value: &Value| 2 * value.byte_len() as u64 >= raw_bytes;
            let is_plain =
                row.values.iter().any(|value| matches!(value, Value::Bytes(_)) && is_bulk(value));
            read = if is_plain { 0.0 } else { timed(|| self.read(number, &mut cx, &mut row))? };
        }
        let asks_servers = !self.candidates[0].stop.mark.collection.cache().options().vouches();
        cx.files_read = Some(FilesRead { asks_servers, files: Vec::new() });
        let (mut places, mut calls, mut cost) = (Vec::new(), Vec::new(), read);
        for Candidate { stop, step } in &self.candidates {
            let known = cx.files_read.as_ref().map_or(0, |read| read.files.len());
            let seconds = timed(|| step.run(&mut row, &mut cx, None))?;
            let has_fetched =
                cx.files_read.iter().flat_map(|read| &read.files[known..]).any(|file| {
                    source
                        .schema()
                        .home
                        .0
                        .iter()
                        .any(|home| home.is_remote(file.root.as_deref(), &file.path))
                });
            cost += seconds;
            let Ok(packed) = stop.pack(&row, &cx) else { break };
            let (entry, bytes) =
                (packed.to_hit(Duration::from_secs_f64(cost))?, packed.bytes() as f64);
            let (mut again, mut other) = (Context::default(), Row::default());
            again.sample_seed = cx.sample_seed;
            again.table_folder.clone_from(&cx.table_folder);
            let mut bytes_read = 0;
            let rest = timed_as_in_later_epochs(&mut again, |cx| {
                let before = entry.bytes_read();
                stop.restore(&entry, source, &Input::Unread(number), cx, &mut other)?;
                stop.rest.run_head(&mut other, cx, None)?;
                bytes_read = entry.bytes_read() - before;
                Ok(())
            })?;
            calls.push((!step.hops.is_empty()).then_some(seconds));
            places.push(Measure { bytes_read: bytes_read as f64, entry, bytes, rest, has_fetched });
            row.reopen();
        }
        // Each place is also spared the callables that follow its own native steps.
        let mut beyond = 0.0;
        for (place, call) in places.iter_mut().zip(calls).rev() {
            place.rest += beyond;
            beyond = call.map_or(beyond, |seconds| seconds + place.rest);
        }
        // A crop may spare the source most of its reading, so that is timed as it really runs.
        let uncached =
            match places.first().filter(|_| self.candidates[0].step.is_empty() && !is_lazy) {
                Some(raw) => read + raw.rest,
                None if self.whole.head.is_empty() && !is_lazy => read + beyond,
                None => {
                    timed_as_in_later_epochs(&mut cx, |cx| {
                        self.read(number, cx, &mut row)?;
                        self.whole.run_head(&mut row, cx, None)
                    })? + beyond
                }
            };
        Ok(Measured { key, uncached, places })
    }
}
