//! Rejecting work whose tables would not fit in memory, before any of them is allocated.
//!
//! A mix or a Python object can have far more samples than any machine has bytes, and a failed
//! allocation aborts the process.

use std::hint::black_box;

use feedline_core::units::format_bytes;
use feedline_core::{Buffer, Error, Result, machine};

use super::views::Scanner;

/// Smaller tables are not worth asking the system about.
const MIN_CHECKED: u64 = 16 << 20;

/// Fails unless the process can allocate `bytes_each` for each of `count` samples.
pub fn require_memory(action: &str, count: u64, bytes_each: u64) -> Result<()> {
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

impl Scanner<'_> {
    /// Fails unless there is memory for a pass over all samples that keeps `bytes_each` for each.
    pub fn check_memory(self, action: &str, bytes_each: u64) -> Result<()> {
        // Unless the samples are stored in order, they are first sorted by block.
        let layout = if self.0.index.is_whole() { 0 } else { size_of::<u64>() as u64 };
        require_memory(action, self.0.len(), bytes_each + layout)
    }
}
