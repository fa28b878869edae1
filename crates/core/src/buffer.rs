//! Aligned byte buffers that can find their way back to a pool.

use std::ops::{Deref, DerefMut};
use std::sync::Weak;
use std::{fmt, mem};

use crate::units::format_bytes;
use crate::{Error, Result};

/// A cache line: enough for every element type and every vector width.
const ALIGNMENT: usize = 64;

/// Takes back buffers when their last user drops them.
pub trait Recycler: Send + Sync {
    /// Receives a dropped buffer, which no longer has a home.
    fn recycle(&self, buffer: Buffer);
}

/// Initialised bytes, aligned to 64.
#[derive(Default)]
pub struct Buffer {
    memory: Vec<u8>,
    start: usize,
    len: usize,
    home: Option<Weak<dyn Recycler>>,
}

impl Buffer {
    /// Allocates `len` zero bytes. Large buffers take physical memory only as they are written.
    pub fn zeroed(len: usize) -> Result<Self> {
        let memory: Vec<u8> = len
            .checked_add(ALIGNMENT)
            .and_then(|padded| bytemuck::allocation::try_zeroed_vec(padded).ok())
            .ok_or_else(|| {
                Error::Resources(format!("could not allocate {}", format_bytes(len as u64)))
            })?;
        let start = memory.as_ptr().align_offset(ALIGNMENT);
        Ok(Self { memory, start, len, home: None })
    }

    /// Allocates a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The greatest length that needs no new allocation.
    pub fn capacity(&self) -> usize {
        self.memory.len().saturating_sub(ALIGNMENT)
    }

    /// Sets the length. The contents are kept only if the capacity suffices.
    pub fn reset(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() || self.memory.is_empty() {
            *self = Self::zeroed(len)?;
        }
        self.len = len;
        Ok(())
    }

    /// Makes the buffer go to `home` when it is dropped, if `home` still exists.
    pub fn set_home(&mut self, home: Weak<dyn Recycler>) {
        self.home = Some(home);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory[self.start..self.start + self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..self.start + self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = self.home.take().and_then(|home| home.upgrade()) {
            home.recycle(mem::take(self));
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

/// A worker's used buffers, kept so that the next sample allocates nothing.
#[derive(Default)]
pub struct Spares(Vec<Buffer>);

impl Spares {
    /// A rare huge sample must not pin its memory for the rest of the run.
    const LARGEST_KEPT: usize = 32 << 20;
    const MOST_KEPT: usize = 4;

    /// A buffer of `len` bytes with arbitrary contents, for use within one sample.
    pub fn take(&mut self, len: usize) -> Result<Buffer> {
        let mut buffer = self.0.pop().unwrap_or_default();
        buffer.reset(len)?;
        Ok(buffer)
    }

    /// Keeps `buffer` for a later `take`.
    pub fn give(&mut self, buffer: Buffer) {
        if buffer.capacity() <= Self::LARGEST_KEPT && self.0.len() < Self::MOST_KEPT {
            self.0.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_reused() {
        let mut spares = Spares::default();
        let first = spares.take(1000).unwrap();
        let address = first.as_ptr();
        assert_eq!(address as usize % ALIGNMENT, 0);
        spares.give(first);
        let second = spares.take(10).unwrap();
        assert_eq!((second.as_ptr(), second.len()), (address, 10));
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Buffer::zeroed(usize::MAX).is_err());
        assert!(Buffer::zeroed(1 << 60).is_err());
    }
}
