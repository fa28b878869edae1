//! Parses the segments before the scan, and decides whether this crate can decode the file.

use crate::huffman::HuffmanSpec;
use crate::idct::{Block, ZIGZAG_INDICES};

/// Positions in the scan are bit offsets in a uint32.
const MAX_FILE_BYTES: usize = 1 << 28;

/// An 8-bit baseline JPEG of one scan: grey, or YCbCr in 4:4:4, 4:2:2 or 4:2:0.
pub struct Jpeg<'a> {
    size: [usize; 2],
    /// The luma blocks per minimum coded unit (MCU), down and across. Chroma has one block each.
    pub(crate) sampling: [usize; 2],
    pub(crate) components: Vec<Component<'a>>,
    /// In MCUs, or 0 for none.
    pub(crate) restart_interval: usize,
    /// The bytes after the headers.
    pub(crate) scan: &'a [u8],
}

pub struct Component<'a> {
    pub quantization: Block,
    /// The DC table and the AC table.
    pub codes: [HuffmanSpec<'a>; 2],
}

#[derive(Default)]
struct Segments<'a> {
    frame: Option<&'a [u8]>,
    quantization: [Option<Block>; 4],
    codes: [[Option<HuffmanSpec<'a>>; 4]; 2],
    restart_interval: usize,
    /// Adobe's segment may say that three components are not YCbCr.
    is_not_ycbcr: bool,
}

fn number(bytes: &[u8]) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.first_chunk()?).into())
}

impl<'a> Jpeg<'a> {
    /// `None` for any other kind of JPEG, and for headers that are unusual in any way.
    pub fn open(file: &'a [u8]) -> Option<Self> {
        let mut rest = file.strip_prefix(b"\xff\xd8").filter(|_| file.len() < MAX_FILE_BYTES)?;
        let mut segments = Segments::default();
        loop {
            let [0xff, marker] = *rest.split_off(..2)? else { return None };
            let body = rest.split_off(..number(rest)?)?.get(2..)?;
            match marker {
                0xc0 | 0xc1 if segments.frame.is_none() => segments.frame = Some(body),
                0xc4 => segments.add_huffman_tables(body)?,
                0xda => return segments.finish(body, rest),
                0xdb => segments.add_quantization_tables(body)?,
                0xdd if body.len() == 2 => segments.restart_interval = number(body)?,
                0xee if body.starts_with(b"Adobe") => {
                    segments.is_not_ycbcr |= body.get(11) != Some(&1)
                }
                0xe0..=0xef | 0xfe => {}
                _ => return None,
            }
        }
    }

    /// In pixels.
    pub fn height(&self) -> usize {
        self.size[0]
    }

    /// In pixels.
    pub fn width(&self) -> usize {
        self.size[1]
    }

    /// 1 for grey, and 3 for colour.
    pub fn channels(&self) -> usize {
        self.components.len()
    }

    /// The number of MCUs, down and across.
    pub(crate) fn mcus(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.size[axis].div_ceil(8 * self.sampling[axis]))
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

    fn finish(self, header: &[u8], scan: &'a [u8]) -> Option<Jpeg<'a>> {
        let (fixed @ [8, .., count], described) = self.frame?.split_first_chunk::<6>()? else {
            return None;
        };
        let (described, []) = described.as_chunks::<3>() else { return None };
        let (scanned, []) =
            header.strip_prefix(&[*count])?.strip_suffix(&[0, 63, 0])?.as_chunks::<2>()
        else {
            return None;
        };
        let sampling = match described {
            [[_, 0x11 | 0x12 | 0x21 | 0x22, _]] => [1, 1],
            [[first, ..], ..] if *first == b'R' || self.is_not_ycbcr => return None,
            [[_, factors @ (0x11 | 0x21 | 0x22), _], [_, 0x11, _], [_, 0x11, _]] => {
                [factors & 15, factors >> 4].map(usize::from)
            }
            _ => return None,
        };
        let component = |(&[id, _, quantization], &[scanned_id, tables]): (&[u8; 3], &[u8; 2])| {
            let codes = |kind: usize, number: u8| *self.codes[kind].get(usize::from(number))?;
            let codes = [codes(0, tables >> 4)?, codes(1, tables & 15)?];
            let quantization = (*self.quantization.get(usize::from(quantization))?)?;
            (id == scanned_id).then_some(Component { quantization, codes })
        };
        let components: Vec<_> =
            described.iter().zip(scanned).map(component).collect::<Option<_>>()?;
        let size = [number(&fixed[1..])?, number(&fixed[3..])?];
        let is_whole =
            [described.len(), scanned.len()] == [usize::from(*count); 2] && !size.contains(&0);
        is_whole.then_some(Jpeg {
            size,
            sampling,
            components,
            restart_interval: self.restart_interval,
            scan,
        })
    }
}
