//! All that has been measured of one loader. The workers and the loop both write to it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use feedline_core::meter::{cpu_seconds, thread_cpu_seconds};
use feedline_core::{Meter, PerProcess};

use super::spans::{Activity, Spans};
use super::timeline::{Tally, Timeline};
use super::{Picture, Stage, Times};
use crate::scheduler::Observation;
use crate::{Batch, Dataset, lock};

const RECENT_ERRORS: usize = 20;
const SLOWEST_KEPT: usize = 10;
/// What the process computes in a longer pause between passes is not the loader's doing.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// Tasks and batches quicker than this are thinned out, once there have been many.
const QUICK: Duration = Duration::from_micros(300);
const QUICK_IN_FULL: u64 = 4096;
const QUICK_KEPT_OF: u64 = 16;

/// Lets only some of many quick things into the histograms and the spans, each with the weight of
/// those that were left out. Recording all would cost them several percent.
#[derive(Default)]
struct Thinning {
    seen: u64,
    skipped: u64,
}

impl Thinning {
    /// The weight to record `count` with, if it is to be recorded.
    #[inline]
    fn weigh(&mut self, time: Duration, count: u64) -> Option<u64> {
        if time >= QUICK {
            return Some(count);
        }
        self.seen += 1;
        self.skipped += count;
        let is_kept = self.seen <= QUICK_IN_FULL || self.seen.is_multiple_of(QUICK_KEPT_OF);
        is_kept.then(|| std::mem::take(&mut self.skipped))
    }
}

/// A forked child starts a blank one.
#[derive(Default)]
pub struct Journal(PerProcess<Mutex<Book>>);

impl Journal {
    #[inline]
    pub fn open(&self) -> MutexGuard<'_, Book> {
        lock(self.0.get())
    }
}

/// The engine's state when it hands a batch over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Levels {
    pub workers: usize,
    pub running: usize,
    pub ready: usize,
}

/// A finished piece of work.
pub struct Task<'a> {
    pub lane: u32,
    pub started: Instant,
    pub ended: Instant,
    /// The samples that it made, and the index of the first.
    pub rows: usize,
    pub index: u64,
    pub observations: &'a [Observation],
}

#[derive(Clone, Copy)]
pub struct SlowSample {
    pub index: u64,
    pub seconds: f64,
    /// The number of the stage that took longest.
    pub stage: usize,
}

/// The CPU clocks at some moment.
#[derive(Clone, Copy)]
struct Clocks {
    process: f64,
    thread: (ThreadId, f64),
    seconds: f64,
    made: f64,
}

#[derive(Default)]
pub struct Book {
    origin: Origin,
    pub stages: Vec<Stage>,
    pub meter: Meter,
    /// All but what `meter` and the sources have.
    pub tally: Tally,
    pub timeline: Timeline,
    pub levels: Levels,
    pub spans: Spans,
    pub pictures: Option<Vec<Picture>>,

    pub stage_times: Vec<Times>,
    pub sample_times: Times,
    pub waits: Times,
    pub transfers: Times,
    /// The slowest first.
    pub slowest: Vec<SlowSample>,
    /// The seconds and the samples of each branch's shards.
    pub shards: HashMap<(usize, Option<usize>), (f64, u64)>,

    pub epoch: u64,
    pub stand_ins: u64,
    pub errors: u64,
    pub recent_errors: VecDeque<String>,
    pub first_batch: Option<f64>,
    /// What the loop has waited for the batch that it has yet to get, and since when.
    pub waiting: f64,
    pub waiting_aside: f64,
    pub waiting_since: Option<Instant>,
    /// Why the loop got no batch when it last asked.
    pub failure: Option<String>,
    /// What has gone wrong with an output, and is still to be told.
    pub warnings: Vec<String>,
    /// The start of the pass, or its latest batch.
    latest: Option<Instant>,
    clocks: Option<Clocks>,
    quick_tasks: Thinning,
    quick_batches: Thinning,
}

struct Origin(Instant);

impl Default for Origin {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Book {
    fn nanoseconds(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin.0).as_nanos() as u64
    }

    /// Goes on with other data, whose indices mean other samples.
    pub fn use_stages(&mut self, stages: Vec<Stage>) {
        (self.slowest, self.shards) = Default::default();
        if stages != self.stages {
            self.stage_times = vec![Times::default(); stages.len()];
            (self.stages, self.meter, self.spans) = (stages, Meter::default(), Spans::default());
            let Timeline { points, latest, .. } = &mut self.timeline;
            let earlier = points.iter_mut().map(|point| &mut point.tally).chain(latest);
            earlier.for_each(|tally| tally.stages.clear());
        }
    }

    /// Takes in `meter`, which has what `task` has measured.
    pub fn add_task(&mut self, dataset: &Dataset, task: &Task<'_>, meter: &mut Meter) {
        // A chunk's rows are alike, unless some were slow enough to be timed by themselves.
        let time = if task.rows > 1 && task.observations.is_empty() {
            task.ended - task.started
        } else {
            QUICK
        };
        if let Some(weight) = self.quick_tasks.weigh(time, task.rows as u64) {
            self.add_details(dataset, task, meter, weight);
        }
        self.tally.made += task.rows as f64;
        self.meter.absorb(meter);
    }

    /// The task stands for `weight` samples.
    fn add_details(&mut self, dataset: &Dataset, task: &Task<'_>, meter: &Meter, weight: u64) {
        let &Task { lane, rows, index, observations, .. } = task;
        let (mut start, end) = (self.nanoseconds(task.started), self.nanoseconds(task.ended));
        self.spans.add(Activity::Task { rows: rows as u32, index }, lane, start, end);
        let (mut longest, mut seconds) = ((0.0, 0), 0.0);
        for (number, (stage, times)) in self.stages.iter().zip(&mut self.stage_times).enumerate() {
            let Some(time) = meter.spent.get(stage.timer).filter(|time| !time.is_zero()) else {
                continue;
            };
            let (until, time) = (end.min(start + time.as_nanos() as u64), time.as_secs_f64());
            self.spans.add(Activity::Stage(number as u32), lane, start, until);
            if rows > 0 {
                times.add(time / rows as f64, weight);
            }
            (start, seconds) = (until, seconds + time);
            longest = if time > longest.0 { (time, number) } else { longest };
        }
        for &Observation { index, time, .. } in observations {
            self.add_sample(dataset, SlowSample { index, seconds: time, stage: longest.1 });
            seconds -= time;
        }
        if let quick @ 1.. = rows.saturating_sub(observations.len()) {
            self.sample_times
                .add(seconds.max(0.0) / quick as f64, weight - observations.len() as u64);
        }
    }

    fn add_sample(&mut self, dataset: &Dataset, sample: SlowSample) {
        self.sample_times.add(sample.seconds, 1);
        let at = dataset.locate(sample.index);
        let shard = self
            .shards
            .entry((at.branch, dataset.pipeline.source(at).shard_of(at.row)))
            .or_default();
        *shard = (shard.0 + sample.seconds, shard.1 + 1);
        let place = self.slowest.partition_point(|other| other.seconds >= sample.seconds);
        if place < SLOWEST_KEPT
            && self.slowest[..place].iter().all(|other| other.index != sample.index)
        {
            self.slowest.retain(|other| other.index != sample.index);
            self.slowest.insert(place, sample);
            self.slowest.truncate(SLOWEST_KEPT);
        }
    }

    pub fn begin_pass(&mut self, epoch: u64) {
        let now = Instant::now();
        if self.latest.is_none_or(|latest| now - latest > LONGEST_PAUSE) {
            self.clocks = Some(self.read_clocks());
        }
        (self.latest, self.first_batch, self.epoch) = (Some(now), None, epoch);
        (self.waiting, self.waiting_aside, self.waiting_since) = (0.0, 0.0, None);
    }

    /// Counts what is odd about a batch that is handed over, and says how many rows are valid.
    pub fn inspect(&mut self, batch: &Batch) -> u64 {
        let valid = batch.valid.iter().filter(|&&valid| valid).count();
        self.stand_ins += (batch.rows() - valid) as u64;
        self.errors += batch.replaced.len() as u64;
        self.recent_errors.extend(batch.replaced.iter().map(ToString::to_string));
        self.recent_errors.drain(..self.recent_errors.len().saturating_sub(RECENT_ERRORS));
        valid as u64
    }

    /// The loop has got a batch of `samples`, and its wait is over.
    pub fn hand_over(&mut self, samples: u64, in_detail: bool) {
        let now = Instant::now();
        let time = self.latest.replace(now).map_or(Duration::ZERO, |before| now - before);
        let seconds = time.as_secs_f64();
        let waited = std::mem::take(&mut self.waiting).min(seconds);
        let aside = std::mem::take(&mut self.waiting_aside).min(seconds - waited);
        let (tally, Levels { workers, running, ready }) = (&mut self.tally, self.levels);
        tally.seconds += seconds;
        tally.waited += waited;
        tally.aside += aside;
        tally.batches += 1.0;
        tally.samples += samples as f64;
        tally.worker_seconds += seconds * workers as f64;
        tally.ready += ready as f64;
        tally.running += running as f64;
        self.first_batch.get_or_insert(seconds);
        (self.waiting_since, self.failure) = (None, None);
        if let Some(weight) = self.quick_batches.weigh(time, 1).filter(|_| in_detail) {
            self.waits.add(waited + aside, weight);
            let end = self.nanoseconds(now);
            let [began, asked] =
                [seconds, waited + aside].map(|back| end.saturating_sub((back * 1e9) as u64));
            let wait = Activity::Wait { ready: ready as u32, batch: self.tally.batches as u64 - 1 };
            self.spans.add(Activity::Step, 0, began, asked);
            self.spans.add(wait, 0, asked, end);
        }
    }

    /// The latest batch has just taken so long to get to its device.
    pub fn add_transfer(&mut self, seconds: f64) {
        self.tally.transfer += seconds;
        self.transfers.add(seconds, 1);
        let end = self.nanoseconds(Instant::now());
        self.spans.add(Activity::Transfer, 0, end.saturating_sub((seconds * 1e9) as u64), end);
    }

    fn read_clocks(&self) -> Clocks {
        let (thread, Tally { seconds, made, .. }) =
            ((thread::current().id(), thread_cpu_seconds()), &self.tally);
        Clocks { process: cpu_seconds(), thread, seconds: *seconds, made: *made }
    }

    /// Adds the CPU time since this was last done. Only the loop's thread may call it.
    pub fn count_cpu(&mut self) {
        let now = self.read_clocks();
        let Some(then) = self.clocks.replace(now) else { return };
        self.tally.cpu += now.process - then.process;
        self.tally.loop_cpu +=
            if now.thread.0 == then.thread.0 { now.thread.1 - then.thread.1 } else { 0.0 };
        self.tally.cpu_span += now.seconds - then.seconds;
        self.tally.cpu_made += now.made - then.made;
    }

    /// The totals so far, but for those that the sources and caches keep.
    pub fn totals(&self) -> Tally {
        let Meter { spent, usage, .. } = &self.meter;
        let stage = |stage: &Stage| {
            let seconds = spent.get(stage.timer).map_or(0.0, Duration::as_secs_f64);
            (seconds, usage.probed.get(stage.timer).copied().unwrap_or_default())
        };
        Tally {
            stages: self.stages.iter().map(stage).collect(),
            cpu_elsewhere: usage.cpu_elsewhere,
            computed: usage.computed,
            queued: usage.queued,
            decoded_bytes: usage.decoded_bytes as f64,
            ..self.tally.clone()
        }
    }
}
