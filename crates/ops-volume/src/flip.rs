//! The flips of a volume and its label.

use feedline_op_kit::prelude::*;

use crate::chain::{Action, ActionContext, Chain};
use crate::fields::{change_grids, common_grid, find_volumes};
use crate::lazy::Volume;

define_op! {
    /// Flips each of the three axes at random, the same ones in every volume.
    ///
    /// In Python: `ops.RandomVolumeFlip(p=0.5)`
    RandomVolumeFlip() {
        /// The probability of flipping each axis: one number, or (depth, height, width).
        p: OneOrMany<f64> = 0.5.into(),
        /// The fields to transform (default: every volume).
        field: Option<OneOrMany<String>> = None,
    }
}

impl Behaviour for RandomVolumeFlip {
    const RANDOM: bool = true;
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        let p = self.p.as_slice();
        ensure(matches!(p.len(), 1 | 3), || format!("p must be 1 or 3 numbers, not {p:?}"))?;
        p.iter().try_for_each(|&p| check_probability("p", p))
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let fields = find_volumes(schema, self.field.as_ref())?;
        change_grids(schema, &fields, |side, _| side)?;
        Ok(Chain::bind(self, position, schema, &fields, Flip(self.p.cycled())))
    }
}

struct Flip([f64; 3]);

impl Action for Flip {
    fn apply(&self, volumes: &mut [Volume], context: ActionContext<'_>) -> Result<(), Fault> {
        let ActionContext { mut rng, cx, .. } = context;
        common_grid(volumes)?;
        for axis in (0..3).filter(|&axis| rng.chance(self.0[axis])) {
            volumes.iter_mut().try_for_each(|volume| volume.flip(axis, cx))?;
        }
        Ok(())
    }
}
