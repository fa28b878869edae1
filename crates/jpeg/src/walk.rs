//! Going through a file's units: decoding the blocks that are wanted, and making or using the index.
//!
//! An index has an entry for every so many units: the place of its first bit as a uint32, and each
//! component's latest first coefficient as an int16, all little-endian.

use std::ops::Range;

use crate::bits::Bits;
use crate::huffman::Table;
use crate::idct::{Block, flat};
use crate::scan::Scan;
use crate::{Damage, Decoder, Jpeg};

/// Indexes are stored. This must rise when their layout changes, or more files count as damaged.
pub const INDEX_VERSION: u8 = 1;
const ENTRY_BYTES: usize = 10;
/// So that an index takes 3% of its file.
const BYTES_PER_ENTRY: usize = 333;

impl Jpeg<'_> {
    fn units_per_entry(&self) -> usize {
        let units: usize = self.units().into_iter().product();
        units.div_ceil(self.scan.len() / BYTES_PER_ENTRY + 1)
    }

    /// The bytes that its index takes.
    pub fn index_len(&self) -> usize {
        ENTRY_BYTES * self.units().into_iter().product::<usize>().div_ceil(self.units_per_entry())
    }
}

/// All that decoding needs to go on from a unit.
struct Cursor<'a> {
    bits: Bits<'a>,
    firsts: [i16; 3],
    unit: usize,
    /// The number of the restart interval that `bits` is in.
    interval: usize,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn entry(&self) -> [u8; ENTRY_BYTES] {
        let ([a, b, c, d], [[e, f], [g, h], [i, j]]) =
            ((self.bits.position() as u32).to_le_bytes(), self.firsts.map(i16::to_le_bytes));
        [a, b, c, d, e, f, g, h, i, j]
    }

    #[inline(always)]
    fn at(scan: &'a Scan, entry: [u8; ENTRY_BYTES], unit: usize, interval: usize) -> Self {
        let [a, b, c, d, e, f, g, h, i, j] = entry;
        let bits = Bits::at(&scan.bytes, u32::from_le_bytes([a, b, c, d]) as usize);
        Self { bits, firsts: [[e, f], [g, h], [i, j]].map(i16::from_le_bytes), unit, interval }
    }

    /// Where its interval ends, unless it has passed that.
    #[inline(always)]
    fn end(&self, scan: &Scan) -> Result<usize, Damage> {
        let end = scan.ends.get(self.interval).map(|bytes| 8 * bytes);
        end.filter(|&end| self.bits.position() <= end).ok_or(Damage::Truncated)
    }
}

/// One of a unit's blocks, along a row of units.
struct Part<'a> {
    /// Its component's.
    number: usize,
    for_first: &'a Table,
    for_rest: &'a Table,
    scales: &'a Block,
    /// The units in which it is wanted.
    units: Range<usize>,
    /// Where the first goes in the plane, and how far on each next one.
    start: usize,
    step: usize,
}

impl Decoder {
    /// Fills the planes.
    #[inline(always)]
    pub(crate) fn walk(
        &mut self,
        jpeg: &Jpeg<'_>,
        index: Option<&[u8]>,
        transform: impl Fn(&Block, &Block) -> [[u8; 8]; 8],
    ) -> Result<(), Damage> {
        let Self { scan, tables, planes, index: new_index, .. } = self;
        let ([down, across], per_entry) = (jpeg.units(), jpeg.units_per_entry());
        let per_interval =
            if jpeg.restart_interval > 0 { jpeg.restart_interval } else { down * across };
        // The other components reach furthest, since they need a neighbour for each pixel.
        let [rows, columns] = match index {
            Some(_) => planes[jpeg.components.len() - 1].blocks.clone(),
            None => [0..down, 0..across],
        };
        let [tall, wide] = jpeg.sampling;
        let first = (0..tall * wide).map(|at| (0, jpeg.sampling, [at / wide, at % wide]));
        let others = (1..jpeg.components.len()).map(|number| (number, [1, 1], [0, 0]));
        let layout: Vec<_> = first.chain(others).collect();
        let mut parts = Vec::with_capacity(layout.len());
        let mut cursor = Cursor::at(scan, [0; ENTRY_BYTES], 0, 0);
        let mut next_entry = if index.is_some() { usize::MAX } else { 0 };
        new_index.clear();
        for row in rows {
            let entry = (row * across + columns.start) / per_entry;
            if let Some(index) = index.filter(|_| entry * per_entry > cursor.unit) {
                let unit = entry * per_entry;
                cursor = Cursor::at(scan, index.as_chunks().0[entry], unit, unit / per_interval);
            }
            parts.clear();
            parts.extend(layout.iter().map(|&(number, [tall, wide], [top, left])| {
                let (units, start) = planes[number].wanted(row * tall + top, left, wide);
                let ([for_first, for_rest], scales) =
                    (&tables[number], &jpeg.components[number].scales);
                let units = row * across + units.start..row * across + units.end;
                Part { number, for_first, for_rest, scales, units, start, step: wide }
            }));
            while cursor.unit < row * across + columns.end {
                if cursor.unit == (cursor.interval + 1) * per_interval {
                    cursor.bits = Bits::at(&scan.bytes, cursor.end(scan)?);
                    (cursor.firsts, cursor.interval) = ([0; 3], cursor.interval + 1);
                }
                if cursor.unit == next_entry {
                    new_index.extend_from_slice(&cursor.entry());
                    next_entry += per_entry;
                }
                for part in &parts {
                    let (bits, first) = (&mut cursor.bits, &mut cursor.firsts[part.number]);
                    *first = first.wrapping_add(part.for_first.read_first(bits)?);
                    if !part.units.contains(&cursor.unit) {
                        part.for_rest.read_rest(bits, |_, _| {})?;
                        continue;
                    }
                    let (plane, start) = (
                        &mut planes[part.number],
                        part.start + (cursor.unit - part.units.start) * part.step,
                    );
                    if part.for_rest.passes_end(bits) {
                        plane.put(start, [[flat(*first, part.scales); 8]; 8]);
                    } else {
                        let mut block = Block::default();
                        block.0[0] = *first;
                        part.for_rest.read_rest(bits, |at, value| block.0[at % 64] = value)?;
                        plane.put(start, transform(&block, part.scales));
                    }
                }
                cursor.unit += 1;
            }
            cursor.end(scan)?;
        }
        // Only a file that passed this check has an index.
        if index.is_none() { scan.check_end(cursor.bits.position()) } else { Ok(()) }
    }
}
