//! Batches: their memory, their assembly by many threads, and the finished [`Batch`].

mod assembly;
mod collate;
mod outcome;
mod padding;
mod pool;
mod slots;
mod transforms;

use std::sync::Arc;

use feedline_core::{Array, Name, SampleError, Value};

pub use self::assembly::{Assembly, ColumnLayout, Layout};
pub use self::outcome::{Cells, Outcome};
pub use self::padding::{Pad, Side};
pub use self::pool::{Pool, PoolCounts};
pub use self::slots::{BatchSlot, Chunk, Claims};
pub use self::transforms::Finishing;

/// One field of every sample in a batch.
#[derive(Debug)]
#[non_exhaustive]
pub enum Values {
    /// One array whose first dimension is the sample.
    Stacked(Array),
    /// A value for each sample, where they are not arrays of one type and shape.
    List(Vec<Value>),
}

/// The samples of one training step, by field. Its memory is reused only after it is dropped.
///
/// ```
/// use feedline::{Array, Loader, LoaderOptions};
///
/// let labels = Array::from_vec(vec![7i64, 8, 9, 10], &[4])?;
/// let data = feedline::from_arrays([("label", labels.into())])?;
/// let batch = Loader::new(&data, &LoaderOptions::new(2))?.batch_at(1, 0)?;
/// assert_eq!(batch.indices, [2, 3]);
/// assert_eq!(batch.array("label").unwrap().as_slice(), Some(&[9i64, 10][..]));
/// # Ok::<(), feedline::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The fields, in order.
    pub fields: Vec<(Name, Values)>,
    /// Each row's index in the dataset. For a padding or replacement sample, it is that sample's
    /// index.
    pub indices: Vec<u64>,
    /// False for each row that is a padding sample, or the replacement of a bad sample.
    pub valid: Vec<bool>,
    /// The bad samples that were replaced.
    pub replaced: Vec<SampleError>,
    /// Each row's position in the epoch's order.
    #[doc(hidden)]
    pub positions: Vec<u64>,
    #[doc(hidden)]
    pub guess: Guess,
}

/// The columns that later batches should be opened with.
#[derive(Debug, Default)]
pub enum Guess {
    /// Those in which this batch's fields were stacked.
    #[default]
    LikeFields,
    /// These, for a batch whose fields no longer show the layout of its rows.
    Columns(Arc<Layout>),
    /// Those that they are opened with now.
    Unchanged,
}

impl Batch {
    /// The name of a list of whole samples, which no field can have.
    #[doc(hidden)]
    pub const SAMPLES: &str = "\0samples";

    /// The batch that user code has collated from `rows`.
    #[doc(hidden)]
    pub fn collated(fields: Vec<(Name, Values)>, rows: Outcome, guess: Guess) -> Self {
        let Outcome { positions, indices, valid, .. } = rows;
        Self { fields, indices, valid, replaced: Vec::new(), positions, guess }
    }

    /// The first row's position in the epoch's order.
    #[doc(hidden)]
    pub fn position(&self) -> u64 {
        self.positions[0]
    }

    /// The number of rows, including padding and replacement samples.
    pub fn rows(&self) -> usize {
        self.indices.len()
    }

    /// The field called `name`.
    pub fn get(&self, name: &str) -> Option<&Values> {
        self.fields.iter().find(|(field, _)| &**field == name).map(|(_, values)| values)
    }

    /// The field called `name`, if it is stacked into one array.
    pub fn array(&self, name: &str) -> Option<&Array> {
        match self.get(name)? {
            Values::Stacked(array) => Some(array),
            Values::List(_) => None,
        }
    }

    /// The size of its values in bytes.
    #[doc(hidden)]
    pub fn byte_len(&self) -> usize {
        let bytes = |(_, values): &(Name, Values)| match values {
            Values::Stacked(array) => array.bytes().len(),
            Values::List(list) => list.iter().map(Value::byte_len).sum(),
        };
        self.fields.iter().map(bytes).sum()
    }
}
