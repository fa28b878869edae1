//! Images that a [`Pixmap`] cannot hold: not uint8, or with more than four channels.
//!
//! Each channel is a separate pixmap whose "pixels" are the bytes of one element. So edits that
//! only copy pixels share the 8-bit code and change no value. The others compute in float32 and
//! round after each edit, so fusing them does not change the result.

mod color;

use bytemuck::{cast_slice, cast_slice_mut};
use feedline_core::{ArrayView, Buffer, DType, Fault, Scratch};
use feedline_op_kit::{convert, vectorised};

use crate::edit::{Edit, defer};
use crate::geometry::Size;
use crate::normalization::{Layout, Normalization};
use crate::pixmap::{PixelFormat, Pixmap, Viewport};
use crate::resample::{Interpolation, Resampling};
use crate::{pad, warp, write};

const FLOAT: PixelFormat = PixelFormat { channels: 4, step: 4 };

/// Whether pixels of this type and shape need a [`DeepImage`].
#[inline]
pub fn is_deep(array: ArrayView<'_>) -> bool {
    array.dtype != DType::U8 || array.shape.get(2).is_some_and(|&channels| channels > 4)
}

/// An image of any type, stored as one plane per channel.
pub struct DeepImage {
    /// The element type.
    pub dtype: DType,
    /// One for each channel.
    planes: Vec<Pixmap<'static>>,
}

impl DeepImage {
    /// Copies `view` of a height × width array, with or without channels.
    pub fn copy_of(
        array: ArrayView<'_>,
        view: Viewport,
        scratch: &mut Scratch,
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
            let mut buffer = scratch.take(size.pixels() as usize * dtype.size())?;
            extract(array, view, channel, &mut buffer);
            let mut plane = Pixmap::own(buffer, size, PixelFormat::packed(dtype.size()));
            plane.view.mirrored = view.mirrored;
            plane.view.upside_down = view.upside_down;
            planes.push(plane);
        }
        Ok(Self { dtype, planes })
    }

    /// The visible size.
    pub fn size(&self) -> Size {
        self.planes[0].size()
    }

    /// The number of channels.
    pub fn channels(&self) -> usize {
        self.planes.len()
    }

    /// Applies or defers `edit`.
    pub fn apply(self, edit: &Edit, scratch: &mut Scratch) -> Result<Self, Fault> {
        if let Edit::Color(color) = edit {
            return color::apply(self, *color, scratch);
        }
        let dtype = self.dtype;
        let planes = self.planes.into_iter().enumerate();
        let planes = planes.map(|(channel, plane)| apply(plane, dtype, channel, edit, scratch));
        Ok(Self { dtype, planes: planes.collect::<Result<_, _>>()? })
    }

    /// Writes the pixels as height × width × channels, or as `normalize` specifies.
    pub fn write(
        self,
        normalize: Option<&Normalization>,
        output: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<(), Fault> {
        let channels = self.channels();
        let is_planar = normalize.is_some_and(|normalization| normalization.layout == Layout::Chw);
        for (channel, mut plane) in self.planes.into_iter().enumerate() {
            if let Some(normalization) = normalize {
                plane = to_floats(plane, self.dtype, scratch)?;
                let [scale, bias] = normalization.of_channel(channel, self.dtype);
                for value in cast_slice_mut::<_, f32>(plane.bytes_mut()) {
                    *value = *value * scale + bias;
                }
                plane = from_floats(plane, normalization.dtype.into(), scratch)?;
            }
            let element_size = plane.format.step;
            if is_planar || channels == 1 {
                let len = output.len() / channels;
                write::pixels(&plane, element_size, &mut output[channel * len..][..len]);
            } else {
                plane = write::materialize(plane, scratch)?;
                write::interleave(plane.bytes(), element_size, channel, channels, output);
            }
            plane.release(scratch);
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

/// Applies a geometric edit to one channel.
fn apply(
    mut plane: Pixmap<'static>,
    dtype: DType,
    channel: usize,
    edit: &Edit,
    scratch: &mut Scratch,
) -> Result<Pixmap<'static>, Fault> {
    if defer(&mut plane.view, edit) {
        return Ok(plane);
    }
    // Fills are from 0 to 255 at any bit depth. With over four channels there is only one value.
    let level = |fill: [u8; 4]| f64::from(fill[channel % 4]) * dtype.white() / 255.0;
    let element = |fill: [u8; 4]| {
        let level = if dtype.is_float() { level(fill) } else { level(fill).round() };
        let bytes = dtype.element(level).expect("a level is at most the type's white");
        std::array::from_fn(|at| bytes[at % bytes.len()])
    };
    let interpolated = match *edit {
        Edit::Pad(mut region) => {
            region.border.fill = element(region.border.fill);
            return pad::apply(plane, &region, scratch);
        }
        Edit::Resize(size, Interpolation::Nearest) => {
            let resampling = Resampling::new(plane.size(), size, Interpolation::Nearest);
            plane.view.crop(resampling.source());
            return resampling.apply(plane, scratch);
        }
        Edit::Warp(mut warp) if warp.filter == Interpolation::Nearest => {
            warp.fill = element(warp.fill);
            return warp::apply(plane, &warp, scratch);
        }
        Edit::Resize(size, filter) => {
            plane = to_floats(plane, dtype, scratch)?;
            let resampling = Resampling::new(plane.size(), size, filter);
            plane.view.crop(resampling.source());
            resampling.apply_to_floats(plane, scratch)?
        }
        Edit::Warp(warp) => {
            plane = to_floats(plane, dtype, scratch)?;
            let buffer = warp::apply_to_floats(&plane, &warp, level(warp.fill) as f32, scratch)?;
            plane.redrawn(buffer, warp.size, scratch)
        }
        _ => unreachable!("{edit:?} is not applied to one channel"),
    };
    from_floats(interpolated, dtype, scratch)
}

/// The visible part of `plane` as float32, with crops and flips applied.
fn to_floats(
    plane: Pixmap<'static>,
    dtype: DType,
    scratch: &mut Scratch,
) -> Result<Pixmap<'static>, Fault> {
    converted(write::materialize(plane, scratch)?, dtype, DType::F32, scratch)
}

/// Rounds to the nearest values of `dtype`. `plane` must have no pending crop.
fn from_floats(
    mut plane: Pixmap<'static>,
    dtype: DType,
    scratch: &mut Scratch,
) -> Result<Pixmap<'static>, Fault> {
    if !dtype.is_float() {
        let values = cast_slice_mut::<_, f32>(plane.bytes_mut());
        vectorised!(|| values.iter_mut().for_each(|value| *value = value.round_ties_even()));
    }
    converted(plane, DType::F32, dtype, scratch)
}

fn converted(
    plane: Pixmap<'static>,
    from: DType,
    to: DType,
    scratch: &mut Scratch,
) -> Result<Pixmap<'static>, Fault> {
    if from == to {
        return Ok(plane);
    }
    let mut buffer: Buffer = scratch.take(plane.size().pixels() as usize * to.size())?;
    convert(from, plane.bytes(), to, &mut buffer)?;
    Ok(plane.replaced(buffer, PixelFormat::packed(to.size()), scratch))
}

fn floats<'a>(plane: &'a Pixmap<'_>) -> &'a [f32] {
    cast_slice(plane.bytes())
}
