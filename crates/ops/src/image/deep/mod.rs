//! Images that a [`Frame`] cannot hold: those of another type than uint8, or of many channels.
//!
//! Each channel is a frame of its own, whose pixels are the bytes of one element. So the moves that
//! only copy pixels are the very code that 8-bit images use, and change no value. The others
//! compute in float32 and round back after each move, so fusing them changes nothing.

mod tone;

use bytemuck::{cast_slice, cast_slice_mut};
use feedline_core::{ArrayView, Buffer, DType, Fault, Spares};

use super::frame::{Frame, PixelFormat, Viewport};
use super::geometry::Size;
use super::moves::Move;
use super::normalize::{Affine, Layout};
use super::render::note;
use super::resample::{self, Interpolation};
use super::{pad, warp, write};
use crate::cast::convert;

const FLOAT: PixelFormat = PixelFormat { channels: 4, step: 4 };

/// Whether pixels of this type and shape need a [`DeepImage`].
#[inline]
pub fn is_deep(array: ArrayView<'_>) -> bool {
    array.dtype != DType::U8 || array.shape.get(2).is_some_and(|&channels| channels > 4)
}

pub struct DeepImage {
    pub dtype: DType,
    /// One for each channel.
    planes: Vec<Frame<'static>>,
}

impl DeepImage {
    /// Copies what `view` shows of an array of height × width, with or without channels.
    pub fn copy_of(
        array: ArrayView<'_>,
        view: Viewport,
        spares: &mut Spares,
    ) -> Result<Self, Fault> {
        let dtype = array.dtype;
        let channels = array.shape.get(2).copied().unwrap_or(1);
        let extract = match dtype.size() {
            1 => extract::<1>,
            2 => extract::<2>,
            4 => extract::<4>,
            _ => {
                return Err(Fault::bad_data(format!(
                    "image ops do not support {dtype} pixels; put Cast(\"float32\") before them"
                )));
            }
        };
        if channels == 0 {
            return Err(Fault::bad_data("the image has no channels"));
        }
        let size = view.rect.size;
        let mut planes = Vec::with_capacity(channels);
        for channel in 0..channels {
            let mut buffer = spares.take(size.pixels() as usize * dtype.size())?;
            extract(array, view, channel, &mut buffer);
            let mut plane = Frame::own(buffer, size, PixelFormat::packed(dtype.size()));
            plane.view.mirrored = view.mirrored;
            plane.view.upside_down = view.upside_down;
            planes.push(plane);
        }
        Ok(Self { dtype, planes })
    }

    pub fn size(&self) -> Size {
        self.planes[0].size()
    }

    pub fn channels(&self) -> usize {
        self.planes.len()
    }

    pub fn apply(self, step: &Move, spares: &mut Spares) -> Result<Self, Fault> {
        if let Move::Tone(tone) = step {
            return tone::apply(self, *tone, spares);
        }
        let dtype = self.dtype;
        let planes = self.planes.into_iter().enumerate();
        let planes = planes.map(|(channel, plane)| apply(plane, dtype, channel, step, spares));
        Ok(Self { dtype, planes: planes.collect::<Result<_, _>>()? })
    }

    /// Writes the pixels as height × width × channels, or else as `normalize` says.
    pub fn write(
        self,
        normalize: Option<&Affine>,
        output: &mut [u8],
        spares: &mut Spares,
    ) -> Result<(), Fault> {
        let channels = self.channels();
        let is_planar = normalize.is_some_and(|affine| affine.layout == Layout::Chw);
        for (channel, mut plane) in self.planes.into_iter().enumerate() {
            if let Some(affine) = normalize {
                plane = to_floats(plane, self.dtype, spares)?;
                let [scale, bias] = affine.of_channel(channel, self.dtype);
                for value in cast_slice_mut::<_, f32>(plane.bytes_mut()) {
                    *value = *value * scale + bias;
                }
                plane = from_floats(plane, affine.dtype.into(), spares)?;
            }
            let step = plane.format.step;
            if is_planar || channels == 1 {
                let len = output.len() / channels;
                write::pixels(&plane, step, &mut output[channel * len..][..len]);
            } else {
                plane = write::settle(plane, spares)?;
                let interleave = match step {
                    1 => interleave::<1>,
                    2 => interleave::<2>,
                    _ => interleave::<4>,
                };
                interleave(plane.bytes(), channel, channels, output);
            }
            plane.release(spares);
        }
        Ok(())
    }
}

fn extract<const N: usize>(array: ArrayView<'_>, view: Viewport, channel: usize, to: &mut [u8]) {
    let channels = array.shape.get(2).copied().unwrap_or(1);
    let elements = array.bytes.as_chunks::<N>().0;
    let rows = to.as_chunks_mut::<N>().0.chunks_exact_mut(view.rect.size.width.max(1));
    for (to, y) in rows.zip(view.rows()) {
        let start = (y * array.shape[1] + view.rect.left) * channels;
        let row = &elements[start..][..to.len() * channels];
        if channels == 1 {
            to.copy_from_slice(row);
        } else {
            let pixels = row.chunks_exact(channels);
            to.iter_mut().zip(pixels).for_each(|(to, pixel)| *to = pixel[channel]);
        }
    }
}

fn interleave<const N: usize>(plane: &[u8], channel: usize, channels: usize, output: &mut [u8]) {
    let pixels = output.as_chunks_mut::<N>().0.chunks_exact_mut(channels);
    pixels.zip(plane.as_chunks().0).for_each(|(pixel, &element)| pixel[channel] = element);
}

/// Any move but a change of tone, on one channel.
fn apply(
    mut plane: Frame<'static>,
    dtype: DType,
    channel: usize,
    step: &Move,
    spares: &mut Spares,
) -> Result<Frame<'static>, Fault> {
    if note(&mut plane.view, step) {
        return Ok(plane);
    }
    // A fill is given from 0 to 255, whatever the depth. Beyond four channels it is one value.
    let level = |fill: [u8; 4]| f64::from(fill[channel % 4]) * dtype.white() / 255.0;
    let element = |fill: [u8; 4]| {
        let level = if dtype.is_float() { level(fill) } else { level(fill).round() };
        let bytes = dtype.element(level).expect("a level is at most the type's white");
        std::array::from_fn(|at| bytes[at % bytes.len()])
    };
    let (size, interpolated) = match *step {
        Move::Pad(mut window) => {
            window.border.fill = element(window.border.fill);
            return pad::apply(plane, &window, spares);
        }
        Move::Resize(size, Interpolation::Nearest) => {
            return resample::resize(plane, size, Interpolation::Nearest, spares);
        }
        Move::Warp(mut warp) if warp.filter == Interpolation::Nearest => {
            warp.fill = element(warp.fill);
            return warp::apply(plane, &warp, spares);
        }
        Move::Resize(size, filter) => {
            plane = to_floats(plane, dtype, spares)?;
            (size, resample::resize_floats(&plane, size, filter, spares)?)
        }
        Move::Warp(warp) => {
            plane = to_floats(plane, dtype, spares)?;
            (warp.size, warp::apply_to_floats(&plane, &warp, level(warp.fill) as f32, spares)?)
        }
        _ => unreachable!("{step:?} is not applied to one channel"),
    };
    plane.release(spares);
    from_floats(Frame::own(interpolated, size, FLOAT), dtype, spares)
}

/// What `plane` shows as float32, with no crop or flip left to do.
fn to_floats(
    plane: Frame<'static>,
    dtype: DType,
    spares: &mut Spares,
) -> Result<Frame<'static>, Fault> {
    converted(write::settle(plane, spares)?, dtype, DType::F32, spares)
}

/// The nearest values of `dtype`, for a plane that shows all of its memory.
fn from_floats(
    mut plane: Frame<'static>,
    dtype: DType,
    spares: &mut Spares,
) -> Result<Frame<'static>, Fault> {
    if !dtype.is_float() {
        let values = cast_slice_mut::<_, f32>(plane.bytes_mut());
        crate::simd::vectorised(
            #[inline(always)]
            || values.iter_mut().for_each(|value| *value = value.round_ties_even()),
        );
    }
    converted(plane, DType::F32, dtype, spares)
}

fn converted(
    plane: Frame<'static>,
    from: DType,
    to: DType,
    spares: &mut Spares,
) -> Result<Frame<'static>, Fault> {
    if from == to {
        return Ok(plane);
    }
    let mut buffer: Buffer = spares.take(plane.size().pixels() as usize * to.size())?;
    convert(from, plane.bytes(), to, &mut buffer)?;
    Ok(plane.replaced(buffer, PixelFormat::packed(to.size()), spares))
}

fn floats<'a>(plane: &'a Frame<'_>) -> &'a [f32] {
    cast_slice(plane.bytes())
}
