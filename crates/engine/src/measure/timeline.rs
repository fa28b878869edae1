//! Running totals, and what they were at moments spread over the whole run.

use std::collections::VecDeque;

use feedline_core::meter::Probed;

use super::Levels;

/// When there are so many points, every other one goes.
const MOST_POINTS: usize = 400;
const FIRST_INTERVAL: f64 = 0.02;
/// A verdict leaves out this share of the run, as warming up, and looks no further back than that.
const WARM_UP: f64 = 0.25;
const LONGEST_LOOK_BACK: f64 = 300.0;
const LATEST_INTERVAL: f64 = 10.0;

macro_rules! tally {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Sums over some time. Counts are floats too, since they are only ever divided.
        #[derive(Clone, Debug, Default)]
        pub struct Tally {
            $($(#[$doc])* pub $name: f64,)*
            /// Each stage's seconds, and those of them that were probed.
            pub stages: Vec<(f64, Probed)>,
        }

        impl Tally {
            pub fn since(&self, earlier: &Tally) -> Tally {
                let stage = |(at, now): (usize, &(f64, Probed))| {
                    let then = earlier.stages.get(at).copied().unwrap_or_default();
                    (now.0 - then.0, now.1.merged(then.1, |now, then| now - then))
                };
                let stages = self.stages.iter().enumerate().map(stage).collect();
                Tally { $($name: (self.$name - earlier.$name).max(0.0),)* stages }
            }
        }
    };
}

tally! {
    /// The time within passes.
    seconds,
    /// The part of that in which the loop waited for the workers,
    waited,
    /// for what the calling thread did for a batch, such as asking an iterable,
    aside,
    /// and for the copy to a device.
    transfer,
    batches,
    samples,
    /// The samples that the workers have made, prefetched ones included.
    made,
    /// `seconds` times the workers.
    worker_seconds,
    /// The batches that were ready, and the workers that were busy, summed over the hand-overs.
    ready,
    running,
    /// The CPU seconds of this process and of the loop's thread, and the seconds and the samples
    /// made over which those were read.
    cpu,
    loop_cpu,
    cpu_span,
    cpu_made,
    cpu_elsewhere,
    /// The seconds that the threads which make samples computed, and were ready to but had no core.
    computed,
    queued,
    /// The looks that found the loop waiting, and those that found the budget used up too.
    stalls,
    stalls_for_memory,
    /// How often the loop took the GIL back after a wait, and how often a worker had it.
    gil_tries,
    gil_held,
    decoded_bytes,
    loads,
    load_seconds,
    loaded_rows,
    fetched_bytes,
    cache_hits,
    cache_misses,
}

impl Tally {
    /// The seconds in which the loop did not work, for want of data.
    pub fn stalled(&self) -> f64 {
        (self.waited + self.aside + self.transfer).min(self.seconds)
    }

    pub fn stalled_share(&self) -> f64 {
        self.stalled() / self.seconds.max(f64::MIN_POSITIVE)
    }

    pub fn rate(&self) -> f64 {
        if self.seconds > 0.0 { self.samples / self.seconds } else { 0.0 }
    }
}

#[derive(Clone, Debug)]
pub struct Point {
    pub tally: Tally,
    pub levels: Levels,
    /// The share of the time in which this rank's GPU was busy.
    pub gpu: Option<f64>,
}

pub struct Timeline {
    pub points: Vec<Point>,
    interval: f64,
    /// Totals of the last minutes, of which `points` has too few in a long run.
    pub latest: VecDeque<Tally>,
    due: f64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { points: Vec::new(), interval: FIRST_INTERVAL, latest: VecDeque::new(), due: 0.0 }
    }
}

impl Timeline {
    /// Whether it wants a point. That is at least once a second, though it keeps fewer.
    #[inline]
    pub fn is_due(&self, seconds: f64) -> bool {
        seconds >= self.due
    }

    pub fn add(&mut self, point: Point) {
        let seconds = point.tally.seconds;
        self.due = seconds + self.interval.min(1.0);
        if self.latest.back().is_none_or(|last| seconds >= last.seconds + LATEST_INTERVAL) {
            self.latest.push_back(point.tally.clone());
            self.latest.pop_front_if(|first| first.seconds < seconds - 2.0 * LONGEST_LOOK_BACK);
        }
        if self.points.last().is_some_and(|last| seconds < last.tally.seconds + self.interval) {
            return;
        }
        if self.points.len() == MOST_POINTS {
            self.points = std::mem::take(&mut self.points).into_iter().step_by(2).collect();
            self.interval = (2.0 * self.interval).max(seconds / MOST_POINTS as f64);
        }
        self.points.push(point);
    }

    /// What `now` has added of late. The first batch counts only if it is the only one.
    pub fn recent(&self, now: &Tally) -> Tally {
        let from = (WARM_UP * now.seconds).max(now.seconds - LONGEST_LOOK_BACK);
        let all = self.points.iter().map(|point| &point.tally).chain(&self.latest);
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
        let (mut timeline, mut now) = (Timeline::default(), Tally::default());
        for step in 0..2_000_000 {
            now.seconds += 0.5;
            now.batches += 1.0;
            now.waited += if step < 1_999_300 { 0.45 } else { 0.05 };
            if timeline.is_due(now.seconds) {
                timeline.add(Point { tally: now.clone(), levels: Levels::default(), gpu: None });
            }
        }
        assert!((MOST_POINTS / 2..=MOST_POINTS).contains(&timeline.points.len()));
        let recent = timeline.recent(&now);
        assert!((300.0..330.0).contains(&recent.seconds), "{}", recent.seconds);
        assert!((recent.stalled_share() - 0.1).abs() < 1e-6);
    }
}
