//! Ops that change a volume's values and move no voxel.

use feedline_core::seed::Rng;
use feedline_core::{Binding, DType, Effort, Fault, Kind, Op, Place, Result, Schema};

use super::chain::{Action, Chain, Turn};
use super::lazy::Volume;
use super::pointwise::Change;
use crate::define::{Behaviour, Declared, check_probability, define_op, ensure};

define_op! {
    /// Limits a volume's values to a range, and gives float32.
    ClipIntensity(
        /// The least value.
        low: f64,
        /// The greatest value.
        high: f64,
    ) {
        /// The field to change.
        field: String = "image".into(),
    }
}

define_op! {
    /// Subtracts a mean from a volume's values and divides by a deviation, in float32.
    NormalizeIntensity(
        /// What is subtracted.
        mean: f64,
        /// What the difference is divided by.
        std: f64,
    ) {
        /// The field to change.
        field: String = "image".into(),
    }
}

define_op! {
    /// Multiplies all of a volume's values by one random factor, and gives float32.
    RandomBrightness(
        /// The least and greatest factor.
        factor: (f64, f64),
    ) {
        /// The probability of a change.
        p: f64 = 1.0,
        /// The field to change.
        field: String = "image".into(),
    }
}

define_op! {
    /// Adds independent Gaussian noise to each of a volume's values, and gives float32.
    RandomGaussianNoise(
        /// The least and greatest standard deviation. One is drawn for each sample.
        std: (f64, f64),
    ) {
        /// The probability of a change.
        p: f64 = 1.0,
        /// The field to change.
        field: String = "image".into(),
    }
}

/// Gives a volume `dtype`, and then the change that is drawn, if any.
struct Revalue<F> {
    dtype: DType,
    draw: F,
    may_add_noise: bool,
}

impl<F: Fn(&mut Rng) -> Option<Change> + Send + Sync + 'static> Action for Revalue<F> {
    fn apply(&self, volumes: &mut [Volume], mut turn: Turn<'_>) -> Result<(), Fault> {
        let changes = [Change::Cast(self.dtype)].into_iter().chain((self.draw)(&mut turn.rng));
        changes.for_each(|change| volumes[0].change(change, turn.timer));
        Ok(())
    }

    /// Only noise costs more than the copy that it is part of.
    fn estimate(&self, mut rng: Rng, effort: &mut Effort) {
        if self.may_add_noise {
            effort.add((self.draw)(&mut rng).is_some().into());
        }
    }
}

fn bind(
    op: &dyn Op,
    (schema, place): (&mut Schema, Place),
    name: &str,
    draw: impl Fn(&mut Rng) -> Option<Change> + Send + Sync + 'static,
) -> Result<Binding> {
    let position = schema.require(name)?;
    let field = &mut schema.fields[position];
    ensure(field.dtype.is_some() || matches!(field.kind, Kind::Volume | Kind::Unknown), || {
        format!(
            "it needs numbers, but {name:?} is {}; name a volume with field=",
            field.type_name()
        )
    })?;
    field.dtype = Some(DType::F32);
    if field.kind == Kind::Image {
        field.kind = Kind::Array;
        field.depth = feedline_core::Depth::Converted;
    }
    let may_add_noise = op.name() == RandomGaussianNoise::NAME;
    Ok(Chain::bind(
        op,
        place,
        schema,
        &[position],
        Revalue { dtype: DType::F32, draw, may_add_noise },
    ))
}

/// Binds a cast of the volume at `field` so that it fuses with the ops around it.
pub fn bind_cast(
    op: &dyn Op,
    schema: &mut Schema,
    place: Place,
    field: usize,
    dtype: DType,
) -> Binding {
    schema.fields[field].dtype = Some(dtype);
    Chain::bind(
        op,
        place,
        schema,
        &[field],
        Revalue { dtype, draw: |_: &mut Rng| None, may_add_noise: false },
    )
}

fn check_range(name: &str, (low, high): (f64, f64), least: f32) -> Result<()> {
    ensure(least <= low as f32 && low <= high && (high as f32).is_finite(), || {
        let floor = if least == 0.0 { "0 <= " } else { "" };
        format!("{name} must have {floor}low <= high, within float32, but is {:?}", (low, high))
    })
}

impl Behaviour for ClipIntensity {
    fn check(&self) -> Result<()> {
        check_range("the range", (self.low, self.high), f32::MIN)
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let change = Change::Clip { low: self.low as f32, high: self.high as f32 };
        bind(self, (schema, place), &self.field, move |_| Some(change))
    }
}

impl Behaviour for NormalizeIntensity {
    fn check(&self) -> Result<()> {
        let (mean, std) = (self.mean as f32, self.std as f32);
        ensure(mean.is_finite() && std.is_normal() && std > 0.0, || {
            format!("mean must be finite and std above 0, not {} and {}", self.mean, self.std)
        })
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let change = Change::Standardize { mean: self.mean as f32, std: self.std as f32 };
        bind(self, (schema, place), &self.field, move |_| Some(change))
    }
}

impl Behaviour for RandomBrightness {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_probability("p", self.p).and(check_range("factor", self.factor, f32::MIN))
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let Self { p, factor: (low, high), .. } = *self;
        bind(self, (schema, place), &self.field, move |rng| {
            rng.chance(p).then(|| Change::Multiply(rng.uniform(low, high) as f32))
        })
    }
}

impl Behaviour for RandomGaussianNoise {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_probability("p", self.p).and(check_range("std", self.std, 0.0))
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let Self { p, std: (low, high), .. } = *self;
        bind(self, (schema, place), &self.field, move |rng| {
            rng.chance(p)
                .then(|| Change::AddNoise { std: rng.uniform(low, high) as f32, seed: rng.bits() })
        })
    }
}
