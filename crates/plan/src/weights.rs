//! Weighted sampling of an epoch, by stratified resampling.
//!
//! The samples lie on a line, each with a length equal to its expected count. Slot s takes the
//! sample at a random point between s and s + 1. So each count is within two of its expectation,
//! and slots are in storage order, which lets a block shuffle work on them.

use feedline_core::seed::{Rng, combine};
use feedline_core::{Error, Result, ensure};

/// A weight for each place, which is a sample's offset in storage order.
#[derive(Debug)]
pub struct Weights {
    /// Where each place ends on the line.
    ends: Vec<f64>,
    /// The last place with any weight.
    last: usize,
    pub(crate) hash: u64,
}

impl Weights {
    /// `weights` are by dataset index, and `index` returns the index at each place.
    pub fn new(weights: &[f64], index: impl Fn(u64) -> u64) -> Result<Self> {
        let total: f64 = weights.iter().sum();
        if let Some(at) = weights.iter().position(|weight| !(weight.is_finite() && *weight >= 0.0))
        {
            let found = format!("number {at} is {}", weights[at]);
            let problem = format!("sample_weights must be finite and at least 0, but {found}");
            return Err(Error::Argument(problem));
        }
        ensure(total.is_finite() && total > 0.0, || format!("sample_weights add up to {total}"))?;
        let weight = |place: usize| weights[index(place as u64) as usize];
        let ends = (0..weights.len()).scan(0.0, |sum, place| {
            *sum += weight(place);
            Some(*sum / total * weights.len() as f64)
        });
        Ok(Self {
            ends: ends.collect(),
            last: (0..weights.len()).rposition(|place| weight(place) > 0.0).unwrap_or(0),
            hash: weights.iter().map(|weight| weight.to_bits()).fold(0, combine),
        })
    }

    /// The place that `slot` takes under `key`.
    #[inline]
    pub(crate) fn place(&self, slot: u64, key: u64) -> u64 {
        // The margin keeps the rounding of the sums from moving a point into a neighbour.
        let point = slot as f64 + Rng::new(combine(key, slot)).uniform(1e-4, 1.0 - 1e-4);
        self.ends.partition_point(|&end| end <= point).min(self.last) as u64
    }

    /// The first slot that takes `place` or a later one.
    pub(crate) fn first_slot(&self, place: u64, key: u64) -> u64 {
        let slots = self.ends.len() as u64;
        let Some(before) = place.checked_sub(1) else { return 0 };
        let slot = self.ends[before as usize] as u64;
        if place > self.last as u64 || slot >= slots {
            return slots;
        }
        slot + u64::from(self.place(slot, key) < place)
    }
}
