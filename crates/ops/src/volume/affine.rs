//! Keeps a sample's `affine`, the matrix from its image's voxels to the world, true through the ops.

use bytemuck::cast_slice_mut;
use feedline_core::{Array, Buffer, DType, Fault, Fields, Kind, Schema, Value};

use super::lazy::Volume;
use crate::cast::convert;
use crate::fields::take_loaded;

/// For each axis, the scale and the offset that turn a new voxel index into the old one.
#[derive(Clone, Copy, PartialEq)]
pub struct Motion([(f64, f64); 3]);

impl Motion {
    pub const NONE: Self = Self([(1.0, 0.0); 3]);

    /// Adds a move after which index `i` of `axis` is what was `scale * i + offset`.
    pub fn then(&mut self, axis: usize, scale: f64, offset: f64) {
        let own = &mut self.0[axis];
        *own = (own.0 * scale, own.0 * offset + own.1);
    }
}

pub struct Tracker {
    /// The position of `affine` in the sample.
    field: usize,
    /// Which of the op's volumes it describes.
    volume: usize,
}

impl Tracker {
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
        let motion = volumes[self.volume].motion;
        if motion == Motion::NONE {
            return Ok(());
        }
        let value = match take_loaded(fields, self.field)? {
            Value::Array(old) if old.shape() == [4, 4] => Value::Array(moved(&old, motion)?),
            other => other,
        };
        fields.put(self.field, value);
        Ok(())
    }
}

fn moved(old: &Array, motion: Motion) -> Result<Array, Fault> {
    let mut rows = [[0.0f64; 4]; 4];
    convert(old.dtype(), old.bytes(), DType::F64, cast_slice_mut(&mut rows))?;
    for row in &mut rows[..3] {
        for (axis, (scale, offset)) in motion.0.into_iter().enumerate() {
            row[3] += row[axis] * offset;
            row[axis] *= scale;
        }
    }
    let is_float = matches!(old.dtype(), DType::F32 | DType::F64);
    if !is_float && rows.as_flattened().iter().any(|own| old.dtype().element(*own).is_none()) {
        return Err(Fault::fatal(format!(
            "\"affine\" is {}, which cannot hold the moved grid; make it float64",
            old.dtype()
        )));
    }
    let mut new = Buffer::zeroed(old.bytes().len())?;
    convert(DType::F64, bytemuck::cast_slice(&rows), old.dtype(), &mut new)?;
    Ok(Array::from_buffer(old.dtype(), &[4, 4], new))
}
