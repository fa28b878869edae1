//! What every other Feedline crate shares: values, schemas, errors, seeds, and the traits
//! that sources and ops implement.

mod array;
mod blocks;
mod buffer;
mod context;
mod dtype;
mod effort;
mod error;
mod files;
mod growth;
mod joint;
pub mod meter;
mod op;
mod per_process;
mod prefetch;
mod progress;
mod provenance;
mod schema;
pub mod seed;
mod shards;
mod source;
mod stored;
pub mod units;
mod value;

pub use array::{Array, ArrayView, Shape, SharedBytes, byte_len};
pub use blocks::{Access, Block, Gathered, Hold, Table, Traffic};
pub use buffer::{Buffer, Recycler, Spares};
pub use context::{COLLATE, Context, Place, READ};
pub use dtype::{DType, Element};
pub use effort::Effort;
pub use error::{Cause, Error, Fault, Result, SampleError};
pub use files::{FileRead, Files, FilesRead, Home};
pub use growth::Growth;
pub use joint::{Fields, JointKernel};
pub use meter::Meter;
pub use op::{Binding, Call, Callable, Kernel, NewArray, Op, Sink, Step, View};
pub use per_process::PerProcess;
pub use prefetch::prefetch;
pub use progress::{Progress, Stage};
pub use provenance::{ByteCache, Fetch, Identity, Provenance, Terms, cache_root};
pub use schema::{Field, Kind, Name, Schema};
pub use shards::{Flight, Shards};
pub use source::{Fingerprint, Source, Summary};
pub use stored::{Fetched, StoredArray};
pub use value::{Object, Sample, Value};
