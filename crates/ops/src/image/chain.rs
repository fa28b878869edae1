//! The fused kernel of neighbouring image ops: decode, then geometry, then one last pass.
//!
//! All draws come first, from the size in the file's header. So a crop is known before any
//! pixel is decoded, and crops and flips move no pixels until something must read them.

use std::any::Any;
use std::ops::Range;

use feedline_core::seed::Rng;
use feedline_core::{Context, DType, Effort, Fault, Kernel, Place, Sink, View};
use smallvec::SmallVec;

use super::decode::{ColorMode, DecodeImage, Opened};
use super::frame::{Frame, Viewport};
use super::geometry::{Effect, Geometry, Move, Moves, PIXEL_LIMIT, Size};
use super::normalize::{Affine, Layout};
use super::{pad, resample, write};

/// One op's part in a chain.
struct Link<T> {
    name: &'static str,
    place: Place,
    action: T,
}

type GeometryLink = Link<Box<dyn Geometry>>;

/// Every move of one sample, each with the op that drew it.
type Drawn<'a> = SmallVec<[(Move, &'a GeometryLink); 4]>;

#[derive(Default)]
pub struct Chain {
    decode: Option<Link<DecodeImage>>,
    geometry: Vec<GeometryLink>,
    normalize: Option<Link<Affine>>,
}

impl Chain {
    pub fn decoding(name: &'static str, place: Place, action: DecodeImage) -> Self {
        Self { decode: Some(Link { name, place, action }), ..Self::default() }
    }

    pub fn geometric(name: &'static str, place: Place, action: Box<dyn Geometry>) -> Self {
        Self { geometry: vec![Link { name, place, action }], ..Self::default() }
    }

    pub fn normalizing(name: &'static str, place: Place, action: Affine) -> Self {
        Self { normalize: Some(Link { name, place, action }), ..Self::default() }
    }

    fn draw_all(&self, mut size: Size, cx: &Context) -> Result<Drawn<'_>, Fault> {
        let mut drawn = Drawn::new();
        for link in &self.geometry {
            let moves = draw(&*link.action, size, &mut cx.rng(link.place))
                .map_err(|reason| Fault::bad_data(reason).in_op(link.name))?;
            for step in moves {
                size = step.size_after(size);
                drawn.push((step, link));
            }
        }
        Ok(drawn)
    }

    fn run_decoding(
        &self,
        decode: &Link<DecodeImage>,
        bytes: &[u8],
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let blame = |fault: Fault| fault.in_op(decode.name);
        let opened = Opened::new(bytes, &decode.action).map_err(blame)?;
        let drawn = self.draw_all(opened.size(), cx)?;
        let mut view = Viewport::whole(opened.size());
        let pushed_down = drawn.iter().take_while(|(step, _)| note(&mut view, step)).count();
        let frame = opened.decode(view, cx).map_err(blame)?;
        cx.lap(decode.place.timer);
        let (frame, _) = apply(frame, &drawn[pushed_down..], cx)?;
        self.finish(frame, decode.action.color_mode() == ColorMode::Rgb, cx, output)?;
        cx.lap(self.last_place().timer);
        Ok(())
    }

    /// The last pass: flips, normalisation and layout at once, straight into `output`.
    #[inline]
    fn finish(
        &self,
        frame: Frame<'_>,
        has_channel_axis: bool,
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let (Size { height, width }, channels) = (frame.size(), frame.format.channels);
        match &self.normalize {
            Some(Link { action: affine, .. }) => {
                let shape = match affine.layout {
                    Layout::Chw => [channels, height, width],
                    Layout::Hwc => [height, width, channels],
                };
                write::normalized(&frame, affine, output.claim(affine.dtype.into(), &shape)?);
            }
            None => {
                let shape = &[height, width, channels][..2 + usize::from(has_channel_axis)];
                write::pixels(&frame, channels, output.claim(DType::U8, shape)?);
            }
        }
        frame.release(&mut cx.spares);
        Ok(())
    }

    fn last_place(&self) -> Place {
        let normalize = self.normalize.as_ref().map(|link| link.place);
        let geometry = self.geometry.last().map(|link| link.place);
        normalize.or(geometry).or(self.decode.as_ref().map(|link| link.place)).unwrap_or_default()
    }
}

/// One op's moves, unless the image is empty or would grow beyond reason.
pub fn draw(op: &dyn Geometry, size: Size, rng: &mut Rng) -> Result<Moves, String> {
    if size.pixels() == 0 {
        return Err(format!("the image is {size}"));
    }
    let moves = op.draw(size, rng)?;
    let limit = PIXEL_LIMIT.max(size.pixels());
    match moves.iter().map(|step| step.size_after(size)).find(|after| after.pixels() > limit) {
        Some(after) => {
            Err(format!("the result would be {after}, above the limit of {limit} pixels"))
        }
        None => Ok(moves),
    }
}

/// Notes `step` in `view` if it needs no pixels, and says whether it did.
#[inline]
fn note(view: &mut Viewport, step: &Move) -> bool {
    match step {
        Move::Crop(part) => view.crop(*part),
        Move::Mirror => view.mirrored ^= true,
        Move::UpsideDown => view.upside_down ^= true,
        Move::Resize(size) => return *size == view.rect.size,
        Move::Pad(_) => return false,
    }
    true
}

/// Carries out the moves, and says whether any was costly enough to be timed on its own.
fn apply<'a>(
    mut frame: Frame<'a>,
    drawn: &[(Move, &GeometryLink)],
    cx: &mut Context,
) -> Result<(Frame<'a>, bool), Fault> {
    let mut timed = false;
    for (step, link) in drawn {
        if note(&mut frame.view, step) {
            continue;
        }
        cx.enter(link.place.timer);
        frame = match step {
            Move::Pad(window) => pad::apply(frame, window, &mut cx.spares),
            _ => {
                let size = step.size_after(frame.size());
                resample::resize(frame, size, &mut cx.spares)
            }
        }
        .map_err(|fault| fault.in_op(link.name))?;
        cx.lap(link.place.timer);
        timed = true;
    }
    Ok((frame, timed))
}

impl Kernel for Chain {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        match (input, &self.decode) {
            (View::Bytes(bytes), Some(decode)) => self.run_decoding(decode, bytes, cx, output),
            (View::Array(array), None) => {
                let (mut frame, mut timed) = (Frame::borrow(array), false);
                if !self.geometry.is_empty() {
                    let drawn = self.draw_all(frame.size(), cx)?;
                    (frame, timed) = apply(frame, &drawn, cx)?;
                }
                self.finish(frame, array.shape.len() == 3, cx, output)?;
                // Reading the clock would cost as much as a tiny image does.
                if timed {
                    cx.lap(self.last_place().timer);
                }
                Ok(())
            }
            _ => Err(Fault::fatal("the field does not hold what its schema says")),
        }
    }

    fn absorb(&mut self, mut next: Box<dyn Kernel>) -> Option<Box<dyn Kernel>> {
        match (&mut *next as &mut dyn Any).downcast_mut::<Chain>() {
            Some(chain) if self.normalize.is_none() && chain.decode.is_none() => {
                self.geometry.append(&mut chain.geometry);
                self.normalize = chain.normalize.take();
                None
            }
            _ => Some(next),
        }
    }

    fn rows_needed(&self, shape: &[usize], cx: &Context) -> Option<Range<usize>> {
        let size = Size { height: *shape.first()?, width: *shape.get(1)? };
        let mut view = Viewport::whole(size);
        let _ = self.draw_all(size, cx).ok()?.iter().all(|(step, _)| note(&mut view, step));
        Some(view.rows())
    }

    /// Decoding ends at the crop's last row, and resizing reads the crop. The true size is in the
    /// file, but a crop drawn for a typical one covers about the same share.
    fn estimate(&self, cx: &Context, effort: &mut Effort) {
        const TYPICAL: Size = Size { height: 750, width: 1000 };
        if self.decode.is_none() {
            return;
        }
        let mut view = Viewport::whole(TYPICAL);
        let drawn = self.draw_all(TYPICAL, cx).unwrap_or_default();
        let _ = drawn.iter().all(|(step, _)| note(&mut view, step));
        effort.add_share(view.rows().end as f32 / TYPICAL.height as f32);
        effort.add_share(view.rect.size.pixels() as f32 / TYPICAL.pixels() as f32);
    }

    fn explain(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let first = self.geometry.iter().find(|link| link.action.effect() != Effect::Flip);
        if let (Some(_), Some(crop)) = (&self.decode, first)
            && crop.action.effect() == Effect::Crop
        {
            notes.push(format!("{}'s crop is pushed into the JPEG decoder", crop.name));
        }
        let flips =
            self.geometry.iter().rev().take_while(|link| link.action.effect() == Effect::Flip);
        let mut last_pass: Vec<&str> = flips.map(|link| link.name).collect();
        last_pass.reverse();
        last_pass.extend(self.normalize.as_ref().map(|link| link.name));
        if !last_pass.is_empty() {
            notes.push(format!("{}: one {} pass", last_pass.join(" + "), write::instruction_set()));
        }
        notes
    }
}
