//! Runs ops on one sample, without a dataset or a loader.

use feedline_core::{
    Binding, Context, DType, Fault, Fields, JointKernel, Kernel, NewArray, OpPosition, Sample,
    Schema, Sink, Step, Value, View,
};
use feedline_op_kit::FieldSink;
use serde_json::Value as Json;

/// The op called `name`, from the registry.
pub fn op(name: &str, params: Json) -> Step {
    feedline_ops::registry::make(name, serde_json::from_value(params).unwrap()).unwrap()
}

#[derive(Default)]
struct Values {
    values: Vec<Value>,
    claimed: Vec<(usize, NewArray)>,
}

impl Fields for Values {
    fn take(&mut self, field: usize) -> Result<Value, Fault> {
        Ok(std::mem::replace(&mut self.values[field], Value::Null))
    }

    fn put(&mut self, field: usize, value: Value) {
        self.values[field] = value;
    }

    fn claim(&mut self, field: usize, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        self.claimed.push_mut((field, NewArray::default())).1.claim(dtype, shape)
    }
}

enum Bound {
    Field(usize, Box<dyn Kernel>),
    Joint(Box<dyn JointKernel>),
}

/// Applies `steps` to `fields`, and fuses consecutive kernels if `fuses`. An error is its message.
pub fn run(
    steps: &[Step],
    fields: Vec<(&str, Value)>,
    seed: u64,
    fuses: bool,
) -> Result<Sample, String> {
    let mut schema = Schema::default();
    let mut values = Values::default();
    for (name, value) in fields {
        schema.fields.push(feedline_core::Field::of(name, &value));
        values.values.push(value);
    }
    let mut kernels = Vec::new();
    for (number, step) in (0..).zip(steps) {
        let Step::Op(op) = step else { panic!("{step:?} is not an op") };
        let position = OpPosition { draw: number, ..OpPosition::default() };
        let binding = op.bind(&mut schema, position).map_err(|error| error.to_string())?;
        if let Binding::Field { field, output, .. } = &binding {
            schema.fields[*field] = output.clone();
        }
        let next = match (kernels.last_mut().filter(|_| fuses), binding) {
            (Some(Bound::Field(at, last)), Binding::Field { field, kernel, .. })
                if *at == field =>
            {
                last.absorb(kernel).map(|kernel| Bound::Field(field, kernel))
            }
            (Some(Bound::Joint(last)), Binding::Joint(kernel)) => {
                last.absorb(kernel).map(Bound::Joint)
            }
            (_, Binding::Field { field, kernel, .. }) => Some(Bound::Field(field, kernel)),
            (_, Binding::Joint(kernel)) => Some(Bound::Joint(kernel)),
            (_, Binding::Batch(_)) => panic!("{step:?} needs batches"),
        };
        kernels.extend(next);
    }
    values.values.resize_with(schema.fields.len(), || Value::Null);
    let mut cx = Context::default();
    cx.sample_seed = seed;
    for kernel in kernels {
        let result = match kernel {
            Bound::Field(field, kernel) => {
                let input = values.take(field).unwrap();
                kernel.run(View::of(&input).unwrap(), &mut cx, &mut FieldSink(&mut values, field))
            }
            Bound::Joint(kernel) => kernel.run(&mut values, &mut cx),
        };
        result.map_err(|fault| fault.reason().to_owned())?;
        for (field, array) in values.claimed.drain(..) {
            values.values[field] = Value::Array(array.finish().unwrap());
        }
    }
    let mut sample = Sample::default();
    for (field, value) in schema.fields.into_iter().zip(values.values) {
        sample.set(field.name, value);
    }
    Ok(sample)
}

/// The shape and the elements of a field.
pub fn array<T: feedline_core::Element + Copy>(
    sample: &Sample,
    name: &str,
) -> (Vec<usize>, Vec<T>) {
    let array = sample.get(name).and_then(Value::as_array).unwrap();
    (array.shape().into(), array.as_slice().unwrap().into())
}
