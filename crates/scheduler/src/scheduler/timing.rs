//! How long recent samples took, and how fast the user takes batches. Times are in seconds.

use std::collections::VecDeque;

const RECENT: usize = 256;
/// Sorting the recent times after every sample would cost more than a cheap sample does.
const RESORT_EVERY: usize = 16;

#[derive(Default)]
pub struct Timing {
    /// Each time, and whether it was past the 75th percentile of its day.
    recent: VecDeque<(f64, bool)>,
    unsorted: usize,
    pub spread: Option<Spread>,
    /// A quick average, which follows a change within a few samples.
    pub latest: Option<f64>,
    /// A steady average of the samples that were not predicted to be slow.
    pub ordinary: Option<f64>,
    user_step: Option<f64>,
}

/// A summary of the recent samples' times.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub mean: f64,
    pub p75: f64,
    pub p90: f64,
    /// A sample that takes longer than this counts as slow.
    pub slow: f64,
}

impl Timing {
    /// Records a sample's time, and returns whether it counts as slow.
    pub fn add(&mut self, time: f64) -> bool {
        let before = self.spread;
        self.latest = Some(self.latest.map_or(time, |earlier| (3.0 * earlier + time) / 4.0));
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((time, before.is_some_and(|spread| time > spread.p75)));
        self.unsorted += 1;
        if self.unsorted >= RESORT_EVERY.min(self.recent.len() / 8) {
            self.summarise();
        }
        before.is_some_and(|spread| time > spread.slow)
    }

    /// Also counts `time` among those of the samples that were not predicted to be slow.
    pub fn add_ordinary(&mut self, time: f64) {
        self.ordinary = Some(self.ordinary.map_or(time, |earlier| (63.0 * earlier + time) / 64.0));
    }

    fn summarise(&mut self) {
        let mut times = [0.0; RECENT];
        let count = self.recent.len();
        for (copy, &(time, _)) in times.iter_mut().zip(&self.recent) {
            *copy = time;
        }
        let times = &mut times[..count];
        let mean = times.iter().sum::<f64>() / count as f64;
        let [p90, p75] = [90, 75]
            .map(|percent| *times.select_nth_unstable_by(count * percent / 100, f64::total_cmp).1);
        // While times rise, the 75th percentile lags, and marks far more than a quarter.
        let too_many = 3 * self.recent.iter().filter(|&&(_, marked)| marked).count() > count;
        self.spread = Some(Spread { mean, p75, p90, slow: if too_many { p90 } else { p75 } });
        self.unsorted = 0;
    }

    /// Records the time from yielding a batch until the user asked for the next.
    pub fn add_user_step(&mut self, time: f64) {
        // A pause to validate or to save must not make the user look slow.
        let smoothed = |step: f64| (3.0 * step + time.min(2.0 * step.max(1e-3))) / 4.0;
        self.user_step = Some(self.user_step.map_or(time, smoothed).min(4.0 * time.max(1e-6)));
    }

    /// The time from one batch to the next: the user's step, or the workers' if they are slower.
    pub fn batch_interval(&self, rows: usize, workers: usize) -> f64 {
        self.workers_step(rows, workers).max(self.user_step.unwrap_or(0.0))
    }

    /// Whether the workers have less than a third of their time to spare.
    pub fn can_fall_behind(&self, rows: usize, workers: usize) -> bool {
        self.user_step.is_none_or(|step| 1.5 * self.workers_step(rows, workers) > step)
    }

    fn workers_step(&self, rows: usize, workers: usize) -> f64 {
        self.spread.map_or(0.0, |spread| spread.mean) * rows as f64 / workers.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use feedline_core::seed::Rng;

    use super::*;

    #[test]
    fn slow_means_past_the_75th_percentile() {
        let mut timing = Timing::default();
        let mut rng = Rng::new(0);
        let marked = (0..4000).filter(|_| timing.add(rng.uniform(0.0, 1.0))).count();
        assert!((900..1100).contains(&marked), "{marked}");
        assert!((timing.spread.unwrap().slow - 0.75).abs() < 0.06);
    }

    #[test]
    fn the_90th_takes_over_while_the_75th_marks_too_many() {
        let mut timing = Timing::default();
        let mut rng = Rng::new(0);
        for sample in 0..1000 {
            timing.add(rng.uniform(0.0, 1.0) + f64::from(sample) / 300.0);
        }
        let spread = timing.spread.unwrap();
        assert!(spread.slow == spread.p90 && spread.p90 > spread.p75);
        for _ in 0..1000 {
            timing.add(rng.uniform(0.0, 1.0));
        }
        assert!(timing.spread.is_some_and(|spread| spread.slow == spread.p75));
    }

    #[test]
    fn one_long_pause_hardly_moves_the_batch_interval() {
        let mut timing = Timing::default();
        for step in [0.1, 0.1, 60.0] {
            timing.add_user_step(step);
        }
        assert!(timing.batch_interval(8, 2) < 0.13);
    }
}
