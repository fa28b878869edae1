//! Refusing work whose tables would not fit in memory, before any of that is taken.
//!
//! A mix or a Python object can have far more samples than any machine has bytes, and a failed
//! allocation aborts the process.

use std::hint::black_box;

use feedline_core::units::format_bytes;
use feedline_core::{Buffer, Error, Result};

use super::Dataset;
use crate::machine;

/// Smaller tables are not worth asking the system about.
const MIN_CHECKED: u64 = 16 << 20;

/// Fails unless the process has room for `bytes_each` for each of `count` samples.
pub fn check_room(action: &str, count: u64, bytes_each: u64) -> Result<()> {
    let needed = count.saturating_mul(bytes_each);
    if needed < MIN_CHECKED || is_available(needed) {
        return Ok(());
    }
    Err(Error::Resources(format!(
        "{action} needs about {} of memory for {count} samples, which is more than this process \
         can get. Apply it to fewer samples: for a mix, to its sources before mixing, or lower its \
         length= and train for more epochs",
        format_bytes(needed)
    )))
}

/// The trial allocation finds limits on the address space. It touches no page.
fn is_available(bytes: u64) -> bool {
    bytes <= machine::allowed_memory() as u64 && black_box(Buffer::zeroed(bytes as usize)).is_ok()
}

impl Dataset {
    /// Fails unless there is room for a pass over all samples that keeps `bytes_each` for each.
    #[doc(hidden)]
    pub fn check_pass(&self, action: &str, bytes_each: u64) -> Result<()> {
        // Unless the samples lie in order, they are first sorted by block.
        let layout = if self.index.is_whole() { 0 } else { size_of::<u64>() as u64 };
        check_room(action, self.len(), bytes_each + layout)
    }
}
