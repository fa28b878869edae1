//! Binds an [`ImageOp`] to its field, and checks that it fits.

use feedline_op_kit::prelude::*;
use feedline_pixels::Size;

use crate::annotations::{self, Annotations, GeometricOp, Selection, mask_sides};
use crate::chain::Chain;
use crate::field::{channels, find_image, leading_axes};
use crate::image_op::{Effect, ImageOp, Properties, checked_edits};
use crate::role::{is_boxes, is_label_map, rank};
use crate::{annotated, mask_ops};

/// The version of every geometric op. It is shared because they transform annotations alike.
pub const GEOMETRY_VERSION: u32 = 3;

/// Like `define_op!`, for an op that implements [`ImageOp`] instead of `Behaviour`.
///
/// It appends the parameter `field`. Those in `after_field` are keyword-only in Python.
macro_rules! define_image_op {
    (
        $(#[doc = $doc:literal])*
        $op:ident $required:tt { $($optional:tt)* } $(after_field { $($keyword:tt)* })?
        random = $random:literal
    ) => {
        feedline_op_kit::define_op! {
            $(#[doc = $doc])*
            $op $required {
                $($optional)*
                /// The field to transform (default: the only image).
                field: Option<String> = None,
                $($($keyword)*)?
            }
        }

        impl Behaviour for $op {
            const RANDOM: bool = $random;

            fn output_version(&self) -> u32 {
                let is_geometric = self.properties().effect != Effect::Color;
                if is_geometric { $crate::bind::GEOMETRY_VERSION } else { Self::VERSION }
            }

            fn random_moves(&self, is_conditional: bool) -> Vec<(&'static str, Option<String>)> {
                let Properties { effect, is_deterministic, .. } = self.properties();
                let is_random = is_conditional || Self::RANDOM && !is_deterministic;
                let moves = is_random && effect != Effect::Color;
                moves.then(|| (Self::NAME, self.field.clone())).into_iter().collect()
            }

            fn check(&self) -> Result<()> {
                ImageOp::check(self)?;
                $crate::bind::check_fill(self.properties().fill.as_slice())
            }

            fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
                $crate::bind::bind_edits(self, self.field.as_deref(), schema, position)
            }
        }
    };
}

pub(crate) use define_image_op;

/// Binds any [`ImageOp`].
pub fn bind_edits<T: ImageOp + Op + Clone>(
    op: &T,
    wanted: Option<&str>,
    schema: &mut Schema,
    position: OpPosition,
) -> Result<Binding> {
    let properties = op.properties();
    ensure(!properties.reads_boxes || schema.open || schema.fields.iter().any(is_boxes), || {
        format!(
            "it needs a field \"boxes\" of (left, top, right, bottom), but the fields are {schema}"
        )
    })?;
    let chain = Chain::of(op.name(), position, Box::new(op.clone()));
    let named = wanted.and_then(|name| schema.position(name));
    let mask = named.filter(|&at| chain.is_geometric() && is_mask_array(&schema.fields[at]));
    let field = mask.map_or_else(|| find_image(schema, wanted), Ok)?;
    if chain.is_geometric() {
        let selection = Selection::single(field, wanted);
        let is_random = op.is_random();
        let only_resizes = !is_random && properties.effect == Effect::Resample;
        annotations::check_single(schema, selection, GeometricOp { is_random, only_resizes })?;
        if is_mask_array(&schema.fields[field])
            && Annotations::find(schema, &[field], selection).is_empty()
        {
            let before = mask_sides(&mut schema.fields[field]).map_or([None; 2], |sides| *sides);
            let after = sides_after(op, before)?;
            let [fill] = properties.fill.cycled();
            return mask_ops::bind_mask_edits(chain, schema, &[field], after, fill);
        }
        find_image(schema, wanted)?;
    }
    let mut output = schema.fields[field].clone();
    if let Some(channels) = channels(&output) {
        check_channels(&properties, channels)?;
    }
    let leading = leading_axes(&output);
    if let Some(shape) = &mut output.shape {
        let sides = sides_after(op, [shape[leading], shape[leading + 1]])?;
        shape[leading..leading + 2].copy_from_slice(&sides);
        if let Some(channels) = properties.channels {
            shape.truncate(leading + 2);
            shape.extend((channels > 1 || leading > 0).then_some(Some(channels)));
        }
    }
    annotated::bind(chain, schema, field, output, wanted)
}

/// Whether it is a decoded mask.
fn is_mask_array(field: &Field) -> bool {
    is_label_map(field) && matches!(rank(field), Some(2 | 3))
}

fn check_channels(op: &Properties, channels: usize) -> Result<()> {
    let given = op.fill.as_slice().len();
    ensure(given == 1 || given == channels, || {
        format!("fill has {given} values for an image of {channels} channels; give 1 or {channels}")
    })?;
    ensure(matches!(channels, 1 | 3) || !op.needs_colors, || {
        format!("it needs a grey or an RGB image, not one of {channels} channels")
    })
}

fn sides_after(op: &dyn ImageOp, sides: [Option<usize>; 2]) -> Result<[Option<usize>; 2]> {
    let Properties { effect, has_random_size, fixed_size, .. } = op.properties();
    let size = match sides {
        _ if matches!(effect, Effect::Flip | Effect::Warp | Effect::Color) => {
            return Ok(sides);
        }
        _ if has_random_size => None,
        // A trial run finds the output size, and any error, before the first sample is loaded.
        [Some(height), Some(width)] => {
            let size = Size { height, width };
            let edits = checked_edits(op, size, &[], &mut Rng::new(0)).map_err(Error::Argument)?;
            Some(edits.iter().fold(size, |size, edit| edit.size_after(size)))
        }
        _ => fixed_size,
    };
    Ok([size.map(|size| size.height), size.map(|size| size.width)])
}

pub fn check_fill(fill: &[u8]) -> Result<()> {
    ensure(matches!(fill.len(), 1..=4), || format!("fill must be 1 to 4 integers, not {fill:?}"))
}
