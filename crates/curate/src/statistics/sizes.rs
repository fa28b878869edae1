//! Histograms of sizes, whose bins need no earlier look at the data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A bin has the sizes that agree in this many leading bits: four bins for each doubling.
const BITS: u32 = 3;

/// How one measure, such as the height, is spread over the samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sizes {
    /// The smallest.
    pub min: u64,
    /// The largest.
    pub max: u64,
    /// The mean.
    pub mean: f64,
    /// For each bin that is not empty: its smallest size, its largest, and its count.
    pub histogram: Vec<[u64; 3]>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Histogram {
    bins: BTreeMap<u64, [u64; 3]>,
    sum: u128,
}

impl Histogram {
    pub fn add(&mut self, size: usize) {
        let size = size as u64;
        let shift = (u64::BITS - size.leading_zeros()).saturating_sub(BITS);
        self.add_to(size >> shift << shift, [size, size, 1]);
        self.sum += u128::from(size);
    }

    fn add_to(&mut self, start: u64, [min, max, count]: [u64; 3]) {
        let bin = self.bins.entry(start).or_insert([min, max, 0]);
        *bin = [bin[0].min(min), bin[1].max(max), bin[2] + count];
    }

    pub fn merge(&mut self, other: Self) {
        other.bins.into_iter().for_each(|(start, bin)| self.add_to(start, bin));
        self.sum += other.sum;
    }

    pub fn report(self) -> Option<Sizes> {
        let histogram: Vec<_> = self.bins.into_values().collect();
        let mean = self.sum as f64 / histogram.iter().map(|bin| bin[2]).sum::<u64>() as f64;
        Some(Sizes { min: histogram.first()?[0], max: histogram.last()?[1], mean, histogram })
    }
}
