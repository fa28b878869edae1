//! `field=[a, b]`: any image op on several fields, with the same random parameters.
//!
//! The op is bound to each image separately, at the same position in the pipeline. So each gets the
//! same RNG, and no op has to handle lists.

use std::any::Any;
use std::sync::Arc;

use delegate::delegate;
use feedline_core::Step;
use feedline_op_kit::prelude::*;
use serde_json::{Value as Json, json};

use crate::OPS;
use crate::annotated::{self, ImageField};
use crate::annotations::{Selection, mask_sides};
use crate::chain::Chain;
use crate::crop::{CenterCrop, RandomCrop};
use crate::decode::DecodeImage;
use crate::erase::{self, Eraser};
use crate::field::sides;
use crate::mask_ops::{self, MaskDecoder};
use crate::role::{Role, is_ambiguous_boxes, is_boxes, is_label_map, is_points, rank};

/// An image op on several fields with the same random parameters: Python's `field=[a, b]`.
///
/// A listed mask is decoded as class numbers and resampled by nearest neighbour, and colour ops
/// leave it unchanged.
#[derive(Clone, Debug)]
pub struct Together {
    /// The op without a field.
    op: Arc<dyn Op>,
    /// Each field, with a copy of the op that names only that field.
    fields: Vec<(String, Arc<dyn Op>)>,
}

impl Together {
    /// `op` on all of `fields`. It fails if `op` is not an image op, or a field is listed twice.
    pub fn new<S: Into<String>>(
        op: impl Into<Step>,
        fields: impl IntoIterator<Item = S>,
    ) -> Result<Self> {
        let step = op.into();
        let not_image_op = || Error::Argument(format!("{} is not an image op", step.name()));
        let Step::Op(op) = &step else { return Err(not_image_op()) };
        let entry = OPS.iter().find(|entry| entry.name == op.name() && entry.takes_field_lists);
        let entry = entry.ok_or_else(not_image_op)?;
        let names: Vec<String> = fields.into_iter().map(Into::into).collect();
        let repeats = (1..names.len()).any(|at| names[..at].contains(&names[at]));
        if names.is_empty() || repeats {
            let problem = format!("field must list one or more different names, not {names:?}");
            return Err(Error::Argument(problem).about(op.name()));
        }
        let on = |field: Option<&str>| {
            let Json::Object(mut params) = op.params() else { unreachable!("an op is a struct") };
            params.insert("field".into(), json!(field));
            if op.name() == DecodeImage::NAME && field.and_then(Role::of) == Some(Role::Mask) {
                params.insert("mode".into(), json!("INDEX"));
            }
            match (entry.make)(params)? {
                Step::Op(op) => Ok::<_, Error>(op),
                _ => unreachable!("the registry makes ops"),
            }
        };
        let fields = names.into_iter().map(|name| on(Some(&name)).map(|op| (name, op)));
        Ok(Self { op: on(None)?, fields: fields.collect::<Result<_>>()? })
    }

    /// Whether `field` is a mask, given that the main listed image is `first`.
    fn is_mask(field: &Field, first: &Field) -> bool {
        let is_integer = !field.dtype.is_some_and(DType::is_float);
        let holds_classes = match Role::of(&field.name) {
            Some(Role::Target) if is_integer && rank(first) > Some(2) => true,
            _ => matches!(field.dtype, Some(DType::Bool | DType::I64)),
        };
        is_label_map(field) || holds_classes && rank(field) == Some(2)
    }

    /// Binds the op to `masks` alone, through a placeholder image with the size of the first.
    fn bind_masks(
        &self,
        schema: &mut Schema,
        masks: &[usize],
        position: OpPosition,
    ) -> Result<Binding> {
        let no_image =
            || Error::Argument("field= lists no image, and this op changes only images".into());
        let first = *masks.first().ok_or_else(no_image)?;
        let before = mask_sides(&mut schema.fields[first]).map_or([None; 2], |sides| *sides);
        let placeholder = Field::ragged("image", Kind::Image, DType::U8, &before);
        let (output, kernel) = bind_alone(&*self.op, placeholder, position)?;
        match (kernel as Box<dyn Any>).downcast::<Chain>() {
            Ok(chain) if chain.is_geometric() => {
                mask_ops::bind_mask_edits(*chain, schema, masks, sides(&output), 0)
            }
            _ => Err(no_image()),
        }
    }

    /// Flow and normal maps become wrong when flipped, rotated or scaled, unless their values
    /// change.
    fn check_vectors(&self, name: &str) -> Result<()> {
        let only_crops = [CenterCrop::NAME, RandomCrop::NAME].contains(&self.op.name());
        ensure(only_crops || Role::of(name) != Some(Role::Vectors), || {
            format!(
                "the values of {name:?} would have to change as its pixels move; do this in a \
                 callable, or rename the field if they need not"
            )
        })
    }
}

/// Binds `op` to a sample that has only `field`.
fn bind_alone(op: &dyn Op, field: Field, position: OpPosition) -> Result<(Field, Box<dyn Kernel>)> {
    let mut alone = Schema::unknown();
    alone.fields.push(field);
    match op.bind(&mut alone, position)? {
        Binding::Field { output, kernel, .. } => Ok((output, kernel)),
        _ => unreachable!("an image without annotations needs no joint kernel"),
    }
}

impl Op for Together {
    delegate! {
        to self.op {
            fn name(&self) -> &'static str;
            fn is_random(&self) -> bool;
            fn version(&self) -> u32;
            fn fuses_until(&self) -> Option<&'static str>;
            fn widens(&self) -> bool;
            fn random_moves(&self, is_conditional: bool) -> Vec<(&'static str, Option<String>)>;
            fn check(&self) -> Result<()>;
        }
    }

    fn params(&self) -> Json {
        let mut params = self.op.params();
        params["field"] = self.fields.iter().map(|(name, _)| json!(name)).collect();
        params
    }

    fn reads_files(&self) -> bool {
        false
    }

    fn is_for_batches(&self) -> bool {
        false
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let fields = self.fields.iter().map(|(name, _)| schema.require(name));
        let fields: Vec<usize> = fields.collect::<Result<_>>()?;
        let decodes = self.name() == DecodeImage::NAME;
        let mut masks = Vec::new();
        let mut decoders = Vec::new();
        let mut images = Vec::new();
        let mut erasers = Vec::new();
        let mut listed = fields.iter().map(|&at| &schema.fields[at]);
        let image = listed.find(|field| Role::of(&field.name).is_none());
        let first = image.unwrap_or(&schema.fields[fields[0]]).clone();
        for (&at, (name, op)) in fields.iter().zip(&self.fields) {
            let field = schema.fields[at].clone();
            if !decodes && (is_boxes(&field) || is_points(&field) || is_ambiguous_boxes(&field)) {
                continue;
            }
            if !decodes && Self::is_mask(&field, &first) {
                masks.push(at);
                continue;
            }
            let (output, kernel) = bind_alone(&**op, field, position)?;
            match (kernel as Box<dyn Any>).downcast::<Chain>() {
                Ok(chain) if decodes && is_label_map(&output) => {
                    let mask = (at, output.name.clone());
                    decoders.push(MaskDecoder { mask, chain: *chain, image: None });
                    schema.fields[at] = output;
                    schema.fields[at].nullable = false;
                }
                Ok(chain) => {
                    if chain.is_geometric() {
                        self.check_vectors(name)?;
                    }
                    let is_measurement =
                        matches!(Role::of(name), Some(Role::Depth | Role::Vectors));
                    if !is_measurement || chain.is_geometric() || !chain.has_only_edits() {
                        images.push(ImageField::new(at, output, *chain, is_measurement));
                    }
                }
                Err(other) => {
                    let eraser = other.downcast::<Eraser>().expect("an image op is one of the two");
                    erasers.push((at, *eraser));
                }
            }
        }
        for &at in &masks {
            // From here on it follows its image without being listed.
            if rank(&schema.fields[at]) == Some(2) && !decodes {
                schema.fields[at].kind = Kind::Mask;
            }
        }
        if !erasers.is_empty() {
            return Ok(erase::bind_all(erasers));
        }
        if images.is_empty() && decoders.is_empty() {
            return self.bind_masks(schema, &masks, position);
        }
        // The annotations belong to the first image.
        images.sort_by_key(|image| (&*image.name != "image", Role::of(&image.name).is_some()));
        let selection = Selection::List { fields: &fields, masks: &masks };
        annotated::bind_all(images, decoders, schema, selection)
    }
}
