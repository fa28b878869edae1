//! The fused kernel of neighbouring image ops: decode, then moves, then one last pass.
//!
//! All draws come first, from the size in the file's header. So a crop is known before any
//! pixel is decoded, and crops and flips move no pixels until something must read them.

use std::any::Any;
use std::ops::Range;

use feedline_core::{Context, Effort, Fault, Kernel, Place, Sink, View};
use smallvec::SmallVec;

use super::boxes::{self, Corners};
use super::decode::DecodeImage;
use super::erase::Eraser;
use super::frame::Viewport;
use super::geometry::Size;
use super::moves::{Effect, ImageOp, Move, draw};
use super::normalize::Affine;
use super::render::note;
use super::write;
use crate::choice::Gate;

/// One op's part in a chain.
pub struct Link<T> {
    pub name: &'static str,
    pub place: Place,
    pub action: T,
}

/// An op, and the branch that each gate must choose for it to apply.
pub struct Guarded {
    op: Box<dyn ImageOp>,
    gates: Vec<(Gate, usize)>,
}

/// Every move of one sample, each with the op that drew it.
pub type Drawn<'a> = SmallVec<[(Move, &'a Link<Guarded>); 4]>;

#[derive(Default)]
pub struct Chain {
    pub(super) decode: Option<Link<DecodeImage>>,
    pub(super) links: Vec<Link<Guarded>>,
    pub(super) normalize: Option<Link<Affine>>,
    /// They work on what the last pass has written.
    pub(super) erasers: Vec<Eraser>,
}

impl Chain {
    pub fn decoding(name: &'static str, place: Place, action: DecodeImage) -> Self {
        Self { decode: Some(Link { name, place, action }), ..Self::default() }
    }

    pub fn of(name: &'static str, place: Place, op: Box<dyn ImageOp>) -> Self {
        let action = Guarded { op, gates: Vec::new() };
        Self { links: vec![Link { name, place, action }], ..Self::default() }
    }

    pub fn normalizing(name: &'static str, place: Place, action: Affine) -> Self {
        Self { normalize: Some(Link { name, place, action }), ..Self::default() }
    }

    pub fn has_only_moves(&self) -> bool {
        self.decode.is_none() && self.normalize.is_none() && self.erasers.is_empty()
    }

    /// Whether boxes and masks may have to follow.
    pub fn moves_pixels(&self) -> bool {
        self.links.iter().any(|link| link.action.op.effect() != Effect::Tone)
    }

    pub fn has_flip(&self) -> bool {
        self.links.iter().any(|link| link.action.op.effect() == Effect::Flip)
    }

    pub fn looks_at_boxes(&self) -> bool {
        self.links.iter().any(|link| link.action.op.looks_at_boxes())
    }

    /// Whether the first op that moves pixels gives every image one size, and keeps all of it.
    pub fn starts_with_fixed_resize(&self) -> bool {
        let mut moving = self.links.iter().filter(|link| link.action.op.effect() != Effect::Tone);
        moving.next().is_some_and(|Link { action: Guarded { op, gates }, .. }| {
            gates.is_empty() && op.effect() == Effect::Resample && op.fixed_size().is_some()
        })
    }

    /// Refuses to move the field `name` of `size` with the draw for one of the size `first`.
    #[inline]
    pub fn check_same_size(&self, name: &str, size: Size, first: Size) -> Result<(), Fault> {
        let is_sideways = (size.height, size.width) == (first.width, first.height);
        if size == first || !self.moves_pixels() || self.starts_with_fixed_resize() && !is_sideways
        {
            return Ok(());
        }
        // A flip is the same at any scale, as super-resolution needs it.
        let is_scaled = size.height * first.width == size.width * first.height;
        let mut effects = self.links.iter().map(|link| link.action.op.effect());
        if is_scaled && effects.all(|effect| matches!(effect, Effect::Flip | Effect::Tone)) {
            return Ok(());
        }
        let advice = match is_sideways {
            true => "one of them is sideways",
            false => {
                "put a Resize to (height, width) first, with the same field=[...], or crop them in \
                 a callable to keep their scales"
            }
        };
        Err(Fault::bad_data(format!(
            "{name:?} is {size}, but moves with an image that is {first}; {advice}"
        )))
    }

    /// Makes its ops apply only when `gate` chooses `branch`.
    pub fn guard(&mut self, gate: &Gate, branch: usize) {
        self.links.iter_mut().for_each(|link| link.action.gates.push((gate.clone(), branch)));
    }

    /// Takes over the work of `next`, and says whether it could.
    pub fn append(&mut self, next: &mut Chain) -> bool {
        let fits = self.normalize.is_none() && self.erasers.is_empty() && next.decode.is_none();
        if fits {
            self.links.append(&mut next.links);
            self.normalize = next.normalize.take();
            self.erasers.append(&mut next.erasers);
        }
        fits
    }

    /// Adds the moves for an image of `size` to `drawn`, and applies them to `boxes` at once.
    #[inline]
    pub fn draw_all<'c>(
        &'c self,
        mut size: Size,
        boxes: &mut [Corners],
        cx: &Context,
        drawn: &mut Drawn<'c>,
    ) -> Result<(), Fault> {
        for link in &self.links {
            let Guarded { op, gates } = &link.action;
            if gates.iter().any(|(gate, branch)| gate.choice(cx) != *branch) {
                continue;
            }
            let moves = draw(&**op, size, boxes, &mut cx.rng(link.place))
                .map_err(|reason| Fault::bad_data(reason).in_op(link.name))?;
            for step in moves {
                boxes::follow(boxes, &step, size);
                size = step.size_after(size);
                drawn.push((step, link));
            }
        }
        Ok(())
    }

    pub(super) fn last_place(&self) -> Place {
        let normalize = self.normalize.as_ref().map(|link| link.place);
        let moving = self.links.last().map(|link| link.place);
        normalize.or(moving).or(self.decode.as_ref().map(|link| link.place)).unwrap_or_default()
    }

    /// What the leading crops show of an image of `size`.
    fn view_of(&self, size: Size, cx: &Context) -> Viewport {
        let (mut view, mut drawn) = (Viewport::whole(size), Drawn::new());
        if self.draw_all(size, &mut [], cx, &mut drawn).is_ok() {
            let _ = drawn.iter().all(|(step, _)| note(&mut view, step));
        }
        view
    }
}

impl Kernel for Chain {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        self.render(
            input,
            &mut |size, cx, drawn| self.draw_all(size, &mut [], cx, drawn),
            cx,
            output,
        )
    }

    fn absorb(&mut self, mut next: Box<dyn Kernel>) -> Option<Box<dyn Kernel>> {
        let any = &mut *next as &mut dyn Any;
        if let Some(eraser) = any.downcast_ref::<Eraser>() {
            self.erasers.push(eraser.clone());
            return None;
        }
        let is_absorbed = any.downcast_mut().is_some_and(|chain| self.append(chain));
        (!is_absorbed).then_some(next)
    }

    fn rows_needed(&self, shape: &[usize], cx: &Context) -> Option<Range<usize>> {
        match *shape {
            [height, width] | [height, width, _] => {
                Some(self.view_of(Size { height, width }, cx).rows())
            }
            _ => None,
        }
    }

    /// Decoding and resizing take longer for a larger crop. The true size is in the file, but a crop
    /// drawn for a typical one covers about the same share.
    fn estimate(&self, cx: &Context, effort: &mut Effort) {
        const TYPICAL: Size = Size { height: 750, width: 1000 };
        if self.decode.is_some() {
            let view = self.view_of(TYPICAL, cx);
            effort.add_share(view.rect.size.pixels() as f32 / TYPICAL.pixels() as f32);
        }
    }

    fn explain(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let is_flip = |link: &&Link<Guarded>| link.action.op.effect() == Effect::Flip;
        if let (Some(_), Some(crop)) = (&self.decode, self.links.iter().find(|link| !is_flip(link)))
            && crop.action.op.effect() == Effect::Crop
        {
            notes.push(format!("{}'s crop is pushed into the JPEG decoder", crop.name));
        }
        let mut last_pass: Vec<&str> =
            self.links.iter().rev().take_while(is_flip).map(|link| link.name).collect();
        last_pass.reverse();
        last_pass.extend(self.normalize.as_ref().map(|link| link.name));
        if !last_pass.is_empty() {
            notes.push(format!("{}: one {} pass", last_pass.join(" + "), write::instruction_set()));
        }
        notes
    }
}
