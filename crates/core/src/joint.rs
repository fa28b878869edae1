//! Kernels that change several fields with one draw, such as a volume and its label.

use std::any::Any;

use crate::{Context, DType, Effort, Fault, Step, Value};

/// The running form of ops that work on several fields, and on arrays that are still in a file.
///
/// Its output must depend only on the input and on the draws of its context.
pub trait JointKernel: Any + Send + Sync {
    /// Takes the fields that it changes, and gives each back by `put` or `claim`.
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault>;

    /// Takes over the work of `next` if it can give the very same bytes; otherwise returns it.
    fn absorb(&mut self, next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        Some(next)
    }

    /// Sentences on what was fused or pushed down.
    fn explain(&self) -> Vec<String> {
        Vec::new()
    }

    /// If it needs only a part of a file: the field with the file's bytes, and the op that gives it
    /// that part from a path in the same field.
    fn partial_reader(&self) -> Option<(usize, Step)> {
        None
    }

    /// If it tokenises: the position of the field, and the id that the tokenizer pads with.
    fn pad_id(&self) -> Option<(usize, u32)> {
        None
    }

    /// Adds what the context's draws say of the work to come.
    fn estimate(&self, _cx: &Context, _effort: &mut Effort) {}
}

/// A sample's fields, by their position in the schema.
pub trait Fields {
    /// Removes a field's value.
    fn take(&mut self, field: usize) -> Result<Value, Fault>;

    /// Sets a field's value.
    fn put(&mut self, field: usize, value: Value);

    /// Memory for a field's new array, with arbitrary contents. All slow work should be done.
    fn claim(&mut self, field: usize, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault>;
}
