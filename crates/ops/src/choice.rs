//! The ops that choose at random among other ops.

use std::sync::Arc;

use feedline_core::seed::combine;
use feedline_core::{BatchKernel, Columns, NewArray};
use feedline_op_kit::BranchSelector;
use feedline_op_kit::prelude::*;
use feedline_ops_image::fuse_branches;

use crate::op_list::OpList;

define_op! {
    /// Applies all of its ops in order, or none of them. They must preserve each field's type.
    ///
    /// In Python: `ops.RandomApply([ops.ColorJitter(0.4, 0.4)], p=0.8)`
    RandomApply(
        /// The ops: either all per-sample or all per-batch.
        transforms: OpList,
    ) {
        /// The probability of applying them.
        p: f64 = 0.5,
    }
}

define_op! {
    /// Applies one of its ops, chosen at random. They must produce the same field types.
    ///
    /// In Python: `ops.RandomChoice([ops.MixUp(), ops.CutMix()])`
    RandomChoice(
        /// The ops: either all per-sample or all per-batch. Group several with `RandomApply(ops,
        /// p=1)`.
        transforms: OpList,
    ) {
        /// Their relative weights (default: equal).
        p: Option<Vec<f64>> = None,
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
        let are_valid = weights.iter().all(|&weight| weight >= 0.0) && sum > 0.0 && sum.is_finite();
        ensure(weights.len() == count && are_valid, || {
            format!("p must be {count} weights of at least 0, and one above, not {weights:?}")
        })?;
        Ok(weights.into_iter().zip(self.transforms.ops().map(|op| vec![op])).collect())
    }
}

macro_rules! choosing {
    ($($op:ident),*) => {$(
        impl Behaviour for $op {
            const RANDOM: bool = true;

            fn output_version(&self) -> u32 {
                let versions = self.transforms.ops().map(|op| op.version().into());
                versions.fold(Self::VERSION.into(), combine) as u32
            }

            fn opens_files(&self) -> bool {
                self.transforms.ops().any(|op| op.reads_files())
            }

            fn needs_batches(&self) -> bool {
                self.transforms.ops().any(|op| op.is_for_batches())
            }

            fn random_moves(&self, _: bool) -> Vec<(&'static str, Option<String>)> {
                random_moves(&self.transforms)
            }

            fn check(&self) -> Result<()> {
                check_ops(&self.transforms).and_then(|()| self.branches().map(drop))
            }

            fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
                bind(&self.branches()?, schema, position)
            }
        }
    )*};
}

choosing!(RandomApply, RandomChoice);

/// Deterministic ops are random only through the choice of branch, so each name counts once.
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

fn bind(branches: &Branches<'_>, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
    let selector = BranchSelector::new(position, branches.iter().map(|(weight, _)| *weight));
    let mut stream = position.draw;
    let mut bound = Vec::new();
    let mut common = None::<Schema>;
    for (_, ops) in branches {
        let mut branch_schema = schema.clone();
        let mut bindings = Vec::new();
        for op in ops {
            stream = combine(stream, position.draw);
            let binding = op
                .bind(&mut branch_schema, OpPosition { draw: stream, ..position })
                .map_err(|error| error.about(op.name()))?;
            if let Binding::Field { field, output, .. } = &binding {
                branch_schema.fields[*field] = output.clone();
            }
            bindings.push(binding);
        }
        bound.push(bindings);
        if ops.is_empty() && branches[0].1.iter().any(|op| op.is_for_batches()) {
            continue;
        }
        common = Some(match common {
            Some(common) if !branch_schema.open => merged(common, &branch_schema)?,
            Some(common) if common.fields.len() >= branch_schema.fields.len() => common,
            _ => branch_schema,
        });
    }
    *schema = common.expect("there is a branch");
    Ok(match fuse_branches(&mut bound, &selector) {
        Some(Binding::Field { field, kernel, .. }) => {
            Binding::Field { field, output: schema.fields[field].clone(), kernel }
        }
        Some(joint) => joint,
        None if bound.iter().flatten().any(|binding| matches!(binding, Binding::Batch(_))) => {
            let kernel =
                |binding| if let Binding::Batch(kernel) = binding { Some(kernel) } else { None };
            let kernels = |branch: Vec<Binding>| branch.into_iter().filter_map(kernel).collect();
            Binding::Batch(Box::new(OnBatches {
                selector,
                branches: bound.into_iter().map(kernels).collect(),
            }))
        }
        None => {
            let kernel_of = |binding| match binding {
                Binding::Field { field, kernel, .. } => Box::new(OnField(field, kernel)),
                Binding::Joint(kernel) => kernel,
                Binding::Batch(_) => unreachable!("none is for batches"),
            };
            let kernels_of = |branch: Vec<Binding>| branch.into_iter().map(kernel_of).collect();
            Binding::Joint(Box::new(OnSamples {
                selector,
                branches: bound.into_iter().map(kernels_of).collect(),
            }))
        }
    })
}

/// The schema that describes the results of both branches.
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
            "the fields must have the same types and rates in every branch, but may be {ours} or {theirs}"
        ))
    })?;
    Ok(ours)
}

struct OnBatches {
    selector: BranchSelector,
    branches: Vec<Vec<Box<dyn BatchKernel>>>,
}

impl BatchKernel for OnBatches {
    fn run(&self, batch: &mut dyn Columns, rng: &mut Rng) -> Result<(), Fault> {
        match &self.branches[self.selector.pick(rng)][..] {
            [] => self.skip(batch),
            kernels => kernels.iter().try_for_each(|kernel| kernel.run(batch, rng)),
        }
    }

    fn skip(&self, batch: &mut dyn Columns) -> Result<(), Fault> {
        self.branches[0].iter().try_for_each(|kernel| kernel.skip(batch))
    }
}

struct OnSamples {
    selector: BranchSelector,
    branches: Vec<Vec<Box<dyn JointKernel>>>,
}

impl JointKernel for OnSamples {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        for kernel in &self.branches[self.selector.choice(cx)] {
            let mut intermediate = Intermediate { fields, claimed: Vec::new() };
            kernel.run(&mut intermediate, cx)?;
            for (field, array) in intermediate.claimed {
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

/// Keeps a kernel's outputs out of the batch buffer, since the next op may need them.
struct Intermediate<'a> {
    fields: &'a mut dyn Fields,
    claimed: Vec<(usize, NewArray)>,
}

impl Fields for Intermediate<'_> {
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
