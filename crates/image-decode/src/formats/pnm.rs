//! PBM, PGM, PPM and PAM. The library reads the header, but would always rescale the samples.

use feedline_core::{DType, Fault};
use feedline_pixels::Size;
use image::ImageDecoder;
use image::codecs::pnm::{PnmDecoder, PnmSubtype, SampleEncoding};

use super::{damaged, library_fault, read};
use crate::config::{ColorMode, DecodeConfig};
use crate::raster::{Raster, from_big_endian};

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    let decoder = PnmDecoder::new(file).map_err(|error| library_fault("PNM", error))?;
    let subtype = decoder.subtype();
    if let PnmSubtype::Bitmap(_) = subtype {
        let mut raster = read("PNM", decoder, config)?;
        raster.samples.iter_mut().for_each(|level| *level &= 1);
        raster.bits = 1;
        return Ok(raster);
    }
    let channels = decoder.color_type().channel_count().into();
    let (data, header) = decoder.into_inner();
    let size = Size { height: header.height() as usize, width: header.width() as usize };
    let max_value = header.maximal_sample();
    let dtype = if max_value > 255 { DType::U16 } else { DType::U8 };
    config.leave_to_pillow_if("this kind of PNM", || {
        subtype == PnmSubtype::ArbitraryMap || (dtype != DType::U8 && channels > 1)
    })?;
    let mut raster = Raster::new(size, channels, dtype, config)?;
    let samples = &mut *raster.samples;
    let too_few = || damaged("PNM", "it has too few samples");
    if subtype.sample_encoding() == SampleEncoding::Binary {
        samples.copy_from_slice(data.get(..samples.len()).ok_or_else(too_few)?);
    } else {
        let mut words = data.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        for sample in samples.chunks_exact_mut(dtype.size()) {
            let word = words.next().ok_or_else(too_few)?;
            let value = str::from_utf8(word).ok().and_then(|word| word.parse::<u16>().ok());
            let value = value.filter(|&value| u32::from(value) <= max_value);
            let value = value.ok_or_else(|| damaged("PNM", "it has an invalid sample"))?;
            sample.copy_from_slice(&value.to_be_bytes()[2 - dtype.size()..]);
        }
    }
    if dtype == DType::U16 {
        from_big_endian(samples);
    }
    let keeps_values = match config.mode {
        ColorMode::Index => true,
        ColorMode::Unchanged => dtype == DType::U8 || !config.is_always_uint8,
        _ => false,
    };
    let white = raster.white();
    if !keeps_values && f64::from(max_value) != white {
        raster.map(channels, dtype, |from, to| {
            for (to, from) in to.iter_mut().zip(from) {
                *to = (from / f64::from(max_value) * white).round_ties_even();
            }
        })?;
    }
    Ok(raster)
}
