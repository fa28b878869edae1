//! A volume with deferred crops, flips and value changes.

use std::ops::Range;

use feedline_core::{Fetched, StoredArray};
use feedline_op_kit::prelude::*;

use crate::plane::Plane;
use crate::pointwise::Changes;

/// The depth, height and width of a volume.
pub type Grid = [usize; 3];

/// For each axis, the scale and the offset that map a new voxel index to the old one.
#[derive(Clone, Copy, PartialEq)]
pub struct GridTransform(pub [(f64, f64); 3]);

impl GridTransform {
    pub const NONE: Self = Self([(1.0, 0.0); 3]);

    /// Appends a transform after which index `i` of `axis` holds what was at `scale * i + offset`.
    pub fn then(&mut self, axis: usize, scale: f64, offset: f64) {
        let old = &mut self.0[axis];
        *old = (old.0 * scale, old.0 * offset + old.1);
    }
}

pub struct Volume {
    /// Its position in the sample.
    pub field: usize,
    pub name: Name,
    /// Whether any axes beyond three come last, so that the last three are not its grid.
    pub channels_last: bool,
    /// The file's array, unless the voxels are in memory.
    stored: Option<Box<dyn StoredArray>>,
    /// The voxels that `window` refers to. A stored array's are fetched last.
    voxels: Option<Fetched>,
    /// The axes before the grid. With fewer than three axes in all, the grid starts with ones.
    pub channels: Shape,
    grid_axes: usize,
    window: [Range<usize>; 3],
    flipped: [bool; 3],
    pub changes: Changes,
    /// How the current op has transformed the grid.
    pub transform: GridTransform,
}

/// The last three of `values`, with `missing` before them if there are fewer.
fn last_three(values: &[usize], missing: usize) -> Grid {
    std::array::from_fn(|axis| {
        (values.len() + axis).checked_sub(3).map_or(missing, |at| values[at])
    })
}

impl Volume {
    pub fn new(field: usize, name: Name, value: Value, channels_last: bool) -> Result<Self, Fault> {
        let (dtype, shape, stored, array) = match value {
            Value::Stored(stored) => {
                (stored.dtype(), Shape::from(stored.shape()), Some(stored), None)
            }
            Value::Array(array) => (array.dtype(), array.shape().into(), None, Some(array)),
            _ => return Err(Fault::fatal(format!("{name:?} is not an array"))),
        };
        let grid_axes = shape.len().min(3);
        Ok(Self {
            field,
            name,
            channels_last,
            stored,
            voxels: array.map(|array| Fetched { array, origin: Shape::new() }),
            channels: shape[..shape.len() - grid_axes].into(),
            grid_axes,
            window: last_three(&shape, 1).map(|len| 0..len),
            flipped: [false; 3],
            changes: Changes::new(dtype),
            transform: GridTransform::NONE,
        })
    }

    pub fn shape(&self) -> Shape {
        let grid = self.window.iter().map(Range::len).skip(3 - self.grid_axes);
        self.channels.iter().copied().chain(grid).collect()
    }

    /// The grid. Fails if the last three axes are not spatial, or the volume is empty.
    pub fn grid(&self) -> Result<Grid, Fault> {
        let name = &self.name;
        let shape = self.shape();
        if self.channels_last && !self.channels.is_empty() {
            return Err(Fault::fatal(format!(
                "{name:?} is {:?}, with its channels last; put ChannelsFirst() before this op",
                &shape[..]
            )));
        }
        let grid = shape.last_chunk().copied().filter(|_| !shape.contains(&0));
        grid.ok_or_else(|| {
            Fault::bad_data(format!("{name:?} is {:?}, which is not a volume", &shape[..]))
        })
    }

    /// The shape with another grid.
    pub fn shape_with(&self, grid: Grid) -> Shape {
        self.channels.iter().copied().chain(grid).collect()
    }

    /// Keeps `size` voxels from `start` on, which must lie inside the grid.
    pub fn crop(&mut self, start: Grid, size: Grid, cx: &mut Context) -> Result<(), Fault> {
        self.prepare_to_move(cx)?;
        for (axis, window) in self.window.iter_mut().enumerate() {
            let first = match self.flipped[axis] {
                true => window.end - start[axis] - size[axis],
                false => window.start + start[axis],
            };
            *window = first..first + size[axis];
            self.transform.then(axis, 1.0, start[axis] as f64);
        }
        Ok(())
    }

    pub fn flip(&mut self, axis: usize, cx: &mut Context) -> Result<(), Fault> {
        self.prepare_to_move(cx)?;
        self.flipped[axis] ^= true;
        self.transform.then(axis, -1.0, self.window[axis].len() as f64 - 1.0);
        Ok(())
    }

    /// Noise depends on a voxel's position, so it must be added before the voxel moves.
    fn prepare_to_move(&mut self, cx: &mut Context) -> Result<(), Fault> {
        if self.changes.depend_on_position() { self.materialize(cx) } else { Ok(()) }
    }

    /// The version of the file, if the voxels are still exactly the file's.
    pub fn version(&self) -> Option<u64> {
        self.stored.as_ref().filter(|_| self.is_unchanged()).map(|stored| stored.version())
    }

    fn is_unchanged(&self) -> bool {
        let shape = match (&self.stored, &self.voxels) {
            (Some(stored), _) => stored.shape(),
            (None, voxels) => voxels.as_ref().map_or(&[][..], |voxels| voxels.array.shape()),
        };
        self.changes.is_empty()
            && self.flipped == [false; 3]
            && self.window == last_three(shape, 1).map(|len| 0..len)
    }

    /// Applies everything that was deferred, and calls `read` with all voxels.
    pub fn read_all<T>(
        &mut self,
        cx: &mut Context,
        read: impl FnOnce(ArrayView<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        if !self.is_unchanged() {
            self.materialize(cx)?;
        }
        self.fetch(cx)?;
        let result = read(ArrayView { shape: &self.shape(), ..self.fetched().array.view() });
        self.verify().and(result)
    }

    /// Replaces the voxels by `array`, and drops the deferred crops, flips and changes.
    pub fn replace(&mut self, array: Array) -> Result<(), Fault> {
        let new =
            Self::new(self.field, self.name.clone(), Value::Array(array), self.channels_last)?;
        *self = Self { transform: self.transform, ..new };
        Ok(())
    }

    fn materialize(&mut self, cx: &mut Context) -> Result<(), Fault> {
        let dtype = self.changes.output;
        let shape = self.shape();
        let mut buffer = Buffer::zeroed(byte_len(dtype, &shape))?;
        self.fetch(cx)?;
        self.write(&mut buffer, cx)?;
        self.replace(Array::from_buffer(dtype, &shape, buffer))
    }

    /// Reads the window from the file. Windows only shrink, so once is enough.
    pub fn fetch(&mut self, cx: &mut Context) -> Result<(), Fault> {
        let (Some(stored), None) = (&self.stored, &self.voxels) else { return Ok(()) };
        let channels =
            stored.shape()[..stored.shape().len() - self.grid_axes].iter().map(|&len| 0..len);
        let region: Vec<_> =
            channels.chain(self.window[3 - self.grid_axes..].iter().cloned()).collect();
        let is_whole = region.iter().map(Range::len).eq(stored.shape().iter().copied());
        cx.count(if is_whole { "volumes_read_whole" } else { "volumes_read_in_part" });
        self.voxels = Some(stored.fetch(&region)?);
        Ok(())
    }

    fn fetched(&self) -> &Fetched {
        self.voxels.as_ref().expect("the voxels are fetched first")
    }

    fn verify(&self) -> Result<(), Fault> {
        self.stored.as_ref().map_or(Ok(()), |stored| stored.verify())
    }

    /// Writes the final volume, one plane at a time so that each stays in the CPU cache.
    pub fn write(&self, output: &mut [u8], cx: &mut Context) -> Result<(), Fault> {
        if output.is_empty() {
            return Ok(());
        }
        let Fetched { array, origin } = self.fetched();
        let [all_depth, all_height, all_width] = last_three(array.shape(), 1);
        let origin = last_three(origin, 0);
        let [planes, rows, columns]: [Range<usize>; 3] = std::array::from_fn(|axis| {
            self.window[axis].start - origin[axis]..self.window[axis].end - origin[axis]
        });
        let size = array.dtype().size();
        let plane_len = rows.len() * columns.len();
        let mut scratch = self.changes.scratch(plane_len, &mut cx.scratch)?;
        for (number, output) in
            output.chunks_exact_mut(plane_len * self.changes.output.size()).enumerate()
        {
            let channel = number / planes.len();
            let depth = number % planes.len();
            let depth = if self.flipped[0] { planes.end - 1 - depth } else { planes.start + depth };
            let first = ((channel * all_depth + depth) * all_height + rows.start) * all_width
                + columns.start;
            let plane = Plane {
                input: &array.bytes()[first * size..],
                stride: all_width,
                width: columns.len(),
                element_size: size,
                upside_down: self.flipped[1],
                mirrored: self.flipped[2],
            };
            self.changes.apply(number, &mut scratch, &plane, output, cx)?;
        }
        scratch.into_iter().flatten().for_each(|buffer| cx.scratch.give(buffer));
        self.verify()
    }
}
