//! Searches a value for coordinates and masks that ops cannot transform, such as `objects.bbox`.

use feedline_core::Value;

use crate::role::{CONTAINERS, Role, is_box_side};

/// The error for coordinates at `path` within the field `name`, with the fix.
pub fn advice(name: &str, path: &str) -> String {
    format!(
        "{path:?} would no longer fit the image, and its layout is not known. To move boxes, give \
         them as a field \"boxes\" of N × 4 (left, top, right, bottom) in pixels, and remove \
         {name:?}: rename it if it has that layout, or else convert it in a callable. To keep it \
         as it is, rename it to \"original_{name}\""
    )
}

pub fn encoded_mask(name: &str) -> String {
    format!(
        "{name:?} must move with the image, but is still an image file; decode it first with \
         DecodeImage(\"INDEX\", field={name:?}), or rename it if it is not a mask"
    )
}

/// The reason, if any, why the field `name` cannot stay unchanged when the image is transformed.
pub fn problem_with(name: &str, value: &Value) -> Option<String> {
    let is_mask = Role::of(name) == Some(Role::Mask);
    match value {
        Value::Bytes(bytes)
            if is_mask && image::guess_format(bytes).is_ok() && is_binary(bytes) =>
        {
            Some(encoded_mask(name))
        }
        Value::Text(text) if is_mask && image::ImageFormat::from_path(text).is_ok() => {
            Some(format!(
                "{name:?} must move with the image, but is still a path; put ReadFile(field={name:?}) \
                 and DecodeImage(\"INDEX\", field={name:?}) first, or rename it if it is not a mask"
            ))
        }
        _ => coordinates(name, value).map(|path| advice(name, &path)),
    }
}

/// A class name such as "BMW" starts with the magic bytes of an image format.
fn is_binary(bytes: &[u8]) -> bool {
    std::str::from_utf8(bytes).is_err()
}

/// The path of the first coordinates within the field `name`.
pub fn coordinates(name: &str, value: &Value) -> Option<String> {
    let is_metadata = matches!(name, "json" | "meta" | "metadata");
    let is_container = matches!(value, Value::Object(_)) && CONTAINERS.contains(&name);
    if is_container { Some(name.into()) } else { search(name, value, is_metadata) }
}

/// In general metadata, a qualified key such as `face_bboxes` does not count as an annotation.
fn search(key: &str, value: &Value, is_metadata: bool) -> Option<String> {
    let is_qualified = key.contains('_') && !key.starts_with("gt_") && !key.starts_with("bounding");
    if !(is_metadata && is_qualified) && holds_geometry(key, value) {
        return Some(key.into());
    }
    within(value, is_metadata).map(|path| format!("{key}.{path}"))
}

fn within(value: &Value, is_metadata: bool) -> Option<String> {
    match value {
        Value::Map(items) => items.iter().find_map(|(key, item)| search(key, item, is_metadata)),
        Value::List(items) => items.iter().find_map(|item| within(item, is_metadata)),
        _ => None,
    }
}

fn holds_geometry(key: &str, value: &Value) -> bool {
    let Some(role) = Role::of(key) else { return false };
    let is_coordinates = role.is_coordinates() || key == "segmentation";
    let has_coordinates = |text: &str| match is_coordinates {
        true => numbers_in(text).nth(1).is_some(),
        false => is_yolo(text) || text.contains("<bndbox>") || text.contains("\"bbox\""),
    };
    match value {
        Value::Text(text) => has_coordinates(text),
        Value::Bytes(bytes) => std::str::from_utf8(bytes).map_or(true, has_coordinates),
        Value::Object(_) => is_coordinates,
        _ if is_coordinates => depth(value, true) >= Some(usize::from(!is_box_side(key))),
        _ => depth(value, false) >= Some(2),
    }
}

/// How deeply numbers are nested in it. `None` if it has none.
fn depth(value: &Value, enters_maps: bool) -> Option<usize> {
    let deeper = |item: &Value| Some(depth(item, enters_maps)? + 1);
    match value {
        Value::Array(array) if !array.bytes().is_empty() => Some(array.shape().len()),
        Value::List(items) => items.iter().find_map(deeper),
        Value::Map(items) if enters_maps => items.iter().find_map(|(_, item)| deeper(item)),
        _ => None,
    }
}

fn numbers_in(text: &str) -> impl Iterator<Item = f64> {
    let words = text.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    words.filter_map(|word| word.parse().ok())
}

/// Whether its first line is a class and four or more fractions.
fn is_yolo(text: &str) -> bool {
    let mut words = text.trim_start().lines().next().unwrap_or_default().split_whitespace();
    let has_class = words.next().is_some_and(|class| class.parse::<f64>().is_ok());
    let is_fraction = |word: &&str| word.contains('.') && word.parse::<f64>().is_ok();
    has_class && words.clone().count() >= 4 && words.any(|word| is_fraction(&word))
}
