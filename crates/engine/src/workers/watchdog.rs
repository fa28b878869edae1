//! The watchdog: it reads each worker's heartbeat, warns about stragglers, and times them out.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use feedline_core::{Fault, SampleError, lock};
use feedline_report::Straggler;
use feedline_scheduler::{Attempt, Scheduler};

use super::timers::Reminder;
use super::{Shared, State};

/// A sample is reported when it has run this many times the 90th percentile, and at least this
/// long.
const TIMES_THE_USUAL: f64 = 20.0;
const MIN_SECONDS: f64 = 2.0;
/// The same, while no sample has finished to compare with.
const FIRST_SAMPLE_SECONDS: f64 = 10.0;
/// After this many reports, only samples that take a minute are worth another.
const MAX_REPORTS: u64 = 20;
const ALWAYS_REPORTED_SECONDS: f64 = 60.0;
/// A thread cannot be killed, so each one that never returns stays, with its memory.
const MAX_STUCK_THREADS: usize = 256;
/// A sample that has this many is replaced without another try, for as long as they are stuck.
const MAX_STUCK_ON_ONE: usize = 2;

/// A worker's heartbeat.
#[derive(Default)]
pub struct Heartbeat {
    running_sample: Mutex<Option<RunningSample>>,
    /// The timer of the running transform.
    pub stage: Arc<AtomicUsize>,
    /// The system's number for the thread, or 0.
    pub thread: AtomicI32,
}

#[derive(Clone, Copy)]
struct RunningSample {
    attempt: Attempt,
    offset: Option<usize>,
    index: u64,
    since: Instant,
    reminder: Reminder,
}

impl Heartbeat {
    /// Without `offset`, the thread is issuing readahead for a later row.
    pub fn start(&self, attempt: Attempt, offset: Option<usize>, index: u64, since: Instant) {
        let reminder = Reminder::default();
        *lock(&self.running_sample) =
            Some(RunningSample { attempt, offset, index, since, reminder });
    }

    /// Takes `pause` off the running sample's time.
    pub fn excuse(&self, pause: Duration, now: Instant) {
        if let Some(sample) = &mut *lock(&self.running_sample) {
            sample.since = now.min(sample.since + pause);
        }
    }

    pub fn rest(&self) {
        *lock(&self.running_sample) = None;
    }
}

#[derive(Default)]
pub struct Watchdog {
    pub timeouts: u64,
    pub stragglers: u64,
    /// The abandoned threads that have not returned, each with its timeout error.
    pub stuck: Vec<(Arc<Heartbeat>, SampleError)>,
}

impl Watchdog {
    /// The errors of the samples that are not worth another thread.
    pub(super) fn hopeless(&self) -> impl Iterator<Item = &SampleError> {
        let errors = || self.stuck.iter().map(|(_, error)| error);
        let stuck_on = move |index| errors().filter(|error| error.index == index).count();
        errors().filter(move |error| error.bad_data && stuck_on(error.index) >= MAX_STUCK_ON_ONE)
    }
}

/// The reason given for a sample that timed out, on a thread or in a process.
pub fn timeout_reason(timeout: f64) -> String {
    format!("it was still running after timeout={timeout} seconds")
}

/// How long the sample at `index` may run before a warning.
fn straggler_threshold(scheduler: &Scheduler, index: u64) -> f64 {
    let usual = scheduler.spread().map(|spread| TIMES_THE_USUAL * spread.p90);
    // A sample that is this slow in every epoch was reported in the first.
    let earlier = scheduler.recall(index).map_or(0.0, |time| 3.0 * time);
    usual.map_or(FIRST_SAMPLE_SECONDS, |usual| usual.max(MIN_SECONDS)).max(earlier)
}

impl Shared {
    /// Warns about or times out the samples that have run too long by `now`.
    pub(super) fn watch(&self, state: &mut State, now: Instant) {
        let timeout = self.settings.thread_timeout().unwrap_or(f64::INFINITY);
        for number in (0..state.threads.running.len()).rev() {
            let heartbeat = state.threads.running[number].clone();
            let Some(seen) = &mut *lock(&heartbeat.running_sample) else { continue };
            let seconds = now.saturating_duration_since(seen.since).as_secs_f64();
            let is_new = !seen.reminder.has_warned();
            if seconds > timeout {
                state.threads.running.swap_remove(number);
                self.time_out(state, &heartbeat, seen, timeout_reason(timeout));
            } else if seconds >= MIN_SECONDS
                && seen.reminder.is_due(seconds, straggler_threshold(&state.scheduler, seen.index))
            {
                state.watchdog.stragglers += u64::from(is_new);
                if state.watchdog.stragglers <= MAX_REPORTS || seconds > ALWAYS_REPORTED_SECONDS {
                    let error = self.blame(&heartbeat, seen, Fault::bad_data(""));
                    state.reports.push(self.report(&state.scheduler, error, seconds));
                }
            }
        }
    }

    fn time_out(
        &self,
        state: &mut State,
        thread: &Arc<Heartbeat>,
        seen: &RunningSample,
        why: String,
    ) {
        let fault = match state.watchdog.stuck.len() + 1 {
            ..=MAX_STUCK_THREADS => Fault::bad_data(why),
            stuck => Fault::fatal(format!("{why}, and {stuck} threads are stuck like it")),
        };
        let error = self.blame(thread, seen, fault);
        state.watchdog.stuck.push((thread.clone(), error.clone()));
        if let Some(offset) = seen.offset {
            state.watchdog.timeouts += 1;
            state.scheduler.time_out(seen.attempt, offset, error);
        } else {
            // Readahead hung. The sample at fault times out later, when it is loaded.
            state.uses_readahead = false;
            state.scheduler.start_over(seen.attempt);
        }
    }

    fn report(&self, scheduler: &Scheduler, sample: SampleError, seconds: f64) -> String {
        let SampleError { op, location, index, key, .. } = sample;
        let usual = scheduler.spread().map_or("no sample has finished yet".into(), |spread| {
            format!("90% of samples take under {:.1} ms", 1e3 * spread.p90)
        });
        let advice = match self.settings.timeout {
            Some(timeout) => format!("It times out after {timeout} s"),
            None => "Pass timeout= to limit such samples".into(),
        };
        format!(
            "{op} is still running on {location} (sample {index}, key {key:?}) after \
             {seconds:.1} s; {usual}. {advice}"
        )
    }

    /// The reported samples that are still running.
    pub fn stragglers(&self, state: &State) -> Vec<Straggler> {
        let straggler = |heartbeat: &Arc<Heartbeat>| {
            let seen = lock(&heartbeat.running_sample).filter(|seen| seen.reminder.has_warned())?;
            let SampleError { index, key, op, .. } =
                self.blame(heartbeat, &seen, Fault::bad_data(""));
            Some(Straggler::new(index, key, op, seen.since.elapsed().as_secs_f64()))
        };
        state.threads.running.iter().filter_map(straggler).collect()
    }

    fn blame(&self, heartbeat: &Heartbeat, seen: &RunningSample, fault: Fault) -> SampleError {
        let (_, op) = &self.dataset.pipeline.timers[heartbeat.stage.load(Ordering::Relaxed)];
        // It holds the engine's lock, and the store may be what hangs.
        let key = self.dataset.samples().key_without_fetch(seen.index).unwrap_or_default();
        let index = self.dataset.rotation().public_index(seen.index);
        fault.in_op(op).at(index, key, self.dataset.samples().location(seen.index))
    }
}
