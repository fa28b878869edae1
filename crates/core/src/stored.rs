//! Arrays that stay in their file until an op says which part it needs.

use std::fmt;
use std::ops::Range;

use crate::{Array, DType, Fault, Shape, Spares};

/// An array in a file. The engine reads it whole, unless a joint kernel takes it first.
pub trait StoredArray: fmt::Debug + Send + Sync {
    /// The element type.
    fn dtype(&self) -> DType;

    /// The dimensions, outermost first.
    fn shape(&self) -> &[usize];

    /// A hash that changes whenever the contents may have, for remembering what was found in them.
    fn version(&self) -> u64;

    /// Loads a range of each dimension. The result may lie in a memory map, so call
    /// [`verify`](Self::verify) after its last use.
    fn fetch(&self, region: &[Range<usize>]) -> Result<Fetched, Fault>;

    /// Fails if the file was cut short or written to while what was fetched was in use.
    fn verify(&self) -> Result<(), Fault>;

    /// The whole array, of which only `rows` of the first dimension are sure to be right. Call
    /// [`verify`](Self::verify) after its last use.
    fn lend(&self, _rows: Range<usize>, _spares: &mut Spares) -> Result<Array, Fault> {
        self.load()
    }

    /// The whole array, in memory of its own.
    fn load(&self) -> Result<Array, Fault> {
        let whole: Vec<Range<usize>> = self.shape().iter().map(|&len| 0..len).collect();
        let (dtype, shape) = (self.dtype(), self.shape());
        let array = match self.fetch(&whole)?.array.try_into_buffer() {
            Ok(buffer) => Array::from_buffer(dtype, shape, buffer),
            Err(mapped) => mapped.view().to_array()?,
        };
        self.verify().map(|()| array)
    }
}

/// A part of a [`StoredArray`] that holds the region that was asked for.
pub struct Fetched {
    /// The part. Only the region is sure to be quick to read.
    pub array: Array,
    /// Where the part starts in the stored array.
    pub origin: Shape,
}
