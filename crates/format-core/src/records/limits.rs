//! The memory that indexing a file may take, which is tied to the file's size on disk.
//!
//! A few kilobytes can unpack to millions of empty lines, each of which would take eight bytes in
//! the index, or to one huge record in each of the files that are indexed at the same time.

use feedline_core::units::format_bytes;
use feedline_core::{Fault, parallel};

use crate::compression::{Expansion, UNCHECKED_EXPANSION_BYTES};

#[derive(Clone, Copy, Default)]
pub struct MemoryLimits {
    file_size: u64,
    max_index: u64,
    /// The most memory that one record may take while it is parsed.
    pub max_record: u64,
}

impl MemoryLimits {
    /// The limits for one of `files` files, which share the allowance that applies at any ratio.
    pub fn new(file_size: u64, files: usize, expansion: Expansion) -> Self {
        let by_ratio = file_size.saturating_mul(expansion.0);
        let share = |among: usize| by_ratio.max(UNCHECKED_EXPANSION_BYTES / among.max(1) as u64);
        let max_record = share(files.min(parallel::IO_THREADS));
        Self { file_size, max_index: share(files), max_record }
    }

    pub fn check_record(&self, bytes: u64) -> Result<(), Fault> {
        self.check("one record", bytes, self.max_record)
    }

    pub fn check_index(&self, bytes: u64) -> Result<(), Fault> {
        self.check("the index of its records", bytes, self.max_index)
    }

    fn check(&self, what: &str, bytes: u64, limit: u64) -> Result<(), Fault> {
        if bytes <= limit {
            return Ok(());
        }
        Err(Fault::bad_data(format!(
            "the file has {}, but {what} would take over {} of memory, as in a decompression \
             bomb; if that is right, raise max_expansion",
            format_bytes(self.file_size),
            format_bytes(limit)
        )))
    }
}

/// Appends `item`, or fails if there is no memory for it.
pub fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<(), Fault> {
    items.try_reserve(1).map_err(|_| {
        Fault::fatal(format!("there is not enough memory to index over {} records", items.len()))
    })?;
    items.push(item);
    Ok(())
}
