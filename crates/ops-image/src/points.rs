//! Applies an image's edits to keypoints, polygons and areas, preserving their dtype.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, Size};

use crate::boxes::{self, Corners, look_normalized};
use crate::masks::EditHistory;
use crate::role::Role;

/// An array, or a list of scalars, as float64.
struct Numbers {
    dtype: DType,
    shape: Shape,
    values: Vec<f64>,
}

/// The number in `value`, if it is a scalar.
pub fn scalar(value: &Value) -> Option<f64> {
    let numbers = Numbers::of(value).filter(|numbers| numbers.shape.is_empty())?;
    Some(numbers.values[0])
}

impl Numbers {
    fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Array(array) => {
                let mut values = vec![0.0; array.shape().iter().product()];
                convert(array.dtype(), array.bytes(), DType::F64, cast_slice_mut(&mut values))
                    .ok()?;
                Some(Self { dtype: array.dtype(), shape: array.shape().into(), values })
            }
            Value::List(items) if !items.is_empty() => {
                let values = items.iter().map(scalar).collect::<Option<_>>()?;
                Some(Self { dtype: DType::F64, shape: [items.len()][..].into(), values })
            }
            _ => None,
        }
    }

    fn into_value(self) -> Result<Value, Fault> {
        let mut buffer = Buffer::zeroed(byte_len(self.dtype, &self.shape))?;
        convert(DType::F64, cast_slice(&self.values), self.dtype, &mut buffer)?;
        Ok(Value::Array(Array::from_buffer(self.dtype, &self.shape, buffer)))
    }
}

/// Rounds to `dtype`. Rounding after every edit keeps fused ops equal to separate ones.
fn rounded(number: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F64 => number,
        DType::F32 => f64::from(number as f32),
        DType::F16 => half::f16::from_f64(number).to_f64(),
        DType::BF16 => half::bf16::from_f64(number).to_f64(),
        _ => number.round(),
    }
}

/// Applies `edit` to a point of an image of `size`.
fn moved([x, y]: [f64; 2], edit: &Edit, size: Size) -> [f64; 2] {
    let [width, height] = [size.width as f64, size.height as f64];
    match edit {
        Edit::Color(_) | Edit::KeepBoxesIn(_) => [x, y],
        Edit::Crop(part) => [x - part.left as f64, y - part.top as f64],
        Edit::Pad(region) => [x - region.left as f64, y - region.top as f64],
        Edit::Resize(to, _) => [x * to.width as f64 / width, y * to.height as f64 / height],
        Edit::FlipHorizontal => [width - x, y],
        Edit::FlipVertical => [x, height - y],
        Edit::Warp(warp) => warp.forward(x, y),
    }
}

/// Transforms one (x, y) or (x, y, visibility). An integer is a pixel index, so its center is used.
fn follow_one(point: &mut [f64], dtype: DType, history: &EditHistory) {
    let center = if dtype.is_float() { 0.0 } else { 0.5 };
    for (edit, size) in history.with_sizes().filter(|(edit, _)| !matches!(edit, Edit::Color(_))) {
        if point.get(2) == Some(&0.0) {
            return;
        }
        let [x, y] = moved([point[0] + center, point[1] + center], edit, size);
        point[0] = rounded(x - center, dtype);
        point[1] = rounded(y - center, dtype);
        let Size { height, width } = edit.size_after(size);
        let is_inside = (0.0..=width as f64).contains(&x) && (0.0..=height as f64).contains(&y);
        if point.len() == 3 && !is_inside {
            point.fill(0.0);
        }
    }
}

/// Applies `history` to the points in the field `name`. Nested lists keep their structure.
pub fn follow(name: &str, value: Value, history: &EditHistory) -> Result<Value, Fault> {
    let wrong_shape = || {
        Fault::fatal(format!(
            "{name:?} moves with the image, and so must be signed numbers with a last axis of \
             (x, y), or for keypoints (x, y, visibility of 0, 1 or 2); reshape it into a NumPy \
             array in a callable, or rename it to \"original_{name}\" to keep it as it is"
        ))
    };
    let Some(mut numbers) = Numbers::of(&value) else {
        return match value {
            Value::Null => Ok(Value::Null),
            Value::List(items) => {
                let items = items.into_iter().map(|item| follow(name, item, history));
                items.collect::<Result<_, _>>().map(Value::List)
            }
            _ => Err(wrong_shape()),
        };
    };
    let is_flagged = |point: &[f64]| [0.0, 1.0, 2.0].contains(&point[2]);
    let has_visibility =
        || Role::of(name) == Some(Role::Keypoints) && numbers.values.chunks(3).all(is_flagged);
    let is_signed =
        numbers.dtype.is_float() || matches!(numbers.dtype, DType::I16 | DType::I32 | DType::I64);
    let len = match numbers.shape.last() {
        _ if numbers.values.is_empty() => return Ok(value),
        Some(2) if is_signed => 2,
        Some(3) if is_signed && has_visibility() => 3,
        _ => return Err(wrong_shape()),
    };
    for point in numbers.values.chunks_exact_mut(len) {
        follow_one(point, numbers.dtype, history);
    }
    numbers.into_value()
}

fn collect_coordinates(value: &Value, coordinates: &mut Vec<f32>) {
    match (Numbers::of(value), value) {
        (Some(Numbers { shape, values, .. }), _) => {
            let points = values.chunks(shape.last().copied().unwrap_or(1).max(1));
            coordinates.extend(points.flat_map(|point| point.iter().take(2)).map(|&at| at as f32));
        }
        (None, Value::List(items)) => {
            items.iter().for_each(|item| collect_coordinates(item, coordinates));
        }
        _ => {}
    }
}

/// Rejects points that are fractions of the image's size.
pub fn check_scale(name: &str, value: &Value) -> Result<(), Fault> {
    let mut coordinates = Vec::new();
    collect_coordinates(value, &mut coordinates);
    coordinates.retain(|at| !at.is_nan());
    if look_normalized(&coordinates) && coordinates.iter().any(|at| at.fract() != 0.0) {
        return Err(boxes::normalized(name));
    }
    Ok(())
}

/// The area of each of `boxes` after `history`: scaled, and reduced by the clipped fraction.
///
/// A value without one number per box means something else, and is left unchanged.
pub fn follow_areas(
    value: Value,
    boxes: &[Corners],
    history: &EditHistory,
) -> Result<Value, Fault> {
    let Some(mut areas) = Numbers::of(&value).filter(|areas| *areas.shape == [boxes.len()]) else {
        return Ok(value);
    };
    for (area, corners) in areas.values.iter_mut().zip(boxes) {
        let mut corners = [*corners];
        for (edit, size) in history.with_sizes().filter(|(edit, _)| !matches!(edit, Edit::Color(_)))
        {
            let [origin, right, down] =
                [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]].map(|point| moved(point, edit, size));
            let scale = (right[0] - origin[0]) * (down[1] - origin[1])
                - (right[1] - origin[1]) * (down[0] - origin[0]);
            let fraction = boxes::kept_fraction(corners[0], edit, size);
            *area = rounded(*area * scale.abs() * f64::from(fraction), areas.dtype);
            boxes::follow(&mut corners, edit, size);
        }
    }
    areas.into_value()
}

/// Converts `numbers` to the dtype of `like`, so that a field keeps the dtype in its schema.
pub fn with_type_of(like: &Value, numbers: Vec<f64>, shape: &[usize]) -> Result<Value, Fault> {
    let dtype = like.as_array().map_or(DType::F32, Array::dtype);
    let values = numbers.into_iter().map(|number| rounded(number, dtype)).collect();
    Numbers { dtype, shape: shape.into(), values }.into_value()
}
