//! Raw memory and system calls, behind safe interfaces.
//!
//! This is the lowest layer, so it reports failures as `std::io::Error` or as its own small types.

mod buffer;
pub mod cgroups;
pub mod clock;
mod cpu_prefetch;
mod descriptors;
pub mod files;
pub mod host;
pub mod locks;
mod memfd;
pub mod mmap;
pub mod nontemporal;
pub mod orphan;
pub mod page_cache;
mod per_process;
pub mod process;
mod shared_arena;
mod shared_mapping;
pub mod shared_region;
mod vectorised;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::{AllocError, Buffer, Recycler, Scratch, SharedBytes, recycle_through};
pub use cpu_prefetch::prefetch;
pub use descriptors::{
    OpenFiles, ReopenCost, descriptor_budget, descriptors_are_scarce, open_regular, read_regular,
    require_regular,
};
pub use memfd::memory_file;
pub use per_process::PerProcess;
pub use shared_arena::Arena;
pub use shared_mapping::Mapping;
pub use vectorised::vectorised;

/// Locks `mutex`, even if it is poisoned: a panic is reported as its sample's error, and work goes on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
