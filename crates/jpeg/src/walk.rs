//! Walks a baseline file's MCUs: decodes the blocks that are needed, and builds or uses the seek index.
//!
//! The index has an entry at a fixed interval of MCUs: the bit offset as a uint32, and each
//! component's DC predictor as an int16, all little-endian. In a partial index, the last entries are all ones.

use std::ops::Range;

use crate::bits::BitReader;
use crate::huffman::{Coding, Table};
use crate::idct::{Block, flat};
use crate::scan::Scan;
use crate::{Damage, Decoder, Jpeg};

/// Indexes are stored. Increase this when their layout changes, or more files count as damaged.
pub const INDEX_VERSION: u8 = 1;
const ENTRY_BYTES: usize = 10;
const UNKNOWN: [u8; ENTRY_BYTES] = [0xff; ENTRY_BYTES];
/// Makes an index about 3% of the size of its file.
const BYTES_PER_ENTRY: usize = 333;

impl Jpeg<'_> {
    fn mcus_per_entry(&self) -> usize {
        let mcus: usize = self.mcus().into_iter().product();
        mcus.div_ceil(self.scans[0].data.len() / BYTES_PER_ENTRY + 1)
    }

    /// The size of its seek index in bytes.
    pub fn index_len(&self) -> usize {
        ENTRY_BYTES * self.mcus().into_iter().product::<usize>().div_ceil(self.mcus_per_entry())
    }
}

/// The state needed to resume decoding at an MCU.
struct Cursor<'a> {
    bits: BitReader<'a>,
    dc_predictors: [i16; 3],
    mcu: usize,
    /// The number of the restart interval that `bits` is in.
    interval: usize,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn entry(&self) -> [u8; ENTRY_BYTES] {
        let [a, b, c, d] = (self.bits.position() as u32).to_le_bytes();
        let [[e, f], [g, h], [i, j]] = self.dc_predictors.map(i16::to_le_bytes);
        [a, b, c, d, e, f, g, h, i, j]
    }

    #[inline(always)]
    fn at(scan: &'a Scan, entry: [u8; ENTRY_BYTES], mcu: usize, interval: usize) -> Self {
        let [a, b, c, d, e, f, g, h, i, j] = entry;
        let bits = BitReader::at(&scan.bytes, u32::from_le_bytes([a, b, c, d]) as usize);
        Self {
            bits,
            dc_predictors: [[e, f], [g, h], [i, j]].map(i16::from_le_bytes),
            mcu,
            interval,
        }
    }

    /// The end of the current restart interval. Fails if the cursor is already past it.
    #[inline(always)]
    fn end(&self, scan: &Scan) -> Result<usize, Damage> {
        scan.end_of(self.interval, self.bits.position())
    }
}

/// One block position of an MCU, along a row of MCUs.
struct McuBlock<'a> {
    /// The component's number.
    number: usize,
    dc_table: &'a Table,
    ac_table: &'a Table,
    quantization: &'a Block,
    /// The MCUs in which this block is needed.
    mcus: Range<usize>,
    /// The first block's offset in the plane, and the distance to each next one.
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
        let Self { scan, tables, planes, index: new_index, stops_early, .. } = self;
        let spec = &jpeg.scans[0];
        scan.read(jpeg, spec)?;
        for (tables, (_, codes)) in tables.iter_mut().zip(&spec.components) {
            let specs = codes.iter().flatten().zip([Coding::Dc, Coding::Ac]);
            tables
                .iter_mut()
                .zip(specs)
                .for_each(|(table, (&spec, coding))| table.fill(spec, coding));
        }
        let [down, across] = jpeg.mcus();
        let per_entry = jpeg.mcus_per_entry();
        let per_interval =
            if spec.restart_interval > 0 { spec.restart_interval } else { down * across };
        let checks_all = index.is_none() && !*stops_early;
        // The chroma planes cover the most, since upsampling needs each pixel's neighbour.
        let [rows, columns] = if checks_all {
            [0..down, 0..across]
        } else {
            planes[jpeg.channels() - 1].blocks.clone()
        };
        let entries: &[[u8; ENTRY_BYTES]] = index.unwrap_or_default().as_chunks().0;
        let known = &entries[..entries.partition_point(|&entry| entry != UNKNOWN)];
        let layout = jpeg.layout_of(spec);
        let mut parts = Vec::with_capacity(layout.len());
        let mut cursor = Cursor::at(scan, [0; ENTRY_BYTES], 0, 0);
        let mut next_entry = known.len() * per_entry;
        for row in rows {
            let entry =
                ((row * across + columns.start) / per_entry).min(known.len().saturating_sub(1));
            if entry * per_entry > cursor.mcu {
                let mcu = entry * per_entry;
                cursor = Cursor::at(scan, known[entry], mcu, mcu / per_interval);
            }
            parts.clear();
            parts.extend(layout.iter().map(|&(number, [tall, wide], [top, left])| {
                let (mcus, start) = planes[number].wanted(row * tall + top, left, wide);
                let [dc_table, ac_table] = &tables[number];
                let quantization = &jpeg.quantization[number];
                let mcus = row * across + mcus.start..row * across + mcus.end;
                McuBlock { number, dc_table, ac_table, quantization, mcus, start, step: wide }
            }));
            while cursor.mcu < row * across + columns.end {
                if cursor.mcu == (cursor.interval + 1) * per_interval {
                    cursor.bits = BitReader::at(&scan.bytes, cursor.end(scan)?);
                    (cursor.dc_predictors, cursor.interval) = ([0; 3], cursor.interval + 1);
                }
                if cursor.mcu == next_entry {
                    new_index.extend_from_slice(&cursor.entry());
                    next_entry += per_entry;
                }
                for part in &parts {
                    let bits = &mut cursor.bits;
                    let first = &mut cursor.dc_predictors[part.number];
                    *first = first.wrapping_add(part.dc_table.read_dc(bits)?);
                    if !part.mcus.contains(&cursor.mcu) {
                        part.ac_table.read_ac(bits, |_, _| {})?;
                        continue;
                    }
                    let plane = &mut planes[part.number];
                    let start = part.start + (cursor.mcu - part.mcus.start) * part.step;
                    if part.ac_table.take_end_of_block(bits) {
                        plane.put(start, [[flat(*first, part.quantization); 8]; 8]);
                    } else if plane.needs_only_dc {
                        part.ac_table.read_ac(bits, |_, _| {})?;
                        plane.put(start, [[flat(*first, part.quantization); 8]; 8]);
                    } else {
                        let mut block = Block::default();
                        block.0[0] = *first;
                        part.ac_table.read_ac(bits, |at, value| block.0[at % 64] = value)?;
                        plane.put(start, transform(&block, part.quantization));
                    }
                }
                cursor.mcu += 1;
            }
            cursor.end(scan)?;
        }
        if !new_index.is_empty() {
            new_index.splice(..0, known.as_flattened().iter().copied());
            new_index.resize(jpeg.index_len(), 0xff);
        }
        // Unless the decoder stops early, only a file that passed this check has an index.
        if checks_all { scan.check_end(cursor.bits.position()) } else { Ok(()) }
    }
}
