//! What every other Feedline crate shares: values, schemas, errors, seeds, and the traits
//! that sources and ops implement.

#![forbid(unsafe_code)]

mod array;
mod context;
mod cost_features;
mod display;
mod dtype;
mod error;
mod files;
mod launcher;
pub mod machine;
pub mod meter;
mod op;
pub mod parallel;
mod progress;
mod redact;
mod schema;
mod scratch;
pub mod seed;
mod seek_index;
mod source;
mod stored;
pub mod units;
mod value;

pub use array::{Array, ArrayView, Shape, byte_len};
pub use context::{COLLATE, Context, OpPosition, READ};
pub use cost_features::CostFeatures;
pub use dtype::{DType, Element};
pub use error::{Cause, Encoded, Error, Fault, Result, SampleError, catch_panic, ensure};
pub use feedline_sys::{Buffer, Scratch, SharedBytes, lock};
pub use files::{
    FileAccess, FileRead, FileReader, Files, FilesRead, OpenFile, Scope, is_absolute_path,
    unknown_table,
};
pub use meter::Meter;
pub use op::{
    BatchKernel, Binding, Call, Callable, Columns, Fields, JointKernel, Kernel, NewArray, Op, Sink,
    Step, View,
};
pub use progress::{Progress, ProgressStage};
pub use redact::{has_broken_login, has_scheme, is_malformed_url, login_end, redact_url};
pub use schema::{Depth, Field, IGNORED_LABEL, Kind, PER_OBJECT, Schema};
pub use scratch::{cache_folder, cache_root, lock_file, scratch_file};
pub use seek_index::{SeekIndexStore, SeekIndexes};
pub use source::{
    Access, Block, BlockPin, BlockStorage, ByteCache, CacheConstraints, Cacheable, Capabilities,
    Columnar, Fetch, FileBacked, Fingerprint, Gathered, Growth, Identity, KeyIndex, LoadLimit,
    Provenance, Shards, Source, Summary, Table, Traffic,
};
pub use stored::{Fetched, StoredArray};
pub use value::{Name, Object, Sample, Value};

/// The greatest common divisor.
pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The median of `values`, or the lower of the middle two. `None` if there are none.
pub fn lower_median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied()
}
