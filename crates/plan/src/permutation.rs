//! A keyed permutation of `0..len` that is computed, not stored.
//!
//! A Feistel network permutes the next power of two; a result outside the range is fed
//! through again until it lands inside, which keeps the mapping one-to-one.

use feedline_core::seed::Rng;

const ROUND_PAIRS: usize = 4;
/// Halves of fewer than four bits would leave some orders of tiny datasets unlikely.
const MIN_BITS: u32 = 8;

/// A pseudo-random order of `0..len`.
#[derive(Clone, Debug)]
pub struct Permutation {
    len: u64,
    high_bits: u32,
    low_bits: u32,
    keys: [[u64; 2]; ROUND_PAIRS],
}

impl Permutation {
    /// The order of `len` items that `key` selects.
    pub fn new(len: u64, key: u64) -> Self {
        let bits = (u64::BITS - len.saturating_sub(1).leading_zeros()).max(MIN_BITS);
        let mut rng = Rng::new(key);
        let keys = std::array::from_fn(|_| [rng.bits(), rng.bits()]);
        Self { len, high_bits: bits / 2, low_bits: bits - bits / 2, keys }
    }

    /// The item at `position`, which must be below the length.
    #[inline]
    pub fn get(&self, position: u64) -> u64 {
        assert!(position < self.len);
        let mut item = self.encrypt(position);
        while item >= self.len {
            item = self.encrypt(item);
        }
        item
    }

    #[inline]
    fn encrypt(&self, x: u64) -> u64 {
        let mut high = x >> self.low_bits;
        let mut low = x & ((1 << self.low_bits) - 1);
        for [first, second] in self.keys {
            high ^= round(low, first) >> (u64::BITS - self.high_bits);
            low ^= round(high, second) >> (u64::BITS - self.low_bits);
        }
        high << self.low_bits | low
    }
}

/// A keyed hash whose top bits are well mixed.
#[inline]
fn round(half: u64, key: u64) -> u64 {
    let x = (half ^ key).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (x ^ (x >> 32)).wrapping_mul(0x94d0_49bb_1331_11eb)
}
