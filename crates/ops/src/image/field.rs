//! Finding the field that an image op works on, and saying what to change when there is none.

use feedline_core::seed::Rng;
use feedline_core::{Binding, DType, Depth, Error, Field, Kind, Op, Place, Result, Schema};

use super::annotated;
use super::chain::Chain;
use super::companions::{self, Companions, Movement, Selection, mask_sides};
use super::geometry::Size;
use super::mask_ops;
use super::moves::{Effect, ImageOp, draw};
use super::planes::are_channels_last;
use super::role::{is_annotation, is_label_map, rank};
use crate::define::ensure;

/// The version of every op that moves pixels, since they move the same fields along.
pub const GEOMETRY_VERSION: u32 = 2;

/// The part of `Behaviour` that the ops which move pixels have in common.
macro_rules! geometric_behaviour {
    () => {
        const VERSION: u32 = $crate::image::field::GEOMETRY_VERSION;

        fn moves(&self, is_gated: bool) -> Vec<(&'static str, Option<String>)> {
            $crate::image::field::random_moves(self, self.field.as_deref(), is_gated)
        }

        fn bind(
            &self,
            schema: &mut feedline_core::Schema,
            place: feedline_core::Place,
        ) -> feedline_core::Result<feedline_core::Binding> {
            $crate::image::field::bind_moves(self, self.field.as_deref(), schema, place)
        }
    };
}

pub(super) use geometric_behaviour;

/// [`Op::random_moves`] of an op that moves the pixels of `field`.
pub fn random_moves<T: ImageOp + Op>(
    op: &T,
    field: Option<&str>,
    is_gated: bool,
) -> Vec<(&'static str, Option<String>)> {
    let is_random = is_gated || op.is_random() && !op.is_certain();
    is_random.then(|| (op.name(), field.map(String::from))).into_iter().collect()
}

/// Whether it is uint8 frames × height × width × channels.
pub fn is_clip(field: &Field) -> bool {
    field.kind == Kind::Array
        && field.dtype == Some(DType::U8)
        && matches!(field.shape.as_deref(), Some([_, _, _, Some(1..=4)]))
}

/// Whether it is numbers of any type that can only be height × width, with any channels last.
fn has_image_shape(field: &Field) -> bool {
    let Some(dtype) = field.dtype.filter(|_| field.kind == Kind::Array) else { return false };
    // A side that varies is no axis of channels.
    let side = |side: Option<usize>| side.unwrap_or(usize::MAX);
    match field.shape.as_deref() {
        Some([_, _]) => true,
        Some(&[height, width, Some(channels)]) => {
            are_channels_last(dtype, side(height), side(width), channels)
        }
        _ => false,
    }
}

/// The position of the image or clip called `wanted`, or of the only one.
pub fn find_image(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let position = match wanted {
        Some(name) => schema.require(name)?,
        None => likeliest(schema)?,
    };
    let field = &schema.fields[position];
    let advice = match (field.kind, field.dtype) {
        (Kind::Image | Kind::Unknown, _) => return Ok(position),
        _ if is_clip(field) || has_image_shape(field) => return Ok(position),
        (Kind::Mask, _) if rank(field) == Some(2) => return Ok(position),
        (Kind::EncodedImage | Kind::Bytes | Kind::Frames, _) => "put DecodeImage() before it",
        _ if field.depth == Depth::Converted => "put it before Normalize",
        (_, Some(_)) if field.shape.as_ref().is_none_or(|shape| shape.len() > 1) => {
            "give height × width, or height × width × channels"
        }
        _ => "name an image with field=",
    };
    let (name, found) = (&field.name, field.type_name());
    Err(Error::Argument(format!("it needs an image, but {name:?} is {found}; {advice}")))
}

/// The only image; or else the field that was probably meant, for the sake of the error.
fn likeliest(schema: &mut Schema) -> Result<usize> {
    let is_picture = |field: &Field| {
        field.kind == Kind::Image
            || field.kind == Kind::Mask && rank(field) == Some(2)
            || is_clip(field)
    };
    let mut images: Vec<usize> =
        (0..schema.fields.len()).filter(|&at| is_picture(&schema.fields[at])).collect();
    let could_be_meant = |field: &Field| match &field.shape {
        Some(shape) => shape.len() > 1,
        None => matches!(field.kind, Kind::EncodedImage | Kind::Bytes | Kind::Frames),
    };
    let is_subject =
        |field: &Field| (is_picture(field) || could_be_meant(field)) && !is_annotation(field);
    // A mask is not the image just because the image beside it is no uint8.
    if schema.fields.iter().any(is_subject) {
        images.retain(|&at| !is_annotation(&schema.fields[at]));
    }
    // Any table may have a matrix of floats, so it is an image only where nothing else is.
    if !schema
        .fields
        .iter()
        .any(|field| is_subject(field) && field.dtype.is_none_or(|dtype| dtype == DType::U8))
        && images.is_empty()
    {
        let is_deep = |field: &Field| has_image_shape(field) && !is_annotation(field);
        images.extend((0..schema.fields.len()).filter(|&at| is_deep(&schema.fields[at])));
    }
    match (schema.position("image"), &images[..]) {
        (Some(named), _) if !images.contains(&named) => Ok(named),
        (_, &[only]) => Ok(only),
        (_, [_, _, ..]) => {
            let names: Vec<_> = images.iter().map(|&at| &schema.fields[at].name).collect();
            Err(Error::Argument(format!(
                "there are several images in {schema}; pass field={names:?} to treat them with \
                 one draw, or field={:?} for one alone",
                &names[..1]
            )))
        }
        _ if schema.open => schema.require("image"),
        _ => {
            let position = schema.fields.iter().position(is_subject);
            let position = position.or(schema.fields.iter().position(could_be_meant));
            position.ok_or_else(|| Error::Argument(format!("there is no image in {schema}")))
        }
    }
}

/// The position of the image or clip of any type that is called `wanted`, or else was meant.
pub fn default_picture(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let named = ["image", "video"].into_iter().find(|name| schema.position(name).is_some());
    let position = match wanted.or(named) {
        Some(name) => schema.require(name)?,
        None => likeliest(schema)?,
    };
    let field = &schema.fields[position];
    let has_pixels =
        field.shape.as_ref().map_or(field.dtype.is_some(), |shape| matches!(shape.len(), 2..=4));
    ensure(has_pixels || field.kind == Kind::Unknown, || {
        format!("it needs pixels, but {:?} is {}", field.name, field.type_name())
    })?;
    Ok(position)
}

pub fn positions_of(schema: &Schema, kind: Kind) -> Vec<usize> {
    (0..schema.fields.len()).filter(|&at| schema.fields[at].kind == kind).collect()
}

/// How many axes come before the height: one for a clip.
pub fn leading_axes(image: &Field) -> usize {
    usize::from(image.shape.as_ref().is_some_and(|shape| shape.len() == 4))
}

/// An image's or a clip's height and width, where they are known.
pub fn sides(image: &Field) -> [Option<usize>; 2] {
    let rest = image.shape.as_deref().map(|shape| &shape[leading_axes(image)..]);
    rest.and_then(|rest| rest.first_chunk().copied()).unwrap_or_default()
}

/// An image's or a clip's number of channels, if it is known.
pub fn channels(image: &Field) -> Option<usize> {
    image.shape.as_ref()?.get(2 + leading_axes(image)).copied().unwrap_or(Some(1))
}

/// Binds any op that draws moves.
pub fn bind_moves<T: ImageOp + Op + Clone>(
    op: &T,
    wanted: Option<&str>,
    schema: &mut Schema,
    place: Place,
) -> Result<Binding> {
    let chain = Chain::of(op.name(), place, Box::new(op.clone()));
    let named = wanted.and_then(|name| schema.position(name));
    let mask = named.filter(|&at| chain.moves_pixels() && is_mask_array(&schema.fields[at]));
    let field = mask.map_or_else(|| find_image(schema, wanted), Ok)?;
    if chain.moves_pixels() {
        let selection = Selection::single(field, wanted);
        let is_random = op.is_random();
        let only_resizes = !is_random && op.effect() == Effect::Resample;
        companions::check_single(schema, selection, Movement { is_random, only_resizes })?;
        if is_mask_array(&schema.fields[field])
            && Companions::find(schema, &[field], selection).is_empty()
        {
            let before = mask_sides(&mut schema.fields[field]).map_or([None; 2], |sides| *sides);
            let after = sides_after(op, before)?;
            return mask_ops::bind_mover(chain, schema, &[field], after, op.fill_values()[0]);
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
        _ if matches!(op.effect(), Effect::Flip | Effect::Warp | Effect::Tone) => return Ok(sides),
        _ if op.draws_size() => None,
        // A trial draw finds the size, and any misfit, before the first sample does.
        [Some(height), Some(width)] => {
            let size = Size { height, width };
            let moves = draw(op, size, &[], &mut Rng::new(0)).map_err(Error::Argument)?;
            Some(moves.iter().fold(size, |size, step| step.size_after(size)))
        }
        _ => op.fixed_size(),
    };
    Ok([size.map(|size| size.height), size.map(|size| size.width)])
}

pub fn check_fill(fill: &[u8]) -> Result<()> {
    ensure(matches!(fill.len(), 1..=4), || format!("fill must be 1 to 4 integers, not {fill:?}"))
}
