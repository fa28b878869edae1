//! The metrics recorder of one loader, which both the workers and the training loop write to.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use feedline_core::{CostFeatures, Meter, SampleError, lock};
use feedline_sys::PerProcess;
use feedline_sys::clock::{cpu_seconds, thread_cpu_seconds};

use crate::histogram::DurationHistogram;
use crate::spans::{Activity, Spans};
use crate::stages::Stage;
use crate::thumbnails::Picture;
use crate::timeline::{Counters, Levels, Timeline};

const MAX_RECENT_ERRORS: usize = 20;
const MAX_SLOWEST: usize = 10;
/// CPU time during a longer pause between passes is not attributed to the loader.
const MAX_PAUSE: Duration = Duration::from_millis(10);

/// Tasks and batches faster than this are subsampled.
const FAST: Duration = Duration::from_micros(300);
/// This many fast events are all recorded. After that, one in `SAMPLING_PERIOD` is.
const UNSAMPLED_EVENTS: u64 = 4096;
const SAMPLING_PERIOD: u64 = 16;

/// Subsamples fast events for the histograms and spans. Each recorded event carries the weight of
/// the skipped ones. Recording all of them would cost several percent of throughput.
#[derive(Default)]
struct Subsampler {
    seen: u64,
    skipped: u64,
}

impl Subsampler {
    /// Returns the weight with which to record an event of `count` items, or `None` to skip it.
    #[inline]
    fn weigh(&mut self, time: Duration, count: u64) -> Option<u64> {
        if time >= FAST {
            return Some(count);
        }
        self.seen += 1;
        self.skipped += count;
        let is_kept = self.seen <= UNSAMPLED_EVENTS || self.seen.is_multiple_of(SAMPLING_PERIOD);
        is_kept.then(|| std::mem::take(&mut self.skipped))
    }
}

/// The lock around a loader's [`Metrics`]. A forked child starts with empty ones.
#[derive(Default)]
pub struct MetricsRecorder(PerProcess<Mutex<Metrics>>);

impl MetricsRecorder {
    #[inline]
    pub fn open(&self) -> MutexGuard<'_, Metrics> {
        lock(self.0.get())
    }
}

/// One sample's time, in seconds.
pub struct Observation {
    pub index: u64,
    pub features: CostFeatures,
    pub time: f64,
}

/// Maps a sample's index to its branch and shard.
pub type ShardOf<'a> = &'a dyn Fn(u64) -> (usize, Option<usize>);

/// A finished worker task.
pub struct Task<'a> {
    pub track: u32,
    pub started: Instant,
    pub ended: Instant,
    /// The number of samples loaded.
    pub rows: usize,
    /// The index of the first sample.
    pub index: u64,
    pub observations: &'a [Observation],
}

#[derive(Clone, Copy)]
pub struct SlowSample {
    pub index: u64,
    pub seconds: f64,
    /// The position of its slowest stage.
    pub stage: usize,
}

/// A reading of the CPU clocks, with the counters at that moment.
#[derive(Clone, Copy)]
struct Clocks {
    process: f64,
    thread: (ThreadId, f64),
    seconds: f64,
    processed: f64,
}

/// Everything measured for one loader.
#[derive(Default)]
pub struct Metrics {
    origin: Origin,
    pub stages: Vec<Stage>,
    pub meter: Meter,
    /// The counters, except those kept by `meter` and by the sources.
    pub counters: Counters,
    pub timeline: Timeline,
    pub levels: Levels,
    pub spans: Spans,
    pub pictures: Option<Vec<Picture>>,

    pub stage_times: Vec<DurationHistogram>,
    pub sample_times: DurationHistogram,
    pub waits: DurationHistogram,
    pub transfers: DurationHistogram,
    /// Sorted with the slowest first.
    pub slowest: Vec<SlowSample>,
    /// Total seconds and samples, by branch and shard.
    pub shards: HashMap<(usize, Option<usize>), (f64, u64)>,

    pub epoch: u64,
    pub stand_ins: u64,
    pub errors: u64,
    pub recent_errors: VecDeque<String>,
    pub first_batch: Option<f64>,
    /// How long the training loop has waited for the workers to deliver the pending batch.
    pub waiting: f64,
    /// How long it has waited for work on its own thread.
    pub waiting_inline: f64,
    pub waiting_since: Option<Instant>,
    /// The error of the latest request for a batch, if it failed.
    pub failure: Option<String>,
    /// Warnings about failed outputs that have not been reported yet.
    pub warnings: Vec<String>,
    /// The time of the latest batch, or of the start of the pass.
    latest: Option<Instant>,
    clocks: Option<Clocks>,
    task_sampler: Subsampler,
    batch_sampler: Subsampler,
}

struct Origin(Instant);

impl Default for Origin {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Metrics {
    fn nanoseconds(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin.0).as_nanos() as u64
    }

    /// Switches to another pipeline, in which the same indices refer to other samples.
    pub fn use_stages(&mut self, stages: Vec<Stage>) {
        self.slowest.clear();
        self.shards.clear();
        if stages != self.stages {
            self.stage_times = vec![DurationHistogram::default(); stages.len()];
            self.stages = stages;
            self.meter = Meter::default();
            self.spans = Spans::default();
            let Timeline { points, latest, .. } = &mut self.timeline;
            let earlier = points.iter_mut().map(|point| &mut point.counters).chain(latest);
            earlier.for_each(|counters| counters.stages.clear());
        }
    }

    /// Records `task`, and absorbs `meter`, which has the task's measurements.
    pub fn add_task(&mut self, shard_of: ShardOf<'_>, task: &Task<'_>, meter: &mut Meter) {
        // A chunk's rows are treated as equal, unless some were slow enough to be timed
        // individually.
        let is_untimed_chunk = task.rows > 1 && task.observations.is_empty();
        let time = if is_untimed_chunk { task.ended - task.started } else { FAST };
        if let Some(weight) = self.task_sampler.weigh(time, task.rows as u64) {
            self.add_details(shard_of, task, meter, weight);
        }
        self.counters.processed += task.rows as f64;
        self.meter.absorb(meter);
    }

    /// Adds `task` to the spans and histograms, where it represents `weight` samples.
    fn add_details(&mut self, shard_of: ShardOf<'_>, task: &Task<'_>, meter: &Meter, weight: u64) {
        let &Task { track, rows, index, observations, .. } = task;
        let mut start = self.nanoseconds(task.started);
        let end = self.nanoseconds(task.ended);
        self.spans.add(Activity::Task { rows: rows as u32, index }, track, start, end);
        let mut slowest_stage = (0.0, 0);
        let mut seconds = 0.0;
        for (number, (stage, times)) in self.stages.iter().zip(&mut self.stage_times).enumerate() {
            let Some(time) = meter.spent.get(stage.timer).filter(|time| !time.is_zero()) else {
                continue;
            };
            let until = end.min(start + time.as_nanos() as u64);
            let time = time.as_secs_f64();
            self.spans.add(Activity::Stage(number as u32), track, start, until);
            if rows > 0 {
                times.add(time / rows as f64, weight);
            }
            start = until;
            seconds += time;
            slowest_stage = if time > slowest_stage.0 { (time, number) } else { slowest_stage };
        }
        for &Observation { index, time, .. } in observations {
            self.add_sample(shard_of, SlowSample { index, seconds: time, stage: slowest_stage.1 });
            seconds -= time;
        }
        if let untimed @ 1.. = rows.saturating_sub(observations.len()) {
            self.sample_times
                .add(seconds.max(0.0) / untimed as f64, weight - observations.len() as u64);
        }
    }

    fn add_sample(&mut self, shard_of: ShardOf<'_>, sample: SlowSample) {
        self.sample_times.add(sample.seconds, 1);
        let shard = self.shards.entry(shard_of(sample.index)).or_default();
        *shard = (shard.0 + sample.seconds, shard.1 + 1);
        let place = self.slowest.partition_point(|other| other.seconds >= sample.seconds);
        if place < MAX_SLOWEST
            && self.slowest[..place].iter().all(|other| other.index != sample.index)
        {
            self.slowest.retain(|other| other.index != sample.index);
            self.slowest.insert(place, sample);
            self.slowest.truncate(MAX_SLOWEST);
        }
    }

    pub fn begin_pass(&mut self, epoch: u64) {
        let now = Instant::now();
        if self.latest.is_none_or(|latest| now - latest > MAX_PAUSE) {
            self.clocks = Some(self.read_clocks());
        }
        self.latest = Some(now);
        self.first_batch = None;
        self.epoch = epoch;
        self.waiting = 0.0;
        self.waiting_inline = 0.0;
        self.waiting_since = None;
    }

    /// Counts a yielded batch's padding and replacement samples, and returns its number of valid
    /// rows.
    pub fn count_rows(&mut self, is_valid: &[bool], replaced: &[SampleError]) -> u64 {
        let valid = is_valid.iter().filter(|&&valid| valid).count();
        self.stand_ins += (is_valid.len() - valid) as u64;
        self.errors += replaced.len() as u64;
        self.recent_errors.extend(replaced.iter().map(ToString::to_string));
        self.recent_errors.drain(..self.recent_errors.len().saturating_sub(MAX_RECENT_ERRORS));
        valid as u64
    }

    /// Records that the training loop has received a batch of `samples`, which ends its wait.
    pub fn record_yield(&mut self, samples: u64, in_detail: bool) {
        let now = Instant::now();
        let time = self.latest.replace(now).map_or(Duration::ZERO, |before| now - before);
        let seconds = time.as_secs_f64();
        let waited = std::mem::take(&mut self.waiting).min(seconds);
        let waited_inline = std::mem::take(&mut self.waiting_inline).min(seconds - waited);
        let counters = &mut self.counters;
        let Levels { workers, running, ready } = self.levels;
        counters.seconds += seconds;
        counters.waited += waited;
        counters.waited_inline += waited_inline;
        counters.batches += 1.0;
        counters.samples += samples as f64;
        counters.worker_seconds += seconds * workers as f64;
        counters.ready += ready as f64;
        counters.running += running as f64;
        self.first_batch.get_or_insert(seconds);
        self.waiting_since = None;
        self.failure = None;
        if let Some(weight) = self.batch_sampler.weigh(time, 1).filter(|_| in_detail) {
            self.waits.add(waited + waited_inline, weight);
            let end = self.nanoseconds(now);
            let [began, asked] = [seconds, waited + waited_inline]
                .map(|back| end.saturating_sub((back * 1e9) as u64));
            let wait =
                Activity::Wait { ready: ready as u32, batch: self.counters.batches as u64 - 1 };
            self.spans.add(Activity::Step, 0, began, asked);
            self.spans.add(wait, 0, asked, end);
        }
    }

    /// Records the latest batch's device transfer, which has just ended.
    pub fn add_transfer(&mut self, seconds: f64) {
        self.counters.transfer += seconds;
        self.transfers.add(seconds, 1);
        let end = self.nanoseconds(Instant::now());
        self.spans.add(Activity::Transfer, 0, end.saturating_sub((seconds * 1e9) as u64), end);
    }

    fn read_clocks(&self) -> Clocks {
        let thread = (thread::current().id(), thread_cpu_seconds());
        let Counters { seconds, processed, .. } = &self.counters;
        Clocks { process: cpu_seconds(), thread, seconds: *seconds, processed: *processed }
    }

    /// Adds the CPU time since the previous call. Only the training thread may call this.
    pub fn count_cpu(&mut self) {
        let now = self.read_clocks();
        let Some(then) = self.clocks.replace(now) else { return };
        self.counters.cpu += now.process - then.process;
        self.counters.loop_cpu +=
            if now.thread.0 == then.thread.0 { now.thread.1 - then.thread.1 } else { 0.0 };
        self.counters.cpu_span += now.seconds - then.seconds;
        self.counters.cpu_processed += now.processed - then.processed;
    }

    /// The totals so far, except those kept by the sources and caches.
    pub fn totals(&self) -> Counters {
        let Meter { spent, usage, .. } = &self.meter;
        let stage = |stage: &Stage| {
            let seconds = spent.get(stage.timer).map_or(0.0, Duration::as_secs_f64);
            (seconds, usage.probed.get(stage.timer).copied().unwrap_or_default())
        };
        Counters {
            stages: self.stages.iter().map(stage).collect(),
            cpu_elsewhere: usage.cpu_elsewhere,
            computed: usage.computed,
            queued: usage.queued,
            decoded_bytes: usage.decoded_bytes as f64,
            ..self.counters.clone()
        }
    }
}
