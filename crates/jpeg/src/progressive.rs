//! Decodes the scans of a progressive file.
//!
//! A refining scan has one bit for each coefficient that is already nonzero. So each block has a
//! mask of those, from which whole runs are decoded at once. Outside the region, it has only that.

use std::ops::Range;

use crate::bits::BitReader;
use crate::headers::ScanSpec;
use crate::huffman::{Code, Coding, Table};
use crate::idct::{Block, flat};
use crate::{Damage, Decoder, Jpeg};

/// What the scans so far have said about one component.
#[derive(Default)]
pub struct Coefficients {
    /// For every block, which of its AC coefficients are nonzero.
    nonzero: Vec<u64>,
    blocks_across: usize,
    /// The rows and the columns of the blocks that are needed.
    region: [Range<usize>; 2],
    /// Those blocks, and then one that takes the values of all others.
    blocks: Vec<Block>,
}

impl Coefficients {
    fn reset(&mut self, [down, across]: [usize; 2], region: [Range<usize>; 2]) {
        self.nonzero.clear();
        self.nonzero.resize(down * across, 0);
        self.blocks_across = across;
        self.blocks.clear();
        self.blocks.resize(region[0].len() * region[1].len() + 1, Block::default());
        self.region = region;
    }

    /// The position of a block in `blocks`, if it is needed.
    #[inline(always)]
    fn position(&self, row: usize, column: usize) -> Option<usize> {
        let [rows, columns] = &self.region;
        (rows.contains(&row) && columns.contains(&column))
            .then(|| (row - rows.start) * (columns.end - columns.start) + column - columns.start)
    }

    pub fn kept_bytes(&self) -> usize {
        size_of::<u64>() * self.nonzero.capacity() + size_of::<Block>() * self.blocks.capacity()
    }
}

/// Spreads the low bits of `bits` over the set bits of `mask`, as the instruction `pdep` does.
#[inline(always)]
pub fn deposit(mut bits: u64, mut mask: u64) -> u64 {
    let mut result = 0;
    while bits != 0 {
        result |= mask & mask.wrapping_neg() & (bits & 1).wrapping_neg();
        mask &= mask.wrapping_sub(1);
        bits >>= 1;
    }
    result
}

/// The state within one restart interval of a scan.
struct Cursor<'a> {
    bits: BitReader<'a>,
    dc_predictors: [i16; 3],
    /// The number of further blocks that have no new coefficient.
    empty_blocks: u32,
    /// The first coefficient, and all of them as a mask.
    first: usize,
    band: u64,
    low_bit: u8,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn new(bits: BitReader<'a>, ScanSpec { band, low_bit, .. }: &ScanSpec<'_>) -> Self {
        let first = band.start;
        let band = u64::MAX >> (64 - band.len()) << first;
        Self { bits, dc_predictors: [0; 3], empty_blocks: 0, first, band, low_bit: *low_bit }
    }

    /// Reads a block's new coefficients, and returns their mask.
    #[inline(always)]
    fn start_block(&mut self, table: &Table, block: &mut Block) -> Result<u64, Damage> {
        let end = 64 - self.band.leading_zeros() as usize;
        let mut next = self.first;
        let mut nonzero = 0;
        while next < end {
            match table.read_code(&mut self.bits)? {
                Code::EmptyBlocks(count) => {
                    self.empty_blocks = count.wrapping_sub(1);
                    break;
                }
                Code::Value { zeros, value } => {
                    let at = next.wrapping_add(zeros.into());
                    if at >= end {
                        return if value == 0 { Ok(nonzero) } else { Err(Damage::Garbled) };
                    }
                    block.0[at % 64] = value.wrapping_shl(self.low_bit.into());
                    nonzero |= u64::from(value != 0) << (at % 64);
                    next = at.wrapping_add(1);
                }
            }
        }
        Ok(nonzero)
    }

    /// Reads a block's new coefficients into `block` and `nonzero`. Returns the next bits of the
    /// older ones, the first at the top.
    #[inline(always)]
    fn refine_block(
        &mut self,
        table: &Table,
        nonzero: &mut u64,
        block: &mut Block,
        deposit: &impl Fn(u64, u64) -> u64,
    ) -> Result<u64, Damage> {
        let count = (*nonzero & self.band).count_ones();
        let mut old = *nonzero & self.band;
        let mut zero = !*nonzero & self.band;
        let mut corrections = 0;
        while self.empty_blocks == 0 && old | zero != 0 {
            match table.read_code(&mut self.bits)? {
                Code::EmptyBlocks(count) => self.empty_blocks = count,
                Code::Value { zeros, value } => {
                    let target = deposit(1 << (zeros % 16), zero);
                    let passed = target.wrapping_sub(1);
                    self.bits.append((old & passed).count_ones(), &mut corrections);
                    if value.unsigned_abs() > u16::from(target != 0) {
                        return Err(Damage::Garbled);
                    }
                    let new = if value == 0 { 0 } else { target };
                    *nonzero |= new;
                    // Without a target, this adds nothing to the DC coefficient.
                    block.0[target.trailing_zeros() as usize % 64] |=
                        value.wrapping_shl(self.low_bit.into());
                    old &= !passed;
                    zero &= !(passed | target);
                }
            }
        }
        self.empty_blocks = self.empty_blocks.saturating_sub(1);
        self.bits.refill();
        self.bits.append(old.count_ones(), &mut corrections);
        Ok(corrections.wrapping_shl(count.wrapping_neg()))
    }
}

/// Adds `step` to the magnitude of the coefficients in `mask`.
#[inline(always)]
fn correct(block: &mut Block, mask: u64, step: i16) {
    for (sixteen, shift) in block.0.as_chunks_mut::<16>().0.iter_mut().zip([0, 16, 32, 48]) {
        for (at, value) in sixteen.iter_mut().enumerate() {
            let step = if (mask >> shift) as u16 & 1 << at == 0 { 0 } else { step };
            *value = if *value < 0 { value.wrapping_sub(step) } else { value.wrapping_add(step) };
        }
    }
}

impl Decoder {
    /// Fills the planes.
    #[inline(always)]
    pub(crate) fn run_scans(
        &mut self,
        jpeg: &Jpeg<'_>,
        transform: impl Fn(&Block, &Block) -> [[u8; 8]; 8],
        deposit: impl Fn(u64, u64) -> u64,
    ) -> Result<(), Damage> {
        for (number, coefficients) in self.coefficients[..jpeg.channels()].iter_mut().enumerate() {
            let blocks = |axis: usize| jpeg.size[axis].div_ceil(8 * jpeg.subsampling(number)[axis]);
            coefficients.reset([blocks(0), blocks(1)], self.planes[number].blocks.clone());
        }
        for spec in &jpeg.scans {
            self.scan.read(jpeg, spec)?;
            self.run_scan(jpeg, spec, &deposit)?;
        }
        let components = self.planes.iter_mut().zip(&self.coefficients).zip(&jpeg.quantization);
        for ((plane, coefficients), quantization) in components {
            let [rows, columns] = coefficients.region.clone();
            for (row, blocks) in rows.zip(coefficients.blocks.chunks(columns.len())) {
                let nonzero = &coefficients.nonzero[row * coefficients.blocks_across..];
                let (_, start) = plane.wanted(row, 0, 1);
                for (at, (block, &mask)) in blocks.iter().zip(&nonzero[columns.clone()]).enumerate()
                {
                    if mask == 0 || plane.needs_only_dc {
                        plane.put(start + at, [[flat(block.0[0], quantization); 8]; 8]);
                    } else {
                        plane.put(start + at, transform(block, quantization));
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn run_scan(
        &mut self,
        jpeg: &Jpeg<'_>,
        spec: &ScanSpec<'_>,
        deposit: &impl Fn(u64, u64) -> u64,
    ) -> Result<(), Damage> {
        let Self { scan, tables, coefficients, stops_early, .. } = self;
        let is_dc = spec.band.start == 0;
        for (number, codes) in &spec.components {
            let (kind, coding) = if is_dc { (0, Coding::Dc) } else { (1, Coding::ProgressiveAc) };
            codes[kind].inspect(|&codes| tables[*number][kind].fill(codes, coding));
        }
        let layout = jpeg.layout_of(spec);
        let [mut down, across] = jpeg.mcus_of(spec);
        if *stops_early {
            let needed = |&(number, [tall, _], _): &(usize, [usize; 2], _)| {
                coefficients[number].region[0].end.div_ceil(tall)
            };
            down = layout.iter().map(needed).max().unwrap_or(down);
        }
        let per_interval =
            if spec.restart_interval > 0 { spec.restart_interval } else { usize::MAX };
        let mut cursor = Cursor::new(BitReader::at(&scan.bytes, 0), spec);
        let mut interval = 0;
        let mut until_restart = per_interval;
        for row in 0..down {
            for column in 0..across {
                if until_restart == 0 {
                    let start = scan.end_of(interval, cursor.bits.position())?;
                    cursor = Cursor::new(BitReader::at(&scan.bytes, start), spec);
                    interval += 1;
                    until_restart = per_interval;
                }
                until_restart -= 1;
                if is_dc {
                    for &(number, [tall, wide], [top, left]) in &layout {
                        let predictor = &mut cursor.dc_predictors[number];
                        let value = if spec.is_refinement {
                            cursor.bits.take_bit().into()
                        } else {
                            let difference = tables[number][0].read_dc(&mut cursor.bits)?;
                            *predictor = predictor.wrapping_add(difference);
                            *predictor
                        };
                        let own = &mut coefficients[number];
                        if let Some(at) = own.position(row * tall + top, column * wide + left) {
                            own.blocks[at].0[0] |= value.wrapping_shl(spec.low_bit.into());
                        }
                    }
                    continue;
                }
                if cursor.empty_blocks > 0 && !spec.is_refinement {
                    cursor.empty_blocks -= 1;
                    continue;
                }
                let (number, ..) = layout[0];
                let table = &tables[number][1];
                let own = &mut coefficients[number];
                let position = own.position(row, column);
                let spare = own.blocks.len() - 1;
                let block = &mut own.blocks[position.unwrap_or(spare)];
                let nonzero = &mut own.nonzero[row * across + column];
                if spec.is_refinement {
                    let old = *nonzero & cursor.band;
                    let corrections = cursor.refine_block(table, nonzero, block, deposit)?;
                    if position.is_some() && corrections != 0 {
                        correct(block, deposit(corrections.reverse_bits(), old), 1 << spec.low_bit);
                    }
                } else {
                    *nonzero |= cursor.start_block(table, block)?;
                }
            }
            scan.end_of(interval, cursor.bits.position())?;
        }
        Ok(())
    }
}
