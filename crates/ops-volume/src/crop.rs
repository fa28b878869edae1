//! The crop of a volume and its label.

use std::ops::Range;

use feedline_core::CostFeatures;
use feedline_op_kit::prelude::*;

use crate::boxes::foreground;
use crate::chain::{Action, ActionContext, Chain};
use crate::fields::{change_grids, check_size, common_grid, find_volumes, grid_of};
use crate::lazy::{Grid, Volume};

define_op! {
    /// Crops the same region from every volume, at a random position or around the label's
    /// foreground.
    ///
    /// A foreground crop picks a class above 0 that is present, and one of its two largest
    /// connected components (6-connected, by bounding-box volume). That box is grown or shrunk to
    /// `size`, split randomly between its ends, and shifted inside the volume. A label without
    /// foreground gives a random crop.
    ///
    /// In Python: `ops.RandomVolumeCrop(128, foreground=0.4)`
    RandomVolumeCrop(
        /// The side of a cube, or (depth, height, width). No volume may be smaller.
        size: OneOrMany<u32>,
    ) {
        /// The probability of a foreground crop.
        foreground: f64 = 0.0,
        /// The volume that holds the classes.
        label_field: String = "label".into(),
        /// The fields to transform (default: every volume).
        field: Option<OneOrMany<String>> = None,
    }
}

impl Behaviour for RandomVolumeCrop {
    const RANDOM: bool = true;
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        check_probability("foreground", self.foreground).and(check_size(&self.size))
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let label =
            (self.foreground > 0.0).then(|| schema.require(&self.label_field)).transpose()?;
        let fields = find_volumes(schema, self.field.as_ref())?;
        let label_at = fields.iter().position(|&field| Some(field) == label);
        let name = &self.label_field;
        let problem =
            || format!("foreground needs {name:?} to be one of the volumes that are cropped");
        ensure(label.is_some() == label_at.is_some(), problem)?;
        let size = grid_of(&self.size);
        change_grids(schema, &fields, |_, axis| Some(size[axis]))?;
        let action = Crop { size, foreground: self.foreground, label: label_at };
        Ok(Chain::bind(self, position, schema, &fields, action))
    }
}

struct Crop {
    size: Grid,
    foreground: f64,
    label: Option<usize>,
}

impl Action for Crop {
    fn apply(&self, volumes: &mut [Volume], context: ActionContext<'_>) -> Result<(), Fault> {
        let ActionContext { mut rng, cx, .. } = context;
        let size = self.size;
        let grid = common_grid(volumes)?;
        if (0..3).any(|axis| grid[axis] < size[axis]) {
            return Err(Fault::bad_data(format!(
                "the volume is {grid:?}, too small for a crop of {size:?}; put PadVolume before it"
            )));
        }
        let mut around = None;
        if let Some(label) = self.label.filter(|_| rng.chance(self.foreground)) {
            let classes = foreground(&mut volumes[label], cx)?;
            around = pick(&classes, &mut rng).and_then(|boxes| pick(boxes, &mut rng)).cloned();
        }
        let start = std::array::from_fn(|axis| {
            let last = grid[axis] - size[axis];
            match &around {
                Some(sides) => start_around(&sides[axis], size[axis], &mut rng).min(last),
                None => rng.below(last as u64 + 1) as usize,
            }
        });
        volumes.iter_mut().try_for_each(|volume| volume.crop(start, size, cx))
    }

    /// A crop around foreground may have to read the whole label first.
    fn estimate(&self, mut rng: Rng, features: &mut CostFeatures) {
        features.add_share(rng.chance(self.foreground).into());
    }

    fn explain(&self, unread: bool) -> Vec<String> {
        let read = "the crop is pushed into the read of files that are not compressed";
        let boxes = "each label's foreground boxes are found once, and remembered";
        let notes = [unread.then_some(read), self.label.map(|_| boxes)];
        notes.into_iter().flatten().map(Into::into).collect()
    }
}

fn pick<'a, T>(choices: &'a [T], rng: &mut Rng) -> Option<&'a T> {
    choices.get(rng.below(choices.len() as u64) as usize)
}

/// The start of a crop of `size` that contains `side`, or lies within it.
fn start_around(side: &Range<usize>, size: usize, rng: &mut Rng) -> usize {
    let shift = rng.below(side.len().abs_diff(size) as u64 + 1) as usize;
    if side.len() < size { side.start.saturating_sub(shift) } else { side.start + shift }
}
