//! Binds an [`ImageOp`] to its field, and checks that it fits.

use feedline_core::seed::Rng;
use feedline_core::{Binding, Error, Field, Op, OpPosition, Result, Schema, ensure};
use feedline_pixels::Size;

use crate::annotations::{self, Annotations, GeometricOp, Selection, mask_sides};
use crate::chain::Chain;
use crate::field::{channels, find_image, leading_axes};
use crate::image_op::{Effect, ImageOp, checked_edits};
use crate::role::{is_label_map, rank};
use crate::{annotated, mask_ops};

/// The version of every geometric op. It is shared because they transform annotations alike.
pub const GEOMETRY_VERSION: u32 = 2;

/// The part of `Behaviour` that geometric ops share.
macro_rules! geometric_behaviour {
    () => {
        const VERSION: u32 = $crate::bind::GEOMETRY_VERSION;

        fn random_moves(&self, is_conditional: bool) -> Vec<(&'static str, Option<String>)> {
            $crate::bind::random_moves(self, self.field.as_deref(), is_conditional)
        }

        fn bind(
            &self,
            schema: &mut feedline_core::Schema,
            position: feedline_core::OpPosition,
        ) -> feedline_core::Result<feedline_core::Binding> {
            $crate::bind::bind_edits(self, self.field.as_deref(), schema, position)
        }
    };
}

pub(crate) use geometric_behaviour;

/// [`Op::random_moves`] for a geometric op on `field`.
pub fn random_moves<T: ImageOp + Op>(
    op: &T,
    field: Option<&str>,
    is_conditional: bool,
) -> Vec<(&'static str, Option<String>)> {
    let is_random = is_conditional || op.is_random() && !op.is_deterministic();
    is_random.then(|| (op.name(), field.map(String::from))).into_iter().collect()
}

/// Binds any [`ImageOp`].
pub fn bind_edits<T: ImageOp + Op + Clone>(
    op: &T,
    wanted: Option<&str>,
    schema: &mut Schema,
    position: OpPosition,
) -> Result<Binding> {
    let chain = Chain::of(op.name(), position, Box::new(op.clone()));
    let named = wanted.and_then(|name| schema.position(name));
    let mask = named.filter(|&at| chain.is_geometric() && is_mask_array(&schema.fields[at]));
    let field = mask.map_or_else(|| find_image(schema, wanted), Ok)?;
    if chain.is_geometric() {
        let selection = Selection::single(field, wanted);
        let is_random = op.is_random();
        let only_resizes = !is_random && op.effect() == Effect::Resample;
        annotations::check_single(schema, selection, GeometricOp { is_random, only_resizes })?;
        if is_mask_array(&schema.fields[field])
            && Annotations::find(schema, &[field], selection).is_empty()
        {
            let before = mask_sides(&mut schema.fields[field]).map_or([None; 2], |sides| *sides);
            let after = sides_after(op, before)?;
            return mask_ops::bind_mask_edits(chain, schema, &[field], after, op.fill_values()[0]);
        }
        find_image(schema, wanted)?;
    }
    let mut output = schema.fields[field].clone();
    if let Some(channels) = channels(&output) {
        check_channels(op, channels)?;
    }
    let leading = leading_axes(&output);
    if let Some(shape) = &mut output.shape {
        let sides = sides_after(op, [shape[leading], shape[leading + 1]])?;
        shape[leading..leading + 2].copy_from_slice(&sides);
        if let Some(channels) = op.channels() {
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

fn check_channels(op: &dyn ImageOp, channels: usize) -> Result<()> {
    let given = op.fill_values().len();
    ensure(given == 1 || given == channels, || {
        format!("fill has {given} values for an image of {channels} channels; give 1 or {channels}")
    })?;
    ensure(matches!(channels, 1 | 3) || !op.needs_colors(), || {
        format!("it needs a grey or an RGB image, not one of {channels} channels")
    })
}

fn sides_after(op: &dyn ImageOp, sides: [Option<usize>; 2]) -> Result<[Option<usize>; 2]> {
    let size = match sides {
        _ if matches!(op.effect(), Effect::Flip | Effect::Warp | Effect::Color) => {
            return Ok(sides);
        }
        _ if op.has_random_size() => None,
        // A trial run finds the output size, and any error, before the first sample is loaded.
        [Some(height), Some(width)] => {
            let size = Size { height, width };
            let edits = checked_edits(op, size, &[], &mut Rng::new(0)).map_err(Error::Argument)?;
            Some(edits.iter().fold(size, |size, edit| edit.size_after(size)))
        }
        _ => op.fixed_size(),
    };
    Ok([size.map(|size| size.height), size.map(|size| size.width)])
}

pub fn check_fill(fill: &[u8]) -> Result<()> {
    ensure(matches!(fill.len(), 1..=4), || format!("fill must be 1 to 4 integers, not {fill:?}"))
}
