//! Chooses the batch size with the most training progress per second, from the gradient noise
//! scale.
//!
//! The method is AdaptDL's, from Qiao et al., "Pollux" (2021). Here the step time includes the wait
//! for data.

use std::collections::{BTreeMap, VecDeque};

use feedline_core::{Error, Result, ensure, lower_median};
use serde::{Deserialize, Serialize};

/// The version of the saved state's format.
const FORMAT_VERSION: u64 = 1;
/// The decay of the moving averages, for each initial batch's worth of measured samples.
const DECAY: f64 = 0.999;
const MIN_OBSERVATIONS: u64 = 10;
/// Another size must be predicted to be better by this factor.
const MIN_GAIN: f64 = 1.05;
const TIMES_KEPT: usize = 5;
/// A step that waits for less than this fraction of its time is not data-bound.
const NEGLIGIBLE_STALL: f64 = 0.05;

/// The gradient statistics. They are valid for any number of ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Noise {
    version: u64,
    /// The samples, over all ranks, that the learning rate was chosen for.
    initial: f64,
    /// Moving averages of the true gradient's squared norm, of the variance of an initial batch's
    /// gradient, and of 1, which corrects their bias.
    signal: f64,
    variance: f64,
    weight: f64,
    observations: u64,
}

/// Chooses among multiples of an initial batch size, deterministically.
#[derive(Clone, Debug)]
pub struct Goodput {
    noise: Noise,
    min_size: u64,
    max_size: u64,
    /// How many of the loader's batches make one step, over all ranks.
    parts: u64,
    /// The latest compute times of a step, in seconds, by batch size.
    times: BTreeMap<u64, VecDeque<f64>>,
    times_added: u64,
    /// The loader's seconds per sample, once it has been the bottleneck.
    data_seconds: f64,
}

impl Goodput {
    /// For batch sizes from `initial` to `max_size`, of which `parts` make one step.
    pub fn new(initial: u64, max_size: u64, parts: u64) -> Result<Self> {
        ensure(max_size >= initial, || {
            format!("max_batch_size is {max_size}, below the loader's batch size of {initial}")
        })?;
        let global = initial as f64 * parts as f64;
        let noise = Noise { version: FORMAT_VERSION, initial: global, ..Noise::default() };
        Ok(Self {
            noise,
            min_size: initial,
            max_size,
            parts,
            times: BTreeMap::new(),
            times_added: 0,
            data_seconds: 0.0,
        })
    }

    /// Records `count` gradients of `batch_size` samples each: the mean of their squared norms, and
    /// the squared norm of their mean.
    pub fn add_gradients(
        &mut self,
        batch_size: u64,
        count: u64,
        mean_of_squares: f64,
        square_of_mean: f64,
    ) {
        let noise = &mut self.noise;
        let count = count as f64;
        let scale = count * batch_size as f64 / noise.initial;
        let signal = (count * square_of_mean - mean_of_squares) / (count - 1.0);
        let variance = scale * (mean_of_squares - square_of_mean) / (count - 1.0);
        // Mixed precision lets gradients overflow now and then.
        if signal.is_finite() && variance.is_finite() {
            let kept = DECAY.powf(scale);
            for (average, new) in [
                (&mut noise.signal, signal),
                (&mut noise.variance, variance),
                (&mut noise.weight, 1.0),
            ] {
                *average = kept * *average + (1.0 - kept) * new;
            }
            noise.observations += 1;
        }
    }

    /// Records that a step with `batch_size` took `computing` seconds, and waited another `stalled`
    /// for data.
    pub fn add_time(&mut self, batch_size: u64, computing: f64, stalled: f64) {
        // A larger size may have been measured at a slow moment, so retry it, at growing intervals.
        self.times_added += 1;
        if self.times_added.is_power_of_two() {
            self.times.retain(|&size, _| size <= batch_size);
        }
        let times = self.times.entry(batch_size).or_default();
        times.truncate(TIMES_KEPT - 1);
        times.push_front(computing.max(1e-9));
        let per_sample = (computing + stalled) / batch_size as f64;
        let is_data_bound = stalled > NEGLIGIBLE_STALL * (computing + stalled);
        self.data_seconds =
            if is_data_bound { per_sample } else { self.data_seconds.min(per_sample) / 2.0 };
    }

    fn signal_and_variance(&self) -> Option<(f64, f64)> {
        let Noise { signal, variance, weight, observations, .. } = self.noise;
        // The floor on the variance is relative, so that the scale of the loss does not matter.
        let signal = (signal / weight).max(0.0);
        let variance = variance / weight;
        (observations > 0).then_some((signal, variance.max(1e-6 * signal).max(f64::MIN_POSITIVE)))
    }

    /// The samples, over all ranks, at which a gradient has as much noise as signal.
    pub fn noise_scale(&self) -> Option<f64> {
        self.signal_and_variance().map(|(signal, variance)| self.noise.initial * variance / signal)
    }

    /// How many initial steps one step with `batch_size` is worth.
    pub fn gain(&self, batch_size: u64) -> f64 {
        let scale = batch_size as f64 * self.parts as f64 / self.noise.initial;
        self.signal_and_variance()
            .map_or(1.0, |(signal, variance)| (variance + signal) / (variance / scale + signal))
    }

    /// The intercept and slope of a line through each size's median time, by relative least
    /// squares. With only one size, the slope is 0.
    fn fit_compute_time(&self) -> (f64, f64) {
        let point = |(&size, times): (&u64, &VecDeque<f64>)| {
            Some((size as f64, lower_median(times.iter().copied())?))
        };
        let points: Vec<(f64, f64)> = self.times.iter().filter_map(point).collect();
        let sum = |of: &dyn Fn(f64, f64) -> f64| {
            points.iter().map(|&(x, y)| of(x, y) / (y * y)).sum::<f64>()
        };
        let x = sum(&|x, _| x) / sum(&|_, _| 1.0);
        let y = sum(&|_, y| y) / sum(&|_, _| 1.0);
        let slope = sum(&|u, v| (u - x) * (v - y)) / sum(&|u, _| (u - x) * (u - x));
        let slope = if points.len() > 1 { slope.clamp(0.0, y / x) } else { 0.0 };
        (y - slope * x, slope)
    }

    /// The batch size to use after `current`.
    pub fn choose(&self, current: u64) -> u64 {
        let Some(&tried) =
            self.times.keys().last().filter(|_| self.noise.observations >= MIN_OBSERVATIONS)
        else {
            return current;
        };
        let (fixed, per_sample) = self.fit_compute_time();
        // The loader runs while the step computes, so the slower of the two determines the step
        // time.
        let seconds = |size: f64| (fixed + per_sample * size).max(self.data_seconds * size);
        let goodput = |size: u64| self.gain(size) / seconds(size as f64);
        let multiples =
            (0..128).map(|half_octaves| (0.5 * f64::from(half_octaves)).exp2().round() as u64);
        let sizes = multiples.map(|multiple| multiple.saturating_mul(self.min_size));
        // The line is trusted only a little beyond what was measured.
        let sizes = sizes.take_while(|&size| size <= self.max_size.min(tried.saturating_mul(2)));
        let best = sizes.max_by(|&a, &b| goodput(a).total_cmp(&goodput(b)));
        best.filter(|&best| goodput(best) > MIN_GAIN * goodput(current)).unwrap_or(current)
    }

    /// The gradient statistics, and the global batch size for `batch_size`, as JSON.
    pub fn state(&self, batch_size: u64) -> String {
        serde_json::json!({"noise": self.noise, "step_size": batch_size * self.parts}).to_string()
    }

    /// Restores `state`, and returns the batch size that comes closest to its global batch size.
    pub fn load_state(&mut self, state: &str) -> Result<u64> {
        #[derive(Deserialize)]
        struct Saved {
            noise: Noise,
            step_size: u64,
        }
        let invalid = |why: String| {
            Error::State(format!("this is not the state of an AdaptiveBatchSize: {why}"))
        };
        let Saved { noise, step_size } =
            serde_json::from_str(state).map_err(|error| invalid(error.to_string()))?;
        if noise.version > FORMAT_VERSION {
            return Err(Error::State(
                "this state is from a newer Feedline; upgrade to read it".into(),
            ));
        }
        if noise.initial < 1.0 || noise.observations > 0 && noise.weight <= 0.0 {
            return Err(invalid("its numbers are inconsistent".into()));
        }
        self.noise = noise;
        let multiple = (step_size as f64 / (self.parts * self.min_size) as f64).round() as u64;
        Ok(multiple.clamp(1, self.max_size / self.min_size) * self.min_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that it converges to, for exact gradients of a known noise scale. A step computes
    /// for 10 ms plus 10 us per sample, and the loader takes `data` seconds per sample.
    fn converged(noise_scale: f64, data: f64) -> (u64, Goodput) {
        let mut goodput = Goodput::new(32, 1 << 14, 2).unwrap();
        let mut size = 32;
        for _ in 0..200 {
            let samples = size as f64;
            let computing = 0.01 + 1e-5 * size as f64;
            goodput.add_gradients(
                size,
                2,
                1.0 + noise_scale / samples,
                1.0 + noise_scale / samples / 2.0,
            );
            goodput.add_gradients(size, 2, f64::INFINITY, f64::NAN);
            goodput.add_time(size, computing, (data * samples - computing).max(0.0));
            size = goodput.choose(size);
        }
        (size, goodput)
    }

    #[test]
    fn it_settles_near_the_geometric_mean_of_the_noise_scale_and_the_break_even_size() {
        for noise_scale in [20.0, 500.0, 20_000.0] {
            let (size, goodput) = converged(noise_scale, 0.0);
            assert!((goodput.noise_scale().unwrap() / noise_scale - 1.0).abs() < 1e-6);
            let best = (1000.0 * noise_scale / 2.0).sqrt();
            let progress =
                |size: f64| 1.0 / (1.0 + noise_scale / 2.0 / size) / (0.01 + 1e-5 * size);
            assert!(progress(size as f64) > 0.94 * progress(best), "{size} against {best}");
        }
    }

    #[test]
    fn a_size_that_was_slow_once_is_tried_again() {
        let mut goodput = Goodput::new(32, 256, 2).unwrap();
        let mut size = 32;
        let mut is_unlucky = true;
        for _ in 0..40 {
            goodput.add_gradients(size, 2, 1.0 + 1e4 / size as f64, 1.0 + 5e3 / size as f64);
            let is_slow = size > 32 && is_unlucky;
            is_unlucky &= !is_slow;
            goodput.add_time(size, if is_slow { 0.05 } else { 0.01 }, 0.0);
            size = goodput.choose(size);
        }
        assert_eq!((size, is_unlucky), (256, false));
    }

    #[test]
    fn a_slow_loader_keeps_the_batches_small() {
        assert!(converged(20_000.0, 0.0).0 > 1000);
        assert!(converged(20_000.0, 1e-4).0 <= 256);
    }

    #[test]
    fn a_state_keeps_the_step_size_on_other_ranks() {
        let (size, goodput) = converged(500.0, 0.0);
        let mut other = Goodput::new(16, 1 << 14, 4).unwrap();
        assert_eq!(other.load_state(&goodput.state(size)).unwrap(), size / 2);
        assert_eq!(other.gain(size / 2), goodput.gain(size));
        assert!(other.load_state("{}").is_err());
    }
}
