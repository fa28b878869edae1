//! Copying an array's bytes on their way into or out of Python.

use feedline_sys::{AllocError, Buffer};
use pyo3::prelude::*;

/// Below this, a copy is over sooner than a busy GIL comes back.
const LARGE: usize = 4 << 20;

/// A large copy lets go of the GIL, or Ctrl-C and the loop would queue behind every worker's.
pub fn copy_of(py: Python<'_>, bytes: &[u8]) -> Result<Buffer, AllocError> {
    if bytes.len() < LARGE { Buffer::copy_of(bytes) } else { py.detach(|| Buffer::copy_of(bytes)) }
}
