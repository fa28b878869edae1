//! Parses a file's segments, and decides whether this crate can decode it.

use std::ops::Range;

use crate::huffman::HuffmanSpec;
use crate::idct::{Block, ZIGZAG_INDICES};

/// Positions in the scan are bit offsets in a uint32.
const MAX_FILE_BYTES: usize = 1 << 28;
/// Each scan passes over all blocks. Encoders write about ten.
const MAX_SCANS: usize = 64;
/// With a higher one, a coefficient could overflow.
const MAX_LOW_BIT: u8 = 4;

/// An 8-bit JPEG, progressive or of one baseline scan: grey, or YCbCr in 4:4:4, 4:2:2 or 4:2:0.
pub struct Jpeg<'a> {
    pub(crate) size: [usize; 2],
    /// The luma blocks per minimum coded unit (MCU), down and across. Chroma has one block each.
    pub(crate) sampling: [usize; 2],
    /// Each component's quantization table.
    pub(crate) quantization: Vec<Block>,
    pub(crate) scans: Vec<ScanSpec<'a>>,
    pub(crate) is_progressive: bool,
    /// The side of the square of pixels that is averaged into one.
    pub(crate) reduction: usize,
}

/// A scan as it is stored in the file.
pub struct ScanSpec<'a> {
    /// Each component's number, and its DC and AC tables as far as they are defined.
    pub components: Vec<(usize, [Option<HuffmanSpec<'a>>; 2])>,
    /// The zigzag indices of its coefficients.
    pub band: Range<usize>,
    /// The lowest bit of the coefficients that it has.
    pub low_bit: u8,
    /// Whether it has only that bit.
    pub is_refinement: bool,
    /// In MCUs, or 0 for none.
    pub restart_interval: usize,
    /// The rest of the file.
    pub data: &'a [u8],
}

#[derive(Default)]
struct Segments<'a> {
    frame: Option<&'a [u8]>,
    is_progressive: bool,
    quantization: [Option<Block>; 4],
    codes: [[Option<HuffmanSpec<'a>>; 4]; 2],
    restart_interval: usize,
    /// Adobe's segment may say that three components are not YCbCr.
    is_not_ycbcr: bool,
    scans: Vec<ScanSpec<'a>>,
}

fn number(bytes: &[u8]) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.first_chunk()?).into())
}

/// The bytes from the first marker that is not a restart marker.
fn after_scan(data: &[u8]) -> Option<&[u8]> {
    let is_marker = |&at: &usize| !matches!(data.get(at + 1), Some(0 | 0xd0..=0xd7));
    Some(&data[memchr::memchr_iter(0xff, data).find(is_marker)?..])
}

impl<'a> Jpeg<'a> {
    /// `None` for any other kind of JPEG, for headers that are unusual in any way, and for a
    /// progressive file that lacks a scan or its end marker.
    pub fn open(file: &'a [u8]) -> Option<Self> {
        let mut rest = file.strip_prefix(b"\xff\xd8").filter(|_| file.len() < MAX_FILE_BYTES)?;
        let mut segments = Segments::default();
        loop {
            let [0xff, marker] = *rest.split_off(..2)? else { return None };
            if marker == 0xd9 {
                return segments.finish();
            }
            let body = rest.split_off(..number(rest)?)?.get(2..)?;
            match marker {
                0xc0..=0xc2 if segments.frame.is_none() => {
                    segments.frame = Some(body);
                    segments.is_progressive = marker == 0xc2;
                }
                0xc4 => segments.add_huffman_tables(body)?,
                0xda if segments.scans.len() < MAX_SCANS => {
                    segments.add_scan(body, rest)?;
                    if !segments.is_progressive {
                        return segments.finish();
                    }
                    rest = after_scan(rest)?;
                }
                0xdb if segments.scans.is_empty() => segments.add_quantization_tables(body)?,
                0xdd if body.len() == 2 => segments.restart_interval = number(body)?,
                0xee if body.starts_with(b"Adobe") => {
                    segments.is_not_ycbcr |= body.get(11) != Some(&1)
                }
                0xe0..=0xef | 0xfe => {}
                _ => return None,
            }
        }
    }

    /// Makes the image `factor` (2, 4 or 8) times smaller, rounded up, by averaging its pixels.
    pub fn reduce(&mut self, factor: usize) {
        assert!(matches!(factor, 2 | 4 | 8));
        self.reduction = factor;
    }

    /// In pixels.
    pub fn height(&self) -> usize {
        self.size[0].div_ceil(self.reduction)
    }

    /// In pixels.
    pub fn width(&self) -> usize {
        self.size[1].div_ceil(self.reduction)
    }

    /// 1 for grey, and 3 for colour.
    pub fn channels(&self) -> usize {
        self.quantization.len()
    }

    /// Whether it has several scans, and so no seek index.
    pub fn is_progressive(&self) -> bool {
        self.is_progressive
    }

    /// The number of MCUs, down and across.
    pub(crate) fn mcus(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.size[axis].div_ceil(8 * self.sampling[axis]))
    }

    /// The pixels of the image per pixel of a component, down and across.
    pub(crate) fn subsampling(&self, component: usize) -> [usize; 2] {
        if component == 0 { [1, 1] } else { self.sampling }
    }

    /// Each block of an MCU of `scan`: its component, that component's blocks per MCU, and its place
    /// among those.
    pub(crate) fn layout_of(&self, scan: &ScanSpec<'_>) -> Vec<(usize, [usize; 2], [usize; 2])> {
        let blocks = |&(number, _): &(usize, _)| {
            let is_tiled = number == 0 && scan.components.len() > 1;
            let [tall, wide] = if is_tiled { self.sampling } else { [1, 1] };
            (0..tall * wide).map(move |at| (number, [tall, wide], [at / wide, at % wide]))
        };
        scan.components.iter().flat_map(blocks).collect()
    }

    /// The number of MCUs in `scan`, down and across. For a single component, they are its blocks.
    pub(crate) fn mcus_of(&self, scan: &ScanSpec<'_>) -> [usize; 2] {
        let [(only, _)] = scan.components[..] else { return self.mcus() };
        [0, 1].map(|axis| self.size[axis].div_ceil(8 * self.subsampling(only)[axis]))
    }
}

impl<'a> Segments<'a> {
    fn add_quantization_tables(&mut self, mut body: &[u8]) -> Option<()> {
        while let Some(&kind) = body.split_off_first() {
            let width = [1, 2].get(usize::from(kind >> 4))?;
            let values = body.split_off(..64 * width)?;
            let scale = |at: usize| {
                let value = &values[at * width..][..*width];
                number(value).unwrap_or(value[0].into()) as i16
            };
            let quantization = Block(ZIGZAG_INDICES.map(scale));
            *self.quantization.get_mut(usize::from(kind & 15))? = Some(quantization);
        }
        Some(())
    }

    fn add_huffman_tables(&mut self, mut body: &'a [u8]) -> Option<()> {
        while let Some(&kind) = body.split_off_first() {
            let slot =
                self.codes.get_mut(usize::from(kind >> 4))?.get_mut(usize::from(kind & 15))?;
            *slot = Some(HuffmanSpec::take(&mut body, kind >> 4 == 1)?);
        }
        Some(())
    }

    /// Each component's identifier, sampling factors and quantization table.
    fn components(&self) -> Option<&'a [[u8; 3]]> {
        let ([8, .., count], described) = self.frame?.split_first_chunk::<6>()? else {
            return None;
        };
        let (described, []) = described.as_chunks() else { return None };
        (described.len() == usize::from(*count)).then_some(described)
    }

    fn add_scan(&mut self, header: &[u8], data: &'a [u8]) -> Option<()> {
        let [count, ref scanned @ .., first, last, bits] = *header else { return None };
        let (scanned, []) = scanned.as_chunks::<2>() else { return None };
        let band = usize::from(first)..usize::from(last) + 1;
        let low_bit = bits & 15;
        let is_refinement = bits >> 4 != 0;
        // Components come in the frame's order.
        let mut described = self.components()?.iter().enumerate();
        let component = |&[id, tables]: &[u8; 2]| {
            let (number, _) = described.find(|(_, [own, ..])| *own == id)?;
            let codes = |kind: usize, table: u8| self.codes[kind].get(usize::from(table)).copied();
            let [dc, ac] = [codes(0, tables >> 4)?, codes(1, tables & 15)?];
            let lacks_dc = dc.is_none() && first == 0 && !is_refinement;
            (!lacks_dc && (ac.is_some() || last == 0)).then_some((number, [dc, ac]))
        };
        let components: Vec<_> = scanned.iter().map(component).collect::<Option<_>>()?;
        let is_allowed = match (first, last) {
            _ if !self.is_progressive => {
                (first, last, bits) == (0, 63, 0) && scanned.len() == self.components()?.len()
            }
            _ if low_bit > MAX_LOW_BIT || (is_refinement && bits >> 4 != low_bit + 1) => false,
            (0, 0) => count > 0,
            _ => (1..=last).contains(&first) && last < 64 && count == 1,
        };
        let restart_interval = self.restart_interval;
        let scan = ScanSpec { components, band, low_bit, is_refinement, restart_interval, data };
        (is_allowed && scanned.len() == usize::from(count)).then(|| self.scans.push(scan))
    }

    /// Whether the scans give each bit of each coefficient once, from the highest to the lowest.
    fn has_every_bit(&self, channels: usize) -> bool {
        let mut low_bits = [[None; 64]; 3];
        for scan in &self.scans {
            for &(number, _) in &scan.components {
                let expected = scan.is_refinement.then_some(scan.low_bit + 1);
                let band = &mut low_bits[number][scan.band.clone()];
                if band.iter().any(|&bit| bit != expected) {
                    return false;
                }
                band.fill(Some(scan.low_bit));
            }
        }
        low_bits[..channels].as_flattened().iter().all(|&bit| bit == Some(0))
    }

    fn finish(self) -> Option<Jpeg<'a>> {
        let described = self.components()?;
        let sampling = match described {
            [[_, 0x11 | 0x12 | 0x21 | 0x22, _]] => [1, 1],
            [[first, ..], ..] if *first == b'R' || self.is_not_ycbcr => return None,
            [[_, factors @ (0x11 | 0x21 | 0x22), _], [_, 0x11, _], [_, 0x11, _]] => {
                [factors & 15, factors >> 4].map(usize::from)
            }
            _ => return None,
        };
        let table = |&[.., table]: &[u8; 3]| *self.quantization.get(usize::from(table))?;
        let quantization = described.iter().map(table).collect::<Option<_>>()?;
        let size = [number(&self.frame?[1..])?, number(&self.frame?[3..])?];
        // A block takes at least a bit. So a header alone cannot cause a large allocation.
        let has_data = size[0] * size[1] / 64 <= 8 * self.scans.first()?.data.len();
        let is_complete = !self.is_progressive || (has_data && self.has_every_bit(described.len()));
        let is_whole = is_complete && !size.contains(&0);
        let Self { scans, is_progressive, .. } = self;
        is_whole.then_some(Jpeg {
            size,
            sampling,
            quantization,
            scans,
            is_progressive,
            reduction: 1,
        })
    }
}
