//! Seeing what each worker is at, telling of samples that run far too long, and timing them out.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use feedline_core::{Fault, SampleError, lock};
use feedline_report::Straggler;
use feedline_scheduler::Attempt;

use super::{Shared, State};

/// A sample is reported when it has run this many times the 90th percentile, and at least so long.
const TIMES_THE_USUAL: f64 = 20.0;
const MIN_SECONDS: f64 = 2.0;
/// The same, while no sample has finished to compare with.
const FIRST_SAMPLE_SECONDS: f64 = 10.0;
/// It is reported again each time it has run this many times longer.
const REMINDER_FACTOR: f64 = 5.0;
/// After so many reports, only samples that take a minute are worth another.
const MAX_REPORTS: u64 = 20;
const ALWAYS_REPORTED_SECONDS: f64 = 60.0;
/// A thread cannot be killed, so each one that never returns stays, with its memory.
const MAX_STUCK_THREADS: usize = 256;
/// A sample that has so many is replaced without another try, for as long as they are stuck.
const MAX_STUCK_ON_ONE: usize = 2;

/// What one worker shows of its work.
#[derive(Default)]
pub struct Heartbeat {
    running_sample: Mutex<Option<RunningSample>>,
    /// The timer of the running step.
    pub stage: Arc<AtomicUsize>,
    /// The system's number for the thread, or 0.
    pub thread: AtomicI32,
}

#[derive(Clone, Copy)]
struct RunningSample {
    attempt: Attempt,
    /// The row within the attempt, unless this is a hint for a later one.
    offset: Option<usize>,
    index: u64,
    since: Instant,
    /// How long it had run when it was last reported.
    reported_at: Option<f64>,
}

impl Heartbeat {
    pub fn start(&self, attempt: Attempt, offset: usize, index: u64, since: Instant) {
        self.show(attempt, Some(offset), index, since);
    }

    pub fn start_hint(&self, attempt: Attempt, index: u64, since: Instant) {
        self.show(attempt, None, index, since);
    }

    fn show(&self, attempt: Attempt, offset: Option<usize>, index: u64, since: Instant) {
        *lock(&self.running_sample) =
            Some(RunningSample { attempt, offset, index, since, reported_at: None });
    }

    /// Takes `pause` off the running sample's time.
    pub fn excuse(&self, pause: Duration, now: Instant) {
        lock(&self.running_sample)
            .iter_mut()
            .for_each(|seen| seen.since = now.min(seen.since + pause));
    }

    pub fn rest(&self) {
        *lock(&self.running_sample) = None;
    }
}

impl State {
    /// The errors of the samples that are not worth another thread.
    pub(super) fn hopeless(&self) -> impl Iterator<Item = &SampleError> {
        let errors = || self.stuck.iter().map(|(_, error)| error);
        let stuck_on = move |index| errors().filter(|error| error.index == index).count();
        errors().filter(move |error| error.bad_data && stuck_on(error.index) >= MAX_STUCK_ON_ONE)
    }

    /// How long the sample at `index` may run before that is worth a report.
    fn patience(&self, index: u64) -> f64 {
        let usual = self.scheduler.spread().map(|spread| TIMES_THE_USUAL * spread.p90);
        // One that is this slow every epoch has been reported in the first.
        let own = self.scheduler.recall(index).map_or(0.0, |time| 3.0 * time);
        usual.map_or(FIRST_SAMPLE_SECONDS, |usual| usual.max(MIN_SECONDS)).max(own)
    }
}

impl Shared {
    /// Reports and times out the samples that have run too long by `now`.
    pub(super) fn watch(&self, state: &mut State, now: Instant) {
        for number in (0..state.threads.len()).rev() {
            let heartbeat = state.threads[number].clone();
            let mut running_sample = lock(&heartbeat.running_sample);
            let Some(seen) = running_sample.as_mut() else { continue };
            let seconds = now.saturating_duration_since(seen.since).as_secs_f64();
            if let Some(timeout) =
                self.settings.thread_timeout().filter(|&timeout| seconds > timeout)
            {
                state.threads.swap_remove(number);
                let reason = format!("it was still running after timeout={timeout} seconds");
                let fault = match state.stuck.len() + 1 {
                    ..=MAX_STUCK_THREADS => Fault::bad_data(reason),
                    stuck => {
                        Fault::fatal(format!("{reason}, and {stuck} threads are stuck like it"))
                    }
                };
                let error = self.blame(&heartbeat, seen, fault);
                state.stuck.push((heartbeat.clone(), error.clone()));
                if let Some(offset) = seen.offset {
                    state.timeouts += 1;
                    state.scheduler.time_out(seen.attempt, offset, error);
                } else {
                    // The sample that hangs is judged in its own turn.
                    state.uses_readahead = false;
                    state.scheduler.start_over(seen.attempt);
                }
                continue;
            }
            let due = match seen.reported_at {
                Some(earlier) => REMINDER_FACTOR * earlier,
                None if seconds < MIN_SECONDS => continue,
                None => state.patience(seen.index),
            };
            if seconds > due {
                state.stragglers_seen += u64::from(seen.reported_at.replace(seconds).is_none());
                if state.stragglers_seen <= MAX_REPORTS || seconds > ALWAYS_REPORTED_SECONDS {
                    state.reports.push(self.report(state, &heartbeat, seen, seconds));
                }
            }
        }
    }

    fn report(
        &self,
        state: &State,
        heartbeat: &Heartbeat,
        seen: &RunningSample,
        seconds: f64,
    ) -> String {
        let SampleError { op, location, index, key, .. } =
            self.blame(heartbeat, seen, Fault::bad_data(""));
        let usual =
            state.scheduler.spread().map_or("no sample has finished yet".into(), |spread| {
                format!("nine samples in ten take under {:.1} ms", 1e3 * spread.p90)
            });
        let advice = match self.settings.timeout {
            Some(timeout) => format!("It is given up after {timeout} s"),
            None => "Pass timeout= to give up on such samples".into(),
        };
        format!(
            "{op} is still running on {location} (sample {index}, key {key:?}) after \
             {seconds:.1} s; {usual}. {advice}"
        )
    }

    /// The reported samples that are still running.
    pub fn stragglers(&self, state: &State) -> Vec<Straggler> {
        let straggler = |heartbeat: &Arc<Heartbeat>| {
            let seen = lock(&heartbeat.running_sample).filter(|seen| seen.reported_at.is_some())?;
            let SampleError { index, key, op, .. } =
                self.blame(heartbeat, &seen, Fault::bad_data(""));
            Some(Straggler::new(index, key, op, seen.since.elapsed().as_secs_f64()))
        };
        state.threads.iter().filter_map(straggler).collect()
    }

    fn blame(&self, heartbeat: &Heartbeat, seen: &RunningSample, fault: Fault) -> SampleError {
        let (_, op) = &self.dataset.pipeline.timers[heartbeat.stage.load(Ordering::Relaxed)];
        // It holds the engine's lock, and the store may be what hangs.
        let key = self.dataset.key_without_fetch(seen.index).unwrap_or_default();
        let index = self.dataset.rotation().public_index(seen.index);
        fault.in_op(op).at(index, key, self.dataset.location(seen.index))
    }
}
