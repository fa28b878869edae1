//! The type of a TIFF's samples, and the strips or tiles that hold them.

use feedline_core::{DType, Fault};
use feedline_pixels::{Rect, Size};

use super::{damaged, not_supported, tag};
use crate::directory::Directory;

/// A value of `COMPRESSION`.
pub const JPEG: u64 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Predictor {
    None,
    /// Each sample is the difference from its left neighbour.
    Horizontal,
    /// A row's bytes are grouped by significance, and then stored as such differences.
    FloatingPoint,
}

pub struct Layout {
    pub size: Size,
    pub channels: usize,
    pub bits: usize,
    pub dtype: DType,
    pub is_big_endian: bool,
    /// Whether each channel has chunks of its own.
    pub is_planar: bool,
    pub predictor: Predictor,
    /// The size of a strip or a tile. A tile may extend past the image.
    pub chunk: Size,
}

/// A strip or a tile.
pub struct Chunk<'a> {
    /// `None` for one that a sparse file leaves out.
    pub data: Option<&'a [u8]>,
    /// The part of the image that it covers.
    pub rect: Rect,
    pub first_channel: usize,
}

impl Layout {
    pub fn of(tags: Directory<'_>) -> Result<Self, Fault> {
        let length = |tag| super::length(tags, tag);
        let Size { height, width } = super::size(tags).ok_or_else(|| damaged("it has no size"))?;
        let channels = length(tag::SAMPLES_PER_PIXEL).unwrap_or(1);
        if channels > u16::MAX.into() {
            return Err(damaged(format!("it claims {channels} channels")));
        }
        let uniform = |tag| {
            let mut values = tags.integers(tag).into_iter().flatten().take(channels);
            let first = values.next().unwrap_or(1);
            let is_uniform = values.all(|value| value == first);
            is_uniform.then_some(first).ok_or_else(|| not_supported("its channels differ in type"))
        };
        let bits = uniform(tag::BITS_PER_SAMPLE)?;
        let dtype = sample_type(uniform(tag::SAMPLE_FORMAT)?, bits)?;
        let bits = bits as usize;
        let predictor = match tags.integer(tag::PREDICTOR).unwrap_or(1) {
            _ if tags.integer(tag::COMPRESSION).is_none_or(|method| method == 1) => Predictor::None,
            0 | 1 => Predictor::None,
            2 if bits == 8 * dtype.size() => Predictor::Horizontal,
            3 if matches!(dtype, DType::F16 | DType::F32 | DType::F64) => Predictor::FloatingPoint,
            other => {
                return Err(not_supported(format!(
                    "it has predictor {other} on {bits}-bit samples"
                )));
            }
        };
        let chunk = match length(tag::TILE_HEIGHT).zip(length(tag::TILE_WIDTH)) {
            Some((height, width)) => Size { height, width },
            None => Size { height: length(tag::ROWS_PER_STRIP).unwrap_or(height), width },
        };
        Ok(Self {
            size: Size { height, width },
            channels,
            bits,
            dtype,
            is_big_endian: tags.is_big_endian,
            is_planar: channels > 1 && tags.integer(tag::PLANAR_CONFIGURATION) == Some(2),
            predictor,
            chunk: Size { height: chunk.height.min(height), ..chunk },
        })
    }

    pub fn chunk_channels(&self) -> usize {
        if self.is_planar { 1 } else { self.channels }
    }

    /// The length in bytes of one decompressed row of a chunk.
    pub fn chunk_stride(&self) -> usize {
        (self.chunk.width * self.chunk_channels() * self.bits).div_ceil(8)
    }

    pub fn chunks<'a>(
        &self,
        tags: Directory<'a>,
        file: &'a [u8],
    ) -> Result<impl Iterator<Item = Result<Chunk<'a>, Fault>>, Fault> {
        let either = |tile, strip| tags.integers(tile).or_else(|| tags.integers(strip));
        let mut offsets = either(tag::TILE_OFFSETS, tag::STRIP_OFFSETS)
            .ok_or_else(|| damaged("it has no strips or tiles"))?;
        let mut counts =
            either(tag::TILE_BYTE_COUNTS, tag::STRIP_BYTE_COUNTS).into_iter().flatten();
        let Self { size, chunk, .. } = *self;
        let across = size.width.div_ceil(chunk.width);
        let per_plane = across * size.height.div_ceil(chunk.height);
        let planes = self.channels / self.chunk_channels();
        Ok((0..planes * per_plane).map(move |number| {
            let offset = offsets.next().ok_or_else(|| damaged("it has too few strips or tiles"))?;
            // Some writers give no byte count, or one that extends past the file.
            let count = counts.next().map_or(usize::MAX, |count| count as usize);
            let rest = file.get(offset as usize..).unwrap_or_default();
            let top = number % per_plane / across * chunk.height;
            let left = number % across * chunk.width;
            let height = chunk.height.min(size.height - top);
            let size = Size { height, width: chunk.width.min(size.width - left) };
            Ok(Chunk {
                data: (offset > 0 || count > 0).then(|| &rest[..count.min(rest.len())]),
                rect: Rect { top, left, size },
                first_channel: number / per_plane,
            })
        }))
    }
}

fn sample_type(format: u64, bits: u64) -> Result<DType, Fault> {
    // 4 is "undefined", which readers treat as unsigned.
    Ok(match (format, bits) {
        (1 | 4, 1..=8) => DType::U8,
        (1 | 4, 9..=16) => DType::U16,
        (1 | 4, 32) => DType::U32,
        (1 | 4, 64) => DType::U64,
        (2, 8) => DType::I8,
        (2, 16) => DType::I16,
        (2, 32) => DType::I32,
        (2, 64) => DType::I64,
        (3, 16) => DType::F16,
        (3, 32) => DType::F32,
        (3, 64) => DType::F64,
        _ => {
            let kind = match format {
                2 => "signed",
                3 => "floating-point",
                5 | 6 => "complex",
                _ => "integer",
            };
            return Err(not_supported(format!("it has {bits}-bit {kind} samples")));
        }
    })
}
