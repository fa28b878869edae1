//! Finds the fields that must be transformed with an op's images, and rejects an op that would
//! leave one misaligned.

use feedline_core::{DType, Error, Field, Kind, Name, Result, Schema, ensure};

use crate::inspect;
use crate::role::{
    Role, depends_on_geometry, has_pixels, is_ambiguous_boxes, is_boxes, is_exempt, is_mask,
    is_per_pixel, is_points, is_primary_image,
};

/// A field's position and name.
pub type Named = (usize, Name);

/// How an op's fields were chosen.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// Without `field=`.
    Default(usize),
    /// By `field="x"`.
    One(usize),
    /// By `field=[...]`: all the listed fields, and the masks among them.
    List { fields: &'a [usize], masks: &'a [usize] },
}

/// The annotations of an op's images. They do not depend on the op, so that ops can fuse.
#[derive(Default, PartialEq)]
pub struct Annotations {
    pub boxes: Vec<Named>,
    pub points: Vec<Named>,
    pub masks: Vec<Named>,
    /// The field with the area of each box in the first box field.
    pub area: Option<usize>,
    /// The fields whose values must be searched for annotations that cannot be transformed.
    pub inspected: Vec<Named>,
}

impl Selection<'_> {
    pub fn single(field: usize, wanted: Option<&str>) -> Self {
        if wanted.is_some() { Self::One(field) } else { Self::Default(field) }
    }

    fn fields(&self) -> &[usize] {
        match self {
            Self::Default(field) | Self::One(field) => std::slice::from_ref(field),
            Self::List { fields, .. } => fields,
        }
    }

    fn others<'s>(&self, schema: &'s Schema) -> impl Iterator<Item = &'s Field> {
        let fields = schema.fields.iter().enumerate();
        fields.filter(|(at, _)| !self.fields().contains(at)).map(|(_, field)| field)
    }

    /// Whether it includes the image that the sample's annotations describe.
    pub fn has_main_image(&self, schema: &Schema) -> bool {
        let mut selected = self.fields().iter().map(|&at| &schema.fields[at]);
        matches!(self, Self::Default(_))
            || selected.clone().any(is_called_image)
            || selected.any(|field| !is_mask(field)) && !self.others(schema).any(is_primary_image)
    }

    fn names(&self, schema: &Schema) -> String {
        let names = self.fields().iter().map(|&at| format!("{:?}", schema.fields[at].name));
        names.collect::<Vec<_>>().join(", ")
    }
}

fn is_called_image(field: &Field) -> bool {
    matches!(&*field.name, "image" | "video")
}

/// Whether only its value can tell if it holds coordinates or a mask.
fn needs_inspection(field: &Field) -> bool {
    match (field.kind, Role::of(&field.name)) {
        (Kind::Object, _) => !is_exempt(&field.name),
        (Kind::Text | Kind::Bytes, Some(role)) => role == Role::Mask || role.is_coordinates(),
        _ => is_ambiguous_boxes(field),
    }
}

impl Annotations {
    /// The annotations of the fields `images`, which are part of `selection`.
    pub fn find(schema: &Schema, images: &[usize], selection: Selection<'_>) -> Self {
        let has_main = selection.has_main_image(schema);
        let mut found = Self::default();
        for (at, field) in schema.fields.iter().enumerate() {
            if images.contains(&at) || !(has_main || selection.fields().contains(&at)) {
                continue;
            }
            let is_listed_mask =
                matches!(selection, Selection::List { masks, .. } if masks.contains(&at));
            let list = match field {
                _ if is_boxes(field) => &mut found.boxes,
                _ if is_listed_mask || is_mask(field) => &mut found.masks,
                _ if is_points(field) => &mut found.points,
                _ if needs_inspection(field) => &mut found.inspected,
                _ => continue,
            };
            list.push((at, field.name.clone()));
        }
        found.area = schema.position("area").filter(|_| !found.boxes.is_empty());
        found
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Checks that they can follow a geometric op, and updates their descriptions in `schema`.
    pub fn describe_transformed(
        &self,
        schema: &mut Schema,
        selection: Selection<'_>,
        has_flip: bool,
        sides: [Option<usize>; 2],
    ) -> Result<()> {
        check_owner(schema, selection)?;
        if selection.has_main_image(schema) {
            let mut masks =
                selection.others(schema).filter(|field| field.kind == Kind::EncodedImage);
            masks.find(|field| is_mask_name(field)).map_or(Ok(()), |field| Err(encoded(field)))?;
        }
        for (at, name) in &self.inspected {
            ensure(!is_ambiguous_boxes(&schema.fields[*at]), || inspect::advice(name, name))?;
        }
        for (_, name) in self.points.iter().filter(|_| has_flip) {
            ensure(Role::of(name) != Some(Role::Keypoints), || {
                format!(
                    "a flip must also swap the left and right ones among {name:?}, and their order \
                     is not known; flip in a callable, or rename the field to \"points\" if none \
                     has a side"
                )
            })?;
        }
        self.boxes.iter().try_for_each(|(at, _)| describe_boxes(&mut schema.fields[*at]))?;
        self.masks.iter().try_for_each(|(at, _)| describe_mask(&mut schema.fields[*at], sides))
    }
}

fn is_mask_name(field: &Field) -> bool {
    Role::of(&field.name) == Some(Role::Mask)
}

fn encoded(Field { name, .. }: &Field) -> Error {
    Error::Argument(inspect::encoded_mask(name))
}

/// Refuses to guess which of several images the annotations describe.
fn check_owner(schema: &Schema, selection: Selection<'_>) -> Result<()> {
    let is_explicit = match selection {
        Selection::List { fields, .. } => {
            fields.len() == 1 || fields.iter().any(|&at| depends_on_geometry(&schema.fields[at]))
        }
        _ => false,
    };
    if is_explicit || selection.has_main_image(schema) || schema.fields.iter().any(is_called_image)
    {
        return Ok(());
    }
    let follows = |field: &&Field| {
        is_boxes(field) || is_points(field) || is_mask(field) || is_ambiguous_boxes(field)
    };
    let Some(Field { name, .. }) = selection.others(schema).find(follows) else { return Ok(()) };
    let selected = selection.names(schema);
    Err(Error::Argument(format!(
        "it is not clear which image of {schema} {name:?} describes; pass field=[{selected}, {name:?}] \
         to move it too, or rename its image to \"image\""
    )))
}

/// The properties of a geometric op that decide whether it can misalign fields.
#[derive(Clone, Copy)]
pub struct GeometricOp {
    pub is_random: bool,
    /// Whether every pixel keeps its relative position.
    pub only_resizes: bool,
}

/// Rejects an op without `field=[...]` that would misalign two fields with pixels.
pub fn check_single(schema: &Schema, selection: Selection<'_>, op_kind: GeometricOp) -> Result<()> {
    let field = &schema.fields[selection.fields()[0]];
    let name = &field.name;
    let is_default = matches!(selection, Selection::Default(_));
    let image = selection.others(schema).find(|other| is_primary_image(other));
    let behind = match image {
        Some(Field { name: image, .. }) if !is_default && is_per_pixel(field) => {
            ensure(!is_mask(field) || op_kind.only_resizes, || {
                format!(
                    "{name:?} moves with {image:?} under every op on that, so this would misalign \
                     them; leave this op out, or pass field=[{name:?}] to move the mask alone"
                )
            })?;
            op_kind.is_random.then_some(image)
        }
        Some(image) if !is_default && is_called_image(image) && !is_called_image(field) => None,
        _ => {
            let is_behind = |other: &&Field| match other {
                _ if is_mask(other) || other.kind == Kind::EncodedImage && is_mask_name(other) => {
                    false
                }
                _ if is_per_pixel(other) => is_default || op_kind.is_random,
                _ => is_default && op_kind.is_random && may_be_aligned(field, other),
            };
            selection.others(schema).find(is_behind).map(|other| &other.name)
        }
    };
    behind.map_or(Ok(()), |other| {
        Err(Error::Argument(format!(
            "it would move {name:?} and leave {other:?} as it is; pass field=[{name:?}, {other:?}] \
             to transform both alike, or field=[{name:?}] if they are independent"
        )))
    })
}

/// Whether `other` is a second image, or an array with the height and width of `image`.
fn may_be_aligned(image: &Field, other: &Field) -> bool {
    let sides = super::field::sides(image);
    let has_sides = |shape: &Vec<Option<usize>>| shape.windows(2).any(|pair| pair == sides);
    let is_as_large = !sides.contains(&None) && other.shape.as_ref().is_some_and(has_sides);
    let is_image = has_pixels(other) && !is_exempt(&other.name) && !depends_on_geometry(other);
    is_image && (other.kind == Kind::EncodedImage || is_as_large)
}

fn must_be(field: &Field, needed: &str) -> Error {
    let name = &field.name;
    Error::Argument(format!(
        "{name:?} moves with the image, and so must be {needed}, but is {}; \
         convert it first, or rename it if it is something else",
        field.type_name()
    ))
}

fn describe_boxes(field: &mut Field) -> Result<()> {
    let count = match (field.kind, &field.shape) {
        (Kind::Unknown, None) => return Ok(()),
        (Kind::Object, None) => None,
        (_, Some(shape)) => shape.first().copied().flatten(),
        _ => return Err(must_be(field, "N × 4 numbers")),
    };
    let nullable = field.nullable;
    *field = Field::ragged(field.name.clone(), Kind::Boxes, DType::F32, &[count, Some(4)]);
    field.nullable = nullable;
    Ok(())
}

/// The height and the width in the shape of a mask.
pub fn mask_sides(field: &mut Field) -> Option<&mut [Option<usize>; 2]> {
    let shape = field.shape.as_deref_mut()?;
    let has_colors = &*field.name != "masks"
        && shape.len() == 3
        && (field.kind == Kind::Image || matches!(shape[2], Some(1..=4)));
    if has_colors { shape.first_chunk_mut() } else { shape.last_chunk_mut() }
}

/// Sets a mask's height and width in the schema.
pub fn describe_mask(field: &mut Field, sides: [Option<usize>; 2]) -> Result<()> {
    if let Some(old) = mask_sides(field) {
        *old = sides;
        return Ok(());
    }
    match field.kind {
        Kind::Unknown | Kind::Image | Kind::Mask => Ok(()),
        Kind::EncodedImage | Kind::Bytes => Err(encoded(field)),
        _ => Err(must_be(field, "an array that ends in height × width")),
    }
}
