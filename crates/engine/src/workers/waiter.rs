//! Blocking the training thread until its next batch is finished.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::context::WorkerContext;
use super::{Placement, Shared, State};

/// Waits for a batch without borrowing its loader, which other threads can use meanwhile.
pub struct Waiter(pub(super) Arc<Shared>);

impl Waiter {
    /// After the wait, the caller took so long to get the GIL back.
    pub fn add_gil_wait(&self, time: Duration) {
        // A free GIL is taken in well under this, and a thread that had to sleep never wakes in it.
        const MIN_CONTENDED: Duration = Duration::from_micros(15);
        let mut metrics = self.0.recorder.open();
        metrics.waiting += time.as_secs_f64();
        metrics.counters.gil_tries += 1.0;
        metrics.counters.gil_held += f64::from(time > MIN_CONTENDED);
    }

    /// Returns when the next batch is finished, there is news, or `timeout` is over.
    pub fn wait(&self, timeout: Duration) {
        let shared = &self.0;
        let started = Instant::now();
        shared.recorder.open().waiting_since.get_or_insert(started);
        let mut state = shared.state();
        let pending = |state: &State| {
            state.scheduler.has_steps()
                && !state.scheduler.is_ready()
                && state.reports.is_empty()
                && shared.process_pool.as_ref().is_none_or(|pool| pool.vacancies().is_empty())
        };
        // Without workers this thread loads the samples. With none free, it does their copying.
        let mut worker = None;
        while pending(&state) && state.threads.idle == 0 && started.elapsed() < timeout {
            let now = shared.clock(Instant::now());
            let work = match state.workers() {
                0 => state.scheduler.claim(now),
                // Finishing such a batch takes a process.
                _ if shared.settings.placement == Placement::CollatingProcess => None,
                _ => state.scheduler.claim_copying(now),
            };
            let Some(work) = work else { break };
            let worker =
                worker.get_or_insert_with(|| WorkerContext::local(&shared.dataset, Arc::default()));
            worker.cx.times_laps = shared.settings.measures;
            worker.cx.start_lap();
            state = shared.carry_out(state, work, worker);
        }
        if pending(&state) {
            state.sleepers.users += 1;
            let left = timeout.saturating_sub(started.elapsed());
            let woken = shared.batch_ready.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers.users -= 1;
        }
        drop(state);
        shared.recorder.open().waiting += started.elapsed().as_secs_f64();
    }
}
