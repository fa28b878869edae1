//! Huffman tables, and decoding or skipping one block with them.

use crate::Damage;
use crate::bits::BitReader;

/// The number of bits looked up at once. Longer codes are rare.
const LOOKUP_BITS: u32 = 10;
const ENTRIES: usize = 1 << LOOKUP_BITS;
/// A special `advance`: the rest of the block is zero.
const END_OF_BLOCK: u8 = 128;
/// A special `advance`: the code is longer than a lookup.
const LONG: u8 = 64;

/// Coefficient values, indexed by their bits with a 1 prepended. A leading 0 bit means negative.
static VALUES: [i16; 4096] = {
    let mut values = [0; 4096];
    let mut at = 1usize;
    while at < 4096 {
        let min = 1 << at.ilog2();
        let raw = at as i16 - min;
        values[at] = if 2 * raw < min { raw + 1 - min } else { raw };
        at += 1;
    }
    values
};

/// A table as it is stored in the file.
#[derive(Clone, Copy)]
pub struct HuffmanSpec<'a> {
    /// How many codes have each length from 1 to 16.
    counts: &'a [u8],
    symbols: &'a [u8],
}

impl<'a> HuffmanSpec<'a> {
    /// `None` unless the codes fit their lengths, and the value sizes are valid for 8-bit pixels.
    pub fn take(rest: &mut &'a [u8], is_ac: bool) -> Option<Self> {
        let counts = rest.split_off(..16)?;
        let symbols = rest.split_off(..counts.iter().map(|&count| usize::from(count)).sum())?;
        let used: u32 =
            (0..16).rev().zip(counts).map(|(spare, &count)| u32::from(count) << spare).sum();
        let fits = |&symbol: &u8| symbol & if is_ac { 15 } else { 255 } <= 11;
        (used < 1 << 16 && symbols.iter().all(fits)).then_some(Self { counts, symbols })
    }
}

/// What a table's symbols stand for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    Dc,
    Ac,
    ProgressiveAc,
}

/// An AC code of a progressive scan, with the bits that belong to it.
pub enum Code {
    /// A coefficient after a run of zeros. It is itself zero in a run of sixteen.
    Value { zeros: u8, value: i16 },
    /// The end of this many blocks, including the current one.
    EmptyBlocks(u32),
}

/// What a code means.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
struct Entry {
    /// The total length of the code and its value.
    bits: u8,
    /// The number of coefficients that it covers: a run of zeros, and the value.
    advance: u8,
    /// Added to those bits, this gives the value's index in `VALUES`.
    offset: u16,
}

impl Entry {
    const LONG: Self = Self { bits: 0, advance: LONG, offset: 0 };

    fn new(code: u16, len: u8, symbol: u8, coding: Coding) -> Self {
        let zeros = symbol >> 4;
        let is_end = symbol & 15 == 0 && zeros < 15;
        let (size, advance) = match coding {
            Coding::Ac if is_end => (0, END_OF_BLOCK),
            // The number of blocks follows, without its leading 1.
            Coding::ProgressiveAc if is_end => (zeros, END_OF_BLOCK + zeros),
            _ => (symbol & 15, zeros + 1),
        };
        Self { bits: len + size, advance, offset: 1u16.wrapping_sub(code) << size }
    }

    #[inline(always)]
    fn take(self, bits: &mut BitReader<'_>) -> i16 {
        let all = bits.peek().wrapping_shr(u32::from(self.bits).wrapping_neg());
        bits.consume(self.bits);
        VALUES[(all as usize).wrapping_add(self.offset.into()) % VALUES.len()]
    }
}

/// The result of one lookup: often a whole coefficient, and the code of the next.
///
/// It is one word, so that no partial load has to wait for the address of a coefficient's store.
#[derive(Clone, Copy)]
struct Pair(u64);

impl Pair {
    /// `both` has the total bits and advance of the two, and the offset of the second value.
    fn new(advance: u8, value: i16, both: Entry) -> Self {
        let [a, b] = value.to_le_bytes();
        let [c, d] = both.offset.to_le_bytes();
        Self(u64::from_le_bytes([both.bits, advance, a, b, c, d, 0, both.advance]))
    }

    /// A pair without a first coefficient. It writes a zero over one that is already zero.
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
    /// The table as stored, to skip rebuilding it: most files of a dataset have the same tables.
    source: Vec<u8>,
    coding: Coding,
    single: Box<[Entry; ENTRIES]>,
    pairs: Box<[Pair; ENTRIES]>,
    /// The long codes in ascending order, each with the first 16-bit value above its range.
    long: Vec<(u32, Entry)>,
}

impl Default for Table {
    fn default() -> Self {
        let single = Box::new([Entry::LONG; ENTRIES]);
        Self {
            source: Vec::new(),
            coding: Coding::Dc,
            pairs: Box::new(single.map(Pair::lone)),
            single,
            long: Vec::new(),
        }
    }
}

#[inline(always)]
fn front(bits: &BitReader<'_>) -> usize {
    (bits.peek() >> (64 - LOOKUP_BITS)) as usize
}

impl Table {
    pub fn fill(&mut self, HuffmanSpec { counts, symbols }: HuffmanSpec<'_>, coding: Coding) {
        if self.coding == coding && self.source.split_at_checked(16) == Some((counts, symbols)) {
            return;
        }
        self.source = [counts, symbols].concat();
        self.coding = coding;
        self.long.clear();
        self.single.fill(Entry::LONG);
        let lengths =
            (1..).zip(counts).flat_map(|(len, &count)| std::iter::repeat_n(len, count.into()));
        // Where the codes of up to each length end in a lookup.
        let mut start = 0;
        let mut ends = [0; LOOKUP_BITS as usize + 1];
        for (len, &symbol) in lengths.zip(symbols) {
            let entry = Entry::new((start >> (16 - len)) as u16, len, symbol, coding);
            let end = start + (1 << (16 - len));
            if u32::from(len) <= LOOKUP_BITS {
                self.single[start >> (16 - LOOKUP_BITS)..end >> (16 - LOOKUP_BITS)].fill(entry);
                ends[len.into()..].fill(end >> (16 - LOOKUP_BITS));
            } else {
                self.long.push((end as u32, entry));
            }
            start = end;
        }
        if coding == Coding::Ac {
            self.fill_pairs(ends);
        }
    }

    fn fill_pairs(&mut self, ends: [usize; LOOKUP_BITS as usize + 1]) {
        self.pairs.iter_mut().zip(*self.single).for_each(|(to, entry)| *to = Pair::lone(entry));
        let mut at = 0;
        while let Some(&Entry { bits, advance, offset }) = self.single.get(at) {
            let spare = LOOKUP_BITS.saturating_sub(bits.into());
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
    fn entry(&self, bits: &mut BitReader<'_>) -> Result<Entry, Damage> {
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

    /// Consumes the end-of-block code if it comes next, and returns whether it did.
    #[inline(always)]
    pub fn take_end_of_block(&self, bits: &mut BitReader<'_>) -> bool {
        let both = self.pairs[front(bits)].both();
        if both.advance == END_OF_BLOCK {
            bits.consume(both.bits);
        }
        both.advance == END_OF_BLOCK
    }

    /// Reads the difference between this block's DC coefficient and the previous block's.
    #[inline(always)]
    pub fn read_dc(&self, bits: &mut BitReader<'_>) -> Result<i16, Damage> {
        Ok(self.entry(bits)?.take(bits))
    }

    /// Reads one AC code of a progressive scan. After a value, 32 more bits are available.
    #[inline(always)]
    pub fn read_code(&self, bits: &mut BitReader<'_>) -> Result<Code, Damage> {
        let entry = self.entry(bits)?;
        let Some(size) = entry.advance.checked_sub(END_OF_BLOCK) else {
            return Ok(Code::Value {
                zeros: entry.advance.wrapping_sub(1),
                value: entry.take(bits),
            });
        };
        let all = bits.peek().wrapping_shr(u32::from(entry.bits).wrapping_neg()) as u32;
        bits.consume(entry.bits);
        let lowest = 1u32.wrapping_shl(size.into());
        Ok(Code::EmptyBlocks(lowest | all & lowest.wrapping_sub(1)))
    }

    /// Calls `set` with the index (up to 63) and value of AC coefficients. The others are zero.
    ///
    /// To skip a block, pass a `set` that does nothing; the compiler then drops the work on values.
    #[inline(always)]
    pub fn read_ac(
        &self,
        bits: &mut BitReader<'_>,
        mut set: impl FnMut(usize, i16),
    ) -> Result<(), Damage> {
        let pairs = &*self.pairs;
        let mut last = 0usize;
        let mut pair = pairs[front(bits)];
        'block: loop {
            // A pair takes 21 bits at most, so a refill lasts for two and the next lookup.
            bits.refill();
            for round in 0..2 {
                let (advance, value) = pair.first();
                let both = pair.both();
                let first = last + advance;
                let second = last + usize::from(both.advance);
                if second >= 63 {
                    std::hint::cold_path();
                    if second.wrapping_sub(END_OF_BLOCK.into()) >= 63 {
                        break;
                    }
                    set(first, value);
                    bits.consume(both.bits);
                    return Ok(());
                }
                let other = both.take(bits);
                pair = pairs[front(bits)];
                last = second;
                set(first, value);
                set(second, other);
                if round == 1 {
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
