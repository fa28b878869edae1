//! How many workers `workers="auto"` has. This is plain state, updated by the caller.
//!
//! The pool grows while the buffer is low, every worker is busy and the cores are not. Growth is
//! on trial: if the rate does not follow, as under the GIL or on a saturated disk, it is undone.

use super::{MAX_PAUSE, Period};
use crate::workers::timers::Backoff;

/// The rate is judged over at least this many seconds, and samples for each worker.
const MIN_PERIOD: f64 = 0.06;
/// Longer once the cores are half busy, so that a hiccup does not pass for blocking.
const MIN_BUSY_PERIOD: f64 = 0.3;
const SAMPLES_PER_WORKER: f64 = 3.0;
/// Idle workers go after this many seconds.
const IDLE_PERIOD: f64 = 1.0;
/// The cores count as saturated above this share of them, or if workers wait so much for one.
const BUSY_CORES: f64 = 0.85;
const LONG_QUEUE: f64 = 0.25;
/// Without a trial that shows a gain, the pool grows no further than this.
const MAX_FOR_A_JAM: usize = 64;

#[derive(Default)]
pub struct Sizing {
    cores: usize,
    max: usize,
    workers: usize,
    period: Period,
    /// The seconds for which slow samples have held every worker, with none finishing.
    jammed: f64,
    /// The seconds without a finished sample, and the longest such gap recently.
    gap: f64,
    usual_gap: f64,
    /// The workers and their rate before the growth that is on trial.
    trial: Option<(usize, f64)>,
    pause_left: f64,
    backoff: Backoff,
}

impl Sizing {
    pub fn new(cores: usize, max: usize) -> Self {
        Self { cores, max, workers: cores, ..Self::default() }
    }

    /// Whether there are workers beyond the first, which go again when they idle.
    pub fn has_grown(&self) -> bool {
        self.workers > self.cores
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// The number of workers to have after `tick`.
    pub fn observe(&mut self, tick: Period) -> usize {
        self.period += tick;
        self.pause_left -= tick.seconds;
        self.gap += tick.seconds.min(tick.busy);
        if tick.samples > 0.0 {
            self.usual_gap = std::mem::take(&mut self.gap).max(0.9 * self.usual_gap);
        }
        let is_jammed =
            tick.samples == 0.0 && tick.blocked_by_slow > 0.0 && tick.cpu < tick.seconds / 2.0;
        self.jammed =
            if is_jammed && !self.is_saturated() { self.jammed + tick.seconds } else { 0.0 };
        let Period { seconds, samples, starved, cpu, .. } = self.period;
        let is_half_busy = cpu > 0.5 * self.cores as f64 * seconds;
        let is_starved = starved > seconds / 2.0;
        // Samples that take turns at a lock finish at their usual gaps, and are no jam.
        let workers = if self.jammed >= MIN_PERIOD.max(2.0 * self.usual_gap) {
            self.trial = None;
            (self.workers + self.workers.div_ceil(4))
                .min(MAX_FOR_A_JAM.max(4 * self.cores).max(self.workers))
        } else if seconds < if is_half_busy { MIN_BUSY_PERIOD } else { MIN_PERIOD } {
            return self.workers;
        } else if is_starved && samples >= SAMPLES_PER_WORKER * self.workers as f64 {
            self.while_starved()
        } else if let Some(fewer) =
            self.without_queue().filter(|_| !is_starved && self.fills_cores())
        {
            self.trial = None;
            fewer
        } else if !is_starved && (seconds >= IDLE_PERIOD || tick.starved > 0.0) {
            self.while_fed()
        } else {
            return self.workers;
        };
        self.period = Period::default();
        self.jammed = 0.0;
        self.workers = workers.clamp(self.cores, self.max);
        self.workers
    }

    fn fills_cores(&self) -> bool {
        self.period.cpu > BUSY_CORES * self.cores as f64 * self.period.seconds
    }

    fn is_saturated(&self) -> bool {
        self.fills_cores() || self.period.queued > LONG_QUEUE * self.period.seconds
    }

    /// Fewer workers, if they spend much of their work waiting for a core. The surplus ones only
    /// push each other's data out of the processor's caches.
    fn without_queue(&self) -> Option<usize> {
        let Period { busy, queued, .. } = self.period;
        let workers = self.workers as f64;
        let surplus = Some(workers * queued / busy - LONG_QUEUE).filter(|&share| share > 0.0)?;
        Some(self.workers - ((workers * surplus.clamp(0.125, 0.5)) as usize).max(1))
    }

    fn while_starved(&mut self) -> usize {
        let Period { seconds, samples, cpu, .. } = self.period;
        let workers = self.workers as f64;
        let rate = samples / seconds;
        if let Some((fewer, earlier_rate)) = self.trial.take() {
            let hoped_gain = workers / fewer as f64 - 1.0;
            if rate < earlier_rate * (1.0 + hoped_gain / 3.0) {
                self.pause_left = self.backoff.fail(MAX_PAUSE);
                return fewer;
            }
            self.backoff.reset();
        }
        if let Some(fewer) = self.without_queue() {
            return fewer;
        }
        let must_wait = self.pause_left > 0.0 || self.period.no_trial > 0.0;
        if self.is_saturated() || must_wait || self.workers == self.max {
            return self.workers;
        }
        self.trial = Some((self.workers, rate));
        let to_fill_cores = self.cores as f64 * seconds / cpu;
        (workers * to_fill_cores.min(2.0)).ceil() as usize
    }

    fn while_fed(&mut self) -> usize {
        let Period { seconds, busy, .. } = self.period;
        self.trial = None;
        // Twice the average leaves room for bursts.
        let enough = (2.0 * busy / seconds).ceil() as usize;
        if seconds >= IDLE_PERIOD { enough.min(self.workers) } else { self.workers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORES: usize = 4;
    const TICK: f64 = 0.02;

    /// Samples that compute and block, a user who takes at most `demand` a second, and a shared
    /// resource that allows at most `ceiling`.
    struct World {
        compute: f64,
        block: f64,
        demand: f64,
        ceiling: f64,
    }

    const BLOCKING: World = World { compute: 1e-4, block: 0.02, demand: 1000.0, ceiling: 1e9 };

    impl World {
        /// The number of workers after each tick.
        fn run(&self, sizing: &mut Sizing, seconds: f64) -> Vec<usize> {
            let tick = |_| {
                let workers = sizing.workers as f64;
                let alone = self.compute + self.block;
                let supply = (workers / alone).min(CORES as f64 / self.compute).min(self.ceiling);
                let rate = supply.min(self.demand);
                let starved = supply < self.demand;
                let by_cores = starved && rate * self.compute >= CORES as f64;
                sizing.observe(Period {
                    seconds: TICK,
                    samples: TICK * rate,
                    busy: TICK * if starved { workers } else { rate * alone },
                    starved: TICK * f64::from(starved),
                    blocked_by_slow: TICK * f64::from(rate == 0.0 && starved),
                    cpu: TICK * rate * self.compute,
                    queued: TICK * f64::from(by_cores) * (1.0 - rate * alone / workers),
                    ..Period::default()
                })
            };
            (0..(seconds / TICK) as usize).map(tick).collect()
        }
    }

    #[test]
    fn blocking_steps_get_enough_workers_which_go_when_the_user_slows() {
        let mut sizing = Sizing::new(CORES, 256);
        let sizes = BLOCKING.run(&mut sizing, 10.0);
        assert!(sizes[25..].iter().all(|size| (21..=42).contains(size)), "{sizes:?}");
        let sizes = World { demand: 10.0, ..BLOCKING }.run(&mut sizing, 3.0);
        assert_eq!(sizes.last(), Some(&CORES));
    }

    #[test]
    fn saturated_cores_get_no_more_and_lose_the_extra_ones() {
        let mut sizing = Sizing::new(CORES, 256);
        let computing = World { compute: 0.01, block: 0.0, ..BLOCKING };
        assert!(computing.run(&mut sizing, 10.0).iter().all(|&size| size == CORES));
        BLOCKING.run(&mut sizing, 2.0);
        assert!(computing.run(&mut sizing, 2.5).last() <= Some(&(CORES + 1)));
    }

    #[test]
    fn workers_that_queue_for_the_cores_go_although_some_idle() {
        let mut sizing = Sizing { workers: 64, ..Sizing::new(2, 256) };
        for _ in 0..150 {
            let busy = (sizing.workers as f64 / 2.0).max(2.0);
            let queued = TICK * (busy - 2.0) / sizing.workers as f64;
            let seconds = TICK;
            let samples = 20.0;
            let cpu = 2.0 * TICK;
            sizing.observe(Period {
                seconds,
                samples,
                busy: TICK * busy,
                cpu,
                queued,
                ..Period::default()
            });
        }
        assert!(sizing.workers <= 6, "{}", sizing.workers);
    }

    #[test]
    fn growth_stops_where_it_fills_the_cores() {
        let half_blocking = World { compute: 0.01, block: 0.015, ..BLOCKING };
        let sizes = half_blocking.run(&mut Sizing::new(CORES, 256), 10.0);
        assert!(sizes[50..].iter().all(|size| (9..=11).contains(size)), "{sizes:?}");
    }

    #[test]
    fn growth_that_does_not_pay_is_undone_and_rarely_tried_again() {
        let one_lock = World { compute: 0.002, block: 0.0, ceiling: 500.0, ..BLOCKING };
        let sizes = one_lock.run(&mut Sizing::new(CORES, 256), 100.0);
        assert!(sizes.iter().all(|&size| size <= 2 * CORES));
        assert!(sizes.iter().filter(|&&size| size > CORES).count() < sizes.len() / 100);
    }

    #[test]
    fn no_trial_risks_a_time_out() {
        let [seconds, starved, no_trial, busy] = [1.0; 4];
        let period = Period { seconds, samples: 99.0, busy, starved, ..Period::default() };
        assert_eq!(Sizing::new(1, 64).observe(period), 2);
        assert_eq!(Sizing::new(1, 64).observe(Period { no_trial, ..period }), 1);
    }

    #[test]
    fn samples_that_take_turns_are_no_jam() {
        let mut sizing = Sizing::new(2, 64);
        let sizes = (1..10_000).map(|tick| {
            let samples = f64::from(tick % 8 == 0);
            let busy = TICK * sizing.workers as f64;
            let seconds = TICK;
            let starved = TICK;
            let blocked_by_slow = TICK;
            sizing.observe(Period {
                seconds,
                samples,
                busy,
                starved,
                blocked_by_slow,
                ..Period::default()
            })
        });
        let mut sizes: Vec<usize> = sizes.collect();
        sizes.sort_unstable();
        assert!(sizes[sizes.len() / 2] <= 4 && sizes.last() <= Some(&8), "{sizes:?}");
    }

    #[test]
    fn workers_are_added_while_slow_samples_hold_them_all() {
        let sizes = World { ceiling: 0.0, ..BLOCKING }.run(&mut Sizing::new(CORES, 20), 2.0);
        assert!(sizes[5] > CORES && sizes.last() == Some(&20), "{sizes:?}");
    }
}
