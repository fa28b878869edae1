//! Finding the field that an image op works on, and saying what to change when there is none.

use feedline_core::seed::Rng;
use feedline_core::{Binding, DType, Error, Field, Kind, Op, Place, Result, Schema};

use super::chain::Chain;
use super::geometry::{Effect, Geometry, Size};

/// The position of the uint8 image called `wanted`, or of the only one.
pub fn find_image(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let position = match wanted {
        Some(name) => schema.require(name)?,
        None => likeliest(schema)?,
    };
    let field = &schema.fields[position];
    let advice = match (field.kind, field.dtype) {
        (Kind::Image | Kind::Unknown, _) => return Ok(position),
        (Kind::EncodedImage | Kind::Bytes, _) => "put DecodeImage() before it",
        (_, Some(DType::U8)) => "give height × width, or height × width × 1 to 4 channels",
        (_, Some(_)) if field.shape.as_ref().is_none_or(|shape| shape.len() > 1) => {
            "put it before Normalize and Cast, and start from uint8"
        }
        _ => "name an image with field=",
    };
    let (name, found) = (&field.name, field.type_name());
    Err(Error::Argument(format!("it needs uint8 pixels, but {name:?} is {found}; {advice}")))
}

/// The only image; or else the field that was probably meant, for the sake of the error.
fn likeliest(schema: &mut Schema) -> Result<usize> {
    let images: Vec<usize> = positions_of(schema, Kind::Image);
    match (schema.position("image"), &images[..]) {
        (Some(named), _) if !images.contains(&named) => Ok(named),
        (_, &[only]) => Ok(only),
        (_, [_, _, ..]) => {
            Err(Error::Argument(format!("there are several images in {schema}; pass field=")))
        }
        _ if schema.open => schema.require("image"),
        _ => {
            let could_be_meant = |field: &Field| match &field.shape {
                Some(shape) => shape.len() > 1,
                None => matches!(field.kind, Kind::EncodedImage | Kind::Bytes),
            };
            let position = schema.fields.iter().position(could_be_meant);
            position.ok_or_else(|| Error::Argument(format!("there is no image in {schema}")))
        }
    }
}

pub fn positions_of(schema: &Schema, kind: Kind) -> Vec<usize> {
    (0..schema.fields.len()).filter(|&at| schema.fields[at].kind == kind).collect()
}

/// An image's number of channels, if it is known.
pub fn channels(image: &Field) -> Option<usize> {
    image.shape.as_ref()?.get(2).copied().unwrap_or(Some(1))
}

/// Binds any geometric op.
pub fn bind_geometry<G: Geometry + Op + Clone>(
    op: &G,
    wanted: Option<&str>,
    schema: &mut Schema,
    place: Place,
) -> Result<Binding> {
    let field = find_image(schema, wanted)?;
    let mut output = schema.fields[field].clone();
    if let Some([height, width, ..]) = output.shape.as_deref_mut() {
        let size = match (*height, *width) {
            // A trial draw finds the size, and any misfit, before the first sample does.
            (Some(height), Some(width)) => {
                let size = Size { height, width };
                let moves =
                    super::chain::draw(op, size, &mut Rng::new(0)).map_err(Error::Argument)?;
                Some(moves.iter().fold(size, |size, step| step.size_after(size)))
            }
            _ => op.fixed_size(),
        };
        if size.is_some() || op.effect() != Effect::Flip {
            (*height, *width) = (size.map(|size| size.height), size.map(|size| size.width));
        }
    }
    let kernel = Box::new(Chain::geometric(op.name(), place, Box::new(op.clone())));
    Ok(Binding::Field { field, output, kernel })
}
