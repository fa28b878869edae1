//! Kernels that apply the same random parameters to several fields, such as a volume and its label.

use std::any::Any;

use crate::{Context, CostFeatures, DType, Fault, Step, Value};

/// The executable form of ops that work on several fields, or on arrays that are still in a file.
///
/// Its output must depend only on the input and on the context's RNG.
pub trait JointKernel: Any + Send + Sync {
    /// Takes the fields that it changes, and returns each with `put` or `claim`.
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault>;

    /// Fuses `next` into this kernel if the result is bit-exact; otherwise returns it.
    fn absorb(&mut self, next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        Some(next)
    }

    /// Lines for `explain()` on what was fused or pushed down.
    fn explain(&self) -> Vec<String> {
        Vec::new()
    }

    /// If it needs only a part of a file: the field with the file's bytes, and the op that reads
    /// that part from a path in the same field.
    fn partial_reader(&self) -> Option<(usize, Step)> {
        None
    }

    /// If it tokenises: the position of the field, and the id that the tokenizer pads with.
    fn pad_id(&self) -> Option<(usize, u32)> {
        None
    }

    /// Adds the cost features that follow from the sample's random parameters.
    fn estimate(&self, _cx: &Context, _features: &mut CostFeatures) {}
}

/// A sample's fields, by their position in the schema.
pub trait Fields {
    /// Removes a field's value.
    fn take(&mut self, field: usize) -> Result<Value, Fault>;

    /// Sets a field's value.
    fn put(&mut self, field: usize, value: Value);

    /// Memory for a field's new array, with arbitrary contents. Call it after all slow work.
    fn claim(&mut self, field: usize, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault>;
}
