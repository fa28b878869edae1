//! Resamples volumes to a voxel size. Coordinates are computed in float32, as in torch.

use feedline_op_kit::prelude::*;

use crate::chain::{Action, ActionContext, Chain};
use crate::fields::{MAX_VOXELS, change_grids, common_grid, find_volumes, voxels};
use crate::lazy::{Grid, Volume};
use crate::shape::take_voxels;

define_op! {
    /// Resamples every volume from the voxel size in the field `spacing` to a new one.
    ///
    /// Each length is multiplied by the old spacing over the new, and rounded down. Labels use the
    /// nearest voxel and keep their dtype. Other volumes are interpolated trilinearly with aligned
    /// corners, to float32. Both follow torch's `interpolate`. `spacing` is updated.
    ///
    /// In Python: `ops.ResampleVolume((1.6, 1.2, 1.2))`
    ResampleVolume(
        /// The new voxel size: one number, or one per axis.
        spacing: OneOrMany<f64>,
    ) {
        /// The volumes that hold classes, or `()` for none (default: `label`, if present). Required
        /// if a volume other than `label` and `image` has integers.
        label_field: Option<OneOrMany<String>> = None,
        /// The fields to transform (default: every volume).
        field: Option<OneOrMany<String>> = None,
    }
}

impl Behaviour for ResampleVolume {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        let spacing = self.spacing.as_slice();
        ensure(
            matches!(spacing.len(), 1 | 3)
                && spacing.iter().all(|size| *size > 0.0 && size.is_finite()),
            || format!("spacing must be 1 or 3 numbers above 0, not {spacing:?}"),
        )
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let named =
            self.label_field.iter().flat_map(OneOrMany::as_slice).map(|name| schema.require(name));
        let named = named.collect::<Result<Vec<usize>>>()?;
        let fields = find_volumes(schema, self.field.as_ref())?;
        let is_label = |&at: &usize| match self.label_field {
            Some(_) => Ok(named.contains(&at)),
            None => is_label_by_name(&schema.fields[at]),
        };
        let labels = fields.iter().map(is_label).collect::<Result<Vec<bool>>>()?;
        let spacing_field = schema.require("spacing").ok().filter(|&at| {
            let field = &schema.fields[at];
            field.kind == Kind::Unknown || field.shape.as_deref() == Some(&[Some(3)])
        });
        let spacing_field = spacing_field.ok_or_else(|| {
            Error::Argument(format!(
                "it needs the voxel size in a field \"spacing\", an array of three numbers, which \
                 NIfTI files give; the fields are {schema}"
            ))
        })?;
        change_grids(schema, &fields, |_, _| None)?;
        for (&field, _) in fields.iter().zip(&labels).filter(|(_, is_label)| !**is_label) {
            schema.fields[field].dtype = Some(DType::F32);
        }
        schema.fields[spacing_field] = Field::array("spacing", DType::F64, &[3]);
        let action = Resample { target: self.spacing.cycled(), spacing_field, labels };
        Ok(Chain::bind(self, position, schema, &fields, action))
    }
}

/// Interpolating class numbers would invent classes, so this fails instead of guessing.
fn is_label_by_name(field: &Field) -> Result<bool> {
    let name = &*field.name;
    let is_clear = ["image", "label"].contains(&name) || field.dtype.is_some_and(DType::is_float);
    ensure(is_clear, || {
        format!(
            "{name:?} may hold classes, which must not be interpolated; rename it to \"label\" or \
             \"image\", or list the label volumes in label_field="
        )
    })?;
    Ok(name == "label")
}

struct Resample {
    target: [f64; 3],
    spacing_field: usize,
    /// For each volume, whether it holds classes.
    labels: Vec<bool>,
}

impl Action for Resample {
    fn apply(&self, volumes: &mut [Volume], context: ActionContext<'_>) -> Result<(), Fault> {
        let grid = common_grid(volumes)?;
        let mut spacing = [0.0f64; 3];
        let value = take_loaded(context.fields, self.spacing_field)?;
        let old = value.as_array().ok_or_else(|| Fault::fatal("\"spacing\" is not an array"))?;
        convert(old.dtype(), old.bytes(), DType::F64, cast_slice_mut(&mut spacing))?;
        let new: Grid = std::array::from_fn(|axis| {
            ((spacing[axis] / self.target[axis] * grid[axis] as f64) as usize).max(1)
        });
        if !spacing.iter().all(|&size| size > 0.0) || voxels(&new) > MAX_VOXELS {
            return Err(Fault::bad_data(format!("its spacing of {spacing:?} cannot be right")));
        }
        context.fields.put(self.spacing_field, Value::array(&self.target, &[3])?);
        for (volume, &is_label) in volumes.iter_mut().zip(&self.labels) {
            let shape = volume.shape_with(new);
            let array = volume.read_all(context.cx, |input| match is_label {
                true => {
                    take_voxels(input, &std::array::from_fn(|axis| nearest(grid[axis], new[axis])))
                }
                false => trilinear(input, grid, new, &shape),
            })?;
            for (axis, (old, new)) in grid.into_iter().zip(new).enumerate() {
                let aligns_corners = !is_label && old > 1 && new > 1;
                let ends = usize::from(aligns_corners);
                volume.transform.then(axis, (old - ends) as f64 / (new - ends) as f64, 0.0);
            }
            volume.replace(array)?;
        }
        Ok(())
    }

    fn reads_all(&self) -> bool {
        true
    }
}

fn nearest(old: usize, new: usize) -> Vec<usize> {
    let scale = old as f32 / new as f32;
    (0..new).map(|at| ((at as f32 * scale) as usize).min(old - 1)).collect()
}

/// The two old indices that a new one lies between, and the weight of the second.
#[derive(Clone, Copy)]
struct Neighbors(usize, usize, f32);

impl Neighbors {
    fn all(old: usize, new: usize) -> Vec<Self> {
        let scale = if new > 1 { (old - 1) as f32 / (new - 1) as f32 } else { 0.0 };
        let between = |at: usize| {
            let position = scale * at as f32;
            let first = (position as usize).min(old - 1);
            Self(first, (first + 1).min(old - 1), (position - first as f32).min(1.0))
        };
        (0..new).map(between).collect()
    }

    #[inline]
    fn blend(self, first: f32, second: f32) -> f32 {
        (1.0 - self.2) * first + self.2 * second
    }

    fn blend_all(self, first: &[f32], second: &[f32], output: &mut [f32]) {
        let pairs = first.iter().zip(second);
        for (to, (&first, &second)) in output.iter_mut().zip(pairs) {
            *to = self.blend(first, second);
        }
    }
}

/// Resamples only the planes that are needed, each once, and blends neighbours.
fn trilinear(input: ArrayView<'_>, old: Grid, new: Grid, shape: &[usize]) -> Result<Array, Fault> {
    let [planes, rows, columns] = std::array::from_fn(|axis| Neighbors::all(old[axis], new[axis]));
    let mut floats = vec![0.0f32; old[1] * old[2]];
    let mut line = vec![0.0f32; old[2]];
    let plane_bytes = floats.len() * input.dtype.size();
    let mut resample = |plane: usize, output: &mut [f32]| {
        let bytes = &input.bytes[plane * plane_bytes..][..plane_bytes];
        convert(input.dtype, bytes, DType::F32, cast_slice_mut(&mut floats))?;
        for (row, output) in rows.iter().zip(output.chunks_exact_mut(new[2])) {
            row.blend_all(&floats[row.0 * old[2]..], &floats[row.1 * old[2]..], &mut line);
            for (to, at) in output.iter_mut().zip(&columns) {
                *to = at.blend(line[at.0], line[at.1]);
            }
        }
        Ok::<(), Fault>(())
    };
    let mut buffer = Buffer::zeroed(byte_len(DType::F32, shape))?;
    let mut cached = [0, 1].map(|_| (usize::MAX, vec![0.0f32; new[1] * new[2]]));
    for (number, output) in
        cast_slice_mut(&mut buffer).chunks_exact_mut(new[1] * new[2]).enumerate()
    {
        let at = planes[number % new[0]];
        let channel_start = number / new[0] * old[0];
        let wanted = [channel_start + at.0, channel_start + at.1];
        if cached[1].0 == wanted[0] {
            cached.swap(0, 1);
        }
        for ((plane, values), wanted) in cached.iter_mut().zip(wanted) {
            if *plane != wanted {
                *plane = wanted;
                resample(wanted, values)?;
            }
        }
        at.blend_all(&cached[0].1, &cached[1].1, output);
    }
    Ok(Array::from_buffer(DType::F32, shape, buffer))
}
