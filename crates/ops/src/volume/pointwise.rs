//! Changes that each voxel undergoes by itself, applied while its plane is being written.

use bytemuck::cast_slice_mut;
use feedline_core::seed::combine;
use feedline_core::{Buffer, DType, Fault, Spares};
use smallvec::SmallVec;

use super::noise;
use crate::cast::convert;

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
    output: DType,
    steps: SmallVec<[Change; 4]>,
}

/// Two planes of the widest type, if there is a cast.
pub type Scratch = Option<[Buffer; 2]>;

impl Changes {
    pub fn new(dtype: DType) -> Self {
        Self { input: dtype, output: dtype, steps: SmallVec::new() }
    }

    pub fn dtype(&self) -> DType {
        self.output
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn depend_on_place(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Change::AddNoise { .. }))
    }

    pub fn push(&mut self, change: Change) {
        match change {
            Change::Cast(dtype) if dtype == self.output => return,
            Change::Cast(dtype) => self.output = dtype,
            _ => self.push(Change::Cast(DType::F32)),
        }
        self.steps.push(change);
    }

    fn last_cast(&self) -> Option<usize> {
        self.steps.iter().rposition(|step| matches!(step, Change::Cast(_)))
    }

    pub fn scratch(&self, plane_len: usize, spares: &mut Spares) -> Result<Scratch, Fault> {
        let bytes = plane_len * DType::F64.size();
        self.last_cast().map(|_| Ok([spares.take(bytes)?, spares.take(bytes)?])).transpose()
    }

    /// Makes plane `number` in `output`. `fill` writes its voxels as they were before any change.
    pub fn apply(
        &self,
        number: usize,
        scratch: &mut Scratch,
        output: &mut [u8],
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Fault> {
        let len = output.len() / self.output.size();
        let mut rest = &self.steps[..];
        if let Some(([now, next], last)) = scratch.as_mut().zip(self.last_cast()) {
            let mut dtype = self.input;
            fill(&mut now[..len * dtype.size()]);
            for step in &self.steps[..last] {
                let plane = &mut now[..len * dtype.size()];
                if let Change::Cast(to) = *step {
                    convert(dtype, plane, to, &mut next[..len * to.size()])?;
                    std::mem::swap(now, next);
                    dtype = to;
                } else {
                    step.apply(number, cast_slice_mut(plane));
                }
            }
            convert(dtype, &now[..len * dtype.size()], self.output, output)?;
            rest = &self.steps[last + 1..];
        } else {
            fill(output);
        }
        rest.iter().for_each(|step| step.apply(number, cast_slice_mut(output)));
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
