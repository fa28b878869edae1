//! Running totals, and a bounded history of them that spans the whole run.

use std::collections::VecDeque;

use feedline_core::meter::Probed;

/// At this many points, every other one is dropped.
const MAX_POINTS: usize = 400;
const FIRST_INTERVAL: f64 = 0.02;
/// The diagnosis ignores this first share of the run as warm-up.
const WARM_UP: f64 = 0.25;
/// The diagnosis covers at most this many seconds.
const MAX_LOOK_BACK: f64 = 300.0;
const LATEST_INTERVAL: f64 = 10.0;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Totals over a period. Counts are floats too, because they are only used in ratios.
        #[derive(Clone, Debug, Default)]
        pub struct Counters {
            $($(#[$doc])* pub $name: f64,)*
            /// Each stage's total seconds, and its sampled CPU use.
            pub stages: Vec<(f64, Probed)>,
        }

        impl Counters {
            pub fn since(&self, earlier: &Counters) -> Counters {
                let stage = |(at, now): (usize, &(f64, Probed))| {
                    let then = earlier.stages.get(at).copied().unwrap_or_default();
                    (now.0 - then.0, now.1.merged(then.1, |now, then| now - then))
                };
                let stages = self.stages.iter().enumerate().map(stage).collect();
                Counters { $($name: (self.$name - earlier.$name).max(0.0),)* stages }
            }
        }
    };
}

counters! {
    /// The time within passes.
    seconds,
    /// Time that the training loop waited for the workers.
    waited,
    /// Time that it waited for work on its own thread, such as advancing an iterable.
    waited_inline,
    /// Time that it waited for device transfers.
    transfer,
    batches,
    samples,
    /// Samples that the workers have processed, including prefetched ones.
    processed,
    /// `seconds` times the workers.
    worker_seconds,
    /// Ready batches, summed over all yields.
    ready,
    /// Busy workers, summed over all yields.
    running,
    /// CPU seconds of this process.
    cpu,
    /// CPU seconds of the training thread.
    loop_cpu,
    /// The part of `seconds` that those two CPU times cover.
    cpu_span,
    /// The part of `processed` that those two CPU times cover.
    cpu_processed,
    /// CPU seconds in worker processes and actors.
    cpu_elsewhere,
    /// Seconds that the worker threads ran on a core.
    computed,
    /// Seconds that they were runnable, but had no core.
    queued,
    /// Polls that found the training loop waiting.
    stalls,
    /// Those polls that also found the memory budget exhausted.
    stalls_for_memory,
    /// How often the training loop reacquired the GIL after a wait.
    gil_tries,
    /// How often a worker held the GIL at that moment.
    gil_held,
    decoded_bytes,
    loads,
    load_seconds,
    loaded_rows,
    fetched_bytes,
    cache_hits,
    cache_misses,
}

impl Counters {
    /// The time that the training loop was blocked on data.
    pub fn stalled(&self) -> f64 {
        (self.waited + self.waited_inline + self.transfer).min(self.seconds)
    }

    pub fn stalled_share(&self) -> f64 {
        self.stalled() / self.seconds.max(f64::MIN_POSITIVE)
    }

    pub fn rate(&self) -> f64 {
        if self.seconds > 0.0 { self.samples / self.seconds } else { 0.0 }
    }
}

/// The engine's occupancy at the moment it yields a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Levels {
    pub workers: usize,
    pub running: usize,
    pub ready: usize,
}

#[derive(Clone, Debug)]
pub struct Point {
    pub counters: Counters,
    pub levels: Levels,
    /// The share of the time in which this rank's GPU was busy.
    pub gpu: Option<f64>,
}

pub struct Timeline {
    pub points: Vec<Point>,
    interval: f64,
    /// Totals from the last few minutes, which `points` covers too sparsely in a long run.
    pub latest: VecDeque<Counters>,
    due: f64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { points: Vec::new(), interval: FIRST_INTERVAL, latest: VecDeque::new(), due: 0.0 }
    }
}

impl Timeline {
    /// Whether a new point is due. One is at least once per second, although fewer are kept.
    #[inline]
    pub fn is_due(&self, seconds: f64) -> bool {
        seconds >= self.due
    }

    pub fn add(&mut self, point: Point) {
        let seconds = point.counters.seconds;
        self.due = seconds + self.interval.min(1.0);
        if self.latest.back().is_none_or(|last| seconds >= last.seconds + LATEST_INTERVAL) {
            self.latest.push_back(point.counters.clone());
            self.latest.pop_front_if(|first| first.seconds < seconds - 2.0 * MAX_LOOK_BACK);
        }
        if self.points.last().is_some_and(|last| seconds < last.counters.seconds + self.interval) {
            return;
        }
        if self.points.len() == MAX_POINTS {
            self.points = std::mem::take(&mut self.points).into_iter().step_by(2).collect();
            self.interval = (2.0 * self.interval).max(seconds / MAX_POINTS as f64);
        }
        self.points.push(point);
    }

    /// The increase in `now` over the recent period. The first batch counts only if it is the only
    /// one.
    pub fn recent(&self, now: &Counters) -> Counters {
        let from = (WARM_UP * now.seconds).max(now.seconds - MAX_LOOK_BACK);
        let all = self.points.iter().map(|point| &point.counters).chain(&self.latest);
        let mut earlier = all.filter(|then| then.batches < now.batches);
        let before = earlier.clone().filter(|then| then.seconds <= from);
        let start = before.max_by(|a, b| a.seconds.total_cmp(&b.seconds)).or(earlier.next());
        start.map_or_else(|| now.clone(), |then| now.since(then))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_few_points_and_is_judged_by_its_latest_minutes() {
        let mut timeline = Timeline::default();
        let mut now = Counters::default();
        for batch in 0..2_000_000 {
            now.seconds += 0.5;
            now.batches += 1.0;
            now.waited += if batch < 1_999_300 { 0.45 } else { 0.05 };
            if timeline.is_due(now.seconds) {
                timeline.add(Point { counters: now.clone(), levels: Levels::default(), gpu: None });
            }
        }
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&timeline.points.len()));
        let recent = timeline.recent(&now);
        assert!((300.0..330.0).contains(&recent.seconds), "{}", recent.seconds);
        assert!((recent.stalled_share() - 0.1).abs() < 1e-6);
    }
}
