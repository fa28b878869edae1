//! The SanitizeBoundingBoxes op.

use feedline_core::PER_OBJECT;
use feedline_op_kit::prelude::*;

use crate::boxes::{self, Corners};
use crate::field::find_pixels;
use crate::planes::Planes;
use crate::role::{is_boxes, is_points, rank};

define_op! {
    /// Drops boxes that are too small or extend past the image, with their labels, masks and
    /// keypoints.
    ///
    /// It keeps the same boxes as torchvision, and may come before or after `Normalize`. Dropped
    /// boxes are counted as `boxes_dropped` in the loader's statistics.
    ///
    /// In Python: `ops.SanitizeBoundingBoxes(drop_crowds=True)`
    SanitizeBoundingBoxes() {
        /// The minimum width and height, in pixels.
        min_size: f64 = 1.0,
        /// The minimum area.
        min_area: f64 = 1.0,
        /// Whether to also drop the boxes flagged in the field `iscrowd`.
        drop_crowds: bool = false,
        /// Fields with one entry per box, besides `labels`, `masks`, `iscrowd` and `area`.
        per_box: Option<OneOrMany<String>> = None,
        /// The image (default: the only one).
        field: Option<String> = None,
    }
}

struct Sanitizer {
    op: SanitizeBoundingBoxes,
    image: usize,
    boxes: usize,
    /// Whether the format of the boxes still has to be checked.
    checks_layout: bool,
    crowds: Option<usize>,
    others: Vec<(usize, Name)>,
    /// Lists of points, which may have an entry for each box.
    lists: Vec<usize>,
}

impl Behaviour for SanitizeBoundingBoxes {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        ensure(self.min_size >= 0.0 && self.min_area >= 0.0, || {
            "min_size and min_area must be at least 0".into()
        })
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let image = find_pixels(schema, self.field.as_deref())?;
        let boxes =
            schema.fields.iter().position(is_boxes).map_or_else(|| schema.require("boxes"), Ok)?;
        let named = self.per_box.iter().flat_map(OneOrMany::as_slice);
        let named: Vec<usize> = named.map(|name| schema.require(name)).collect::<Result<_>>()?;
        // Limits below one pixel are meant for boxes from 0 to 1.
        let checks_layout =
            schema.fields[boxes].kind != Kind::Boxes && self.min_size.max(self.min_area) >= 1.0;
        let mut others = Vec::new();
        let mut lists = Vec::new();
        for (at, field) in schema.fields.iter_mut().enumerate() {
            if at == boxes {
                *field =
                    Field::ragged(field.name.clone(), Kind::Boxes, DType::F32, &[None, Some(4)]);
            } else if named.contains(&at)
                || PER_OBJECT.contains(&&*field.name)
                || (field.kind == Kind::Mask || is_points(field)) && rank(field) == Some(3)
                || field.classes.is_some() && field.shape.as_deref() == Some(&[None])
            {
                match field.shape.as_deref_mut() {
                    Some([count, ..]) => *count = None,
                    None if matches!(field.kind, Kind::Object | Kind::Unknown) => {}
                    _ => {
                        let name = &field.name;
                        let found = field.type_name();
                        return Err(Error::Argument(format!(
                            "{name:?} must have an entry for each box, but is {found}"
                        )));
                    }
                }
                others.push((at, field.name.clone()));
            } else if is_points(field) && field.kind == Kind::Object {
                lists.push(at);
            }
        }
        let crowds = schema.position("iscrowd").filter(|_| self.drop_crowds);
        let op = self.clone();
        let sanitizer = Sanitizer { op, image, boxes, checks_layout, crowds, others, lists };
        Ok(Binding::Joint(Box::new(sanitizer)))
    }
}

/// The entries of `value` for which `keep` is true.
fn filtered(value: Value, keep: &[bool]) -> Result<Value, Fault> {
    let kept = || (0..keep.len()).filter(|&at| keep[at]);
    match value {
        Value::Array(array) if array.shape().first() == Some(&keep.len()) => {
            if !keep.contains(&false) {
                return Ok(Value::Array(array));
            }
            let dtype = array.dtype();
            let mut shape = Shape::from(array.shape());
            let len = array.bytes().len() / keep.len();
            let mut buffer =
                array.try_into_buffer().or_else(|shared| Buffer::copy_of(shared.bytes()))?;
            for (to, from) in kept().enumerate().filter(|(to, from)| to != from) {
                buffer.copy_within(from * len..(from + 1) * len, to * len);
            }
            shape[0] = kept().count();
            Ok(Value::Array(Array::from_buffer(dtype, &shape, buffer)))
        }
        Value::List(items) if items.len() == keep.len() => Ok(Value::List(
            items.into_iter().zip(keep).filter_map(|(item, keep)| keep.then_some(item)).collect(),
        )),
        Value::Null => Ok(Value::Null),
        _ => Err(Fault::bad_data(format!(
            "it must have an entry for each of the {} boxes",
            keep.len()
        ))),
    }
}

fn is_set(flags: &Value, at: usize) -> bool {
    let is_nonzero = |bytes: &[u8]| bytes.iter().any(|&byte| byte != 0);
    match flags {
        Value::Array(all) => {
            all.shape().first().is_some_and(|&len| at < len) && is_nonzero(all.view().row(at).bytes)
        }
        Value::List(all) => {
            all.get(at).and_then(Value::as_array).is_some_and(|flag| is_nonzero(flag.bytes()))
        }
        _ => false,
    }
}

impl JointKernel for Sanitizer {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let planes = peek(fields, self.image, |image| {
            image.as_array().and_then(|array| Planes::of(array.dtype(), array.shape()))
        })?;
        let size = planes.ok_or_else(|| Fault::bad_data("the image has no pixels"))?.size;
        let mut corners =
            boxes::read(&take_loaded(fields, self.boxes)?).map_err(|fault| fault.about("boxes"))?;
        if self.checks_layout {
            boxes::check_layout("boxes", &corners)?;
        }
        let is_valid = |corners @ &[left, top, right, bottom]: &Corners| {
            let width = f64::from(right - left);
            let height = f64::from(bottom - top);
            width.min(height) >= self.op.min_size
                && width * height >= self.op.min_area
                && corners.iter().all(|&side| side >= 0.0)
                && right <= size.width as f32
                && bottom <= size.height as f32
        };
        let mut keep: Vec<bool> = corners.iter().map(is_valid).collect();
        if let Some(field) = self.crowds {
            let flags = take_loaded(fields, field)?;
            keep.iter_mut().enumerate().for_each(|(at, keep)| *keep &= !is_set(&flags, at));
            fields.put(field, flags);
        }
        for (field, name) in &self.others {
            let value =
                filtered(take_loaded(fields, *field)?, &keep).map_err(|fault| fault.about(name))?;
            fields.put(*field, value);
        }
        for &field in &self.lists {
            let value = take_loaded(fields, field)?;
            let is_per_box = matches!(&value, Value::List(items) if items.len() == keep.len());
            fields.put(field, if is_per_box { filtered(value, &keep)? } else { value });
        }
        let mut kept = keep.iter();
        corners.retain(|_| kept.next() == Some(&true));
        cx.meter.count("boxes_dropped", (keep.len() - corners.len()) as u64);
        fields.put(self.boxes, Value::array(corners.as_flattened(), &[corners.len(), 4])?);
        Ok(())
    }
}
