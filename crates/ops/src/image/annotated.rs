//! A chain whose image has boxes or masks, which follow its moves.

use std::any::Any;

use feedline_core::{
    Binding, Context, DType, Effort, Error, Fault, Field, Fields, JointKernel, Kernel, Kind, Name,
    Result, Schema, Value, View,
};

use super::chain::Chain;
use super::field::leading_axes;
use super::masks::{Masks, Trail};
use super::{boxes, geometry::Size};
use crate::choice::Gate;
use crate::fields::{FieldSink, take_loaded};

pub fn is_boxes(field: &Field) -> bool {
    field.kind == Kind::Boxes || &*field.name == "boxes"
}

pub fn is_annotation(field: &Field) -> bool {
    is_boxes(field) || field.kind == Kind::Mask || matches!(&*field.name, "mask" | "masks")
}

#[derive(PartialEq)]
struct Targets {
    image: usize,
    boxes: Vec<(usize, Name)>,
    masks: Vec<(usize, Name)>,
}

struct Annotated {
    chain: Chain,
    targets: Targets,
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
    let is_rival = |(at, other): (usize, &Field)| {
        let is_picture = matches!(other.kind, Kind::Image | Kind::EncodedImage | Kind::Frames)
            || other.shape.as_ref().is_some_and(|shape| shape.len() > 2)
            || matches!(&*other.name, "image" | "video");
        if at == field { is_annotation(other) } else { is_picture && !is_annotation(other) }
    };
    let is_main = wanted.is_none_or(|name| matches!(name, "image" | "video"))
        || !schema.fields.iter().enumerate().any(is_rival);
    let mut targets = Targets { image: field, boxes: Vec::new(), masks: Vec::new() };
    let sides = output.shape.as_ref().map_or([None; 2], |shape| {
        let leading = leading_axes(&output);
        [shape[leading], shape[leading + 1]]
    });
    for (at, other) in schema.fields.iter_mut().enumerate() {
        if !is_main || at == field || !is_annotation(other) {
            continue;
        }
        let list = if is_boxes(other) { &mut targets.boxes } else { &mut targets.masks };
        list.push((at, other.name.clone()));
        if chain.moves_pixels() {
            describe_moved(other, sides)?;
        }
    }
    if targets.boxes.is_empty() && targets.masks.is_empty() {
        return Ok(Binding::Field { field, output, kernel: Box::new(chain) });
    }
    output.nullable = false;
    schema.fields[field] = output;
    Ok(Binding::Joint(Box::new(Annotated { chain, targets })))
}

fn describe_moved(field: &mut Field, sides: [Option<usize>; 2]) -> Result<()> {
    let (name, found) = (field.name.clone(), field.type_name());
    let refuse = |needed: &str| {
        Err(Error::Argument(format!(
            "{name:?} moves with the image, and so must be {needed}, but is {found}; \
             decode it first, or rename it if it is something else"
        )))
    };
    match (is_boxes(field), field.shape.as_deref_mut()) {
        (_, None) if field.kind == Kind::Unknown => {}
        (true, None) if field.kind != Kind::Object => return refuse("N × 4 numbers"),
        (true, shape) => {
            let count = shape.and_then(|shape| *shape.first()?);
            let nullable = field.nullable;
            *field = Field::ragged(name, Kind::Boxes, DType::F32, &[count, Some(4)]);
            field.nullable = nullable;
        }
        (false, Some([.., height, width])) => [*height, *width] = sides,
        (false, _) => return refuse("an array that ends in height × width"),
    }
    Ok(())
}

impl JointKernel for Annotated {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let (Self { chain, targets }, follows) = (self, self.chain.moves_pixels());
        let image = take_loaded(fields, targets.image)?;
        let input = View::of(&image).ok_or_else(|| Fault::bad_data("the image has no value"))?;
        let (mut corners, mut box_ranges, mut masks) = (Vec::new(), Vec::new(), Vec::new());
        for (field, name) in targets.boxes.iter().filter(|_| follows) {
            match take_loaded(fields, *field)? {
                Value::Null => fields.put(*field, Value::Null),
                value => {
                    let start = corners.len();
                    corners.extend(boxes::read(&value).map_err(|fault| fault.about(name))?);
                    box_ranges.push((*field, start..corners.len()));
                }
            }
        }
        for (field, name) in targets.masks.iter().filter(|_| follows) {
            match take_loaded(fields, *field)? {
                Value::Array(array) => masks.push((*field, name, array)),
                Value::Null => fields.put(*field, Value::Null),
                _ => return Err(Fault::bad_data(format!("{name} is no array"))),
            }
        }
        let mut trail = None;
        let mut draw = |size: Size, cx: &Context, drawn: &mut _| {
            chain.draw_all(size, &mut corners, cx, drawn)?;
            trail = Some(Trail { size, moves: drawn.iter().map(|(step, _)| *step).collect() });
            Ok(())
        };
        chain.render(input, &mut draw, cx, &mut FieldSink(fields, targets.image))?;
        let trail = trail.expect("a chain draws before it writes");
        for (field, range) in box_ranges {
            fields.put(
                field,
                Value::array(corners[range.clone()].as_flattened(), &[range.len(), 4])?,
            );
        }
        for (field, name, array) in &masks {
            let masks = Masks { array: array.view(), has_objects: &***name == "masks" };
            masks
                .follow(&trail, &mut FieldSink(fields, *field))
                .map_err(|fault| fault.about(name))?;
        }
        if let Value::Bytes(buffer) = image {
            cx.spares.give(buffer);
        }
        Ok(())
    }

    fn absorb(&mut self, mut next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        let is_absorbed =
            (&mut *next as &mut dyn Any).downcast_mut::<Self>().is_some_and(|other| {
                other.targets == self.targets && self.chain.append(&mut other.chain)
            });
        (!is_absorbed).then_some(next)
    }

    fn explain(&self) -> Vec<String> {
        let mut notes = self.chain.explain();
        let all = self.targets.boxes.iter().chain(&self.targets.masks);
        let names: Vec<String> = all.map(|(_, name)| format!("{name:?}")).collect();
        notes.extend(
            self.chain.moves_pixels().then(|| format!("moving with it: {}", names.join(", "))),
        );
        notes
    }

    fn estimate(&self, cx: &Context, effort: &mut Effort) {
        self.chain.estimate(cx, effort);
    }
}

/// The chain within `binding`, and its image's position.
fn chain_of(binding: &mut Binding) -> Option<(usize, bool, &mut Chain)> {
    match binding {
        Binding::Field { field, kernel, .. } => {
            Some((*field, false, (&mut **kernel as &mut dyn Any).downcast_mut()?))
        }
        Binding::Joint(kernel) => {
            let annotated = (&mut **kernel as &mut dyn Any).downcast_mut::<Annotated>()?;
            Some((annotated.targets.image, true, &mut annotated.chain))
        }
        Binding::Batch(_) => None,
    }
}

/// One chain for all `branches`, if they are only moves on one image. It is taken out of them.
pub fn fuse_branches(branches: &mut [Vec<Binding>], gate: &Gate) -> Option<Binding> {
    let mut target = None;
    for binding in branches.iter_mut().flatten() {
        let (field, is_joint, chain) = chain_of(binding)?;
        if !chain.has_only_moves() || *target.get_or_insert((field, is_joint)) != (field, is_joint)
        {
            return None;
        }
    }
    let (mut whole, mut first) = (Chain::default(), None);
    for (number, branch) in branches.iter_mut().enumerate() {
        for mut binding in branch.drain(..) {
            let (.., chain) = chain_of(&mut binding)?;
            chain.guard(gate, number);
            whole.append(chain);
            first.get_or_insert(binding);
        }
    }
    *chain_of(first.as_mut()?)?.2 = whole;
    first
}
