//! Reading bits, the highest first. Beyond the end there are zeros.

/// It always shows at least 29 bits, which is more than a code and its value take.
#[derive(Clone, Copy)]
pub struct Bits<'a> {
    bytes: &'a [u8],
    /// The first byte that is not counted in `count`.
    next: u32,
    window: u64,
    count: u32,
}

impl<'a> Bits<'a> {
    #[inline(always)]
    pub fn at(bytes: &'a [u8], position: usize) -> Self {
        let mut bits = Self { bytes, next: (position / 8) as u32, window: 0, count: 0 };
        bits.take(position as u32 % 8);
        bits
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        8 * self.next as usize - self.count as usize
    }

    #[inline(always)]
    pub fn peek(&self) -> u64 {
        self.window
    }

    /// Passes at most 27 bits. It refills first, so that the load need not wait for `count`.
    #[inline(always)]
    pub fn take(&mut self, count: u32) {
        if let Some(&word) =
            self.bytes.get(self.next as usize..self.next as usize + 8).and_then(<[u8]>::first_chunk)
        {
            self.window |= u64::from_be_bytes(word).wrapping_shr(self.count);
        } else {
            std::hint::cold_path();
        }
        self.next = self.next.wrapping_add((63 ^ self.count) >> 3);
        self.window = self.window.wrapping_shl(count);
        self.count = (self.count | 56).wrapping_sub(count);
    }
}
