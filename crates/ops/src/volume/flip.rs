//! The flips of a volume and its label.

use feedline_core::{Binding, Fault, Place, Result, Schema};

use super::chain::{Action, Chain, Turn};
use super::fields::{change_grids, common_grid, find_volumes};
use super::lazy::Volume;
use crate::OneOrMany;
use crate::define::{Behaviour, check_probability, define_op, ensure};

define_op! {
    /// Reverses each of the three axes at random, the same ones in every volume.
    RandomVolumeFlip() {
        /// The probability of each axis's flip: one number, or (depth, height, width).
        p: OneOrMany<f64> = 0.5.into(),
        /// The field or fields to change. By default every volume.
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

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let fields = find_volumes(schema, self.field.as_ref())?;
        change_grids(schema, &fields, |side, _| side)?;
        Ok(Chain::bind(self, place, schema, &fields, Flip(self.p.cycled())))
    }
}

struct Flip([f64; 3]);

impl Action for Flip {
    fn apply(&self, volumes: &mut [Volume], turn: Turn<'_>) -> Result<(), Fault> {
        let Turn { mut rng, cx, .. } = turn;
        common_grid(volumes)?;
        for axis in (0..3).filter(|&axis| rng.chance(self.0[axis])) {
            volumes.iter_mut().try_for_each(|volume| volume.flip(axis, cx))?;
        }
        Ok(())
    }
}
