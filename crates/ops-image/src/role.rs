//! Classifies a sample's fields as images, masks, boxes and so on, by name and type.

use feedline_core::{DType, Field, Kind};

/// Field names that are assumed to hold annotations when their values cannot be inspected.
pub const CONTAINERS: [&str; 7] =
    ["objects", "annotations", "anns", "instances", "detections", "target", "targets"];

/// What a name says of a field's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A class for each pixel.
    Mask,
    /// A measurement for each pixel, which colour ops must not change.
    Depth,
    /// A direction or a distance in the image plane for each pixel.
    Vectors,
    /// A prediction target, which may be an image or a mask.
    Target,
    Boxes,
    /// Points that come in left and right pairs.
    Keypoints,
    Points,
}

/// Words that may follow the one that gives the role, as in `depth_map` or `seg.png`.
fn is_suffix(word: &str) -> bool {
    matches!(word, "map" | "maps" | "image" | "img" | "norm" | "normalized" | "2d" | "xy")
        || matches!(word, "xyxy" | "xywh" | "cxcywh")
        || matches!(word, "png" | "jpg" | "tif" | "tiff" | "npy" | "json" | "txt" | "xml")
        || word.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether the name says that the field describes the original image, and so is left as it is.
pub fn is_exempt(name: &str) -> bool {
    ["_", "orig_", "original_"].iter().any(|prefix| name.starts_with(prefix))
}

/// Whether the name is that of one number of a box.
pub fn is_box_side(name: &str) -> bool {
    ["xmin", "x_min"].iter().any(|side| name.eq_ignore_ascii_case(side))
}

impl Role {
    /// The role that the last significant word of `name` gives.
    pub fn of(name: &str) -> Option<Self> {
        if is_exempt(name) {
            return None;
        }
        if is_box_side(name) {
            return Some(Self::Boxes);
        }
        if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return Self::of(&name.to_ascii_lowercase());
        }
        let mut words = name.rsplit(['_', '.', '-', '/', ' ']).filter(|word| !is_suffix(word));
        let word = words.next()?.trim_end_matches(|letter: char| letter.is_ascii_digit());
        if let Some("attention" | "loss" | "padding" | "token" | "text" | "action") = words.next() {
            return None;
        }
        Some(match word {
            "mask" | "masks" | "label" | "labels" | "annotation" | "annotations" | "seg"
            | "segmentation" | "segmentations" | "segmap" | "semantic" | "panoptic" | "trimap" => {
                Self::Mask
            }
            "depth" | "alpha" | "matte" | "heatmap" | "heatmaps" | "density" => Self::Depth,
            "flow" | "normal" | "normals" | "disparity" => Self::Vectors,
            "target" | "targets" | "gt" | "truth" | "groundtruth" => Self::Target,
            "box" | "boxes" | "bbox" | "bboxes" | "bndbox" | "rboxes" | "rects" | "obb"
            | "yolo" => Self::Boxes,
            "keypoint" | "keypoints" | "kpts" | "landmarks" => Self::Keypoints,
            "points" | "polygon" | "polygons" => Self::Points,
            _ => return None,
        })
    }

    /// Whether it holds coordinates instead of a value for each pixel.
    pub fn is_coordinates(self) -> bool {
        matches!(self, Self::Boxes | Self::Keypoints | Self::Points)
    }
}

/// The number of axes, if it is an array.
pub fn rank(field: &Field) -> Option<usize> {
    field.shape.as_ref().map(Vec::len)
}

/// Whether it is an image, an image file, or an array that is more than one row.
pub fn has_pixels(field: &Field) -> bool {
    let long_axes = field.shape.iter().flatten().filter(|&&side| side != Some(1)).count();
    matches!(field.kind, Kind::Image | Kind::EncodedImage | Kind::Mask)
        || long_axes > 1 && !is_yolo_table(field)
}

/// Whether it is YOLO labels: a class and four fractions in each row.
fn is_yolo_table(field: &Field) -> bool {
    matches!(&*field.name, "label" | "labels" | "target" | "targets")
        && matches!(field.shape.as_deref(), Some([_, Some(5)]))
        && matches!(field.dtype, Some(DType::F32 | DType::F64))
}

/// Whether it is boxes in a known format.
pub fn is_boxes(field: &Field) -> bool {
    &*field.name == "boxes" || field.kind == Kind::Boxes && !is_exempt(&field.name)
}

pub fn is_points(field: &Field) -> bool {
    matches!(Role::of(&field.name), Some(Role::Keypoints | Role::Points))
        && (field.kind == Kind::Object || rank(field) > Some(0))
}

/// Whether it is a mask that follows its image without being listed.
pub fn is_mask(field: &Field) -> bool {
    matches!(&*field.name, "mask" | "masks") || field.kind == Kind::Mask && !is_exempt(&field.name)
}

/// Whether it is resampled as a mask when an op names it.
pub fn is_label_map(field: &Field) -> bool {
    let could_be = has_pixels(field) || matches!(field.kind, Kind::Bytes | Kind::Unknown);
    is_mask(field) || could_be && Role::of(&field.name) == Some(Role::Mask)
}

/// Whether it is an annotation. That is the default image only if there is no other candidate.
pub fn is_annotation(field: &Field) -> bool {
    is_boxes(field) || is_points(field) || is_label_map(field)
}

/// Whether it is coordinates in a format that only the user knows.
pub fn is_ambiguous_boxes(field: &Field) -> bool {
    let is_numbers = rank(field).is_some_and(|rank| rank > 0 || is_box_side(&field.name));
    let is_polygon = &*field.name == "segmentation" && rank(field) == Some(1);
    is_polygon
        || is_yolo_table(field)
        || is_numbers && !is_boxes(field) && Role::of(&field.name) == Some(Role::Boxes)
}

/// Whether it has a value for each pixel of the image, by its name or as a mask.
pub fn is_per_pixel(field: &Field) -> bool {
    match Role::of(&field.name) {
        _ if is_mask(field) => true,
        Some(Role::Mask) => has_pixels(field),
        Some(role) => !role.is_coordinates() && (has_pixels(field) || field.kind == Kind::Bytes),
        None => false,
    }
}

/// Whether it is known to become wrong if the image is transformed without it.
pub fn depends_on_geometry(field: &Field) -> bool {
    is_boxes(field) || is_points(field) || is_ambiguous_boxes(field) || is_per_pixel(field)
}

/// Like `depends_on_geometry`, for an op that sees no values: lists and dicts are judged by name.
pub fn may_depend_on_geometry(field: &Field) -> bool {
    let is_container =
        CONTAINERS.contains(&&*field.name) || Role::of(&field.name) == Some(Role::Boxes);
    depends_on_geometry(field) || field.kind == Kind::Object && is_container
}

/// Whether it is an image or a clip in its own right.
pub fn is_primary_image(field: &Field) -> bool {
    let is_image = matches!(field.kind, Kind::Image | Kind::EncodedImage | Kind::Frames)
        || rank(field) > Some(2);
    matches!(&*field.name, "image" | "video")
        || is_image && !depends_on_geometry(field) && !is_exempt(&field.name)
}

#[cfg(test)]
mod tests {
    use super::Role;

    #[test]
    fn the_last_significant_word_gives_the_role() {
        for (name, role) in [
            ("gt_boxes", Some(Role::Boxes)),
            ("seg.png", Some(Role::Mask)),
            ("Depth_Map", Some(Role::Depth)),
            ("mask2", Some(Role::Mask)),
            ("attention_mask", None),
            ("mask_path", None),
            ("original_bbox", None),
            ("image", None),
        ] {
            assert_eq!(Role::of(name), role, "{name}");
        }
    }
}
