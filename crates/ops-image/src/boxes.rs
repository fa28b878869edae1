//! Bounding boxes, and how each edit transforms them.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, Rect, Size};

/// Left, top, right and bottom, in pixels.
pub type Corners = [f32; 4];

/// Reads boxes from an N × 4 array, or from a list of four-element items.
pub fn read(value: &Value) -> Result<Vec<Corners>, Fault> {
    let wrong_shape =
        || Fault::bad_data("they must be an array of N × 4 numbers: left, top, right, bottom");
    let of_array = |array: &Array, count: usize| {
        let mut boxes = vec![[0.0f32; 4]; count];
        convert(array.dtype(), array.bytes(), DType::F32, cast_slice_mut(&mut boxes))?;
        Ok::<_, Fault>(boxes)
    };
    let number = |value: &Value| {
        let array = value.as_array().filter(|array| array.shape().is_empty());
        array.map(|array| array.dtype().read_f32(array.bytes())).ok_or_else(wrong_shape)
    };
    let one = |item: &Value| match item {
        Value::Array(array) if array.shape() == [4] => Ok(of_array(array, 1)?[0]),
        Value::List(four) if let [a, b, c, d] = &four[..] => {
            Ok([number(a)?, number(b)?, number(c)?, number(d)?])
        }
        _ => Err(wrong_shape()),
    };
    let boxes = match value {
        Value::Array(array) => match *array.shape() {
            [count, 4] | [count @ 0, ..] => of_array(array, count)?,
            _ => return Err(wrong_shape()),
        },
        Value::List(items) => items.iter().map(one).collect::<Result<_, _>>()?,
        _ => return Err(wrong_shape()),
    };
    match boxes.iter().position(|corners| corners.iter().any(|side| !side.is_finite())) {
        Some(at) => Err(Fault::bad_data(format!("box {at} is {:?}", boxes[at]))),
        None => Ok(boxes),
    }
}

/// Whether `coordinates` are fractions of the image size. Rounding may take one slightly past 1.
pub fn look_normalized(coordinates: &[f32]) -> bool {
    coordinates.iter().all(|at| at.abs() <= 1.05) && coordinates.iter().any(|&at| at > 0.0)
}

pub fn normalized(name: &str) -> Fault {
    Fault::bad_data(format!(
        "{name:?} are all from 0 to 1, and so are normalised, but they must be in pixels; multiply \
         them by the image's width and height in a callable first, and normalise them last"
    ))
}

/// Rejects boxes that are clearly not (left, top, right, bottom) in pixels.
pub fn check_layout(name: &str, boxes: &[Corners]) -> Result<(), Fault> {
    if look_normalized(boxes.as_flattened()) {
        return Err(normalized(name));
    }
    let inverted = boxes.iter().filter(|sides| sides[2] < sides[0] || sides[3] < sides[1]).count();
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

/// The fraction of a box's area that is still inside the image after `edit`.
pub fn kept_fraction(corners: Corners, edit: &Edit, size: Size) -> f32 {
    match area(&unclipped(corners, edit, size)) {
        0.0 => 0.0,
        whole => area(&moved(corners, edit, size)) / whole,
    }
}

pub fn center_is_in(&[left, top, right, bottom]: &Corners, region: Rect) -> bool {
    let [x0, y0, x1, y1] = corners_of(region);
    let x = 0.5 * (left + right);
    let y = 0.5 * (top + bottom);
    x0 < x && x < x1 && y0 < y && y < y1
}

pub fn corners_of(Rect { top, left, size }: Rect) -> Corners {
    [left, top, left + size.width, top + size.height].map(|side| side as f32)
}

pub fn intersection_over_union(a: &Corners, b: &Corners) -> f32 {
    let shared = area(&[a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}

/// Applies `edit` to the boxes of an image of `size`, and clips them to the new image.
#[inline]
pub fn follow(boxes: &mut [Corners], edit: &Edit, size: Size) {
    for corners in boxes {
        *corners = moved(*corners, edit, size);
    }
}

fn moved(corners: Corners, edit: &Edit, size: Size) -> Corners {
    let result @ [left, top, right, bottom] = unclipped(corners, edit, size);
    if matches!(edit, Edit::Color(_) | Edit::KeepBoxesIn(_)) {
        return result;
    }
    let Size { height, width } = edit.size_after(size);
    let x = |x: f32| x.clamp(0.0, width as f32);
    let y = |y: f32| y.clamp(0.0, height as f32);
    [x(left), y(top), x(right), y(bottom)]
}

fn unclipped(corners @ [left, top, right, bottom]: Corners, edit: &Edit, size: Size) -> Corners {
    let sides = |size: Size| (size.width as f32, size.height as f32);
    let (width, height) = sides(size);
    let (new_width, new_height) = sides(edit.size_after(size));
    let shifted = |x: f32, y: f32| [left - x, top - y, right - x, bottom - y];
    match edit {
        Edit::KeepBoxesIn(region) if !center_is_in(&corners, *region) => [0.0; 4],
        Edit::Color(_) | Edit::KeepBoxesIn(_) => corners,
        Edit::Crop(part) => shifted(part.left as f32, part.top as f32),
        Edit::Pad(region) => shifted(region.left as f32, region.top as f32),
        Edit::Resize(..) => {
            let x = new_width / width;
            let y = new_height / height;
            [left * x, top * y, right * x, bottom * y]
        }
        Edit::FlipHorizontal => [width - right, top, width - left, bottom],
        Edit::FlipVertical => [left, height - bottom, right, height - top],
        // An empty box must not gain an area by being rotated.
        Edit::Warp(_) if right <= left || bottom <= top => [0.0; 4],
        Edit::Warp(warp) => {
            let points = [(left, top), (right, top), (left, bottom), (right, bottom)]
                .map(|(x, y)| warp.forward(x.into(), y.into()).map(|side| side as f32));
            let extreme = |axis: usize, pick: fn(f32, f32) -> f32| {
                points.iter().map(|point| point[axis]).fold(points[0][axis], pick)
            };
            [extreme(0, f32::min), extreme(1, f32::min), extreme(0, f32::max), extreme(1, f32::max)]
        }
    }
}
