//! Arrays that stay in their file until an op says which part it needs.

use std::fmt;
use std::ops::Range;

use crate::{Array, DType, Fault, Scratch, Shape};

/// An array in a file. The engine reads it whole, unless a joint kernel takes it first.
pub trait StoredArray: fmt::Debug + Send + Sync {
    /// The element type.
    fn dtype(&self) -> DType;

    /// The dimensions, outermost first.
    fn shape(&self) -> &[usize];

    /// A hash that changes whenever the contents may have, as a key for results computed from them.
    fn version(&self) -> u64;

    /// Loads a range of each dimension. The result may lie in a memory map, so call
    /// [`verify`](Self::verify) after its last use.
    fn fetch(&self, region: &[Range<usize>]) -> Result<Fetched, Fault>;

    /// Fails if the file was truncated or modified while the fetched data was in use.
    fn verify(&self) -> Result<(), Fault>;

    /// The whole array, in which only `rows` of the first dimension are guaranteed to be filled.
    /// Call [`verify`](Self::verify) after its last use.
    fn lend(&self, _rows: Range<usize>, _scratch: &mut Scratch) -> Result<Array, Fault> {
        self.load()
    }

    /// A copy of the whole array.
    fn load(&self) -> Result<Array, Fault> {
        let whole: Vec<Range<usize>> = self.shape().iter().map(|&len| 0..len).collect();
        let dtype = self.dtype();
        let shape = self.shape();
        let array = match self.fetch(&whole)?.array.try_into_buffer() {
            Ok(buffer) => Array::from_buffer(dtype, shape, buffer),
            Err(mapped) => mapped.view().to_array()?,
        };
        self.verify().map(|()| array)
    }
}

/// A part of a [`StoredArray`] that contains the requested region.
pub struct Fetched {
    /// The part. Only the region is guaranteed to be fast to read.
    pub array: Array,
    /// Where the part starts in the stored array.
    pub origin: Shape,
}
