//! Latency histograms and percentiles.

use hdrhistogram::Histogram;
use serde::Serialize;

/// An hour.
const MAX_NANOSECONDS: u64 = 3_600_000_000_000;

/// Latency percentiles in seconds, accurate to 1%. All are 0 until a value is recorded.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Percentiles {
    /// The median.
    pub p50: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The maximum.
    pub max: f64,
}

/// A histogram of durations. It allocates on first use.
#[derive(Clone, Default)]
pub struct DurationHistogram {
    nanoseconds: Option<Histogram<u64>>,
    pub sum: f64,
}

impl DurationHistogram {
    pub fn add(&mut self, seconds: f64, count: u64) {
        let new = || Histogram::new_with_max(MAX_NANOSECONDS, 2).expect("the bounds are valid");
        self.nanoseconds.get_or_insert_with(new).saturating_record_n((seconds * 1e9) as u64, count);
        self.sum += seconds * count as f64;
    }

    pub fn count(&self) -> u64 {
        self.nanoseconds.as_ref().map_or(0, Histogram::len)
    }

    pub fn quantile(&self, share: f64) -> f64 {
        self.nanoseconds.as_ref().map_or(0.0, |all| all.value_at_quantile(share) as f64 / 1e9)
    }

    pub fn percentiles(&self) -> Percentiles {
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0].map(|share| self.quantile(share));
        Percentiles { p50, p90, p99, max }
    }

    /// Each recorded duration with its count, in ascending order.
    pub fn recorded(&self) -> impl Iterator<Item = (f64, u64)> {
        let recorded = self.nanoseconds.iter().flat_map(Histogram::iter_recorded);
        recorded.map(|bin| (bin.value_iterated_to() as f64 / 1e9, bin.count_at_value()))
    }
}
