//! Keyed hashing and the random number generator.
//!
//! Saved states and reproducible runs depend on these exact bits, which is why they are
//! spelled out here rather than left to a library that may change its streams. For the same reason,
//! code that shapes random numbers takes `exp` and `log` from `libm`, not from the system.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Separates the random streams that are derived from one user seed.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// The order of an epoch.
    Shuffle = 1,
    /// The parameters of random transforms.
    Augmentation = 2,
    /// The choice of a replacement for a bad sample.
    Replacement = 3,
    /// The parts of a split.
    Split = 4,
    /// The samples that weights or a mix choose.
    Choice = 5,
    /// The parameters of ops on batches.
    Batches = 6,
}

/// SplitMix64's finaliser: a bijection in which every input bit affects every output bit.
#[inline]
pub fn scramble(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Folds `word` into `state`. The order matters, and no sum of the two collides.
#[inline]
pub fn combine(state: u64, word: u64) -> u64 {
    scramble(scramble(state.wrapping_add(GOLDEN_RATIO)) ^ word)
}

/// The root of one stream of a user's seed.
#[inline]
pub fn derive(purpose: Purpose, seed: u64, epoch: u64) -> u64 {
    combine(combine(purpose as u64, seed), epoch)
}

/// A stable hash of a key or a value.
pub fn hash_bytes(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

/// A hash that is wide enough to identify a file among billions.
pub fn hash_contents(bytes: &[u8]) -> u128 {
    xxh3_128(bytes)
}

/// A SplitMix64 generator, which gives the same numbers on every machine.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    /// The generator for `seed`.
    #[inline]
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// 64 random bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_RATIO);
        scramble(self.0)
    }

    /// An integer in `0..bound`, with a bias below `bound / 2^64`.
    #[inline]
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// A number in `low..high`.
    #[inline]
    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * ((self.bits() >> 11) as f64 / (1u64 << 53) as f64)
    }

    /// True with `probability`.
    #[inline]
    pub fn chance(&mut self, probability: f64) -> bool {
        self.uniform(0.0, 1.0) < probability
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_generator_gives_splitmix64s_published_sequence() {
        let mut rng = Rng::new(1234567);
        assert_eq!([rng.bits(), rng.bits()], [6457827717110365317, 3203168211198807973]);
    }

    #[test]
    fn no_seed_repeats_another_seeds_epoch() {
        let pairs = (0..100).flat_map(|seed| (0..100).map(move |epoch| (seed, epoch)));
        let roots: HashSet<u64> =
            pairs.map(|(seed, epoch)| derive(Purpose::Shuffle, seed, epoch)).collect();
        assert_eq!(roots.len(), 10_000);
    }
}
