//! Padding a volume, and putting its channels first.

use feedline_op_kit::prelude::*;

use crate::chain::{Action, ActionContext, Chain};
use crate::fields::{change_grids, check_size, common_grid, find_volumes, grid_of, voxels};
use crate::lazy::{Grid, Volume};

define_op! {
    /// Pads every volume to a minimum size by repeating its edge. An odd voxel goes at the end.
    ///
    /// In Python: `ops.PadVolume(128)`
    PadVolume(
        /// The minimum side, or (depth, height, width).
        size: OneOrMany<u32>,
    ) {
        /// The fields to transform (default: every volume).
        field: Option<OneOrMany<String>> = None,
    }
}

impl Behaviour for PadVolume {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        check_size(&self.size)
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let fields = find_volumes(schema, self.field.as_ref())?;
        let min = grid_of(&self.size);
        change_grids(schema, &fields, |side, axis| Some(side?.max(min[axis])))?;
        Ok(Chain::bind(self, position, schema, &fields, Pad(min)))
    }
}

struct Pad(Grid);

impl Action for Pad {
    fn apply(&self, volumes: &mut [Volume], context: ActionContext<'_>) -> Result<(), Fault> {
        let grid = common_grid(volumes)?;
        let padded: Grid = std::array::from_fn(|axis| grid[axis].max(self.0[axis]));
        let before: Grid = std::array::from_fn(|axis| (padded[axis] - grid[axis]) / 2);
        let source = |axis: usize, at: usize| at.saturating_sub(before[axis]).min(grid[axis] - 1);
        let sources =
            std::array::from_fn(|axis| (0..padded[axis]).map(|at| source(axis, at)).collect());
        volumes.iter_mut().filter(|_| padded != grid).try_for_each(|volume| {
            let array = volume.read_all(context.cx, |input| take_voxels(input, &sources))?;
            (0..3).for_each(|axis| volume.transform.then(axis, 1.0, -(before[axis] as f64)));
            volume.replace(array)
        })
    }
}

/// Gathers voxels: `sources` has, for each axis, the input index of every output index.
pub fn take_voxels(input: ArrayView<'_>, sources: &[Vec<usize>; 3]) -> Result<Array, Fault> {
    fn take<const N: usize>(
        input: &[u8],
        grid: &[usize],
        sources: &[Vec<usize>; 3],
        output: &mut [u8],
    ) {
        let [planes, rows, columns] = sources;
        let mut output = output.as_chunks_mut::<N>().0.chunks_exact_mut(columns.len());
        for channel in input.as_chunks::<N>().0.chunks_exact(voxels(grid)) {
            let starts =
                planes.iter().flat_map(|z| rows.iter().map(move |y| (z * grid[1] + y) * grid[2]));
            for (start, to) in starts.zip(&mut output) {
                let from = &channel[start..][..grid[2]];
                to.iter_mut().zip(columns).for_each(|(to, &column)| *to = from[column]);
            }
        }
    }
    let (channels, grid) = input.shape.split_at(input.shape.len() - 3);
    let shape = [channels, &sources.each_ref().map(Vec::len)].concat();
    let mut output = Buffer::zeroed(byte_len(input.dtype, &shape))?;
    let take = match input.dtype.size() {
        1 => take::<1>,
        2 => take::<2>,
        4 => take::<4>,
        _ => take::<8>,
    };
    take(input.bytes, grid, sources, &mut output);
    Ok(Array::from_buffer(input.dtype, &shape, output))
}

define_op! {
    /// Rearranges every volume to channels × depth × height × width.
    ///
    /// A volume with three axes gains a channel axis of 1. The extra, trailing axes of a NIfTI file
    /// become its channels. Any other volume already has its channels first.
    ///
    /// In Python: `ops.ChannelsFirst()`
    ChannelsFirst() {
        /// The fields to transform (default: every volume).
        field: Option<OneOrMany<String>> = None,
    }
}

impl Behaviour for ChannelsFirst {
    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let fields = find_volumes(schema, self.field.as_ref())?;
        let binding = Chain::bind(self, position, schema, &fields, MoveChannels);
        for &field in &fields {
            let field = &mut schema.fields[field];
            let channels_last = std::mem::take(&mut field.channels_last);
            if let Some(shape) =
                field.shape.as_mut().filter(|shape| channels_last || shape.len() == 3)
            {
                let channels = shape.drain(3..).product();
                shape.insert(0, channels);
            }
        }
        Ok(binding)
    }
}

struct MoveChannels;

impl Action for MoveChannels {
    fn apply(&self, volumes: &mut [Volume], context: ActionContext<'_>) -> Result<(), Fault> {
        for volume in volumes {
            let rank = volume.shape().len();
            let channels_last = std::mem::take(&mut volume.channels_last);
            if channels_last && rank > 3 {
                let array = volume.read_all(context.cx, move_channels)?;
                volume.replace(array)?;
            } else if rank <= 3 {
                volume.grid()?;
                volume.channels.insert(0, 1);
            }
        }
        Ok(())
    }
}

fn move_channels(input: ArrayView<'_>) -> Result<Array, Fault> {
    fn spread<const N: usize>(input: &[u8], channels: usize, output: &mut [u8]) {
        let input = input.as_chunks::<N>().0;
        let output = output.as_chunks_mut::<N>().0;
        let len = input.len() / channels.max(1);
        for (at, voxel) in input.chunks_exact(channels.max(1)).enumerate() {
            for (channel, value) in voxel.iter().enumerate() {
                output[channel * len + at] = *value;
            }
        }
    }
    let (grid, extra) = input.shape.split_at(3);
    let mut output = Buffer::zeroed(input.bytes.len())?;
    let spread = match input.dtype.size() {
        1 => spread::<1>,
        2 => spread::<2>,
        4 => spread::<4>,
        _ => spread::<8>,
    };
    spread(input.bytes, voxels(extra), &mut output);
    Ok(Array::from_buffer(input.dtype, &[&[voxels(extra)], grid].concat(), output))
}
