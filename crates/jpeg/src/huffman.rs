//! Huffman tables, and reading or stepping over one block with them.

use crate::Damage;
use crate::bits::Bits;
use crate::idct::{Block, PLACES};

/// So many bits are looked up at once. Longer codes are rare.
const WIDTH: u32 = 10;
const ENTRIES: usize = 1 << WIDTH;
/// The most bits that `Bits::take` passes.
const MOST_BITS: u8 = 27;
/// As an advance: the rest of the block is zero.
const END: u8 = 128;
/// As an advance: the code is longer than a lookup.
const LONG: u8 = 64;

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
    /// The value's bits, all set.
    mask: u16,
}

impl Entry {
    const LONG: Self = Self { bits: 0, advance: LONG, mask: 0 };

    fn new(len: u8, symbol: u8, has_runs: bool) -> Self {
        let (zeros, size) = (symbol >> 4, symbol & 15);
        let advance = if has_runs && size == 0 && zeros < 15 { END } else { zeros + 1 };
        Self { bits: len + size, advance, mask: (1 << size) - 1 }
    }

    /// The value that follows the code at the start of `window`. A clear first bit makes it negative.
    #[inline(always)]
    fn value(self, window: u64) -> i16 {
        let (raw, mask) = (
            window.rotate_left(self.bits.into()) as i32 & i32::from(self.mask),
            i32::from(self.mask),
        );
        // No branch, since it could not be foreseen.
        raw.wrapping_sub(mask & raw.wrapping_mul(2).wrapping_sub(mask) >> 16) as i16
    }
}

pub struct Table {
    /// The file's form of it. Most files of a dataset have the same.
    source: Vec<u8>,
    single: Box<[Entry; ENTRIES]>,
    /// The bits and the advance of as many codes as a lookup shows, for blocks that are not wanted.
    several: Box<[[u8; 2]; ENTRIES]>,
    /// The long codes in rising order, each after the first 16 bits that lie beyond it.
    long: Vec<(u32, Entry)>,
}

impl Default for Table {
    fn default() -> Self {
        let (single, several) = (Box::new([Entry::LONG; ENTRIES]), Box::new([[0, LONG]; ENTRIES]));
        Self { source: Vec::new(), single, several, long: Vec::new() }
    }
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
        let mut start = 0;
        for (len, &symbol) in lengths.zip(symbols) {
            let (entry, end) = (Entry::new(len, symbol, has_runs), start + (1 << (16 - len)));
            if u32::from(len) <= WIDTH {
                self.single[start >> (16 - WIDTH)..end >> (16 - WIDTH)].fill(entry);
            } else {
                self.long.push((end as u32, entry));
            }
            start = end;
        }
        if has_runs {
            self.fill_several();
        }
    }

    fn fill_several(&mut self) {
        for (window, several) in self.several.iter_mut().enumerate() {
            let Entry { mut bits, mut advance, .. } = self.single[window];
            while advance < LONG - 16 && u32::from(bits) < WIDTH {
                let next = self.single[(window << bits) % ENTRIES];
                let is_shown = u32::from(bits + next.bits) - next.mask.trailing_ones() <= WIDTH;
                if next.advance == LONG || !is_shown || bits + next.bits > MOST_BITS {
                    break;
                }
                (bits, advance) = (bits + next.bits, advance + next.advance);
            }
            *several = [bits, advance];
        }
    }

    #[inline(always)]
    fn entry(&self, window: u64) -> Result<Entry, Damage> {
        let entry = self.single[(window >> (64 - WIDTH)) as usize];
        if entry.advance == LONG { self.long_entry(window) } else { Ok(entry) }
    }

    #[cold]
    fn long_entry(&self, window: u64) -> Result<Entry, Damage> {
        let at = self.long.partition_point(|&(end, _)| u64::from(end) <= window >> 48);
        self.long.get(at).map(|&(_, entry)| entry).ok_or(Damage::Garbled)
    }

    /// How far a block's first coefficient is from that of the block before.
    #[inline(always)]
    pub fn read_first(&self, bits: &mut Bits<'_>) -> Result<i16, Damage> {
        let window = bits.peek();
        let entry = self.entry(window)?;
        bits.take(entry.bits.into());
        Ok(entry.value(window))
    }

    /// Sets the other coefficients in `block`, which has zeros.
    #[inline(always)]
    pub fn read_rest(&self, bits: &mut Bits<'_>, block: &mut Block) -> Result<(), Damage> {
        let mut last = 0;
        loop {
            let window = bits.peek();
            let entry = self.single[(window >> (64 - WIDTH)) as usize];
            let next = last + usize::from(entry.advance);
            if next < 63 {
                bits.take(entry.bits.into());
                (block.0[usize::from(PLACES[next] % 64)], last) = (entry.value(window), next);
                continue;
            }
            std::hint::cold_path();
            let entry = self.entry(window)?;
            let next = last + usize::from(entry.advance);
            bits.take(entry.bits.into());
            block.0[usize::from(PLACES[next.min(63)] % 64)] = entry.value(window);
            if next >= 63 {
                return ends_well(last, entry);
            }
            last = next;
        }
    }

    /// Passes those coefficients. It fails exactly where `read_rest` would.
    #[inline(always)]
    pub fn skip_rest(&self, bits: &mut Bits<'_>) -> Result<(), Damage> {
        let mut last = 0;
        loop {
            let [count, advance] = self.several[(bits.peek() >> (64 - WIDTH)) as usize];
            let next = last + usize::from(advance);
            if next < 63 {
                bits.take(count.into());
                last = next;
            } else if next.wrapping_sub(END.into()) < 63 {
                bits.take(count.into());
                return Ok(());
            } else {
                let entry = self.entry(bits.peek())?;
                bits.take(entry.bits.into());
                if last + usize::from(entry.advance) >= 63 {
                    return ends_well(last, entry);
                }
                last += usize::from(entry.advance);
            }
        }
    }
}

/// No value may lie beyond the block.
#[inline(always)]
fn ends_well(last: usize, entry: Entry) -> Result<(), Damage> {
    if entry.mask == 0 || last + usize::from(entry.advance) == 63 {
        Ok(())
    } else {
        Err(Damage::Garbled)
    }
}
