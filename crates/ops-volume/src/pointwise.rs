//! Pointwise changes, which are applied while each plane is written.

use bytemuck::cast_slice_mut;
use feedline_core::seed::combine;
use feedline_core::{Buffer, COLLATE, Context, DType, Fault, Scratch};
use feedline_op_kit::{convert, noise};
use smallvec::SmallVec;

use crate::plane::Plane;

/// All but a cast work on float32.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Cast(DType),
    Clip { low: f32, high: f32 },
    Standardize { mean: f32, std: f32 },
    Multiply(f32),
    AddNoise { std: f32, seed: u64 },
}

pub struct Changes {
    input: DType,
    pub output: DType,
    /// Each with the timer of its op.
    changes: SmallVec<[(Change, usize); 4]>,
}

/// Two planes of the widest type, if there is a cast.
pub type PlaneBuffers = Option<[Buffer; 2]>;

impl Changes {
    pub fn new(dtype: DType) -> Self {
        Self { input: dtype, output: dtype, changes: SmallVec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn depend_on_position(&self) -> bool {
        self.changes.iter().any(|(change, _)| matches!(change, Change::AddNoise { .. }))
    }

    /// Defers a change of every value. Its time will be charged to `timer`.
    pub fn push(&mut self, change: Change, timer: usize) {
        match change {
            Change::Cast(dtype) if dtype == self.output => return,
            Change::Cast(dtype) => self.output = dtype,
            _ => self.push(Change::Cast(DType::F32), timer),
        }
        self.changes.push((change, timer));
    }

    fn last_cast(&self) -> Option<usize> {
        self.changes.iter().rposition(|(change, _)| matches!(change, Change::Cast(_)))
    }

    pub fn scratch(&self, plane_len: usize, scratch: &mut Scratch) -> Result<PlaneBuffers, Fault> {
        let bytes = plane_len * DType::F64.size();
        self.last_cast().map(|_| Ok([scratch.take(bytes)?, scratch.take(bytes)?])).transpose()
    }

    /// Computes the output's plane `number` from `input`.
    pub fn apply(
        &self,
        number: usize,
        scratch: &mut PlaneBuffers,
        input: &Plane<'_>,
        output: &mut [u8],
        cx: &mut Context,
    ) -> Result<(), Fault> {
        let len = output.len() / self.output.size();
        let last_cast = self.last_cast();
        // The plane stays in the scratch until its last cast, which writes the output.
        let mut scratch = scratch.as_mut().map(|[now, next]| (&mut now[..], &mut next[..]));
        let mut dtype = self.input;
        input
            .copy(scratch.as_mut().map_or(&mut *output, |(now, _)| &mut now[..len * dtype.size()]));
        cx.lap(COLLATE);
        for (at, &(change, timer)) in self.changes.iter().enumerate() {
            match (change, &mut scratch) {
                (Change::Cast(to), Some((now, next))) => {
                    let is_last = last_cast == Some(at);
                    let target = if is_last { &mut *output } else { &mut next[..len * to.size()] };
                    convert(dtype, &now[..len * dtype.size()], to, target)?;
                    std::mem::swap(now, next);
                    dtype = to;
                    if is_last {
                        scratch = None;
                    }
                }
                (_, Some((now, _))) => {
                    change.apply(number, cast_slice_mut(&mut now[..len * dtype.size()]))
                }
                (_, None) => change.apply(number, cast_slice_mut(output)),
            }
            cx.lap(timer);
        }
        Ok(())
    }
}

impl Change {
    fn apply(&self, number: usize, plane: &mut [f32]) {
        let voxels = plane.iter_mut();
        match *self {
            Change::Cast(_) => {}
            Change::Clip { low, high } => voxels.for_each(|voxel| *voxel = voxel.clamp(low, high)),
            Change::Standardize { mean, std } => {
                voxels.for_each(|voxel| *voxel = (*voxel - mean) / std)
            }
            Change::Multiply(factor) => voxels.for_each(|voxel| *voxel *= factor),
            Change::AddNoise { std, seed } => noise::add(plane, std, combine(seed, number as u64)),
        }
    }
}
