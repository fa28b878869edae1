//! The kernels of ops on masks alone: decoding one, and moving some without their image.

use std::io::Cursor;

use feedline_core::{
    Binding, Context, Fault, Field, Fields, JointKernel, Kernel, Kind, NewArray, Result, Schema,
    Value, View,
};

use super::align::peek;
use super::chain::Chain;
use super::companions::{Named, describe_mask};
use super::decode::ColorMode;
use super::geometry::{Size, Window};
use super::masks::{Masks, Trail};
use super::moves::Move;
use super::pad::Border;
use super::planes::Planes;
use super::role::{Role, is_subject};
use super::warp::Warp;
use crate::fields::{FieldSink, take_loaded};

/// Decodes a mask's file, and checks it against an image that is decoded already.
pub struct MaskDecoder {
    pub mask: Named,
    pub chain: Chain,
    pub image: Option<usize>,
}

/// Binds `chain`, which decodes the mask at `field` into `output`.
pub fn bind_decoder(chain: Chain, schema: &mut Schema, field: usize, mut output: Field) -> Binding {
    let is_decoded = |at: &usize| {
        let other = &schema.fields[*at];
        *at != field && is_subject(other) && (other.kind == Kind::Image || other.dtype.is_some())
    };
    let subjects = schema.fields.iter().filter(|other| is_subject(other)).count();
    let only = (0..schema.fields.len()).find(is_decoded).filter(|_| subjects == 1);
    let image = schema.position("image").or(only).filter(is_decoded);
    let image = image.filter(|_| Role::of(&output.name) == Some(Role::Mask));
    let decoder = MaskDecoder { mask: (field, output.name.clone()), chain, image };
    if image.is_none() && !decoder.gives_colors() {
        return Binding::Field { field, output, kernel: Box::new(decoder.chain) };
    }
    output.nullable = false;
    schema.fields[field] = output;
    Binding::Joint(Box::new(decoder))
}

fn read_png(file: &[u8]) -> Option<png::Reader<Cursor<&[u8]>>> {
    png::Decoder::new(Cursor::new(file)).read_info().ok()
}

/// Whether it is a PNG whose palette has colours.
fn has_colored_palette(file: &[u8]) -> bool {
    let Some(reader) = read_png(file) else { return false };
    let palette = reader.info().palette.as_deref().unwrap_or_default();
    reader.info().color_type == png::ColorType::Indexed
        && palette.as_chunks().0.iter().any(|[red, green, blue]| red != green || green != blue)
}

/// Refuses to make colours of a listed target that may be a mask, since a resize would blend them.
pub fn check_target(name: &str, chain: &Chain, file: &[u8]) -> Result<(), Fault> {
    let Some(mode) = mode_of(chain) else { return Ok(()) };
    let is_gray = || read_png(file).is_some_and(|png| png.info().color_type.samples() == 1);
    let may_be_mask = match mode {
        ColorMode::Rgb => is_gray(),
        ColorMode::Gray | ColorMode::Unchanged => has_colored_palette(file),
        _ => false,
    };
    if may_be_mask {
        return Err(Fault::fatal(format!(
            "{name:?} is grey or has a palette, so it may be a mask. If it holds classes, rename it \
             to \"mask\"; if it is a picture, give it a DecodeImage of its own"
        )));
    }
    Ok(())
}

fn mode_of(chain: &Chain) -> Option<ColorMode> {
    chain.decode.as_ref().map(|link| link.action.color_mode())
}

impl MaskDecoder {
    /// Whether it would give a palette's colours, and not its class numbers.
    fn gives_colors(&self) -> bool {
        matches!(mode_of(&self.chain), Some(ColorMode::Gray | ColorMode::Rgb))
    }
}

impl JointKernel for MaskDecoder {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let (field, name) = &self.mask;
        let file = take_loaded(fields, *field)?;
        let input = View::of(&file)
            .ok_or_else(|| Fault::bad_data(format!("the field {name:?} has no value")))?;
        if self.gives_colors() && matches!(input, View::Bytes(bytes) if has_colored_palette(bytes))
        {
            return Err(Fault::bad_data(format!(
                "the mask {name:?} has a palette, so this mode would give its colours or their \
                 brightness; mode=\"INDEX\" gives its class numbers, and \"UNCHANGED\" the colours"
            )));
        }
        let mut decoded = NewArray::default();
        self.chain.run(input, cx, &mut decoded).map_err(|fault| fault.about(name))?;
        let mask = decoded.finish().expect("a chain writes its result");
        let size = Size { height: mask.shape()[0], width: mask.shape()[1] };
        fields.put(*field, Value::Array(mask));
        let size_of = |image: &Value| {
            let image = image.as_array()?;
            let is_like = image.shape().starts_with(&[size.height, size.width]);
            if is_like { None } else { Planes::of(image.dtype(), image.shape()) }
        };
        let image = self.image.map(|image| peek(fields, image, size_of)).transpose()?.flatten();
        match image.map(|planes| planes.size).filter(|&image| image != size) {
            Some(image) => {
                let advice = match (size.height, size.width) == (image.width, image.height) {
                    true => "; if the image has an orientation tag, decode the mask before it",
                    false => "",
                };
                Err(Fault::bad_data(format!(
                    "the mask {name:?} is {size}, but the image is {image}{advice}"
                )))
            }
            None => Ok(()),
        }
    }
}

struct MaskMover {
    chain: Chain,
    masks: Vec<Named>,
    /// What lies beyond them, unless the op has a `mask_fill`.
    fill: u8,
}

/// Binds the moves of `chain` to the masks at `fields`, which come out with `sides`.
pub fn bind_mover(
    chain: Chain,
    schema: &mut Schema,
    fields: &[usize],
    sides: [Option<usize>; 2],
    fill: u8,
) -> Result<Binding> {
    fields.iter().try_for_each(|&at| describe_mask(&mut schema.fields[at], sides))?;
    let masks = fields.iter().map(|&at| (at, schema.fields[at].name.clone())).collect();
    Ok(Binding::Joint(Box::new(MaskMover { chain, masks, fill })))
}

impl JointKernel for MaskMover {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let mut first = None;
        for (field, name) in &self.masks {
            let value = take_loaded(fields, *field)?;
            let array = value.as_array();
            let expected = first.unwrap_or(Size { height: 0, width: 0 });
            let size = array.and_then(|array| Masks::size_of(array.shape(), expected));
            let (Some(array), Some(size)) = (array, size) else {
                return Err(Fault::bad_data(format!("the mask {name:?} has no pixels")));
            };
            self.chain.check_same_size(name, size, *first.get_or_insert(size))?;
            let mut trail = Trail::draw(&self.chain, size, cx)?;
            for step in &mut trail.moves {
                if let Move::Pad(Window { border: Border { mask_fill: own @ 0, .. }, .. })
                | Move::Warp(Warp { mask_fill: own @ 0, .. }) = step
                {
                    *own = self.fill;
                }
            }
            Masks::named(name, array).follow(&trail, &mut FieldSink(fields, *field))?;
        }
        Ok(())
    }
}
