//! Reading bits, the highest first. Beyond the end there are zeros.

/// After `refill`, it shows 56 bits.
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
        bits.refill();
        bits.pass(position as u8 % 8);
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

    /// Callers look up what is left first, so that neither load waits for the other.
    #[inline(always)]
    pub fn refill(&mut self) {
        if let Some(&word) =
            self.bytes.get(self.next as usize..self.next as usize + 8).and_then(<[u8]>::first_chunk)
        {
            self.window |= u64::from_be_bytes(word).wrapping_shr(self.count);
        } else {
            std::hint::cold_path();
        }
        self.next = self.next.wrapping_add((63 ^ self.count) >> 3);
        self.count |= 56;
    }

    #[inline(always)]
    pub fn pass(&mut self, count: u8) {
        self.window = self.window.wrapping_shl(count.into());
        self.count = self.count.wrapping_sub(count.into());
    }
}
