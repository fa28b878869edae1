//! The kernel for images that share random parameters, and for their boxes, points and masks.

use std::any::Any;

use feedline_core::CostFeatures;
use feedline_image_decode::ColorMode;
use feedline_op_kit::BranchSelector;
use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, Size};

use crate::align::Alignment;
use crate::annotations::{Annotations, Selection};
use crate::boxes::{self, Corners};
use crate::chain::{Chain, PlannedEdits};
use crate::erase::Erasing;
use crate::field::sides;
use crate::mask_ops::{self, MaskDecoder};
use crate::masks::{EditHistory, Masks};
use crate::role::{Role, is_label_map};
use crate::{inspect, points};

/// One image field, and the chain that is applied to it.
pub struct ImageField {
    field: usize,
    pub name: Name,
    output: Field,
    chain: Chain,
    /// Whether its values are measurements such as depth, which colour ops must not change.
    is_measurement: bool,
}

struct Annotated {
    /// The masks that are decoded first.
    decoders: Vec<MaskDecoder>,
    alignment: Option<Alignment>,
    /// The annotations follow the first image.
    images: Vec<ImageField>,
    annotations: Annotations,
    checks: Checks,
}

/// The input checks of the first geometric op.
#[derive(Clone, Copy)]
struct Checks {
    /// Whether no earlier op has validated the format of the boxes.
    has_new_boxes: bool,
    /// Whether a resize to a fixed size may bring a mask of another size to the image's.
    lists_masks: bool,
}

/// Binds `chain` to the image at `field`, and to its annotations if it has any.
///
/// Annotations belong to the default image, and not to another one that is named by `wanted`.
pub fn bind(
    chain: Chain,
    schema: &mut Schema,
    field: usize,
    mut output: Field,
    wanted: Option<&str>,
) -> Result<Binding> {
    if let Some(decode) = chain.decode.as_ref().filter(|_| output.kind == Kind::Image) {
        if decode.action.mode == ColorMode::Index {
            output.kind = Kind::Mask;
        }
        if wanted.is_some() && is_label_map(&output) && &*output.name != "image" {
            return Ok(mask_ops::bind_decoder(chain, schema, field, output));
        }
    }
    let image = ImageField::new(field, output, chain, false);
    bind_all(vec![image], Vec::new(), schema, Selection::single(field, wanted))
}

/// Binds one op's chains for several images, and the `decoders` of their masks.
pub fn bind_all(
    mut images: Vec<ImageField>,
    decoders: Vec<MaskDecoder>,
    schema: &mut Schema,
    selection: Selection<'_>,
) -> Result<Binding> {
    let image_fields: Vec<usize> = images.iter().map(|image| image.field).collect();
    let annotations = Annotations::find(schema, &image_fields, selection);
    let is_new = |(at, _): &(usize, Name)| schema.fields[*at].kind != Kind::Boxes;
    let checks = Checks {
        has_new_boxes: annotations.boxes.iter().any(is_new),
        lists_masks: matches!(selection, Selection::List { masks: [_, ..], .. }),
    };
    let mut alignment = None;
    if let Some(ImageField { field, output, chain, .. }) = images.first() {
        if chain.is_geometric() {
            annotations.describe_transformed(schema, selection, chain.has_flip(), sides(output))?;
        }
        let is_main = selection.has_main_image(schema) && Role::of(&output.name).is_none();
        if let Some(decode) = chain.decode.as_ref().filter(|_| is_main) {
            alignment = Alignment::bind(&decode.action, schema, *field, &annotations);
        }
    }
    if annotations.is_empty() && alignment.is_none() && decoders.is_empty() && images.len() == 1 {
        let is_plain =
            |image: &mut ImageField| !image.is_measurement || !image.chain.is_geometric();
        if let Some(ImageField { field, output, chain, .. }) = images.pop_if(is_plain) {
            return Ok(Binding::Field { field, output, kernel: Box::new(chain) });
        }
    }
    for ImageField { field, output, .. } in &images {
        schema.fields[*field] = output.clone();
        schema.fields[*field].nullable = false;
    }
    Ok(Binding::Joint(Box::new(Annotated { decoders, alignment, images, annotations, checks })))
}

impl ImageField {
    pub fn new(field: usize, output: Field, chain: Chain, is_measurement: bool) -> Self {
        Self { field, name: output.name.clone(), output, chain, is_measurement }
    }

    /// Writes the result for `image`, transforms `boxes` with it, and returns the applied edits.
    fn render(
        &self,
        image: Value,
        boxes: &mut [Corners],
        first_size: Option<Size>,
        fields: &mut dyn Fields,
        cx: &mut Context,
    ) -> Result<EditHistory, Fault> {
        let Self { field, name, chain, .. } = self;
        let input = View::of(&image)
            .ok_or_else(|| Fault::bad_data(format!("the field {name:?} has no value")))?;
        let mut history = None;
        let mut choose_edits = |size: Size, cx: &Context, planned: &mut _| {
            chain.check_same_size(name, size, first_size.unwrap_or(size))?;
            chain.plan_edits(size, boxes, cx, planned)?;
            let planned: &mut PlannedEdits<'_> = planned;
            if self.is_measurement {
                planned.retain(|(edit, _)| !matches!(edit, Edit::Color(_)));
            }
            history = Some(EditHistory::of(size, planned));
            Ok(())
        };
        chain.render(input, &mut choose_edits, cx, &mut FieldSink(fields, *field))?;
        if let Value::Bytes(buffer) = image {
            cx.scratch.give(buffer);
        }
        Ok(history.expect("a chain chooses its edits before it writes"))
    }
}

impl Annotated {
    fn is_geometric(&self) -> bool {
        self.images.first().is_some_and(|image| image.chain.is_geometric())
    }

    /// Whether it works on the same fields as `other`.
    fn is_like(&self, other: &Self) -> bool {
        let field = |image: &ImageField| (image.field, image.is_measurement);
        self.annotations == other.annotations
            && self.images.iter().map(field).eq(other.images.iter().map(field))
    }

    /// Rejects a sample with annotations that cannot be transformed correctly.
    fn inspect(&self, fields: &mut dyn Fields) -> Result<(), Fault> {
        for (field, name) in &self.annotations.inspected {
            let problem = peek(fields, *field, |value| inspect::problem_with(name, value))?;
            problem.map_or(Ok(()), |reason| Err(Fault::fatal(reason)))?;
        }
        for (field, name) in &self.annotations.points {
            peek(fields, *field, |value| points::check_scale(name, value))??;
        }
        Ok(())
    }

    /// The boxes of each field that has a value.
    fn take_boxes(&self, fields: &mut dyn Fields) -> Result<Vec<(usize, Vec<Corners>)>, Fault> {
        let mut found = Vec::new();
        for (field, name) in &self.annotations.boxes {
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
        history: &EditHistory,
        fields: &mut dyn Fields,
        cx: &Context,
    ) -> Result<(), Fault> {
        let chain = &self.images[0].chain;
        for (field, name) in &self.annotations.masks {
            let array = match take_loaded(fields, *field)? {
                Value::Array(array) => array,
                Value::Null => {
                    fields.put(*field, Value::Null);
                    continue;
                }
                _ => return Err(Fault::bad_data(format!("{name} is not an array"))),
            };
            let size = Masks::size_of(array.shape(), history.size);
            let own_history =
                match size.filter(|&size| self.checks.lists_masks && size != history.size) {
                    Some(size) => {
                        chain.check_same_size(name, size, history.size)?;
                        Some(EditHistory::for_sample(chain, size, cx)?)
                    }
                    None => None,
                };
            Masks::named(name, &array)
                .follow(own_history.as_ref().unwrap_or(history), &mut FieldSink(fields, *field))
                .map_err(|fault| fault.about(name))?;
        }
        Ok(())
    }
}

impl JointKernel for Annotated {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        for decoder in &self.decoders {
            let advice = "a listed mask is decoded as INDEX (give it its own op for another mode)";
            decoder.run(fields, cx).map_err(|fault| fault.about(advice))?;
        }
        let Some((first, others)) = self.images.split_first() else { return Ok(()) };
        let image = take_loaded(fields, first.field)?;
        if let (Some(alignment), Value::Bytes(file)) = (&self.alignment, &image) {
            alignment.run(file, &self.annotations, fields)?;
        }
        let follows = self.is_geometric();
        let mut sets = Vec::new();
        if follows {
            self.inspect(fields)?;
            sets = self.take_boxes(fields)?;
        }
        let before: Vec<Corners> = sets.iter().flat_map(|(_, corners)| corners).copied().collect();
        let mut after = before.clone();
        let history = first.render(image, &mut after, None, fields, cx)?;
        for other in others {
            let image = take_loaded(fields, other.field)?;
            if let (Value::Bytes(file), Some(Role::Target)) = (&image, Role::of(&other.name)) {
                mask_ops::check_target(&other.name, &other.chain, file)?;
            }
            let rendered = other.render(image, &mut before.clone(), Some(history.size), fields, cx);
            rendered.map_err(|fault| fault.about(&format!("the field {:?}", other.name)))?;
        }
        if !follows {
            return Ok(());
        }
        let mut rest = &after[..];
        for (field, corners) in &sets {
            let moved = rest.split_off(..corners.len()).expect("they were all joined");
            fields.put(*field, Value::array(moved.as_flattened(), &[moved.len(), 4])?);
        }
        if let (Some(field), Some((_, corners))) = (self.annotations.area, sets.first()) {
            let areas = points::follow_areas(take_loaded(fields, field)?, corners, &history)?;
            fields.put(field, areas);
        }
        for (field, name) in &self.annotations.points {
            let moved = points::follow(name, take_loaded(fields, *field)?, &history)?;
            fields.put(*field, moved);
        }
        self.follow_masks(&history, fields, cx)
    }

    fn absorb(&mut self, mut next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        let any = &mut *next as &mut dyn Any;
        if let Some(Erasing(erasers)) = any.downcast_mut() {
            let owner = |field: &usize| self.images.iter().position(|image| image.field == *field);
            let owners: Option<Vec<usize>> =
                erasers.iter().map(|(field, _)| owner(field)).collect();
            let Some(owners) = owners else { return Some(next) };
            for (owner, (_, eraser)) in owners.into_iter().zip(erasers.drain(..)) {
                self.images[owner].chain.erasers.push(eraser);
            }
            return None;
        }
        let Some(other) = any.downcast_mut::<Self>() else { return Some(next) };
        let is_open =
            |image: &ImageField| image.chain.normalize.is_none() && image.chain.erasers.is_empty();
        let decodes = !other.decoders.is_empty()
            || other.images.iter().any(|image| image.chain.decode.is_some());
        // RandomIoUCrop reads the boxes, which fit fields of different sizes only after the resize.
        let mixes_scales = (self.images.len() > 1 || self.checks.lists_masks)
            && self.images.iter().any(|image| image.chain.starts_with_fixed_resize())
            && other.images.iter().any(|image| image.chain.reads_boxes());
        if decodes || mixes_scales || !self.is_like(other) || !self.images.iter().all(is_open) {
            return Some(next);
        }
        if !self.is_geometric() {
            self.checks = other.checks;
        }
        for (ours, theirs) in self.images.iter_mut().zip(&mut other.images) {
            ours.chain.append(&mut theirs.chain);
        }
        None
    }

    fn explain(&self) -> Vec<String> {
        let mut notes = self.images.first().map_or_else(Vec::new, |first| first.chain.explain());
        let quoted = |names: Vec<&Name>| {
            names.into_iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ")
        };
        if self.images.len() > 1 {
            let names = self.images.iter().map(|image| &image.name).collect();
            notes.push(format!("shared random parameters for {}", quoted(names)));
        }
        let Annotations { boxes, masks, points, .. } = &self.annotations;
        let names: Vec<&Name> =
            boxes.iter().chain(masks).chain(points).map(|(_, name)| name).collect();
        if self.is_geometric() && !names.is_empty() {
            notes.push(format!("transformed with it: {}", quoted(names)));
        }
        notes
    }

    fn estimate(&self, cx: &Context, features: &mut CostFeatures) {
        self.images.iter().take(1).for_each(|first| first.chain.estimate(cx, features));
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
            let images =
                &mut annotated(binding).filter(|kernel| kernel.decoders.is_empty())?.images;
            Some(images.iter_mut().map(|image| &mut image.chain).collect())
        }
    }
}

fn have_same_fields(a: &mut Binding, b: &mut Binding) -> bool {
    match (&*a, &*b) {
        (Binding::Field { field: a, .. }, Binding::Field { field: b, .. }) => a == b,
        _ => annotated(a).zip(annotated(b)).is_some_and(|(a, b)| a.is_like(b)),
    }
}

/// Fuses all `branches` into one binding, if they only edit the same fields. They are emptied.
pub fn fuse_branches(branches: &mut [Vec<Binding>], selector: &BranchSelector) -> Option<Binding> {
    let only_edits = |binding: &mut Binding| {
        chains_of(binding).is_some_and(|chains| chains.iter().all(|chain| chain.has_only_edits()))
    };
    let mut all = branches.iter_mut().flatten();
    let first = all.next()?;
    if !only_edits(first) || !all.all(|other| only_edits(other) && have_same_fields(first, other)) {
        return None;
    }
    let mut whole: Option<Binding> = None;
    for (number, branch) in branches.iter_mut().enumerate() {
        for mut binding in branch.drain(..) {
            let mut chains = chains_of(&mut binding)?;
            chains.iter_mut().for_each(|chain| chain.make_conditional(selector, number));
            match &mut whole {
                Some(whole) => {
                    for (chain, next) in chains_of(whole)?.into_iter().zip(chains) {
                        chain.append(next);
                    }
                }
                None => whole = Some(binding),
            }
        }
    }
    whole
}
