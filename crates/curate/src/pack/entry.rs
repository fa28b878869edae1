//! What the plan of a pack knows of each sample.

use std::ops::Range;

use feedline_io::packed::Scalar;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub index: u64,
    /// That of its key.
    pub hash: u64,
    pub weight: u32,
    /// Present if the partitioning has a field.
    pub value: Option<Box<Scalar>>,
    /// Where it lies, if the samples were spilled.
    pub spilled: SpillLocation,
}

impl Entry {
    pub fn value(&self) -> &Scalar {
        self.value.as_deref().unwrap_or(&Scalar::Null)
    }

    /// What decides its hash partition.
    pub fn partition_hash(&self) -> u64 {
        self.value.as_deref().map_or(self.hash, Scalar::hash)
    }
}

/// Where a spilled sample lies.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SpillLocation {
    /// A random number, since two runs of a job may be at work together.
    pub file: u64,
    pub start: u32,
    pub len: u32,
}

impl SpillLocation {
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}
