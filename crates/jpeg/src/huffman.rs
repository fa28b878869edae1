//! Huffman tables, and reading or stepping over one block with them.

use crate::Damage;
use crate::bits::Bits;

/// So many bits are looked up at once. Longer codes are rare.
const WIDTH: u32 = 10;
const ENTRIES: usize = 1 << WIDTH;
/// As an advance: the rest of the block is zero.
const END: u8 = 128;
/// As an advance: the code is longer than a lookup.
const LONG: u8 = 64;

/// Every value, by its bits with a 1 before them. A clear first bit makes it negative.
static VALUES: [i16; 4096] = {
    let (mut values, mut at) = ([0; 4096], 1usize);
    while at < 4096 {
        let least = 1 << at.ilog2();
        let raw = at as i16 - least;
        values[at] = if 2 * raw < least { raw + 1 - least } else { raw };
        at += 1;
    }
    values
};

/// A table as a file has it.
#[derive(Clone, Copy)]
pub struct Codes<'a> {
    /// How many codes have each length from 1 to 16.
    counts: &'a [u8],
    symbols: &'a [u8],
}

impl<'a> Codes<'a> {
    /// `None` unless the codes fit their lengths, and the values those of 8-bit pixels.
    pub fn take(rest: &mut &'a [u8], has_runs: bool) -> Option<Self> {
        let counts = rest.split_off(..16)?;
        let symbols = rest.split_off(..counts.iter().map(|&count| usize::from(count)).sum())?;
        let used: u32 =
            (0..16).rev().zip(counts).map(|(spare, &count)| u32::from(count) << spare).sum();
        let fits = |&symbol: &u8| symbol & if has_runs { 15 } else { 255 } <= 11;
        (used < 1 << 16 && symbols.iter().all(fits)).then_some(Self { counts, symbols })
    }
}

/// What a code means.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
struct Entry {
    /// Those of the code and of its value together.
    bits: u8,
    /// The coefficients that it stands for: some zeros, and the value.
    advance: u8,
    /// Those bits and this add up to the value's place in `VALUES`.
    offset: u16,
}

impl Entry {
    const LONG: Self = Self { bits: 0, advance: LONG, offset: 0 };

    fn new(code: u16, len: u8, symbol: u8, has_runs: bool) -> Self {
        let (zeros, size) = (symbol >> 4, symbol & 15);
        let advance = if has_runs && size == 0 && zeros < 15 { END } else { zeros + 1 };
        Self { bits: len + size, advance, offset: 1u16.wrapping_sub(code) << size }
    }

    #[inline(always)]
    fn take(self, bits: &mut Bits<'_>) -> i16 {
        let all = bits.peek().wrapping_shr(u32::from(self.bits).wrapping_neg());
        bits.pass(self.bits);
        VALUES[(all as usize).wrapping_add(self.offset.into()) % VALUES.len()]
    }
}

/// What one lookup shows: often a whole coefficient, and the code of the next.
///
/// It is one word, so that no load of a part waits for the address of a coefficient's store.
#[derive(Clone, Copy)]
struct Pair(u64);

impl Pair {
    /// `both` has the bits and the advance of both, and the way to the second value.
    fn new(advance: u8, value: i16, both: Entry) -> Self {
        let ([a, b], [c, d]) = (value.to_le_bytes(), both.offset.to_le_bytes());
        Self(u64::from_le_bytes([both.bits, advance, a, b, c, d, 0, both.advance]))
    }

    /// For want of a first coefficient, it sets a zero that is one already.
    fn lone(entry: Entry) -> Self {
        Self::new(1, 0, entry)
    }

    #[inline(always)]
    fn first(self) -> (usize, i16) {
        ((self.0 >> 8) as u8 as usize, (self.0 >> 16) as i16)
    }

    #[inline(always)]
    fn both(self) -> Entry {
        Entry { bits: self.0 as u8, advance: (self.0 >> 56) as u8, offset: (self.0 >> 32) as u16 }
    }
}

pub struct Table {
    /// The file's form of it. Most files of a dataset have the same.
    source: Vec<u8>,
    single: Box<[Entry; ENTRIES]>,
    pairs: Box<[Pair; ENTRIES]>,
    /// The long codes in rising order, each after the first 16 bits that lie beyond it.
    long: Vec<(u32, Entry)>,
}

impl Default for Table {
    fn default() -> Self {
        let single = Box::new([Entry::LONG; ENTRIES]);
        Self {
            source: Vec::new(),
            pairs: Box::new(single.map(Pair::lone)),
            single,
            long: Vec::new(),
        }
    }
}

#[inline(always)]
fn front(bits: &Bits<'_>) -> usize {
    (bits.peek() >> (64 - WIDTH)) as usize
}

impl Table {
    pub fn fill(&mut self, Codes { counts, symbols }: Codes<'_>, has_runs: bool) {
        if self.source.split_at_checked(16) == Some((counts, symbols)) {
            return;
        }
        self.source = [counts, symbols].concat();
        self.long.clear();
        self.single.fill(Entry::LONG);
        let lengths =
            (1..).zip(counts).flat_map(|(len, &count)| std::iter::repeat_n(len, count.into()));
        // Where the codes of up to each length end in a lookup.
        let (mut start, mut ends) = (0, [0; WIDTH as usize + 1]);
        for (len, &symbol) in lengths.zip(symbols) {
            let entry = Entry::new((start >> (16 - len)) as u16, len, symbol, has_runs);
            let end = start + (1 << (16 - len));
            if u32::from(len) <= WIDTH {
                self.single[start >> (16 - WIDTH)..end >> (16 - WIDTH)].fill(entry);
                ends[len.into()..].fill(end >> (16 - WIDTH));
            } else {
                self.long.push((end as u32, entry));
            }
            start = end;
        }
        if has_runs {
            self.fill_pairs(ends);
        }
    }

    fn fill_pairs(&mut self, ends: [usize; WIDTH as usize + 1]) {
        self.pairs.iter_mut().zip(*self.single).for_each(|(to, entry)| *to = Pair::lone(entry));
        let mut at = 0;
        while let Some(&Entry { bits, advance, offset }) = self.single.get(at) {
            let spare = WIDTH.saturating_sub(bits.into());
            if advance < LONG && spare > 0 {
                let first = at >> spare;
                let value = VALUES[(first + usize::from(offset)) % VALUES.len()];
                for rest in 0..ends[spare as usize] >> bits {
                    let next = self.single[rest << bits];
                    let both = Entry {
                        bits: bits + next.bits,
                        advance: advance + next.advance,
                        offset: next.offset.wrapping_sub((first << next.bits) as u16),
                    };
                    self.pairs[at + rest] = Pair::new(advance, value, both);
                }
            }
            at += if advance == LONG { ENTRIES } else { 1 << spare };
        }
    }

    #[inline(always)]
    fn entry(&self, bits: &mut Bits<'_>) -> Result<Entry, Damage> {
        let entry = self.single[front(bits)];
        bits.refill();
        if entry.advance == LONG { self.long_entry(bits.peek()) } else { Ok(entry) }
    }

    #[cold]
    #[inline(always)]
    fn long_entry(&self, window: u64) -> Result<Entry, Damage> {
        let at = self.long.partition_point(|&(end, _)| u64::from(end) <= window >> 48);
        self.long.get(at).map(|&(_, entry)| entry).ok_or(Damage::Garbled)
    }

    /// Passes the end of a block, if it comes at once.
    #[inline(always)]
    pub fn passes_end(&self, bits: &mut Bits<'_>) -> bool {
        let both = self.pairs[front(bits)].both();
        if both.advance == END {
            bits.pass(both.bits);
        }
        both.advance == END
    }

    /// How far a block's first coefficient is from that of the block before.
    #[inline(always)]
    pub fn read_first(&self, bits: &mut Bits<'_>) -> Result<i16, Damage> {
        Ok(self.entry(bits)?.take(bits))
    }

    /// Calls `set` with the other coefficients' numbers, up to 63, and values. Any left out are zero.
    ///
    /// To step over a block, `set` does nothing, and the compiler drops the work on values.
    #[inline(always)]
    pub fn read_rest(
        &self,
        bits: &mut Bits<'_>,
        mut set: impl FnMut(usize, i16),
    ) -> Result<(), Damage> {
        let (pairs, mut last) = (&*self.pairs, 0usize);
        let mut pair = pairs[front(bits)];
        'block: loop {
            // A pair takes 21 bits at most, so a refill lasts for two and the next lookup.
            bits.refill();
            for turn in 0..2 {
                let ((advance, value), both) = (pair.first(), pair.both());
                let (first, second) = (last + advance, last + usize::from(both.advance));
                if second >= 63 {
                    std::hint::cold_path();
                    if second.wrapping_sub(END.into()) >= 63 {
                        break;
                    }
                    set(first, value);
                    bits.pass(both.bits);
                    return Ok(());
                }
                let other = both.take(bits);
                (pair, last) = (pairs[front(bits)], second);
                set(first, value);
                set(second, other);
                if turn == 1 {
                    continue 'block;
                }
            }
            let entry = self.entry(bits)?;
            let value = entry.take(bits);
            last += usize::from(entry.advance);
            if last > 63 {
                // No value may lie beyond the block.
                return if value == 0 { Ok(()) } else { Err(Damage::Garbled) };
            }
            set(last, value);
            if last == 63 {
                return Ok(());
            }
            pair = pairs[front(bits)];
        }
    }
}
