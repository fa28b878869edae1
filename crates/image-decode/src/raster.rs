//! A whole image as its file stores it. Every format but the common JPEGs decodes into this.

use bytemuck::{cast_slice, cast_slice_mut};
use feedline_core::{Array, Buffer, DType, Fault, byte_len};
use feedline_op_kit::convert;
use feedline_pixels::Size;
use half::f16;

use crate::config::DecodeConfig;
use crate::orientation::{Pixel, Reorientation};

/// What the first channels mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Colors {
    Gray,
    /// Grey in which 0 is white.
    InvertedGray,
    Rgb,
    /// Amounts of ink.
    Cmyk,
    /// Indices into these RGBA colours.
    Palette(Vec<Pixel>),
    /// Channels that cannot be converted to RGB, with a description for the error.
    Other(String),
}

impl Colors {
    pub fn channels(&self) -> usize {
        match self {
            Colors::Rgb => 3,
            Colors::Cmyk => 4,
            _ => 1,
        }
    }
}

/// The channel that holds opacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alpha {
    pub channel: usize,
    pub is_premultiplied: bool,
}

impl Alpha {
    pub fn straight(channel: usize) -> Self {
        Self { channel, is_premultiplied: false }
    }
}

pub struct Raster {
    pub size: Size,
    pub channels: usize,
    pub dtype: DType,
    /// The bits per sample in the file, which may be fewer than `dtype` has.
    pub bits: usize,
    pub colors: Colors,
    pub alpha: Option<Alpha>,
    /// Height × width × channels.
    pub samples: Buffer,
}

impl Raster {
    /// A zeroed raster. One to four channels default to grey, grey with alpha, RGB and RGBA.
    pub fn new(
        size: Size,
        channels: usize,
        dtype: DType,
        config: &DecodeConfig,
    ) -> Result<Self, Fault> {
        config.check_size(size)?;
        config.check_bytes(size.pixels().saturating_mul((channels * dtype.size()) as u64))?;
        Ok(Self {
            size,
            channels,
            dtype,
            bits: 8 * dtype.size(),
            colors: if channels < 3 { Colors::Gray } else { Colors::Rgb },
            alpha: matches!(channels, 2 | 4).then(|| Alpha::straight(channels - 1)),
            samples: Buffer::zeroed(byte_len(dtype, &[size.height, size.width, channels]))?,
        })
    }

    pub fn is_unsigned(&self) -> bool {
        matches!(self.dtype, DType::U8 | DType::U16 | DType::U32 | DType::U64)
    }

    /// The value of full intensity.
    pub fn white(&self) -> f64 {
        if self.dtype.is_float() {
            return 1.0;
        }
        (u64::MAX >> (64 - self.bits + usize::from(!self.is_unsigned()))) as f64
    }

    fn allocate(&self, channels: usize, dtype: DType) -> Result<Buffer, Fault> {
        Ok(Buffer::zeroed(byte_len(dtype, &[self.size.height, self.size.width, channels]))?)
    }

    /// Keeps these channels, in this order. The caller updates `colors` and `alpha`.
    pub fn select<const N: usize>(&mut self, wanted: [usize; N]) -> Result<(), Fault> {
        fn gather<const SIZE: usize, const N: usize>(
            input: &Raster,
            wanted: [usize; N],
            output: &mut [u8],
        ) {
            let pixels = input.samples.as_chunks::<SIZE>().0.chunks_exact(input.channels);
            for (to, from) in output.as_chunks_mut().0.as_chunks_mut().0.iter_mut().zip(pixels) {
                *to = wanted.map(|channel| from[channel]);
            }
        }
        if wanted.into_iter().eq(0..self.channels) {
            return Ok(());
        }
        let mut samples = self.allocate(N, self.dtype)?;
        match self.dtype.size() {
            1 => gather::<1, N>(self, wanted, &mut samples),
            2 => gather::<2, N>(self, wanted, &mut samples),
            4 => gather::<4, N>(self, wanted, &mut samples),
            _ => gather::<8, N>(self, wanted, &mut samples),
        }
        self.samples = samples;
        self.channels = N;
        Ok(())
    }

    /// Replaces each pixel by `channels` values of `dtype`, which are rounded and clamped to it.
    ///
    /// `change` must set every value. The caller updates `colors` and `alpha`.
    pub fn map(
        &mut self,
        channels: usize,
        dtype: DType,
        change: impl Fn(&[f64], &mut [f64]),
    ) -> Result<(), Fault> {
        let mut samples = self.allocate(channels, dtype)?;
        let mut input = vec![0.0; self.size.width * self.channels];
        let mut output = vec![0.0; self.size.width * channels];
        let rows = self.samples.chunks_exact(input.len() * self.dtype.size());
        for (to, from) in samples.chunks_exact_mut(output.len() * dtype.size()).zip(rows) {
            load(self.dtype, from, &mut input);
            let pixels = input.chunks_exact(self.channels).zip(output.chunks_exact_mut(channels));
            pixels.for_each(|(from, to)| change(from, to));
            store(dtype, &mut output, to);
        }
        if dtype != self.dtype {
            self.bits = 8 * dtype.size();
        }
        self.samples = samples;
        self.channels = channels;
        self.dtype = dtype;
        Ok(())
    }

    /// Whether `predicate` is true for any pixel.
    pub fn any(&self, predicate: impl Fn(&[f64]) -> bool) -> bool {
        let mut values = vec![0.0; self.size.width * self.channels];
        self.samples.chunks_exact(values.len() * self.dtype.size()).any(|row| {
            load(self.dtype, row, &mut values);
            values.chunks_exact(self.channels).any(&predicate)
        })
    }

    /// Writes uint8 pixels of up to four channels, starting at row `top`. Grey is replicated to
    /// RGB.
    pub fn copy_rows(&self, top: usize, output: &mut [Pixel]) {
        fn copy<const N: usize>(
            samples: &[u8],
            output: &mut [Pixel],
            widen: impl Fn([u8; N]) -> Pixel,
        ) {
            for (to, from) in output.iter_mut().zip(samples.as_chunks().0) {
                *to = widen(*from);
            }
        }
        let samples = &self.samples[top * self.size.width * self.channels..];
        match self.channels {
            1 => copy(samples, output, |[level]| [level; 4]),
            2 => copy(samples, output, |[level, alpha]| [level, level, level, alpha]),
            3 => copy(samples, output, |[r, g, b]| [r, g, b, 255]),
            _ => copy(samples, output, |pixel| pixel),
        }
    }

    /// The upright image. It has a channel axis only if there are several channels.
    pub fn into_array(mut self, orientation: Reorientation) -> Result<Array, Fault> {
        let size = orientation.size(self.size);
        if !orientation.is_identity() {
            let mut upright = self.allocate(self.channels, self.dtype)?;
            let step = self.channels * self.dtype.size();
            for (y, row) in self.samples.chunks_exact(self.size.width * step).enumerate() {
                for (x, pixel) in row.chunks_exact(step).enumerate() {
                    upright[orientation.position(y, x, size) * step..][..step]
                        .copy_from_slice(pixel);
                }
            }
            self.samples = upright;
        }
        let shape = [size.height, size.width, self.channels];
        let axes = if self.channels > 1 { 3 } else { 2 };
        Ok(Array::from_buffer(self.dtype, &shape[..axes], self.samples))
    }
}

/// Unpacks values of `bits` bits each (at most 16), most significant bit first.
pub fn unpack(packed: &[u8], bits: usize) -> impl Iterator<Item = u16> {
    (0..8 * packed.len() / bits).map(move |number| {
        let start = number * bits;
        let byte = |n: usize| packed.get(start / 8 + n).copied().unwrap_or(0);
        let window = u32::from_be_bytes([byte(0), byte(1), byte(2), 0]);
        (window << (start % 8) >> (32 - bits)) as u16
    })
}

/// Converts 16-bit samples from big-endian to this machine's order.
pub fn from_big_endian(samples: &mut [u8]) {
    for sample in samples.as_chunks_mut().0 {
        *sample = u16::from_be_bytes(*sample).to_ne_bytes();
    }
}

fn load(dtype: DType, bytes: &[u8], values: &mut [f64]) {
    convert(dtype, bytes, DType::F64, cast_slice_mut(values)).expect("samples are numbers");
}

/// Rounds `values` to nearest and clamps them. It may change them.
fn store(dtype: DType, values: &mut [f64], bytes: &mut [u8]) {
    if dtype == DType::F16 {
        // `convert` would round twice, through float32.
        let halves = cast_slice_mut(bytes).iter_mut();
        return halves.zip(values).for_each(|(to, from)| *to = f16::from_f64(*from));
    }
    if !dtype.is_float() {
        values.iter_mut().for_each(|value| *value += 0.5f64.copysign(*value));
    }
    convert(DType::F64, cast_slice(values), dtype, bytes).expect("samples are numbers");
}
