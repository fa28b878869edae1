//! Bounding boxes, and what each move does to them.

use bytemuck::cast_slice_mut;
use feedline_core::{Array, DType, Fault, Value};

use super::geometry::{Rect, Size};
use super::moves::Move;
use crate::convert;

/// Left, top, right and bottom, in pixels.
pub type Corners = [f32; 4];

/// The boxes of an N × 4 array, or of a list of fours.
pub fn read(value: &Value) -> Result<Vec<Corners>, Fault> {
    let misshapen =
        || Fault::bad_data("they must be an array of N × 4 numbers: left, top, right, bottom");
    let of_array = |array: &Array, count: usize| {
        let mut boxes = vec![[0.0f32; 4]; count];
        convert(array.dtype(), array.bytes(), DType::F32, cast_slice_mut(&mut boxes))?;
        Ok::<_, Fault>(boxes)
    };
    let number = |value: &Value| {
        let array = value.as_array().filter(|array| array.shape().is_empty());
        array.map(|array| array.dtype().read_f32(array.bytes())).ok_or_else(misshapen)
    };
    let one = |item: &Value| match item {
        Value::Array(array) if array.shape() == [4] => Ok(of_array(array, 1)?[0]),
        Value::List(four) if let [a, b, c, d] = &four[..] => {
            Ok([number(a)?, number(b)?, number(c)?, number(d)?])
        }
        _ => Err(misshapen()),
    };
    let boxes = match value {
        Value::Array(array) => match *array.shape() {
            [count, 4] | [count @ 0, ..] => of_array(array, count)?,
            _ => return Err(misshapen()),
        },
        Value::List(items) => items.iter().map(one).collect::<Result<_, _>>()?,
        _ => return Err(misshapen()),
    };
    match boxes.iter().position(|corners| corners.iter().any(|side| !side.is_finite())) {
        Some(at) => Err(Fault::bad_data(format!("box {at} is {:?}", boxes[at]))),
        None => Ok(boxes),
    }
}

/// Whether `coordinates` are fractions of an image's sides. Rounding may take one a little past 1.
pub fn look_normalized(coordinates: &[f32]) -> bool {
    coordinates.iter().all(|at| at.abs() <= 1.05) && coordinates.iter().any(|&at| at > 0.0)
}

pub fn normalized(name: &str) -> Fault {
    Fault::bad_data(format!(
        "{name:?} are all from 0 to 1, and so are normalised, but they must be in pixels; multiply \
         them by the image's width and height in a callable first, and normalise them last"
    ))
}

/// Refuses boxes that are plainly not (left, top, right, bottom) in pixels.
pub fn check_layout(name: &str, boxes: &[Corners]) -> Result<(), Fault> {
    if look_normalized(boxes.as_flattened()) {
        return Err(normalized(name));
    }
    let inverted = boxes.iter().filter(|own| own[2] < own[0] || own[3] < own[1]).count();
    if inverted >= 2 && 2 * inverted > boxes.len() {
        return Err(Fault::bad_data(format!(
            "{inverted} of the {} {name:?} end before they start; they must be (left, top, right, \
             bottom), so convert (x, y, width, height) in a callable first",
            boxes.len()
        )));
    }
    Ok(())
}

fn area(corners: &Corners) -> f32 {
    (corners[2] - corners[0]).max(0.0) * (corners[3] - corners[1]).max(0.0)
}

/// The share of a box that is still within the image after `step`.
pub fn kept_share(corners: Corners, step: &Move, size: Size) -> f32 {
    match area(&uncut(corners, step, size)) {
        0.0 => 0.0,
        whole => area(&moved(corners, step, size)) / whole,
    }
}

pub fn centre_is_in(&[left, top, right, bottom]: &Corners, region: Rect) -> bool {
    let [x0, y0, x1, y1] = corners_of(region);
    let (x, y) = (0.5 * (left + right), 0.5 * (top + bottom));
    x0 < x && x < x1 && y0 < y && y < y1
}

pub fn corners_of(Rect { top, left, size }: Rect) -> Corners {
    [left, top, left + size.width, top + size.height].map(|side| side as f32)
}

pub fn intersection_over_union(a: &Corners, b: &Corners) -> f32 {
    let shared = area(&[a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}

/// Applies `step` to the boxes of an image of `size`. They are cut to the new image.
#[inline]
pub fn follow(boxes: &mut [Corners], step: &Move, size: Size) {
    for corners in boxes {
        *corners = moved(*corners, step, size);
    }
}

fn moved(corners: Corners, step: &Move, size: Size) -> Corners {
    let result @ [left, top, right, bottom] = uncut(corners, step, size);
    if matches!(step, Move::Tone(_) | Move::Focus(_)) {
        return result;
    }
    let Size { height, width } = step.size_after(size);
    let x = |x: f32| x.clamp(0.0, width as f32);
    let y = |y: f32| y.clamp(0.0, height as f32);
    [x(left), y(top), x(right), y(bottom)]
}

fn uncut(corners @ [left, top, right, bottom]: Corners, step: &Move, size: Size) -> Corners {
    let sides = |size: Size| (size.width as f32, size.height as f32);
    let ((width, height), (new_width, new_height)) = (sides(size), sides(step.size_after(size)));
    let shifted = |x: f32, y: f32| [left - x, top - y, right - x, bottom - y];
    match step {
        Move::Focus(region) if !centre_is_in(&corners, *region) => [0.0; 4],
        Move::Tone(_) | Move::Focus(_) => corners,
        Move::Crop(part) => shifted(part.left as f32, part.top as f32),
        Move::Pad(window) => shifted(window.left as f32, window.top as f32),
        Move::Resize(..) => {
            let (x, y) = (new_width / width, new_height / height);
            [left * x, top * y, right * x, bottom * y]
        }
        Move::Mirror => [width - right, top, width - left, bottom],
        Move::UpsideDown => [left, height - bottom, right, height - top],
        // An empty box must not gain an area by being turned.
        Move::Warp(_) if right <= left || bottom <= top => [0.0; 4],
        Move::Warp(warp) => {
            let points = [(left, top), (right, top), (left, bottom), (right, bottom)]
                .map(|(x, y)| warp.forward(x.into(), y.into()).map(|side| side as f32));
            let extreme = |axis: usize, pick: fn(f32, f32) -> f32| {
                points.iter().map(|point| point[axis]).fold(points[0][axis], pick)
            };
            [extreme(0, f32::min), extreme(1, f32::min), extreme(0, f32::max), extreme(1, f32::max)]
        }
    }
}
