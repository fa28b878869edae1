//! Applies a chain's edits to an image, or to every frame of a clip.

use feedline_core::{Array, ArrayView, Context, DType, Fault, Shape, Sink, Value, View, byte_len};
use feedline_image_decode::{Decoded, Opened};
use feedline_pixels::{ColorEdit, DeepImage, Edit, Pixmap, Size, Viewport, defer, is_deep, write};

use super::edits::{self, defer_leading};
use super::{Chain, Link, PlannedEdits};

/// Appends the edits to a list, once the image's size is known.
pub type ChooseEdits<'a, 'c> =
    &'a mut dyn FnMut(Size, &Context, &mut PlannedEdits<'c>) -> Result<(), Fault>;

/// An image that is ready for the final pass.
struct Edited<'a> {
    pixels: Pixels<'a>,
    has_channel_axis: bool,
    /// False for a tiny image, where reading the clock would cost as much as the work.
    is_timed: bool,
}

enum Pixels<'a> {
    Narrow(Pixmap<'a>),
    Deep(DeepImage),
    /// A deep image that is only decoded. This works for every dtype.
    Unchanged(Box<Array>),
}

impl Chain {
    #[inline]
    pub fn render(
        &self,
        input: View<'_>,
        choose_edits: ChooseEdits<'_, '_>,
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        match input {
            View::List(frames) => {
                let frame = |at: usize| match &frames[at] {
                    Value::Bytes(bytes) => Ok(View::Bytes(bytes)),
                    _ => {
                        Err(Fault::bad_data("it is not an image file; put SampleFrames before it"))
                    }
                };
                self.render_clip(frames.len(), &frame, choose_edits, cx, output)
            }
            View::Array(clip) if clip.shape.len() == 4 => {
                let frame = |at| Ok(View::Array(clip.row(at)));
                self.render_clip(clip.shape[0], &frame, choose_edits, cx, output)
            }
            single => {
                let edited = self.apply(single, choose_edits, &mut PlannedEdits::new(), cx)?;
                let (dtype, shape) = self.layout_of(&edited)?;
                let memory = output.claim(dtype, &shape)?;
                self.finish(edited, memory, cx)?;
                self.erasers.iter().try_for_each(|eraser| eraser.erase(dtype, &shape, memory, cx))
            }
        }
    }

    /// All frames get the same edits.
    fn render_clip<'a, 'c>(
        &self,
        frames: usize,
        frame: &dyn Fn(usize) -> Result<View<'a>, Fault>,
        choose_edits: ChooseEdits<'_, 'c>,
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        if frames == 0 {
            return Err(Fault::bad_data("the clip has no frames"));
        }
        let mut planned = PlannedEdits::new();
        let mut first_size = None;
        let mut choose_once =
            |size: Size, cx: &Context, planned: &mut PlannedEdits<'c>| match first_size {
                None => choose_edits(*first_size.insert(size), cx, planned),
                Some(first) if first == size => Ok(()),
                Some(first) => {
                    Err(Fault::bad_data(format!("it is {size}, but the first is {first}")))
                }
            };
        let mut edited = |at: usize, cx: &mut Context| {
            frame(at)
                .and_then(|input| self.apply(input, &mut choose_once, &mut planned, cx))
                .map_err(|fault| fault.about(&format!("the clip's frame {at}")))
        };
        let first = edited(0, cx)?;
        let (dtype, frame_shape) = self.layout_of(&first)?;
        let len = byte_len(dtype, &frame_shape);
        let mut shape = frame_shape.clone();
        shape.insert(0, frames);
        // A clip always has its channel axis, or it would look like one image.
        shape.resize(4, 1);
        let memory = output.claim(dtype, &shape)?;
        self.finish(first, &mut memory[..len], cx)?;
        for at in 1..frames {
            let next = edited(at, cx)?;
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

    /// Decodes and edits in one function. An opened file takes kilobytes, so passing it around in
    /// an enum would cost a tiny image more than its final pass does.
    #[inline]
    fn apply<'a, 'c>(
        &self,
        input: View<'a>,
        choose_edits: ChooseEdits<'_, 'c>,
        planned: &mut PlannedEdits<'c>,
        cx: &mut Context,
    ) -> Result<Edited<'a>, Fault> {
        let (mut pixmap, mut has_channel_axis, mut done, mut resize) = match (input, &self.decode) {
            (View::Bytes(bytes), Some(decode)) => {
                let blame = |fault: Fault| fault.in_op(decode.name);
                let opened = Opened::new(bytes, &decode.action).map_err(blame)?;
                choose_edits(opened.size(), cx, planned)?;
                cx.enter(decode.position.timer);
                let has_channel_axis = opened.has_channel_axis();
                let (decoded, done, resize) = edits::decode(opened, planned, cx).map_err(blame)?;
                cx.lap(decode.position.timer);
                match decoded {
                    Decoded::Narrow(pixmap) => (pixmap, has_channel_axis, done, resize),
                    Decoded::Deep(array) if planned.is_empty() && self.normalize.is_none() => {
                        let pixels = Pixels::Unchanged(Box::new(array));
                        return Ok(Edited { pixels, has_channel_axis, is_timed: true });
                    }
                    Decoded::Deep(array) => return self.apply_deep(array.view(), planned, cx),
                }
            }
            (View::Array(array), None) if is_deep(array) => {
                choose_edits(Size { height: array.shape[0], width: array.shape[1] }, cx, planned)?;
                return self.apply_deep(array, planned, cx);
            }
            (View::Array(array), None) => {
                let pixmap = Pixmap::borrow(array);
                choose_edits(pixmap.size(), cx, planned)?;
                (pixmap, array.shape.len() == 3, 0, None)
            }
            _ => return Err(Fault::fatal("the field does not hold what its schema says")),
        };
        let mut is_timed = self.decode.is_some();
        while let Some((edit, link)) = planned.get(done) {
            if resize.is_none() && defer(&mut pixmap.view, edit) {
                done += 1;
                continue;
            }
            cx.enter(link.position.timer);
            let (edited, count) = match resize.take() {
                Some(resize) => resize.apply(pixmap, &mut cx.scratch),
                None => edits::apply_first(pixmap, &planned[done..], &mut cx.scratch),
            }
            .map_err(|fault| fault.in_op(link.name))?;
            pixmap = edited;
            done += count;
            if let Edit::Color(ColorEdit::Gray(Some(channels))) = edit {
                has_channel_axis = *channels > 1;
            }
            cx.lap(link.position.timer);
            is_timed = true;
        }
        Ok(Edited { pixels: Pixels::Narrow(pixmap), has_channel_axis, is_timed })
    }

    #[inline(never)]
    fn apply_deep(
        &self,
        array: ArrayView<'_>,
        planned: &PlannedEdits<'_>,
        cx: &mut Context,
    ) -> Result<Edited<'static>, Fault> {
        let mut view = Viewport::whole(Size { height: array.shape[0], width: array.shape[1] });
        let deferred = defer_leading(&mut view, planned);
        let mut image = DeepImage::copy_of(array, view, &mut cx.scratch)?;
        let mut has_channel_axis = array.shape.len() == 3;
        for (edit, link) in &planned[deferred..] {
            cx.enter(link.position.timer);
            image = image.apply(edit, &mut cx.scratch).map_err(|fault| fault.in_op(link.name))?;
            if let Edit::Color(ColorEdit::Gray(Some(channels))) = edit {
                has_channel_axis = *channels > 1;
            }
            cx.lap(link.position.timer);
        }
        Ok(Edited { pixels: Pixels::Deep(image), has_channel_axis, is_timed: true })
    }

    #[inline]
    fn layout_of(&self, edited: &Edited<'_>) -> Result<(DType, Shape), Fault> {
        let (dtype, Size { height, width }, channels) = match &edited.pixels {
            Pixels::Narrow(pixmap) => (DType::U8, pixmap.size(), pixmap.format.channels),
            Pixels::Deep(image) => (image.dtype, image.size(), image.channels()),
            Pixels::Unchanged(array) => return Ok((array.dtype(), array.shape().into())),
        };
        let Some(Link { name, action: normalization, .. }) = &self.normalize else {
            let axes = 2 + usize::from(edited.has_channel_axis);
            return Ok((dtype, Shape::from_buf_and_len([height, width, channels, 0], axes)));
        };
        if let Some(problem) = normalization.mismatch(channels) {
            return Err(Fault::bad_data(problem).in_op(name));
        }
        Ok((normalization.dtype.into(), normalization.shape(Size { height, width }, channels)))
    }

    /// The final pass: flips, normalisation and layout at once.
    #[inline]
    fn finish(
        &self,
        Edited { pixels, is_timed, .. }: Edited<'_>,
        output: &mut [u8],
        cx: &mut Context,
    ) -> Result<(), Fault> {
        let normalization = self.normalize.as_ref().map(|link| &link.action);
        match pixels {
            Pixels::Narrow(pixmap) => {
                match normalization {
                    Some(normalization) => write::normalized(&pixmap, normalization, output),
                    None => write::pixels(&pixmap, pixmap.format.channels, output),
                }
                pixmap.release(&mut cx.scratch);
            }
            Pixels::Deep(image) => image.write(normalization, output, &mut cx.scratch)?,
            Pixels::Unchanged(array) => output.copy_from_slice(array.view().bytes),
        }
        if is_timed {
            cx.lap(self.last_position().timer);
        }
        Ok(())
    }
}
