//! Updates a sample's `affine`, the voxel-to-world matrix, as ops transform its image.

use feedline_op_kit::prelude::*;

use crate::lazy::{GridTransform, Volume};

pub struct AffineTracker {
    /// The position of `affine` in the sample.
    field: usize,
    /// Which of the op's volumes it describes.
    volume: usize,
}

impl AffineTracker {
    /// `None` if there is no affine, or if the image is not among the op's `volumes`.
    pub fn find(schema: &Schema, volumes: &[usize]) -> Option<Self> {
        let field = schema.position("affine")?;
        let is_label = |at: &usize| &*schema.fields[*at].name == "label";
        let has_image = (0..schema.fields.len())
            .any(|at| schema.fields[at].kind == Kind::Volume && !is_label(&at));
        let volume = match schema.position("image") {
            Some(image) => volumes.iter().position(|&at| at == image)?,
            None => volumes.iter().position(|at| !has_image || !is_label(at))?,
        };
        (!volumes.contains(&field)).then_some(Self { field, volume })
    }

    pub fn update(&self, volumes: &[Volume], fields: &mut dyn Fields) -> Result<(), Fault> {
        let transform = volumes[self.volume].transform;
        if transform == GridTransform::NONE {
            return Ok(());
        }
        let value = match take_loaded(fields, self.field)? {
            Value::Array(old) if old.shape() == [4, 4] => Value::Array(moved(&old, transform)?),
            other => other,
        };
        fields.put(self.field, value);
        Ok(())
    }
}

fn moved(old: &Array, transform: GridTransform) -> Result<Array, Fault> {
    let mut rows = [[0.0f64; 4]; 4];
    convert(old.dtype(), old.bytes(), DType::F64, cast_slice_mut(&mut rows))?;
    for row in &mut rows[..3] {
        for (axis, (scale, offset)) in transform.0.into_iter().enumerate() {
            row[3] += row[axis] * offset;
            row[axis] *= scale;
        }
    }
    let is_float = matches!(old.dtype(), DType::F32 | DType::F64);
    if !is_float && rows.as_flattened().iter().any(|value| old.dtype().element(*value).is_none()) {
        return Err(Fault::fatal(format!(
            "\"affine\" is {}, which cannot hold the moved grid; make it float64",
            old.dtype()
        )));
    }
    let mut new = Buffer::zeroed(old.bytes().len())?;
    convert(DType::F64, bytemuck::cast_slice(&rows), old.dtype(), &mut new)?;
    Ok(Array::from_buffer(old.dtype(), &[4, 4], new))
}
