//! The fused kernel of consecutive image ops: decoding, then edits, then one final pass.
//!
//! All random parameters are chosen first, from the size in the file's header. So a crop is known
//! before any pixel is decoded, and crops and flips copy nothing until the pixels are needed.

pub mod edits;
mod render;

use std::any::Any;
use std::ops::Range;

use feedline_core::{Context, CostFeatures, Fault, Kernel, OpPosition, Sink, View};
use feedline_image_decode::DecodeConfig;
use feedline_op_kit::BranchSelector;
use feedline_pixels::{Edit, Normalization, Size, Viewport, write};
use smallvec::SmallVec;

use self::edits::defer_leading;
use crate::boxes::{self, Corners};
use crate::erase::Eraser;
use crate::image_op::{Effect, ImageOp, Properties, checked_edits};

/// One op's part in a chain.
pub struct Link<T> {
    pub name: &'static str,
    pub position: OpPosition,
    pub action: T,
}

/// An op, and the branch that each selector must choose for it to apply.
pub struct ConditionalOp {
    op: Box<dyn ImageOp>,
    properties: Properties,
    conditions: Vec<(BranchSelector, usize)>,
}

/// All edits for one sample, each with the op that produced it.
pub type PlannedEdits<'a> = SmallVec<[(Edit, &'a Link<ConditionalOp>); 4]>;

#[derive(Default)]
pub struct Chain {
    pub decode: Option<Link<DecodeConfig>>,
    pub links: Vec<Link<ConditionalOp>>,
    pub normalize: Option<Link<Normalization>>,
    /// Applied to the output of the final pass.
    pub erasers: Vec<Eraser>,
}

impl Chain {
    pub fn decoding(name: &'static str, position: OpPosition, action: DecodeConfig) -> Self {
        Self { decode: Some(Link { name, position, action }), ..Self::default() }
    }

    pub fn of(name: &'static str, position: OpPosition, op: Box<dyn ImageOp>) -> Self {
        let action = ConditionalOp { properties: op.properties(), op, conditions: Vec::new() };
        Self { links: vec![Link { name, position, action }], ..Self::default() }
    }

    pub fn normalizing(name: &'static str, position: OpPosition, action: Normalization) -> Self {
        Self { normalize: Some(Link { name, position, action }), ..Self::default() }
    }

    pub fn has_only_edits(&self) -> bool {
        self.decode.is_none() && self.normalize.is_none() && self.erasers.is_empty()
    }

    /// Whether any op is geometric, so that boxes and masks may have to follow.
    pub fn is_geometric(&self) -> bool {
        self.links.iter().any(|link| link.action.properties.effect != Effect::Color)
    }

    pub fn has_flip(&self) -> bool {
        self.links.iter().any(|link| link.action.properties.effect == Effect::Flip)
    }

    pub fn reads_boxes(&self) -> bool {
        self.links.iter().any(|link| link.action.properties.reads_boxes)
    }

    /// Whether the first geometric op resizes the whole image to a fixed size.
    pub fn starts_with_fixed_resize(&self) -> bool {
        let mut ops = self.links.iter().map(|link| &link.action);
        ops.find(|op| op.properties.effect != Effect::Color).is_some_and(|op| {
            let Properties { effect, fixed_size, .. } = op.properties;
            op.conditions.is_empty() && effect == Effect::Resample && fixed_size.is_some()
        })
    }

    /// Checks that the field `name`, of `size`, can share edits with an image of the size `first`.
    #[inline]
    pub fn check_same_size(&self, name: &str, size: Size, first: Size) -> Result<(), Fault> {
        let is_sideways = (size.height, size.width) == (first.width, first.height);
        if size == first || !self.is_geometric() || self.starts_with_fixed_resize() && !is_sideways
        {
            return Ok(());
        }
        // Flips work at any scale, which super-resolution pairs rely on.
        let is_scaled = size.height * first.width == size.width * first.height;
        let mut effects = self.links.iter().map(|link| link.action.properties.effect);
        if is_scaled && effects.all(|effect| matches!(effect, Effect::Flip | Effect::Color)) {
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

    /// Makes the ops apply only when `selector` chooses `branch`.
    pub fn make_conditional(&mut self, selector: &BranchSelector, branch: usize) {
        for link in self.links.iter_mut() {
            link.action.conditions.push((selector.clone(), branch));
        }
    }

    /// Fuses `next` into this chain if possible, and returns whether it did.
    pub fn append(&mut self, next: &mut Chain) -> bool {
        let fits = self.normalize.is_none() && self.erasers.is_empty() && next.decode.is_none();
        if fits {
            self.links.append(&mut next.links);
            self.normalize = next.normalize.take();
            self.erasers.append(&mut next.erasers);
        }
        fits
    }

    /// Appends the edits for an image of `size` to `planned`, applying each to `boxes` as it goes.
    #[inline]
    pub fn plan_edits<'c>(
        &'c self,
        mut size: Size,
        boxes: &mut [Corners],
        cx: &Context,
        planned: &mut PlannedEdits<'c>,
    ) -> Result<(), Fault> {
        for link in &self.links {
            let ConditionalOp { op, conditions, .. } = &link.action;
            if conditions.iter().any(|(selector, branch)| selector.choice(cx) != *branch) {
                continue;
            }
            let edits = checked_edits(&**op, size, boxes, &mut cx.rng(link.position))
                .map_err(|reason| Fault::bad_data(reason).in_op(link.name))?;
            for edit in edits {
                boxes::follow(boxes, &edit, size);
                size = edit.size_after(size);
                planned.push((edit, link));
            }
        }
        Ok(())
    }

    pub fn last_position(&self) -> OpPosition {
        let normalize = self.normalize.as_ref().map(|link| link.position);
        let moving = self.links.last().map(|link| link.position);
        normalize.or(moving).or(self.decode.as_ref().map(|link| link.position)).unwrap_or_default()
    }

    /// The part of an image of `size` that the leading crops keep.
    fn view_of(&self, size: Size, cx: &Context) -> Viewport {
        let mut view = Viewport::whole(size);
        let mut planned = PlannedEdits::new();
        if self.plan_edits(size, &mut [], cx, &mut planned).is_ok() {
            defer_leading(&mut view, &planned);
        }
        view
    }
}

impl Kernel for Chain {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let mut choose_edits =
            |size, cx: &Context, planned: &mut _| self.plan_edits(size, &mut [], cx, planned);
        self.render(input, &mut choose_edits, cx, output)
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

    /// A larger crop takes longer to decode and resize. The true size is in the file, but a crop of
    /// a typical image covers about the same fraction.
    fn estimate(&self, cx: &Context, features: &mut CostFeatures) {
        const TYPICAL: Size = Size { height: 750, width: 1000 };
        if self.decode.is_some() {
            let view = self.view_of(TYPICAL, cx);
            features.add_share(view.rect.size.pixels() as f32 / TYPICAL.pixels() as f32);
        }
    }

    fn explain(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let is_flip = |link: &&Link<ConditionalOp>| link.action.properties.effect == Effect::Flip;
        if let (Some(_), Some(crop)) = (&self.decode, self.links.iter().find(|link| !is_flip(link)))
            && crop.action.properties.effect == Effect::Crop
        {
            notes.push(format!("{}'s crop is pushed into the JPEG decoder", crop.name));
        }
        for [first, next] in self.links.array_windows() {
            if first.name == "Resize" && next.action.properties.effect == Effect::Crop {
                notes.push(format!("{}'s crop is pushed through {}", next.name, first.name));
            }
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
