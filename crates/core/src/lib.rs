//! What every other Feedline crate shares: values, schemas, errors, seeds, and the traits
//! that sources and ops implement.

mod array;
mod batch_op;
mod blocks;
mod buffer;
mod context;
mod descriptors;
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
mod redact;
mod schema;
mod scratch;
pub mod seed;
mod shards;
mod shortcuts;
mod source;
mod stored;
pub mod units;
mod value;
mod vectorised;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use array::{Array, ArrayView, Shape, SharedBytes, byte_len};
pub use batch_op::{BatchKernel, Columns};
pub use blocks::{Access, Block, Gathered, Hold, Table, Traffic};
pub use buffer::{Buffer, Recycler, Spares, recycle_through};
pub use context::{COLLATE, Context, Place, READ};
pub use descriptors::{
    OpenFiles, Reopening, descriptor_budget, descriptors_are_scarce, open_regular, read_regular,
    require_regular,
};
pub use dtype::{DType, Element};
pub use effort::Effort;
pub use error::{Cause, Error, Fault, Result, SampleError, ensure};
pub use files::{
    FileRead, FileReader, Files, FilesRead, Home, OpenFile, Scope, has_scheme, is_absolute_path,
    unknown_table,
};
pub use growth::Growth;
pub use joint::{Fields, JointKernel};
pub use meter::Meter;
pub use op::{Binding, Call, Callable, Kernel, NewArray, Op, Sink, Step, View};
pub use per_process::PerProcess;
pub use prefetch::prefetch;
pub use progress::{Progress, ProgressStage};
pub use provenance::{ByteCache, Fetch, Identity, Provenance, Terms};
pub use redact::{has_broken_login, is_malformed_url, login_end, redact_url};
pub use schema::{Depth, Field, IGNORED_LABEL, Kind, Name, PER_OBJECT, Schema};
pub use scratch::{cache_folder, cache_root, lock_file, memory_file, scratch_file};
pub use shards::{Flight, Shards};
pub use shortcuts::{ShortcutStore, Shortcuts};
pub use source::{Fingerprint, Source, Summary};
pub use stored::{Fetched, StoredArray};
pub use value::{Object, Sample, Value};
pub use vectorised::vectorised;

/// A panic is reported as its sample's error, so a poisoned lock is no reason to stop.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The greatest number that divides both.
pub fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
