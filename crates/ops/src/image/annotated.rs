//! The kernel of images that share their draws, with the boxes, points and masks that follow them.

use std::any::Any;

use feedline_core::{
    Binding, Context, Effort, Fault, Field, Fields, JointKernel, Kernel, Kind, Name, Result,
    Schema, Value, View,
};

use super::align::{Alignment, peek};
use super::boxes::{self, Corners};
use super::chain::{Chain, Drawn};
use super::companions::{Companions, Selection};
use super::decode::ColorMode;
use super::erase::Erasing;
use super::field::sides;
use super::geometry::Size;
use super::mask_ops::{self, MaskDecoder};
use super::masks::{Masks, Trail};
use super::moves::Move;
pub use super::role::is_annotation;
use super::role::{Role, is_label_map};
use super::{points, unmoved};
use crate::choice::Gate;
use crate::fields::{FieldSink, take_loaded};

/// One image's part in an op.
pub struct Picture {
    field: usize,
    pub name: Name,
    output: Field,
    chain: Chain,
    /// Whether its values are measurements, which only move.
    is_measure: bool,
}

impl Picture {
    pub fn new(field: usize, output: Field, chain: Chain, is_measure: bool) -> Self {
        Self { field, name: output.name.clone(), output, chain, is_measure }
    }
}

struct Annotated {
    /// The masks that are decoded first.
    decoders: Vec<MaskDecoder>,
    alignment: Option<Alignment>,
    /// The companions follow the first.
    pictures: Vec<Picture>,
    companions: Companions,
    checks: Checks,
}

/// What the first op that moves pixels asks of its input.
#[derive(Clone, Copy)]
struct Checks {
    /// Whether no op has vouched for the layout of the boxes yet.
    has_new_boxes: bool,
    /// Whether a resize to a fixed size may bring a mask of another size to the image's.
    lists_masks: bool,
}

/// Binds `chain` to the image at `field`, and to its annotations if it has any.
///
/// They belong to the image that ops find by themselves, and not to another that is `wanted`.
pub fn bind(
    chain: Chain,
    schema: &mut Schema,
    field: usize,
    mut output: Field,
    wanted: Option<&str>,
) -> Result<Binding> {
    if let Some(decode) = chain.decode.as_ref().filter(|_| output.kind == Kind::Image) {
        if decode.action.color_mode() == ColorMode::Index {
            output.kind = Kind::Mask;
        }
        if wanted.is_some() && is_label_map(&output) && &*output.name != "image" {
            return Ok(mask_ops::bind_decoder(chain, schema, field, output));
        }
    }
    let picture = Picture::new(field, output, chain, false);
    bind_all(vec![picture], Vec::new(), schema, Selection::single(field, wanted))
}

/// Binds several images' chains, which are those of one op, and the `decoders` of their masks.
pub fn bind_all(
    mut pictures: Vec<Picture>,
    decoders: Vec<MaskDecoder>,
    schema: &mut Schema,
    selection: Selection<'_>,
) -> Result<Binding> {
    let images: Vec<usize> = pictures.iter().map(|picture| picture.field).collect();
    let companions = Companions::find(schema, &images, selection);
    let checks = Checks {
        has_new_boxes: companions
            .boxes
            .iter()
            .any(|(at, _)| schema.fields[*at].kind != Kind::Boxes),
        lists_masks: matches!(selection, Selection::List { masks: [_, ..], .. }),
    };
    let mut alignment = None;
    if let Some(Picture { field, output, chain, .. }) = pictures.first() {
        if chain.moves_pixels() {
            companions.describe_moved(schema, selection, chain, sides(output))?;
        }
        let is_main = selection.has_main_image(schema) && Role::of(&output.name).is_none();
        if let Some(decode) = chain.decode.as_ref().filter(|_| is_main) {
            alignment = Alignment::bind(&decode.action, schema, *field, &companions);
        }
    }
    if companions.is_empty() && alignment.is_none() && decoders.is_empty() && pictures.len() == 1 {
        let is_plain = |picture: &mut Picture| !picture.is_measure || !picture.chain.moves_pixels();
        if let Some(Picture { field, output, chain, .. }) = pictures.pop_if(is_plain) {
            return Ok(Binding::Field { field, output, kernel: Box::new(chain) });
        }
    }
    for Picture { field, output, .. } in &pictures {
        schema.fields[*field] = output.clone();
        schema.fields[*field].nullable = false;
    }
    Ok(Binding::Joint(Box::new(Annotated { decoders, alignment, pictures, companions, checks })))
}

impl Picture {
    /// Writes the result for `image`, and gives what was done to it. `boxes` are moved along.
    fn render(
        &self,
        image: Value,
        boxes: &mut [Corners],
        first_size: Option<Size>,
        fields: &mut dyn Fields,
        cx: &mut Context,
    ) -> Result<Trail, Fault> {
        let Self { field, name, chain, .. } = self;
        let input = View::of(&image)
            .ok_or_else(|| Fault::bad_data(format!("the field {name:?} has no value")))?;
        let mut trail = None;
        let mut draw = |size: Size, cx: &Context, drawn: &mut _| {
            chain.check_same_size(name, size, first_size.unwrap_or(size))?;
            chain.draw_all(size, boxes, cx, drawn)?;
            let drawn: &mut Drawn<'_> = drawn;
            if self.is_measure {
                drawn.retain(|(step, _)| !matches!(step, Move::Tone(_)));
            }
            trail = Some(Trail::of(size, drawn));
            Ok(())
        };
        chain.render(input, &mut draw, cx, &mut FieldSink(fields, *field))?;
        if let Value::Bytes(buffer) = image {
            cx.spares.give(buffer);
        }
        Ok(trail.expect("a chain draws before it writes"))
    }
}

impl Annotated {
    fn moves_pixels(&self) -> bool {
        self.pictures.first().is_some_and(|picture| picture.chain.moves_pixels())
    }

    /// Whether it works on the same fields as `other`.
    fn is_like(&self, other: &Self) -> bool {
        let field = |picture: &Picture| (picture.field, picture.is_measure);
        self.companions == other.companions
            && self.pictures.iter().map(field).eq(other.pictures.iter().map(field))
    }

    /// Refuses a sample with annotations that cannot move, or that would be moved wrongly.
    fn inspect(&self, fields: &mut dyn Fields) -> Result<(), Fault> {
        for (field, name) in &self.companions.inspected {
            let objection = peek(fields, *field, |value| unmoved::objection(name, value))?;
            objection.map_or(Ok(()), |reason| Err(Fault::fatal(reason)))?;
        }
        for (field, name) in &self.companions.points {
            peek(fields, *field, |value| points::check_scale(name, value))??;
        }
        Ok(())
    }

    /// The boxes of each field that has a value.
    fn take_boxes(&self, fields: &mut dyn Fields) -> Result<Vec<(usize, Vec<Corners>)>, Fault> {
        let mut found = Vec::new();
        for (field, name) in &self.companions.boxes {
            match take_loaded(fields, *field)? {
                Value::Null => fields.put(*field, Value::Null),
                value => {
                    let corners = boxes::read(&value).map_err(|fault| fault.about(name))?;
                    if self.checks.has_new_boxes {
                        boxes::check_layout(name, &corners)?;
                    }
                    found.push((*field, corners));
                }
            }
        }
        Ok(found)
    }

    fn follow_masks(
        &self,
        trail: &Trail,
        fields: &mut dyn Fields,
        cx: &Context,
    ) -> Result<(), Fault> {
        let chain = &self.pictures[0].chain;
        for (field, name) in &self.companions.masks {
            let array = match take_loaded(fields, *field)? {
                Value::Array(array) => array,
                Value::Null => {
                    fields.put(*field, Value::Null);
                    continue;
                }
                _ => return Err(Fault::bad_data(format!("{name} is no array"))),
            };
            let size = Masks::size_of(array.shape(), trail.size);
            let own = match size.filter(|&size| self.checks.lists_masks && size != trail.size) {
                Some(size) => {
                    chain.check_same_size(name, size, trail.size)?;
                    Some(Trail::draw(chain, size, cx)?)
                }
                None => None,
            };
            Masks::named(name, &array)
                .follow(own.as_ref().unwrap_or(trail), &mut FieldSink(fields, *field))
                .map_err(|fault| fault.about(name))?;
        }
        Ok(())
    }
}

impl JointKernel for Annotated {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        for decoder in &self.decoders {
            decoder.run(fields, cx).map_err(|fault| {
                fault.about(
                    "a listed mask is decoded as INDEX (give it its own op for another mode)",
                )
            })?;
        }
        let Some((first, others)) = self.pictures.split_first() else { return Ok(()) };
        let image = take_loaded(fields, first.field)?;
        if let (Some(alignment), Value::Bytes(file)) = (&self.alignment, &image) {
            alignment.run(file, &self.companions, fields)?;
        }
        let follows = self.moves_pixels();
        let mut sets = Vec::new();
        if follows {
            self.inspect(fields)?;
            sets = self.take_boxes(fields)?;
        }
        let before: Vec<Corners> = sets.iter().flat_map(|(_, corners)| corners).copied().collect();
        let mut after = before.clone();
        let trail = first.render(image, &mut after, None, fields, cx)?;
        for other in others {
            let image = take_loaded(fields, other.field)?;
            if let (Value::Bytes(file), Some(Role::Target)) = (&image, Role::of(&other.name)) {
                mask_ops::check_target(&other.name, &other.chain, file)?;
            }
            let rendered = other.render(image, &mut before.clone(), Some(trail.size), fields, cx);
            rendered.map_err(|fault| fault.about(&format!("the field {:?}", other.name)))?;
        }
        if !follows {
            return Ok(());
        }
        let mut rest = &after[..];
        for (field, corners) in &sets {
            let own = rest.split_off(..corners.len()).expect("they were all joined");
            fields.put(*field, Value::array(own.as_flattened(), &[own.len(), 4])?);
        }
        if let (Some(field), Some((_, corners))) = (self.companions.area, sets.first()) {
            let areas = points::follow_areas(take_loaded(fields, field)?, corners, &trail)?;
            fields.put(field, areas);
        }
        for (field, name) in &self.companions.points {
            let moved = points::follow(name, take_loaded(fields, *field)?, &trail)?;
            fields.put(*field, moved);
        }
        self.follow_masks(&trail, fields, cx)
    }

    fn absorb(&mut self, mut next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        let any = &mut *next as &mut dyn Any;
        if let Some(Erasing(erasers)) = any.downcast_mut() {
            let owner = |field: &usize| self.pictures.iter().position(|own| own.field == *field);
            let owners: Option<Vec<usize>> =
                erasers.iter().map(|(field, _)| owner(field)).collect();
            let Some(owners) = owners else { return Some(next) };
            for (owner, (_, eraser)) in owners.into_iter().zip(erasers.drain(..)) {
                self.pictures[owner].chain.erasers.push(eraser);
            }
            return None;
        }
        let Some(other) = any.downcast_mut::<Self>() else { return Some(next) };
        let is_open = |picture: &Picture| {
            picture.chain.normalize.is_none() && picture.chain.erasers.is_empty()
        };
        let decodes = !other.decoders.is_empty()
            || other.pictures.iter().any(|picture| picture.chain.decode.is_some());
        // RandomIoUCrop looks at boxes, which fit fields of several sizes only after the resize.
        let mixes_scales = (self.pictures.len() > 1 || self.checks.lists_masks)
            && self.pictures.iter().any(|own| own.chain.starts_with_fixed_resize())
            && other.pictures.iter().any(|own| own.chain.looks_at_boxes());
        if decodes || mixes_scales || !self.is_like(other) || !self.pictures.iter().all(is_open) {
            return Some(next);
        }
        if !self.moves_pixels() {
            self.checks = other.checks;
        }
        for (own, theirs) in self.pictures.iter_mut().zip(&mut other.pictures) {
            own.chain.append(&mut theirs.chain);
        }
        None
    }

    fn explain(&self) -> Vec<String> {
        let mut notes = self.pictures.first().map_or_else(Vec::new, |first| first.chain.explain());
        let quoted = |names: Vec<&Name>| {
            names.into_iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ")
        };
        if self.pictures.len() > 1 {
            let names = self.pictures.iter().map(|picture| &picture.name).collect();
            notes.push(format!("one draw for {}", quoted(names)));
        }
        let Companions { boxes, masks, points, .. } = &self.companions;
        let names: Vec<&Name> =
            boxes.iter().chain(masks).chain(points).map(|(_, name)| name).collect();
        if self.moves_pixels() && !names.is_empty() {
            notes.push(format!("moving with it: {}", quoted(names)));
        }
        notes
    }

    fn estimate(&self, cx: &Context, effort: &mut Effort) {
        self.pictures.iter().take(1).for_each(|first| first.chain.estimate(cx, effort));
    }
}

fn annotated(binding: &mut Binding) -> Option<&mut Annotated> {
    let Binding::Joint(kernel) = binding else { return None };
    (&mut **kernel as &mut dyn Any).downcast_mut()
}

/// The chains within `binding`.
fn chains_of(binding: &mut Binding) -> Option<Vec<&mut Chain>> {
    match binding {
        Binding::Field { kernel, .. } => {
            Some(vec![(&mut **kernel as &mut dyn Any).downcast_mut()?])
        }
        _ => {
            let pictures = &mut annotated(binding).filter(|own| own.decoders.is_empty())?.pictures;
            Some(pictures.iter_mut().map(|picture| &mut picture.chain).collect())
        }
    }
}

fn have_same_fields(a: &mut Binding, b: &mut Binding) -> bool {
    match (&*a, &*b) {
        (Binding::Field { field: a, .. }, Binding::Field { field: b, .. }) => a == b,
        _ => annotated(a).zip(annotated(b)).is_some_and(|(a, b)| a.is_like(b)),
    }
}

/// One binding for all `branches`, if they are only moves on the same fields. It is taken out of them.
pub fn fuse_branches(branches: &mut [Vec<Binding>], gate: &Gate) -> Option<Binding> {
    let only_moves = |binding: &mut Binding| {
        chains_of(binding).is_some_and(|chains| chains.iter().all(|chain| chain.has_only_moves()))
    };
    let mut all = branches.iter_mut().flatten();
    let first = all.next()?;
    if !only_moves(first) || !all.all(|other| only_moves(other) && have_same_fields(first, other)) {
        return None;
    }
    let mut whole: Option<Binding> = None;
    for (number, branch) in branches.iter_mut().enumerate() {
        for mut binding in branch.drain(..) {
            let mut chains = chains_of(&mut binding)?;
            chains.iter_mut().for_each(|chain| chain.guard(gate, number));
            match &mut whole {
                Some(whole) => {
                    for (own, next) in chains_of(whole)?.into_iter().zip(chains) {
                        own.append(next);
                    }
                }
                None => whole = Some(binding),
            }
        }
    }
    whole
}
