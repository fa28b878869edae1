//! The distribution of some durations.

use hdrhistogram::Histogram;
use serde::Serialize;

/// An hour.
const MOST_NANOSECONDS: u64 = 3_600_000_000_000;

/// Durations in seconds, to within 1%. All are 0 until there is one.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Percentiles {
    /// The median.
    pub p50: f64,
    /// Nine in ten take no longer.
    pub p90: f64,
    /// 99 in 100 take no longer.
    pub p99: f64,
    /// The longest.
    pub max: f64,
}

/// It takes no memory until it is used.
#[derive(Clone, Default)]
pub struct Times {
    nanoseconds: Option<Histogram<u64>>,
    pub sum: f64,
}

impl Times {
    pub fn add(&mut self, seconds: f64, count: u64) {
        let new = || Histogram::new_with_max(MOST_NANOSECONDS, 2).expect("the bounds are valid");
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

    /// Each duration that has occurred, rising, and how often.
    pub fn each(&self) -> impl Iterator<Item = (f64, u64)> {
        let recorded = self.nanoseconds.iter().flat_map(Histogram::iter_recorded);
        recorded.map(|step| (step.value_iterated_to() as f64 / 1e9, step.count_at_value()))
    }
}
