//! Memory that a process shares with its worker processes: counters, and a table of byte strings.
//!
//! Both are regions of anonymous files. No descriptor or address leaves this module, so every access
//! follows its protocols. A process that writes to the files through `/proc` can break them, just as
//! it can through `/proc/PID/mem`.

mod atomics;
mod file;
mod mapping;
mod table;

pub use atomics::{Atomics, SharedAtomics};
pub use file::{pinned_descriptor_budget, random_id};
pub use table::{PinnedEntry, SharedTable, TableLocation};
