//! Finds the field that an image op works on, or explains what to change if there is none.

use feedline_op_kit::prelude::*;

use crate::planes::are_channels_last;
use crate::role::{is_annotation, rank};

/// Whether it is uint8 frames × height × width × channels.
pub fn is_clip(field: &Field) -> bool {
    field.kind == Kind::Array
        && field.dtype == Some(DType::U8)
        && matches!(field.shape.as_deref(), Some([_, _, _, Some(1..=4)]))
}

/// Whether it is an array of any dtype that can only be height × width, with any channels last.
fn has_image_shape(field: &Field) -> bool {
    let Some(dtype) = field.dtype.filter(|_| field.kind == Kind::Array) else { return false };
    // An axis of varying length is not a channel axis.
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
        None => guess_image(schema)?,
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
    Err(wrong_type(field, "an image", advice))
}

/// The only image, or else the field that was probably meant, so that the error can name it.
fn guess_image(schema: &mut Schema) -> Result<usize> {
    let is_plane = |field: &Field| field.kind == Kind::Mask && rank(field) == Some(2);
    let is_image = |field: &Field| field.kind == Kind::Image || is_plane(field) || is_clip(field);
    let mut images: Vec<usize> =
        (0..schema.fields.len()).filter(|&at| is_image(&schema.fields[at])).collect();
    let could_be_meant = |field: &Field| match &field.shape {
        Some(shape) => shape.len() > 1,
        None => matches!(field.kind, Kind::EncodedImage | Kind::Bytes | Kind::Frames),
    };
    let is_primary_image =
        |field: &Field| (is_image(field) || could_be_meant(field)) && !is_annotation(field);
    // A mask must not be chosen just because the image beside it is not uint8.
    if schema.fields.iter().any(is_primary_image) {
        images.retain(|&at| !is_annotation(&schema.fields[at]));
    }
    // Any table may have a float matrix, so that counts as an image only if nothing else does.
    let is_8_bit = |field: &Field| field.dtype.is_none_or(|dtype| dtype == DType::U8);
    let has_8_bit = schema.fields.iter().any(|field| is_primary_image(field) && is_8_bit(field));
    if !has_8_bit && images.is_empty() {
        let is_deep = |field: &Field| has_image_shape(field) && !is_annotation(field);
        images.extend((0..schema.fields.len()).filter(|&at| is_deep(&schema.fields[at])));
    }
    match (schema.position("image"), &images[..]) {
        (Some(named), _) if !images.contains(&named) => Ok(named),
        (_, &[only]) => Ok(only),
        (_, [_, _, ..]) => {
            let names: Vec<_> = images.iter().map(|&at| &schema.fields[at].name).collect();
            Err(Error::Argument(format!(
                "there are several images in {schema}; pass field={names:?} to transform them \
                 alike, or field={:?} for one alone",
                &names[..1]
            )))
        }
        _ if schema.open => schema.require("image"),
        _ => {
            let position = schema.fields.iter().position(is_primary_image);
            let position = position.or(schema.fields.iter().position(could_be_meant));
            position.ok_or_else(|| Error::Argument(format!("there is no image in {schema}")))
        }
    }
}

/// The position of the field `wanted`, or of the default image or clip. Any dtype and layout will
/// do.
pub fn find_pixels(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let named = ["image", "video"].into_iter().find(|name| schema.position(name).is_some());
    let position = match wanted.or(named) {
        Some(name) => schema.require(name)?,
        None => guess_image(schema)?,
    };
    let field = &schema.fields[position];
    let has_pixels =
        field.shape.as_ref().map_or(field.dtype.is_some(), |shape| matches!(shape.len(), 2..=4));
    check_type(has_pixels || field.kind == Kind::Unknown, field, "pixels", "")?;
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
