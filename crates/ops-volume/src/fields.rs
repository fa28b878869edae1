//! Finding the fields that a volume op works on, and the checks that several ops share.

use feedline_op_kit::prelude::*;

use crate::lazy::{Grid, Volume};

/// Limits a result's size, so that a wrong spacing causes an error, not a huge allocation.
pub const MAX_VOXELS: usize = 1 << 33;

fn has_grid(field: &Field) -> bool {
    let may_be_volume = matches!(field.kind, Kind::Volume | Kind::Unknown);
    field.shape.as_ref().map_or(may_be_volume, |shape| shape.len() >= 3)
}

/// The positions of the fields `wanted`, or of every volume. They become volumes in the schema.
pub fn find_volumes(schema: &mut Schema, wanted: Option<&OneOrMany<String>>) -> Result<Vec<usize>> {
    if schema.open && wanted.is_none() {
        schema.require("image")?;
    }
    let mut positions: Vec<usize> = match wanted {
        Some(names) => {
            names.as_slice().iter().map(|name| schema.require(name)).collect::<Result<_>>()?
        }
        None => (0..schema.fields.len()).filter(|&at| has_grid(&schema.fields[at])).collect(),
    };
    positions.sort_unstable();
    positions.dedup();
    ensure(!positions.is_empty(), || format!("there is no volume in {schema}"))?;
    for &position in &positions {
        let field = &mut schema.fields[position];
        check_type(has_grid(field), field, "three or more axes", "")?;
        field.kind = Kind::Volume;
    }
    Ok(positions)
}

/// Updates the grids of `fields` in the schema. `change` is given each length and its axis.
pub fn change_grids(
    schema: &mut Schema,
    fields: &[usize],
    change: impl Fn(Option<usize>, usize) -> Option<usize>,
) -> Result<()> {
    for &field in fields {
        let Field { name, shape: Some(shape), channels_last, .. } = &mut schema.fields[field]
        else {
            continue;
        };
        ensure(!*channels_last || shape.len() <= 3, || {
            format!("{name:?} has its channels last; put ChannelsFirst() before it")
        })?;
        let first = shape.len() - 3;
        shape[first..].iter_mut().enumerate().for_each(|(axis, side)| *side = change(*side, axis));
    }
    Ok(())
}

/// The grid that all of `volumes` have.
pub fn common_grid(volumes: &[Volume]) -> Result<Grid, Fault> {
    let first = &volumes[0];
    let grid = volumes[0].grid()?;
    for other in &volumes[1..] {
        if other.grid()? != grid {
            let ours = first.shape();
            let theirs = other.shape();
            let ours = format!("{:?} is {:?}", first.name, &ours[..]);
            let theirs = format!("{:?} is {:?}", other.name, &theirs[..]);
            return Err(Fault::bad_data(format!("the shapes differ: {ours}, but {theirs}")));
        }
    }
    Ok(grid)
}

pub fn check_size(size: &OneOrMany<u32>) -> Result<()> {
    let sides = size.as_slice();
    ensure(matches!(sides.len(), 1 | 3) && !sides.contains(&0), || {
        format!("size must be a positive integer or (depth, height, width), not {sides:?}")
    })?;
    ensure(voxels(&grid_of(size)) <= MAX_VOXELS, || {
        format!("size {sides:?} is above the limit of {MAX_VOXELS} voxels")
    })
}

/// A `size` parameter that has passed [`check_size`].
pub fn grid_of(size: &OneOrMany<u32>) -> Grid {
    size.cycled().map(|side| side as usize)
}

pub fn voxels(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &side| count.saturating_mul(side))
}
