//! The autotuner: how many workers there are, and how many loads are in flight. This is plain
//! state, updated by the caller. The scheduler derives the chunk size and the prefetch depth from
//! the workers. Only one of the two is on trial at a time, so that a gain can be attributed.

mod requests;
mod sizing;

use feedline_core::LoadLimit;

use self::requests::Requests;
use self::sizing::Sizing;

/// The longest backoff after failed trials, in seconds.
const MAX_PAUSE: f64 = 120.0;

/// What happened over some seconds. All else is a sum over them, so that periods add up.
#[derive(Clone, Copy, Debug, Default, derive_more::AddAssign)]
pub struct Period {
    pub seconds: f64,
    pub samples: f64,
    /// The seconds that workers had work, summed over them.
    pub busy: f64,
    /// The seconds in which the buffer was low and work waited for a worker.
    pub starved: f64,
    /// The part of those in which every worker had a slow sample.
    pub blocked_by_slow: f64,
    /// The process's CPU seconds.
    pub cpu: f64,
    /// The seconds that one worker was ready to run and got no core.
    pub queued: f64,
    /// The seconds in which no workers should be tried, as when samples come near their timeout.
    pub no_trial: f64,
    /// The loads that were started.
    pub loads: f64,
    /// The seconds in which the buffer was low and loads waited for their turn.
    pub backlog: f64,
}

pub struct Tuner {
    /// Present unless the user has fixed the workers.
    sizing: Option<Sizing>,
    requests: Requests,
}

/// What there should be from now on. `None` leaves it as it is.
pub struct Tuning {
    pub workers: Option<usize>,
    pub requests: Option<usize>,
}

impl Tuner {
    pub fn new(cores: usize, workers: usize, max_workers: Option<usize>) -> Self {
        let sizing = max_workers.map(|max| Sizing::new(workers, max));
        Self { sizing, requests: Requests::new(cores) }
    }

    /// Whether there are workers beyond the first, which go again when they idle.
    pub fn has_grown(&self) -> bool {
        self.sizing.as_ref().is_some_and(Sizing::has_grown)
    }

    pub fn observe(&mut self, mut tick: Period, flight: Option<LoadLimit>) -> Tuning {
        let may_try = !self.sizing.as_ref().is_some_and(Sizing::is_on_trial);
        let requests = flight.and_then(|flight| self.requests.observe(tick, flight, may_try));
        // Workers that wait for loads gain nothing from more of their kind.
        let is_capped = |flight: LoadLimit| flight.is_fixed && tick.backlog > 0.0;
        if flight.is_some_and(|flight| is_capped(flight) || self.requests.could_help(tick, flight))
        {
            tick.no_trial = tick.seconds;
            tick.blocked_by_slow = 0.0;
        }
        Tuning { workers: self.sizing.as_mut().map(|sizing| sizing.observe(tick)), requests }
    }
}
