//! A bit reader, most significant bit first. It returns zeros past the end.

/// After `refill`, at least 56 bits are available.
#[derive(Clone, Copy)]
pub struct BitReader<'a> {
    bytes: &'a [u8],
    /// The first byte that is not counted in `count`.
    next: u32,
    window: u64,
    count: u32,
}

impl<'a> BitReader<'a> {
    #[inline(always)]
    pub fn at(bytes: &'a [u8], position: usize) -> Self {
        let mut bits = Self { bytes, next: (position / 8) as u32, window: 0, count: 0 };
        bits.refill();
        bits.consume(position as u8 % 8);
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

    /// Callers look up the remaining bits first, so that neither load waits for the other.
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
    pub fn take_bit(&mut self) -> bool {
        self.refill();
        let bit = self.window >> 63 == 1;
        self.consume(1);
        bit
    }

    /// Shifts the next `count` bits into `bits`. 32 must be available, and 56 are afterwards.
    #[inline(always)]
    pub fn append(&mut self, mut count: u32, bits: &mut u64) {
        loop {
            let part = count.min(32);
            *bits = *bits << part | self.window >> 32 >> (32 - part);
            self.consume(part as u8);
            self.refill();
            if count <= 32 {
                return;
            }
            std::hint::cold_path();
            count -= 32;
        }
    }

    #[inline(always)]
    pub fn consume(&mut self, count: u8) {
        self.window = self.window.wrapping_shl(count.into());
        self.count = self.count.wrapping_sub(count.into());
    }
}
