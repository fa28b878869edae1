//! Kernels that work on a whole batch, such as MixUp.

use crate::seed::Rng;
use crate::{Array, Fault};

/// The executable form of an op on batches. Its output must depend only on the batch and on `rng`.
pub trait BatchKernel: Send + Sync {
    /// Takes the fields that it changes, and puts each back.
    fn run(&self, batch: &mut dyn Columns, rng: &mut Rng) -> Result<(), Fault>;

    /// Converts a batch that the op is not applied to, so that it has the same types as the others.
    fn skip(&self, batch: &mut dyn Columns) -> Result<(), Fault>;
}

/// A batch's fields, by name.
pub trait Columns {
    /// False for each padding or replacement sample, which must not be mixed into any other row.
    fn valid(&self) -> &[bool];

    /// Each row's index in the dataset.
    fn indices(&self) -> &[u64];

    /// Whether it has that field.
    fn has(&self, name: &str) -> bool;

    /// Removes a field's array, whose first dimension is the sample.
    fn take(&mut self, name: &str) -> Result<Array, Fault>;

    /// Sets a field that was taken.
    fn put(&mut self, name: &str, array: Array);
}
