//! Batches: their memory, their assembly by many threads, and their finished form.

mod assembly;
mod collate;
mod finishing;
mod outcome;
mod padding;
mod pool;
mod slots;
mod streaming;

use std::sync::Arc;

use feedline_core::{Array, Name, SampleError, Value};

pub use self::assembly::{Assembly, ColumnLayout, Layout};
pub use self::finishing::Finishing;
pub use self::outcome::{Cells, Outcome};
pub use self::padding::{Pad, Side};
pub use self::pool::Pool;
pub use self::slots::{Chunk, Claims, Seat};

/// One field of every sample in a batch.
#[derive(Debug)]
#[non_exhaustive]
pub enum Values {
    /// One array whose first dimension is the sample.
    Stacked(Array),
    /// A value for each sample, where they are not arrays of one type and shape.
    List(Vec<Value>),
}

/// The samples of one step. Its memory is reused only after it is dropped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The fields, in order.
    pub fields: Vec<(Name, Values)>,
    /// Each row's index in the dataset. For a stand-in, that of the sample that stands in.
    pub indices: Vec<u64>,
    /// False for each stand-in: padding, or the replacement of a bad sample.
    pub valid: Vec<bool>,
    /// The bad samples that were replaced.
    pub replaced: Vec<SampleError>,
    /// Each row's position in the epoch's order.
    pub(crate) positions: Vec<u64>,
    pub(crate) guess: Guess,
}

/// The columns that later batches should be opened with.
#[derive(Debug, Default)]
pub(crate) enum Guess {
    #[default]
    LikeFields,
    /// For a batch that user code has collated, whose fields say nothing of its rows.
    Columns(Arc<Layout>),
    Unchanged,
}

impl Batch {
    /// The name of a list of whole samples, which no field can have.
    #[doc(hidden)]
    pub const SAMPLES: &str = "\0samples";

    /// The first row's position in the epoch's order.
    #[doc(hidden)]
    pub fn position(&self) -> u64 {
        self.positions[0]
    }

    /// The number of rows, stand-ins included.
    pub fn rows(&self) -> usize {
        self.indices.len()
    }

    /// The field called `name`.
    pub fn get(&self, name: &str) -> Option<&Values> {
        self.fields.iter().find(|(field, _)| &**field == name).map(|(_, values)| values)
    }

    /// The field called `name`, if it is stacked.
    pub fn array(&self, name: &str) -> Option<&Array> {
        match self.get(name)? {
            Values::Stacked(array) => Some(array),
            Values::List(_) => None,
        }
    }

    /// The bytes that its values hold.
    pub(crate) fn byte_len(&self) -> usize {
        let stacked = self.fields.iter().map(|(_, values)| match values {
            Values::Stacked(array) => array.bytes().len(),
            Values::List(_) => 0,
        });
        stacked.sum::<usize>() + self.listed_bytes()
    }

    /// The bytes that its lists hold.
    fn listed_bytes(&self) -> usize {
        let lists = self.fields.iter().filter_map(|(_, values)| match values {
            Values::List(list) => Some(list),
            Values::Stacked(_) => None,
        });
        lists.flatten().map(Value::byte_len).sum()
    }
}
