//! Brings annotations into the frame in which their image is decoded.
//!
//! An image with a quarter turn in its orientation tag has two frames, the stored and the upright
//! one. The size that annotations state tells which they were made in.

use feedline_core::{Buffer, DType, Fault, Fields, Kind, NewArray, Schema, Value};

use super::companions::{Companions, Named, mask_sides};
use super::decode::{DecodeImage, Transform, read_header};
use super::geometry::Size;
use super::masks::{Masks, Trail};
use super::moves::Move;
use super::resample::Interpolation;
use super::role::{Role, is_per_pixel, rank};
use super::warp::{Motion, Warp};
use super::{boxes, points, unmoved};
use crate::fields::take_loaded;

/// The names of the fields that state an image's height and width.
const SIZE_FIELDS: [[&str; 2]; 4] = [
    ["image_height", "image_width"],
    ["img_height", "img_width"],
    ["image/height", "image/width"],
    ["height", "width"],
];

/// The frame that an image is delivered in.
#[derive(Clone, Copy)]
struct Target {
    size: Size,
    upright: Size,
    /// What leads there from its other frame, if that has another size.
    turn: Option<Transform>,
}

impl Target {
    /// `None` for a file that the decoder is left to judge.
    fn of(file: &[u8], is_upright: bool) -> Option<Self> {
        let (stored, tag) = read_header(file)?;
        let upright = tag.size(stored);
        let back = Transform { mirrored: tag.upside_down, upside_down: tag.mirrored, ..tag };
        let turn = (upright != stored).then_some(if is_upright { tag } else { back });
        Some(Self { size: if is_upright { upright } else { stored }, upright, turn })
    }

    /// The turn that brings what was made for an image of `size` into this frame.
    fn turn_from(&self, size: Size) -> Option<Transform> {
        self.turn.filter(|turn| turn.size(size) == self.size)
    }

    /// The moves for annotations of the `stated` size, if they need any. Any third size is an error.
    fn trail_from(
        &self,
        stated: Size,
        subject: impl Fn() -> String,
    ) -> Result<Option<Trail>, Fault> {
        match self.turn_from(stated) {
            Some(turn) => Ok(Some(trail_of(turn, stated))),
            None if stated == self.size => Ok(None),
            None => Err(Fault::bad_data(format!(
                "{} {stated}, but the image is {}",
                subject(),
                self.size
            ))),
        }
    }
}

/// A transposing `turn` as moves. A quarter turn clockwise is a transpose and a mirror.
fn trail_of(turn: Transform, size: Size) -> Trail {
    let motion = Motion { angle: 90.0, ..Motion::NONE };
    let warp = Warp::new(motion, size, Interpolation::Nearest, Default::default()).expanded();
    let mut moves = vec![Move::Warp(warp)];
    moves.extend((!turn.mirrored).then_some(Move::Mirror));
    moves.extend(turn.upside_down.then_some(Move::UpsideDown));
    Trail { size, moves }
}

fn turn_boxes(name: &str, value: Value, trail: &Trail) -> Result<Value, Fault> {
    if matches!(value, Value::Null) {
        return Ok(value);
    }
    let mut corners = boxes::read(&value).map_err(|fault| fault.about(name))?;
    boxes::check_layout(name, &corners)?;
    trail.steps().for_each(|(step, size)| boxes::follow(&mut corners, step, size));
    let numbers = corners.as_flattened().iter().copied().map(f64::from).collect();
    points::with_type_of(&value, numbers, &[corners.len(), 4])
}

fn turn_points(name: &str, value: Value, trail: &Trail) -> Result<Value, Fault> {
    points::check_scale(name, &value)?;
    points::follow(name, value, trail)
}

fn turn_pixels(value: Value, trail: &Trail) -> Result<Value, Fault> {
    let Value::Array(array) = &value else { return Ok(value) };
    let mut turned = NewArray::default();
    Masks { array: array.view(), has_objects: false }.follow(trail, &mut turned)?;
    Ok(turned.finish().map_or(Value::Null, Value::Array))
}

/// Turns a row's boxes and masks upright, if they were made for the stored pixels of its image.
///
/// `size` is the height and the width that the annotations state.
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
    let Some(trail) = target.trail_from(Size { height, width }, subject)? else { return Ok(()) };
    for (field, value) in schema.fields.iter().zip(values) {
        let old = std::mem::replace(value, Value::Null);
        *value = match field.kind {
            Kind::Boxes => turn_boxes(&field.name, old, &trail)?,
            Kind::Mask => turn_pixels(old, &trail)?,
            _ if Role::of(&field.name) == Some(Role::Keypoints) => {
                turn_points(&field.name, old, &trail)?
            }
            _ => old,
        };
    }
    Ok(())
}

/// A copy of an untagged PNG with `turn` as its orientation, so that it is turned when it is decoded.
fn tagged_png(file: &[u8], turn: Transform) -> Option<Vec<u8>> {
    const HEADER_END: usize = 33;
    let (head, rest) =
        file.split_at_checked(HEADER_END).filter(|_| file.starts_with(b"\x89PNG"))?;
    let value = match (turn.mirrored, turn.upside_down) {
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

/// The checks and turns that go with decoding a sample's main image.
pub struct Alignment {
    is_upright: bool,
    /// The fields with a value for each pixel, and whether each must have the image's size.
    maps: Vec<(Named, bool)>,
    /// The fields that state the image's height and width.
    size_fields: Option<[Named; 2]>,
    /// Whether the source has made the boxes upright.
    has_upright_boxes: bool,
}

impl Alignment {
    /// `None` if there is nothing to align with the image at `image`.
    pub fn bind(
        op: &DecodeImage,
        schema: &mut Schema,
        image: usize,
        companions: &Companions,
    ) -> Option<Self> {
        let mut maps = Vec::new();
        for (at, field) in schema.fields.iter_mut().enumerate() {
            let is_label_file = field.kind == Kind::Bytes && Role::of(&field.name).is_some();
            if at == image || !(is_per_pixel(field) || is_label_file) {
                continue;
            }
            // A float array called `labels` may as well be rows of boxes or of probabilities.
            let is_whole = !matches!(field.dtype, Some(DType::F32 | DType::F64));
            let is_mask = companions.masks.iter().any(|(own, _)| *own == at);
            let must_fit = Role::of(&field.name) == Some(Role::Mask)
                && (is_mask || is_whole && field.kind == Kind::Image);
            maps.push(((at, field.name.clone()), must_fit));
            if let Some(sides) = mask_sides(field).filter(|[height, width]| height != width) {
                *sides = [None; 2];
            }
        }
        let number = |name: &str| {
            let at = schema.position(name).filter(|&at| rank(&schema.fields[at]) == Some(0))?;
            Some((at, schema.fields[at].name.clone()))
        };
        let has_coordinates = !companions.boxes.is_empty() || !companions.points.is_empty();
        let size_fields = SIZE_FIELDS
            .iter()
            .find_map(|[height, width]| Some([number(height)?, number(width)?]))
            .filter(|_| has_coordinates || !companions.inspected.is_empty());
        let has_upright_boxes =
            companions.boxes.iter().any(|(at, _)| schema.fields[*at].kind == Kind::Boxes);
        let is_upright = *op == op.clone().apply_exif_orientation(true);
        let has_work = !maps.is_empty()
            || size_fields.is_some()
            || has_coordinates && !(has_upright_boxes && is_upright);
        has_work.then_some(Self { is_upright, maps, size_fields, has_upright_boxes })
    }

    /// Aligns the sample's other fields with the image in `file`.
    pub fn run(
        &self,
        file: &[u8],
        companions: &Companions,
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
        let trail = match self.stated_size(companions, fields)? {
            Some((stated, unmovable)) => {
                self.turn_from_stated(stated, unmovable, target, fields)?
            }
            None => match upright.or(mask_size) {
                Some(size) => target.turn_from(size).map(|turn| trail_of(turn, size)),
                None => return check_extent(companions, target, fields),
            },
        };
        let Some(trail) = trail else { return Ok(()) };
        for (field, name) in &companions.boxes {
            let turned = turn_boxes(name, take_loaded(fields, *field)?, &trail)?;
            fields.put(*field, turned);
        }
        for (field, name) in &companions.points {
            let turned = turn_points(name, take_loaded(fields, *field)?, &trail)?;
            fields.put(*field, turned);
        }
        Ok(())
    }

    /// The size that the sample states for its coordinates, and the path of any that cannot turn.
    fn stated_size(
        &self,
        companions: &Companions,
        fields: &mut dyn Fields,
    ) -> Result<Option<(Size, Option<String>)>, Fault> {
        let Some([(height, _), (width, _)]) = &self.size_fields else { return Ok(None) };
        let side = |value: &Value| points::scalar(value).filter(|&side| side >= 1.0);
        let (Some(height), Some(width)) =
            (peek(fields, *height, side)?, peek(fields, *width, side)?)
        else {
            return Ok(None);
        };
        let mut unmovable = None;
        for (field, name) in &companions.inspected {
            unmovable =
                unmovable.or(peek(fields, *field, |value| unmoved::coordinates(name, value))?);
        }
        let is_relevant =
            unmovable.is_some() || !companions.boxes.is_empty() || !companions.points.is_empty();
        let size = Size { height: height as usize, width: width as usize };
        Ok(is_relevant.then_some((size, unmovable)))
    }

    /// The moves for coordinates of the `stated` size. The fields that state it are updated.
    fn turn_from_stated(
        &self,
        stated: Size,
        unmovable: Option<String>,
        target: Target,
        fields: &mut dyn Fields,
    ) -> Result<Option<Trail>, Fault> {
        let [height, width] = self.size_fields.as_ref().expect("they gave the size");
        let subject = || {
            format!("by {:?} and {:?}, the annotations are for an image that is", height.1, width.1)
        };
        let Some(trail) = target.trail_from(stated, subject)? else { return Ok(None) };
        if let Some(path) = unmovable {
            return Err(Fault::bad_data(format!(
                "{} {stated}, but its orientation tag makes it {}, and {path:?} cannot be turned \
                 along; give the boxes as a field \"boxes\" of (left, top, right, bottom)",
                subject(),
                target.size
            )));
        }
        for ((field, _), side) in [(height, target.size.height), (width, target.size.width)] {
            let old = take_loaded(fields, *field)?;
            fields.put(*field, points::with_type_of(&old, vec![side as f64], &[])?);
        }
        Ok(Some(trail))
    }
}

/// What `read` makes of a field's value, which stays in place.
pub fn peek<T>(
    fields: &mut dyn Fields,
    field: usize,
    read: impl FnOnce(&Value) -> T,
) -> Result<T, Fault> {
    let value = take_loaded(fields, field)?;
    let result = read(&value);
    fields.put(field, value);
    Ok(result)
}

/// A value for each pixel in the frame of `target`, and the size that it had.
fn align_map(
    name: &str,
    value: Value,
    target: Target,
    must_fit: bool,
) -> Result<(Value, Option<Size>), Fault> {
    match &value {
        Value::Array(array) => {
            let size = Masks::size_of(array.shape(), target.size);
            let is_relevant = |size: &Size| must_fit || target.turn_from(*size).is_some();
            let Some(size) = size.filter(is_relevant) else { return Ok((value, None)) };
            match target
                .trail_from(size, || format!("by its name {name:?} is a mask, and it is"))?
            {
                Some(trail) => Ok((turn_pixels(value, &trail)?, Some(size))),
                None => Ok((value, Some(size))),
            }
        }
        Value::Bytes(file) if target.turn.is_some() => {
            let size = read_header(file).filter(|(_, tag)| tag.is_identity()).map(|(size, _)| size);
            let turn = size.and_then(|size| target.turn_from(size));
            match turn.and_then(|turn| tagged_png(file, turn)) {
                Some(tagged) => Ok((Value::Bytes(Buffer::copy_of(&tagged)?), size)),
                None => Ok((value, size)),
            }
        }
        _ => Ok((value, None)),
    }
}

/// Refuses boxes without a stated size that fit only the image's other frame.
fn check_extent(
    companions: &Companions,
    target: Target,
    fields: &mut dyn Fields,
) -> Result<(), Fault> {
    let Some(turn) = target.turn else { return Ok(()) };
    let other = turn.size(target.size);
    for (field, name) in &companions.boxes {
        let corners = peek(fields, *field, boxes::read)?.unwrap_or_default();
        let fits = |Size { height, width }: Size| {
            corners.iter().all(|own| own[2] <= width as f32 + 1.0 && own[3] <= height as f32 + 1.0)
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
