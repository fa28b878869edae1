//! How many loads may be in flight at once.
//!
//! The limit doubles while the buffer is low, loads queue and the cores are not busy. If the loads
//! come no faster for that, as on a full link, it goes back.

use feedline_core::LoadLimit;

use super::{MAX_PAUSE, Period};
use crate::workers::timers::Backoff;

/// The rate is judged over at least this many seconds, and loads for each that may be in flight.
const MIN_PERIOD: f64 = 0.15;
const ROUNDS: f64 = 2.0;
/// A waiting request costs next to nothing, so these are not as strict as for workers.
const BUSY_CORES: f64 = 0.95;
const MIN_GAIN: f64 = 1.1;
/// After this many seconds without a backlog, the limit falls by a quarter.
const CALM_PERIOD: f64 = 10.0;

#[derive(Default)]
pub struct Requests {
    cores: usize,
    period: Period,
    /// The limit and its rate before the growth that is on trial.
    trial: Option<(usize, f64)>,
    /// Whether the loads that a new limit has let start at once are still to be left out.
    is_settling: bool,
    pause_left: f64,
    backoff: Backoff,
}

impl Requests {
    pub fn new(cores: usize) -> Self {
        Self { cores, ..Self::default() }
    }

    /// Whether a higher limit is being tried, or is about to be.
    pub fn could_help(&self, tick: Period, flight: LoadLimit) -> bool {
        self.trial.is_some()
            || tick.backlog > 0.0 && flight.limit < flight.max && self.pause_left <= 0.0
    }

    /// The new limit after `tick`, if there is one.
    pub fn observe(&mut self, tick: Period, flight: LoadLimit, may_try: bool) -> Option<usize> {
        self.pause_left -= tick.seconds;
        if flight.is_fixed || std::mem::take(&mut self.is_settling) {
            return None;
        }
        self.period += tick;
        let Period { seconds, loads, backlog, cpu, .. } = self.period;
        let limit = flight.limit;
        if seconds < MIN_PERIOD || loads < ROUNDS * limit as f64 && seconds < CALM_PERIOD {
            return None;
        }
        let rate = loads / seconds;
        let is_behind = backlog > seconds / 2.0;
        let trial = self.trial.take();
        if backlog == 0.0 && seconds < CALM_PERIOD {
            return None;
        }
        self.period = Period::default();
        match trial {
            _ if !is_behind => {
                return (seconds >= CALM_PERIOD && backlog == 0.0).then_some(limit - limit / 4);
            }
            Some((fewer, earlier_rate)) if rate < MIN_GAIN * earlier_rate => {
                self.pause_left = self.backoff.fail(MAX_PAUSE);
                return Some(fewer);
            }
            Some(_) => self.backoff.reset(),
            None => {}
        }
        let is_saturated = cpu > BUSY_CORES * self.cores as f64 * seconds;
        if is_saturated || self.pause_left > 0.0 || limit >= flight.max || !may_try {
            return None;
        }
        self.trial = Some((limit, rate));
        self.is_settling = true;
        Some((2 * limit).min(flight.max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: f64 = 0.02;
    const FLIGHT: LoadLimit = LoadLimit { limit: 64, max: 512, queued: 0, is_fixed: false };

    /// The limit after each tick, for loads of 0.1 s over a link that carries `max` a second.
    fn limits(mut flight: LoadLimit, max: f64, demand: f64, seconds: f64) -> Vec<usize> {
        let mut requests = Requests::new(4);
        let tick = |_| {
            let supply = max.min(flight.limit as f64 / 0.1);
            let loads = TICK * supply.min(demand);
            let backlog = TICK * f64::from(supply < demand);
            let tick = Period { seconds: TICK, loads, backlog, ..Period::default() };
            flight.limit =
                requests.observe(tick, flight, true).unwrap_or(flight.limit).max(FLIGHT.limit);
            flight.limit
        };
        (0..(seconds / TICK) as usize).map(tick).collect()
    }

    #[test]
    fn a_distant_store_gets_as_many_as_keep_the_loop_fed() {
        assert_eq!(limits(FLIGHT, 1e9, 2000.0, 1.0).last(), Some(&256));
        assert_eq!(limits(FLIGHT, 1e9, 1e9, 1.0).last(), Some(&512));
        assert_eq!(limits(LoadLimit { limit: 512, ..FLIGHT }, 1e9, 100.0, 100.0).last(), Some(&64));
    }

    #[test]
    fn a_full_link_is_rarely_tried_again_and_a_fixed_limit_never() {
        let all = limits(FLIGHT, 600.0, 1e9, 300.0);
        assert!(all.iter().all(|&limit| limit <= 128));
        assert!(all.iter().filter(|&&limit| limit > 64).count() < all.len() / 50);
        let fixed = LoadLimit { is_fixed: true, ..FLIGHT };
        assert!(limits(fixed, 1e9, 1e9, 5.0).iter().all(|&limit| limit == 64));
    }
}
