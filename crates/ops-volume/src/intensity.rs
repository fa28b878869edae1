//! Ops that change a volume's values and move no voxel.

use feedline_core::CostFeatures;
use feedline_op_kit::prelude::*;

use crate::chain::{Action, ActionContext, Chain};
use crate::lazy::Volume;
use crate::pointwise::Change;

define_op! {
    /// Clips a volume's values to a range, and returns float32.
    ///
    /// In Python: `ops.ClipIntensity(-79, 304)`
    ClipIntensity(
        /// The minimum value.
        low: f64,
        /// The maximum value.
        high: f64,
    ) {
        /// The field to transform.
        field: String = "image".into(),
    }
}

define_op! {
    /// Normalizes a volume to `(value - mean) / std`, in float32.
    ///
    /// In Python: `ops.NormalizeIntensity(101, 76.9)`
    NormalizeIntensity(
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
    ) {
        /// The field to transform.
        field: String = "image".into(),
    }
}

define_op! {
    /// Multiplies a volume by one random factor, and returns float32.
    ///
    /// In Python: `ops.RandomBrightness((0.7, 1.3), p=0.1)`
    RandomBrightness(
        /// The range of the factor.
        factor: (f64, f64),
    ) {
        /// The probability of applying it.
        p: f64 = 1.0,
        /// The field to transform.
        field: String = "image".into(),
    }
}

define_op! {
    /// Adds independent Gaussian noise to each voxel, and returns float32.
    ///
    /// In Python: `ops.RandomGaussianNoise((0, 0.1), p=0.1)`
    RandomGaussianNoise(
        /// The range of the standard deviation, which is chosen per sample.
        std: (f64, f64),
    ) {
        /// The probability of applying it.
        p: f64 = 1.0,
        /// The field to transform.
        field: String = "image".into(),
    }
}

/// Casts a volume to `dtype`, and then applies the change that `choose` returns, if any.
struct ValueChange<F> {
    dtype: DType,
    choose: F,
    may_add_noise: bool,
}

impl<F: Fn(&mut Rng) -> Option<Change> + Send + Sync + 'static> Action for ValueChange<F> {
    fn apply(&self, volumes: &mut [Volume], mut context: ActionContext<'_>) -> Result<(), Fault> {
        let changes = [Change::Cast(self.dtype)].into_iter().chain((self.choose)(&mut context.rng));
        changes.for_each(|change| volumes[0].changes.push(change, context.timer));
        Ok(())
    }

    /// Only noise costs more than the copy that it is part of.
    fn estimate(&self, mut rng: Rng, features: &mut CostFeatures) {
        if self.may_add_noise {
            features.add((self.choose)(&mut rng).is_some().into());
        }
    }
}

fn bind(
    op: &dyn Op,
    schema: &mut Schema,
    position: OpPosition,
    name: &str,
    choose: impl Fn(&mut Rng) -> Option<Change> + Send + Sync + 'static,
) -> Result<Binding> {
    let index = schema.require(name)?;
    let field = &mut schema.fields[index];
    let is_numeric = field.dtype.is_some() || matches!(field.kind, Kind::Volume | Kind::Unknown);
    check_type(is_numeric, field, "numbers", "name a volume with field=")?;
    field.dtype = Some(DType::F32);
    if field.kind == Kind::Image {
        field.kind = Kind::Array;
        field.depth = Depth::Converted;
    }
    let may_add_noise = op.name() == RandomGaussianNoise::NAME;
    let action = ValueChange { dtype: DType::F32, choose, may_add_noise };
    Ok(Chain::bind(op, position, schema, &[index], action))
}

/// Binds a cast of the volume at `field` so that it fuses with the ops around it.
pub fn bind_cast(
    op: &dyn Op,
    schema: &mut Schema,
    position: OpPosition,
    field: usize,
    dtype: DType,
) -> Binding {
    schema.fields[field].dtype = Some(dtype);
    let action = ValueChange { dtype, choose: |_: &mut Rng| None, may_add_noise: false };
    Chain::bind(op, position, schema, &[field], action)
}

fn check_range(name: &str, (low, high): (f64, f64), min: f32) -> Result<()> {
    ensure(min <= low as f32 && low <= high && (high as f32).is_finite(), || {
        let floor = if min == 0.0 { "0 <= " } else { "" };
        format!("{name} must have {floor}low <= high, within float32, but is {:?}", (low, high))
    })
}

impl Behaviour for ClipIntensity {
    fn check(&self) -> Result<()> {
        check_range("the range", (self.low, self.high), f32::MIN)
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let change = Change::Clip { low: self.low as f32, high: self.high as f32 };
        bind(self, schema, position, &self.field, move |_| Some(change))
    }
}

impl Behaviour for NormalizeIntensity {
    fn check(&self) -> Result<()> {
        let mean = self.mean as f32;
        let std = self.std as f32;
        ensure(mean.is_finite() && std.is_normal() && std > 0.0, || {
            format!("mean must be finite and std above 0, not {} and {}", self.mean, self.std)
        })
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let change = Change::Standardize { mean: self.mean as f32, std: self.std as f32 };
        bind(self, schema, position, &self.field, move |_| Some(change))
    }
}

impl Behaviour for RandomBrightness {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_probability("p", self.p).and(check_range("factor", self.factor, f32::MIN))
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let Self { p, factor: (low, high), .. } = *self;
        bind(self, schema, position, &self.field, move |rng| {
            rng.chance(p).then(|| Change::Multiply(rng.uniform(low, high) as f32))
        })
    }
}

impl Behaviour for RandomGaussianNoise {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_probability("p", self.p).and(check_range("std", self.std, 0.0))
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let Self { p, std: (low, high), .. } = *self;
        bind(self, schema, position, &self.field, move |rng| {
            rng.chance(p)
                .then(|| Change::AddNoise { std: rng.uniform(low, high) as f32, seed: rng.bits() })
        })
    }
}
