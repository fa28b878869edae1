//! Decompressing a strip or a tile.

use std::borrow::Cow;
use std::convert::Infallible;
use std::io::Read;

use fax::decoder::{DecodeStatus, Group4Decoder};
use feedline_core::Fault;
use weezl::BitOrder;
use weezl::decode::Configuration;

use super::layout::{JPEG, Layout, Predictor};
use super::{colors, damaged, not_supported, tag};
use crate::directory::Directory;
use crate::jpeg::Jpeg;
use crate::markers;

/// A tile may be taller than the whole image. This bounds the memory for such a tile.
const MAX_PADDED_ROWS: usize = 4096;

pub enum Compression<'a> {
    None,
    PackBits,
    Lzw,
    Deflate,
    Zstandard,
    Group4,
    /// Converts YCbCr to RGB.
    Jpeg {
        /// Segments that all chunks share.
        tables: &'a [u8],
        is_ycbcr: bool,
    },
}

impl<'a> Compression<'a> {
    pub fn of(tags: Directory<'a>, layout: &Layout) -> Result<Self, Fault> {
        let method = tags.integer(tag::COMPRESSION).unwrap_or(1);
        let name = match method {
            1 => return Ok(Self::None),
            5 => return Ok(Self::Lzw),
            8 | 32946 => return Ok(Self::Deflate),
            50000 | 34926 => return Ok(Self::Zstandard),
            // Readers disagree on whether the predictor applies.
            4 | JPEG | 32773 if layout.predictor != Predictor::None => "a predictor with this",
            32773 => return Ok(Self::PackBits),
            4 if layout.bits * layout.channels == 1 && layout.chunk.width <= u16::MAX.into() => {
                return Ok(Self::Group4);
            }
            4 => "unusual CCITT Group 4",
            JPEG if layout.bits == 8 => {
                let tables = tags.bytes(tag::JPEG_TABLES).unwrap_or_default();
                let tables = tables.get(2..tables.len().saturating_sub(2)).unwrap_or_default();
                return Ok(Self::Jpeg { tables, is_ycbcr: colors::is_ycbcr(tags, layout) });
            }
            JPEG => &format!("{}-bit JPEG", layout.bits),
            2 | 32771 => "CCITT run-length",
            3 => "CCITT Group 3",
            6 => "old-style JPEG",
            33003..=33005 | 34712 => "JPEG 2000",
            34676 | 34677 => "SGI LogLuv",
            34887 => "LERC",
            34925 => "LZMA",
            34927 | 50001 => "WebP",
            34933 => "PNG",
            50002 | 52546 => "JPEG XL",
            _ => &format!("type {method}"),
        };
        let reader = if matches!(method, 2 | 3 | 6 | 32771) { "Pillow" } else { "tifffile" };
        Err(super::unsupported::variant("TIFF", format!("it has {name} compression"), reader))
    }

    /// Fills `output`. The data may hold more, such as a tile's rows below the image.
    pub fn decompress(
        &self,
        data: &[u8],
        is_bit_reversed: bool,
        layout: &Layout,
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let mut data = Cow::from(data);
        if is_bit_reversed && !matches!(self, Self::Jpeg { .. }) {
            data = data.iter().map(|byte| byte.reverse_bits()).collect();
        }
        let mut data = &*data;
        let filled = match *self {
            Self::None => data.read_exact(output).ok(),
            Self::PackBits => pack_bits(data, output),
            Self::Lzw => lzw(data, output),
            Self::Deflate => flate2::bufread::ZlibDecoder::new(data).read_exact(output).ok(),
            Self::Zstandard => zstd::Decoder::with_buffer(data)
                .and_then(|mut decoder| decoder.read_exact(output))
                .ok(),
            Self::Group4 => group_4(data, layout, output),
            Self::Jpeg { tables, is_ycbcr } => return jpeg(data, tables, is_ycbcr, layout, output),
        };
        filled.ok_or_else(|| damaged("a strip or tile has too few pixels"))
    }
}

fn pack_bits(mut data: &[u8], mut output: &mut [u8]) -> Option<()> {
    while !output.is_empty() {
        let header = *data.split_off_first()? as i8;
        if header == i8::MIN {
            continue;
        }
        let run =
            output.split_off_mut(..output.len().min(1 + usize::from(header.unsigned_abs())))?;
        if header < 0 {
            run.fill(*data.split_off_first()?);
        } else {
            run.copy_from_slice(data.split_off(..run.len())?);
        }
    }
    Some(())
}

fn lzw(mut data: &[u8], mut output: &mut [u8]) -> Option<()> {
    // Before TIFF 5, codes were stored LSB first. Each stream starts with the code 256.
    let configuration = match data {
        [0, second, ..] if second & 1 == 1 => Configuration::new(BitOrder::Lsb, 8),
        _ => Configuration::with_tiff_size_switch(BitOrder::Msb, 8),
    };
    let mut decoder = configuration.with_yield_on_full_buffer(true).build();
    while !output.is_empty() {
        let step = decoder.decode_bytes(data, output);
        data = &data[step.consumed_in..];
        output = &mut output[step.consumed_out..];
        if !output.is_empty() && !matches!(step.status, Ok(weezl::LzwStatus::Ok)) {
            return None;
        }
    }
    Some(())
}

/// The fax code's black runs become ones, whatever the photometric interpretation.
fn group_4(data: &[u8], layout: &Layout, output: &mut [u8]) -> Option<()> {
    // The library reads ahead, even past the last code of a file without an end marker.
    let bytes = data.iter().copied().chain([0; 2]).map(Ok::<u8, Infallible>);
    let mut decoder = Group4Decoder::new(bytes, layout.chunk.width as u16).ok()?;
    output.fill(0);
    for row in output.chunks_exact_mut(layout.chunk_stride()) {
        if decoder.advance().ok()? == DecodeStatus::End {
            return None;
        }
        for (x, color) in decoder.line().pels().enumerate() {
            row[x / 8] |= u8::from(color == fax::Color::Black) << (7 - x % 8);
        }
    }
    Some(())
}

fn jpeg(
    data: &[u8],
    tables: &[u8],
    is_ycbcr: bool,
    layout: &Layout,
    output: &mut [u8],
) -> Result<(), Fault> {
    let (start, rest) = data.split_at(data.len().min(2));
    let file = [start, tables, rest].concat();
    let jpeg = Jpeg::open(&file)?;
    let size = jpeg.size();
    if jpeg.channels() != layout.chunk_channels() {
        return Err(not_supported("its JPEG data has other channels than its tags say"));
    }
    let rows = output.len() / layout.chunk_stride();
    if size.width != layout.chunk.width
        || !(rows..=rows.max(MAX_PADDED_ROWS).max(layout.chunk.height)).contains(&size.height)
    {
        return Err(damaged("its JPEG data has another size than its tags say"));
    }
    output.copy_from_slice(&jpeg.decode_components()?[..output.len()]);
    // JFIF is always YCbCr, even if the tags say RGB.
    let is_jfif = markers::headers(&file).any(|segment| segment.body.starts_with(b"JFIF\0"));
    if is_ycbcr || (is_jfif && layout.chunk_channels() == 3) {
        colors::ycbcr_to_rgb(output);
    }
    Ok(())
}
