//! The mean, deviation and range of each channel, in a form that merges without cancellation.

use feedline_core::{Array, DType};
use serde::{Deserialize, Serialize};

/// This many numbers are converted at a time, and stay in the CPU's cache for both passes.
const CHUNK: usize = 4096;

/// Of the finite numbers only.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Moments {
    pub count: f64,
    pub mean: f64,
    /// The sum of the squared distances from the mean.
    squares: f64,
    pub min: f64,
    pub max: f64,
}

impl Default for Moments {
    fn default() -> Self {
        Self { count: 0.0, mean: 0.0, squares: 0.0, min: f64::INFINITY, max: f64::NEG_INFINITY }
    }
}

impl Moments {
    /// Of values that each come this many times.
    fn of(values: impl Iterator<Item = (f64, f64)> + Clone) -> Self {
        let values = values.filter(|&(value, times)| value.is_finite() && times > 0.0);
        let mut own = Self::default();
        let mut sum = 0.0;
        for (value, times) in values.clone() {
            (own.count, sum) = (own.count + times, sum + value * times);
            (own.min, own.max) = (own.min.min(value), own.max.max(value));
        }
        // Rounding must not give a constant a deviation.
        own.mean = if own.min == own.max { own.min } else { sum / own.count.max(1.0) };
        own.squares = values.map(|(value, times)| times * (value - own.mean).powi(2)).sum();
        own
    }

    /// By the formula of Chan, Golub and LeVeque.
    pub fn merge(&mut self, other: Self) {
        if self.count == 0.0 {
            *self = other;
        } else if other.count > 0.0 {
            let gap = other.mean - self.mean;
            let share = other.count / (self.count + other.count);
            self.squares += other.squares + gap * gap * self.count * share;
            self.mean += gap * share;
            self.count += other.count;
            (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        }
    }

    /// Of the same numbers, each divided by `divisor`, which is positive.
    pub fn divided(self, divisor: f64) -> Self {
        Self {
            count: self.count,
            mean: self.mean / divisor,
            squares: self.squares / (divisor * divisor),
            min: self.min / divisor,
            max: self.max / divisor,
        }
    }

    pub fn std(&self) -> f64 {
        (self.squares / self.count).sqrt()
    }
}

/// Adds the numbers of `array` to `channels`, which lie along its last axis or else its first.
pub fn add(channels: &mut [Moments], array: &Array, are_last: bool) {
    let dtype = array.dtype();
    let bytes = array.bytes();
    if bytes.is_empty() {
        return;
    }
    if are_last {
        return add_interleaved(channels, dtype, bytes);
    }
    let planes = bytes.chunks(bytes.len() / channels.len());
    channels.chunks_mut(1).zip(planes).for_each(|(own, plane)| add_interleaved(own, dtype, plane));
}

fn add_interleaved(channels: &mut [Moments], dtype: DType, bytes: &[u8]) {
    let width = channels.len();
    if dtype == DType::U8 && bytes.len() >= CHUNK * width {
        let mut counts = vec![[0u64; 256]; width];
        for pixel in bytes.chunks_exact(width) {
            counts.iter_mut().zip(pixel).for_each(|(own, &value)| own[usize::from(value)] += 1);
        }
        for (channel, counts) in channels.iter_mut().zip(&counts) {
            channel.merge(Moments::of((0..256).map(|at| (at as f64, counts[at] as f64))));
        }
        return;
    }
    let mut numbers = Vec::new();
    for chunk in bytes.chunks(CHUNK.next_multiple_of(width) * dtype.size()) {
        numbers.resize(chunk.len() / dtype.size(), 0f64);
        feedline_ops::convert(dtype, chunk, DType::F64, bytemuck::cast_slice_mut(&mut numbers))
            .expect("every type converts to float64");
        for (at, channel) in channels.iter_mut().enumerate() {
            channel.merge(Moments::of(numbers[at..].iter().step_by(width).map(|&n| (n, 1.0))));
        }
    }
}
