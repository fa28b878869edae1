//! The ops that choose at random among other ops.

use std::sync::Arc;

use feedline_core::seed::{Rng, combine};
use feedline_core::{
    BatchKernel, Binding, Columns, Context, DType, Error, Fault, Field, Fields, JointKernel, Kind,
    NewArray, Op, Place, Result, Schema, Sink, Value, View,
};

use crate::OpList;
use crate::define::{Behaviour, check_probability, define_op, ensure};
use crate::fields::{FieldSink, take_loaded};
use crate::image::fuse_branches;

define_op! {
    /// Applies some ops in order, or none of them. They must keep each field's type.
    RandomApply(
        /// The ops: all for samples, or all for batches.
        transforms: OpList,
    ) {
        /// The probability that it does.
        p: f64 = 0.5,
    }
}

define_op! {
    /// Applies one of some ops. They must give fields of the same types.
    RandomChoice(
        /// The ops: all for samples, or all for batches. `RandomApply(ops, p=1)` makes one of several.
        transforms: OpList,
    ) {
        /// How likely each is, in any unit. By default equally.
        p: Option<Vec<f64>> = None,
    }
}

/// Chooses one of several branches.
#[derive(Clone)]
pub struct Gate {
    place: Place,
    /// The weights up to and including each branch.
    sums: Arc<[f64]>,
}

impl Gate {
    fn pick(&self, rng: &mut Rng) -> usize {
        let point = rng.uniform(0.0, self.sums[self.sums.len() - 1]);
        self.sums.partition_point(|&sum| sum <= point).min(self.sums.len() - 1)
    }

    /// The branch of the current sample.
    pub fn choice(&self, cx: &Context) -> usize {
        self.pick(&mut cx.rng(self.place))
    }
}

/// Each branch's weight and ops.
type Branches<'a> = Vec<(f64, Vec<&'a Arc<dyn Op>>)>;

impl RandomApply {
    fn branches(&self) -> Result<Branches<'_>> {
        check_probability("p", self.p)?;
        let skipping = (self.p < 1.0).then(|| (1.0 - self.p, Vec::new()));
        Ok([(self.p, self.transforms.ops().collect())].into_iter().chain(skipping).collect())
    }
}

impl RandomChoice {
    fn branches(&self) -> Result<Branches<'_>> {
        let count = self.transforms.len();
        let weights = self.p.clone().unwrap_or_else(|| vec![1.0; count]);
        let sum: f64 = weights.iter().sum();
        let are_sound = weights.iter().all(|&weight| weight >= 0.0) && sum > 0.0 && sum.is_finite();
        ensure(weights.len() == count && are_sound, || {
            format!("p must be {count} weights of at least 0, and one above, not {weights:?}")
        })?;
        Ok(weights.into_iter().zip(self.transforms.ops().map(|op| vec![op])).collect())
    }
}

macro_rules! choosing {
    ($($op:ident),*) => {$(
        impl Behaviour for $op {
            const RANDOM: bool = true;

            fn results_version(&self) -> u32 {
                let versions = self.transforms.ops().map(|op| op.version().into());
                versions.fold(Self::VERSION.into(), combine) as u32
            }

            fn opens_files(&self) -> bool {
                self.transforms.ops().any(|op| op.reads_files())
            }

            fn needs_batches(&self) -> bool {
                self.transforms.ops().any(|op| op.is_for_batches())
            }

            fn moves(&self, _: bool) -> Vec<(&'static str, Option<String>)> {
                random_moves(&self.transforms)
            }

            fn check(&self) -> Result<()> {
                check_ops(&self.transforms).and_then(|()| self.branches().map(drop))
            }

            fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
                bind(&self.branches()?, schema, place)
            }
        }
    )*};
}

choosing!(RandomApply, RandomChoice);

/// Ops that draw nothing themselves share the gate's draw, so those of one name count once.
fn random_moves(list: &OpList) -> Vec<(&'static str, Option<String>)> {
    let mut moves: Vec<_> = list.ops().flat_map(|op| op.random_moves(false)).collect();
    for (name, field) in list.ops().flat_map(|op| op.random_moves(true)) {
        if moves.iter().all(|(known, _)| *known != name) {
            moves.push((name, field));
        }
    }
    moves
}

fn check_ops(list: &OpList) -> Result<()> {
    ensure(list.len() > 0 && list.ops().count() == list.len(), || {
        "transforms must be one or more native ops".into()
    })?;
    let for_batches = list.ops().filter(|op| op.is_for_batches()).count();
    ensure([0, list.len()].contains(&for_batches), || {
        "transforms must be all for samples, or all for batches".into()
    })?;
    list.ops().try_for_each(|op| op.check())
}

fn bind(branches: &Branches<'_>, schema: &mut Schema, place: Place) -> Result<Binding> {
    let sums = branches.iter().scan(0.0, |sum, (weight, _)| {
        *sum += weight;
        Some(*sum)
    });
    let (gate, mut draw) = (Gate { place, sums: sums.collect() }, place.draw);
    let (mut bound, mut common) = (Vec::new(), None::<Schema>);
    for (_, ops) in branches {
        let (mut own, mut bindings) = (schema.clone(), Vec::new());
        for op in ops {
            draw = combine(draw, place.draw);
            let binding = op
                .bind(&mut own, Place { draw, ..place })
                .map_err(|error| error.about(op.name()))?;
            if let Binding::Field { field, output, .. } = &binding {
                own.fields[*field] = output.clone();
            }
            bindings.push(binding);
        }
        bound.push(bindings);
        if ops.is_empty() && branches[0].1.iter().any(|op| op.is_for_batches()) {
            continue;
        }
        common = Some(match common {
            Some(common) if !own.open => merged(common, &own)?,
            Some(common) if common.fields.len() >= own.fields.len() => common,
            _ => own,
        });
    }
    *schema = common.expect("there is a branch");
    Ok(match fuse_branches(&mut bound, &gate) {
        Some(Binding::Field { field, kernel, .. }) => {
            Binding::Field { field, output: schema.fields[field].clone(), kernel }
        }
        Some(joint) => joint,
        None if bound.iter().flatten().any(|binding| matches!(binding, Binding::Batch(_))) => {
            let kernel =
                |binding| if let Binding::Batch(kernel) = binding { Some(kernel) } else { None };
            let kernels = |branch: Vec<Binding>| branch.into_iter().filter_map(kernel).collect();
            Binding::Batch(Box::new(OnBatches {
                gate,
                branches: bound.into_iter().map(kernels).collect(),
            }))
        }
        None => {
            let step = |binding| match binding {
                Binding::Field { field, kernel, .. } => Box::new(OnField(field, kernel)),
                Binding::Joint(kernel) => kernel,
                Binding::Batch(_) => unreachable!("none is for batches"),
            };
            let steps = |branch: Vec<Binding>| branch.into_iter().map(step).collect();
            Binding::Joint(Box::new(OnSamples {
                gate,
                branches: bound.into_iter().map(steps).collect(),
            }))
        }
    })
}

/// What is true of the results of both branches.
fn merged(mut ours: Schema, theirs: &Schema) -> Result<Schema> {
    let common = |(a, b): (&Field, &Field)| match (a.kind, b.kind) {
        _ if a == b => Some(a.clone()),
        _ if a.name != b.name || a.rate != b.rate => None,
        // Boxes become float32 if any branch may move them.
        (Kind::Boxes, other) if other != Kind::Boxes => Some(a.clone()),
        (other, Kind::Boxes) if other != Kind::Boxes => Some(b.clone()),
        _ => a.clone().common_with(b),
    };
    let fields: Option<Vec<Field>> = ours.fields.iter().zip(&theirs.fields).map(common).collect();
    ours.fields = fields.filter(|_| ours.fields.len() == theirs.fields.len()).ok_or_else(|| {
        Error::Argument(format!(
            "the fields must have the same types and rates whatever is drawn, but may be {ours} or {theirs}"
        ))
    })?;
    Ok(ours)
}

struct OnBatches {
    gate: Gate,
    branches: Vec<Vec<Box<dyn BatchKernel>>>,
}

impl BatchKernel for OnBatches {
    fn run(&self, batch: &mut dyn Columns, rng: &mut Rng) -> Result<(), Fault> {
        match &self.branches[self.gate.pick(rng)][..] {
            [] => self.skip(batch),
            kernels => kernels.iter().try_for_each(|kernel| kernel.run(batch, rng)),
        }
    }

    fn skip(&self, batch: &mut dyn Columns) -> Result<(), Fault> {
        self.branches[0].iter().try_for_each(|kernel| kernel.skip(batch))
    }
}

struct OnSamples {
    gate: Gate,
    branches: Vec<Vec<Box<dyn JointKernel>>>,
}

impl JointKernel for OnSamples {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        for kernel in &self.branches[self.gate.choice(cx)] {
            let mut between = Between { fields, claimed: Vec::new() };
            kernel.run(&mut between, cx)?;
            for (field, array) in between.claimed {
                fields.put(field, array.finish().map_or(Value::Null, Value::Array));
            }
        }
        Ok(())
    }
}

struct OnField(usize, Box<dyn feedline_core::Kernel>);

impl JointKernel for OnField {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let value = take_loaded(fields, self.0)?;
        let input = View::of(&value).ok_or_else(|| Fault::bad_data("its field has no value"))?;
        self.1.run(input, cx, &mut FieldSink(fields, self.0))
    }
}

/// Fields whose results stay out of the batch, since the next op may want them.
struct Between<'a> {
    fields: &'a mut dyn Fields,
    claimed: Vec<(usize, NewArray)>,
}

impl Fields for Between<'_> {
    fn take(&mut self, field: usize) -> Result<Value, Fault> {
        self.fields.take(field)
    }

    fn put(&mut self, field: usize, value: Value) {
        self.fields.put(field, value);
    }

    fn claim(&mut self, field: usize, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        self.claimed.push_mut((field, NewArray::default())).1.claim(dtype, shape)
    }
}
