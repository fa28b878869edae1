//! Aligns annotations with the orientation in which their image is decoded.
//!
//! An image whose EXIF tag rotates it by 90 degrees has two coordinate systems: stored and upright.
//! The image size that the annotations state shows which one they use.

use feedline_core::{Buffer, DType, Fault, Fields, Kind, NewArray, Schema, Value};
use feedline_image_decode::{DecodeConfig, Reorientation, read_header};
use feedline_op_kit::{peek, take_loaded};
use feedline_pixels::{AffineParams, Edit, Interpolation, Size, Warp};

use crate::annotations::{Annotations, Named, mask_sides};
use crate::masks::{EditHistory, Masks};
use crate::role::{Role, is_per_pixel, rank};
use crate::{boxes, inspect, points};

/// The names of the fields that state an image's height and width.
const SIZE_FIELDS: [[&str; 2]; 4] = [
    ["image_height", "image_width"],
    ["img_height", "img_width"],
    ["image/height", "image/width"],
    ["height", "width"],
];

/// The coordinate system of the decoded image.
#[derive(Clone, Copy)]
struct Target {
    size: Size,
    upright: Size,
    /// The mapping from the other coordinate system, if that has a different size.
    rotation: Option<Reorientation>,
}

impl Target {
    /// `None` if the header is unreadable. The decoder reports that.
    fn of(file: &[u8], is_upright: bool) -> Option<Self> {
        let (stored, tag) = read_header(file)?;
        let upright = tag.size(stored);
        let back = Reorientation { mirrored: tag.upside_down, upside_down: tag.mirrored, ..tag };
        let rotation = (upright != stored).then_some(if is_upright { tag } else { back });
        Some(Self { size: if is_upright { upright } else { stored }, upright, rotation })
    }

    /// The mapping for annotations that were made for an image of `size`.
    fn rotation_from(&self, size: Size) -> Option<Reorientation> {
        self.rotation.filter(|rotation| rotation.size(size) == self.size)
    }

    /// The edits, if any, for annotations of the `stated` size. It must be one of the two sizes.
    fn history_from(
        &self,
        stated: Size,
        subject: impl Fn() -> String,
    ) -> Result<Option<EditHistory>, Fault> {
        match self.rotation_from(stated) {
            Some(rotation) => Ok(Some(history_of(rotation, stated))),
            None if stated == self.size => Ok(None),
            None => Err(Fault::bad_data(format!(
                "{} {stated}, but the image is {}",
                subject(),
                self.size
            ))),
        }
    }
}

/// Expresses a transposing `rotation` as edits. 90 degrees clockwise is a transpose and a flip.
fn history_of(rotation: Reorientation, size: Size) -> EditHistory {
    let params = AffineParams { angle: 90.0, ..AffineParams::NONE };
    let warp = Warp::new(params, size, Interpolation::Nearest, Default::default()).expanded();
    let mut edits = vec![Edit::Warp(warp)];
    edits.extend((!rotation.mirrored).then_some(Edit::FlipHorizontal));
    edits.extend(rotation.upside_down.then_some(Edit::FlipVertical));
    EditHistory { size, edits }
}

fn rotate_boxes(name: &str, value: Value, history: &EditHistory) -> Result<Value, Fault> {
    if matches!(value, Value::Null) {
        return Ok(value);
    }
    let mut corners = boxes::read(&value).map_err(|fault| fault.about(name))?;
    boxes::check_layout(name, &corners)?;
    history.with_sizes().for_each(|(edit, size)| boxes::follow(&mut corners, edit, size));
    let numbers = corners.as_flattened().iter().copied().map(f64::from).collect();
    points::with_type_of(&value, numbers, &[corners.len(), 4])
}

fn rotate_points(name: &str, value: Value, history: &EditHistory) -> Result<Value, Fault> {
    points::check_scale(name, &value)?;
    points::follow(name, value, history)
}

fn rotate_pixels(value: Value, history: &EditHistory) -> Result<Value, Fault> {
    let Value::Array(array) = &value else { return Ok(value) };
    let mut rotated = NewArray::default();
    Masks { array: array.view(), has_objects: false }.follow(history, &mut rotated)?;
    Ok(rotated.finish().map_or(Value::Null, Value::Array))
}

/// Rotates a row's boxes and masks upright, if they refer to the stored pixels of its image.
///
/// The last argument is the height and width that the annotations state.
pub fn align_annotations(
    schema: &Schema,
    values: &mut [Value],
    [height, width]: [usize; 2],
) -> Result<(), Fault> {
    let file = values.iter().find_map(|value| match value {
        Value::Bytes(file) => Some(file),
        _ => None,
    });
    let Some(target) = file.and_then(|file| Target::of(file, true)) else { return Ok(()) };
    let subject = || "the annotations are for an image that is".into();
    let Some(history) = target.history_from(Size { height, width }, subject)? else {
        return Ok(());
    };
    for (field, value) in schema.fields.iter().zip(values) {
        let old = std::mem::replace(value, Value::Null);
        *value = match field.kind {
            Kind::Boxes => rotate_boxes(&field.name, old, &history)?,
            Kind::Mask => rotate_pixels(old, &history)?,
            _ if Role::of(&field.name) == Some(Role::Keypoints) => {
                rotate_points(&field.name, old, &history)?
            }
            _ => old,
        };
    }
    Ok(())
}

/// Copies an untagged PNG and adds `rotation` as its EXIF tag, so that decoding rotates it.
fn tagged_png(file: &[u8], rotation: Reorientation) -> Option<Vec<u8>> {
    const HEADER_END: usize = 33;
    let (head, rest) =
        file.split_at_checked(HEADER_END).filter(|_| file.starts_with(b"\x89PNG"))?;
    let value = match (rotation.mirrored, rotation.upside_down) {
        (false, false) => 5,
        (true, false) => 6,
        (true, true) => 7,
        (false, true) => 8,
    };
    // A big-endian TIFF directory whose only entry is the orientation.
    let directory = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0";
    let chunk = [&b"eXIf"[..], directory, &[value], &[0; 6]].concat();
    let len = (chunk.len() as u32 - 4).to_be_bytes();
    let mut checksum = flate2::Crc::new();
    checksum.update(&chunk);
    Some([head, &len, &chunk, &checksum.sum().to_be_bytes(), rest].concat())
}

/// The checks and rotations that accompany decoding a sample's main image.
pub struct Alignment {
    is_upright: bool,
    /// The fields with a value for each pixel, and whether each must have the image's size.
    maps: Vec<(Named, bool)>,
    /// The fields that state the image's height and width.
    size_fields: Option<[Named; 2]>,
    /// Whether the source has already rotated the boxes upright.
    has_upright_boxes: bool,
}

impl Alignment {
    /// `None` if there is nothing to align with the image at `image`.
    pub fn bind(
        config: &DecodeConfig,
        schema: &mut Schema,
        image: usize,
        annotations: &Annotations,
    ) -> Option<Self> {
        let mut maps = Vec::new();
        for (at, field) in schema.fields.iter_mut().enumerate() {
            let is_label_file = field.kind == Kind::Bytes && Role::of(&field.name).is_some();
            if at == image || !(is_per_pixel(field) || is_label_file) {
                continue;
            }
            // A float array called `labels` may also be rows of boxes or probabilities.
            let is_integer = !matches!(field.dtype, Some(DType::F32 | DType::F64));
            let is_mask = annotations.masks.iter().any(|(mask, _)| *mask == at);
            let must_fit = Role::of(&field.name) == Some(Role::Mask)
                && (is_mask || is_integer && field.kind == Kind::Image);
            maps.push(((at, field.name.clone()), must_fit));
            if let Some(sides) = mask_sides(field).filter(|[height, width]| height != width) {
                *sides = [None; 2];
            }
        }
        let number = |name: &str| {
            let at = schema.position(name).filter(|&at| rank(&schema.fields[at]) == Some(0))?;
            Some((at, schema.fields[at].name.clone()))
        };
        let has_coordinates = !annotations.boxes.is_empty() || !annotations.points.is_empty();
        let size_fields = SIZE_FIELDS
            .iter()
            .find_map(|[height, width]| Some([number(height)?, number(width)?]))
            .filter(|_| has_coordinates || !annotations.inspected.is_empty());
        let has_upright_boxes =
            annotations.boxes.iter().any(|(at, _)| schema.fields[*at].kind == Kind::Boxes);
        let is_upright = config.apply_exif_orientation;
        let has_work = !maps.is_empty()
            || size_fields.is_some()
            || has_coordinates && !(has_upright_boxes && is_upright);
        has_work.then_some(Self { is_upright, maps, size_fields, has_upright_boxes })
    }

    /// Aligns the sample's other fields with the image in `file`.
    pub fn run(
        &self,
        file: &[u8],
        annotations: &Annotations,
        fields: &mut dyn Fields,
    ) -> Result<(), Fault> {
        let Some(target) = Target::of(file, self.is_upright) else { return Ok(()) };
        let mut mask_size = None;
        for ((field, name), must_fit) in &self.maps {
            let (value, size) = align_map(name, take_loaded(fields, *field)?, target, *must_fit)?;
            fields.put(*field, value);
            mask_size = mask_size.or(size.filter(|_| *must_fit));
        }
        let upright = self.has_upright_boxes.then_some(target.upright);
        let history = match self.stated_size(annotations, fields)? {
            Some((stated, unsupported)) => {
                self.rotate_from_stated(stated, unsupported, target, fields)?
            }
            None => match upright.or(mask_size) {
                Some(size) => target.rotation_from(size).map(|rotation| history_of(rotation, size)),
                None => return check_extent(annotations, target, fields),
            },
        };
        let Some(history) = history else { return Ok(()) };
        for (field, name) in &annotations.boxes {
            let rotated = rotate_boxes(name, take_loaded(fields, *field)?, &history)?;
            fields.put(*field, rotated);
        }
        for (field, name) in &annotations.points {
            let rotated = rotate_points(name, take_loaded(fields, *field)?, &history)?;
            fields.put(*field, rotated);
        }
        Ok(())
    }

    /// The image size that the sample states, and the path of any coordinates that cannot rotate.
    fn stated_size(
        &self,
        annotations: &Annotations,
        fields: &mut dyn Fields,
    ) -> Result<Option<(Size, Option<String>)>, Fault> {
        let Some([(height, _), (width, _)]) = &self.size_fields else { return Ok(None) };
        let side = |value: &Value| points::scalar(value).filter(|&side| side >= 1.0);
        let (Some(height), Some(width)) =
            (peek(fields, *height, side)?, peek(fields, *width, side)?)
        else {
            return Ok(None);
        };
        let mut unsupported = None;
        for (field, name) in &annotations.inspected {
            unsupported =
                unsupported.or(peek(fields, *field, |value| inspect::coordinates(name, value))?);
        }
        let is_relevant = unsupported.is_some()
            || !annotations.boxes.is_empty()
            || !annotations.points.is_empty();
        let size = Size { height: height as usize, width: width as usize };
        Ok(is_relevant.then_some((size, unsupported)))
    }

    /// The edits for coordinates of the `stated` size. Also updates the size fields.
    fn rotate_from_stated(
        &self,
        stated: Size,
        unsupported: Option<String>,
        target: Target,
        fields: &mut dyn Fields,
    ) -> Result<Option<EditHistory>, Fault> {
        let [height, width] = self.size_fields.as_ref().expect("they gave the size");
        let subject = || {
            format!("by {:?} and {:?}, the annotations are for an image that is", height.1, width.1)
        };
        let Some(history) = target.history_from(stated, subject)? else { return Ok(None) };
        if let Some(path) = unsupported {
            return Err(Fault::bad_data(format!(
                "{} {stated}, but its orientation tag makes it {}, and {path:?} cannot be rotated \
                 with it; give the boxes as a field \"boxes\" of (left, top, right, bottom)",
                subject(),
                target.size
            )));
        }
        for ((field, _), side) in [(height, target.size.height), (width, target.size.width)] {
            let old = take_loaded(fields, *field)?;
            fields.put(*field, points::with_type_of(&old, vec![side as f64], &[])?);
        }
        Ok(Some(history))
    }
}

/// Aligns a per-pixel field with `target`. Also returns the size that it had before.
fn align_map(
    name: &str,
    value: Value,
    target: Target,
    must_fit: bool,
) -> Result<(Value, Option<Size>), Fault> {
    match &value {
        Value::Array(array) => {
            let size = Masks::size_of(array.shape(), target.size);
            let is_relevant = |size: &Size| must_fit || target.rotation_from(*size).is_some();
            let Some(size) = size.filter(is_relevant) else { return Ok((value, None)) };
            match target
                .history_from(size, || format!("by its name {name:?} is a mask, and it is"))?
            {
                Some(history) => Ok((rotate_pixels(value, &history)?, Some(size))),
                None => Ok((value, Some(size))),
            }
        }
        Value::Bytes(file) if target.rotation.is_some() => {
            let size = read_header(file).filter(|(_, tag)| tag.is_identity()).map(|(size, _)| size);
            let rotation = size.and_then(|size| target.rotation_from(size));
            match rotation.and_then(|rotation| tagged_png(file, rotation)) {
                Some(tagged) => Ok((Value::Bytes(Buffer::copy_of(&tagged)?), size)),
                None => Ok((value, size)),
            }
        }
        _ => Ok((value, None)),
    }
}

/// Rejects boxes without a stated size that fit only the image's other orientation.
fn check_extent(
    annotations: &Annotations,
    target: Target,
    fields: &mut dyn Fields,
) -> Result<(), Fault> {
    let Some(rotation) = target.rotation else { return Ok(()) };
    let other = rotation.size(target.size);
    for (field, name) in &annotations.boxes {
        let corners = peek(fields, *field, boxes::read)?.unwrap_or_default();
        let fits = |Size { height, width }: Size| {
            corners
                .iter()
                .all(|sides| sides[2] <= width as f32 + 1.0 && sides[3] <= height as f32 + 1.0)
        };
        if !fits(target.size) && fits(other) {
            return Err(Fault::bad_data(format!(
                "the image has an orientation tag and is decoded {}, but {name:?} fit it only when \
                 it is {other}; state the size that they were made for in fields \"height\" and \
                 \"width\", or change apply_exif_orientation",
                target.size
            )));
        }
    }
    Ok(())
}
