//! Kernels for masks alone: decoding a mask, and transforming masks without their image.

use std::io::Cursor;

use feedline_core::NewArray;
use feedline_image_decode::ColorMode;
use feedline_op_kit::prelude::*;
use feedline_pixels::{Border, Edit, PadRegion, Size, Warp};

use crate::annotations::{Named, describe_mask};
use crate::chain::Chain;
use crate::masks::{EditHistory, Masks};
use crate::planes::Planes;
use crate::role::{Role, is_primary_image};

/// Decodes a mask's file, and checks its size against an already decoded image.
pub struct MaskDecoder {
    pub mask: Named,
    pub chain: Chain,
    pub image: Option<usize>,
}

/// Binds `chain`, which decodes the mask at `field` into `output`.
pub fn bind_decoder(chain: Chain, schema: &mut Schema, field: usize, mut output: Field) -> Binding {
    let is_decoded = |at: &usize| {
        let other = &schema.fields[*at];
        *at != field
            && is_primary_image(other)
            && (other.kind == Kind::Image || other.dtype.is_some())
    };
    let primary_images = schema.fields.iter().filter(|other| is_primary_image(other)).count();
    let only = (0..schema.fields.len()).find(is_decoded).filter(|_| primary_images == 1);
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

/// Refuses to decode a listed target as colours if it may be a mask: a resize would blend classes.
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
             to \"mask\"; if it is an image, give it a DecodeImage of its own"
        )));
    }
    Ok(())
}

fn mode_of(chain: &Chain) -> Option<ColorMode> {
    chain.decode.as_ref().map(|link| link.action.mode)
}

impl MaskDecoder {
    /// Whether it would return a palette's colours instead of class numbers.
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

struct MaskTransformer {
    chain: Chain,
    masks: Vec<Named>,
    /// The padding value, unless the op has a `mask_fill`.
    fill: u8,
}

/// Binds the edits of `chain` to the masks at `fields`, whose output size is `sides`.
pub fn bind_mask_edits(
    chain: Chain,
    schema: &mut Schema,
    fields: &[usize],
    sides: [Option<usize>; 2],
    fill: u8,
) -> Result<Binding> {
    fields.iter().try_for_each(|&at| describe_mask(&mut schema.fields[at], sides))?;
    let masks = fields.iter().map(|&at| (at, schema.fields[at].name.clone())).collect();
    Ok(Binding::Joint(Box::new(MaskTransformer { chain, masks, fill })))
}

impl JointKernel for MaskTransformer {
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
            let first_size = *first.get_or_insert(size);
            self.chain.check_same_size(name, size, first_size)?;
            let mut history = EditHistory::for_sample(&self.chain, size, cx)?;
            for edit in &mut history.edits {
                if let Edit::Pad(PadRegion { border: Border { mask_fill: fill @ 0, .. }, .. })
                | Edit::Warp(Warp { mask_fill: fill @ 0, .. }) = edit
                {
                    *fill = self.fill;
                }
            }
            Masks::named(name, array).follow(&history, &mut FieldSink(fields, *field))?;
        }
        Ok(())
    }
}
