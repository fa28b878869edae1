//! Carrying out a chain's moves on an image, or on every frame of a clip.

use feedline_core::{Array, ArrayView, Context, DType, Fault, Shape, Sink, Value, View, byte_len};

use super::chain::{Chain, Drawn, Link};
use super::decode::{Decoded, Opened};
use super::deep::{DeepImage, is_deep};
use super::frame::{Frame, Viewport};
use super::geometry::Size;
use super::moves::Move;
use super::normalize::Layout;
use super::tone::Tone;
use super::{pad, resample, tone, warp, write};

/// Adds the moves to a list, once the image's size is known.
pub type Draw<'a, 'c> = &'a mut dyn FnMut(Size, &Context, &mut Drawn<'c>) -> Result<(), Fault>;

/// An image that only lacks its last pass.
struct Moved<'a> {
    pixels: Pixels<'a>,
    has_channel_axis: bool,
    /// Reading the clock would cost as much as a tiny image does.
    is_timed: bool,
}

enum Pixels<'a> {
    Narrow(Frame<'a>),
    Deep(DeepImage),
    /// A deep image that is only decoded, which any type can be.
    Unchanged(Box<Array>),
}

impl Chain {
    #[inline]
    pub(super) fn render(
        &self,
        input: View<'_>,
        draw: Draw<'_, '_>,
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        match input {
            View::List(frames) => {
                let frame = |at: usize| match &frames[at] {
                    Value::Bytes(bytes) => Ok(View::Bytes(bytes)),
                    _ => Err(Fault::bad_data("it is no image file; put SampleFrames before it")),
                };
                self.render_clip(frames.len(), &frame, draw, cx, output)
            }
            View::Array(clip) if clip.shape.len() == 4 => {
                let frame = |at| Ok(View::Array(clip.row(at)));
                self.render_clip(clip.shape[0], &frame, draw, cx, output)
            }
            single => {
                let moved = self.apply(single, draw, &mut Drawn::new(), cx)?;
                let (dtype, shape) = self.layout_of(&moved)?;
                let memory = output.claim(dtype, &shape)?;
                self.finish(moved, memory, cx)?;
                self.erasers.iter().try_for_each(|eraser| eraser.erase(dtype, &shape, memory, cx))
            }
        }
    }

    /// All frames get the same moves.
    fn render_clip<'a, 'c>(
        &self,
        frames: usize,
        frame: &dyn Fn(usize) -> Result<View<'a>, Fault>,
        draw: Draw<'_, 'c>,
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        if frames == 0 {
            return Err(Fault::bad_data("the clip has no frames"));
        }
        let (mut drawn, mut first_size) = (Drawn::new(), None);
        let mut draw_once = |size: Size, cx: &Context, drawn: &mut Drawn<'c>| match first_size {
            None => draw(*first_size.insert(size), cx, drawn),
            Some(first) if first == size => Ok(()),
            Some(first) => Err(Fault::bad_data(format!("it is {size}, but the first is {first}"))),
        };
        let mut moved = |at: usize, cx: &mut Context| {
            frame(at)
                .and_then(|input| self.apply(input, &mut draw_once, &mut drawn, cx))
                .map_err(|fault| fault.about(&format!("the clip's frame {at}")))
        };
        let first = moved(0, cx)?;
        let (dtype, frame_shape) = self.layout_of(&first)?;
        let len = byte_len(dtype, &frame_shape);
        let mut shape = frame_shape.clone();
        shape.insert(0, frames);
        // A clip always has its channel axis, or it would look like one image.
        shape.resize(4, 1);
        let memory = output.claim(dtype, &shape)?;
        self.finish(first, &mut memory[..len], cx)?;
        for at in 1..frames {
            let next = moved(at, cx)?;
            let (own_dtype, own_shape) = self.layout_of(&next)?;
            if own_dtype != dtype || own_shape != frame_shape {
                return Err(Fault::bad_data(format!(
                    "the clip's frame {at} is {own_dtype}{own_shape:?}, but its first is \
                     {dtype}{frame_shape:?}"
                )));
            }
            self.finish(next, &mut memory[at * len..][..len], cx)?;
        }
        self.erasers.iter().try_for_each(|eraser| eraser.erase(dtype, &shape, memory, cx))
    }

    /// An opened file takes kilobytes. Passing it around in a value that may also hold plain pixels
    /// would cost a tiny image more than its last pass does.
    #[inline]
    fn apply<'a, 'c>(
        &self,
        input: View<'a>,
        draw: Draw<'_, 'c>,
        drawn: &mut Drawn<'c>,
        cx: &mut Context,
    ) -> Result<Moved<'a>, Fault> {
        let (mut frame, mut has_channel_axis, noted) = match (input, &self.decode) {
            (View::Bytes(bytes), Some(decode)) => {
                let blame = |fault: Fault| fault.in_op(decode.name);
                let opened = Opened::new(bytes, &decode.action).map_err(blame)?;
                draw(opened.size(), cx, drawn)?;
                let mut view = Viewport::whole(opened.size());
                let noted = drawn.iter().take_while(|(step, _)| note(&mut view, step)).count();
                cx.enter(decode.place.timer);
                let has_channel_axis = opened.has_channel_axis();
                let decoded = opened.decode(view, cx).map_err(blame)?;
                cx.lap(decode.place.timer);
                match decoded {
                    Decoded::Narrow(frame) => (frame, has_channel_axis, noted),
                    Decoded::Deep(array) if drawn.is_empty() && self.normalize.is_none() => {
                        let pixels = Pixels::Unchanged(Box::new(array));
                        return Ok(Moved { pixels, has_channel_axis, is_timed: true });
                    }
                    Decoded::Deep(array) => return self.apply_deep(array.view(), drawn, cx),
                }
            }
            (View::Array(array), None) if is_deep(array) => {
                draw(Size { height: array.shape[0], width: array.shape[1] }, cx, drawn)?;
                return self.apply_deep(array, drawn, cx);
            }
            (View::Array(array), None) => {
                let frame = Frame::borrow(array);
                draw(frame.size(), cx, drawn)?;
                (frame, array.shape.len() == 3, 0)
            }
            _ => return Err(Fault::fatal("the field does not hold what its schema says")),
        };
        let mut is_timed = self.decode.is_some();
        for (step, link) in &drawn[noted..] {
            if note(&mut frame.view, step) {
                continue;
            }
            cx.enter(link.place.timer);
            let spares = &mut cx.spares;
            frame = match step {
                Move::Pad(window) => pad::apply(frame, window, spares),
                Move::Resize(size, filter) => resample::resize(frame, *size, *filter, spares),
                Move::Warp(warp) => warp::apply(frame, warp, spares),
                Move::Tone(tone) => tone::apply(frame, *tone, spares),
                _ => unreachable!("{step:?} needs no pixels"),
            }
            .map_err(|fault| fault.in_op(link.name))?;
            if let Move::Tone(Tone::Gray(Some(channels))) = step {
                has_channel_axis = *channels > 1;
            }
            cx.lap(link.place.timer);
            is_timed = true;
        }
        Ok(Moved { pixels: Pixels::Narrow(frame), has_channel_axis, is_timed })
    }

    #[inline(never)]
    fn apply_deep(
        &self,
        array: ArrayView<'_>,
        drawn: &Drawn<'_>,
        cx: &mut Context,
    ) -> Result<Moved<'static>, Fault> {
        let mut view = Viewport::whole(Size { height: array.shape[0], width: array.shape[1] });
        let noted = drawn.iter().take_while(|(step, _)| note(&mut view, step)).count();
        let mut image = DeepImage::copy_of(array, view, &mut cx.spares)?;
        let mut has_channel_axis = array.shape.len() == 3;
        for (step, link) in &drawn[noted..] {
            cx.enter(link.place.timer);
            image = image.apply(step, &mut cx.spares).map_err(|fault| fault.in_op(link.name))?;
            if let Move::Tone(Tone::Gray(Some(channels))) = step {
                has_channel_axis = *channels > 1;
            }
            cx.lap(link.place.timer);
        }
        Ok(Moved { pixels: Pixels::Deep(image), has_channel_axis, is_timed: true })
    }

    #[inline]
    fn layout_of(&self, moved: &Moved<'_>) -> Result<(DType, Shape), Fault> {
        let (own, Size { height, width }, channels) = match &moved.pixels {
            Pixels::Narrow(frame) => (DType::U8, frame.size(), frame.format.channels),
            Pixels::Deep(image) => (image.dtype, image.size(), image.channels()),
            Pixels::Unchanged(array) => return Ok((array.dtype(), array.shape().into())),
        };
        let Some(Link { name, action: affine, .. }) = &self.normalize else {
            let axes = 2 + usize::from(moved.has_channel_axis);
            return Ok((own, Shape::from_buf_and_len([height, width, channels, 0], axes)));
        };
        if let Some(problem) = affine.op.misfit(channels) {
            return Err(Fault::bad_data(problem).in_op(name));
        }
        let shape = match affine.layout {
            Layout::Chw => [channels, height, width, 0],
            Layout::Hwc => [height, width, channels, 0],
        };
        Ok((affine.dtype.into(), Shape::from_buf_and_len(shape, 3)))
    }

    /// The last pass: flips, normalisation and layout at once.
    #[inline]
    fn finish(
        &self,
        Moved { pixels, is_timed, .. }: Moved<'_>,
        output: &mut [u8],
        cx: &mut Context,
    ) -> Result<(), Fault> {
        let affine = self.normalize.as_ref().map(|link| &link.action);
        match pixels {
            Pixels::Narrow(frame) => {
                match affine {
                    Some(affine) => write::normalized(&frame, affine, output),
                    None => write::pixels(&frame, frame.format.channels, output),
                }
                frame.release(&mut cx.spares);
            }
            Pixels::Deep(image) => image.write(affine, output, &mut cx.spares)?,
            Pixels::Unchanged(array) => output.copy_from_slice(array.view().bytes),
        }
        if is_timed {
            cx.lap(self.last_place().timer);
        }
        Ok(())
    }
}

/// Notes `step` in `view` if it needs no pixels, and says whether it did.
#[inline]
pub fn note(view: &mut Viewport, step: &Move) -> bool {
    match step {
        Move::Crop(part) => view.crop(*part),
        Move::Mirror => view.mirrored ^= true,
        Move::UpsideDown => view.upside_down ^= true,
        Move::Focus(_) => {}
        Move::Resize(size, _) => return *size == view.rect.size,
        Move::Pad(_) | Move::Warp(_) | Move::Tone(_) => return false,
    }
    true
}
